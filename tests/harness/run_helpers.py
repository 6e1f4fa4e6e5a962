"""Helpers for the tests of `run`, which use stub_script.py as stub.py in a temporary working directory."""

import io
import json
import os
import signal
import time
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from benchmark.cli import main
from benchmark.run.study import build_grid_study, make_jobs

ROOT = Path(__file__).parents[2]
STUB_SOURCE = Path(__file__).with_name("stub_script.py").read_text()
RUN_DIRECTORY = Path("out/Task/stub/seed-1")
RECORD_PATH = Path("out/Task/stub/seed-1.job.json")
SPECIAL_CHARACTERS = """it's "a" $HOME; `x` \\ %j"""

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and a shell")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("WANDB_RUN_GROUP", raising=False)
    monkeypatch.chdir(tmp_path)
    Path("stub.py").write_text(STUB_SOURCE)
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    yield
    (tmp_path / "unblock").touch()
    for number, handler in handlers.items():
        if signal.getsignal(number) != handler:
            signal.signal(number, handler)


def build_argv(*options, flags=()):
    grid = ["--scripts", "stub.py", "--env-ids", "Task", "--seeds", "1", "--out", "out"]
    return ["run", *grid, *options, "--", "--total-timesteps", "10", *flags]


def run_grid(*options, flags=()):
    """Runs the command in this process, and returns its output."""
    with redirect_stdout(io.StringIO()) as output:
        main(build_argv(*options, flags=flags))
    return output.getvalue()


def make_stub_jobs(*flags, seeds=1, out="out", script="stub.py", env_id="Task"):
    overrides = {"seeds": seeds, "budget": 10, "flags": list(flags)}
    return make_jobs(build_grid_study([script], [env_id], []), overrides, Path(out))


def read_started_pids():
    return list(map(int, Path("starts").read_text().split())) if Path("starts").exists() else []


def wait_for_starts(start_count):
    deadline = time.monotonic() + 60
    while len(read_started_pids()) < start_count:
        assert time.monotonic() < deadline, "the script did not start"
        time.sleep(0.02)
    return read_started_pids()


def read_config(run_directory=RUN_DIRECTORY):
    return json.loads((run_directory / "config.json").read_text())


def write_program(name, body, monkeypatch):
    """Puts a shell script at the start of the PATH."""
    path = Path("bin", name).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", str(path.parent), prepend=os.pathsep)

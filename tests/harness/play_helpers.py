"""Helpers for the tests of `evaluate`, `watch` and `migrate`."""

import io
import json
import lzma
import shlex
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch

from benchmark import cli
from benchmark.evaluate.evaluate_command import Options
from benchmark.evaluate.process import prepare_process
from benchmark.evaluate.trained_run import open_run

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "format_1"
TINY_FLAGS = ["--num-envs", "2", "--num-steps", "8", "--total-timesteps", "32", "--threads", "1"]


def run_command(*argv):
    """Return what the command prints."""
    with redirect_stdout(io.StringIO()) as output:
        cli.main([str(word) for word in argv])
    return output.getvalue()


def get_refusal(*argv):
    with pytest.raises(SystemExit) as caught:
        run_command(*argv)
    assert isinstance(caught.value.code, str)
    return caught.value.code


def run_suggested_command(refusal):
    argv = shlex.split(refusal.splitlines()[-1])
    assert argv[:3] == ["python", "-m", "benchmark"]
    return run_command(*argv[3:])


def open_test_run(run_directory, **options):
    with prepare_process(run_directory):
        return open_run(Options(run_directory=run_directory, **options))


def train_tiny_run(script, run_directory, *flags):
    script.train(script.parse_args([*TINY_FLAGS, "--run-dir", str(run_directory), *flags]))
    return run_directory


def copy_fixture(name, directory):
    return Path(shutil.copytree(FIXTURES / name, directory / name))


def read_format_1_script(name):
    """Return the source of a script as released with format 1."""
    return lzma.decompress((FIXTURES / f"{name}.py.xz").read_bytes()).decode()


def read_checkpoint(run_directory):
    return torch.load(run_directory / "checkpoint.pt", weights_only=True)


def read_config(run_directory):
    return json.loads((run_directory / "config.json").read_text())


def edit_config(run_directory, **changes):
    """Change settings in both the checkpoint and config.json."""
    checkpoint = read_checkpoint(run_directory)
    checkpoint["config"] |= changes
    torch.save(checkpoint, run_directory / "checkpoint.pt")
    (run_directory / "config.json").write_text(json.dumps(read_config(run_directory) | changes))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}

"""`run` on an output directory that was written in run format 1."""

import json
import shutil
from pathlib import Path

import pytest
from run_helpers import ROOT, read_config, working_directory  # noqa: F401

import ppo_count_adareg
from benchmark.cli import main
from benchmark.provenance import hash_bytes
from benchmark.run import worker
from benchmark.run.job import read_job
from benchmark.run.resume import is_complete

ENV_ID = "MiniGrid-Empty-5x5-v0"
ENV_KWARGS = '{"agent_view_size": 3, "max_steps": 20}'
FLAGS = ["--num-envs", "2", "--num-steps", "32", "--adareg-k", "2", "--env-kwargs", ENV_KWARGS]
RUN_DIRECTORY = Path("out", ENV_ID, "ppo_count_adareg", "seed-1")
RECORD_PATH = RUN_DIRECTORY.with_suffix(".job.json")
OLD_ATTEMPT = {"step": 0, "commit": "94c9734834be", "script_hash": "bb5fd97bd47c", "hardware": "2 cores, Linux"}


@pytest.fixture(autouse=True)
def finished_run(working_directory):  # noqa: F811
    shutil.copytree(ROOT / "tests/format_1/ppo_count_adareg", RUN_DIRECTORY)
    flags = ["--env-id", ENV_ID, *FLAGS]
    record = {
        "arm": "ppo_count_adareg",
        "task": ENV_ID,
        "seed": 1,
        "position": [0, 0],
        "script": "ppo_count_adareg",
        "flags": flags,
        "threshold": None,
        "budget": 256,
        "stop_at_return": None,
        "threads": 1,
        "cores": 1,
        "run_dir": str(RUN_DIRECTORY.absolute()),
        "attempts": [OLD_ATTEMPT],
        "completed": hash_bytes(json.dumps([OLD_ATTEMPT["script_hash"], flags, 256, None]).encode()),
    }
    RECORD_PATH.write_text(json.dumps(record, indent=2))


def run_with_budget(budget):
    grid = ["--scripts", "ppo_count_adareg", "--env-ids", ENV_ID, "--seeds", "1", "--out", "out"]
    main(["run", *grid, "--", *FLAGS, f"--total-timesteps={budget}"])


def read_files():
    return {path: path.read_bytes() for path in [RECORD_PATH, *RUN_DIRECTORY.iterdir()]}


def test_a_finished_run_is_unchanged(capsys):
    files = read_files()
    run_with_budget(256)
    assert "1 of 1 runs are already finished" in capsys.readouterr().out
    assert read_files() == files


def test_an_unfinished_run_is_migrated_and_resumed():
    episodes = (RUN_DIRECTORY / "episodes.csv").read_text()
    run_with_budget(384)
    job = read_job(RECORD_PATH)
    assert job.read_summary()["steps"] == 384
    assert read_config(RUN_DIRECTORY)["format_version"] == 2
    assert (RUN_DIRECTORY / "episodes.csv").read_text().startswith(episodes)
    assert job.attempts[0] == OLD_ATTEMPT
    assert job.attempts[1]["step"] == 256


def test_a_users_copy_is_never_migrated_and_another_version_of_it_counts_as_an_edit():
    job = read_job(RECORD_PATH)
    assert worker.needs_migration(job)
    assert is_complete(job)
    job.script = shutil.copy(ROOT / "ppo_count_adareg.py", Path.cwd())
    assert not worker.needs_migration(job)
    assert not is_complete(job)


def test_the_format_version_is_read_from_the_source():
    assert worker.read_format_version("ppo_count_adareg") == ppo_count_adareg.FORMAT_VERSION


def test_a_wrapper_that_the_migration_added_is_passed_on_every_resume():
    job = read_job(RECORD_PATH)
    assert worker.get_migration_flags(job) == []
    config = read_config(RUN_DIRECTORY) | {"format_version": 2, "env_wrappers": ["module:Wrapper"]}
    (RUN_DIRECTORY / "config.json").write_text(json.dumps(config))
    assert worker.get_migration_flags(job) == ["--env-wrappers", "module:Wrapper"]

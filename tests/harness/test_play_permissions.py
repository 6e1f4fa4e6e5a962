"""Opening a run executes none of its code until the user asks for it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from play_helpers import (
    ROOT,
    copy_fixture,
    edit_config,
    get_refusal,
    open_test_run,
    run_command,
    run_suggested_command,
    train_tiny_run,
)

import ppo_count_adareg as count
from benchmark.evaluate.permissions import is_standard_env_id, is_standard_wrapper, names_code

MARKER = Path("executed.marker")
MARKING_SOURCE = f"open({str(MARKER)!r}, 'w').close()\n"


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    return train_tiny_run(count, tmp_path_factory.mktemp("permissions") / "run", "--env-id", "CartPole-v1")


@pytest.fixture
def run_directory(original_run, tmp_path, monkeypatch):
    """A run whose name needs quoting, beside a module that creates MARKER on import."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "marking", raising=False)
    Path("marking.py").write_text(MARKING_SOURCE + "from ppo_count_adareg import *\nfrom gymnasium import Wrapper\n")
    return Path(shutil.copytree(original_run, "it's $a run"))


@pytest.mark.parametrize("command", ["evaluate", "watch"])
@pytest.mark.parametrize(
    "settings", [{"script": "marking"}, {"env_id": "marking:CartPole-v1"}, {"env_wrappers": ["marking:Wrapper"]}]
)
def test_named_code_runs_only_through_the_suggested_command(run_directory, command, settings):
    edit_config(run_directory, **settings)
    shutil.copy("marking.py", run_directory / "script.py")
    refusal = get_refusal(command, run_directory, "--episodes", 1, "--greedy", "--max-steps", 2)
    assert not MARKER.exists()
    output = run_suggested_command(refusal)
    assert MARKER.exists()
    assert ("1 greedy episodes" if command == "evaluate" else "in 2 steps") in output


def test_stored_environment_is_not_imported_when_another_is_given(run_directory, tmp_path):
    for directory in (run_directory, copy_fixture("ppo_e3b_adareg", tmp_path)):
        edit_config(directory, env_id="marking:CartPole-v1")
        assert "1 sampled" in run_command("evaluate", directory, "--episodes", 1, "--env-id", "CartPole-v1")
    assert not MARKER.exists()


def test_migrate_asks_before_it_imports_the_environment(run_directory, tmp_path):
    old_run = copy_fixture("ppo_e3b_adareg", tmp_path)
    edit_config(old_run, env_id="marking:CartPole-v1")
    refusal = get_refusal("migrate", old_run)
    assert not MARKER.exists()
    assert run_suggested_command(refusal).startswith("Migrated")


def test_env_kwargs_that_name_a_file_are_refused(run_directory):
    edit_config(run_directory, env_id="VizdoomMyWayHome-v1", env_kwargs='{"vizdoom_path": "engine"}')
    assert """--env-kwargs '{"vizdoom_path": "engine"}'""" in get_refusal("evaluate", run_directory)


def test_stored_env_id_keeps_the_stored_env_kwargs_and_maze(tmp_path):
    maze_run = copy_fixture("a3c_tcmemory", tmp_path)
    edit_config(maze_run, maze_text="...\n.#.")
    same_args, other_args = (open_test_run(maze_run, env_id=name).args for name in ("TCMaze-2-v0", "TCMaze-1-v0"))
    assert (json.loads(same_args.env_kwargs), same_args.maze_text) == ({"max_episode_steps": 25}, "...\n.#.")
    assert (other_args.env_kwargs, other_args.maze_text) == ("{}", "")


def test_stored_wrappers_are_applied(run_directory):
    edit_config(run_directory, env_wrappers=["play_envs:DoubleReward"])
    output = run_suggested_command(get_refusal("evaluate", run_directory, "--episodes", 1, "--max-steps", 3))
    assert "mean return 6.000" in output


def test_name_that_would_act_as_a_flag_is_refused(run_directory):
    edit_config(run_directory, env_wrappers=["--script", "marking.py"])
    assert "is not the name of" in get_refusal("evaluate", run_directory)


def test_only_exact_standard_names_are_trusted():
    for env_id in ("CartPole-v1", "benchmark.mazes:TCMaze-2-Goal-v0", "minigrid:MiniGrid-Empty-5x5-v0"):
        assert is_standard_env_id(env_id)
    for env_id in ("mine:Task-v0", "benchmark.__main__:Task-v0", "minigrid_mine:Task-v0", "mine:minigrid:Task-v0"):
        assert not is_standard_env_id(env_id)
    assert is_standard_wrapper("minigrid.wrappers:FullyObsWrapper")
    assert not is_standard_wrapper("minigrid.wrappers_mine:Wrapper")
    assert not names_code({"size": 5, "agent_start_dir": 1, "desc": ["SF", "FG"], "text": "#.#\n. ."})
    for kwargs in ({"task": "mine:make"}, {"levels": [{"name": "/tmp/a"}]}, {"config": {"engine": "word"}}):
        assert names_code(kwargs)


def test_files_in_the_working_directory_shadow_no_module(run_directory):
    """In a new process, since this one has imported the modules already."""
    for name in ("ppo_count_adareg", "torch", "gymnasium", "minigrid", "triton"):
        (run_directory / f"{name}.py").write_text(MARKING_SOURCE)
    argv = [sys.executable, "-m", "benchmark", "evaluate", ".", "--episodes", "1"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(argv, cwd=run_directory, env=environment, capture_output=True, text=True)
    assert "1 sampled episodes" in result.stdout, result.stderr
    assert not (run_directory / MARKER).exists()

"""A script that is copied alone, with the package absent."""

import os
import shutil
import sys

import pytest
from any_script import A3C, PPO, SCRIPTS, assert_equal_tensors, load_checkpoint, make_flags, read_json, train_script
from ppo_helpers import read_episodes
from processes import PythonProcess

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork")

MINIGRID = ["--env-id=MiniGrid-KeyCorridorS3R1-v0", '--env-kwargs={"max_steps": 20}']


def hide_package():
    assert not [name for name in sys.modules if name.startswith(("adareg_benchmark", "benchmark"))]
    sys.modules.update(adareg_benchmark=None, benchmark=None)  # an import now fails, and find_spec returns None


def run_alone(name, flags, directory):
    directory.mkdir(exist_ok=True)
    shutil.copy(SCRIPTS[name].__file__, directory)
    return PythonProcess([f"{name}.py", *flags], directory, hide_package).wait()


def read_episodes_without_seconds(run_directory):
    return [row | {"seconds": None} for row in read_episodes(run_directory)]


@pytest.mark.parametrize(
    "name, task_flags",
    [
        (PPO, MINIGRID),
        ("ppo_count_adareg", [*MINIGRID, "--preset=paper"]),  # --count-key state
        ("ppo_agac_adareg", ["--env-id=MiniGrid-MultiRoom-N7-S4-v0", '--env-kwargs={"max_steps": 20}']),  # position
        ("ppo_e3b_adareg", ["--env-id=CartPole-v1"]),
        (PPO, ["--env-id=VizdoomBasic-v1", '--env-kwargs={"episode_timeout": 100}']),
        (PPO, ["--env-id=toy_envs:VaryingInfo-v0", '--env-kwargs={"shape": [3]}']),
        (PPO, ["--env-id=toy_envs:GlobalRandom-v0", '--env-kwargs={"shape": [8, 8, 3]}']),
    ],
)
def test_episodes_and_weights_equal_those_with_the_package(name, task_flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = [*task_flags, "--num-envs=2", "--num-steps=32", "--total-timesteps=192", "--threads=1"]
    result = run_alone(name, flags, tmp_path / "alone")
    assert (result.exit_code, result.errors) == (0, "")
    assert {path.name for path in (tmp_path / "alone").iterdir()} == {f"{name}.py", "runs"}  # and no _vizdoom
    [actual] = (tmp_path / "alone/runs").iterdir()
    assert f"__{name}__1__" in actual.name
    assert actual.name in result.output
    train_script(name, [*flags, "--run-dir=expected"])
    assert "SyncVectorEnv" in result.output
    assert "SyncVectorEnv" not in capsys.readouterr().out
    expected = tmp_path / "expected"
    assert read_episodes_without_seconds(actual) == read_episodes_without_seconds(expected) != []
    for part in ("agent", "bonus"):
        assert_equal_tensors(load_checkpoint(actual)[part], load_checkpoint(expected)[part])


def test_a3c_trains_on_a_users_environment(tmp_path):
    result = run_alone(A3C, make_flags(A3C, "run", 60, scale=0, offset=1), tmp_path)
    assert (result.exit_code, result.errors) == (0, "")
    assert read_json(tmp_path / "run/summary.json")["mean_return"] == 10


@pytest.mark.parametrize(
    "name, flags",
    [
        (PPO, ["--env-id=MiniWorld-MazeS4-v0"]),
        (PPO, ["--env-id=MiniWorld-Hallway-v0"]),
        (PPO, ["--env-id=TCMaze-2-v0"]),
        (A3C, []),
        (A3C, ["--env-id=MiniWorld-Hallway-v0", "--tc-pretrain-steps=0"]),
        (A3C, ["--env-id=toy_envs:Lever-v0", '--env-kwargs={"shape": [24, 24, 3]}']),  # pre-training uses a TC maze
    ],
)
def test_miniworld_and_the_tc_mazes_are_refused_in_one_line(name, flags, tmp_path):
    result = run_alone(name, flags, tmp_path)
    assert (result.exit_code, len(result.errors.splitlines())) == (1, 1)
    assert "pip install" in result.errors
    assert [path.name for path in tmp_path.iterdir()] == [f"{name}.py"]

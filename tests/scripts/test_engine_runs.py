"""The PPO scripts on the real ViZDoom and MiniWorld engines."""

import json
import os
import signal
import sys
from contextlib import chdir, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import pytest
import torch
from adareg_benchmark.envs import vector
from adareg_benchmark.envs.pool import WorkerPool
from any_script import PPO, assert_equal_tensors, load_checkpoint, read_json, start_script
from envs.engine_helpers import find_engines, get_instance_id, is_running, wait_until
from ppo_helpers import agac, count, e3b, flatten_weights, make_parts, record_seeds, ride, train_ppo

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="inspects Linux processes")

DOOM = "VizdoomMyWayHome-v1"
MAZE = "MiniWorld-MazeS4-v0"
SMALL_RUN = ["--num-envs=1", "--num-steps=16", "--total-timesteps=32"]


@pytest.fixture(autouse=True)
def check_cleanup(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.glob("_vizdoom*"))
    assert not find_engines(psutil.Process())


@contextmanager
def make_env(env_id, **env_kwargs):
    """A single environment. Its own working directory receives the `_vizdoom` that a vector environment removes."""
    with TemporaryDirectory() as directory, chdir(directory), ride.make_env(env_id, json.dumps(env_kwargs), []) as env:
        yield env


def play_alone(env_id, env_kwargs, seed, actions):
    """Return the frames of an environment that shares its process with no other."""
    with make_env(env_id, **env_kwargs) as env:
        observations = [env.reset(seed=seed)[0]]
        for action in actions:
            obs, _, terminated, truncated, _ = env.step(env.action_space.start + action)
            observations.append(obs)
            if terminated or truncated:
                observations.append(env.reset()[0])
    return np.array([obs["screen"].reshape(42, 42, 1) if env_id == DOOM else obs for obs in observations])


@pytest.mark.parametrize(
    "env_id, env_kwargs, threads",
    [
        (MAZE, {"max_episode_steps": 9}, 1),
        (DOOM, {"episode_timeout": 54}, 2),
        ("MiniWorld-ThreeRooms-v0", {"domain_rand": True}, 1),
    ],
)
def test_frames_equal_those_of_single_environments(env_id, env_kwargs, threads):
    actions = np.random.default_rng(0).choice([0, 0, 0, 2], size=(12, 3))  # mostly turns
    args = ride.Args(env_id=env_id, env_kwargs=json.dumps(env_kwargs), threads=threads, num_envs=3)
    with closing(ride.make_envs(args)) as envs:
        frames = [envs.obs[:, -1]]
        for action in actions:
            frames.append(envs.step(action)[0][:, -1])
            if envs.reset_finished():
                frames.append(envs.obs[:, -1])
    actual = np.swapaxes(frames, 0, 1)
    assert not np.array_equal(actual[0], actual[1])
    for i, seed in enumerate(record_seeds(num_envs=3)):
        assert np.array_equal(actual[i], play_alone(env_id, env_kwargs, seed, actions[:, i]))


def test_a_doom_timeout_is_a_truncation_with_a_real_frame():
    with closing(ride.make_envs(ride.Args(env_id=DOOM, num_envs=1, frame_stack=1))) as envs:
        assert (envs.frame_shape, envs.num_actions) == ((42, 42, 1), 5)
        steps = [envs.step(np.array([4])) for _ in range(350)]
        assert [(step[3].item(), step[4].item()) for step in steps] == [(False, False)] * 349 + [(False, True)]
        assert steps[-1][0].std() > 1
        assert envs.reset_finished() == [(pytest.approx(-0.21), 350)]


def test_no_doom_action_is_idle():
    with make_env(DOOM) as env:
        for action in range(env.action_space.start, env.action_space.start + env.action_space.n):
            first_frame = env.reset(seed=1)[0]["screen"]
            assert not np.array_equal(env.step(action)[0]["screen"], first_frame)


def test_c_ext_holds_while_every_doom_episode_fails():
    args = ride.Args(env_id=DOOM, env_kwargs='{"episode_timeout": 18}', num_envs=1, num_steps=90)
    with closing(ride.make_envs(args)) as envs:
        _, episodes = ride.collect_rollout(envs, ride.Agent(args, envs), ride.AdaReg(k=7), args)
    assert len(episodes) == 30
    assert max(episode[1] for episode in episodes) < 0
    assert {episode[3] for episode in episodes} == {1}


def test_a_blank_terminal_frame_earns_no_bonus_and_trains_no_model():
    """In VizdoomBasic, random actions soon kill the monster, which is a termination."""
    args, envs, _, _, rollout = make_parts(ride, env_id="VizdoomBasic-v1", num_envs=2, num_steps=64)
    envs.close()
    is_blank = rollout.next_frame.flatten(2).amax(-1) == 0
    assert is_blank.any()
    assert torch.equal(is_blank, rollout.terminated)
    assert torch.equal(is_blank, ~rollout.next_frame_valid)
    filled = rollout._replace(next_obs=rollout.next_obs.masked_fill(is_blank[..., None, None, None, None], 200))
    for script in (ride, e3b):
        results = []
        for version in (rollout, filled):
            torch.manual_seed(0)
            bonus = script.Bonus(script.Args(env_id=args.env_id, num_envs=2), envs)
            with torch.no_grad():
                reward = script.Normalizer("standardize")(bonus.reward(version), version.next_frame_valid)
            bonus.update(version)
            results.append((reward, flatten_weights(bonus)))
        assert_equal_tensors(*results)
        assert not reward[is_blank].any()
        assert reward[~is_blank].std() > 0.5


@pytest.mark.parametrize(
    "script, env_id, preset",
    [  # each engine with each preset, and each script at least once
        (ride, DOOM, "tuned"),
        (e3b, DOOM, "paper"),
        (agac, MAZE, "tuned"),
        (count, MAZE, "paper"),
        (agac, "VizdoomDefendCenter-v1", "tuned"),
        (count, "VizdoomHealthGathering-v1", "tuned"),
        (e3b, "MiniWorld-PickupObjects-v0", "tuned"),
    ],
)
def test_each_family_trains(script, env_id, preset, tmp_path):
    assert train_ppo(script, tmp_path / "run", "--env-id", env_id, "--preset", preset, *SMALL_RUN)["steps"] == 32
    assert read_json(tmp_path / "run/config.json")["frame_stack"] == (4 if env_id.startswith("Vizdoom") else 1)


def test_a_wad_in_the_working_directory_is_found(tmp_path):
    vizdoom = pytest.importorskip("vizdoom")
    (tmp_path / "my_game.wad").symlink_to(Path(vizdoom.root_path, "freedoom2.wad"))
    flags = ["--env-id=VizdoomBasic-v1", '--env-kwargs={"doom_game_path": "my_game.wad"}']
    assert train_ppo(count, "run", *flags, *SMALL_RUN)["steps"] == 32


def shorten_pool_timeout():
    vector.WorkerPool = partial(WorkerPool, timeout=2)


@pytest.mark.parametrize(
    "threads, target, signal_number, exit_code, message",
    [
        (1, "group", signal.SIGINT, 130, ""),  # Ctrl-C
        (1, "parent", signal.SIGTERM, 143, ""),
        (2, "all", signal.SIGTERM, 143, ""),  # Slurm and systemd
        (1, "engine", signal.SIGKILL, 1, "Worker 0"),
        (1, "engine", signal.SIGSTOP, 1, "did not respond"),
        (2, "worker", signal.SIGKILL, 1, "exited with code -9"),
        (1, "parent", signal.SIGKILL, -9, ""),
    ],
)
def test_a_signal_leaves_a_checkpoint_and_no_process_or_file(
    threads, target, signal_number, exit_code, message, tmp_path
):
    run_directory = tmp_path / "run"
    flags = ["--run-dir=run", "--env-id", DOOM, "--num-envs=2", "--num-steps=8", f"--threads={threads}"]
    flags += ['--env-kwargs={"episode_timeout": 48}']  # each rollout writes rows
    path = run_directory / "episodes.csv"
    with start_script(PPO, flags, tmp_path, shorten_pool_timeout if target == "engine" else None) as process:
        process.wait_until(lambda: path.exists() and path.read_text().count("\n") > 1)
        parent = psutil.Process(process.pid)
        descendants = process.find_descendants()
        engines = find_engines(parent)
        instance_ids = [get_instance_id(engine) for engine in engines]
        assert len(engines) == 2
        targets = {"parent": [parent], "all": [parent, *descendants], "engine": engines[:1]}
        targets |= {"worker": [engines[0].parent()], "group": []}
        if target == "group":
            os.killpg(process.pid, signal_number)
        for member in targets[target]:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(signal_number)
        result = process.wait()
    assert result.exit_code == exit_code
    assert len(result.errors.splitlines()) == (1 if message else 0), result.errors
    assert message in result.errors
    wait_until(lambda: not any(map(is_running, descendants)))
    assert not [path for instance_id in instance_ids for path in Path("/dev/shm").glob(f"ViZDoom*{instance_id}")]
    assert list(tmp_path.iterdir()) == [run_directory]
    assert (load_checkpoint(run_directory)["step"] > 0) == (exit_code != -9)  # SIGKILL leaves the initial checkpoint


def test_an_error_closes_the_engines_and_saves_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(ride.AdaReg, "weight", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train_ppo(ride, "run", "--env-id", DOOM, *SMALL_RUN)
    assert not find_engines(psutil.Process())
    assert load_checkpoint(tmp_path / "run")["step"] == 0


def hide_engines():
    sys.modules.update(vizdoom=None, miniworld=None)


def test_the_engines_are_optional(tmp_path):
    assert start_script(PPO, SMALL_RUN, tmp_path, hide_engines).wait().exit_code == 0


@pytest.mark.parametrize("env_id, package", [(DOOM, "vizdoom"), (MAZE, "miniworld")])
def test_a_missing_engine_is_named_in_one_line(env_id, package, tmp_path):
    result = start_script(PPO, ["--env-id", env_id], tmp_path, hide_engines).wait()
    assert (result.exit_code, len(result.errors.splitlines())) == (1, 1)
    assert package in result.errors

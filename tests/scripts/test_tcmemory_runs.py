"""Whole runs of a3c_tcmemory.py."""

import copy
import json
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from a3c_helpers import assert_equal_state, read_checkpoint, read_episodes, use_forkserver
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import a3c_tcmemory as tc

TESTS_DIRECTORY = Path(__file__).parents[1]
MAZE_FLAGS = ["--num-envs", "4", "--num-workers", "1", "--env-kwargs", '{"max_episode_steps": 40}']
MAZE_FLAGS += ["--tc-width", "1", "--resolution", "16"]
PRETRAINING_FLAGS = [*MAZE_FLAGS, "--num-workers", "2", "--tc-pretrain-steps", "400", "--tc-interval", "16"]
STATE_NAMES = ("agent", "agent_optimizer", "bonus", "bonus_optimizer", "coverage", "returns", "step")


def make_toy_flags(**env_kwargs):
    flags = ["--env-id", "a3c_helpers:Frames-v0", "--env-kwargs", json.dumps(env_kwargs), "--tc-pretrain-steps", "0"]
    return [*flags, "--num-envs", "2", "--num-workers", "1", "--tc-width", "1", "--resolution", "16"]


def train(run_directory, *flags):
    with use_forkserver():
        return tc.train(tc.parse_args(["--run-dir", str(run_directory), *flags]))


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("a3c") / "run"
    train(run_directory, *PRETRAINING_FLAGS, "--total-timesteps", "2e3")
    return run_directory


def test_run_directory_content(finished_run):
    episodes = read_episodes(finished_run)
    summary = json.loads((finished_run / "summary.json").read_text())
    assert list(episodes[0]) == ["step", "seconds", "return", "length", "coverage"]
    assert episodes[0]["step"] > 400
    assert all(row["length"] == 40 and 0 < row["coverage"] < 0.3 for row in episodes)
    assert summary["finished"] and 0 <= summary["tc_accuracy"] <= 1
    assert summary["coverage"] == pytest.approx(np.mean([row["coverage"] for row in episodes]))
    tags = set(EventAccumulator(str(finished_run)).Reload().Tags()["scalars"])
    assert tags >= {"charts/coverage", "charts/tc_accuracy", "intrinsic/stored_share", "losses/tc_loss", "charts/SPS"}


def test_resume_restores_state_and_skips_pretraining(finished_run, tmp_path):
    run_directory = shutil.copytree(finished_run, tmp_path / "run")
    train(run_directory, "--resume")
    before = read_checkpoint(finished_run)
    assert_equal_state(before, read_checkpoint(run_directory), STATE_NAMES)
    total = before["step"] + 160
    train(run_directory, "--resume", "--num-workers", "1", "--total-timesteps", str(total))
    assert read_episodes(run_directory)[:-4] == read_episodes(finished_run)
    assert read_episodes(run_directory)[-1]["step"] == total
    after = read_checkpoint(run_directory)
    assert after["coverage"][:-4] == before["coverage"]
    assert after["agent_optimizer"]["count"] >= before["agent_optimizer"]["count"] + 4
    with pytest.raises(SystemExit, match="alpha"):
        train(run_directory, *PRETRAINING_FLAGS, "--resume", "--alpha", "0.9")


def test_tc_from_and_init_from_on_a_maze_file_that_is_then_deleted(finished_run, tmp_path):
    maze_file = tmp_path / "maze.txt"
    maze_file.write_text("###\n#.#\n###\n")
    run_directory = tmp_path / "run"
    sources = ["--tc-from", str(finished_run), "--init-from", str(finished_run), "--maze-file", str(maze_file)]
    no_learning = ["--learning-rate", "1e-12", "--tc-interval", "1000", "--seed", "2"]
    train(run_directory, *MAZE_FLAGS, *sources, *no_learning, "--total-timesteps", "160")
    for name in ("agent", "bonus"):
        torch.testing.assert_close(read_checkpoint(run_directory)[name], read_checkpoint(finished_run)[name])
    maze_file.write_text("####\n#..#\n####\n")
    with pytest.raises(SystemExit, match="maze_text"):
        train(run_directory, "--resume", "--maze-file", str(maze_file))
    maze_file.unlink()
    train(run_directory, "--resume", "--total-timesteps", "320")
    assert [(row["step"], row["coverage"]) for row in read_episodes(run_directory)] == [(160, 1)] * 4 + [(320, 1)] * 4


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--resolution", "16", "--width", "32", "--init-from"], "agent of .* does not fit"),
        (["--resolution", "32", "--tc-from"], "resolution"),
    ],
)
def test_source_of_another_size_is_refused(flags, message, finished_run, tmp_path):
    with pytest.raises(SystemExit, match=message):
        train(tmp_path / "run", *flags, str(finished_run))
    assert not list(tmp_path.iterdir())


def test_paper_preset_is_the_same_from_python_and_the_command_line():
    args = tc.Args(preset="paper", gamma=0.95)
    assert args == tc.parse_args(["--preset", "paper", "--gamma", "0.95"])
    assert (args.resolution, args.tc_width, args.num_workers, args.tc_pretrain_steps) == (84, 64, 8, 2.5e6)
    assert args.gamma == 0.95  # a given value is kept, even if it equals the tuned default
    assert copy.deepcopy(args) == pickle.loads(pickle.dumps(args)) == args


def test_paper_preset_trains(tmp_path):
    flags = ["--num-workers", "1", "--num-envs", "2", "--tc-pretrain-steps", "40", "--tc-width", "4"]
    train(tmp_path, "--preset", "paper", *flags, "--tc-interval", "100", "--total-timesteps", "160")
    checkpoint = read_checkpoint(tmp_path)
    assert checkpoint["bonus_optimizer"]["state"][0]["step"] == 1
    assert checkpoint["agent_optimizer"]["count"] >= 1


def test_agent_learns_in_a_wrapped_environment_whose_actions_start_at_5(tmp_path):
    flags = ["--env-wrappers", "a3c_helpers:NegatedReward", "--ext-coef", "1", "--alpha", "0", "--beta", "0"]
    train(tmp_path, *make_toy_flags(first_action=5), *flags, "--gamma", "0", "--total-timesteps", "1000")
    episodes = read_episodes(tmp_path)
    assert "coverage" not in episodes[0]
    assert -53 < np.mean([row["return"] for row in episodes[-20:]]) <= -50  # -60 at random


def test_train_from_a_thread_seeds_and_restores_the_global_generators(tmp_path):
    flags = [*make_toy_flags(global_reward=True), "--total-timesteps", "40"]
    args = tc.parse_args(flags)

    def get_returns(name, seed):
        with use_forkserver():
            tc.train(replace(args, run_dir=str(tmp_path / name), seed=seed))
        return [row["return"] for row in read_episodes(tmp_path / name)]

    def get_process_state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        signals = signal.getsignal(signal.SIGINT), signal.pthread_sigmask(signal.SIG_BLOCK, [])
        return generators, signals, torch.get_num_threads()

    state = get_process_state()
    with ThreadPoolExecutor() as executor:
        returns = executor.submit(get_returns, "thread", 1).result()
    assert returns == get_returns("main", np.int64(1)) != get_returns("other", 2)
    assert get_process_state() == state


def test_every_checkpoint_reproduces_its_probe_outputs_while_workers_update(tmp_path, monkeypatch):
    log = tc.Run.log
    outputs = []

    def log_and_check(run, *arguments):
        log(run, *arguments)
        run.save()
        checkpoint = tc.load_checkpoint(tmp_path / "checkpoint.pt")
        agent = tc.Agent(run.args, 3)
        agent.load_state_dict(checkpoint["agent"])
        torch.testing.assert_close(agent(*checkpoint["probe_inputs"]), checkpoint["probe_outputs"], rtol=0, atol=0)
        outputs.append(checkpoint["probe_outputs"][1].sum().item())

    monkeypatch.setattr(tc.Run, "log", log_and_check)
    train(tmp_path, *make_toy_flags(), "--num-workers", "2", "--total-timesteps", "200")
    assert len(set(outputs)) > 5


def test_recorded_command_gives_the_same_args(finished_run):
    config = json.loads((finished_run / "config.json").read_text())
    settings = asdict(tc.parse_args(config["command"][1:]))
    assert json.loads(json.dumps(settings)) == {name: config[name] for name in settings}


@pytest.mark.parametrize(
    "fault, message",
    [
        ("raise", r"(?s)failed: .*\nRuntimeError: the simulator failed$"),
        ("exit", r"exited with code 7\.$"),
        ("nan", r"failed: The environment returned a reward that is not finite\.$"),
    ],
)
def test_worker_failure_ends_the_run_with_a_checkpoint(fault, message, tmp_path):
    with pytest.raises(ChildProcessError, match=message) as error:
        train(tmp_path, *make_toy_flags(fault=fault, fault_step=30))
    assert error.match(r"^Worker 0 \(pid \d+\) ")
    assert read_checkpoint(tmp_path)["step"] == 60


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def wait_for_exit(pids):
    wait_until(lambda: not any(map(is_running, pids)), 30)


def test_hung_worker_and_its_engine_are_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(tc, "WORKER_TIMEOUT", 2)
    pid_file = tmp_path / "pids"
    with pytest.raises(ChildProcessError, match=r"^Worker 0 \(pid \d+\) did not respond for 2 s\.$"):
        train(tmp_path / "run", *make_toy_flags(fault="hang", fault_step=30, pid_file=str(pid_file)))
    assert read_checkpoint(tmp_path / "run")["step"] == 60
    wait_for_exit(list(map(int, pid_file.read_text().split())))


def test_worker_that_waits_for_a_slow_parent_is_not_killed(tmp_path, monkeypatch):
    class SlowBonus(tc.Bonus):
        def update(self, unroll):
            if not self.ring.frame_counts.any():
                time.sleep(4.5)
            return super().update(unroll)

    monkeypatch.setattr(tc, "WORKER_TIMEOUT", 2)
    args = tc.parse_args([*make_toy_flags(), "--run-dir", str(tmp_path), "--total-timesteps", "400"])
    with use_forkserver():
        assert tc.train(args, SlowBonus)["steps"] == 400


@contextmanager
def start_lone_script(directory, *flags):
    """Run a copy of the script with no package and a 2 s worker timeout. No descendant may outlive the block."""
    source = Path(tc.__file__).read_text("utf-8").replace("WORKER_TIMEOUT = 40", "WORKER_TIMEOUT = 2")
    (directory / "a3c_tcmemory.py").write_text(source, "utf-8")
    (directory / "sitecustomize.py").write_text("import sys\nsys.modules['adareg_benchmark'] = None\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(directory), str(TESTS_DIRECTORY)])}
    command = [sys.executable, "a3c_tcmemory.py", "--run-dir", "run", "--checkpoint-seconds", "0.2", *flags]
    options = dict(cwd=directory, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True)
    process = psutil.Popen(command, **options)
    descendants = []
    try:
        yield process, descendants
        wait_for_exit([descendant.pid for descendant in descendants])
    finally:
        for member in [process, *descendants]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def read_step(directory):
    path = directory / "run/summary.json"
    return json.loads(path.read_text())["steps"] if path.exists() else 0


def test_lone_script_trains_survives_suspension_and_stops_on_sigterm(tmp_path):
    with start_lone_script(tmp_path, *make_toy_flags()) as (process, descendants):
        wait_until(lambda: read_step(tmp_path))
        descendants += process.children(recursive=True)
        for member in [process, *descendants]:
            member.suspend()
        time.sleep(3.5)
        step = read_step(tmp_path)
        for member in [process, *descendants]:
            member.resume()
        wait_until(lambda: read_step(tmp_path) > step + 300 or process.poll() is not None)
        for member in [*descendants, process]:  # as a scheduler does
            member.terminate()
        assert process.communicate(timeout=60)[1] == ""
        assert process.returncode == 143
    assert read_checkpoint(tmp_path / "run")["step"] > step + 300


def test_sigint_while_a_worker_starts_prints_no_traceback(tmp_path):
    with start_lone_script(tmp_path, *make_toy_flags()) as (process, descendants):
        wait_until(lambda: any(child.memory_info().rss > 5e7 for child in process.children() if is_worker(child)))
        descendants += process.children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=60)[1] == ""
        assert process.returncode == 130


def is_worker(process):
    return "spawn_main" in " ".join(process.cmdline())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems cannot signal a worker when its parent exits")
def test_hung_worker_and_its_engine_do_not_outlive_a_killed_parent(tmp_path):
    pid_file = tmp_path / "pids"
    with start_lone_script(tmp_path, *make_toy_flags(fault="hang", pid_file=str(pid_file))) as (process, descendants):
        wait_until(lambda: pid_file.exists() and pid_file.read_text())
        descendants += process.children(recursive=True)
        process.kill()
        assert set(map(int, pid_file.read_text().split())) <= {descendant.pid for descendant in descendants}


@pytest.mark.parametrize("flags", [[], [*make_toy_flags(), "--tc-pretrain-steps", "100"]])
def test_without_the_package_a_maze_is_refused_in_one_line(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(tc, "HAS_PACKAGE", False)
    with pytest.raises(SystemExit, match=r"^The TC mazes and MiniWorld need .*pip install.*--tc-pretrain-steps 0\.$"):
        train(tmp_path / "run", *flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--env-id", "TCMaze-4-v0"], "TCMaze-4"),
        (["--env-id", "CartPole-v1"], "RGB"),
        (["--env-id", "minigrid:MiniGrid-Empty-5x5-v0"], "Dict.*'image'.*--env-wrappers"),
        (["--env-id", "Pendulum-v1"], "Discrete"),
        (["--env-id", "a3c_helpers:NotATCMaze-v0", "--maze-file", "maze.txt"], "needs a TCMaze"),
        (["--maze-file", "missing.txt"], "--maze-file.*missing.txt"),
        (["--env-kwargs", "{"], "--env-kwargs"),
        (["--env-wrappers", "a3c_helpers:Missing"], "Missing"),
        (["--alpha", "nan"], "--alpha"),
        (["--total-timesteps", "1e4"], "--tc-pretrain-steps"),
        (["--tc-from", "nowhere"], "nowhere.checkpoint.pt is damaged or missing"),
        (["--resolution", "128"], r"frame ring needs 2\.5 GB"),
        (["--num-steps", "2048", "--num-envs", "256"], "A batch needs"),
    ],
)
def test_mistake_gets_a_message_and_no_directory(flags, message, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2e9))
    with pytest.raises(SystemExit, match=message):
        train(tmp_path / "run", *flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [field.name for field in fields(tc.Args) if field.type in (int, float)])
@pytest.mark.parametrize("value", [-1, 10**16])
def test_every_number_has_a_range(name, value):
    with pytest.raises(SystemExit, match=f"--{name.replace('_', '-')} is"):
        tc.check_args(tc.Args(**{name: value}))

"""The worker pool when a worker, an engine or the parent hangs, is killed or is interrupted."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
from adareg_benchmark.envs import make_vector_env
from adareg_benchmark.envs.pool import WorkerPool
from adareg_benchmark.envs.vizdoom_files import manage_engine_files
from engine_helpers import (
    RandomEnv,
    find_engines,
    get_instance_id,
    is_running,
    make_doom_env,
    start_python,
    wait_until,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The tests inspect /dev/shm")

SHORT_TIMEOUT = 1.0


def find_shared_memory(instance_id):
    return list(Path("/dev/shm").glob(f"ViZDoom*{instance_id}"))


@contextmanager
def check_cleanup(processes, instance_ids=()):
    """After the block, none of `processes` may be running, and no file of `instance_ids` may exist."""
    try:
        yield
        wait_until(lambda: not any(map(is_running, processes)), timeout=20)
        assert not any(map(find_shared_memory, instance_ids))
    finally:
        for process in filter(is_running, processes):
            process.kill()


def get_worker(pool, index):
    return psutil.Process(pool.processes.workers[index].process.pid)


@pytest.mark.parametrize(
    "target, signal_number, message",
    [
        ("engine", signal.SIGSTOP, "did not respond for 1 s"),
        ("engine", signal.SIGKILL, "(lost its engine|did not respond)"),  # ViZDoom can miss an engine's exit
        ("worker", signal.SIGKILL, "exited with code -9"),
    ],
)
def test_a_hung_or_killed_process_raises_an_error(target, signal_number, message, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(make_vector_env([make_doom_env] * 2, 1)) as pool:
        pool.reset(seed=0)
        pool.processes.workers[0].timeout = SHORT_TIMEOUT
        worker = get_worker(pool, 0)
        engines = find_engines(worker)
        assert len(engines) == 2
        with check_cleanup([worker, *engines], [get_instance_id(engine) for engine in engines]):
            {"engine": engines[0], "worker": worker}[target].send_signal(signal_number)
            with pytest.raises(ChildProcessError, match=rf"^Worker 0 \(pid {worker.pid}\) {message}"):
                pool.step([0, 0])
        with pytest.raises(gym.error.ClosedEnvironmentError):
            pool.step([0, 0])
    assert "Traceback" not in capfd.readouterr().err


def test_a_stopped_worker_times_out_even_while_the_parent_sends():
    with closing(WorkerPool([RandomEnv] * 2, RandomEnv(), 2, timeout=SHORT_TIMEOUT)) as pool:
        worker = get_worker(pool, 1)
        with check_cleanup([worker]):
            worker.suspend()
            with pytest.raises(ChildProcessError, match=rf"Worker 1 \(pid {worker.pid}\) did not respond"):
                pool.set_attr("larger_than_the_socket_buffer", [b"", bytes(10**7)])


@pytest.mark.parametrize("signal_number, message", [(signal.SIGSTOP, "did not respond"), (signal.SIGKILL, "code -9")])
def test_a_worker_that_stops_during_startup_raises(signal_number, message):
    with pytest.raises(ChildProcessError, match=message):
        WorkerPool([partial(signal.raise_signal, signal_number)], RandomEnv(), 1, timeout=SHORT_TIMEOUT)


def test_the_timeout_applies_neither_to_startup_nor_to_the_sum_of_steps():
    env_fns = [partial(RandomEnv, constructor_seconds=1.5), *[partial(RandomEnv, step_seconds=0.05)] * 30]
    with closing(WorkerPool(env_fns, RandomEnv(), 1, timeout=SHORT_TIMEOUT)) as pool:
        pool.reset()
        assert pool.step([2] * 31)[1].tolist() == [2] * 31


def test_the_timeout_excludes_a_suspension(tmp_path):
    code = """
        import os, signal, time
        from adareg_benchmark.envs.pool import WorkerPool
        from engine_helpers import RandomEnv

        def suspend_job():
            time.sleep(0.1)
            os.kill(os.getppid(), signal.SIGSTOP)
            time.sleep(2)
            os.kill(os.getppid(), signal.SIGCONT)
            time.sleep(0.1)
            return "resumed"

        print(*WorkerPool([RandomEnv], RandomEnv(), 1, timeout=1).call("evaluate", suspend_job))
    """
    assert start_python(code, tmp_path).communicate(timeout=60) == ("resumed\n", "")


PARENT_CODE = """
    import signal, sys
    from adareg_benchmark.envs import make_vector_env
    from engine_helpers import make_doom_env

    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        pool = make_vector_env([make_doom_env], 1)
        pool.reset(seed=0)
        print("ready", flush=True)
        sys.stdin.read()
        pool.step([0])
    except KeyboardInterrupt:
        sys.exit(130)
    except ChildProcessError:
        sys.exit(3)
"""


@pytest.fixture
def parent(tmp_path):
    with start_python(PARENT_CODE, tmp_path, stdin=subprocess.PIPE, start_new_session=True) as process:
        yield process
        process.kill()


def send_signal(processes, signal_number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


@pytest.mark.parametrize(
    "target, signal_number, exit_code",
    [("parent", signal.SIGKILL, -9), ("all", signal.SIGTERM, -15), ("python", signal.SIGKILL, -9)],
)
def test_no_process_outlives_the_parent(target, signal_number, exit_code, parent):
    assert parent.stdout.readline() == "ready\n"
    root = psutil.Process(parent.pid)
    descendants = root.children(recursive=True)
    (engine,) = find_engines(root)
    targets = {"parent": [root], "all": [root, *descendants], "python": [root, *root.children()]}[target]
    with check_cleanup(descendants, [get_instance_id(engine)]):
        if target == "python":
            send_signal(targets[::-1], signal.SIGSTOP)  # so that none of them can react to another's exit
        send_signal(targets, signal_number)
        assert parent.wait(60) == exit_code
    assert parent.stderr.read() == ""


@pytest.mark.parametrize("target, exit_code", [("parent", -9), ("worker", 3)])
def test_a_kill_while_an_engine_starts_leaves_no_shared_memory(target, exit_code, parent):
    root = psutil.Process(parent.pid)
    (engine,) = wait_until(lambda: find_engines(root))
    engine.suspend()
    instance_id = get_instance_id(engine)
    assert find_shared_memory(instance_id)
    with check_cleanup(root.children(recursive=True), [instance_id]):
        {"parent": root, "worker": engine.parent()}[target].kill()
        assert parent.wait(60) == exit_code


def test_ctrl_c_while_a_worker_starts_prints_nothing(parent):
    root = psutil.Process(parent.pid)
    wait_until(lambda: len(root.children()) == 2)  # the watchdog and the worker
    time.sleep(0.1)
    children = root.children()
    with check_cleanup(children):
        send_signal(children, signal.SIGINT)
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.wait(60) == 130
    assert parent.stderr.read() == ""


def test_an_engine_in_this_process_keeps_no_shared_memory_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(make_vector_env([make_doom_env], 0)) as vector_env:
        vector_env.reset(seed=0)
        assert not find_shared_memory(vector_env.envs[0].unwrapped.game.get_instance_id())


def test_the_engine_directory_exists_until_the_last_engine_has_started(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with manage_engine_files([]):
        with manage_engine_files([]):
            assert os.listdir() == ["_vizdoom"]
        assert os.listdir() == ["_vizdoom"]
    assert os.listdir() == []

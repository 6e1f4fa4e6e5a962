"""The code that runs in a worker process."""

import fcntl
import os
import pickle
import random
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ..in_process import InProcessVectorEnv
from ..miniworld_setup import configure_miniworld
from .channel import POLL_SECONDS, Channel, Reply, Request
from .serialization import pickle_error


class WorkerConfig(NamedTuple):
    env_indices: range
    pickled_env_fns: bytes
    pickled_specs: dict[str, bytes]  # the parent's registry
    env_id: str | None  # of the pool's first environment
    pickled_spaces: bytes  # the observation space and action space of the pool's first environment
    global_seed: np.random.SeedSequence  # for `random` and `np.random`
    cpu_index: int | None  # the worker is pinned to this CPU, modulo the number available


class Heartbeat(gym.Wrapper):
    """Calls `send_heartbeat` before each operation. Attribute access passes straight through to `env`."""

    def __init__(self, env: gym.Env, send_heartbeat: Callable[[], None]) -> None:
        super().__init__(env)
        self.send_heartbeat = send_heartbeat

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.send_heartbeat()
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        self.send_heartbeat()
        return self.env.step(action)

    def get_wrapper_attr(self, name: str) -> Any:
        self.send_heartbeat()
        return self.env.get_wrapper_attr(name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        return self.env.set_wrapper_attr(name, value, force=force)


class Worker:
    def __init__(self, channel: Channel, cleanup: ExitStack) -> None:
        self.channel = channel
        self.cleanup = cleanup
        self.last_heartbeat_time = time.monotonic()

    def start(self, config: WorkerConfig) -> None:
        # ViZDoom exchanges messages with its engine at every tic, which is twice as fast on one CPU.
        if config.cpu_index is not None and hasattr(os, "sched_setaffinity"):
            cpus = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, [cpus[config.cpu_index % len(cpus)]])
        seed_words = config.global_seed.generate_state(8)
        random.seed(seed_words[:4].tobytes())
        np.random.seed(seed_words[4:])
        # A module may register an id that was already copied from the parent.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        envs = []
        with configure_miniworld():  # unpickling may import it
            if config.env_id in config.pickled_specs:
                gym.registry[config.env_id] = pickle.loads(config.pickled_specs[config.env_id])
            expected_spaces = pickle.loads(config.pickled_spaces)
            for index, env_fn in zip(config.env_indices, pickle.loads(config.pickled_env_fns), strict=True):
                env = self.cleanup.enter_context(call_env_fn(env_fn, config.pickled_specs))
                spaces = (env.observation_space, env.action_space)
                if spaces != expected_spaces:
                    raise RuntimeError(f"Environment {index} has the spaces {spaces}, not {expected_spaces}.")
                envs.append(Heartbeat(env, self.send_heartbeat))
                self.send_heartbeat()
        self.vector_env = InProcessVectorEnv(envs)
        self.vector_env.copy = False  # each result is pickled before the next call

    def execute(self, request: Request) -> Any:
        return getattr(self.vector_env, request.method)(*request.args, **request.kwargs)

    def send_heartbeat(self) -> None:
        """Restart the parent's timeout, which therefore applies to each environment and not to their sum."""
        if time.monotonic() - self.last_heartbeat_time > POLL_SECONDS:
            self.channel.send(Reply("heartbeat"))
            self.last_heartbeat_time = time.monotonic()

    def serve_message(self, handler: Callable[[Any], object]) -> None:
        message = self.channel.receive()
        self.last_heartbeat_time = time.monotonic()
        try:
            self.channel.send(Reply("result", handler(message)))
        except BaseException as error:  # includes SystemExit, which a script's `make_env` may raise
            self.channel.send(Reply("error", pickle_error(error)))


def call_env_fn(env_fn: Callable[[], gym.Env], pickled_specs: dict[str, bytes]) -> gym.Env:
    """Copy the parent's other specs only if `env_fn` needs one, because unpickling them may import large modules."""
    try:
        return env_fn()
    except gym.error.UnregisteredEnv:
        for env_id, pickled_spec in pickled_specs.items():
            with suppress(ImportError):
                gym.registry.setdefault(env_id, pickle.loads(pickled_spec))
    return env_fn()


def kill_group_on_eof(pipe_fd: int) -> None:
    """Have Linux send SIGKILL to this process group when `pipe_fd` reaches EOF, while any member has it open."""
    fd = os.open(f"/proc/self/fd/{pipe_fd}", os.O_RDONLY | os.O_NONBLOCK)  # a file description has only one owner
    fcntl.fcntl(fd, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)
    os.set_inheritable(fd, True)


def run_worker(connection_fd: int, alive_fd: int, watchdog_fd: int) -> None:
    """Serve requests until the parent closes the connection. `alive_fd` stays open until this process exits."""
    for fd in (connection_fd, alive_fd):
        os.set_inheritable(fd, False)  # an engine that inherited it would hide this worker's exit
    if sys.platform == "linux":
        kill_group_on_eof(watchdog_fd)  # engines must also exit if all Python processes are killed at once
    with socket.socket(fileno=connection_fd) as connection, ExitStack() as cleanup, suppress(ConnectionError):
        worker = Worker(Channel(connection), cleanup)
        worker.serve_message(worker.start)
        while True:
            worker.serve_message(worker.execute)

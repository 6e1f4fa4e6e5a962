"""The vector environment whose environments run in worker processes."""

import hashlib
import os
import random
import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from .batches import join_batches, slice_batch
from .channel import Request
from .processes import WorkerProcess, WorkerProcesses
from .serialization import pickle_env_fns, pickle_for_worker, pickle_specs
from .worker import WorkerConfig

TIMEOUT = 45.0  # seconds for one environment's step, reset or call


def spawn_global_seeds(count: int) -> list[np.random.SeedSequence]:
    """Derive seeds from the states of `random` and `np.random`, without advancing either."""
    with np.printoptions(threshold=10_000):
        states = repr((random.getstate(), np.random.get_state(legacy=False)))
    return np.random.SeedSequence(int.from_bytes(hashlib.sha256(states.encode()).digest())).spawn(count)


class WorkerPool(gym.vector.VectorEnv):
    """Behaves as `SyncVectorEnv(env_fns, autoreset_mode="Disabled")`, except that every info is `{}`.

    `probe_env` is a result of `env_fns[0]`, and supplies the spaces and the id. An environment's exception is
    re-raised with the worker's traceback as a note. If a worker or an engine exits, or one environment takes more
    than `timeout` seconds, the pool closes and raises ChildProcessError.
    """

    def __init__(
        self, env_fns: Sequence[Callable[[], gym.Env]], probe_env: gym.Env, num_workers: int, timeout: float = TIMEOUT
    ) -> None:
        self.num_envs = len(env_fns)
        self.metadata = probe_env.metadata | {"autoreset_mode": gym.vector.AutoresetMode.DISABLED}
        self.render_mode = probe_env.render_mode
        self.single_observation_space = probe_env.observation_space
        self.single_action_space = probe_env.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

        configs = make_worker_configs(env_fns, probe_env, min(num_workers, self.num_envs))
        self.processes = WorkerProcesses()
        self.stop_processes = weakref.finalize(self, self.processes.stop)
        try:
            self.processes.start(len(configs), timeout)
            workers = self.processes.workers
            self.exchange(dict(zip(workers, configs, strict=True)))
        except BaseException:
            self.close()
            raise
        self.env_slices = {
            worker: slice(config.env_indices.start, config.env_indices.stop)
            for worker, config in zip(workers, configs, strict=True)
        }
        self.observations: dict[WorkerProcess, Any] = dict.fromkeys(workers)  # each worker's latest batch

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is None:
            seed = [None] * self.num_envs
        elif isinstance(seed, int):
            seed = list(range(seed, seed + self.num_envs))
        self.check_length("seed", seed)
        requests = {}
        for worker, env_slice in self.env_slices.items():
            worker_options = options
            if options and "reset_mask" in options:
                self.check_length("reset_mask", options["reset_mask"])
                worker_options = options | {"reset_mask": options["reset_mask"][env_slice]}
                if not any(worker_options["reset_mask"]):
                    continue
            requests[worker] = Request("reset", (), {"seed": seed[env_slice], "options": worker_options})
        for worker, (observations, _) in zip(requests, self.exchange(requests), strict=True):
            self.observations[worker] = observations
        return join_batches(self.single_observation_space, list(self.observations.values())), {}

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        requests = {
            worker: Request("step", (slice_batch(self.single_action_space, actions, env_slice),), {})
            for worker, env_slice in self.env_slices.items()
        }
        observations, rewards, terminated, truncated, _ = zip(*self.exchange(requests), strict=True)
        self.observations = dict(zip(requests, observations, strict=True))
        batch = join_batches(self.single_observation_space, observations)
        return batch, np.concatenate(rewards), np.concatenate(terminated), np.concatenate(truncated), {}

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        requests = dict.fromkeys(self.env_slices, Request("call", (name, *args), kwargs))
        return tuple(chain.from_iterable(self.exchange(requests)))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        self.check_length("values", values)
        slices = self.env_slices.items()
        self.exchange({worker: Request("set_attr", (name, values[env_slice]), {}) for worker, env_slice in slices})

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def close_extras(self, **kwargs: Any) -> None:
        self.stop_processes()

    def check_length(self, name: str, values: Sequence[Any]) -> None:
        if len(values) != self.num_envs:
            raise ValueError(f"{name} has length {len(values)}, but num_envs is {self.num_envs}.")

    def exchange(self, messages: Mapping[WorkerProcess, object]) -> list[Any]:
        if self.closed:
            raise gym.error.ClosedEnvironmentError("The worker pool is closed.")
        try:
            for worker, message in messages.items():
                worker.send(message)
            replies = [worker.receive() for worker in messages]
        except BaseException:  # the replies that are still in transit would be matched to later requests
            self.close()
            raise
        for reply in replies:
            if reply.kind == "error":
                raise reply.value
        return [reply.value for reply in replies]


def make_worker_configs(
    env_fns: Sequence[Callable[[], gym.Env]], probe_env: gym.Env, worker_count: int
) -> list[WorkerConfig]:
    global_seeds = spawn_global_seeds(worker_count)
    env_id = probe_env.unwrapped.spec.id if probe_env.unwrapped.spec else None
    pickled_specs = pickle_specs(env_id)
    pickled_spaces = pickle_for_worker((probe_env.observation_space, probe_env.action_space), set())
    configs = []
    for worker_index, env_indices in enumerate(np.array_split(np.arange(len(env_fns)), worker_count)):
        # The pid spreads concurrent runs over the CPUs. A single worker is not pinned, so two such runs never collide.
        cpu_index = os.getpid() * worker_count + worker_index if worker_count > 1 else None
        config = WorkerConfig(
            env_indices=range(env_indices[0], env_indices[-1] + 1),
            pickled_env_fns=pickle_env_fns([env_fns[index] for index in env_indices.tolist()]),
            pickled_specs=pickled_specs,
            env_id=env_id,
            pickled_spaces=pickled_spaces,
            global_seed=global_seeds[worker_index],
            cpu_index=cpu_index,
        )
        configs.append(config)
    return configs

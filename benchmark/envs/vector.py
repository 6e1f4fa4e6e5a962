"""Chooses the vector environment class."""

import os
import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

import gymnasium as gym
import numpy as np

from .engines import get_engine_name
from .in_process import InProcessVectorEnv
lazy from .minigrid import BatchedMiniGrid, supports
lazy from .pool import WorkerPool


def make_vector_env(env_fns: Sequence[Callable[[], gym.Env]], num_workers: int) -> gym.vector.VectorEnv:
    """Behave as `SyncVectorEnv(env_fns, autoreset_mode="Disabled")`, except that every info is `{}`.

    ViZDoom and MiniWorld run in up to `num_workers` worker processes, or in this process if `num_workers` is 0.
    Other environments always run in this process, in BatchedMiniGrid if it supports all of them.
    """
    if not env_fns or num_workers < 0:
        raise ValueError(f"Expected at least one env_fn and num_workers >= 0, got {len(env_fns)} and {num_workers}.")
    python_random_state = random.getstate()
    numpy_random_state = np.random.get_state()
    envs = [env_fns[0]()]
    engine_name = get_engine_name(envs[0])
    if engine_name in ("miniworld", "vizdoom") and num_workers > 0 and os.name == "posix":
        # The first environment only supplies the spaces, so its constructor must not advance the global generators.
        random.setstate(python_random_state)
        np.random.set_state(numpy_random_state)
        with closing(envs[0]):
            return WorkerPool(env_fns, envs[0], num_workers)
    with ExitStack() as on_error:
        on_error.callback(envs[0].close)
        envs += [on_error.enter_context(env_fn()) for env_fn in env_fns[1:]]
        is_batchable = engine_name == "minigrid" and all(map(supports, envs))
        vector_env = BatchedMiniGrid(envs) if is_batchable else InProcessVectorEnv(envs)
        on_error.pop_all()
    return vector_env

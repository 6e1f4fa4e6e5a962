"""make_vector_env, and the equivalence of its classes with SyncVectorEnv."""

import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from adareg_benchmark.envs import make_env, make_vector_env
from adareg_benchmark.envs.in_process import InProcessVectorEnv
from adareg_benchmark.envs.pool import WorkerPool
from adareg_benchmark.envs.pool.batches import join_batches, slice_batch
from engine_helpers import DiscardInfo, RandomEnv, make_doom_env, run_python
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import concatenate, create_empty_array

SEEDS = [0, 1, 2**32, 2**63, 2**64 - 1]


@pytest.fixture(scope="module")
def pool():
    with ThreadPoolExecutor(1) as executor:  # the pool must outlive the thread that starts it
        pool = executor.submit(WorkerPool, [RandomEnv] * 5, RandomEnv(), 2).result()
    with closing(pool):
        yield pool


def record_trajectory(vector_env, seeds, step_count):
    rng = np.random.default_rng(0)
    results = [vector_env.reset(seed=seeds)]
    for _ in range(step_count):
        results.append(vector_env.step(rng.integers(3, size=vector_env.num_envs)))
        done = results[-1][2] | results[-1][3]
        if done.any():
            results.append(vector_env.reset(options={"reset_mask": done, "step_count": 1}))
    return results


@pytest.mark.parametrize("seeds", [SEEDS, 7])
@pytest.mark.parametrize("use_pool", [False, True])
def test_results_equal_those_of_sync_vector_env(use_pool, seeds, pool):
    vector_env = pool if use_pool else make_vector_env([RandomEnv] * 5, 2)
    expected_env = gym.vector.SyncVectorEnv([lambda: DiscardInfo(RandomEnv())] * 5, autoreset_mode="Disabled")
    actual = record_trajectory(vector_env, seeds, 40)
    assert data_equivalence(actual, record_trajectory(expected_env, seeds, 40), exact=True)
    for name in ("observation_space", "action_space", "single_observation_space", "single_action_space", "metadata"):
        assert getattr(vector_env, name) == getattr(expected_env, name)
    assert vector_env.get_attr("step_count") == expected_env.get_attr("step_count")
    vector_env.set_attr("step_count", [5, 4, 3, 2, 1])
    assert vector_env.get_attr("step_count") == (5, 4, 3, 2, 1)
    assert vector_env.call("evaluate", function=lambda: "result") == ("result",) * 5


def test_joining_slices_of_a_nested_batch_restores_it():
    space = RandomEnv().observation_space
    samples = [space.sample() for _ in range(5)]
    batch = concatenate(space, samples, create_empty_array(space, 5))
    parts = [slice_batch(space, batch, env_slice) for env_slice in (slice(0, 2), slice(2, 5))]
    assert data_equivalence(parts[0], concatenate(space, samples[:2], create_empty_array(space, 2)), exact=True)
    assert data_equivalence(join_batches(space, parts), batch, exact=True)


def test_each_env_fn_is_called_once_in_process():
    envs = [RandomEnv() for _ in range(3)]
    vector_env = make_vector_env([iter(envs).__next__] * 3, 2)
    assert type(vector_env) is InProcessVectorEnv
    assert vector_env.envs == envs


@pytest.mark.parametrize(
    "env_ids, expected_class",
    [
        (["MiniGrid-DoorKey-5x5-v0"] * 2, "BatchedMiniGrid"),
        (["MiniGrid-DoorKey-5x5-v0", "LimitedDoorKey-v0"], "InProcessVectorEnv"),
    ],
)
def test_minigrid_is_batched_only_if_every_environment_is_stock(env_ids, expected_class, monkeypatch):
    spec = gym.envs.registration.EnvSpec("LimitedDoorKey-v0", "minigrid.envs:DoorKeyEnv", max_episode_steps=3)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    env_fns = [partial(make_env, f"minigrid:{env_id}", 42, size=5, disable_env_checker=True) for env_id in env_ids]
    assert type(make_vector_env(env_fns, 2)).__name__ == expected_class


@pytest.mark.parametrize(
    "env_fn, num_workers",
    [(make_doom_env, 2), (partial(make_env, "MiniWorld-MazeS4-v0", 42, max_episode_steps=5), 1)],
    ids=["vizdoom", "miniworld"],
)
def test_engines_give_the_same_frames_in_the_pool_and_in_process(env_fn, num_workers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trajectories = []
    for worker_count, expected_class in ((num_workers, WorkerPool), (0, InProcessVectorEnv)):
        with closing(make_vector_env([env_fn] * 2, worker_count)) as vector_env:
            assert type(vector_env) is expected_class
            trajectories.append(record_trajectory(vector_env, SEEDS[-2:], 12))
        assert os.listdir() == []
    assert data_equivalence(*trajectories, exact=True)


class LevelError(Exception):
    def __init__(self, level, reason):
        super().__init__(f"level {level}: {reason}")
        self.lock = threading.Lock()  # cannot be pickled


@pytest.mark.parametrize("error", [EOFError("truncated"), TimeoutError(110, "slow"), KeyError("key"), SystemExit("no")])
def test_an_environment_error_keeps_its_type_message_and_traceback(error, pool):
    def raise_error():
        raise error

    with pytest.raises(type(error)) as raised:
        pool.call("evaluate", raise_error)
    assert type(raised.value) is type(error)
    assert str(raised.value) == str(error)
    assert "in raise_error" in raised.value.__notes__[0]
    assert pool.get_attr("step_seconds") == (0,) * 5


def test_an_unpicklable_error_keeps_its_type_and_message(pool):
    def raise_error():
        raise LevelError(3, "missing")

    with pytest.raises(LevelError) as raised:
        pool.call("evaluate", raise_error)
    assert str(raised.value) == "level 3: missing"


def test_environments_with_different_spaces_are_refused():
    with pytest.raises(RuntimeError, match="Environment 1 has the spaces"):
        WorkerPool([RandomEnv, partial(RandomEnv, size=3)], RandomEnv(), 1)


@pytest.mark.skipif(sys.platform != "linux", reason="CPU affinity is Linux-only")
def test_workers_are_pinned_to_different_cpus(pool):
    first, *_, last = pool.call("evaluate", partial(os.sched_getaffinity, 0))
    assert len(first) == len(last) == 1
    assert len(first | last) == min(2, len(os.sched_getaffinity(0)))


def test_workers_seed_the_global_generators_from_the_parents_state():
    def sample_in_workers(seed, num_workers):
        random.seed(seed)
        np.random.seed(seed)
        with closing(WorkerPool([RandomEnv] * num_workers, RandomEnv(), num_workers)) as pool:
            samples = pool.call("sample_global_generators")
        assert random.random() == random.Random(seed).random()
        assert np.random.random() == np.random.RandomState(seed).random_sample()
        return samples

    first, second = sample_in_workers(1, 2)
    assert sample_in_workers(1, 1) == (first,)
    assert len({*first, *second, *sample_in_workers(2, 1)[0]}) == 6


SCRIPT = """
import functools
import sys
lazy import optional_module_that_is_missing
lazy import statistics

import gymnasium as gym
import torch
from engine_helpers import RandomEnv


class LocalEnv(RandomEnv):
    def describe(self):
        return statistics.mean([1, get_number()]), "torch" in sys.modules


@functools.cache
def get_number():
    return 5


def make_script_env(env_id):
    if not env_id:
        optional_module_that_is_missing.make_env()
    return gym.make(env_id, disable_env_checker=True)


gym.register("Inner-v0", LocalEnv)
gym.register("Outer-v0", lambda: gym.make("Inner-v0", disable_env_checker=True), max_episode_steps=1)
"""
LOADERS = {
    "main": "exec(open('hidden/script.py').read())",
    "runpy": "import runpy; make_script_env = runpy.run_path('hidden/script.py')['make_script_env']",
    "importable": "sys.path.append('hidden'); from script import make_script_env",
    "not importable": "sys.path.append('hidden'); from script import make_script_env; sys.path.pop()",
}


@pytest.mark.parametrize("loader", LOADERS)
def test_workers_need_neither_the_script_nor_its_registrations(loader, tmp_path):
    (tmp_path / "torch.py").touch()
    (tmp_path / "hidden").mkdir()
    # A spec's entry point in an importable module is imported, so that case uses a registered string.
    script = SCRIPT
    if loader == "importable":
        script += 'gym.registry["Outer-v0"].entry_point = "engine_helpers:RandomEnv"'
    (tmp_path / "hidden/script.py").write_text(script)
    code = f"""
        {LOADERS[loader]}
        from functools import partial
        from adareg_benchmark.envs.pool import WorkerPool

        env_fn = partial(make_script_env, "Outer-v0")
        pool = WorkerPool([env_fn], env_fn(), 1)
        pool.reset(seed=0)
        print(pool.step([0])[3], pool.call("evaluate", lambda: "torch" in sys.modules))
        if {loader != "importable"}:
            print(pool.call("describe"))
    """
    expected = ["[ True] (False,)"] if loader == "importable" else ["[ True] (False,)", "((3, False),)"]
    assert run_python(code, tmp_path) == expected

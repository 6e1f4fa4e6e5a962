"""Prints, as JSON, how fast A3C's workers could step their mazes with no networks.

python -m benchmark.speed.bare_mazes SECONDS
"""

import json
import multiprocessing
import sys
import time
from functools import partial

import numpy as np
from adareg_benchmark.envs import make_env

lazy from a3c_tcmemory import Args


def measure_rate(env_id: str, resolution: int, seconds: float, seed: int) -> float:
    """Steps a second of one environment, with random actions."""
    rng = np.random.default_rng(seed)
    with make_env(env_id, resolution, disable_env_checker=True) as env:
        env.reset(seed=seed)
        step_count = 0
        start_time = time.perf_counter()
        while (elapsed := time.perf_counter() - start_time) < seconds or not step_count:
            _, _, terminated, truncated, _ = env.step(int(rng.integers(env.action_space.n)))
            if terminated or truncated:
                env.reset()
            step_count += 1
    return step_count / elapsed


def main() -> None:
    measure_worker = partial(measure_rate, Args.env_id, Args.resolution, float(sys.argv[1]))
    with multiprocessing.get_context("spawn").Pool(Args.num_workers) as pool:
        rates = pool.map(measure_worker, range(Args.num_workers))
    print(json.dumps({"steps_per_second": sum(rates)}))


if __name__ == "__main__":
    main()

"""Prints, as JSON, the microseconds a step that RIDE spends in each phase, and two lower bounds on them.

python -m benchmark.speed.phases --env-id MiniWorld-MazeS4-v0 --total-timesteps 2e4
"""

import json
import sys
import time
import timeit
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from minigrid.minigrid_env import MiniGridEnv
from torch.utils.flop_counter import FlopCounterMode

import ppo_ride_adareg as script

from .profiler import PhaseProfiler
from .runner import make_temporary_path

PHASES: dict[str, list[Callable]] = {
    "Environments": [script.Envs.step, script.Envs.reset_finished],
    "Layouts": [MiniGridEnv.reset],
    "Acting": [script.collect_rollout],
    "Bonus": [script.Bonus.reward, script.Bonus.update],
    "PPO": [script.compute_advantages, script.update_agent],
    "Logging": [script.Run.log],
}
MATRIX_SIZE = 1024


def train_in_temporary_directory(args: script.Args) -> None:
    with make_temporary_path() as run_directory:
        script.train(replace(args, run_dir=str(run_directory)))


def profile_training(args: script.Args, clock: Callable[[], float] = time.perf_counter) -> dict[str, dict[str, float]]:
    """Microseconds a step in each phase, over the first ("early") and the last ("late") tenth of the run."""
    profiler = PhaseProfiler(PHASES, sample_after="Logging", clock=clock)
    with profiler.enable():
        train_in_temporary_directory(args)
    samples = profiler.samples  # one for each rollout
    if len(samples) < 2:
        sys.exit("Give --total-timesteps for at least two rollouts.")
    rollout_count = max(1, len(samples) // 10)
    step_count = rollout_count * args.num_envs * args.num_steps
    windows = {"early": (samples[0], samples[rollout_count]), "late": (samples[-1 - rollout_count], samples[-1])}
    return {
        window: {phase: 1e6 * (end[phase] - start[phase]) / step_count for phase in end}
        for window, (start, end) in windows.items()
    }


def measure_bare_step(args: script.Args, seconds: float) -> float:
    """Microseconds a step with random actions and no networks."""
    rng = np.random.default_rng(0)
    with closing(script.make_envs(args)) as envs:
        envs.step(np.zeros(args.num_envs, int))  # the first frame compiles the shaders
        step_count = 0
        start_time = time.perf_counter()
        while (elapsed := time.perf_counter() - start_time) < seconds or not step_count:
            envs.reset_finished()
            envs.step(rng.integers(envs.num_actions, size=args.num_envs))
            step_count += args.num_envs
    return 1e6 * elapsed / step_count


def estimate_arithmetic_time(args: script.Args) -> float:
    """Microseconds that a step's products and convolutions would take at the rate of one large matrix product."""
    batch_size = args.num_envs * args.num_steps
    with FlopCounterMode(display=False) as counter:
        train_in_temporary_directory(replace(args, total_timesteps=batch_size, threads=1))
    torch.set_num_threads(args.threads)
    matrix = torch.randn(MATRIX_SIZE, MATRIX_SIZE)
    product_seconds = min(timeit.repeat(lambda: torch.mm(matrix, matrix), repeat=8, number=1))
    flops_per_second = 2 * MATRIX_SIZE**3 / product_seconds
    return 1e6 * counter.get_total_flops() / batch_size / flops_per_second


def main() -> None:
    args = script.parse_args()
    bare = measure_bare_step(args, seconds=min(2, args.total_timesteps / 2e4))
    windows = profile_training(args)
    print(json.dumps({**windows, "bare": bare, "arithmetic": estimate_arithmetic_time(args)}))


if __name__ == "__main__":
    main()

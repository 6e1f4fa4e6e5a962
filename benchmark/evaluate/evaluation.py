"""Plays a fixed number of episodes, and prints their statistics."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..report.stats import compute_mean_interval
from .players import open_a3c_player, open_ppo_player
from .protocols import Maze, Step
from .trained_run import TrainedRun

MAX_ENV_COUNT = 16
DEFAULT_PPO_EPISODE_COUNT = 100
DEFAULT_A3C_EPISODE_COUNT = 16
RANDOM_WALK_COUNT = 100


class Episode(NamedTuple):
    episode_return: float
    length: int
    is_cut_off: bool
    coverage: float


def evaluate_run(run: TrainedRun, episode_count: int | None, seed: int, greedy: bool, max_steps: int) -> None:
    default_count = DEFAULT_PPO_EPISODE_COUNT if run.script.is_ppo else DEFAULT_A3C_EPISODE_COUNT
    quotas = np.bincount(np.arange(episode_count or default_count) % MAX_ENV_COUNT)
    if run.script.is_ppo:
        with open_ppo_player(run, len(quotas), seed) as ppo_player:
            episodes = collect_episodes(ppo_player.iterate_steps(greedy, max_steps), quotas, max_steps)
        print_returns(run, episodes, greedy, max_steps)
        return
    with open_a3c_player(run, len(quotas), seed) as player:
        episodes = collect_episodes(player.iterate_steps(greedy, max_steps), quotas, max_steps)
        print_returns(run, episodes, greedy, max_steps)
        if player.mazes:
            step_count = max(episode.length for episode in episodes)
            print(f"mean coverage {format_mean([episode.coverage for episode in episodes])}")
            print(f"a random walk covers {measure_random_coverage(player.mazes[0], step_count):.3f}")
        if (accuracy := player.measure_tc_accuracy()) is not None:
            print(f"TC accuracy {accuracy:.3f}")


def collect_episodes(steps: Iterator[Step], quotas: np.ndarray, max_steps: int) -> list[Episode]:
    """Return the first `quotas[i]` episodes of each environment i, which `steps` must restart at `max_steps`.

    The first episodes to end in any environment would be the short ones.
    """
    remaining_counts = quotas.copy()
    returns = np.zeros(len(quotas))
    episodes = []
    while remaining_counts.any():
        step = next(steps)
        returns += step.reward
        has_ended = step.is_done | (step.length >= max_steps)
        for i in np.flatnonzero(has_ended & (remaining_counts > 0)):
            episodes.append(Episode(returns[i], int(step.length[i]), not step.is_done[i], step.coverage[i]))
            remaining_counts[i] -= 1
        returns[has_ended] = 0
    return episodes


def measure_random_coverage(maze: Maze, step_count: int) -> float:
    rng = np.random.default_rng(0)
    coverages = []
    for seed in range(RANDOM_WALK_COUNT):
        maze.reset(seed=seed)
        coverages.append(max(map(maze.move, rng.integers(maze.action_space.n, size=step_count).tolist())))
    return float(np.mean(coverages))


def format_mean(values: list[float]) -> str:
    text = f"{np.mean(values):.3f}"
    if len(values) > 1:
        low, high = compute_mean_interval(values)
        text += f" (95% interval {low:.3f} to {high:.3f})"
    return f"{text}, from {min(values):.3f} to {max(values):.3f}"


def print_returns(run: TrainedRun, episodes: list[Episode], greedy: bool, max_steps: int) -> None:
    mode = "greedy" if greedy else "sampled"
    print(f"{run.args.env_id}, {len(episodes)} {mode} episodes after {run.checkpoint['step']:,} steps of training")
    print(f"mean return {format_mean([episode.episode_return for episode in episodes])}")
    print(f"mean length {np.mean([episode.length for episode in episodes]):.1f}")
    if cut_off_count := sum(episode.is_cut_off for episode in episodes):
        print(f"{cut_off_count} episodes were cut off at --max-steps {max_steps}, and count with their return so far.")

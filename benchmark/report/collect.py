"""Summarizing run directories as results, with one run's episodes in memory at a time."""

from pathlib import Path

import numpy as np

from ..files import UserError
from .episodes import Episodes, make_empty_episodes, read_episodes
from .pooling import check_poolable, compute_settings_hash
from .portable import build_portable_command
from .results import Curve, Result, Status
from .runs import Run, Summary, find_runs
from .stats import MIN_WINDOW_SIZE, compute_running_mean, compute_window_size, find_threshold_index

MAX_CURVE_POINTS = 200
AVERAGED_COLUMNS = ("return", "coverage")


def collect_results(
    root_directory: Path, threshold: float | None = None, allow_code_changes: bool = False
) -> list[Result]:
    """Summarize every run under `root_directory`. A `threshold` overrides the recorded ones."""
    runs = find_runs(root_directory)
    check_poolable(runs, allow_code_changes)
    return [summarize_run(run, run.job.threshold if threshold is None else threshold) for run in runs]


def summarize_run(run: Run, threshold: float | None) -> Result:
    job = run.job
    episodes = read_episodes(job.run_directory / "episodes.csv") if run.steps else make_empty_episodes()
    episode_count = len(episodes["step"])
    window_size = compute_window_size(run.config.num_envs)
    check_against_summary(run, episodes["return"], window_size)

    averaged = dict(episodes)
    for name in episodes.keys() & AVERAGED_COLUMNS:
        averaged[name] = compute_running_mean(episodes[name], window_size)
    solved_index = None if threshold is None else find_threshold_index(averaged["return"], threshold, window_size)

    steps = int(episodes["step"].max(initial=run.steps))  # a live run may have logged more since `find_runs`
    seconds = run.summary.seconds if run.summary.finished else episodes["seconds"].max(initial=run.summary.seconds)
    budget = job.budget or run.config.total_timesteps or None
    return Result(
        task=job.task,
        arm=job.arm,
        seed=job.seed,
        status=determine_status(run, steps, budget),
        budget=budget,
        steps=steps,
        seconds=round(seconds, 3),
        threshold=threshold,
        solved_step=None if solved_index is None else int(episodes["step"][solved_index]),
        solved_seconds=None if solved_index is None else episodes["seconds"][solved_index],
        final_return=episodes["return"][-window_size:].mean() if episode_count else None,
        window_size=window_size,
        episode_count=episode_count,
        command=build_portable_command(job),
        settings_hash=compute_settings_hash(run),
        commits=run.list_attempt_values("commit"),
        script_hashes=run.list_attempt_values("script_hash"),
        environment_hashes=run.list_attempt_values("environment_hash"),
        hardware=run.list_attempt_values("hardware"),
        curve=downsample_curve(averaged, window_size),
        maze=compute_maze_measures(episodes, run.summary, window_size),
    )


def check_against_summary(run: Run, returns: np.ndarray, window_size: int) -> None:
    """Refuse a finished run whose last episodes do not average to the mean_return in its summary.json."""
    if not run.summary.finished or run.summary.mean_return is None:
        return
    # Format 1 averaged MIN_WINDOW_SIZE episodes. After migration, that window grows to `window_size`.
    suffix_means = compute_running_mean(returns[::-1][:window_size], window_size)
    candidates = suffix_means[min(MIN_WINDOW_SIZE, len(returns)) - 1 :]
    if not np.isclose(candidates, run.summary.mean_return, rtol=1e-6).any():
        raise UserError(
            f"{run.job.run_directory / 'episodes.csv'} has lost or changed rows: it disagrees with mean_return in "
            "summary.json. Restore the file, or move the run out of this directory."
        )


def determine_status(run: Run, steps: int, budget: int | None) -> Status:
    """A run whose job has since been given a larger budget or another target is unfinished, whatever its summary."""
    if not run.summary.finished:
        return "unfinished"
    if budget is None or steps >= budget:
        return "finished"
    if run.job.stop_at_return is not None and run.job.stop_at_return == run.config.stop_at_return:
        return "stopped"
    return "unfinished"


def downsample_curve(columns: Episodes, window_size: int) -> Curve:
    """Keep the latest episode at each of MAX_CURVE_POINTS evenly spaced steps, rounded to five significant digits."""
    steps = columns["step"]
    if not len(steps):
        return {name: [] for name in columns}
    # The first episodes to end are the shortest, so the curve starts with the first full window. With few
    # environments that bias is small, and a short run's curve starts after a tenth of its episodes.
    start_index = min(window_size, len(steps)) - 1
    if window_size == MIN_WINDOW_SIZE:
        start_index = min(start_index, len(steps) // 10)
    grid = np.linspace(steps[start_index], steps[-1], MAX_CURVE_POINTS)
    indices = np.unique(steps.searchsorted(grid, side="right") - 1)
    curve = {name: [float(f"{value:.5g}") for value in column[indices].tolist()] for name, column in columns.items()}
    curve["step"] = steps[indices].astype(int).tolist()
    return curve


def compute_maze_measures(episodes: Episodes, summary: Summary, window_size: int) -> dict[str, float | None]:
    """Return the final mean coverage, the best of one episode (MER), and the steps to a mean of 80% and 90% (IQRE)."""
    measures: dict[str, float | None] = {}
    if "coverage" in episodes:
        running_means = compute_running_mean(episodes["coverage"], window_size)
        measures["coverage"] = float(running_means[-1])
        measures["mer"] = float(episodes["coverage"].max())
        for percent in (80, 90):
            index = find_threshold_index(running_means, percent / 100, window_size)
            measures[f"iqre_{percent}"] = None if index is None else int(episodes["step"][index])
        measures["tc_accuracy"] = summary.tc_accuracy
    return measures | summary.model_dump(include={"probe_accuracy", "posm"}, exclude_none=True)

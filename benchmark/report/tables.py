"""The numbers of a report: one row for each arm on a task, each pair of arms, and each run."""

import math
from dataclasses import dataclass
from itertools import chain, combinations
from statistics import fmean, median

from .results import Result, group_by_task_and_arm
from .stats import compute_interquartile_mean, compute_mean_interval, compute_probability_greater

MAZE_MEASURES = ("coverage", "mer", "iqre_80", "iqre_90", "tc_accuracy")

type CsvRow = dict[str, str | float | None]


@dataclass
class ArmRow:
    """The fields are the columns of table.csv. None marks an undefined value."""

    task: str
    arm: str
    budget: int | None
    threshold: float | None
    seeds: int
    solved: int | None
    median_steps_to_threshold: float | None
    median_seconds_to_threshold: float | None
    final_return_iqm: float | None
    final_return_low: float | None  # the 95% interval of final_return_mean
    final_return_high: float | None
    ended_early: int
    median_seconds: float
    median_steps_per_second: float | None
    notes: str
    final_return_mean: float | None
    final_episodes: int | None  # the smallest number of episodes in any seed's final return


@dataclass
class PairRow:
    """The fields are the columns of pairs.csv."""

    task: str
    arm: str
    other_arm: str
    p_fewer_steps: float | None
    p_higher_return: float | None


def list_final_returns(runs: list[Result]) -> list[float]:
    return [run.final_return for run in runs if run.final_return is not None]


def have_same_threshold(runs: list[Result]) -> bool:
    return runs[0].threshold is not None and all(run.threshold == runs[0].threshold for run in runs)


def count_final_episodes(runs: list[Result]) -> int | None:
    counts = [run.final_episode_count for run in runs if run.final_return is not None]
    known_counts = [count for count in counts if count is not None]
    return min(known_counts) if counts and known_counts == counts else None


def format_notes(runs: list[Result], task_runs: list[Result]) -> str:
    """Describe what limits a comparison of one arm's `runs` with the other `task_runs`."""
    run_counts = {
        "stopped at the threshold": sum(run.status == "stopped" for run in runs),
        "unfinished": sum(run.status == "unfinished" for run in runs),
        "without an episode": sum(run.final_return is None for run in runs),
    }
    distinct_values: dict[str, set[object]] = {
        "unequal budgets": {run.budget for run in task_runs if run.budget},
        "unequal thresholds": {run.threshold for run in task_runs},
        "unequal environment code": {value for run in task_runs for value in run.environment_hashes},
        "script edited between runs": {value for run in runs for value in run.script_hashes},
    }
    notes = [f"{count} {description}" for description, count in run_counts.items() if count]
    notes += [description for description, values in distinct_values.items() if len(values) > 1]
    return "; ".join(notes)


def build_arm_row(runs: list[Result], task_runs: list[Result]) -> ArmRow:
    returns = list_final_returns(runs)
    low, high = compute_mean_interval(returns) if len(returns) > 1 else (None, None)
    has_threshold = have_same_threshold(runs)
    rates = [run.steps / run.seconds for run in runs if run.seconds]
    return ArmRow(
        task=runs[0].task,
        arm=runs[0].arm,
        budget=max((run.budget for run in runs if run.budget), default=None),
        threshold=runs[0].threshold if has_threshold else None,
        seeds=len(runs),
        solved=sum(run.solved_step is not None for run in runs) if has_threshold else None,
        median_steps_to_threshold=median(run.steps_to_threshold for run in runs) if has_threshold else None,
        median_seconds_to_threshold=median(run.seconds_to_threshold for run in runs) if has_threshold else None,
        final_return_iqm=compute_interquartile_mean(returns) if returns else None,
        final_return_low=low,
        final_return_high=high,
        ended_early=sum(run.status != "finished" for run in runs),
        median_seconds=median(run.seconds for run in runs),
        median_steps_per_second=median(rates) if rates else None,
        notes=format_notes(runs, task_runs),
        final_return_mean=fmean(returns) if returns else None,
        final_episodes=count_final_episodes(runs),
    )


def build_arm_rows(results: list[Result]) -> list[ArmRow]:
    rows = []
    for arms in group_by_task_and_arm(results).values():
        task_runs = list(chain.from_iterable(arms.values()))
        rows += [build_arm_row(runs, task_runs) for runs in arms.values()]
    return rows


def build_pair_row(first: list[Result], second: list[Result]) -> PairRow:
    row = PairRow(first[0].task, first[0].arm, second[0].arm, p_fewer_steps=None, p_higher_return=None)
    if have_same_threshold(first + second):
        first_steps = [run.steps_to_threshold for run in first]
        second_steps = [run.steps_to_threshold for run in second]
        row.p_fewer_steps = compute_probability_greater(second_steps, first_steps)
    # The return of a run that ended before its budget is not comparable.
    if all(run.status == "finished" and run.final_return is not None for run in first + second):
        row.p_higher_return = compute_probability_greater(list_final_returns(first), list_final_returns(second))
    return row


def build_pair_rows(results: list[Result]) -> list[PairRow]:
    tasks = group_by_task_and_arm(results).values()
    return [build_pair_row(first, second) for arms in tasks for first, second in combinations(arms.values(), 2)]


def get_maze_measure(run: Result, name: str) -> float | None:
    """An IQRE whose coverage the run never reached is infinite."""
    value = run.maze.get(name)
    if value is None and name in run.maze and name.startswith("iqre"):
        return math.inf
    return value


def build_maze_rows(results: list[Result]) -> list[CsvRow]:
    names = dict.fromkeys(chain(MAZE_MEASURES, *(run.maze for run in results)))
    return [
        {"task": run.task, "arm": run.arm, "seed": run.seed, **{name: get_maze_measure(run, name) for name in names}}
        for run in results
        if run.maze
    ]


def build_run_row(run: Result) -> CsvRow:
    return {
        "task": run.task,
        "arm": run.arm,
        "seed": run.seed,
        "status": run.status,
        "budget": run.budget,
        "threshold": run.threshold,
        "steps_to_threshold": None if run.threshold is None else run.steps_to_threshold,
        "seconds_to_threshold": run.solved_seconds,
        "final_return": run.final_return,
        "steps": run.steps,
        "seconds": run.seconds,
        "steps_per_second": run.steps / run.seconds if run.seconds else None,
        "commit": " + ".join(run.commits),
        "hardware": " + ".join(run.hardware),
        "command": run.command,
        "final_episodes": run.final_episode_count,
    }

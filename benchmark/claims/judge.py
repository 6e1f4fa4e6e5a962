"""Computing verdicts from results, by the rules of docs/replication.md."""

import warnings
from dataclasses import dataclass
from enum import StrEnum
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import stats

from ..report.results import Result
from .schema import Claim, Expectation, Measure, Preset

MIN_SEEDS = 5
MIN_SEEDS_WITHOUT_OVERLAP = 3
MIN_LEARNED_SCORE = 0.02  # if no run scores this much, the horizon is too short to distinguish the arms
SCORE_GRID_POINTS = 1000


class Verdict(StrEnum):
    HOLDS = "holds"
    FAILS = "does not hold"
    UNDECIDED = "not decided"


class Effect(NamedTuple):
    """A difference of two means, with its 95% confidence interval."""

    difference: float
    low: float
    high: float


def compute_score(run: Result, measure: Measure, horizon: float | None) -> float | None:
    """Return None if the run has not reached `horizon`. A curve counts as 0 before its first point."""
    if measure in ("probe_accuracy", "posm"):
        return run.maze.get(measure) if run.status == "finished" else None
    if horizon is None or run.steps < horizon or not run.curve["step"]:
        return None
    grid = np.linspace(0, horizon, SCORE_GRID_POINTS + 1)[1:]
    values = np.interp(grid, run.curve["step"], run.curve.get("coverage", run.curve["return"]), left=0)
    match measure:
        case "mean":
            return float(values.mean())
        case "final":
            return float(values[-1])
        case "decline":
            return float(values.max() - values[-1])


def list_scores(runs: list[Result], measure: Measure, horizon: float | None) -> list[float]:
    scores = [compute_score(run, measure, horizon) for run in runs]
    return [score for score in scores if score is not None]


@dataclass
class Comparison:
    """One part of a claim: two arms on one task."""

    title: str
    measure: Measure
    expect: Expectation
    margin: float
    horizon: float | None
    first_scores: list[float]
    second_scores: list[float]

    @property
    def seed_count(self) -> int:
        return min(len(self.first_scores), len(self.second_scores))

    def compute_effect(self) -> Effect:
        """Return the first arm's mean minus the second's, with Welch's interval. Each arm needs two seeds."""
        difference = float(np.mean(self.first_scores) - np.mean(self.second_scores))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Precision loss")  # SciPy warns if all scores of an arm are equal
            low, high = stats.ttest_ind(self.first_scores, self.second_scores, equal_var=False).confidence_interval()
        if np.isnan(low):  # both variances are 0
            return Effect(difference, difference, difference)
        return Effect(difference, float(low), float(high))

    def has_enough_seeds(self) -> bool:
        if self.seed_count < MIN_SEEDS_WITHOUT_OVERLAP:
            return False
        first, second = self.first_scores, self.second_scores
        return self.seed_count >= MIN_SEEDS or min(first) > max(second) or min(second) > max(first)

    def decide_verdict(self) -> Verdict:
        if not self.has_enough_seeds():
            return Verdict.UNDECIDED
        if self.measure in ("mean", "final") and max(self.first_scores + self.second_scores) < MIN_LEARNED_SCORE:
            return Verdict.UNDECIDED
        difference, low, high = self.compute_effect()
        match self.expect:
            case "more":
                holds = low > 0 and difference >= self.margin
                fails = high < self.margin
            case "at least":
                holds = low > -self.margin
                fails = high < -self.margin
            case "same":
                holds = -self.margin < low and high < self.margin
                fails = high < -self.margin or low > self.margin
        if holds:
            return Verdict.HOLDS
        return Verdict.FAILS if fails else Verdict.UNDECIDED


def select_runs(results: list[Result], name: str, default_task: str) -> list[Result]:
    """`name` is "ARM", or "ARM @ TASK" for a task other than `default_task`."""
    arm, _, task = name.partition(" @ ")
    return [run for run in results if run.arm == arm and run.task == (task or default_task)]


def build_comparisons(claim: Claim, preset: Preset, results: list[Result]) -> list[Comparison]:
    comparisons = []
    for test in claim.tests:
        for task, (first_arm, second_arm) in product(test.tasks, test.pairs):
            horizon = claim.get_horizon(preset, task)
            first_scores = list_scores(select_runs(results, first_arm, task), test.measure, horizon)
            second_scores = list_scores(select_runs(results, second_arm, task), test.measure, horizon)
            title = f"{task}: {first_arm} against {second_arm}"
            comparisons.append(
                Comparison(title, test.measure, test.expect, test.margin, horizon, first_scores, second_scores)
            )
    return comparisons


def decide_claim(comparisons: list[Comparison]) -> Verdict:
    """A claim asserts all of its parts, so one failing part decides it."""
    verdicts = {comparison.decide_verdict() for comparison in comparisons}
    if Verdict.FAILS in verdicts:
        return Verdict.FAILS
    return Verdict.HOLDS if verdicts == {Verdict.HOLDS} else Verdict.UNDECIDED

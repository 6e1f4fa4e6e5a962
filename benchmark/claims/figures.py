"""The figure of a study: a sweep over β, the TC-network's probes, or learning curves."""

import numpy as np
from matplotlib.figure import Figure

from ..report.curves import FigureOptions, assign_colors, draw_figure
from ..report.results import Result, group_by_task_and_arm, list_arms
from .judge import list_scores
from .studies import PROBE_LABELS, build_sweep, is_sweep


def draw_probes(results: list[Result]) -> Figure:
    tasks = group_by_task_and_arm(results)
    groups = {f"{arm} @ {task}": runs for task, arms in tasks.items() for arm, runs in arms.items()}
    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, (measure, label) in zip(figure.subplots(1, 2, sharey=True), PROBE_LABELS.items(), strict=True):
        for name, runs in reversed(groups.items()):
            scores = list_scores(runs, measure, horizon=None)
            axes.plot(scores, [name] * len(scores), "o", color="C0", alpha=0.5)
        axes.set_xlabel(f"{label}, for each seed")
        axes.locator_params(axis="x", nbins=5)
    return figure


def draw_sweep(results: list[Result]) -> Figure:
    figure = Figure(figsize=(6.5, 3.4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="β", ylabel="Mean return over the run")
    for arm, scores_by_beta in build_sweep(results).items():
        betas = sorted(scores_by_beta)
        (line,) = axes.plot(betas, [np.mean(scores_by_beta[beta]) for beta in betas], label=arm)
        for beta, scores in scores_by_beta.items():
            axes.plot([beta] * len(scores), scores, ".", color=line.get_color(), alpha=0.5)
    axes.xaxis.set_major_formatter("{x:g}")
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def draw_study(results: list[Result]) -> Figure | None:
    """Return None if no run has data yet."""
    if any("posm" in run.maze for run in results):
        return draw_probes(results)
    runs = [run for run in results if run.curve["step"]]
    if not runs:
        return None
    if is_sweep(runs):
        return draw_sweep(runs)
    y = "coverage" if all("coverage" in run.curve for run in runs) else "return"
    return draw_figure(runs, "step", y, assign_colors(list_arms(runs)), FigureOptions())

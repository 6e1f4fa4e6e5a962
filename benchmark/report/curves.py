"""Learning curves: one panel for each task, and one line with a confidence band for each arm."""

import io
import math
import textwrap
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from matplotlib.typing import ColorType

from ..files import UserError
from .results import Result, group_by_task_and_arm, list_arms
from .stats import compute_mean_interval

STYLE: Any = {
    "text.parse_math": False,  # a $ in a user's label is plain text
    "pdf.fonttype": 42,  # TrueType, since publishers reject Type 3 fonts
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
}
AXIS_LABELS = {
    "step": "Steps",
    "seconds": "Wall time (s)",
    "return": "Return",
    "c_ext": "C_ext",
    "coverage": "Coverage",
}
GRID_POINTS = 200
FIGURE_CREATOR = "adareg-benchmark report"  # metadata that distinguishes a report's figures from a user's files
PNG_DPI = 150
CHARACTERS_PER_INCH = 14  # of the legend's title
FIGURE_TOO_SMALL = "The panels and legend do not fit. Give a larger --figure-size, fewer --arms or shorter --labels."


@dataclass(frozen=True)
class FigureOptions:
    smoothing: float = 0.0  # the width of the moving average, as a fraction of each arm's x range
    size: tuple[float, float] | None = None  # inches


class AlignedCurves(NamedTuple):
    grid: np.ndarray  # [GRID_POINTS]
    values: np.ndarray  # [runs, GRID_POINTS]
    first_end: float  # the x at which the first run ends; infinite if all reach the end of the grid


def align_curves(runs: list[Result], x: str, y: str) -> AlignedCurves:
    """Interpolate the runs on a common grid.

    A run that has ended keeps its last value, because omitting it would leave only the slowest seeds in the mean.
    """
    start = max(run.curve[x][0] for run in runs)
    end = max(run.curve[x][-1] for run in runs)
    grid = np.linspace(start, end, GRID_POINTS)
    values = np.array([np.interp(grid, run.curve[x], run.curve[y]) for run in runs])
    # Runs with equal budgets log their last episodes at different steps, which does not count as ending early.
    early_ends = [run.curve[x][-1] for run in runs if x == "seconds" or run.steps < 0.99 * end]
    return AlignedCurves(grid, values, min(early_ends, default=math.inf))


def smooth_curves(values: np.ndarray, smoothing: float) -> np.ndarray:
    """Apply a centered moving average to each row. It narrows near the ends, so it shifts no curve in time."""
    point_count = values.shape[1]
    indices = np.arange(point_count)
    radii = np.minimum(math.ceil(smoothing * point_count / 2), np.minimum(indices, indices[::-1]))
    is_in_window = np.abs(indices[:, None] - indices) <= radii
    return values @ (is_in_window / is_in_window.sum(axis=0))


def assign_colors(arms: list[str]) -> dict[str, ColorType]:
    palette = matplotlib.color_sequences["tab20"]  # pairs of a dark and a light color
    colors = palette[::2] + palette[1::2]
    return {arm: colors[index % len(colors)] for index, arm in enumerate(arms)}


def draw_arm(axes: Axes, curves: AlignedCurves, color: ColorType) -> None:
    """Draw the mean as a solid line until the first run ends, and dashed after that."""
    grid, values, first_end = curves
    mean = values.mean(axis=0)
    if len(values) > 1:
        low, high = compute_mean_interval(values)
        axes.fill_between(grid, low, high, color=color, alpha=0.18, linewidth=0)
    solid_count = max(1, int(grid.searchsorted(first_end, side="right")))
    axes.plot(grid[:solid_count], mean[:solid_count], color=color, marker="o" if grid[0] == grid[-1] else "")
    if solid_count < len(grid):
        axes.plot(grid[solid_count - 1 :], mean[solid_count - 1 :], color=color, linestyle="--")


def draw_panel(axes: Axes, runs: list[Result], x: str, y: str, colors: dict[str, ColorType], smoothing: float) -> None:
    """Draw the runs of one task."""
    task = runs[0].task
    y_values = []
    for arm, arm_runs in group_by_task_and_arm(runs)[task].items():
        curves = align_curves(arm_runs, x, y)
        draw_arm(axes, curves._replace(values=smooth_curves(curves.values, smoothing)), colors[arm])
        y_values += [curves.values.min(), curves.values.max()]
    if y == "return":
        for threshold in sorted({run.threshold for run in runs if run.threshold is not None}):
            axes.axhline(threshold, color="gray", linestyle=":", linewidth=1)
            y_values.append(threshold)
    else:
        y_values += [0, 1]
    # With few seeds a band can extend far beyond every run's values, so the runs set the limits.
    margin = 0.04 * (max(y_values) - min(y_values) or 1)
    axes.set_ylim(min(y_values) - margin, max(y_values) + margin)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if x == "step" else "{x:,g}")
    axes.set_xlabel(AXIS_LABELS[x])
    axes.set_ylabel(AXIS_LABELS[y])
    unfinished_count = sum(run.status == "unfinished" for run in runs)
    title = f"{task}\n({unfinished_count} of {len(runs)} runs unfinished)" if unfinished_count else task
    axes.set_title(title, y=1)  # an explicit y skips the search for a position, which measures every tick label


def add_legend(figure: Figure, arm_colors: dict[str, ColorType], smoothing: float) -> Legend:
    """Add a legend below the panels, with as few rows as the figure's width allows."""
    labels = list(arm_colors)
    handles = [Line2D([], [], color=color) for color in arm_colors.values()]
    line_styles = {line.get_linestyle() for axes in figure.axes for line in axes.lines}
    for line_style, label in ((":", "threshold"), ("--", "ended runs held")):
        if line_style in line_styles:
            labels.append(label)
            handles.append(Line2D([], [], color="gray", linestyle=line_style))
    title = "Mean over seeds, 95% t interval"
    if smoothing:
        title += f", {smoothing * 100:g}% smoothing"

    def create_legend(column_count: int) -> Legend:
        return figure.legend(
            handles, labels, loc="outside lower center", ncols=column_count, frameon=False, columnspacing=1
        )

    single_column = create_legend(1)
    column_width = single_column.get_window_extent().width / figure.dpi
    single_column.remove()
    max_column_count = max(1, int(figure.get_figwidth() / column_width))
    row_count = math.ceil(len(labels) / max_column_count)
    legend = create_legend(math.ceil(len(labels) / row_count))
    legend.set_title(textwrap.fill(title, int(figure.get_figwidth() * CHARACTERS_PER_INCH)))
    return legend


def draw_figure(results: list[Result], x: str, y: str, colors: dict[str, ColorType], options: FigureOptions) -> Figure:
    """Plot the curve column `y` against the column `x`. Every run must have at least one point."""
    tasks = list(group_by_task_and_arm(results))
    column_count = 2 if len(tasks) == 4 else min(3, len(tasks))
    row_count = math.ceil(len(tasks) / column_count)
    width, height = options.size or (1.8 + 3.4 * column_count, 3 * row_count + 0.2)
    figure = Figure(figsize=(width, height), dpi=PNG_DPI, layout="constrained")
    FigureCanvasAgg(figure)
    for panel_number, task in enumerate(tasks, 1):
        axes = figure.add_subplot(row_count, column_count, panel_number)
        draw_panel(axes, [run for run in results if run.task == task], x, y, colors, options.smoothing)
    shown_arms = list_arms(results)
    shown_colors = {arm: color for arm, color in colors.items() if arm in shown_arms}
    legend = add_legend(figure, shown_colors, options.smoothing)
    legend_width, legend_height = np.divide(legend.get_window_extent().size, figure.dpi)
    if options.size is None:
        figure.set_size_inches(max(width, legend_width), height + legend_height)
    elif legend_width > width:
        raise UserError(FIGURE_TOO_SMALL)
    return figure


def render_figure(figure: Figure) -> dict[str, bytes]:
    """Return the PNG and the PDF by file suffix. Equal figures give equal bytes."""
    png = io.BytesIO()
    pdf = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "constrained_layout not applied")
        try:
            ConstrainedLayoutEngine().execute(figure)
        except UserWarning:
            raise UserError(FIGURE_TOO_SMALL) from None
    figure.set_layout_engine(None)  # savefig would compute the layout again for each format
    figure.savefig(png, format="png", metadata={"Software": FIGURE_CREATOR})
    figure.savefig(pdf, format="pdf", metadata={"Creator": FIGURE_CREATOR, "CreationDate": None})
    return {".png": png.getvalue(), ".pdf": pdf.getvalue()}

"""`watch` for the PPO scripts: a GIF of the agent beside its bonus, and a heat map of its visits."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageDraw, ImageOps

from .outputs import write_outputs
from .ppo_recording import Recording, record_episode
from .scene import PICTURE_SIZE
from .trained_run import TrainedRun

# In pixels
MARGIN = 10
HEADER_HEIGHT = 40
WIDTH = PICTURE_SIZE + 520
HEIGHT = HEADER_HEIGHT + PICTURE_SIZE + MARGIN

UNRENDERED_FRAME_COUNT = 50
POSITION_BIN_COUNT = 30  # along each axis, where there is no grid
STYLE: Any = {
    "text.parse_math": False,  # a $ in an environment's id is plain text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}


def watch_ppo_run(run: TrainedRun, seeds: Iterable[int], greedy: bool, max_steps: int) -> None:
    recordings = [record_episode(run, seed, greedy, max_steps) for seed in seeds]
    task = run.args.env_id.rpartition(":")[2]
    print(*map(format_summary, recordings), sep="\n")
    with matplotlib.rc_context(STYLE):
        animations = [animate_episode(recording, f"{task}: {format_summary(recording)}") for recording in recordings]
        located = [recording for recording in recordings if recording.positions]
        heat_map = draw_heat_map(located, f"{task} after {run.checkpoint['step']:,} steps") if located else None
        write_outputs(run.options.run_directory, animations, heat_map, f"{task} gives no position")


def format_outcome(recording: Recording) -> str:
    return f"return {sum(recording.rewards):.2f} in {len(recording.rewards)} steps"


def format_summary(recording: Recording) -> str:
    first_visit_sum = recording.accumulate_bonus(revisits=False)[-1]
    revisit_sum = recording.accumulate_bonus(revisits=True)[-1]
    return f"{format_outcome(recording)}; bonus {first_visit_sum:+.3f} on first visits, {revisit_sum:+.3f} on revisits"


def render_figure(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def draw_charts(recording: Recording, title: str) -> tuple[Image.Image, list[Axes]]:
    """Return the whole frame except the environment's picture, and the three panels."""
    figure = Figure(figsize=(WIDTH / 100, HEIGHT / 100), dpi=100)
    layout = dict(left=(PICTURE_SIZE + 110) / WIDTH, right=0.98, bottom=0.1, top=0.85, hspace=0.2)
    bonus_axes, weight_axes, sum_axes = figure.subplots(3, sharex=True, gridspec_kw=layout, height_ratios=[3, 2, 3])
    steps = np.arange(len(recording.bonuses) + 1)
    for label, color, revisits in (("first visits", "tab:blue", False), ("revisits", "tab:red", True)):
        bonuses = np.where(np.equal(recording.is_revisit, revisits), recording.bonuses, 0)
        bonus_axes.stairs(bonuses, steps, fill=True, color=color, label=label)
        sum_axes.plot(steps, recording.accumulate_bonus(revisits), color=color)
    weight_axes.stairs(recording.weights, steps, baseline=None, color="black", linewidth=1.5)
    sum_axes.plot(steps, np.cumsum([0, *recording.rewards]), color="tab:green", label="task reward")
    bonus_axes.set(ylabel="Bonus", xlim=(0, steps[-1]))
    weight_axes.set(ylabel="Weight C", ylim=(-0.05, 1.05))
    sum_axes.set(ylabel="Sum of C × bonus", xlabel="Step")
    sum_axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in figure.axes:
        axes.grid(alpha=0.25)
    figure.align_ylabels()
    figure.legend(loc="upper right", bbox_to_anchor=(0.99, 0.93), ncols=3, frameon=False)
    figure.text(MARGIN / WIDTH, 0.945, title, fontsize=10)
    return render_figure(figure), figure.axes


def animate_episode(recording: Recording, title: str) -> Iterator[Image.Image]:
    """The charts are drawn once. Each frame fades the steps that are still to come."""
    charts, panels = draw_charts(recording, title)
    extents = [panel.bbox.extents for panel in panels]
    length = len(recording.rewards)
    steps = recording.pictures or np.linspace(0, length, UNRENDERED_FRAME_COUNT, dtype=int).tolist()
    for step in sorted({*steps, length}):
        frame = charts.copy()
        draw = ImageDraw.Draw(frame, "RGBA")
        if recording.pictures:  # the last state may have none
            picture = recording.pictures.get(step, recording.pictures[max(recording.pictures)])
            picture = ImageOps.contain(picture, (PICTURE_SIZE, PICTURE_SIZE), Image.Resampling.NEAREST)
            x, y = ((PICTURE_SIZE - side) // 2 for side in picture.size)
            frame.paste(picture, (MARGIN + x, HEADER_HEIGHT + y))
        else:
            draw.text((MARGIN, HEIGHT // 2), "This environment does not render.", fill="grey", font_size=16)
        for left, bottom, right, top in extents if step < length else ():
            cursor_x = left + (right - left) * step / length
            draw.rectangle((cursor_x, HEIGHT - top, right + 1, HEIGHT - bottom - 1), fill=(255, 255, 255, 200))
            draw.line((cursor_x, HEIGHT - top, cursor_x, HEIGHT - bottom - 1), fill="grey")
        yield frame


def count_visits(recording: Recording) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the steps spent in each cell as [x, y], and the cells' edges along x and y."""
    x, y = np.transpose(recording.positions)
    if recording.grid_size:
        return np.histogram2d(x, y, bins=[np.arange(side + 1) - 0.5 for side in recording.grid_size])
    return np.histogram2d(x, y, bins=POSITION_BIN_COUNT)


def draw_heat_map(recordings: list[Recording], title: str) -> Image.Image:
    """Each episode has its own layout, and therefore its own panel."""
    column_count = min(3, len(recordings))
    row_count = math.ceil(len(recordings) / column_count)
    figure = Figure(figsize=(3.2 * column_count + 1, 3.3 * row_count + 0.4), dpi=150, layout="constrained")
    histograms = [count_visits(recording) for recording in recordings]
    max_count = max(10, *(counts.max() for counts, _, _ in histograms))
    norm = LogNorm(1, max_count)
    for index, (recording, (counts, x_edges, y_edges)) in enumerate(zip(recordings, histograms, strict=True), 1):
        axes = figure.add_subplot(row_count, column_count, index, title=format_outcome(recording), facecolor="0.4")
        if recording.grid_size and 0 in recording.pictures:
            extent = x_edges[0], x_edges[-1], y_edges[-1], y_edges[0]
            axes.imshow(recording.pictures[0].convert("RGB"), extent=extent)
            axes.set_axis_off()
        mesh = axes.pcolormesh(x_edges, y_edges, np.ma.masked_equal(counts.T, 0), norm=norm, cmap="YlOrRd", alpha=0.8)
    colorbar = figure.colorbar(mesh, ax=figure.axes, label="Visits", shrink=0.8, format="{x:g}")
    ticks = [digit * 10**power for power in range(7) for digit in (1, 3)]
    colorbar.set_ticks([tick for tick in ticks if tick <= max_count])
    colorbar.minorticks_off()
    figure.suptitle(title, fontsize=10, wrap=True)
    return render_figure(figure)

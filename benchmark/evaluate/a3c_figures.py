"""`watch` for the A3C script and the baselines: the agent's view, beside its path from above and its memories."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from .outputs import write_outputs
from .players import open_a3c_player
from .protocols import EpisodicMemory
from .scene import PICTURE_SIZE, get_position
from .trained_run import TrainedRun

MAX_FRAME_COUNT = 250  # in a longer episode, the GIF skips steps
HEADER_HEIGHT = 28  # pixels
PATH_COLOR = "#1f77b4"
MEMORY_COLOR = "#d62728"
MAX_STEP_LENGTH = 0.3  # cells; a step moves at most 0.25, so a longer move is a respawn


@dataclass
class Trajectory:
    """One episode. Each list has an entry for the start, and one for each step."""

    floor: set[tuple[int, int]]  # empty outside a maze
    has_memory: bool
    observations: list[np.ndarray] = field(default_factory=list)
    is_stored: list[bool] = field(default_factory=list)
    positions: list[np.ndarray] = field(default_factory=list)  # in cells
    coverages: list[float] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.observations) - 1

    def format_caption(self, step: int) -> str:
        parts = [f"step {step}"]
        if self.floor:
            parts.append(f"coverage {self.coverages[step]:.0%}")
        if self.has_memory:
            parts.append(f"{sum(self.is_stored[: step + 1])} memories stored")
        return ", ".join(parts)


def watch_a3c_run(run: TrainedRun, seeds: Iterable[int], greedy: bool, max_steps: int) -> None:
    trajectories = [record_trajectory(run, seed, greedy, max_steps) for seed in seeds]
    print(*(trajectory.format_caption(trajectory.length) for trajectory in trajectories), sep="\n")
    path_map = join_images(map(draw_whole_path, trajectories)) if trajectories[0].floor else None
    animations = map(animate_trajectory, trajectories)
    write_outputs(run.options.run_directory, animations, path_map, f"{run.args.env_id} is not one of the mazes")


def record_trajectory(run: TrainedRun, seed: int, greedy: bool, max_steps: int) -> Trajectory:
    with open_a3c_player(run, 1, seed) as player:
        memory = player.reward_model if isinstance(player.reward_model, EpisodicMemory) else None
        trajectory = Trajectory(player.mazes[0].floor if player.mazes else set(), has_memory=memory is not None)
        player.actor.start_episodes()
        while True:
            step = player.envs.t[0]
            trajectory.observations.append(player.envs.frames[0])
            trajectory.is_stored.append(memory is not None and bool(step == 0 or memory.stored[0]))
            if player.mazes:
                trajectory.positions.append(np.array(get_position(player.mazes[0])) / player.get_cell_size())
                trajectory.coverages.append(player.get_coverages()[0])
            if player.envs.done[0] or step == max_steps:
                return trajectory
            player.actor.step(greedy)


def draw_path(trajectory: Trajectory, step: int) -> Image.Image:
    """Draw the path up to `step` as a line, the stored memories as dots, and the agent as a ring."""
    picture = Image.new("RGB", (PICTURE_SIZE, PICTURE_SIZE), "#444444")
    draw = ImageDraw.Draw(picture)
    cells = np.array(list(trajectory.floor))
    maze_size = cells.max(axis=0) + 1
    scale = PICTURE_SIZE / (maze_size.max() + 1)
    origin = (PICTURE_SIZE - scale * maze_size) / 2
    for corner in origin + scale * cells:
        draw.rectangle((*corner, *(corner + scale)), fill="white")
    points = origin + scale * np.array(trajectory.positions[: step + 1])
    respawn_indices = np.flatnonzero(np.linalg.norm(np.diff(points, axis=0), axis=1) > MAX_STEP_LENGTH * scale) + 1
    for segment in np.split(points, respawn_indices):
        draw.line(segment.flatten().tolist(), fill=PATH_COLOR)
    for point in points[trajectory.is_stored[: step + 1]]:
        draw.circle(point.tolist(), 3.5, fill=MEMORY_COLOR)
    draw.circle(points[-1].tolist(), 6, outline="black", width=2)
    return picture


def draw_whole_path(trajectory: Trajectory) -> Image.Image:
    return add_caption(draw_path(trajectory, trajectory.length), trajectory.format_caption(trajectory.length))


def draw_observation(obs: np.ndarray) -> Image.Image:
    """A vector becomes one bar for each entry: grey at 0, lighter above and darker below."""
    pixels = obs if obs.ndim == 3 else (127.5 + 127.5 * np.tanh(obs[None])).astype(np.uint8)
    return Image.fromarray(pixels).convert("RGB").resize((PICTURE_SIZE, PICTURE_SIZE), Image.Resampling.NEAREST)


def join_images(images: Iterable[Image.Image]) -> Image.Image:
    return Image.fromarray(np.hstack([np.asarray(image) for image in images]))


def add_caption(image: Image.Image, text: str) -> Image.Image:
    result = ImageOps.expand(image, (0, HEADER_HEIGHT, 0, 0), "white")
    ImageDraw.Draw(result).text((6, 6), text, fill="black", font_size=15)
    return result


def animate_trajectory(trajectory: Trajectory) -> Iterator[Image.Image]:
    for step in np.unique(np.linspace(0, trajectory.length, MAX_FRAME_COUNT, dtype=int)).tolist():
        panels = [draw_observation(trajectory.observations[step])]
        if trajectory.floor:
            panels.append(draw_path(trajectory, step))
        yield add_caption(join_images(panels), trajectory.format_caption(step))

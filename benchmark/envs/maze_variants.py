"""The NoisyTV and Goal variants of the TC mazes."""

from typing import Any

import gymnasium as gym
import numpy as np
lazy from miniworld.entity import Box

from .mazes import read_map
from .tc_maze import TCMaze


class NoisyTV(gym.ObservationWrapper):
    """Fills a square, a quarter of the frame wide, with new noise at each step. Its position is fixed in an episode."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        frame, info = self.env.reset(seed=seed, options=options)
        frame_shape = np.array(frame.shape[:2])
        corner = self.np_random.integers(frame_shape - frame_shape // 4, endpoint=True)
        self.noise_region = tuple(map(slice, corner, corner + frame_shape // 4, strict=True))
        return self.observation(frame), info

    def observation(self, frame: np.ndarray) -> np.ndarray:
        frame[self.noise_region] = self.np_random.integers(256, size=frame[self.noise_region].shape)
        return frame


class Goal(gym.Wrapper):
    """Adds apples, each with a reward of 1 once, and a goal, with a reward of 10, that respawns the agent.

    Each episode has new positions for both.
    """

    APPLE_COUNT = 8
    CONTACT_DISTANCE = 0.8  # metres

    def __init__(self, maze: TCMaze) -> None:
        super().__init__(maze)
        self.maze = maze

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        _, info = self.env.reset(seed=seed, options=options)
        positions = [center for center in self.maze.cell_centers if not np.array_equal(center, self.maze.agent.pos)]
        self.goal = Box("red", [0.6, 1.5, 0.6])
        self.apples = [Box("green", 0.4) for _ in range(min(self.APPLE_COUNT, len(positions) - 1))]
        for box, position in zip([self.goal, *self.apples], self.np_random.permutation(positions), strict=False):
            self.maze.place_entity(box, pos=position).randomize(self.maze.params, None)
        return self.maze.render_obs(), info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        frame, _, terminated, truncated, info = self.env.step(action)
        reward = self.collect_reward()
        if reward:
            frame = self.maze.render_obs()
        return frame, reward, terminated, truncated, info

    def collect_reward(self) -> float:
        if self.is_touching(self.goal):
            while self.is_touching(self.goal):
                self.maze.agent.pos = self.np_random.choice(self.maze.cell_centers)
            return 10.0
        for apple in self.apples:
            if self.is_touching(apple):
                self.apples.remove(apple)
                self.maze.entities.remove(apple)
                return 1.0
        return 0.0

    def is_touching(self, box: Box) -> bool:
        return bool(np.linalg.norm(box.pos - self.maze.agent.pos) < self.CONTACT_DISTANCE)


def make_noisy_tv_maze(text: str, **kwargs: Any) -> NoisyTV:
    return NoisyTV(TCMaze(text, **kwargs))


def make_goal_maze(text: str, **kwargs: Any) -> Goal:
    if len(read_map(text)) < 2:
        raise ValueError("A maze with a goal needs at least two floor cells.")
    return Goal(TCMaze(text, **kwargs))

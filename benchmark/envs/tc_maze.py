"""TCMaze: a reward-free 3D maze on MiniWorld, built from a text map."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
lazy from miniworld.entity import Agent
lazy from miniworld.miniworld import MiniWorldEnv
lazy from miniworld.params import DEFAULT_PARAMS

from .maze_walls import WALL_HEIGHT, Walls, build_quads
from .mazes import CELL, read_map
from .miniworld_setup import configure_miniworld, start_miniworld

start_miniworld()  # must precede the first use of the lazy imports

DEFAULT_FRAME_SIZE = 84
AGENT_RADIUS = 0.4  # metres
TICS_PER_ACTION = 4
# For each action, the metres forward and the degrees to the left in one tic.
MOVES = ((0.125, 0), (-0.125, 0), (0, 7.5), (0, -7.5), (0.125, 7.5), (0.125, -7.5))


class LevelCameraAgent(Agent):
    """An agent with a horizontal camera. MiniWorld's own builds four rotation matrices for each frame."""

    @property
    def cam_pos(self) -> np.ndarray:
        return self.pos + (0, WALL_HEIGHT / 2, 0)

    @property
    def cam_dir(self) -> np.ndarray:
        return self.dir_vec


class TCMaze(MiniWorldEnv):
    """The maze of the map `text`. Episodes start in a random cell, and end only through Gymnasium's TimeLimit."""

    def __init__(self, text: str = "", **kwargs: Any) -> None:
        self.floor = read_map(text)
        self.cell_centers = np.array([(x + 0.5, 0, z + 0.5) for x, z in sorted(self.floor)]) * CELL
        self.wall_quads = build_quads(self.floor)
        params = DEFAULT_PARAMS.no_random()
        params.set("cam_fov_y", 90)
        kwargs = {"window_width": 256, "window_height": 256} | kwargs
        with configure_miniworld(DEFAULT_FRAME_SIZE):
            super().__init__(max_episode_steps=math.inf, params=params, **kwargs)
        self.action_space = gym.spaces.Discrete(len(MOVES))

    @property
    def coverage(self) -> float:
        """The fraction of the floor cells visited in this episode. It is a metric, not an observation or a reward."""
        return len(self.visited) / len(self.floor)

    def _gen_world(self) -> None:
        width, depth = (np.max(list(self.floor), axis=0) + 2) * CELL
        textures = dict.fromkeys(["floor_tex", "wall_tex", "ceil_tex"], "asphalt")  # only the floor is visible
        self.add_rect_room(-CELL, width, -CELL, depth, wall_height=0.1, no_ceiling=True, **textures)
        self.agent = LevelCameraAgent()
        self.place_entity(Walls(self.wall_quads), pos=np.zeros(3))
        self.place_agent(pos=self.np_random.choice(self.cell_centers))
        self.visited = {(self.agent.pos[0] // CELL, self.agent.pos[2] // CELL)}

    def is_free(self, x: float, z: float) -> bool:
        """Return whether an agent at (x, z) overlaps no wall."""
        columns = {(x - AGENT_RADIUS) // CELL, (x + AGENT_RADIUS) // CELL}
        rows = {(z - AGENT_RADIUS) // CELL, (z + AGENT_RADIUS) // CELL}
        return all((column, row) in self.floor for column in columns for row in rows)

    def move(self, action: int) -> float:
        """Apply `action` without rendering, and return the coverage.

        The agent moves along each axis in turn, so it slides along a wall. Stock MiniWorld cancels a blocked move.
        """
        x, _, z = self.agent.pos.tolist()
        distance, degrees = MOVES[action]
        for _ in range(TICS_PER_ACTION):
            self.agent.dir += math.radians(degrees)
            dx = distance * math.cos(self.agent.dir)
            dz = -distance * math.sin(self.agent.dir)
            if self.is_free(x + dx, z):
                x += dx
            if self.is_free(x, z + dz):
                z += dz
            self.visited.add((x // CELL, z // CELL))
        self.agent.pos = np.array([x, 0, z])
        return self.coverage

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, float]]:
        info = {"coverage": self.move(action)}
        return self.render_obs(), 0.0, False, False, info

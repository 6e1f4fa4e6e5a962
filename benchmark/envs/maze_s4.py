"""MiniWorld-MazeS4-v0: the maze task of RAPID (Zha et al., 2021), with 4×4 cells."""

from typing import Any

import numpy as np
lazy from miniworld.envs.maze import Maze
lazy from miniworld.miniworld import Room
lazy from miniworld.params import DEFAULT_PARAMS

from .miniworld_setup import configure_miniworld, start_miniworld

start_miniworld()  # must precede the first use of the lazy imports

DEFAULT_FRAME_SIZE = 42
SIDE_LENGTH = 12.75  # metres: four cells of 3 and three gaps of 0.25


class MazeS4(Maze):
    """Each episode has a new layout. The agent starts in one corner, and the goal is in the opposite corner."""

    def __init__(self, **kwargs: Any) -> None:
        params = DEFAULT_PARAMS.copy()
        params.set("forward_step", 0.4)
        params.set("turn_step", 22.5)
        with configure_miniworld(DEFAULT_FRAME_SIZE):
            super().__init__(num_rows=4, num_cols=4, room_size=3, params=params, **kwargs)

    def _gen_world(self) -> None:
        super()._gen_world()
        self.agent.pos = np.array([1.5, 0, 1.5])
        self.agent.dir = 0.0
        self.box.pos = np.array([11.25, 0, 11.25])
        self.box.dir = 0.0
        self.rooms: list[Room] = [self.merge_rooms()]

    def merge_rooms(self) -> Room:
        """Return one room with the walls of all 31 rooms. It looks the same, and renders in half the time."""
        merged_room = Room(np.array([[1, 1], [1, 0], [0, 0], [0, 1]]) * SIDE_LENGTH, wall_tex="brick_wall")
        merged_room._gen_static_data(self.params, self.np_random if self.domain_rand else None)
        for name in ("wall_verts", "wall_norms", "wall_texcs"):
            setattr(merged_room, name, np.concatenate([getattr(room, name) for room in self.rooms]))
        return merged_room

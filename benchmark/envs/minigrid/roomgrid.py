"""Faster equivalents of the two RoomGrid methods that take most of a reset in KeyCorridor and BabyAI."""

from functools import cache
from itertools import compress

from minigrid.core.constants import COLOR_NAMES
from minigrid.core.grid import Grid
from minigrid.core.roomgrid import Room, RoomGrid
from minigrid.core.world_object import Door, WorldObj

from .base import BOTTOM, RIGHT, FastEnv


class FastRoomGrid(RoomGrid, FastEnv):
    def _gen_grid(self, width: int, height: int) -> None:
        """As in RoomGrid, but copy the walls, which are the same in every episode."""
        size = self.room_size
        self.grid = Grid(width, height)
        self.grid.grid = list(build_walls(width, height, size, self.num_cols, self.num_rows))
        self.room_grid = [
            [Room((i * (size - 1), j * (size - 1)), (size, size)) for i in range(self.num_cols)]
            for j in range(self.num_rows)
        ]
        for j, row in enumerate(self.room_grid):
            for i, room in enumerate(row):
                left, top = room.top
                right, bottom = left + size - 1, top + size - 1
                if i + 1 < self.num_cols:
                    link_rooms(room, row[i + 1], RIGHT, (right, self._rand_int(top + 1, bottom)))
                if j + 1 < self.num_rows:
                    link_rooms(room, self.room_grid[j + 1][i], BOTTOM, (self._rand_int(left + 1, right), bottom))
        self.agent_pos = (self.num_cols // 2 * (size - 1) + size // 2, self.num_rows // 2 * (size - 1) + size // 2)
        self.agent_dir = 0

    def connect_all(self, door_colors: list[str] = COLOR_NAMES, max_itrs: int = 5000) -> list[Door]:
        """As in RoomGrid, but extend the set of reachable rooms after each new door, instead of after each draw."""
        reachable: set[Room] = set()
        add_reachable_rooms(self.room_from_pos(*self.agent_pos), reachable)
        room_count = self.num_rows * self.num_cols
        added_doors: list[Door] = []
        for _ in range(max_itrs + 1):
            if len(reachable) == room_count:
                return added_doors
            i = self._rand_int(0, self.num_cols)
            j = self._rand_int(0, self.num_rows)
            wall = self._rand_int(0, 4)
            room = self.room_grid[j][i]
            neighbor = room.neighbors[wall]
            if neighbor is None or room.doors[wall] or room.locked or neighbor.locked:
                continue
            door, _ = self.add_door(i, j, wall, self._rand_elem(door_colors), False)
            added_doors.append(door)
            if room in reachable or neighbor in reachable:
                add_reachable_rooms(room, reachable)
                add_reachable_rooms(neighbor, reachable)
        raise RecursionError("connect_all failed")


@cache
def build_walls(
    width: int, height: int, room_size: int, column_count: int, row_count: int
) -> tuple[WorldObj | None, ...]:
    """Return the cells of a grid of empty rooms. No task modifies a Wall, so grids can share them."""
    grid = Grid(width, height)
    for j in range(row_count):
        for i in range(column_count):
            grid.wall_rect(i * (room_size - 1), j * (room_size - 1), room_size, room_size)
    return tuple(grid.grid)


def link_rooms(room: Room, neighbor: Room, wall: int, door_position: tuple[int, int]) -> None:
    opposite_wall = (wall + 2) % 4
    room.neighbors[wall] = neighbor
    room.door_pos[wall] = door_position
    neighbor.neighbors[opposite_wall] = room
    neighbor.door_pos[opposite_wall] = door_position


def add_reachable_rooms(start: Room, reachable: set[Room]) -> None:
    stack: list[Room | None] = [start]
    while stack:
        room = stack.pop()
        if room is not None and room not in reachable:
            reachable.add(room)
            stack.extend(compress(room.neighbors, room.doors))

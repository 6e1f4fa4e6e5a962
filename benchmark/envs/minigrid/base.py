"""Faster equivalents of MiniGridEnv's methods: the same moves, draws and generator state, in Python integers."""

import math
from collections.abc import Callable

from minigrid.core.world_object import Point, WorldObj
from minigrid.minigrid_env import MiniGridEnv

from .views import DIRECTIONS

WORD_RANGE = 1 << 32
RIGHT, BOTTOM, LEFT, TOP = range(4)  # MiniGrid's indices for the walls of a room


class FastEnv(MiniGridEnv):
    def gen_obs(self) -> None:
        """Skip the view, which GridBatch computes."""

    @property
    def front_pos(self) -> tuple[int, int]:
        x, y = self.agent_pos
        dx, dy = DIRECTIONS[self.agent_dir]
        return x + dx, y + dy

    def _rand_int(self, low: int, high: int) -> int:
        """Return `np_random.integers(low, high)`, by NumPy's algorithm (Lemire's), in a fraction of its time."""
        span = int(high - low)
        if span == 1:
            return low
        if not 1 < span < WORD_RANGE:
            return super()._rand_int(low, high)
        bits = (self._np_random or self.np_random).bit_generator.ctypes  # the property is slower, but creates it
        while True:
            product = bits.next_uint32(bits.state) * span
            if product & 0xFFFFFFFF >= WORD_RANGE % span:  # otherwise redraw, so that the result is unbiased
                return low + (product >> 32)

    def place_obj(
        self,
        obj: WorldObj | None,
        top: Point | None = None,
        size: tuple[int, int] | None = None,
        reject_fn: Callable[[MiniGridEnv, Point], bool] | None = None,
        max_tries: float = math.inf,
    ) -> Point:
        """As in MiniGridEnv, but without `np.array_equal`, which takes half of its time."""
        grid = self.grid
        left, upper = (0, 0) if top is None else (max(top[0], 0), max(top[1], 0))
        width, height = (grid.width, grid.height) if size is None else size
        right, lower = min(left + width, grid.width), min(upper + height, grid.height)
        agent_position = tuple(self.agent_pos)
        try_count = 0
        while try_count <= max_tries:
            try_count += 1
            x = self._rand_int(left, right)
            y = self._rand_int(upper, lower)
            position = (x, y)
            if grid.grid[y * grid.width + x] is not None or position == agent_position:
                continue
            if reject_fn and reject_fn(self, position):
                continue
            grid.set(x, y, obj)
            if obj is not None:
                obj.init_pos = obj.cur_pos = position
            return position
        raise RecursionError("rejection sampling failed in place_obj")

"""Computes the views of many MiniGrid environments at once, from a copy of their grids with one byte for each cell."""

from collections.abc import Sequence

import numpy as np
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX, STATE_TO_IDX
from minigrid.core.world_object import Wall, WorldObj
from minigrid.minigrid_env import MiniGridEnv

VIEW_SIZE = 7
AGENT_COLUMN = VIEW_SIZE // 2
AGENT_ROW = VIEW_SIZE - 1
PADDING = VIEW_SIZE - 1  # a view extends this many cells past the edge of the grid, where it shows walls
FULL_ROW = (1 << VIEW_SIZE) - 1  # a row of a view is a bit mask, with bit i for column i
COLUMN_BITS = 1 << np.arange(VIEW_SIZE, dtype=np.uint8)
DIRECTIONS = ((1, 0), (0, 1), (-1, 0), (0, -1))  # (dx, dy) for each `agent_dir`

# A cell's code is the index of its (object, color, state) triple in this table. Code 0 is an unseen cell.
TRIPLES = np.array(list(np.ndindex(len(OBJECT_TO_IDX), len(COLOR_TO_IDX), len(STATE_TO_IDX))), np.uint8)
TRIPLE_TO_CODE = {tuple(triple): code for code, triple in enumerate(TRIPLES.tolist())}
EMPTY_CODE = TRIPLE_TO_CODE[OBJECT_TO_IDX["empty"], 0, 0]
WALL_CODE = TRIPLE_TO_CODE[Wall().encode()]
# Only a closed or locked door has a state other than 0.
IS_TRANSPARENT = np.uint8((TRIPLES[:, 0] != OBJECT_TO_IDX["wall"]) & (TRIPLES[:, 2] == 0))


def encode_cell(cell: WorldObj | None) -> int:
    return EMPTY_CODE if cell is None else TRIPLE_TO_CODE[cell.encode()]


def build_visibility_tables() -> tuple[np.ndarray, np.ndarray]:
    """Tabulate `Grid.process_vis` for one row, by the index `revealed << VIEW_SIZE | transparent`.

    `revealed` is the mask that the nearer row reveals in this one. A visible, transparent cell reveals its two
    neighbors, and the three cells beyond these in the next row. Returns, for each index, the row's visible cells as
    0 or 1, and the upper bits of the next row's index.
    """
    visible, transparent = np.divmod(np.arange(1 << 2 * VIEW_SIZE), 1 << VIEW_SIZE)
    for _ in range(VIEW_SIZE):
        sources = visible & transparent
        revealed = (sources << 1 | sources | sources >> 1) & FULL_ROW
        visible |= revealed
    return (visible[:, None] & COLUMN_BITS > 0).astype(np.uint8), revealed << VIEW_SIZE


VISIBLE_CELLS, NEXT_ROW_INDEX = build_visibility_tables()


class GridBatch:
    """The cell codes of several environments. Call `copy_grid` or `copy_front_cell` after a grid changes."""

    def __init__(self, envs: Sequence[MiniGridEnv]) -> None:
        self.envs = envs
        height = max(env.height for env in envs) + 2 * PADDING
        width = max(env.width for env in envs) + 2 * PADDING
        self.codes = np.full((len(envs), height, width), WALL_CODE, np.uint8)
        # The same codes without padding, as dictionary keys. They are shared by all states with that grid.
        self.grid_keys = [b""] * len(envs)
        self.carried_codes = np.full(len(envs), EMPTY_CODE, np.uint8)
        self.see_through_masks = np.zeros(len(envs), np.uint8)
        # Indices into the flattened `codes`: of cell (0, 0), and of each cell of a view relative to the agent.
        self.row_stride = width
        self.origins = np.arange(len(envs)) * height * width + PADDING * width + PADDING
        right, ahead = np.mgrid[-AGENT_COLUMN : AGENT_COLUMN + 1, AGENT_ROW:-1:-1]
        self.offsets = np.array([(dy * ahead + dx * right) * width + dx * ahead - dy * right for dx, dy in DIRECTIONS])

    def copy_grid(self, index: int) -> None:
        env = self.envs[index]
        codes = bytes([EMPTY_CODE if cell is None else encode_cell(cell) for cell in env.grid.grid])  # saves most calls
        rows = np.frombuffer(codes, np.uint8).reshape(env.height, env.width)
        self.codes[index, PADDING : PADDING + env.height, PADDING : PADDING + env.width] = rows
        self.grid_keys[index] = codes
        self.carried_codes[index] = encode_cell(env.carrying)
        self.see_through_masks[index] = FULL_ROW if env.see_through_walls else 0

    def copy_front_cell(self, index: int) -> None:
        """Copy the cell in front of the agent and the carried object, which changes only with that cell."""
        env = self.envs[index]
        x, y = env.front_pos
        cell_index = y * env.width + x
        code = encode_cell(env.grid.grid[cell_index])
        codes = self.grid_keys[index]
        if code != codes[cell_index]:
            self.codes[index, PADDING + y, PADDING + x] = code
            self.grid_keys[index] = codes[:cell_index] + bytes([code]) + codes[cell_index + 1 :]
            self.carried_codes[index] = encode_cell(env.carrying)

    def compute_views(self, directions: np.ndarray) -> np.ndarray:
        """Return each environment's `gen_obs()["image"]`: [env, column (left to right), row (far to near), 3]."""
        stride = self.row_stride
        agent_indices = self.origins + [env.agent_pos[1] * stride + env.agent_pos[0] for env in self.envs]
        codes = self.codes.take(self.offsets.take(directions, axis=0) + agent_indices[:, None, None])
        transparent = COLUMN_BITS @ IS_TRANSPARENT.take(codes)  # [env, row]
        table_indices = (transparent.T | self.see_through_masks).astype(np.intp)  # [row, env]
        upper_bits = np.intp(1 << AGENT_COLUMN << VIEW_SIZE)  # the agent's own cell is always revealed
        for row_indices in table_indices[::-1]:
            row_indices |= upper_bits
            upper_bits = NEXT_ROW_INDEX.take(row_indices)
        codes[:, AGENT_COLUMN, AGENT_ROW] = self.carried_codes
        codes *= VISIBLE_CELLS.take(table_indices, axis=0).transpose(1, 2, 0)
        return TRIPLES.take(codes, axis=0)

    def get_state_keys(self) -> tuple[tuple, ...]:
        """Return keys that are equal exactly when `MiniGridEnv.hash()` is."""
        states = zip(self.envs, self.grid_keys, self.carried_codes.tolist(), strict=True)
        return tuple([(grid, env.width, env.agent_pos, env.agent_dir, carried) for env, grid, carried in states])

"""Faster layouts for MultiRoomEnv.

MultiRoomEnv repeats trials until one places every room, which takes hundreds of trials for 12 large rooms. A failed
trial has no effect but to advance the generator. So this module only advances the generator past the trials that
would fail, and the stock code builds the layout.
"""

from functools import cache

import numpy as np
from minigrid.envs import MultiRoomEnv

from .base import BOTTOM, LEFT, RIGHT, TOP, FastEnv

MIN_ROOM_SIZE = 4
ATTEMPTS_PER_ROOM = 8
MAX_SIZE = 255  # of a grid or room, because draws and sizes are stored in one byte
MAX_BLOCK_WORDS = 4096  # larger blocks leave more words unused, and no longer fit in the CPU cache

# The walls that can hold a room's exit, for each wall that can hold its entry.
EXIT_WALLS = ((BOTTOM, LEFT, TOP), (RIGHT, LEFT, TOP), (RIGHT, BOTTOM, TOP), (RIGHT, BOTTOM, LEFT))


class FastMultiRoomEnv(MultiRoomEnv, FastEnv):
    def _placeRoom(
        self, numLeft: int, roomList: list, minSz: int, maxSz: int, entryDoorWall: int, entryDoorPos: tuple[int, int]
    ) -> bool:
        is_first_room = not roomList
        is_placed = super()._placeRoom(numLeft, roomList, minSz, maxSz, entryDoorWall, entryDoorPos)
        if is_first_room and len(roomList) < numLeft and max(self.width, maxSz) <= MAX_SIZE:
            TrialScanner(int(self.width), int(self.height), int(numLeft), int(maxSz)).skip_failures(self.np_random)
        return is_placed


class TrialScanner:
    """Predicts the outcome of MultiRoomEnv's trials from 32-bit words that are drawn in blocks."""

    def __init__(self, width: int, height: int, room_count: int, max_room_size: int) -> None:
        self.width = width
        self.height = height
        self.room_count = room_count
        self.size_span = max_room_size - MIN_ROOM_SIZE + 1
        # The first room takes up to 4 words, and each attempt to place another up to 5.
        self.max_trial_words = 4 + 5 * ATTEMPTS_PER_ROOM * (room_count - 1)
        # `high - low` of every `_rand_int`: for the first room's corner, a size, a wall, and a position along a wall.
        self.spans = sorted({width - 2, self.size_span, 3, *range(MIN_ROOM_SIZE - 2, max_room_size - 1)})
        self.rectangles = build_rectangles(width + 1, max_room_size + 1)

    def skip_failures(self, generator: np.random.Generator) -> None:
        """Advance `generator` past failed trials, up to a successful one or to a block in which NumPy might redraw."""
        word_count = 2 * self.max_trial_words
        is_found = False
        while not is_found:
            state = generator.bit_generator.state
            draws = self.convert_words(generator.integers(1 << 32, size=word_count, dtype=np.uint32))
            generator.bit_generator.state = state
            if draws is None:
                return
            skipped_count, is_found = self.scan_block(draws, word_count - self.max_trial_words)
            generator.integers(1 << 32, size=skipped_count, dtype=np.uint32)
            if word_count < MAX_BLOCK_WORDS:
                word_count *= 2

    def convert_words(self, words: np.ndarray) -> dict[int, bytes] | None:
        """Return `draws`, where draws[span][i] is `_rand_int(0, span)` for words[i], or None if one may be redrawn."""
        products = np.array(self.spans, np.uint64)[:, None] * words.astype(np.uint64)
        if products.astype(np.uint32).min() < self.spans[-1]:
            return None
        products >>= 32
        return dict(zip(self.spans, map(bytes, products.astype(np.uint8)), strict=True))

    def scan_block(self, draws: dict[int, bytes], last_start: int) -> tuple[int, bool]:
        """Return the index of the word that starts the first successful trial, or the first trial after `last_start`.

        The second value tells whether that trial is known to succeed. This follows `MultiRoomEnv._placeRoom`, in one
        loop because function calls would double its time. A set of cells is an integer with a bit for each cell.
        """
        grid_width, grid_height, rectangles = self.width, self.height, self.rectangles
        row_stride = grid_width + 1
        corner_draws, wall_draws = draws[grid_width - 2], draws[3]
        sizes = (np.frombuffer(draws[self.size_span], np.uint8) + MIN_ROOM_SIZE).tobytes()
        size_words = 2 if self.size_span > 1 else 0  # a draw with one possible value uses no word
        attempt_words = 3 + size_words  # exit wall, door position, width, height, offset along the wall
        index = 0
        while index <= last_start:
            trial_start = index
            left, top = corner_draws[index], corner_draws[index + 1]
            width, height = sizes[index + 2], sizes[index + 3]
            index += 2 + size_words
            if left + width > grid_width or top + height >= grid_height:
                continue
            exit_walls = EXIT_WALLS[LEFT]
            occupied = 0  # the cells of all rooms but the latest, which shares a wall with the next
            for _ in range(self.room_count - 1):
                for _ in range(ATTEMPTS_PER_ROOM):
                    wall = exit_walls[wall_draws[index]]
                    door_index = index + 1
                    next_width, next_height = sizes[index + 2], sizes[index + 3]
                    index += attempt_words
                    if wall % 2 == 0:  # RIGHT or LEFT
                        x = left + width - 1 if wall == RIGHT else left - next_width + 1
                        if x < 0 or x + next_width > grid_width:
                            continue
                        door_y = top + 1 + draws[height - 2][door_index]
                        y = door_y - next_height + 2 + draws[next_height - 2][index - 1]
                        if y < 0 or y + next_height >= grid_height:
                            continue
                    else:
                        y = top + height - 1 if wall == BOTTOM else top - next_height + 1
                        if y < 0 or y + next_height >= grid_height:
                            continue
                        door_x = left + 1 + draws[width - 2][door_index]
                        x = door_x - next_width + 2 + draws[next_width - 2][index - 1]
                        if x < 0 or x + next_width > grid_width:
                            continue
                    # Stock's overlap test extends the new room by one cell to the right and to the bottom.
                    if not occupied >> (y * row_stride + x) & rectangles[next_width + 1][next_height + 1]:
                        break
                else:
                    break
                occupied |= rectangles[width][height] << (top * row_stride + left)
                left, top = x, y
                width, height = next_width, next_height
                exit_walls = EXIT_WALLS[(wall + 2) % 4]
            else:
                return trial_start, True
        return index, False


@cache
def build_rectangles(row_stride: int, max_size: int) -> list[list[int]]:
    """Return the table whose entry [width][height] is the set of cells of that rectangle at (0, 0)."""
    columns = [sum(1 << (y * row_stride) for y in range(height)) for height in range(max_size + 1)]
    return [[column * ((1 << width) - 1) for column in columns] for width in range(max_size + 1)]

"""The exploration mazes as text maps, and the map reader. Only using `TCMaze` loads MiniWorld."""

import re
import textwrap
from os import PathLike

import gymnasium as gym

from .engines import has_base_class
lazy from .tc_maze import TCMaze as TCMaze

type Cell = tuple[int, int]  # (column, row)

CELL = 2.0  # a cell's side, in metres
EPISODE_STEPS = 1800
MAX_MAP_SIDE = 64  # characters
MAX_FILE_LENGTH = 100_000  # characters
DIRECTIONS = ((1, 0), (0, 1), (-1, 0), (0, -1))

MAZES = {
    "Train": """
        ###############
        #.....#.......#
        #.###.#.###.#.#
        #.#.....#...#.#
        #.#.###.#.#####
        #...#...#.....#
        ###.#...#####.#
        #...#...#.....#
        #.#####.#.###.#
        #.....#...#...#
        ###############""",
    "1": """
        #################
        ####.........####
        ####.#######.####
        #....#######....#
        #...#########...#
        #...............#
        #...#########...#
        ##.###########.##
        ##.###########.##
        ##.###########.##
        ##.............##
        #################""",
    "2": """
        #################
        #.######.######.#
        #.######.######.#
        #.######.######.#
        #.######.######.#
        #.######.######.#
        #...............#
        #.######.######.#
        #.######.######.#
        #.######.######.#
        #.######.######.#
        #.######.######.#
        #################""",
    "3": """
        ###############
        #...#.....#...#
        #.#.#.#.#.#.#.#
        #.#.....#...#.#
        #.###.#######.#
        #.....#...#...#
        ###.#...#.#.###
        #...#.#...#...#
        #.###.###.###.#
        #...#...#.....#
        ###############""",
}


def is_maze(env: gym.Env) -> bool:
    """Return whether `env.unwrapped` is a TCMaze."""
    return has_base_class(env, f"{__package__}.tc_maze.TCMaze")


def read_map(text: str) -> set[Cell]:
    """Return the floor cells, relative to the floor's top left corner. Positions past the end of a line are wall."""
    lines = split_map(text)
    open_cells = {(x, z) for z, line in enumerate(lines) for x, character in enumerate(line) if character != "#"}
    # A line's leading spaces may be indentation, so they are floor only if they are connected to the floor.
    required_cells = [(x, z) for x, z in open_cells if lines[z][: x + 1].strip()]
    if not required_cells:
        raise ValueError(f"there is no floor from line 1 to line {len(lines)}. Mark floor cells with . or a space.")
    required_cells.sort(key=lambda cell: cell[::-1])
    floor = find_connected_cells(required_cells[0], open_cells)
    for x, z in required_cells:
        if (x, z) not in floor:
            first_line = required_cells[0][1] + 1
            raise ValueError(f"the floor on line {z + 1} is not connected to the floor on line {first_line}.")
    left = min(x for x, _ in floor)
    top = min(z for _, z in floor)
    return {(x - left, z - top) for x, z in floor}


def split_map(text: str) -> list[str]:
    """Return the validated lines of `text`, without common indentation and trailing whitespace."""
    lines = textwrap.dedent("\n".join(line.rstrip() for line in text.splitlines())).rstrip().split("\n")
    for line_number, line in enumerate(lines, 1):
        if invalid := re.search(r"[^#. ]", line):
            raise ValueError(f"line {line_number} has {invalid[0]!r}. Use # for wall, and . or a space for floor.")
        if max(len(line), line_number) > MAX_MAP_SIDE:
            raise ValueError(f"line {line_number} exceeds the limit of {MAX_MAP_SIDE} by {MAX_MAP_SIDE} characters.")
    return lines


def find_connected_cells(start: Cell, open_cells: set[Cell]) -> set[Cell]:
    connected: set[Cell] = set()
    frontier = {start}
    while frontier:
        connected |= frontier
        neighbors = {(x + dx, z + dz) for x, z in frontier for dx, dz in DIRECTIONS}
        frontier = (neighbors & open_cells) - connected
    return connected


def format_map(floor: set[Cell]) -> str:
    width = max(x for x, _ in floor) + 1
    depth = max(z for _, z in floor) + 1
    return "\n".join("".join("." if (x, z) in floor else "#" for x in range(width)) for z in range(depth))


def load_maze_file(path: str | PathLike[str]) -> str:
    """Return the map in `path` in a normal form, so that two files with the same layout give the same text.

    Raises OSError or ValueError, with a message that names the file and the cause.
    """
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_LENGTH + 1)
        if len(text) > MAX_FILE_LENGTH:
            text += "#"  # makes the truncation point exceed the size limit, even if only whitespace precedes it
        return format_map(read_map(text))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except ValueError as error:
        raise ValueError(f"{path} is not a valid maze: {error}") from error

"""Reading episodes.csv, as a script writes it or as an editor or a spreadsheet saves it."""

import csv
import math
from pathlib import Path

import numpy as np

from ..files import wrap_read_errors
from .results import REQUIRED_COLUMNS

COLUMNS = ("step", "seconds", "c_ext", "return", "coverage")  # a report ignores any other column
MAX_HEADER_LINE = 100  # a title or empty rows may precede the header
DELIMITERS = ",;\t"
EMPTY_ROW_CHARACTERS = DELIMITERS + ' "'

type Episodes = dict[str, np.ndarray]


def read_episodes(path: Path) -> Episodes:
    """Return the COLUMNS that the file has. A last row that is still being written is omitted."""
    with wrap_read_errors(path):
        lines = path.read_text(encoding="utf-8-sig").split("\n")
        if all(is_empty_row(line) for line in lines):
            return make_empty_episodes()
        header_index, names, delimiter = find_header(lines)
        lines = lines[header_index + 1 :]
        if delimiter == ";":  # spreadsheets use this delimiter in locales that write 0.5 as 0,5
            lines = [line.replace(",", ".") for line in lines]
        if lines and find_row_error(lines[-1], names, delimiter):  # no newline follows this line
            lines.pop()
        try:
            episodes = parse_rows(lines, names, delimiter)
        except ValueError:
            for line_number, line in enumerate(lines, header_index + 2):
                if error := find_row_error(line, names, delimiter):
                    raise ValueError(f"line {line_number} {error}") from None
            raise
        if (np.diff(episodes["step"]) < 0).any():
            raise ValueError("its steps are out of order. Restore the order in which the script wrote the rows")
        return episodes


def make_empty_episodes() -> Episodes:
    return {name: np.empty(0) for name in REQUIRED_COLUMNS}


def is_empty_row(line: str) -> bool:
    return not line.strip(EMPTY_ROW_CHARACTERS)


def split_row(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error as error:
        raise ValueError(str(error)) from error


def find_header(lines: list[str]) -> tuple[int, list[str], str]:
    """Return the index, the lower-case names and the delimiter of the first line with the column `step`."""
    for index, line in enumerate(lines[:MAX_HEADER_LINE]):
        delimiter = max(DELIMITERS, key=line.count)
        names = split_row(line.lower(), delimiter)
        if "step" in names:
            check_header(names)
            return index, names, delimiter
    raise ValueError(f"it has no header with the columns {', '.join(REQUIRED_COLUMNS)}")


def check_header(names: list[str]) -> None:
    for name in COLUMNS:
        if name in REQUIRED_COLUMNS and name not in names:
            raise ValueError(f"its header lacks the column {name}")
        if names.count(name) > 1:
            raise ValueError(f"its header has the column {name} more than once")


def parse_rows(lines: list[str], names: list[str], delimiter: str) -> Episodes:
    """Parse all rows in one NumPy call, which also checks that each has one cell per name."""
    rows = [line for line in lines if line.strip(EMPTY_ROW_CHARACTERS)]
    if not rows:
        return make_empty_episodes()
    dtype = [(name, "f8") if name in COLUMNS else (f"unused_{index}", "U1") for index, name in enumerate(names)]
    table = np.loadtxt(rows, dtype, comments=None, delimiter=delimiter, quotechar='"', ndmin=1)
    episodes = {name: table[name] for name in COLUMNS if name in names}
    if not all(np.isfinite(column).all() for column in episodes.values()) or (episodes["step"] % 1).any():
        raise ValueError("a value is not finite, or a step is not an integer")
    return episodes


def find_row_error(line: str, names: list[str], delimiter: str) -> str | None:
    """Describe why `parse_rows` rejects this line, or return None if it is valid."""
    if is_empty_row(line):
        return None
    cells = split_row(line, delimiter)
    if len(cells) != len(names):
        return f"has {len(cells)} cells, but the header has {len(names)}"
    for name, cell in zip(names, cells, strict=True):
        try:
            value = float(cell)
        except ValueError:
            value = math.nan
        if name in COLUMNS and not math.isfinite(value):
            return f"has {name} = {cell!r:.40}. Write a finite number, without a unit or thousands separators"
        if name == "step" and not value.is_integer():
            return f"has step = {cell!r:.40}. Write an integer, without thousands separators"
    return None

"""The files of a report, apart from results.json: rendering them, and removing those of an earlier report."""

from dataclasses import asdict
from pathlib import Path
from typing import Literal

import matplotlib

from .curves import FIGURE_CREATOR, STYLE, FigureOptions, assign_colors, draw_figure, render_figure
from .latex import format_latex_table
from .markup import format_csv, format_markdown_report
from .results import Result
from .tables import CsvRow, build_arm_rows, build_maze_rows, build_pair_rows, build_run_row

type XAxis = Literal["steps", "seconds"]

FIGURE_COLUMNS = {"return_steps": "return", "return_time": "return", "c_ext": "c_ext", "coverage": "coverage"}
# The tables that only some reports have, and the start of each one's header.
OPTIONAL_TABLE_HEADERS = {"pairs.csv": b"task,arm,other_arm,p_fewer", "mazes.csv": b"task,arm,seed,coverage,mer"}


def render_tables(results: list[Result]) -> dict[str, str]:
    """Return the content of each table file, by file name."""
    arm_rows = build_arm_rows(results)
    pair_rows = build_pair_rows(results)
    csv_tables: dict[str, list[CsvRow]] = {
        "table.csv": [asdict(row) for row in arm_rows],
        "pairs.csv": [asdict(row) for row in pair_rows],
        "runs.csv": [build_run_row(run) for run in results],
        "mazes.csv": build_maze_rows(results),
    }
    files = {name: format_csv(rows) for name, rows in csv_tables.items() if rows}
    files["table.md"] = format_markdown_report(results, arm_rows, pair_rows)
    files["table.tex"] = format_latex_table(arm_rows)
    return files


def select_x_columns(x_axis: XAxis | None) -> dict[str, str]:
    """Return the x column of each figure to draw."""
    if x_axis == "seconds":
        return {"return_time": "seconds", "c_ext": "seconds", "coverage": "seconds"}
    x_columns = {"return_steps": "step", "c_ext": "step", "coverage": "step"}
    return x_columns if x_axis == "steps" else x_columns | {"return_time": "seconds"}


def render_figures(
    results: list[Result], arms: list[str], x_axis: XAxis | None, options: FigureOptions
) -> dict[str, bytes]:
    """Return the content of each figure file for which the runs have data, by file name."""
    colors = assign_colors(arms)
    files = {}
    with matplotlib.rc_context(STYLE):
        for name, x in select_x_columns(x_axis).items():
            y = FIGURE_COLUMNS[name]
            if runs := [run for run in results if run.curve.get(y)]:
                for suffix, content in render_figure(draw_figure(runs, x, y, colors, options)).items():
                    files[name + suffix] = content
    return files


def remove_stale_outputs(output_directory: Path, current_names: set[str], stored_results: list[Result]) -> None:
    """Remove each file that an earlier report wrote and this one does not. A user's file of that name is kept."""
    signatures = dict(OPTIONAL_TABLE_HEADERS)
    # Earlier releases wrote neither FIGURE_CREATOR nor episode_count, so their results.json identifies their figures.
    unsigned_columns = {column for run in stored_results if run.episode_count is None for column in run.curve}
    for name, column in FIGURE_COLUMNS.items():
        signature = "Matplotlib" if column in unsigned_columns else FIGURE_CREATOR
        signatures[f"{name}.png"] = signatures[f"{name}.pdf"] = signature.encode()
    for name in signatures.keys() - current_names:
        path = output_directory / name
        if path.is_file():
            content = path.read_bytes()
            if signatures[name] in content or FIGURE_CREATOR.encode() in content:
                path.unlink()

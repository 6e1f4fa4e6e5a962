"""Formatting tables as CSV and Markdown. Both escape users' names, so that a name is never a formula or markup."""

import csv
import io
import math
import re

from .results import Result, group_by_task_and_arm
from .tables import ArmRow, CsvRow, PairRow, get_maze_measure

LEGEND = """\
The window is a run's last 100 episodes, or 3 × num_envs if that is more. Steps to threshold: the first step at which a
full window averages the threshold, or ∞ if none does. Steps, seconds and steps a second are medians over seeds.
Final return: the mean over seeds of the last window, with Student's t 95% interval. IQM: the interquartile mean.
Episodes: the fewest in any seed's final return.
"""
MAZE_LEGEND = """\
Coverage: the mean of the last window. MER: the best of one episode. IQRE: the first step at which a full window
averages that coverage, pre-training included. TC accuracy: the latest measurement, on held-out episodes.
"""
ENDED_EARLY_LEGEND = "† Some runs ended before their budget, so this return is not a converged one.\n"

type Cells = dict[str, str]  # one formatted table row, by column heading


def format_csv_cell(value: str | float | None) -> str | int | None:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # without the apostrophe, a spreadsheet evaluates the cell as a formula
    return f"{value:.10g}" if isinstance(value, float) else value


def format_csv(rows: list[CsvRow]) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(rows[0].keys())
    writer.writerows(map(format_csv_cell, row.values()) for row in rows)
    return buffer.getvalue()


def escape_markdown(text: str) -> str:
    """An underscore between two alphanumeric characters is not markup, and stays unescaped."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def format_number(value: float | None, format_spec: str = ",.0f") -> str:
    if value is None:
        return "–"
    return "∞" if value == math.inf else format(value, format_spec)


def format_markdown_table(rows: list[Cells]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def format_arm_cells(row: ArmRow, runs: list[Result]) -> Cells:
    final_return = format_number(row.final_return_mean, "z.3f")
    if row.final_return_low is not None:
        final_return += f" ({row.final_return_low:z.3f} to {row.final_return_high:z.3f})"
    if row.ended_early:
        final_return += " †"
    steps_by_seed = "; ".join(f"{run.seed}: {format_number(run.steps_to_threshold)}" for run in runs)
    return {
        "Arm": escape_markdown(row.arm),
        "Budget": format_number(row.budget),
        "Threshold": format_number(row.threshold, "g"),
        "Solved": f"{format_number(row.solved)}/{row.seeds}",
        "Steps to threshold": format_number(row.median_steps_to_threshold),
        "By seed": "–" if row.threshold is None else steps_by_seed,
        "Final return": final_return,
        "IQM": format_number(row.final_return_iqm, "z.3f"),
        "Episodes": format_number(row.final_episodes),
        "Seconds": format_number(row.median_seconds),
        "Steps a second": format_number(row.median_steps_per_second),
        "Notes": row.notes,
    }


def format_pair_cells(row: PairRow) -> Cells:
    return {
        "A": escape_markdown(row.arm),
        "B": escape_markdown(row.other_arm),
        "P(A solves in fewer steps)": format_number(row.p_fewer_steps, ".2f"),
        "P(A ends with a higher return)": format_number(row.p_higher_return, ".2f"),
    }


def format_maze_cells(run: Result) -> Cells:
    return {
        "Arm": escape_markdown(run.arm),
        "Seed": str(run.seed),
        "Coverage": format_number(get_maze_measure(run, "coverage"), ".1%"),
        "MER": format_number(get_maze_measure(run, "mer"), ".1%"),
        "IQRE 80%": format_number(get_maze_measure(run, "iqre_80")),
        "IQRE 90%": format_number(get_maze_measure(run, "iqre_90")),
        "TC accuracy": format_number(get_maze_measure(run, "tc_accuracy"), ".1%"),
    }


def format_markdown_report(results: list[Result], arm_rows: list[ArmRow], pair_rows: list[PairRow]) -> str:
    blocks = []
    for task, arms in group_by_task_and_arm(results).items():
        arm_table = [format_arm_cells(row, arms[row.arm]) for row in arm_rows if row.task == task]
        maze_table = [format_maze_cells(run) for runs in arms.values() for run in runs if run.maze]
        pair_table = [format_pair_cells(row) for row in pair_rows if row.task == task]
        blocks.append(f"## {escape_markdown(task)}\n")
        blocks += [format_markdown_table(table) for table in (arm_table, maze_table, pair_table) if table]
    blocks.append(LEGEND)
    if any(row.ended_early for row in arm_rows):
        blocks.append(ENDED_EARLY_LEGEND)
    if any(run.maze for run in results):
        blocks.append(MAZE_LEGEND)
    provenance = {
        "Commits": {commit for run in results for commit in run.commits},
        "Hardware": {hardware for run in results for hardware in run.hardware},
    }
    for title, values in provenance.items():
        if values:
            blocks.append(f"{title}: {escape_markdown('; '.join(sorted(values)))}.\n")
    return "\n".join(blocks)

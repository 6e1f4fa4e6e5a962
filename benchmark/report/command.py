"""The `report` command."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

from ..files import UserError, check_range, write_text
from .collect import collect_results
from .curves import FigureOptions
from .merge import restore_deleted_runs, update_results_file
from .outputs import remove_stale_outputs, render_figures, render_tables
from .results import RESULTS_FILE_NAME, Result, group_by_task_and_arm, list_arms, read_results


@dataclass
class Options:
    """Write curves, tables and results.json."""

    source: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="DIR")]
    """a directory of runs, a directory with a results.json, or that file"""
    out: Path | None = None
    """the output directory; by default the source's"""
    threshold: float | None = None
    """the mean return that solves every task, in place of the recorded thresholds"""
    arms: tuple[str, ...] = ()
    """the arms to show, in this order; by default all"""
    labels: tuple[str, ...] = ()
    """one label for each of --arms"""
    smoothing: float = 0.0
    """the width of a moving average over each curve, as a fraction of its length"""
    x_axis: Literal["steps", "seconds"] | None = None
    """the x axis of every figure; by default steps, with the return also against seconds"""
    figure_size: Annotated[tuple[float, float] | None, tyro.conf.arg(metavar="WIDTH HEIGHT")] = None
    """in inches, including the legend"""
    allow_code_changes: bool = False
    """pool seeds whose copies of the script differ in code"""


def check_options(options: Options) -> None:
    if options.threshold is not None and not math.isfinite(options.threshold):
        raise UserError(f"--threshold must be a finite number, not {options.threshold}.")
    check_range("--smoothing", options.smoothing, 0, 1)
    for inches in options.figure_size or ():
        check_range("--figure-size, in inches,", inches, 1, 50)
    if options.labels and len(options.labels) != len(options.arms):
        raise UserError(f"--labels has {len(options.labels)} values and --arms has {len(options.arms)}. Give one each.")
    for flag, names in (("--arms", options.arms), ("--labels", options.labels)):
        for name in names:
            if names.count(name) > 1:
                raise UserError(f"{flag} has {name!r} more than once. Give each arm once, with its own label.")


def load_results(options: Options) -> list[Result]:
    """Return the runs under the source directory or, if it has none, those of its results.json."""
    source = options.source
    if not source.exists():
        raise UserError(f"{source} does not exist. Give the directory that `run` wrote.")
    if source.is_dir():
        if results := collect_results(source, options.threshold, options.allow_code_changes):
            return results
        source /= RESULTS_FILE_NAME
        if not source.exists():
            raise UserError(
                f"{options.source} holds no runs and no {source.name}. Give the directory that `run` wrote."
            )
    if options.threshold is not None:
        raise UserError(f"{source} has only downsampled curves, so --threshold cannot apply. Report on the runs.")
    return read_results(source)


def read_stored_results(path: Path) -> list[Result]:
    try:
        return read_results(path) if path.exists() else []
    except UserError as error:
        raise UserError(f"{error} The report would replace this file, so move it or give another --out.") from error


def select_arms(results: list[Result], labels: dict[str, str]) -> list[Result]:
    """Return the runs of the arms in `labels`, in that order within each task, each renamed to its label."""
    available_arms = list_arms(results)
    for arm in labels:
        if arm not in available_arms:
            raise UserError(f"There is no arm {arm!r}. Give --arms from: {', '.join(map(repr, available_arms))}.")
    selected = []
    for arms in group_by_task_and_arm(results).values():
        for arm, label in labels.items():
            selected += [run.model_copy(update={"arm": label}) for run in arms.get(arm, [])]
    return selected


def main(options: Options) -> None:
    check_options(options)
    results = load_results(options)
    output_directory = options.out or (options.source if options.source.is_dir() else options.source.parent)
    results_path = output_directory / RESULTS_FILE_NAME
    stored_results = read_stored_results(results_path)
    results = restore_deleted_runs(results, stored_results)

    # Everything is rendered before the first write, so that an error leaves the output directory unchanged.
    arms = options.arms or list_arms(results)
    labels = dict(zip(arms, options.labels or arms, strict=True))
    shown_results = select_arms(results, labels)
    tables = render_tables(shown_results)
    figure_options = FigureOptions(options.smoothing, options.figure_size)
    figures = render_figures(shown_results, list(labels.values()), options.x_axis, figure_options)

    output_directory.mkdir(parents=True, exist_ok=True)
    remove_stale_outputs(output_directory, tables.keys() | figures.keys(), stored_results)
    messages = update_results_file(results_path, results, stored_results)
    for name, text in tables.items():
        write_text(output_directory / name, text)
    for name, content in figures.items():
        (output_directory / name).write_bytes(content)
    print(tables["table.md"])
    print(f"The tables, the figures and {RESULTS_FILE_NAME} are in {output_directory}", *messages, sep="\n")

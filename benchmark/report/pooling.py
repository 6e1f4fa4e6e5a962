"""Deciding whether the runs of one arm on one task are seeds of the same experiment."""

import ast
import json
import os
import re
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from ..files import UserError, read_json
from ..provenance import hash_bytes
from .runs import Run

# Keys of config.json that may differ within an arm. The table notes unequal budgets, and maze_text holds maze_file.
IGNORED_SETTINGS = frozenset({
    "seed", "total_timesteps", "stop_at_return", "exp_name", "run_dir", "resume", "checkpoint_seconds", "threads",
    "cuda", "track", "command", "versions", "maze_file",
})  # fmt: skip
SOURCE_SETTINGS = ("init_from", "tc_from")  # each names the run whose weights this run starts from
REMEDY = "Report on them separately, or give them different arm names or --exp-name."


def check_poolable(runs: list[Run], allow_code_changes: bool) -> None:
    """Refuse runs that share a task and an arm, but differ in more than the seed. `runs` must be sorted."""
    for previous, run in pairwise(runs):
        if (previous.job.task, previous.job.arm, previous.job.seed) == (run.job.task, run.job.arm, run.job.seed):
            raise UserError(f"{name_pair(previous, run)} are both {run.job}. {REMEDY}")
    runs_with_data = [run for run in runs if run.steps]
    for _, group in groupby(runs_with_data, key=lambda run: (run.job.task, run.job.arm)):
        arm_runs = list(group)
        check_settings(arm_runs, allow_code_changes)
        for name in SOURCE_SETTINGS:
            check_sources(arm_runs, name)
        check_environments(arm_runs)
        if not allow_code_changes:
            check_code(arm_runs)


def name_pair(first: Run, second: Run) -> str:
    return f"{first.job.run_directory} and {second.job.run_directory}"


def find_differing_pair(runs: list[Run], values: list[Any]) -> str | None:
    """Name two runs whose values differ. A value of None is unknown, and matches any other."""
    known = [(run, value) for run, value in zip(runs, values, strict=True) if value is not None]
    for (previous, previous_value), (run, value) in pairwise(known):
        if value != previous_value:
            return name_pair(previous, run)
    return None


def select_learning_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that affect learning, with env_kwargs parsed so that spacing and key order do not count."""
    selected = {name: settings[name] for name in settings.keys() - IGNORED_SETTINGS - set(SOURCE_SETTINGS)}
    try:
        return selected | {"env_kwargs": json.loads(selected["env_kwargs"])}
    except KeyError, TypeError, ValueError:  # a user's script need not have this flag, or define it as JSON
        return selected


def check_settings(runs: list[Run], allow_code_changes: bool) -> None:
    if pair := find_differing_pair(runs, [run.config.format_version for run in runs]):
        raise UserError(
            f"{pair} differ in format_version, so their settings cannot be compared. "
            "Report on them separately, or upgrade the older with `python -m benchmark migrate RUN`."
        )
    all_settings = [select_learning_settings(run.settings) for run in runs]
    for name in sorted(set().union(*all_settings)):
        values = [[settings[name]] if name in settings else [] for settings in all_settings]
        if allow_code_changes:  # an edit can add or remove a flag
            pair = find_differing_pair(runs, [value or None for value in values])
        else:
            pair = find_differing_pair(runs, values)
        if pair:
            raise UserError(f"{pair} differ in {name}. {REMEDY}")


def get_source_path(run: Run, name: str) -> str:
    source = run.settings.get(name)
    return os.path.abspath(str(source)) if source else ""


def mask_seed(path: str, seed: int) -> str:
    """Remove the seed from a source's path: `seed-3`, a default directory's `__3__TIME`, or a final own seed."""
    return re.sub(rf"(?<=seed)[-_=]?\d+|__\d+__\d+$|(?<![\d.]){seed}$", "", path)


def check_sources(runs: list[Run], name: str) -> None:
    """Accept one source for all runs, or a different seed of one source experiment for each run."""
    paths = [get_source_path(run, name) for run in runs]
    pair = find_differing_pair(runs, paths)
    if pair and all(paths) and len(set(paths)) == len(paths):
        config_paths = [Path(path, "config.json") for path in paths]
        experiments: list[Any]
        if all(path.exists() for path in config_paths):
            configs = [read_json(path) for path in config_paths]
            experiments = [(select_learning_settings(config), config.get("total_timesteps")) for config in configs]
        else:
            experiments = [mask_seed(path, run.job.seed) for run, path in zip(runs, paths, strict=True)]
        pair = find_differing_pair(runs, experiments)
    if pair:
        raise UserError(f"{pair} differ in {name}, the run that they start from. {REMEDY}")


def check_environments(runs: list[Run]) -> None:
    hashes = [run.list_attempt_values("environment_hash") or None for run in runs]
    if pair := find_differing_pair(runs, hashes):
        raise UserError(f"{pair} were trained on different versions of the environment's code. {REMEDY}")


def check_code(runs: list[Run]) -> None:
    if pair := find_differing_pair(runs, [hash_script_copy(run) for run in runs]):
        raise UserError(
            f"{pair} were trained by different code: compare their script.py. "
            "Report on them separately, or add --allow-code-changes if the edit does not affect learning."
        )


def hash_script_copy(run: Run) -> str | None:
    """None for a run without script.py, as in format 1."""
    path = run.job.run_directory / "script.py"
    return hash_code(path.read_bytes()) if path.exists() else None


@cache
def hash_code(source: bytes) -> str:
    """Hash the syntax tree, which excludes comments, docstrings and formatting. The source is never executed."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return hash_bytes(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return hash_bytes(ast.unparse(tree).encode())


def compute_settings_hash(run: Run) -> str:
    """Hash what `check_poolable` compares, for when only results.json remains. Empty for a run without data."""
    if not run.steps:
        return ""
    sources = [mask_seed(str(run.settings.get(name) or ""), run.job.seed) for name in SOURCE_SETTINGS]
    environment_hashes = run.list_attempt_values("environment_hash")
    identity = [select_learning_settings(run.settings), sources, environment_hashes, hash_script_copy(run)]
    identity = json.loads(json.dumps(identity), parse_int=float)  # so that 100 and 100.0 hash equally
    return hash_bytes(json.dumps(identity, sort_keys=True).encode())

"""Updating an existing results.json without losing a run. The file is often the only remaining copy of its runs."""

import math
import shutil
from itertools import count
from pathlib import Path

from .portable import remove_flags
from .results import Result, group_by_task_and_arm, write_results

PER_RUN_FLAGS = ("--seed", "--total-timesteps", "--stop-at-return", "--threads")


def have_same_settings(first: Result, second: Result) -> bool:
    if first.settings_hash and second.settings_hash:
        return first.settings_hash == second.settings_hash
    # Results from earlier releases, and runs without data, have only a command.
    first_argv = remove_flags(first.command.split(), PER_RUN_FLAGS)
    second_argv = remove_flags(second.command.split(), PER_RUN_FLAGS)
    return first_argv == second_argv


def is_superseded(stored: Result, current: Result) -> bool:
    """Whether `current` is the same run as `stored`, unchanged or continued."""
    if not stored.steps:
        return True
    if not have_same_settings(stored, current):
        return False
    if current.steps != stored.steps:
        return current.steps > stored.steps
    same_wall_time = current.curve["seconds"][-1:] == stored.curve["seconds"][-1:]
    return same_wall_time and math.isclose(current.final_return or 0, stored.final_return or 0)


def restore_deleted_runs(results: list[Result], stored_results: list[Result]) -> list[Result]:
    """Substitute the stored result for each run that has a job record but no longer has data."""
    stored_by_key = {run.key: run for run in stored_results}
    groups = group_by_task_and_arm(results)
    restored = []
    for run in results:
        stored = stored_by_key.get(run.key)
        arm_runs = groups[run.task][run.arm]
        if stored and stored.steps and not run.steps and all(have_same_settings(stored, other) for other in arm_runs):
            restored.append(stored)
        else:
            restored.append(run)
    return restored


def update_results_file(path: Path, results: list[Result], stored_results: list[Result]) -> list[str]:
    """Merge `results` into the `stored_results` of `path`, and return messages about the stored runs.

    A stored run that conflicts with `results` cannot be merged, so the previous file is kept as a backup.
    """
    current_by_key = {run.key: run for run in results}
    groups = group_by_task_and_arm(results)
    retained = []
    conflict_count = 0
    for stored in stored_results:
        arm_runs = groups.get(stored.task, {}).get(stored.arm, [])
        if stored.key in current_by_key:
            if not is_superseded(stored, current_by_key[stored.key]):
                conflict_count += 1
        elif not stored.steps:
            continue
        elif all(have_same_settings(stored, run) for run in arm_runs):
            retained.append(stored)
        else:
            conflict_count += 1

    messages = []
    if conflict_count:
        backup_path = create_backup(path)
        messages.append(f"Stored runs replaced by different ones: {conflict_count}. They remain in {backup_path}.")
    if retained:
        messages.append(
            f"Stored runs that are not in this report: {len(retained)}. They remain in {path}; "
            "give that file to `report` to include them."
        )
    merged = results + retained
    if merged != stored_results:
        write_results(merged, path)
    return messages


def create_backup(path: Path) -> Path:
    candidates = (path.with_suffix(f".{number}.json") for number in count(1))
    backup_path = next(candidate for candidate in candidates if not candidate.exists())
    return shutil.copyfile(path, backup_path)

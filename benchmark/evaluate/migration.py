"""Upgrades a run directory from format 1 to format 2 in place.

Each file is replaced atomically, the checkpoint before config.json. After a kill at any point the directory still
opens, and a second migration completes it.
"""

import json
import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from ..files import UserError, read_json
from ..report.episodes import Episodes, read_episodes
from ..report.stats import compute_window_size
from .checkpoint import (
    CHECKPOINT_NAME,
    FORMAT_VERSION,
    SCRIPT_COPY_NAME,
    Checkpoint,
    RunConfig,
    read_checkpoint,
    read_run_config,
)
from .conversion import convert_checkpoint
from .options import MigrateOptions
from .permissions import find_own_script
from .process import prepare_process
from .trained_run import load_permitted_script

ORIGINAL_CHECKPOINT_NAME = "checkpoint.format1.pt"


def migrate_run(run_directory: Path) -> None:
    """Migrate a run that the caller is about to resume. Like a resume, this imports the run's environment."""
    env_id = read_json(run_directory / "config.json").get("env_id")
    with prepare_process(run_directory):
        migrate_with_options(MigrateOptions(run_directory=run_directory, env_id=env_id))


def migrate_with_options(options: MigrateOptions) -> str:
    """Return a message for the user."""
    run_directory = options.run_directory
    stored_config = read_json(run_directory / "config.json")
    if stored_config.get("format_version") == FORMAT_VERSION:
        return f"{run_directory} already has format {FORMAT_VERSION}."
    if not any((run_directory / name).exists() for name in (CHECKPOINT_NAME, "summary.json")):
        return f"{run_directory} has no checkpoint, so there is nothing to migrate. A resume starts it again."
    episodes = read_episodes(run_directory / "episodes.csv")  # closing this file would release the lock
    with lock_run_directory(run_directory):
        checkpoint = read_checkpoint(run_directory)
        config = read_run_config(run_directory, checkpoint)
        if config.format_version < FORMAT_VERSION:
            checkpoint = migrate_checkpoint(options, config, checkpoint, episodes)
        settings = checkpoint["config"]
        new_config = settings | {"command": build_command(settings), "versions": stored_config.get("versions", {})}
        replace_file(run_directory / "config.json", json.dumps(new_config, indent=2).encode())
    message = f"Migrated {run_directory}. The original checkpoint is {ORIGINAL_CHECKPOINT_NAME}."
    added_flags = []
    for name, old_value in (("env_wrappers", []), ("env_kwargs", stored_config.get("env_kwargs"))):
        if settings.get(name, old_value) != old_value:
            added_flags += format_flag(name, settings[name])
    if added_flags:
        message += f" To resume with the original command, add: {shlex.join(added_flags)}"
    return message


def build_command(settings: dict[str, Any]) -> list[str]:
    """The command that format 1 recorded may rely on defaults that have changed, or may not be the run's at all."""
    names = [name for name in settings if name not in ("script", "format_version")]
    return [f"{settings['script']}.py", *(*format_flag(name, settings[name]) for name in names)]


def format_flag(name: str, value: object) -> list[str]:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    return [f"--{flag}", *value] if isinstance(value, list) else [f"--{flag}={value}"]


def migrate_checkpoint(
    options: MigrateOptions, config: RunConfig, original: Checkpoint, episodes: Episodes
) -> Checkpoint:
    run_directory = options.run_directory
    if options.env_id not in (None, config.env_id) or options.env_wrappers:
        raise UserError(f"{run_directory} was trained on {config.env_id!r} with no wrappers. Give no other.")
    is_users_script = options.script is None and find_own_script(config) is None
    script = None if is_users_script else load_permitted_script(options, config)
    if script is None or script.format_version < FORMAT_VERSION:
        raise UserError(
            f"{run_directory} was trained by your own copy of a format 1 script, and needs no migration. "
            "That script resumes it, and `evaluate` and `watch` take it with --script."
        )
    progress = read_progress(run_directory, original, episodes)
    checkpoint = convert_checkpoint(original, script) | progress | {"id": os.urandom(8).hex()}
    data = BytesIO()
    torch.save(checkpoint, data)
    replace_file(run_directory / ORIGINAL_CHECKPOINT_NAME, (run_directory / CHECKPOINT_NAME).read_bytes())
    replace_file(run_directory / SCRIPT_COPY_NAME, script.path.read_bytes())
    replace_file(run_directory / CHECKPOINT_NAME, data.getvalue())
    return checkpoint


def read_progress(run_directory: Path, checkpoint: Checkpoint, episodes: Episodes) -> Checkpoint:
    """Return `row_count` and the window of `returns`. Rows count by step, as saving again changes `csv_bytes`."""
    returns = episodes["return"][episodes["step"] <= checkpoint["step"]].tolist()
    stored_returns = checkpoint["returns"]
    earlier_count = len(returns) - len(stored_returns)
    # A spreadsheet may have rounded the returns.
    if earlier_count < 0 or not np.allclose(returns[earlier_count:], stored_returns, rtol=0.01, atol=0.01):
        raise UserError(f"{run_directory / 'episodes.csv'} has lost or changed rows. Restore it, then migrate again.")
    window_size = compute_window_size(checkpoint["config"]["num_envs"])
    return {"row_count": len(returns), "returns": (returns[:earlier_count] + stored_returns)[-window_size:]}


@contextmanager
def lock_run_directory(run_directory: Path) -> Iterator[None]:
    """Format 1 scripts lock episodes.csv, and format 2 scripts lock a file of its own."""
    with ExitStack() as stack:
        file = stack.enter_context((run_directory / "episodes.csv").open("ab"))
        try:
            if os.name == "posix":
                os.lockf(file.fileno(), os.F_TLOCK, 0)
            stack.enter_context(FileLock(run_directory / ".lock", blocking=False))
        except BlockingIOError, PermissionError, Timeout:
            raise UserError(f"Another process is writing {run_directory}. Stop it, then migrate again.") from None
        yield


def replace_file(path: Path, content: bytes) -> None:
    temporary_path = path.with_name(f".{path.name}.tmp")
    temporary_path.unlink(missing_ok=True)
    with temporary_path.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(temporary_path, path)

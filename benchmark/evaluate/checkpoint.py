"""Reads a run's checkpoint of either format, which executes no code from it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch

from ..files import UserError, read_json, wrap_read_errors

type Checkpoint = dict[str, Any]

FORMAT_VERSION = 2
CHECKPOINT_NAME = "checkpoint.pt"
SCRIPT_COPY_NAME = "script.py"
FORMAT_1_WRAPPER = "adareg_benchmark.evaluate.format_1_observations:read_as_format_1"
UNSEEN_STEP = 2**62  # the scripts derive environment seeds from a training step, and no run reaches this one


@dataclass(frozen=True)
class RunConfig:
    """The settings of a run that select or name code."""

    format_version: int
    is_ppo: bool
    script: str
    env_id: str
    env_kwargs: str
    env_wrappers: tuple[str, ...]
    program: str  # the first word of the recorded command

    def __post_init__(self) -> None:
        """These values appear in a suggested command, where none may act as a flag or as a terminal control code."""
        for name in (self.script, self.env_id, *self.env_wrappers):
            if not re.match(r"[^-]", name) or not name.isprintable():
                raise ValueError(f"{name!r:.80} is not the name of a script, an environment or a wrapper")
        json.loads(self.env_kwargs)

    def find_script_file(self) -> Path | None:
        """Return the file that the recorded command ran, if it exists and has the script's name."""
        path = Path(self.program)
        return path if path.name == f"{self.script}.py" and path.is_file() else None


def read_checkpoint(run_directory: Path) -> Checkpoint:
    path = run_directory / CHECKPOINT_NAME
    if not path.is_file():
        raise UserError(f"{path} does not exist. Give the directory of one run that has saved a checkpoint.")
    try:
        with ZipFile(path) as archive:
            if archive.testzip():  # torch.load ignores the checksums
                raise ValueError("a checksum is wrong")
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # torch and zipfile raise many types
        raise UserError(f"{path} is damaged ({type(error).__name__}). Restore it, or choose another run.") from error


def read_run_config(run_directory: Path, checkpoint: Checkpoint) -> RunConfig:
    """The settings are the checkpoint's own. Only the command comes from config.json, which may be absent."""
    config_path = run_directory / "config.json"
    command = read_json(config_path).get("command") if config_path.exists() else None
    program = str(command[0]) if isinstance(command, list) and command else ""
    with wrap_read_errors(run_directory / CHECKPOINT_NAME):
        config = checkpoint["config"]
        if config["format_version"] > FORMAT_VERSION:
            raise ValueError(f"it has format {config['format_version']}. Upgrade this project")
        return RunConfig(
            format_version=config["format_version"],
            is_ppo="normalizer" in checkpoint,
            script=config["script"],
            env_id=config["env_id"],
            env_kwargs=config["env_kwargs"],
            env_wrappers=tuple(config.get("env_wrappers", ())),
            program=program,
        )

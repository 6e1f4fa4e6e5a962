"""One run of a grid: its command line, and the record, log and lock files beside its run directory."""

import json
import re
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from pydantic import BaseModel, ConfigDict, FiniteFloat

from ..files import UserError, read_json, wrap_read_errors, write_text
from ..provenance import hash_bytes
from ..scripts import get_script_file

RECORD_SUFFIX = ".job.json"


class Attempt(TypedDict):
    """One start of the script."""

    step: int  # the step at which it started
    commit: str
    script_hash: str
    hardware: str
    environment_hash: NotRequired[str]  # "" for a library's environment; absent in records from version 0.2


class Job(BaseModel):
    """The fields are the keys of the job record, except for environment_hash."""

    model_config = ConfigDict(extra="forbid")

    arm: str
    task: str
    seed: int
    position: tuple[int, int]  # the task's and the arm's index in the study, which order a report
    script: str
    flags: list[str]  # the settings that a resumed run must keep
    threshold: FiniteFloat | None
    budget: int | None
    stop_at_return: float | None
    threads: int
    cores: int
    run_dir: str
    attempts: list[Attempt] = []
    completed: str = ""  # the fingerprint with which the script last ran to completion
    environment_hash: str = ""  # when the command was launched; the record keeps only the attempts' hashes

    @property
    def run_directory(self) -> Path:
        return Path(self.run_dir)

    @property
    def log_path(self) -> Path:
        return Path(f"{self.run_dir}.log")

    @property
    def record_path(self) -> Path:
        return Path(self.run_dir + RECORD_SUFFIX)

    def __str__(self) -> str:
        return f"{self.arm} on {self.task}, seed {self.seed}"

    def has_started(self) -> bool:
        return (self.run_directory / "config.json").exists()

    def build_argv(self) -> list[str]:
        """The script's flags, except --run-dir and --resume."""
        values = {
            "--seed": self.seed,
            "--total-timesteps": self.budget,
            "--stop-at-return": self.stop_at_return,
            "--threads": self.threads,
        }
        return self.flags + [f"{flag}={value}" for flag, value in values.items() if value is not None]

    def compute_script_hash(self) -> str:
        return hash_bytes(get_script_file(self.script).read_bytes())

    def compute_fingerprint(self, script_hash: str) -> str:
        """Covers the script's source, since its defaults are settings too."""
        settings = [script_hash, self.flags, self.budget, self.stop_at_return]
        return hash_bytes(json.dumps(settings).encode())

    def read_summary(self) -> dict[str, Any]:
        """Empty before the first checkpoint. A corrupt summary also reads as empty, since resuming rewrites it."""
        try:
            return read_json(self.run_directory / "summary.json")
        except UserError:
            return {}

    def save_record(self) -> None:
        write_text(self.record_path, json.dumps(self.model_dump(exclude={"environment_hash"}), indent=2))


def read_job(record_path: Path) -> Job:
    """The run directory is the one beside the record, so the two can be moved together."""
    run_dir = str(record_path).removesuffix(RECORD_SUFFIX)
    with wrap_read_errors(record_path):
        return Job.model_validate(read_json(record_path) | {"run_dir": run_dir})


def make_directory_name(name: str) -> str:
    """One safe path component. A name that had to be changed gets a hash suffix, so distinct names stay distinct."""
    safe_name = re.sub(r"[^A-Za-z0-9_.+=-]+", "_", name).strip("._-")
    if safe_name == name:
        return name
    return f"{safe_name}-{hash_bytes(name.encode())[:6]}".lstrip("-")

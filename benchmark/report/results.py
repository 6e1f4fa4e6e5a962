"""The schema of results.json, from which a report computes every table and figure."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from ..files import read_json, wrap_read_errors, write_text
from .stats import MIN_WINDOW_SIZE

RESULTS_FILE_NAME = "results.json"
REQUIRED_COLUMNS = ("step", "seconds", "return")

type Status = Literal["finished", "stopped", "unfinished"]  # "stopped" is by --stop-at-return, before the budget
type Curve = dict[str, list[int | float]]
type RunKey = tuple[str, str, int]


class Result(BaseModel):
    """One run. Files from earlier releases lack the fields that have defaults."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    task: str
    arm: str
    seed: int
    status: Status
    budget: NonNegativeInt | None
    steps: NonNegativeInt
    seconds: float
    threshold: float | None
    solved_step: int | None  # computed from every episode, not from the downsampled curve
    solved_seconds: float | None
    final_return: float | None  # the mean of the last `window_size` episodes
    window_size: PositiveInt = MIN_WINDOW_SIZE
    episode_count: NonNegativeInt | None = None
    command: str
    settings_hash: str = ""  # equal for runs that may be pooled
    commits: list[str]  # each of these four lists has several entries if the run was resumed after a change
    script_hashes: list[str]
    environment_hashes: list[str] = []
    hardware: list[str]
    curve: Curve  # REQUIRED_COLUMNS, and c_ext or coverage if the script logs them
    maze: dict[str, int | float | None] = {}  # empty outside the mazes

    @model_validator(mode="after")
    def check_curve(self) -> Self:
        for name in (*REQUIRED_COLUMNS, *self.curve):
            if name not in self.curve or len(self.curve[name]) != len(self.curve["step"]):
                raise ValueError(f"curve.{name} must have one value for each step")
        if self.curve["step"] != sorted(self.curve["step"]):
            raise ValueError("curve.step must be in ascending order")
        return self

    @property
    def key(self) -> RunKey:
        return self.task, self.arm, self.seed

    @property
    def steps_to_threshold(self) -> float:
        return math.inf if self.solved_step is None else self.solved_step

    @property
    def seconds_to_threshold(self) -> float:
        return math.inf if self.solved_seconds is None else self.solved_seconds

    @property
    def final_episode_count(self) -> int | None:
        """The number of episodes in `final_return`, or None if the file does not determine it."""
        if self.episode_count is not None:
            return min(self.episode_count, self.window_size)
        # Each point of the curve is a different episode, and solving requires a full window.
        if len(self.curve["step"]) >= self.window_size or self.solved_step is not None:
            return self.window_size
        return None


class ResultsFile(BaseModel):
    format_version: Literal[1]
    runs: Annotated[list[Result], Field(min_length=1)]

    @model_validator(mode="after")
    def check_unique_keys(self) -> Self:
        keys = set()
        for run in self.runs:
            if run.key in keys:
                raise ValueError(f"it holds {run.arm} on {run.task}, seed {run.seed}, twice")
            keys.add(run.key)
        return self


def group_by_task_and_arm(results: Iterable[Result]) -> dict[str, dict[str, list[Result]]]:
    groups: dict[str, dict[str, list[Result]]] = {}
    for run in results:
        groups.setdefault(run.task, {}).setdefault(run.arm, []).append(run)
    return groups


def list_arms(results: Iterable[Result]) -> list[str]:
    return list(dict.fromkeys(run.arm for run in results))


def write_results(results: list[Result], path: Path) -> None:
    """Write one run per line, so that a diff shows which runs changed."""
    lines = [json.dumps(run.model_dump(exclude_unset=True), separators=(",", ":")) for run in results]
    write_text(path, '{"format_version":1,"runs":[\n' + ",\n".join(lines) + "\n]}\n")


def read_results(path: Path) -> list[Result]:
    with wrap_read_errors(path):
        return ResultsFile.model_validate(read_json(path)).runs

"""The tables and keys of a study file."""

import math
import shlex
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

MAX_RUNS = 10_000
MAX_NAME_LENGTH = 100
RESERVED_FLAGS = ("--env-id", "--seed", "--run-dir", "--resume", "--no-resume")


def convert_whole_float(value: Any) -> Any:
    """TOML parses 1e6 as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def split_flags(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def check_unreserved(flags: list[str]) -> list[str]:
    for flag in flags:
        if flag.partition("=")[0].replace("_", "-") in RESERVED_FLAGS:
            raise ValueError(f"remove {flag}, which the harness sets for each run")
    return flags


def check_name(name: str) -> str:
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise ValueError(f"a name must have 1 to {MAX_NAME_LENGTH} printable characters")
    return name


Integer = Annotated[int, BeforeValidator(convert_whole_float)]
Budget = Annotated[Integer, Field(ge=1, le=10**15)]
CoreCount = Annotated[Integer, Field(ge=1, le=4096)]
Threshold = Annotated[float, Field(allow_inf_nan=False)]
Flags = Annotated[list[str], BeforeValidator(split_flags), AfterValidator(check_unreserved)]
Name = Annotated[str, AfterValidator(check_name)]


class Table(BaseModel):
    model_config = ConfigDict(strict=True)

    flags: Flags = []

    @model_validator(mode="before")
    @classmethod
    def check_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict | cls):
            raise ValueError("should be a table")
        for key in dict(table):
            if key not in cls.model_fields:
                raise ValueError(f"the key {key} is unknown. The valid keys are {', '.join(cls.model_fields)}")
        return table


class Task(Table):
    env_id: str | None = None
    threshold: Threshold | None = None
    budget: Budget | None = None


class Arm(Table):
    script: str | None = None
    cores: CoreCount | None = None
    sweep: dict[str, list[Any]] = {}
    only: Annotated[list[str], Field(min_length=1)] | None = None

    @field_validator("sweep")
    @classmethod
    def check_sweep(cls, sweep: dict[str, list[Any]]) -> dict[str, list[Any]]:
        for flag, values in sweep.items():
            if not values or not all(type(value) in (int, float, str) for value in values):
                raise ValueError(f"{flag} should be a list of one or more numbers or strings")
        if math.prod(map(len, sweep.values())) > MAX_RUNS:
            raise ValueError(f"it has more than {MAX_RUNS:,} combinations")
        return sweep


class Settings(Table):
    """The top-level keys, which the command line can override."""

    seeds: Annotated[Integer, Field(ge=1, le=MAX_RUNS)] = 3
    first_seed: Annotated[Integer, Field(ge=0, le=10**12)] = 1
    budget: Budget | None = None
    threshold: Threshold | None = None
    stop_at_threshold: bool = False
    cores: CoreCount = 1


class Study(Settings):
    arms: dict[Name, Arm] = {}
    tasks: dict[Name, Task] = {}

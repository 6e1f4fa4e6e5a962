"""The schema of claims.toml, whose header comment explains each key."""

import tomllib
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, TypeAdapter, model_validator

from ..files import wrap_read_errors

CLAIMS_PATH = Path(__file__).with_name("claims.toml")

type Preset = Literal["paper", "tuned"]
type Measure = Literal["mean", "final", "decline", "probe_accuracy", "posm"]
type Expectation = Literal["more", "at least", "same"]

PRESETS: tuple[Preset, ...] = ("paper", "tuned")


class ClaimTest(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    tasks: list[str] = Field(min_length=1)
    measure: Measure
    expect: Expectation
    margin: NonNegativeFloat
    pairs: list[tuple[str, str]] = Field(min_length=1)


class Claim(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    claim: str
    study: str
    steps: dict[Preset, NonNegativeFloat | dict[str, NonNegativeFloat]]
    tests: list[ClaimTest] = Field(min_length=1)

    @model_validator(mode="after")
    def check_horizons(self) -> Self:
        for preset in PRESETS:
            for test in self.tests:
                for task in test.tasks:
                    if self.get_horizon(preset, task) is None:
                        raise ValueError(f"steps.{preset} has no horizon for the task {task}")
        return self

    def get_horizon(self, preset: Preset, task: str) -> float | None:
        steps = self.steps.get(preset)
        return steps.get(task) if isinstance(steps, dict) else steps


def read_claims(path: Path = CLAIMS_PATH) -> dict[str, Claim]:
    """Return the claims by label, such as A1."""
    with wrap_read_errors(path):
        return TypeAdapter(dict[str, Claim]).validate_python(tomllib.loads(path.read_text("utf-8-sig")))

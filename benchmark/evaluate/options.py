"""The options that `evaluate`, `watch` and `migrate` share."""

import shlex
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, ClassVar

import tyro

from ..files import check_range


@dataclass(kw_only=True)
class RunOptions:
    """A run directory, and the code that the user allows it to import."""

    command_name: ClassVar[str]

    run_directory: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="RUN")]
    """the directory of one run"""
    script: str | None = None
    """the training script to import; required if it is not part of this project"""
    env_id: str | None = None
    """the environment to make; required if it is your own module:Id"""
    env_wrappers: tuple[str, ...] | None = None
    """each module:Class to apply; required if one is your own"""

    def format_command(self, **changes: object) -> str:
        """Return the shell command for these options with `changes` applied."""
        program = ["python", "-m", "benchmark"] if __name__.startswith("benchmark.") else ["adareg-benchmark"]
        argv = [*program, self.command_name, str(self.run_directory)]
        for field in fields(self):
            value = changes.get(field.name, getattr(self, field.name))
            if field.name == "run_directory" or value == field.default:
                continue
            argv.append("--" + field.name.replace("_", "-"))
            if isinstance(value, tuple):
                argv += value
            elif not isinstance(value, bool):
                argv.append(str(value))
        return shlex.join(argv)


@dataclass(kw_only=True)
class MigrateOptions(RunOptions):
    """Upgrade a run directory to the current format, so that the scripts can resume it."""

    command_name = "migrate"


@dataclass(kw_only=True)
class PlayOptions(RunOptions):
    env_kwargs: str | None = None
    """JSON for the environment; by default the run's own, or none with another --env-id"""
    seed: int = 0
    """selects the layouts and the sampled actions"""
    greedy: bool = False
    """take the most probable action instead of sampling"""


def check_play_options(seed: int, episode_count: int | None, max_episode_count: int, max_steps: int) -> None:
    check_range("--seed", seed, 0, 2**32 - 1)
    check_range("--episodes", episode_count, 1, max_episode_count)
    check_range("--max-steps", max_steps, 1, 10**9)

"""The `run` command."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import ValidationError
from tyro.conf import FlagCreatePairsOff, Positional, Suppress, UseAppendAction, arg

from ..files import UserError, check_range, describe_validation_error
from .job import Job
from .launch import Launcher, launch_jobs
from .local import run_locally
from .study import build_grid_study, make_jobs, read_study
lazy from . import sbatch, slurm


@dataclass
class Options:
    """Run a study or a grid, skipping the finished runs. Flags after -- go to every run."""

    study: Annotated[Positional[str | None], arg(metavar="STUDY")] = None
    """The name of a bundled study, or a TOML file."""
    scripts: list[str] = field(default_factory=list)
    """The scripts of a grid, as names or paths."""
    env_ids: list[str] = field(default_factory=list)
    """The tasks of a grid."""
    arm: Annotated[UseAppendAction[list[str]], arg(metavar="NAME='flags'")] = field(default_factory=list)
    """A variant of each script."""
    seeds: int | None = None
    """The number of seeds. By default the study's, or 3."""
    first_seed: int | None = None
    """By default the study's, or 1."""
    threshold: float | None = None
    """The mean return that solves every task."""
    stop_at_threshold: bool | None = None
    """End each run once it has solved its task."""
    out: Path | None = None
    """The output directory. By default runs/STUDY, or runs/grid."""
    workers: int | None = None
    """The maximum number of concurrent runs. By default as many as fit on the cores."""
    slurm: Annotated[str | None, arg(metavar="PARTITION")] = None
    """Submit the runs to this partition as a job array."""
    slurm_minutes: int = 240
    """The time limit, after which a job requeues."""
    slurm_option: Annotated[UseAppendAction[list[str]], arg(metavar="NAME=VALUE")] = field(default_factory=list)
    """An option of sbatch, as in mem=4G."""
    no_wait: FlagCreatePairsOff[bool] = False
    """Return once the jobs are submitted."""
    script_flags: Suppress[list[str]] = field(default_factory=list)  # the arguments after --


def check_options(options: Options) -> None:
    if options.study and (options.scripts or options.env_ids or options.arm):
        raise UserError("A study sets its own scripts, tasks and arms. Remove --scripts, --env-ids and --arm.")
    if not options.study and not (options.scripts and options.env_ids):
        raise UserError("Give either a study, or --scripts and --env-ids.")
    if not options.slurm and (options.no_wait or options.slurm_option):
        raise UserError("--no-wait and --slurm-option need --slurm PARTITION.")
    if options.slurm and options.workers is not None:
        raise UserError("--workers applies only to local runs. Remove it or --slurm.")
    check_range("--workers", options.workers, 1, 1_000_000)
    check_range("--slurm-minutes", options.slurm_minutes, 3, 1_000_000)


def load_jobs(options: Options, output_directory: Path) -> list[Job]:
    settings = {
        "seeds": options.seeds,
        "first_seed": options.first_seed,
        "threshold": options.threshold,
        "stop_at_threshold": options.stop_at_threshold,
        "flags": options.script_flags,
    }
    overrides = {key: value for key, value in settings.items() if value is not None}
    try:
        if options.study:
            study = read_study(options.study)
        else:
            study = build_grid_study(options.scripts, options.env_ids, options.arm)
        return make_jobs(study, overrides, output_directory)
    except ValueError as error:
        cause = describe_validation_error(error) if isinstance(error, ValidationError) else str(error)
        raise UserError(f"Cannot run {options.study or 'this grid'}: {cause.rstrip('.')}.") from None


def make_launcher(options: Options, output_directory: Path) -> Launcher:
    if not options.slurm:
        return partial(run_locally, max_workers=options.workers)
    sbatch_options = sbatch.parse_options(options.slurm_option)
    executor = sbatch.make_executor(output_directory, options.slurm, options.slurm_minutes, sbatch_options)
    return partial(slurm.run_on_cluster, executor=executor, options=sbatch_options, wait=not options.no_wait)


def main(options: Options) -> None:
    check_options(options)
    output_directory = options.out or Path("runs", Path(options.study or "grid").stem)
    jobs = load_jobs(options, output_directory)
    launch_jobs(jobs, make_launcher(options, output_directory))
    print(f"The runs are in {output_directory}. Use `report` on that directory for curves and tables.")

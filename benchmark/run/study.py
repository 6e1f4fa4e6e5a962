"""Loading a study from a TOML file or the command line, and expanding it into jobs."""

import re
import tomllib
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from ..files import UserError, wrap_read_errors
from ..scripts import HARNESS_DIRECTORY, find_script, get_script_name
from .flags import count_workers, split_adjustable_flags
from .job import Job, make_directory_name
from .study_schema import MAX_RUNS, Arm, CoreCount, Settings, Study, Table

STUDIES = HARNESS_DIRECTORY / "studies"
MAX_STUDY_BYTES = 1_000_000


class RunSettings(Settings):
    """The merged settings of one arm on one task."""

    threads: CoreCount | None = None
    stop_at_return: float | None = None


def expand_sweep(name: str, arm: Arm) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields an arm's name and table for each combination of the sweep's values, or once if there is no sweep."""
    axes = [[f"{flag.lstrip('-')}={value}" for value in values] for flag, values in arm.sweep.items()]
    for assignments in product(*axes):
        flags = arm.flags + [f"--{assignment}" for assignment in assignments]
        table = arm.model_dump(exclude={"sweep"}, exclude_unset=True) | {"flags": flags}
        yield " ".join([name, *assignments]), table


def check_names(names: list[str], kind: str) -> None:
    if not names:
        raise ValueError(f"it has no [{kind}.NAME] table")
    if len({make_directory_name(name).lower() for name in names}) < len(names):
        raise ValueError(f"two {kind} differ only in case, and would share a directory on some file systems")


def build_study(content: dict[str, Any], base_directory: Path) -> Study:
    """Validates the content, finds each arm's script and expands the sweeps."""
    study = Study.model_validate(content)
    arms: dict[str, dict[str, Any]] = {}
    for name, arm in study.arms.items():
        for task in arm.only or []:
            if task not in study.tasks:
                raise ValueError(f"arms.{name}.only: the study has no task {task}")
        try:
            arm.script = find_script(arm.script or name, base_directory)
        except UserError as error:
            raise ValueError(f"arms.{name}: {error}") from None
        for expanded_name, table in expand_sweep(name, arm):
            if expanded_name in arms:
                raise ValueError(f"a sweep gives two arms the name {expanded_name}")
            if len(arms) == MAX_RUNS:
                raise ValueError(f"it has more than {MAX_RUNS:,} arms")
            arms[expanded_name] = table
    check_names(list(arms), "arms")
    check_names(list(study.tasks), "tasks")
    return Study.model_validate(content | {"arms": arms})


def read_study(name: str) -> Study:
    """`name` is the path of a TOML file, or the name of a bundled study."""
    path = Path(name) if Path(name).is_file() else STUDIES / f"{name}.toml"
    if not path.is_file():
        names = ", ".join(sorted(file.stem for file in STUDIES.glob("*.toml")))
        raise UserError(f"There is no study {name}. Give a TOML file, or one of: {names}.")
    with wrap_read_errors(path):
        if path.stat().st_size > MAX_STUDY_BYTES:
            raise ValueError(f"a study may have at most {MAX_STUDY_BYTES:,} bytes")
        text = path.read_text(encoding="utf-8-sig")
        text = text.replace("\N{NO-BREAK SPACE}", " ")  # common in text pasted from a web page
        return build_study(tomllib.loads(text), path.parent)


def build_grid_study(scripts: list[str], env_ids: list[str], arms: list[str]) -> Study:
    """Crosses every script with every `NAME=flags` arm."""
    for arm in arms:
        if "=" not in arm or arm.startswith("-"):
            raise ValueError(f"--arm {arm} must have the form NAME='flags'")
    arm_tables = {}
    for script, arm in product(map(find_script, scripts), arms or ["="]):
        name, _, flags = arm.partition("=")
        if not name or len(scripts) > 1:
            name = f"{get_script_name(script)} {name}".strip()
        if name in arm_tables:
            raise ValueError(f"two arms are called {name}. Rename one arm or script")
        arm_tables[name] = {"script": script, "flags": flags}
    return build_study({"arms": arm_tables, "tasks": {env_id: {} for env_id in env_ids}}, Path())


def merge_settings(*layers: Table) -> RunSettings:
    """A later layer overrides an earlier one, and their flags are concatenated."""
    values: dict[str, Any] = {}
    flags = []
    for layer in layers:
        adjustable_values, fixed_flags = split_adjustable_flags(layer.flags)
        values |= layer.model_dump(include=set(Settings.model_fields), exclude_unset=True) | adjustable_values
        flags += fixed_flags
    return RunSettings.model_validate(values | {"flags": flags})


def make_jobs(study: Study, overrides: dict[str, Any], output_directory: Path) -> list[Job]:
    """The precedence is study < task < arm < `overrides`. Jobs are ordered by seed, so every arm starts early."""
    override_settings = Settings.model_validate(overrides)
    run_count = merge_settings(study, override_settings).seeds * len(study.tasks) * len(study.arms)
    if run_count > MAX_RUNS:
        raise ValueError(f"it has {run_count:,} runs, and the limit is {MAX_RUNS:,}")
    jobs = []
    for task_index, (task_name, task) in enumerate(study.tasks.items()):
        # The module has this name both in a checkout and when installed.
        env_id = re.sub(r"^benchmark\.mazes:", "adareg_benchmark.mazes:", task.env_id or task_name)
        for arm_index, (arm_name, arm) in enumerate(study.arms.items()):
            if arm.only and task_name not in arm.only:
                continue
            assert arm.script  # set by build_study
            settings = merge_settings(study, task, arm, override_settings)
            if settings.stop_at_threshold and settings.threshold is None:
                raise ValueError(f"{task_name} has no threshold to stop at")
            if settings.stop_at_threshold and settings.stop_at_return is None:
                settings.stop_at_return = settings.threshold
            threads = settings.threads or settings.cores
            cores = max(settings.cores, threads, count_workers(arm.script, settings.flags))
            arm_directory = output_directory.absolute() / make_directory_name(task_name) / make_directory_name(arm_name)
            for seed in range(settings.first_seed, settings.first_seed + settings.seeds):
                job = Job(
                    arm=arm_name,
                    task=task_name,
                    seed=seed,
                    position=(task_index, arm_index),
                    script=arm.script,
                    flags=["--env-id", env_id, *settings.flags],
                    threshold=settings.threshold,
                    budget=settings.budget,
                    stop_at_return=settings.stop_at_return,
                    threads=threads,
                    cores=cores,
                    run_dir=str(arm_directory / f"seed-{seed}"),
                )
                jobs.append(job)
    return sorted(jobs, key=lambda job: job.seed)

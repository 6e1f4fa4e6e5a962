"""Finding the run directories under a root directory, and reading their config.json and summary.json."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from ..files import read_json, wrap_read_errors
from ..run.job import RECORD_SUFFIX, Job, read_job
from .episodes import read_episodes


class Config(BaseModel):
    """The keys of config.json that a report reads from every run."""

    format_version: int = 1
    num_envs: PositiveInt = 1
    total_timesteps: NonNegativeInt | None = None
    stop_at_return: float | None = None


class StandaloneConfig(Config):
    """The further keys that identify a run without a job record."""

    exp_name: str
    env_id: str
    seed: int
    script: str
    command: list[str] = Field(min_length=1)


class Summary(BaseModel):
    """The keys of summary.json that a report reads."""

    model_config = ConfigDict(allow_inf_nan=False)

    steps: NonNegativeInt
    seconds: float
    finished: bool
    mean_return: float | None = None
    tc_accuracy: float | None = None
    probe_accuracy: float | None = None
    posm: float | None = None


@dataclass
class Run:
    job: Job
    settings: dict[str, Any]  # all of config.json; empty if `steps` is 0
    config: Config
    summary: Summary
    steps: int

    def list_attempt_values(self, key: str) -> list[str]:
        """Return the distinct non-empty values of `key` in the job record's attempts that produced data."""
        values = [attempt.get(key) for attempt in self.job.attempts if attempt["step"] < self.steps]
        return list(dict.fromkeys(str(value) for value in values if value))


def find_runs(root_directory: Path) -> list[Run]:
    """Return every run, with or without a job record, in the order of its study."""
    jobs: list[Job] = []
    run_directories = set()
    for directory, _, file_names in root_directory.walk():
        jobs += [read_job(directory / name) for name in sorted(file_names) if name.endswith(RECORD_SUFFIX)]
        if "episodes.csv" in file_names or "checkpoint.pt" in file_names:
            run_directories.add(directory)
    for directory in sorted(run_directories - {job.run_directory for job in jobs}):
        if count_logged_steps(directory, read_summary(directory)):
            jobs.append(make_standalone_job(directory))
        else:
            print(f"Skipping {directory}: the run has logged no steps.", file=sys.stderr)
    return [read_run(job) for job in sort_jobs(jobs)]


def sort_jobs(jobs: list[Job]) -> list[Job]:
    """Give each task and arm one index, since jobs that later commands added can have other positions."""
    jobs = sorted(jobs, key=lambda job: job.position)
    task_indices = {job.task: job.position[0] for job in jobs}
    arm_indices = {job.arm: job.position[1] for job in jobs}
    return sorted(jobs, key=lambda job: (task_indices[job.task], job.task, arm_indices[job.arm], job.arm, job.seed))


def read_summary(run_directory: Path) -> Summary:
    path = run_directory / "summary.json"
    if not path.exists():
        return Summary(steps=0, seconds=0, finished=False)
    with wrap_read_errors(path):
        return Summary.model_validate(read_json(path))


def count_logged_steps(run_directory: Path, summary: Summary) -> int:
    """Return 0 after a failed start, which can leave any of the files empty or absent."""
    episodes_path = run_directory / "episodes.csv"
    if summary.finished or not episodes_path.exists():
        return summary.steps
    # An unfinished run can have logged episodes since its last summary.
    return int(read_episodes(episodes_path)["step"].max(initial=summary.steps))


def read_run(job: Job) -> Run:
    summary = read_summary(job.run_directory)
    steps = count_logged_steps(job.run_directory, summary)
    config_path = job.run_directory / "config.json"
    settings = read_json(config_path) if steps else {}
    with wrap_read_errors(config_path):
        return Run(job, settings, Config.model_validate(settings), summary, steps)


def make_standalone_job(run_directory: Path) -> Job:
    """Describe a run that was started without the harness. Its arm is its --exp-name."""
    config_path = run_directory / "config.json"
    with wrap_read_errors(config_path):
        config = StandaloneConfig.model_validate(read_json(config_path))
    program, *flags = config.command
    # In format 1, `program` can be the file that called train() instead of the script.
    script = f"{Path(program).stem}.py" if config.format_version > 1 else config.script
    return Job(
        arm=config.exp_name,
        task=config.env_id,
        seed=config.seed,
        position=(0, 0),
        script=script,
        flags=flags,
        threshold=config.stop_at_return,
        budget=config.total_timesteps,
        stop_at_return=config.stop_at_return,
        threads=1,
        cores=1,
        run_dir=str(run_directory),
    )

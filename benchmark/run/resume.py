"""The rules for joining the runs that an output directory already holds: locking, compatibility and completion."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from ..files import UserError
from ..scripts import get_script_name, is_bundled_script
from .job import RECORD_SUFFIX, Attempt, Job, read_job


class RunLockedError(UserError):
    """Another process holds the run's lock."""


def get_saved_step(job: Job) -> int:
    """A run that was killed before its next checkpoint may have no summary. It resumes where its last attempt began."""
    return job.read_summary().get("steps", job.attempts[-1]["step"] if job.attempts else 0)


def get_saved_attempts(job: Job) -> list[Attempt]:
    """The attempts that contributed steps to the checkpoint."""
    saved_step = get_saved_step(job)
    return [attempt for attempt in job.attempts if attempt["step"] < saved_step]


def check_same_experiment(job: Job, stored: Job) -> None:
    """Refuses to continue or to add seeds to `stored` with another script, other flags or an edited environment."""
    stored_command = shlex.join([get_script_name(stored.script), *stored.flags])
    command = shlex.join([get_script_name(job.script), *job.flags])
    if stored_command != command:
        raise UserError(
            f"{stored.run_directory} was run as `{stored_command}`, not `{command}`. Choose another --out or arm name."
        )
    for attempt in get_saved_attempts(stored):
        if attempt.get("environment_hash", job.environment_hash) != job.environment_hash:
            raise UserError(
                f"The environment's code or files have changed since {stored.run_directory} was run. "
                "Undo the edit, choose another --out, or delete the earlier runs."
            )


def check_resumable(job: Job) -> None:
    if not job.has_started():
        return
    if not job.record_path.exists():
        raise UserError(f"{job.run_directory} holds a run that has no {job.record_path.name}. Choose another --out.")
    stored = read_job(job.record_path)
    check_same_experiment(job, stored)
    if job.budget and job.budget != stored.budget and job.read_summary().get("steps", 0) > job.budget:
        raise UserError(f"{job.run_directory} has run past the new budget of {job.budget:,}. Choose another --out.")


def check_grid(jobs: list[Job]) -> None:
    """Checks the jobs against every started seed of their arm and task, with one scan of each arm's directory."""
    job_by_directory = {job.run_directory.parent: job for job in jobs}  # the jobs of a directory differ only in seed
    for directory, job in job_by_directory.items():
        for stored in map(read_job, sorted(directory.glob(f"*{RECORD_SUFFIX}"))):
            if stored.has_started():
                check_same_experiment(job, stored)
    for job in jobs:
        check_resumable(job)


@contextmanager
def lock_run(job: Job, timeout: float = 0) -> Iterator[None]:
    """Locks the run, and copies its history from the record into `job`."""
    job.run_directory.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(f"{job.run_dir}.lock").acquire(timeout=timeout)
    except Timeout:
        raise RunLockedError(f"Another harness is writing {job.run_directory}. Let it finish, or stop it.") from None
    with lock:
        check_resumable(job)
        if job.has_started():
            stored = read_job(job.record_path)
            job.attempts = stored.attempts
            job.completed = stored.completed
        yield


def is_complete(job: Job) -> bool:
    """Whether the run finished with these settings and this version of the script."""
    if not (job.completed and job.read_summary().get("finished")):
        return False
    script_hashes = [job.compute_script_hash()]
    if is_bundled_script(job.script):
        # An attempt without environment_hash used an earlier release. Upgrading is no edit of the script.
        script_hashes += [attempt["script_hash"] for attempt in job.attempts if "environment_hash" not in attempt]
    return job.completed in map(job.compute_fingerprint, script_hashes)

"""Determining which jobs of a grid are incomplete, and passing them to a launcher."""

import signal
from collections.abc import Callable
from contextlib import suppress

from ..files import UserError
from .environment_hash import compute_environment_hash
from .job import Job
from .progress import Progress
from .resume import RunLockedError, check_grid, get_saved_attempts, is_complete, lock_run

type Launcher = Callable[[list[Job], Progress], None]


def set_environment_hashes(jobs: list[Job]) -> None:
    hashes: dict[tuple[str, ...], str] = {}
    for job in jobs:
        key = (job.script, *job.flags)
        if key not in hashes:
            hashes[key] = compute_environment_hash(job.script, job.flags)
        job.environment_hash = hashes[key]


def print_status(jobs: list[Job], incomplete_jobs: list[Job]) -> None:
    print(f"{len(jobs) - len(incomplete_jobs)} of {len(jobs)} runs are already finished.", flush=True)
    edited_count = sum(
        job.attempts[0]["script_hash"] != job.compute_script_hash() for job in incomplete_jobs if job.attempts
    )
    if edited_count:
        print(f"The script has changed since {edited_count} runs began. They are kept if their settings still match.")
    unverified_count = sum(
        any("environment_hash" not in attempt for attempt in get_saved_attempts(job))
        for job in jobs
        if job.environment_hash
    )
    if unverified_count:
        print(
            f"{unverified_count} runs are from a release that did not record the environment's code. "
            "If you have edited it since, choose another --out."
        )


def handle_stop_signals() -> None:
    """Makes SIGTERM and SIGHUP stop the workers as Ctrl-C does. An ignored signal, as under nohup, stays ignored."""
    for number in signal.Signals:
        if number.name in ("SIGINT", "SIGTERM", "SIGHUP") and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


def launch_jobs(jobs: list[Job], launcher: Launcher) -> None:
    set_environment_hashes(jobs)
    check_grid(jobs)  # before any record is written
    for job in jobs:  # with a record, a run that never starts still counts in the report
        with suppress(RunLockedError), lock_run(job):
            job.save_record()
    incomplete_jobs = [job for job in jobs if not is_complete(job)]
    print_status(jobs, incomplete_jobs)
    if not incomplete_jobs:
        return
    handle_stop_signals()
    progress = Progress(len(incomplete_jobs))
    with progress.bar:
        launcher(incomplete_jobs, progress)
    if progress.failures:
        raise UserError("\n  ".join([f"{len(progress.failures)} of {len(jobs)} runs failed:", *progress.failures]))

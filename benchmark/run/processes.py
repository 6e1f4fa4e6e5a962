"""Starting and stopping worker processes, for both launchers."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import suppress

from ..provenance import hash_bytes
from .job import Job

CHECKPOINT_TIMEOUT_SECONDS = 60
MAX_WANDB_GROUP_LENGTH = 128

type Process = subprocess.Popen[bytes]


def make_wandb_group(job: Job) -> str:
    group = f"{job.task}: {job.arm}"
    if len(group) <= MAX_WANDB_GROUP_LENGTH:
        return group
    suffix = f" {hash_bytes(group.encode())}"
    return group[: MAX_WANDB_GROUP_LENGTH - len(suffix)] + suffix


def start_worker(job: Job) -> Process:
    """The worker's output is appended to the job's log."""
    variables = {"WANDB_RUN_GROUP": make_wandb_group(job), **os.environ}
    for library in ("OMP", "MKL", "OPENBLAS"):
        variables[f"{library}_NUM_THREADS"] = str(job.threads)
    command = [sys.executable, "-u", "-m", f"{__package__}.worker", json.dumps(job.model_dump())]
    with job.log_path.open("ab") as log:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables)


def stop_workers(processes: Collection[Process]) -> None:
    """Sends SIGTERM, on which a script checkpoints and exits. Sends SIGKILL after the timeout or a second Ctrl-C."""
    deadline = time.monotonic() + CHECKPOINT_TIMEOUT_SECONDS
    with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait(max(0, deadline - time.monotonic()))
    for process in processes:
        process.kill()
        process.wait()


def describe_failure(exit_code: int) -> str:
    """Returns "" for exit code 0."""
    if exit_code < 0:
        return f"killed ({signal.strsignal(-exit_code)})"
    return f"exit code {exit_code}" if exit_code else ""

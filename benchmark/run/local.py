"""Running jobs on this machine's cores."""

import time
from collections import deque

from ..provenance import count_available_cores
from .job import Job
from .processes import Process, describe_failure, start_worker, stop_workers
from .progress import Progress

POLL_SECONDS = 0.1


def run_locally(jobs: list[Job], progress: Progress, max_workers: int | None) -> None:
    """Concurrent jobs never need more cores in total than are available. A job that needs more runs alone."""
    core_count = count_available_cores()
    queue = deque(jobs)
    running: dict[Process, Job] = {}
    try:
        while queue or running:
            while queue and len(running) < (max_workers or core_count):
                reserved_cores = sum(job.cores for job in running.values())
                if running and reserved_cores + queue[0].cores > core_count:
                    break
                job = queue.popleft()
                running[start_worker(job)] = job
            progress.update(list(running.values()))
            time.sleep(POLL_SECONDS)
            for process in list(running):
                if process.poll() is not None:
                    progress.record_exit(running.pop(process), describe_failure(process.returncode))
    finally:
        stop_workers(running)

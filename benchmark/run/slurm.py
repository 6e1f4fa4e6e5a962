"""Running jobs as a Slurm array, through submitit."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched, count

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from ..files import UserError
from ..provenance import capture_output
from .job import Job
from .processes import Process, describe_failure, start_worker, stop_workers
from .progress import Progress
from .sbatch import hide_conflicting_variables

MAX_ARRAY_SIZE = 1000  # Slurm's default limit
SQUEUE_INTERVAL_SECONDS = 15
KILL_WAIT_SECONDS = 600  # longer than Slurm waits between SIGTERM and SIGKILL

type Handle = submitit.Job[int]


class NodeTask:
    """What a node runs. The worker is a child process, since submitit installs signal handlers in this one."""

    process: Process | None = None

    def __call__(self, job: Job) -> int:
        self.process = start_worker(job)
        with ThreadPoolExecutor() as pool:  # waiting in this thread would block the wait in `checkpoint`
            exit_code = pool.submit(self.process.wait).result()
        if exit_code in (-signal.SIGTERM, 128 + signal.SIGTERM):
            time.sleep(KILL_WAIT_SECONDS)  # Slurm is pre-empting or cancelling the job; a result would mark it as ended
        return exit_code

    def checkpoint(self, job: Job) -> submitit.helpers.DelayedSubmission:
        """Called by submitit on Slurm's warning signal, before it requeues the job."""
        if self.process:
            stop_workers([self.process])
        return submitit.helpers.DelayedSubmission(NodeTask(), job)


def find_dequeued(handles: list[Handle]) -> set[Handle]:
    """Queries squeue, since submitit's own check needs an accounting database, and lags by up to ten minutes."""
    if not any(isinstance(handle, submitit.SlurmJob) for handle in handles):
        return set()
    queued_ids = set(capture_output("squeue", "--me", "--all", "--array", "--format=%i").split())
    if not queued_ids:  # squeue failed, since it always prints a header
        return set()
    return {handle for handle in handles if handle.job_id not in queued_ids}


def describe_slurm_failure(handle: Handle) -> str:
    with suppress(FailedJobError):
        if handle.paths.result_pickle.exists():
            return describe_failure(handle.result())
    return f"Slurm ended job {handle.job_id} (see {handle.paths.stderr})"


def wait_for_jobs(queued: dict[Handle, Job], progress: Progress) -> None:
    """Removes each job from `queued` when it ends."""
    dequeued: set[Handle] = set()
    for second in count(1):
        progress.update(list(queued.values()))
        ended = {handle for handle in queued if handle.paths.result_pickle.exists()}
        if second % SQUEUE_INTERVAL_SECONDS == 0:
            ended |= dequeued  # from the previous query, since a shared file system may be slow to show a result
            dequeued = find_dequeued(list(queued))
        for handle in list(queued):
            if handle in ended:
                progress.record_exit(queued.pop(handle), describe_slurm_failure(handle))
        if not queued:
            return
        time.sleep(1)


def run_on_cluster(
    jobs: list[Job], progress: Progress, executor: submitit.Executor, options: dict[str, str], wait: bool
) -> None:
    """`options` are the user's sbatch options. Ctrl-C cancels the jobs that have not ended."""
    if "cpus-per-gpu" not in options:  # sbatch refuses it together with --cpus-per-task
        executor.update_parameters(cpus_per_task=max(job.cores for job in jobs))
    queued: dict[Handle, Job] = {}
    try:
        for array in batched(jobs, MAX_ARRAY_SIZE, strict=False):
            with hide_conflicting_variables(options):
                handles = executor.map_array(NodeTask(), array)
            queued.update(zip(handles, array, strict=True))
            progress.print_line(f"Submitted {len(array)} runs as job {handles[0].job_id.partition('_')[0]}.")
        if wait:
            wait_for_jobs(queued, progress)
    except (FailedJobError, FailedSubmissionError) as error:
        raise UserError(f"Slurm refused the jobs: {' '.join(str(error).split())}") from None
    except KeyboardInterrupt:
        for handle in queued:
            handle.cancel(check=False)
        raise

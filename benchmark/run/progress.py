"""The progress bar of a whole grid, and its list of failures."""

import json
import os
from pathlib import Path

from tqdm import tqdm

from .job import Job

TAIL_BYTES = 1000
BAR_FORMAT = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"


def read_last_line(path: Path) -> str:
    """Returns "" if the file is missing or empty."""
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - TAIL_BYTES))
            lines = file.read().decode(errors="replace").strip().splitlines()
    except OSError:
        return ""
    return lines[-1] if lines else ""


def estimate_completed_fraction(job: Job) -> float:
    try:
        budget = job.budget or json.loads((job.run_directory / "config.json").read_bytes())["total_timesteps"]
        last_episode = read_last_line(job.run_directory / "episodes.csv")
        return min(1.0, int(last_episode.partition(",")[0]) / budget)
    except OSError, ValueError, LookupError:  # no episode has ended yet
        return 0.0


def describe_result(job: Job) -> str:
    summary = job.read_summary()
    result = f"{summary.get('steps', 0):,} steps in {summary.get('seconds', 0):.0f} s"
    if summary.get("mean_return") is not None:
        result += f", mean return {summary['mean_return']:.3f}"
    return result


class Progress:
    def __init__(self, job_count: int) -> None:
        self.bar = tqdm(total=job_count, disable=None, bar_format=BAR_FORMAT, smoothing=0, leave=False)
        self.job_count = job_count
        self.exit_count = 0
        self.failures: list[str] = []

    def update(self, active_jobs: list[Job]) -> None:
        if not self.bar.disable:
            self.bar.n = self.exit_count + sum(map(estimate_completed_fraction, active_jobs))
            description = f"{self.exit_count} of {self.job_count} runs ended, {len(self.failures)} failed"
            self.bar.set_description_str(description)

    def record_exit(self, job: Job, failure: str) -> None:
        """`failure` is "" for a job that succeeded."""
        self.exit_count += 1
        if failure:
            self.failures.append(f"{job}: {failure}. {read_last_line(job.log_path)}\n    log: {job.log_path}")
        result = "FAILED" if failure else describe_result(job)
        self.print_line(f"[{self.exit_count}/{self.job_count}] {job}: {result}")

    def print_line(self, line: str) -> None:
        with self.bar.external_write_mode():
            print(line, flush=True)

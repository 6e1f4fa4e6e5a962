"""Running one command as a subprocess, and measuring its wall time and memory."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from tempfile import TemporaryFile
from typing import Any

import psutil

from ..files import UserError

MEMORY_INTERVAL_SECONDS = 0.25

type Measurement = dict[str, Any]
type Benchmarks = dict[str, Callable[[], Measurement]]


def sum_resident_bytes(process: psutil.Process) -> int:
    """Over the process and its descendants. Returns 0 if one of them exits during the call."""
    with suppress(psutil.Error):
        return sum(member.memory_info().rss for member in [process, *process.children(recursive=True)])
    return 0


def measure_command(command: list[str], until: Callable[[], bool] | None = None) -> Measurement:
    """Returns wall_seconds, megabytes (the peak) and output. The command is terminated once `until` returns true."""
    with TemporaryFile("w+", errors="replace") as stdout, TemporaryFile("w+", errors="replace") as stderr:
        peak_bytes = 0
        start_time = next_sample_time = time.perf_counter()
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
        try:
            while process.poll() is None and not (until and until()):
                if time.perf_counter() >= next_sample_time:
                    next_sample_time = time.perf_counter() + MEMORY_INTERVAL_SECONDS
                    peak_bytes = max(peak_bytes, sum_resident_bytes(process))
                time.sleep(0.01 if until else 0.03)
            wall_seconds = time.perf_counter() - start_time
            exit_code = process.poll()
        finally:
            if process.poll() is None:
                process.terminate()
                process.wait()
        stdout.seek(0)
        stderr.seek(0)
        if exit_code:
            raise UserError(f"`{' '.join(command[1:])}` failed:\n{stderr.read()[-2000:]}")
        return {"wall_seconds": wall_seconds, "megabytes": peak_bytes / 1e6, "output": stdout.read()}


def measure_json_command(command: list[str]) -> Measurement:
    """Adds the entries of the JSON object on the last line of the command's output."""
    measurement = measure_command(command)
    return measurement | json.loads(measurement["output"].splitlines()[-1])


def run_interleaved(benchmarks: Benchmarks, repeats: int) -> dict[str, list[Measurement]]:
    """Runs the benchmarks round-robin, so that a drift in the machine's speed affects all equally."""
    measurements: dict[str, list[Measurement]] = {name: [] for name in benchmarks}
    for repeat in range(1, repeats + 1):
        for name, benchmark in benchmarks.items():
            print(f"  {name}, repeat {repeat}", file=sys.stderr, flush=True)
            measurements[name].append(benchmark())
    return measurements

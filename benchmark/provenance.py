"""The code version and the hardware of a run. No value contains a host name or a path."""

import hashlib
import os
import platform
import re
import subprocess
from pathlib import Path


def count_available_cores() -> int:
    return os.process_cpu_count() or 1


def capture_output(*command: str) -> str:
    """The command's standard output, or "" if the program fails or is not installed."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.strip()
    except OSError, subprocess.SubprocessError:
        return ""


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def get_commit(file: Path) -> str:
    """The commit of the repository that tracks `file`, with `-dirty` if the file differs from it."""
    git = ["git", "--no-optional-locks", "-C", str(file.parent)]
    if not capture_output(*git, "ls-files", "--", file.name):
        return "untracked"
    suffix = "-dirty" if capture_output(*git, "status", "--porcelain", "--", file.name) else ""
    return capture_output(*git, "rev-parse", "--short=12", "HEAD") + suffix


def describe_hardware(cuda: bool) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    cpu = models[0] if models else platform.processor() or platform.machine()
    gpus = capture_output("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").splitlines() if cuda else []
    return ", ".join([cpu, f"{count_available_cores()} cores", *gpus[:1], platform.system()])

"""Measuring a training script or a peer's driver, started as a user would start it."""

import ast
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from ..files import read_json
from ..provenance import count_available_cores
from ..scripts import find_script, get_script_file
from .measure import Measurement, measure_command, measure_json_command
from .peer_environment import DRIVERS_DIRECTORY, get_python_path


def build_script_command(name: str) -> list[str]:
    script = find_script(name)
    return [sys.executable, script] if script.endswith(".py") else [sys.executable, "-m", script]


@contextmanager
def make_temporary_path() -> Iterator[Path]:
    """Yields a path that does not exist yet, and deletes it afterwards."""
    with TemporaryDirectory() as parent:
        yield Path(parent, "run")


def measure_startup(script: str) -> Measurement:
    """Until the run opens its TensorBoard log, which is its last action before the first step."""
    with make_temporary_path() as run_directory:
        command = [*build_script_command(script), "--run-dir", str(run_directory)]
        return measure_command(command, until=lambda: any(run_directory.glob("events.*")))


def measure_imports(script: str) -> Measurement:
    """Executes only the script's top-level import statements."""
    tree = ast.parse(get_script_file(find_script(script)).read_bytes())
    statements = [ast.unparse(node) for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    code = "\n".join([*statements, "import os, sys", "os.mkdir(sys.argv[1])"])
    with make_temporary_path() as marker:
        return measure_command([sys.executable, "-c", code, str(marker)], until=marker.exists)


@dataclass
class Runner:
    peer_directory: Path  # the peers' virtual environment
    repeats: int
    scale: float  # multiplies each run's length
    cuda: bool

    def has_peers(self) -> bool:
        return get_python_path(self.peer_directory).exists()

    def format_budget(self, steps: float, minimum: float = 4096) -> str:
        return f"--total-timesteps={max(minimum, steps * self.scale):.0f}"

    def measure_script(self, script: str, *flags: str, run_directory: Path | None = None) -> Measurement:
        """Adds the entries of summary.json. For a resumed run, steps_per_second covers only the added steps."""
        command = [*build_script_command(script), *flags]
        if self.cuda:
            command.append("--cuda")
        with make_temporary_path() as temporary_directory:
            run_directory = run_directory or temporary_directory
            summary_path = run_directory / "summary.json"
            before = read_json(summary_path) if summary_path.exists() else {"steps": 0, "seconds": 0}
            measurement = measure_command([*command, "--run-dir", str(run_directory)])
            after = read_json(summary_path)
        rate = (after["steps"] - before["steps"]) / max(after["seconds"] - before["seconds"], 1e-9)
        return measurement | after | {"steps_per_second": rate}

    def measure_peer(self, driver: str, seconds: float, *flags: str) -> Measurement:
        command = [str(get_python_path(self.peer_directory)), str(DRIVERS_DIRECTORY / f"{driver}.py")]
        command += [f"--threads={count_available_cores()}", f"--max-seconds={seconds}", *flags]
        if self.cuda:
            command.append("--device=cuda")
        return measure_json_command(command)

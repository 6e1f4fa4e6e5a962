"""The virtual environment of the peer libraries."""

import os
import subprocess
import sys
from pathlib import Path

from ..files import UserError

DRIVERS_DIRECTORY = Path(__file__).parent / "peers"


def get_python_path(environment_directory: Path) -> Path:
    return environment_directory.absolute() / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def install_peers(environment_directory: Path) -> None:
    pip_install = [str(get_python_path(environment_directory)), "-m", "pip", "install"]
    commands = [
        [sys.executable, "-m", "venv", str(environment_directory)],
        [*pip_install, "-r", str(DRIVERS_DIRECTORY / "requirements.txt")],
        [*pip_install, "--no-deps", "rllte-core>=1.0.1"],  # its pinned dependencies are from 2022 and 2023
    ]
    for command in commands:
        if subprocess.run(command, check=False).returncode:
            raise UserError(f"Cannot install the peers in {environment_directory}: `{' '.join(command[1:])}` failed.")

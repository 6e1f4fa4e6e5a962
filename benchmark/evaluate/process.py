"""The process state that opening a run changes: the import path, the SIGTERM handler and ViZDoom's directory."""

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..scripts import HARNESS_DIRECTORY

PROJECT_DIRECTORY = HARNESS_DIRECTORY.parent
VIZDOOM_DIRECTORY = Path("_vizdoom")  # an engine creates it, empty, in the working directory


@contextmanager
def prepare_process(run_directory: Path) -> Iterator[None]:
    """Within the block, no file in the working directory or in `run_directory` can be imported by accident."""
    with ExitStack() as stack:
        stack.callback(sys.path.__setitem__, slice(None), sys.path.copy())
        restrict_import_path({Path.cwd(), run_directory.resolve()} - {PROJECT_DIRECTORY})
        with suppress(ValueError):  # only the main thread can handle signals
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, exit_on_signal))
        if not VIZDOOM_DIRECTORY.exists():
            stack.callback(remove_vizdoom_directory)
        yield


def restrict_import_path(excluded_directories: set[Path]) -> None:
    """`python -m` puts the working directory first. An editable install is found only after all of sys.path."""
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() not in excluded_directories]
    if str(PROJECT_DIRECTORY) not in sys.path:
        sys.path.append(str(PROJECT_DIRECTORY))


def exit_on_signal(signal_number: int, _frame: object) -> None:
    """Unwind the stack, which closes the engines."""
    sys.exit(128 + signal_number)


def remove_vizdoom_directory() -> None:
    with suppress(OSError):
        VIZDOOM_DIRECTORY.rmdir()

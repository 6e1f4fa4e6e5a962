"""The entry point of a baseline or an ablation."""

import os
import sys
from collections.abc import Callable


def run_command(train: Callable[[], object]) -> None:
    """Call `train` as a script's `main` calls its own."""
    sys.path.append(os.getcwd())  # so that --env-id module:Id finds a module in the working directory
    try:
        train()
    except OSError as error:
        sys.exit(f"The run cannot continue. {type(error).__name__}: {error}")

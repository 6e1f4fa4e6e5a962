"""Removes the files that a ViZDoom engine creates when it starts. POSIX only."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from .pool.watchdog import unlink_shared_memory

ENGINE_DIRECTORY = "_vizdoom"  # relative to the working directory


@contextmanager
def manage_engine_files(envs: Sequence[Any]) -> Iterator[None]:
    """Enclose the first reset of `envs`, which starts their engines.

    An engine creates ENGINE_DIRECTORY if it is missing, and crashes if another engine creates it at the same moment.
    So it is created beforehand, and removed by the last process that holds a shared lock on the working directory.
    """
    lock_fd = os.open(".", os.O_RDONLY)
    try:
        with suppress(OSError):  # not every file system supports locks
            fcntl.flock(lock_fd, fcntl.LOCK_SH)
        os.makedirs(ENGINE_DIRECTORY, exist_ok=True)
        yield
    finally:
        with suppress(OSError):  # another process holds the lock, or the directory is not empty
            fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.rmdir(ENGINE_DIRECTORY)
        os.close(lock_fd)
    for env in envs:  # both sides have mapped the files by now, and a killed process would leave them in /dev/shm
        unlink_shared_memory(env.unwrapped.game.get_instance_id())

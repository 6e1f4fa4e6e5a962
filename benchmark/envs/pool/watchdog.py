"""Kills the workers' process groups and unlinks their engines' shared memory once the parent closes the pool or dies.

It runs as its own process, so that it outlives a SIGKILL of the parent or of a worker. It uses only the standard
library, so that it starts quickly.
"""

import os
import re
import select
import signal
import sys
from collections.abc import Collection
from contextlib import suppress
from glob import glob

# A ViZDoom instance's id is in the names of its three shared-memory files, and in the engine's command line.
INSTANCE_ID_PATTERN = re.compile(rb"(?:/dev/shm/ViZDoom(?:SM|MQCtr|MQDoom)|\+viz_instance_id\0)(\w+)")


def unlink_shared_memory(instance_id: str) -> None:
    """Unlink the files of a ViZDoom instance. Processes that have them mapped are unaffected."""
    for kind in ("SM", "MQCtr", "MQDoom"):
        with suppress(FileNotFoundError):
            os.unlink(f"/dev/shm/ViZDoom{kind}{instance_id}")


def find_instance_ids(group_ids: Collection[int]) -> set[str]:
    """Return the ids of the ViZDoom instances that the processes in `group_ids` have open or are starting."""
    instance_ids: set[bytes] = set()
    for process_directory in glob("/proc/[0-9]*"):
        with suppress(OSError):  # the process has exited
            if os.getpgid(int(os.path.basename(process_directory))) not in group_ids:
                continue
            for name in ("cmdline", "maps"):
                with open(f"{process_directory}/{name}", "rb") as file:
                    instance_ids.update(INSTANCE_ID_PATTERN.findall(file.read()))
            for link in glob(f"{process_directory}/fd/*"):
                instance_ids.update(INSTANCE_ID_PATTERN.findall(os.fsencode(os.readlink(link))))
    return {instance_id.decode() for instance_id in instance_ids}


def signal_groups(group_ids: Collection[int], signal_number: int) -> None:
    for group_id in group_ids:
        with suppress(ProcessLookupError, PermissionError):  # the group is empty, or on macOS has only zombies
            os.killpg(group_id, signal_number)


def kill_groups(group_ids: Collection[int]) -> None:
    signal_groups(group_ids, signal.SIGSTOP)  # so that no file is created after the search
    instance_ids = find_instance_ids(group_ids)
    signal_groups(group_ids, signal.SIGKILL)
    for instance_id in instance_ids:
        unlink_shared_memory(instance_id)


def watch_parent(workers_alive_fd: int, exit_timeout: float) -> None:
    """Read group ids from stdin up to an empty line or EOF. Give the workers `exit_timeout` seconds, then kill them."""
    group_ids = []
    while line := sys.stdin.readline().strip():
        group_ids.append(int(line))
    poller = select.poll()
    poller.register(workers_alive_fd, select.POLLIN)
    poller.poll(1000 * exit_timeout)  # the pipe reaches EOF when the last worker exits
    kill_groups(group_ids)


if __name__ == "__main__":
    watch_parent(int(sys.argv[1]), float(sys.argv[2]))

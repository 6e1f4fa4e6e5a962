"""Starts, monitors and stops the worker processes, from the parent."""

import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from . import watchdog
from .channel import Channel, Reply

STARTUP_TIMEOUT = 600.0  # seconds for a worker's imports, and for each environment's constructor
EXIT_TIMEOUT = 5.0  # seconds for the workers to close their environments, after which they are killed
ENGINE_EXIT_ERRORS = ("ViZDoomUnexpectedExitException", "ViZDoomErrorException", "SignalException")
WORKER_CODE = f"""import sys
sys.path[:] = sys.argv[4:]
from {__package__}.worker import run_worker
run_worker(*map(int, sys.argv[1:4]))"""


def start_process(arguments: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start Python in a new process group, with the termination signals blocked.

    Engines inherit both. A scheduler sends SIGTERM to every process of a job, and only the parent must act on it.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        return subprocess.Popen([sys.executable, *arguments], process_group=0, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


class WorkerProcess:
    """One worker. Its exit or timeout raises ChildProcessError."""

    def __init__(self, index: int, pipe_fds: tuple[int, int], timeout: float) -> None:
        self.timeout = timeout
        self.is_starting = True
        parent_socket, worker_socket = socket.socketpair()
        self.channel = Channel(parent_socket, self.get_timeout)
        with worker_socket:
            fds = (worker_socket.fileno(), *pipe_fds)
            arguments = ["-c", WORKER_CODE, *map(str, fds), *map(str, sys.path)]
            self.process = start_process(arguments, stdin=subprocess.DEVNULL, pass_fds=fds)
        self.name = f"Worker {index} (pid {self.process.pid})"

    def get_timeout(self) -> float:
        """Start-up may be slow, so it has a longer timeout, unless the worker was stopped by a signal."""
        if not self.is_starting:
            return self.timeout
        status = os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return STARTUP_TIMEOUT if status is None else self.timeout

    @contextmanager
    def wrap_channel_errors(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise ChildProcessError(f"{self.name} did not respond for {self.get_timeout():g} s.") from None
        except ConnectionError:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(EXIT_TIMEOUT)
            raise ChildProcessError(f"{self.name} exited with code {self.process.returncode}.") from None

    def send(self, message: object) -> None:
        with self.wrap_channel_errors():
            self.channel.send(message)

    def receive(self) -> Reply:
        """Return the next result or environment error."""
        with self.wrap_channel_errors():
            reply = self.channel.receive()
            while reply.kind == "heartbeat":
                reply = self.channel.receive()
        self.is_starting = False
        if reply.kind == "result":
            return reply
        pickled_factory, traceback_text = reply.value
        error = pickle.loads(pickled_factory)()
        error.add_note(f"{self.name}:\n{traceback_text.rstrip()}")
        if type(error).__name__ in ENGINE_EXIT_ERRORS:
            raise ChildProcessError(f"{self.name} lost its engine: {error}") from error
        return Reply("error", error)


class WorkerProcesses:
    """The workers of one pool, and their watchdog."""

    def __init__(self) -> None:
        self.workers: list[WorkerProcess] = []
        self.watchdog: subprocess.Popen[bytes] | None = None

    def start(self, worker_count: int, timeout: float) -> None:
        # Nothing is written to these pipes. A read end reaches EOF when the processes with its write end have exited.
        workers_read_fd, workers_write_fd = os.pipe()
        watchdog_read_fd, watchdog_write_fd = os.pipe()
        try:
            arguments = ["-I", "-S", watchdog.__file__, str(workers_read_fd), str(min(EXIT_TIMEOUT, timeout))]
            watchdog_fds = (workers_read_fd, watchdog_write_fd)
            self.watchdog = start_process(arguments, stdin=subprocess.PIPE, bufsize=0, pass_fds=watchdog_fds)
            assert self.watchdog.stdin
            for index in range(worker_count):
                self.workers.append(WorkerProcess(index, (workers_write_fd, watchdog_read_fd), timeout))
                self.watchdog.stdin.write(b"%d\n" % self.workers[-1].process.pid)
        finally:
            for fd in (workers_read_fd, workers_write_fd, watchdog_read_fd, watchdog_write_fd):
                os.close(fd)

    def stop(self) -> None:
        for worker in self.workers:
            with worker.channel.connection as connection, suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # unlike close, also works if a forked child has a copy
        if self.watchdog:
            self.watchdog.communicate(b"\n")
            if self.watchdog.returncode != 0:  # it was killed
                watchdog.kill_groups([worker.process.pid for worker in self.workers])
        for worker in self.workers:
            worker.process.kill()
            worker.process.wait()

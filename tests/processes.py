"""Running a command in a process that has already imported its libraries, and finding the processes that remain."""

import gc
import multiprocessing
import os
import runpy
import signal
import sys
from contextlib import suppress
from multiprocessing import forkserver, util
from multiprocessing.context import ForkContext
from pathlib import Path
from tempfile import NamedTemporaryFile
from types import ModuleType
from typing import NamedTuple
from unittest.mock import patch

import psutil
from envs.engine_helpers import wait_until

TESTS_DIRECTORY = Path(__file__).parent
TIMEOUT = 120


def get_warm_context():
    """Return a multiprocessing context whose processes are forked from a server that has imported the scripts."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["any_script", "toy_envs", "torch._dynamo"])
    python_path = os.pathsep.join([str(TESTS_DIRECTORY), str(TESTS_DIRECTORY.parent)])
    with patch.dict(os.environ, PYTHONPATH=python_path, OMP_NUM_THREADS="1", OMP_WAIT_POLICY="passive"):
        forkserver.ensure_running()
    return context


class WorkerContext(ForkContext):
    """Replaces `spawn` for A3C's workers. As under `spawn`, a worker does not hold the parent's end of its pipe."""

    def Pipe(self, duplex=True):
        receiver, sender = super().Pipe(duplex)
        util.register_after_fork(receiver, type(receiver).close)
        return receiver, sender


def run_session(argv, directory, log_paths, prepare):
    # The fork server inherits a blocked SIGINT and SIGTERM if an A3C worker was the first process to need it.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    gc.freeze()  # a collection would traverse, and so copy, all objects of the imported libraries
    os.setsid()
    os.chdir(directory)
    for descriptor, path in enumerate(log_paths, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    multiprocessing.get_context = lambda method=None: WorkerContext()
    if prepare:
        prepare()
    emulate_python(argv)


def emulate_python(argv):
    """Do in this process what `python ARGV` does."""
    directory = Path.cwd()
    if argv[0] == "-m":
        sys.argv = argv[1:]
        sys.path.insert(0, str(directory))
        runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
        return
    path = directory / argv[0]
    sys.argv = argv
    sys.path.insert(0, str(path.parent))
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))


class Result(NamedTuple):
    exit_code: int
    output: str
    errors: str


class PythonProcess:
    """`python ARGV`, after an optional call of `prepare` in the new process. The end of a `with` block kills it."""

    def __init__(self, argv, directory, prepare=None):
        self.logs = [NamedTemporaryFile("r"), NamedTemporaryFile("r")]  # noqa: SIM115
        arguments = argv, directory, [log.name for log in self.logs], prepare
        self.process = get_warm_context().Process(target=run_session, args=arguments)
        self.process.start()
        self.pid = self.process.pid

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        for log in self.logs:
            log.close()

    def kill(self):
        if self.process.is_alive():
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.process.kill()
            self.process.join()

    def read_result(self):
        return Result(self.process.exitcode, *(Path(log.name).read_text("utf-8") for log in self.logs))

    def wait(self):
        """Wait for the exit, and return the result."""
        with self:
            self.process.join(TIMEOUT)
            assert not self.process.is_alive(), f"The process was still running after {TIMEOUT} s."
            return self.read_result()

    def wait_until(self, condition):
        """Wait for `condition`, and fail if the process exits first."""
        wait_until(lambda: not self.process.is_alive() or condition(), TIMEOUT)
        assert self.process.is_alive(), self.read_result()

    def find_descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

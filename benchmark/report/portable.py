"""A run's command in a form that can be published: it has no run directory and no absolute path."""

import json
import re
import shlex
from pathlib import PureWindowsPath
from typing import Any

from ..run.job import Job
from ..scripts import MODULES, get_script_name

# A POSIX, drive-letter or UNC path, or a file: URL, on one line. It may follow `name=`.
ABSOLUTE_PATH = re.compile(r"(?P<name>[\w-]+=)?(?:file:/*)?(?P<path>(?:/|[A-Za-z]:[/\\]|\\\\\w).*\w.*)")
RUN_DIRECTORY_FLAGS = ("--run-dir", "--run_dir")


def build_portable_command(job: Job) -> str:
    script_name = get_script_name(job.script)
    modules = {path.stem: module for path, module in MODULES.items()}
    program = ["-m", f"benchmark.{modules[script_name]}"] if script_name in modules else [f"{script_name}.py"]
    argv = job.build_argv() if job.record_path.exists() else job.flags
    argv = remove_flags(argv, RUN_DIRECTORY_FLAGS)
    return shlex.join(["python", *program, *(shorten_argument(item) for item in argv if item != "--resume")])


def remove_flags(argv: list[str], flags: tuple[str, ...]) -> list[str]:
    """Remove each `--flag value` and `--flag=value`."""
    remaining = []
    arguments = iter(argv)
    for argument in arguments:
        if argument in flags:
            next(arguments, None)
        elif argument.partition("=")[0] not in flags:
            remaining.append(argument)
    return remaining


def shorten_argument(argument: str) -> str:
    """Shorten the paths in one argument. JSON is decoded first, since its escape sequences resemble paths."""
    if argument.startswith("--") and "=" in argument:
        flag, _, value = argument.partition("=")
        return f"{flag}={shorten_argument(value)}"
    try:
        content = json.loads(argument)
    except ValueError:
        return shorten_paths(argument)
    shortened = shorten_paths(content)
    return argument if shortened == content else json.dumps(shortened)


def shorten_paths(value: Any) -> Any:
    """Replace each absolute path in a decoded JSON value with its last component."""
    if isinstance(value, dict):
        return {shorten_paths(key): shorten_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [shorten_paths(item) for item in value]
    if isinstance(value, str) and (match := ABSOLUTE_PATH.fullmatch(value)):
        return (match["name"] or "") + PureWindowsPath(match["path"]).name  # this class accepts both separators
    return value

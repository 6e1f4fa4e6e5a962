"""The command line. It imports only the chosen command's module, which defines `Options` and `main(options)`."""

import importlib
import io
import sys
from dataclasses import replace
from typing import NamedTuple

import tyro

from .files import UserError

PROGRAM = "adareg-benchmark"


class Command(NamedTuple):
    module: str
    summary: str


COMMANDS = {
    "run": Command(".run.command", "Run a study or a grid, skipping the finished runs"),
    "report": Command(".report.command", "Write curves, tables and results.json"),
    "evaluate": Command(".evaluate.evaluate_command", "Measure a checkpoint's return on new episodes"),
    "watch": Command(".evaluate.watch_command", "Record a GIF of the agent and a map of its visits"),
    "migrate": Command(".evaluate.migrate_command", "Upgrade a run directory to the current format"),
    "speed": Command(".speed.command", "Time the scripts beside other libraries"),
    "verdicts": Command(".claims.command", "Regenerate the pages on the papers' claims from committed results"),
}


def format_usage() -> str:
    commands = "\n".join(f"  {name:<10}{command.summary}" for name, command in COMMANDS.items())
    return f"usage: {PROGRAM} COMMAND [OPTIONS]\n\n{commands}\n\n`{PROGRAM} COMMAND --help` lists a command's options."


def run_command(name: str, argv: list[str]) -> None:
    module = importlib.import_module(COMMANDS[name].module, __package__)
    script_flags = []
    if name == "run" and "--" in argv:
        separator_index = argv.index("--")
        script_flags = argv[separator_index + 1 :]
        argv = argv[:separator_index]
    options = tyro.cli(module.Options, args=argv, prog=f"{PROGRAM} {name}", config=[tyro.conf.DisallowNone])
    if script_flags:
        options = replace(options, script_flags=script_flags)
    module.main(options)


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every console can encode ∞
    if not argv:
        sys.exit(format_usage())
    name = argv[0]
    if name in ("-h", "--help"):
        print(format_usage())
        return
    if name not in COMMANDS:
        sys.exit(f"There is no command {name}. Give one of: {', '.join(COMMANDS)}.")
    try:
        run_command(name, argv[1:])
    except (UserError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        print("Interrupted. Repeat the command to continue." if name == "run" else "Interrupted.", file=sys.stderr)
        sys.exit(130)

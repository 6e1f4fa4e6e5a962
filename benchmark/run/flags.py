"""Reading the few flags of a script that the harness depends on, without importing the script."""

import argparse
from typing import Any

from ..scripts import get_script_name

A3C_SCRIPTS = ("a3c_tcmemory", "a3c_icm", "tc_probe")
A3C_PAPER_WORKER_COUNT = 8


def parse_known_flags(flags: list[str], options: dict[str, dict[str, Any]]) -> tuple[dict[str, Any], list[str]]:
    """The values of the `options` that are present, and the other flags. Like tyro, it accepts _ in place of -."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flag, settings in options.items():
        spellings = dict.fromkeys([f"--{flag}", f"--{flag.replace('-', '_')}"])
        parser.add_argument(*spellings, default=argparse.SUPPRESS, **settings)
    try:
        values, other_flags = parser.parse_known_args(flags)
    except argparse.ArgumentError as error:
        raise ValueError(error) from None
    return vars(values), other_flags


def split_adjustable_flags(flags: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Separates the settings that may change when a run resumes from the flags that it must keep."""
    options: dict[str, dict[str, Any]] = {
        "total-timesteps": {"dest": "budget", "type": float},
        "stop-at-return": {"type": float},
        "threads": {"type": int},
    }
    return parse_known_flags(flags, options)


def get_flag_values(flags: list[str], name: str) -> list[str]:
    """The values after the last occurrence of the flag `--name`."""
    values, _ = parse_known_flags(flags, {name: {"dest": "values", "nargs": "*"}})
    return values.get("values", [])


def count_workers(script: str, flags: list[str]) -> int:
    """The number of A3C worker processes, or 1 if it follows the thread count or the script has none."""
    match get_flag_values(flags, "num-workers"):
        case [value] if value.isdecimal():
            worker_count = int(value)
        case _ if get_flag_values(flags, "preset") == ["paper"] and get_script_name(script) in A3C_SCRIPTS:
            worker_count = A3C_PAPER_WORKER_COUNT
        case _:
            return 1
    match get_flag_values(flags, "num-envs"):
        case [value] if value.isdecimal():  # each worker needs an environment
            return min(worker_count, int(value))
    return worker_count

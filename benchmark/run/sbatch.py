"""What sbatch receives: the options of the batch script, and the environment variables."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import submitit

from ..files import UserError

MAX_TIMEOUTS = 100
# From Slurm 22.05, srun does not inherit sbatch's --cpus-per-task (see sbatch(1)).
EXPORT_CPU_COUNT = '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"'
# Variables with these prefixes describe the job that the harness itself may be running in, except for the settings.
JOB_VARIABLE_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_")
CLIENT_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_HINT", "SLURM_UMASK")
# The variable for an option is SBATCH_ and its name in upper case, with these exceptions.
IRREGULAR_VARIABLES = {"time": "SBATCH_TIMELIMIT", "mem": "SBATCH_MEM_PER_NODE", "array": "SBATCH_ARRAY_INX"}
HARNESS_OPTIONS = ("partition", "time", "array", "signal", "output", "error", "open-mode", "no-requeue")


def parse_options(options: list[str]) -> dict[str, str]:
    """Parses each NAME=VALUE of --slurm-option. An option that takes no value maps to ""."""
    values = {}
    for option in options:
        name, _, value = option.partition("=")
        name = name.lstrip("-").replace("_", "-")
        if not re.fullmatch(r"[\w-]+", name) or not value.isprintable():
            raise UserError(f"--slurm-option {option!r} must have the form NAME=VALUE on one line, as in mem=4G.")
        values[name] = value
    return values


def make_executor(output_directory: Path, partition: str, minutes: int, options: dict[str, str]) -> submitit.Executor:
    resolved_directory = output_directory.resolve()
    if set(str(resolved_directory)) & set("%\\\n"):
        raise UserError(f"Slurm would rewrite the % or backslash in {resolved_directory}. Choose another --out.")
    try:
        executor = submitit.AutoExecutor(
            output_directory / ".slurm", cluster="slurm", slurm_max_num_timeout=MAX_TIMEOUTS
        )
    except RuntimeError:
        raise UserError("--slurm needs Slurm's commands, and srun is not on the PATH.") from None
    # sbatch keeps an option's last value. submitit sorts its own directives and writes the setup lines after them.
    directives = [
        f"#SBATCH --{name}={shlex.quote(value)}" if value else f"#SBATCH --{name}" for name, value in options.items()
    ]
    executor.update_parameters(
        name="adareg",
        timeout_min=minutes,
        slurm_partition=partition,
        slurm_additional_parameters={"requeue": True},
        slurm_setup=[*directives, EXPORT_CPU_COUNT],
    )
    return executor


@contextmanager
def hide_conflicting_variables(options: dict[str, str]) -> Iterator[None]:
    """Hides an enclosing job's variables, and the SBATCH_ variables that would override the batch script.

    submitit's clean_env also hides SLURM_CONF and defaults such as SBATCH_ACCOUNT, which sbatch needs.
    """
    names = {name for name in os.environ if name.startswith(JOB_VARIABLE_PREFIXES)} - set(CLIENT_SETTINGS)
    for option in (*HARNESS_OPTIONS, *options):
        names.add(IRREGULAR_VARIABLES.get(option, f"SBATCH_{option.upper().replace('-', '_')}"))
    hidden_variables = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden_variables)

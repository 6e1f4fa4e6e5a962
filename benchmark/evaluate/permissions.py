"""Decides which of the code that a run names may be imported without the user asking for it."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from ..files import UserError
from ..scripts import MODULES, TOP_LEVEL_SCRIPTS
from .checkpoint import FORMAT_1_WRAPPER, SCRIPT_COPY_NAME, RunConfig
from .options import PlayOptions, RunOptions
from .process import PROJECT_DIRECTORY

# Exact names, since a package may hold submodules that act on import, such as `benchmark.__main__`.
STANDARD_ENV_MODULES = {
    "adareg_benchmark.envs",
    "adareg_benchmark.mazes",
    "benchmark.mazes",
    "gymnasium",
    "minigrid",
    "minigrid.envs",
    "miniworld",
    "miniworld.envs",
    "vizdoom.gymnasium_wrapper",
}
STANDARD_WRAPPER = re.compile(r"(gymnasium|minigrid|miniworld)\.wrappers:[A-Z]\w*")
PLAIN_TEXT = re.compile(r"[\w ]*|[#. \n]*")  # words, or the map of a maze; never a path or module:name
FILE_KEY = re.compile(r"path|file|args|config|dir|entry_point", re.IGNORECASE)  # ViZDoom executes `vizdoom_path`
FORMAT_1_SCRIPT_HASHES = {  # SHA-256 of the five scripts as released with format 1
    "999559e01f9f4e1b90cefd21a8f824b093b803a59dc6ab41c3e7a88ec2316937",
    "6832ef5d9016740b576ba90cdc48e2125bc80cc33d0bbbe455bdf35543d9b3d5",
    "bb5fd97bd47c6033da3a1e52b751712a93200e6c2f59bec9ed777864789fa741",
    "a11635af863299b6f344a0bc3170c9739d14b219ad74d31c2b0a34e43b51fbbb",
    "1a22b3f803a6606e1e0e4e4ffdfa7e47b921ee6f1b23582debdbc9ff83414dfe",
}


def check_permissions(options: RunOptions, config: RunConfig) -> None:
    """Refuse a run that names code which `options` do not, and give the command that allows that code."""
    required: dict[str, Any] = {}
    if options.script is None and find_own_script(config) is None:
        required["script"] = suggest_script(options.run_directory, config)
    if options.env_id is None and not is_standard_env_id(config.env_id):
        required["env_id"] = config.env_id
    has_env_kwargs = isinstance(options, PlayOptions) and options.env_kwargs is not None
    if options.env_id is None and not has_env_kwargs and names_code(json.loads(config.env_kwargs)):
        required["env_id"] = config.env_id
        required["env_kwargs"] = json.dumps(json.loads(config.env_kwargs))
    if options.env_wrappers is None and not all(map(is_standard_wrapper, config.env_wrappers)):
        required["env_wrappers"] = config.env_wrappers
    if required:
        settings = ", ".join(f"{name} = {value!r}" for name, value in required.items())
        raise UserError(
            f"{options.run_directory} names code from outside this project ({settings}). "
            f"If you trust that code, run:\n{options.format_command(**required)}"
        )


def find_own_script(config: RunConfig) -> str | None:
    """Return the module name or the path of this project's script that trained the run, if there is one."""
    if config.script in TOP_LEVEL_SCRIPTS:
        return None if is_edited_format_1_copy(config) else config.script
    for path, module_name in MODULES.items():
        if path.stem == config.script:
            return f"{__name__.partition('.')[0]}.{module_name}"
    if (PROJECT_DIRECTORY / "pyproject.toml").exists():  # the examples are not installed
        examples = {path.stem: str(path) for path in PROJECT_DIRECTORY.glob("examples/ppo_*.py")}
        return examples.get(config.script)
    return None


def is_edited_format_1_copy(config: RunConfig) -> bool:
    """Whether a user's edited copy with our script's name trained the run. Format 1 stores no outputs to compare."""
    path = config.find_script_file()
    if config.format_version > 1 or path is None:
        return False
    source = path.read_bytes().replace(b"\r\n", b"\n")
    return b"\nFORMAT_VERSION = 1\n" in source and hashlib.sha256(source).hexdigest() not in FORMAT_1_SCRIPT_HASHES


def suggest_script(run_directory: Path, config: RunConfig) -> str:
    stored_copy = run_directory / SCRIPT_COPY_NAME
    if stored_copy.is_file():
        return str(stored_copy)
    return str(config.find_script_file() or f"{config.script}.py")


def is_standard_env_id(env_id: str) -> bool:
    module_name, separator, _ = env_id.rpartition(":")
    return not separator or module_name in STANDARD_ENV_MODULES


def is_standard_wrapper(name: str) -> bool:
    return name == FORMAT_1_WRAPPER or STANDARD_WRAPPER.fullmatch(name) is not None


def names_code(value: object, key: str = "") -> bool:
    """Whether any string within the JSON `value` could be a file or a module."""
    match value:
        case dict():
            return any(names_code(child, f"{key}.{child_key}") for child_key, child in value.items())
        case list():
            return any(names_code(child, key) for child in value)
        case str():
            return FILE_KEY.search(key) is not None or PLAIN_TEXT.fullmatch(value) is None
    return False

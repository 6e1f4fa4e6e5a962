"""Finding and running training scripts. A script is identified by its absolute path, or by its module's name."""

import importlib.util
import runpy
import sys
from pathlib import Path

from .files import UserError

HARNESS_DIRECTORY = Path(__file__).resolve().parent
TOP_LEVEL_SCRIPTS = ("ppo_count_adareg", "ppo_ride_adareg", "ppo_agac_adareg", "ppo_e3b_adareg", "a3c_tcmemory")
# Each file's module name inside the harness. These use relative imports, so they run only as modules.
MODULES = {
    path: f"{package}.{path.stem}"
    for package in ("baselines", "ablations")
    for path in HARNESS_DIRECTORY.glob(f"{package}/*.py")
}


def find_script(name: str, base_directory: Path = Path()) -> str:
    """A file under `base_directory` takes precedence over the harness's modules and the installed scripts.

    A leading dot names a module of the harness.
    """
    candidates = [base_directory / name, base_directory / f"{name}.py"]
    candidates += [path for path in MODULES if name in (path.stem, path.name)]
    for path in candidates:
        if path.suffix == ".py" and path.is_file():
            path = path.resolve()
            return f"{__package__}.{MODULES[path]}" if path in MODULES else str(path)
    try:
        spec = importlib.util.find_spec(name.removesuffix(".py"), __package__)
    except ImportError, ValueError:
        spec = None
    if spec is None or not spec.has_location:
        raise UserError(f"There is no script {name}. Give a name such as ppo_ride_adareg, or the path of a .py file.")
    return spec.name


def get_script_file(script: str) -> Path:
    spec = None if script.endswith(".py") else importlib.util.find_spec(script)
    return Path(spec.origin if spec and spec.origin else script)


def get_script_name(script: str) -> str:
    """The name without its directory, package or suffix."""
    return Path(script).stem if script.endswith(".py") else script.rpartition(".")[2]


def is_bundled_script(script: str) -> bool:
    """Whether the script is part of this project, as opposed to a user's copy, which may have the same name."""
    path = get_script_file(script).resolve()
    if path in MODULES:
        return True
    return path.stem in TOP_LEVEL_SCRIPTS and path.parent == HARNESS_DIRECTORY.parent


def run_script(script: str, argv: list[str]) -> None:
    """Runs the script in this process, as `python SCRIPT` or `python -m SCRIPT` would."""
    sys.argv = [script, *argv]
    if script.endswith(".py"):
        sys.path.insert(0, str(Path(script).parent))
        runpy.run_path(script, run_name="__main__")
    else:
        runpy.run_module(script, run_name="__main__", alter_sys=True)

"""Imports a training script, and finds the parts that it defines or inherits."""

import importlib
import importlib.util
import sys
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ..files import UserError
from ..scripts import TOP_LEVEL_SCRIPTS, find_script, get_script_file, is_bundled_script
from .checkpoint import FORMAT_VERSION, RunConfig
from .options import RunOptions
from .permissions import find_own_script
from .protocols import A3CScript, PPOScript


@dataclass(frozen=True)
class Script:
    """A script may define only Args and Bonus. The rest then comes from a script whose Args its own extend."""

    path: Path
    args_class: Any
    bonus_class: Any
    module: Any  # a PPOScript or an A3CScript

    @property
    def is_ppo(self) -> bool:
        return isinstance(self.module, PPOScript)

    @property
    def format_version(self) -> int:
        return vars(self.module).get("FORMAT_VERSION", FORMAT_VERSION)  # a baseline declares none


def load_script(options: RunOptions, config: RunConfig) -> Script:
    """Call `check_permissions` first."""
    own_script = find_own_script(config)
    name = find_script(options.script) if options.script else own_script
    assert name
    if name in TOP_LEVEL_SCRIPTS and not is_bundled_script(name):
        raise UserError(f"{get_script_file(name)} shadows this project's {name}. Rename it, or give it with --script.")
    if not name.endswith(".py"):
        return find_parts(importlib.import_module(name))
    path = Path(name)
    if path.stem in TOP_LEVEL_SCRIPTS and is_bundled_script(name):
        return find_parts(importlib.import_module(path.stem))
    if path.parent != options.run_directory.resolve():
        sys.path.insert(0, str(path.parent))  # as in training, the script may import the modules beside it
    is_module_copy = own_script is not None and not own_script.endswith(".py")
    package_name = own_script.rpartition(".")[0] if own_script and is_module_copy else ""
    return find_parts(import_file(path, package_name))


def import_file(path: Path, package_name: str) -> ModuleType:
    """The stored copy of a baseline or an ablation needs `package_name` for its relative imports."""
    module_name = f"{package_name}.evaluated_script".lstrip(".")
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[module_name] = module
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # the loader would write __pycache__ beside it
    except (ImportError, SyntaxError) as error:
        raise UserError(f"Cannot import {path}: {error}. Correct it, or give another --script.") from error
    return module


def find_parts(module: ModuleType) -> Script:
    path = Path(module.__file__ or "")
    args_class = vars(module).get("Args")
    if not (isinstance(args_class, type) and is_dataclass(args_class)):
        raise UserError(f"{path} has no dataclass named Args. Give the training script with --script.")
    modules = [module, *(sys.modules[base.__module__] for base in args_class.__mro__)]
    complete_modules = [candidate for candidate in modules if isinstance(candidate, PPOScript | A3CScript)]
    bonus_classes = [candidate.Bonus for candidate in modules if "Bonus" in vars(candidate)]
    if not complete_modules or not bonus_classes:
        raise UserError(
            f"{path} lacks a name that this command needs. "
            f"A PPO script must keep Args, Bonus, {', '.join(PPOScript.__annotations__)}."
        )
    return Script(path, args_class, bonus_classes[0], complete_modules[0])

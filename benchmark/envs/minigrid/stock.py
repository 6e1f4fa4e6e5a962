"""Decides whether an environment is stock MiniGrid, the only kind for which the fast path is exact."""

import hashlib
import importlib
import sys
from collections.abc import Mapping
from enum import EnumType
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, GetSetDescriptorType
from typing import Any, TypeVar

import gymnasium as gym
import minigrid
import numpy as np
from gymnasium.wrappers import OrderEnforcing
from minigrid.core.actions import Actions
from minigrid.core.world_object import Lava, Wall
from minigrid.minigrid_env import MiniGridEnv

from .views import VIEW_SIZE

# `compute_source_digest()` for minigrid 3.4.0. This package repeats parts of that source, so another release or an
# edited copy runs in SyncVectorEnv. To accept a release, set its digest here and run tests/envs/test_minigrid*.py.
SOURCE_DIGEST = "5d2cb2b711eacc525db1da22fe81e16a7ed1a01120f7b5bf52b5235788c19cd5"
SOURCE_PATTERNS = ("minigrid_env.py", "core/*.py", "envs/*.py", "envs/babyai/**/*.py")

# The modules that an environment uses, besides those that define its class and base classes.
HELPER_MODULES = (
    "minigrid.core.actions",
    "minigrid.core.constants",
    "minigrid.core.grid",
    "minigrid.core.world_object",
    "minigrid.envs.babyai.core.verifier",
)

# Caches that Python and MiniGrid store in modules and classes.
CACHE_NAMES = frozenset(
    {
        "__annotate__",
        "__annotate_func__",
        "__annotations__",
        "__annotations_cache__",
        "__builtins__",
        "__slotnames__",
        "__warningregistry__",
        "_abc_impl",
        "tile_cache",
    }
)
# The attributes that the import system sets before it executes a module.
IMPORT_NAMES = ("__name__", "__doc__", "__package__", "__file__", "__loader__", "__spec__")


def supports(env: gym.Env) -> bool:
    """Return whether `env`, from `gym.make(id, disable_env_checker=True)`, can run in BatchedMiniGrid."""
    return is_stock_instance(env) and has_stock_code(type(env.unwrapped))


def is_stock_instance(env: gym.Env) -> bool:
    """Return whether `env` has a stock class, the settings that GridBatch assumes, and only `gym.make`'s wrapper."""
    base_env = env.unwrapped
    if not isinstance(base_env, MiniGridEnv) or not is_stock_class(type(base_env)):
        return False
    if env is not base_env and (type(env) is not OrderEnforcing or env.env is not base_env):
        return False
    return has_stock_settings(base_env) and not has_instance_override(env) and not has_instance_override(base_env)


def has_stock_code(env_class: type) -> bool:
    """Return whether the code that `env_class` runs is unmodified, both on disk and in memory."""
    wrapper_methods = (OrderEnforcing.step, OrderEnforcing.reset, gym.Wrapper.step, gym.Wrapper.reset)
    if not all(map(is_gymnasium_function, wrapper_methods)) or compute_source_digest() != SOURCE_DIGEST:
        return False
    base_modules = {base.__module__ for base in env_class.__mro__ if issubclass(base, MiniGridEnv)}
    return not any(map(is_patched, base_modules.union(HELPER_MODULES)))


def is_gymnasium_function(function: object) -> bool:
    """`functools.wraps` copies `__module__`, so this reads the function's globals."""
    return isinstance(function, FunctionType) and function.__globals__["__name__"].startswith("gymnasium.")


def is_stock_class(env_class: type) -> bool:
    """Return whether `env_class` is itself defined in minigrid.envs or minigrid.envs.babyai."""
    module = sys.modules.get(env_class.__module__)
    if module is None or module.__spec__ is None:
        return False
    is_stock_module = module.__spec__.parent in ("minigrid.envs", "minigrid.envs.babyai")
    return is_stock_module and vars(module).get(env_class.__name__) is env_class


def has_instance_override(env: gym.Env) -> bool:
    """Return whether an attribute of `env` replaces a method or holds the user's code, as `obstacle_type` can."""
    for name, value in vars(env).items():
        if callable(getattr(type(env), name, None)):
            return True
        if callable(value) and value not in (Actions, Lava, Wall):
            return True
    return False


def has_stock_settings(env: MiniGridEnv) -> bool:
    """Return whether `env` has the default view size, actions and generator type, and opens no window."""
    generator = env._np_random
    return (
        env.agent_view_size == VIEW_SIZE
        and env.render_mode != "human"
        and env.actions is Actions
        and (generator is None or type(generator) is np.random.Generator)
    )


@cache
def compute_source_digest() -> str:
    """Return the SHA-256 digest of the installed MiniGrid source, whatever its line endings."""
    package_directory = Path(minigrid.__file__).parent
    paths = [path for pattern in SOURCE_PATTERNS for path in package_directory.glob(pattern)]
    sources = sorted(path.read_text(encoding="utf-8") for path in paths)
    return hashlib.sha256("".join(sources).encode()).hexdigest()


def is_patched(module_name: str) -> bool:
    """Return whether a loaded module differs from a new execution of its source.

    A snapshot taken at import would miss a patch that was applied before this package was imported.
    """
    module = importlib.import_module(module_name)
    expected = {name: getattr(module, name) for name in IMPORT_NAMES}
    exec(load_code(module_name), expected)
    return not is_same_namespace(vars(module), expected)


@cache
def load_code(module_name: str) -> CodeType:
    loader: Any = sys.modules[module_name].__loader__
    return loader.get_code(module_name)


def is_same_namespace(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> bool:
    names = expected.keys() - CACHE_NAMES
    if actual.keys() - CACHE_NAMES != names:
        return False
    return all(is_same_definition(actual[name], expected[name]) for name in names)


def is_same_definition(actual: Any, expected: Any) -> bool:
    """Return whether two executions of the same source could have produced `actual` and `expected`."""
    if actual is expected:
        return True
    if type(actual) is not type(expected):
        return False
    match expected:
        case FunctionType():
            return actual.__code__ == expected.__code__ and actual.__defaults__ == expected.__defaults__
        case staticmethod() | classmethod():
            return is_same_definition(actual.__func__, expected.__func__)
        case property():
            return is_same_definition([actual.fget, actual.fset], [expected.fget, expected.fset])
        case EnumType():
            return actual.__members__ == expected.__members__
        case type():
            return repr(actual.__mro__) == repr(expected.__mro__) and is_same_namespace(vars(actual), vars(expected))
        case dict():
            return is_same_namespace(actual, expected)
        case list():
            return len(actual) == len(expected) and all(map(is_same_definition, actual, expected, strict=True))
        case np.ndarray():
            return np.array_equal(actual, expected)
        case TypeVar() | GetSetDescriptorType():
            return True
        case _:
            return actual == expected

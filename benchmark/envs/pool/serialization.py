"""Pickles environment functions, specs and exceptions for another process."""

import io
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache, lru_cache, partial
from types import FunctionType, LazyImportType, ModuleType
from typing import Any

import cloudpickle
import gymnasium as gym

from ..imports import find_module_spec

CACHED_FUNCTION_TYPE = type(cache(print))

by_value_lock = threading.Lock()  # cloudpickle's set of by-value modules is global


def is_importable(module_name: str) -> bool:
    """Return whether a new process with this `sys.path` would import the same module by this name."""
    package_name = module_name.partition(".")[0]
    loaded_spec = getattr(sys.modules.get(package_name), "__spec__", None)
    found_spec = find_module_spec(package_name) if loaded_spec else None
    return bool(package_name != "__main__" and loaded_spec and found_spec and found_spec.origin == loaded_spec.origin)


def rebuild_cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return lru_cache(**parameters)(function)


def return_argument[T](value: T) -> T:
    return value


class WorkerPickler(cloudpickle.Pickler):
    """Pickles by value the code of `by_value_modules`, and of every module that a worker cannot import."""

    def __init__(self, file: io.BytesIO, by_value_modules: set[str], cleanup: ExitStack) -> None:
        super().__init__(file)
        self.by_value_modules = by_value_modules
        self.cleanup = cleanup

    def reducer_override(self, value: Any) -> Any:
        if type(value) is LazyImportType:  # a global name that a function refers to, but has not used yet
            try:
                return return_argument, (value.resolve(),)
            except ImportError:  # an optional dependency
                return return_argument, (None,)
        if isinstance(value, ModuleType):
            self.select_by_value(value.__name__)
        elif isinstance(value, FunctionType | type):
            self.select_by_value(value.__module__)
        elif isinstance(value, CACHED_FUNCTION_TYPE) and self.select_by_value(value.__module__):
            return rebuild_cached_function, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)

    def select_by_value(self, module_name: str | None) -> bool:
        """Return whether `module_name` must be pickled by value. If so, register it with cloudpickle."""
        if module_name is None or (module_name not in self.by_value_modules and is_importable(module_name)):
            return False
        module = sys.modules.get(module_name)
        if module and module.__name__ == module_name and module_name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self.cleanup.callback(cloudpickle.unregister_pickle_by_value, module)
        return True


def pickle_for_worker(value: object, by_value_modules: set[str]) -> bytes:
    file = io.BytesIO()
    with by_value_lock, ExitStack() as cleanup:
        WorkerPickler(file, by_value_modules, cleanup).dump(value)
    return file.getvalue()


def pickle_env_fns(env_fns: Sequence[Callable[[], gym.Env]]) -> bytes:
    """Pickle a training script's functions by value where possible: importing the script would import torch."""
    functions = [env_fn.func if isinstance(env_fn, partial) else env_fn for env_fn in env_fns]
    scripts = {function.__module__ for function in functions if "torch" in getattr(function, "__globals__", {})}
    try:
        return pickle_for_worker(env_fns, scripts)
    except pickle.PicklingError, TypeError, NameError:  # a function refers to a global that cannot be pickled
        return pickle_for_worker(env_fns, set())


def pickle_specs(required_id: str | None) -> dict[str, bytes]:
    """Pickle each registered spec. An unpicklable spec is skipped, unless its id is `required_id`."""
    pickled_specs = {}
    for env_id, spec in list(gym.registry.items()):
        try:
            pickled_specs[env_id] = pickle_for_worker(spec, set())
        except Exception as error:
            if env_id == required_id:
                raise pickle.PicklingError(f"Cannot send the spec of {env_id} to a worker: {error}") from error
    return pickled_specs


def rebuild_error(error_class: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> BaseException:
    error = error_class.__new__(error_class)
    error.args = args
    vars(error).update(state)
    return error


def pickle_error(error: BaseException) -> tuple[bytes, str]:
    """Return a pickled function that rebuilds `error` with the same message, and the traceback as text."""
    traceback_text = "".join(traceback.format_exception(error))
    # Pickle calls the constructor with `error.args`, which fails or changes the message for many custom classes.
    factories = (
        partial(return_argument, error),
        partial(rebuild_error, type(error), error.args, vars(error)),
        partial(rebuild_error, type(error), (str(error),), {}),
    )
    for factory in factories:
        with suppress(Exception):
            payload = cloudpickle.dumps(factory)
            if str(pickle.loads(payload)()) == str(error):
                return payload, traceback_text
    return pickle.dumps(partial(RuntimeError, f"{type(error).__name__}: {error}")), traceback_text

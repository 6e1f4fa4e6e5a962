"""Looks up a module as a new process would."""

import sys
from importlib.machinery import ModuleSpec


def find_module_spec(name: str, skipped_finder_class: type | tuple[()] = ()) -> ModuleSpec | None:
    """Find the top-level module `name`. Unlike `importlib.util.find_spec`, ignore `sys.modules`."""
    finders = [finder for finder in sys.meta_path if not isinstance(finder, skipped_finder_class)]
    specs = (finder.find_spec(name, None) for finder in finders)
    return next((spec for spec in specs if spec is not None), None)

"""Builds a script's Args from stored settings."""

from copy import copy
from dataclasses import fields
from typing import Any

from .script import Script


def make_args(script: Script, settings: dict[str, Any]) -> Any:
    """This may make the environment, so `settings` must name only code that the user allows."""
    names = {field.name for field in fields(script.args_class)}
    return script.args_class(**{name: value for name, value in settings.items() if name in names})


def copy_args(args: Any, **changes: object) -> Any:
    """Unlike `dataclasses.replace`, this does not call the constructor, which may make the environment."""
    result = copy(args)
    vars(result).update(changes)
    return result

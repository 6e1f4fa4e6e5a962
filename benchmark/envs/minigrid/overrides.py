"""Switches a stock environment to a subclass with faster methods, and back."""

from functools import cache
from types import SimpleNamespace
from typing import Any

from minigrid.core.actions import Actions
from minigrid.core.roomgrid import RoomGrid
from minigrid.envs import MultiRoomEnv
from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel
from minigrid.minigrid_env import MiniGridEnv

from .babyai import FastRoomGridLevel
from .base import FastEnv
from .multiroom import FastMultiRoomEnv
from .roomgrid import FastRoomGrid

INTEGER_ACTIONS = SimpleNamespace(**{action.name: action.value for action in Actions})


@cache
def get_fast_class(stock_class: type[MiniGridEnv]) -> type[MiniGridEnv]:
    """Return a class whose first base is `stock_class`, so that the task's own methods precede the faster ones."""
    if stock_class is MultiRoomEnv:
        return FastMultiRoomEnv
    fast_base: type
    if issubclass(stock_class, RoomGridLevel):
        fast_base = FastRoomGridLevel
    elif issubclass(stock_class, RoomGrid):
        fast_base = FastRoomGrid
    else:
        fast_base = FastEnv
    return type(f"Fast{stock_class.__name__}", (stock_class, fast_base), {})


def install_overrides(env: Any) -> None:
    env.__class__ = get_fast_class(env.__class__)
    env.actions = INTEGER_ACTIONS


def remove_overrides(env: Any) -> None:
    env.__class__ = type(env).__bases__[0]
    env.actions = Actions
    env.__dict__.pop("last_scan_inputs", None)  # stock code would not update this cache of FastRoomGridLevel

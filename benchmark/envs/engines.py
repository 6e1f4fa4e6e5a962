"""Identifies an environment's engine by its class, without importing any engine."""

from typing import Literal

import gymnasium as gym

type EngineName = Literal["minigrid", "miniworld", "vizdoom", ""]

ENGINE_BASE_CLASSES: dict[EngineName, str] = {
    "minigrid": "minigrid.minigrid_env.MiniGridEnv",
    "miniworld": "miniworld.miniworld.MiniWorldEnv",
    "vizdoom": "vizdoom.gymnasium_wrapper.base_gymnasium_env.VizdoomEnv",
}


def has_base_class(env: gym.Env, qualified_name: str) -> bool:
    """Return whether `env.unwrapped` is an instance of the class named "module.Class"."""
    return any(f"{base.__module__}.{base.__qualname__}" == qualified_name for base in type(env.unwrapped).__mro__)


def get_engine_name(env: gym.Env) -> EngineName:
    """Return the engine that `env.unwrapped` derives from, or "" for any other environment."""
    for engine_name, qualified_name in ENGINE_BASE_CLASSES.items():
        if has_base_class(env, qualified_name):
            return engine_name
    return ""

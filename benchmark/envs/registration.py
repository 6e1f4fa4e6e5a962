"""Registers this package's tasks, and makes an environment from its id."""

from typing import Any

import gymnasium as gym

from .mazes import EPISODE_STEPS, MAZES
from .miniworld_setup import configure_miniworld, start_miniworld


def register_once(env_id: str, entry_point: str, **options: Any) -> None:
    """Register `env_id` unless it exists. `entry_point` is "module:name", relative to this package."""
    if env_id not in gym.registry:
        gym.register(env_id, f"{__package__}.{entry_point}", **options)


def register_tasks() -> None:
    register_once("MiniWorld-MazeS4-v0", "maze_s4:MazeS4")
    for name, text in MAZES.items():
        register_once(f"TCMaze-{name}-v0", "tc_maze:TCMaze", max_episode_steps=EPISODE_STEPS, kwargs={"text": text})


def register_maze_variants() -> None:
    for name, text in MAZES.items():
        for variant, factory in (("NoisyTV", "make_noisy_tv_maze"), ("Goal", "make_goal_maze")):
            env_id = f"TCMaze-{name}-{variant}-v0"
            register_once(env_id, f"maze_variants:{factory}", max_episode_steps=EPISODE_STEPS, kwargs={"text": text})


def make_env(env_id: str, frame_size: int, /, **kwargs: Any) -> gym.Env:
    """Return `gym.make(env_id, **kwargs)`, with MiniWorld set up if the environment uses it.

    `frame_size` is the default of a MiniWorld environment's `obs_width` and `obs_height`.
    """
    if env_id.startswith("MiniWorld-") and env_id not in gym.registry:
        start_miniworld()  # MiniWorld registers its own ids on import
    with configure_miniworld(frame_size):
        return gym.make(env_id, **kwargs)

"""A wrapper under which today's scripts read an observation exactly as the format 1 scripts did.

Migrated runs store the name of `read_as_format_1` in `env_wrappers`, so it must not move.
"""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from minigrid.minigrid_env import MiniGridEnv

MINIGRID_CODE_COUNTS = (11, 6, 4)  # types, colours and states


def get_entry_key(space: spaces.Space) -> str | None:
    """Return the one key of a Dict observation that format 1 read."""
    keys = [key for key in ("image", "screen") if isinstance(space, spaces.Dict) and key in space.spaces]
    return keys[0] if keys else None


def read_as_format_1(env: gym.Env) -> gym.Env:
    """Keep one entry, as a float vector or as an image whose values are not rescaled."""
    space: Any = env.observation_space
    if key := get_entry_key(space):
        space = space[key]
        env = gym.wrappers.TransformObservation(env, lambda obs: obs[key], space)
    if len(space.shape) != 3 and not (len(space.shape) == 2 and space.dtype == np.uint8):
        vector_space = spaces.Box(-np.inf, np.inf, [spaces.flatdim(space)])
        return gym.wrappers.TransformObservation(
            env, lambda obs: np.asarray(spaces.flatten(space, obs), np.float32), vector_space
        )
    is_channels_first = len(space.shape) == 2 or space.shape[0] <= 4 < space.shape[2]
    dtype = np.uint8 if space.dtype == np.uint8 else np.float32

    def convert_image(image: np.ndarray) -> np.ndarray:
        """Return [channels, height, width, 1], whose axes the scripts cannot misread."""
        channels = np.array(image, dtype, ndmin=3) if is_channels_first else np.moveaxis(image, -1, 0).astype(dtype)
        return channels[..., None]

    # The scripts rescale an image by its bounds unless they are these, even where its values exceed them.
    image_space = spaces.Box(0, 255 if dtype == np.uint8 else 1, convert_image(np.zeros(space.shape)).shape, dtype)
    if isinstance(env.unwrapped, MiniGridEnv) and not is_minigrid_code(convert_image(env.reset(seed=0)[0])):
        return PlainImageEnv(env, convert_image, image_space)
    wrapper: gym.Wrapper = gym.wrappers.TransformObservation(env, convert_image, image_space)
    wrapper.set_wrapper_attr("channels_last", True)
    return wrapper


def is_minigrid_code(image: np.ndarray) -> bool:
    return len(image) == 3 and image.dtype == np.uint8 and bool((image.T < MINIGRID_CODE_COUNTS).all())


class PlainImageEnv(gym.Env):
    """Hides that `env` is a MiniGrid, where today's scripts would read small values as codes and not as pixels."""

    def __init__(self, env: gym.Env, convert: Callable[[Any], np.ndarray], space: spaces.Box) -> None:
        self.inner_env = env
        self.convert = convert
        self.observation_space = space
        self.action_space = env.action_space
        self.metadata = env.metadata

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.inner_env.reset(seed=seed, options=options)
        return self.convert(obs), info

    def step(self, action: Any) -> Any:
        obs, *results = self.inner_env.step(action)
        return self.convert(obs), *results

    def render(self) -> Any:
        self.inner_env.unwrapped.render_mode = self.render_mode
        return self.inner_env.render()

    def close(self) -> None:
        self.inner_env.close()


class RandomEntry(gym.Wrapper):
    """After a step, replaces the entry that format 1 read by a fixed random value, so that readings can be compared."""

    def step(self, action: Any) -> Any:
        obs, *results = self.env.step(action)
        space: Any = self.observation_space
        key = get_entry_key(space)
        entry_space = space[key] if key else space
        entry_space.seed(0)
        entry = entry_space.sample()
        return ({**obs, key: entry} if key else entry), *results

"""Converts observation spaces that the PPO scripts do not read themselves.

A script reads one entry, or a flat Dict of entries. Each is text, a vector, a discrete value or an image. An image has
three or four axes and at most four channels in the first or the last of its final three, and spans 0 to 255 as bytes or
0 to 1 as floats.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from operator import getitem
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

type Conversion = tuple[spaces.Space, Callable[[Any], Any]]

MAX_IMAGE_RANGE = 1e6  # wider bounds, such as those of float32, say nothing about the scale of the values


def adapt_observations(env: gym.Env) -> gym.Env:
    """Return `env` itself if the scripts can read its observations, and otherwise a wrapper whose they can."""
    entries = dict(iterate_entries(env.observation_space))
    conversions = {path: convert_entry(space, env) for path, space in entries.items()}
    is_flat = all(len(path) == 0 or (len(path) == 1 and isinstance(path[0], str)) for path in entries)
    if is_flat and not any(conversions.values()):
        return env
    complete = {path: conversions[path] or (entries[path], lambda value: value) for path in entries}
    if () in complete:
        space, convert = complete[()]
        return gym.wrappers.TransformObservation(env, convert, space)
    keys = {path: ".".join(map(str, path)) for path in entries}

    def convert_entries(obs: Any) -> dict[str, Any]:
        return {keys[path]: convert(reduce(getitem, path, obs)) for path, (_, convert) in complete.items()}

    flat_space = spaces.Dict({keys[path]: space for path, (space, _) in complete.items()})
    return gym.wrappers.TransformObservation(env, convert_entries, flat_space)


def iterate_entries(space: spaces.Space, path: tuple = ()) -> Iterator[tuple[tuple, spaces.Space]]:
    """Yield each space within nested Dict and Tuple spaces, with the keys and indices that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from iterate_entries(child, (*path, key))
    else:
        yield path, space


def convert_entry(space: spaces.Space, env: gym.Env) -> Conversion | None:
    """Return a readable space and the function that maps values into it, or None if no conversion is needed."""
    shape = space.shape or ()
    if len(shape) < (2 if space.dtype == np.uint8 else 3):
        return None
    if not isinstance(space, spaces.Box) or len(shape) > 4 or not has_useful_bounds(space):
        return spaces.flatten_space(space), lambda value: spaces.flatten(space, value)
    if is_one_hot_minigrid(env):  # whose space declares 0 to 255 for values of 0 and 1
        return spaces.MultiBinary(spaces.flatdim(space)), lambda value: value.ravel().astype(np.int8)
    height_axis = -3 if has_channels_last(shape, env) else -2
    is_scaled = (space.low == 0).all() and (space.high == (255 if space.dtype == np.uint8 else 1)).all()
    has_few_channels = len(shape) > 2 and (shape[-1] <= 4 if height_axis == -3 else shape[-3] <= 4 < shape[-1])
    if is_scaled and has_few_channels:
        return None
    low = space.low.astype(np.float32)
    extent = np.where(space.high > space.low, space.high - low, 1).astype(np.float32)
    is_pixels = is_scaled and space.dtype == np.uint8

    def convert_image(image: np.ndarray) -> np.ndarray:
        """Return [channels, height, width, 1], a stack of grey frames, whose axes cannot be misread."""
        image = image if is_pixels else np.asarray((image - low) / extent, np.float32)
        image = np.moveaxis(image, (height_axis, height_axis + 1), (-2, -1))
        return image.reshape(-1, *image.shape[-2:], 1)

    sample = convert_image(space.low)
    return spaces.Box(0, 255 if is_pixels else 1, sample.shape, sample.dtype.type), convert_image


def has_useful_bounds(space: spaces.Box) -> bool:
    return bool((space.high.astype(float) - space.low).max() < MAX_IMAGE_RANGE)


def is_one_hot_minigrid(env: gym.Env) -> bool:
    while isinstance(env, gym.Wrapper):
        if any(base.__name__ == "OneHotPartialObsWrapper" for base in type(env).__mro__):
            return True
        env = env.env
    return False


def has_channels_last(shape: tuple[int, ...], env: gym.Env) -> bool:
    """Infer the channel axis of an image from its last three axes, unless the environment declares it."""
    if len(shape) == 2:
        return False
    if env.has_wrapper_attr("channels_last"):
        return bool(env.get_wrapper_attr("channels_last"))
    first, middle, last = shape[-3:]
    if last <= 4 or first == middle:
        return True
    if first <= 4 or middle == last or 4 * first <= min(middle, last):
        return False
    if 4 * last <= min(first, middle):
        return True
    raise ValueError(f"The channel axis of shape {shape} is ambiguous. Set `channels_last` on the environment.")

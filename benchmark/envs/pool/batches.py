"""Splits and joins batches of a space, in the layout that Gymnasium's vector environments use."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from gymnasium import spaces


def slice_batch(space: spaces.Space, batch: Any, env_slice: slice) -> Any:
    """Return the part of `batch` for the environments in `env_slice`. `space` is that of one environment."""
    if isinstance(space, spaces.Dict):
        return {key: slice_batch(subspace, batch[key], env_slice) for key, subspace in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(slice_batch(subspace, part, env_slice) for subspace, part in zip(space.spaces, batch, strict=True))
    return batch[env_slice]


def join_batches(space: spaces.Space, batches: Sequence[Any]) -> Any:
    """Concatenate `batches` along the environment axis, into new arrays. `space` is that of one environment."""
    if isinstance(space, spaces.Dict):
        return {key: join_batches(subspace, [batch[key] for batch in batches]) for key, subspace in space.items()}
    if isinstance(space, spaces.Tuple):
        parts = zip(*batches, strict=True)
        return tuple(join_batches(subspace, part) for subspace, part in zip(space.spaces, parts, strict=True))
    if isinstance(batches[0], np.ndarray):
        return np.concatenate(batches)
    return tuple(chain.from_iterable(batches))  # Text and custom spaces are batched as tuples

"""The statistics of a report. `evaluate` imports this module too, so it loads neither matplotlib nor scipy.stats."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import special

MIN_WINDOW_SIZE = 100  # episodes


def compute_window_size(num_envs: int) -> int:
    """Return the number of episodes in a mean return. The training scripts use the same rule.

    Parallel environments start together, so the first episodes to end are the shortest. A window of three episodes
    for each environment cannot fill with those alone.
    """
    return max(MIN_WINDOW_SIZE, 3 * num_envs)


def compute_running_mean(values: np.ndarray, window_size: int) -> np.ndarray:
    """Return the mean of the last `window_size` values at each index, or of all so far while there are fewer."""
    sums = np.cumsum(values, dtype=float)
    sums[window_size:] = sums[window_size:] - sums[:-window_size]
    return sums / np.minimum(np.arange(1, len(values) + 1), window_size)


def find_threshold_index(running_means: np.ndarray, threshold: float, window_size: int) -> int | None:
    """Return the index of the first episode at which a full window has a mean of at least `threshold`."""
    rounding_tolerance = 1e-9 * abs(threshold)
    first_full_index = window_size - 1
    indices = np.flatnonzero(running_means[first_full_index:] >= threshold - rounding_tolerance)
    return first_full_index + int(indices[0]) if len(indices) else None


def compute_mean_interval(values: ArrayLike) -> tuple[Any, Any]:
    """Return the bounds of Student's t 95% confidence interval for the mean along axis 0.

    The bounds are floats for a 1-D sample, and NaN for fewer than two values.
    """
    sample = np.asarray(values, float)
    count = len(sample)
    if count < 2:
        undefined = np.full(sample.shape[1:], np.nan)[()]
        return undefined, undefined
    mean = sample.mean(axis=0)
    half_width = special.stdtrit(count - 1, 0.975) * sample.std(axis=0, ddof=1) / np.sqrt(count)
    return mean - half_width, mean + half_width


def compute_interquartile_mean(values: Sequence[float]) -> float:
    """Return the mean without the lowest and the highest quarter, each rounded down to a whole number of values."""
    trim_count = len(values) // 4  # as scipy.stats.trim_mean(values, 0.25), whose import takes a second
    return float(np.sort(values)[trim_count : len(values) - trim_count].mean())


def compute_probability_greater(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the probability that a random value of `first` exceeds one of `second`. A tie counts as 0.5."""
    return float(np.greater.outer(first, second).mean() + np.equal.outer(first, second).mean() / 2)

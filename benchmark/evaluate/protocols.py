"""What `evaluate`, `watch` and `migrate` require of a training script, a bonus and a maze."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from torch import Tensor, nn


class Stateful(Protocol):
    def load_state_dict(self, state: Any, /) -> object: ...


@runtime_checkable
class PPOScript(Protocol):
    """The module of a PPO script. Its classes take that module's own Args and Envs."""

    Agent: Callable[..., nn.Module]
    AdaReg: Callable[..., Stateful]
    Normalizer: Callable[[str], nn.Module]
    make_envs: Callable[..., Any]
    collect_rollout: Callable[..., tuple[Any, list]]


class PPOBonus(Stateful, Protocol):
    def reward(self, rollout: Any) -> Tensor: ...


@runtime_checkable
class A3CScript(Protocol):
    """The module of the A3C script, or of a baseline that acts as it does."""

    Agent: Callable[..., nn.Module]
    Actor: Callable[..., Any]
    Envs: Callable[..., Any]
    make_seeds: Callable[..., np.ndarray]


@runtime_checkable
class LearnedBonus(Protocol):
    """An A3C or TRPO bonus that has a network in the checkpoint."""

    network: nn.Module


@runtime_checkable
class TCBonus(Protocol):
    """A bonus with a TC-network, whose accuracy is measured on the frames in `ring`."""

    ring: Any

    def measure_accuracy(self, env_mask: np.ndarray) -> Tensor: ...


@runtime_checkable
class EpisodicMemory(Protocol):
    """A reward model that stores frames."""

    stored: Tensor  # for each environment, whether its latest frame was stored


@runtime_checkable
class Maze(Protocol):
    """A TC maze, without its wrappers."""

    floor: set[tuple[int, int]]
    visited: set[tuple[float, float]]
    action_space: Any

    def reset(self, *, seed: int) -> object: ...

    def move(self, action: int) -> float:
        """Apply `action` without rendering, and return the coverage."""


class Step(NamedTuple):
    """One step of every environment. Each field has one entry for each."""

    reward: np.ndarray
    length: np.ndarray  # of the episode so far
    is_done: np.ndarray  # whether the environment ended the episode
    coverage: np.ndarray  # NaN outside a maze

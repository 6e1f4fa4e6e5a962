"""The contracts between a training loop and a bonus."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

import a3c_tcmemory as a3c


class RewardModel(Protocol):
    """What an `Actor` calls. It is constructed as `reward_model_class(args, network, env_count)`."""

    def start_episodes(self, is_new: np.ndarray, frames: Tensor) -> None:
        """Receive the current frames, which start an episode where `is_new`."""

    def reward(self, frames: Tensor, actions: Tensor, next_frames: Tensor) -> Tensor:
        """Return the bonus of one step of each environment."""

    def get_metrics(self) -> dict[str, Tensor]:
        """Return the latest step's values to log, by TensorBoard tag."""


class A3CBonus(Protocol):
    """The bonus of `a3c_tcmemory.train`. It is constructed as `bonus_class(args, num_actions, device)`."""

    @property
    def reward_model_class(self) -> Callable[..., RewardModel]: ...

    @property
    def network(self) -> Any: ...

    @property
    def optimizer(self) -> Any: ...

    def update(self, unroll: a3c.Unroll) -> dict[str, Any]:
        """Learn from `unroll`, and return scalars to log. If there are any, the workers receive the new weights."""


class Rollout(NamedTuple):
    """TRPO's batch. Every field is [steps × envs, ...]."""

    obs: Tensor
    context: Tensor
    action: Tensor
    reward: Tensor  # the environment's, times --ext-coef
    next_obs: Tensor
    next_context: Tensor
    terminated: Tensor
    truncated: Tensor  # also True at a termination, which makes no difference to GAE


class RolloutBonus(Protocol):
    """The bonus of `trpo.train`. It is constructed as `bonus_class(args, num_actions, device)`."""

    @property
    def reward_model_class(self) -> Callable[..., RewardModel]: ...

    def get_checkpoint_parts(self) -> dict[str, Any]:
        """Return the objects with `state_dict` and `load_state_dict`, by checkpoint key."""

    def update(self, rollout: Rollout) -> tuple[Tensor, dict[str, Any]]:
        """Learn from `rollout`. Return each step's bonus, and scalars to log."""

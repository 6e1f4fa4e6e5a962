"""The vector environment: real MiniGrid objects for dynamics and rewards, and one NumPy batch for the views."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from minigrid.core.actions import Actions
from minigrid.envs import DynamicObstaclesEnv

from .overrides import install_overrides, remove_overrides
from .stock import has_stock_code, is_stock_instance
from .views import GridBatch

# In every stock task but Dynamic-Obstacles, only these actions change the grid, and only in front of the agent.
GRID_ACTIONS = frozenset({Actions.pickup.value, Actions.drop.value, Actions.toggle.value})
FIXED_ATTRIBUTES = frozenset({"actions", "agent_view_size", "height", "obstacle_type", "render_mode", "width"})


class BatchedMiniGrid(gym.vector.SyncVectorEnv):
    """Behaves as `SyncVectorEnv(autoreset_mode="Disabled")` on environments that `supports` accepts.

    It takes ownership of `envs`: until `close`, use them only through this object.
    """

    def __init__(self, envs: Sequence[gym.Env]) -> None:
        env_classes = {type(env.unwrapped) for env in envs}
        if not all(map(is_stock_instance, envs)) or not all(map(has_stock_code, env_classes)):
            raise ValueError("envs must be stock MiniGrid environments, as `supports` checks. Use SyncVectorEnv.")
        super().__init__([iter(envs).__next__] * len(envs), autoreset_mode="Disabled")
        self.base_envs: list[Any] = [env.unwrapped for env in envs]
        self.has_moving_obstacles = any(isinstance(env, DynamicObstaclesEnv) for env in self.base_envs)
        self.grids = GridBatch(self.base_envs)
        self.needs_reset = np.ones(self.num_envs, bool)
        for env in self.base_envs:
            install_overrides(env)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        seeds = self.expand_seed(seed)
        for index in self.get_reset_indices(options or {}):
            self.envs[index].reset(seed=seeds[index])
            self.copy_state(index)
            self.needs_reset[index] = False
        return self.compute_observations(), {}

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if np.count_nonzero(self.needs_reset):
            indices = np.flatnonzero(self.needs_reset).tolist()
            raise gym.error.ResetNeeded(f"Environments {indices} have no running episode. Call reset() before step().")
        actions = np.asarray(actions).tolist()
        results = [env.step(action) for env, action in zip(self.base_envs, actions, strict=True)]
        for index, action in enumerate(actions):
            if self.has_moving_obstacles:
                self.grids.copy_grid(index)
            elif action in GRID_ACTIONS:
                self.grids.copy_front_cell(index)
        _, rewards, terminated, truncated, _ = zip(*results, strict=True)
        terminations = np.array(terminated, bool)
        truncations = np.array(truncated, bool)
        self.needs_reset = terminations | truncations
        return self.compute_observations(), np.array(rewards, np.float64), terminations, truncations, {}

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method or get an attribute. "hash" gives keys that are equal exactly when MiniGrid's hashes are."""
        if name == "agent_pos":
            return tuple([env.agent_pos for env in self.base_envs])
        if name == "hash" and not args and not kwargs:
            return self.grids.get_state_keys()
        with self.suspend_overrides():
            return super().call(name, *args, **kwargs)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute, except one whose value the fast path depends on."""
        is_method = callable(getattr(type(self.base_envs[0]), name, None))
        if is_method or name in FIXED_ATTRIBUTES:
            raise ValueError(f"BatchedMiniGrid cannot change {name}. Pass it to gym.make, or use SyncVectorEnv.")
        with self.suspend_overrides():
            super().set_attr(name, values)

    def close_extras(self, **kwargs: Any) -> None:
        for env in self.base_envs:
            remove_overrides(env)
        super().close_extras(**kwargs)

    @contextmanager
    def suspend_overrides(self) -> Iterator[None]:
        """Restore the stock classes for code that may need `gen_obs` or change the state."""
        for env in self.base_envs:
            remove_overrides(env)
        try:
            yield
        finally:
            for index, env in enumerate(self.base_envs):
                install_overrides(env)
                if env.agent_pos is not None:
                    self.copy_state(index)

    def copy_state(self, index: int) -> None:
        env = self.base_envs[index]
        x, y = env.agent_pos  # some tasks start with an array, which is slow and unhashable
        env.agent_pos = (int(x), int(y))
        self.grids.copy_grid(index)

    def compute_observations(self) -> dict[str, Any]:
        directions = np.array([env.agent_dir for env in self.base_envs], np.int64)
        missions = tuple([env.mission for env in self.base_envs])
        return {"direction": directions, "image": self.grids.compute_views(directions), "mission": missions}

    def expand_seed(self, seed: int | Sequence[int | None] | None) -> Sequence[int | None]:
        if seed is None:
            return [None] * self.num_envs
        if isinstance(seed, int):
            return range(seed, seed + self.num_envs)
        if len(seed) != self.num_envs:
            raise ValueError(f"seed must have num_envs={self.num_envs} entries, but has {len(seed)}.")
        return seed

    def get_reset_indices(self, options: dict[str, Any]) -> Sequence[int]:
        if "reset_mask" not in options:
            return range(self.num_envs)
        mask = options["reset_mask"]
        if not isinstance(mask, np.ndarray) or mask.dtype != bool:
            raise TypeError(f"reset_mask must be a NumPy array of dtype bool, but is {mask!r}.")
        indices = mask.nonzero()[0].tolist()
        if mask.shape != (self.num_envs,) or not indices:
            raise ValueError(f"reset_mask must have shape ({self.num_envs},) and a True entry, but is {mask!r}.")
        return indices

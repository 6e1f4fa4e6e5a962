"""A sparse-reward version of a task that ends at its goal, such as MountainCar."""

from typing import Any

import gymnasium as gym


class RewardOnTermination(gym.Wrapper):
    """Replaces the reward by 1 at a termination and 0 elsewhere."""

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, info = self.env.step(action)
        return observation, float(terminated), terminated, truncated, info

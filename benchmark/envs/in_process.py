"""The vector environment that steps its environments in turn, in this process."""

import os
from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from .engines import get_engine_name
lazy from .vizdoom_files import manage_engine_files


class InProcessVectorEnv(gym.vector.SyncVectorEnv):
    """SyncVectorEnv over environments that already exist, with no autoreset and no infos."""

    def __init__(self, envs: Sequence[gym.Env]) -> None:
        super().__init__([lambda env=env: env for env in envs], autoreset_mode="Disabled")  # type: ignore[misc]
        self.has_unstarted_engines = get_engine_name(envs[0]) == "vizdoom" and os.name == "posix"

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if not self.has_unstarted_engines:
            return super().reset(seed=seed, options=options)
        self.has_unstarted_engines = False
        with manage_engine_files(self.envs):
            return super().reset(seed=seed, options=options)

    def _add_info(self, vector_infos: dict[str, Any], env_info: dict[str, Any], env_num: int) -> dict[str, Any]:
        """Discard `env_info`. Gymnasium's merge raises if a value's type or shape differs between environments."""
        return vector_infos

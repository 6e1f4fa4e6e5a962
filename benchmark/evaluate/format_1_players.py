"""Plays a run through a user's copy of a format 1 script, whose interface differs in these few names."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from .a3c_player import ACCURACY_BATCH_COUNT, A3CPlayer, FrameBatch
from .ppo_player import PPOPlayer
from .protocols import Stateful


class Format1PPOPlayer(PPOPlayer):
    def make_adareg(self) -> Stateful:
        return self.module.AdaReg(self.args)

    def restore_reader(self) -> None:
        """Format 1 does not standardise observations."""

    def get_valid_mask(self, rollout: Any) -> Tensor:
        return rollout.seen


@runtime_checkable
class Format1TCBonus(Protocol):
    t: np.ndarray  # the step within its episode of each stored frame

    def remember(self, report: Any) -> None: ...

    def accuracy(self, envs: np.ndarray) -> Tensor: ...


class Format1A3CPlayer(A3CPlayer):
    def get_reward_model_class(self) -> Any:
        return self.bonus.Payer

    def get_cell_size(self) -> float:
        return self.run.script.module.CELL

    def store_frames(self, batch: FrameBatch) -> None:
        if isinstance(self.bonus, Format1TCBonus):
            self.bonus.remember(self.run.script.module.Report(*batch, None, [], {}))

    def measure_tc_accuracy(self) -> float | None:
        if not (isinstance(self.bonus, Format1TCBonus) and self.bonus.t.max() >= self.args.tc_gap * self.args.tc_k):
            return None
        env_mask = np.ones(self.args.num_envs, bool)
        return float(np.mean([self.bonus.accuracy(env_mask) for _ in range(ACCURACY_BATCH_COUNT)]))

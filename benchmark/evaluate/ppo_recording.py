"""Records one episode of a PPO agent: its pictures, positions and rewards."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from PIL import Image

from .players import open_ppo_player
from .scene import get_grid_size, get_position, render_picture
from .trained_run import TrainedRun

MAX_PICTURE_COUNT = 100  # in a longer episode, the GIF skips steps


@dataclass
class Recording:
    # One entry for each step
    rewards: list[float] = field(default_factory=list)
    bonuses: list[float] = field(default_factory=list)  # r_i, which includes β
    weights: list[float] = field(default_factory=list)  # AdaReg's C
    is_revisit: list[bool] = field(default_factory=list)

    positions: list[tuple[float, float]] = field(default_factory=list)  # includes the start; may be empty
    pictures: dict[int, Image.Image] = field(default_factory=dict)  # by the number of steps taken
    grid_size: tuple[int, int] | None = None  # width and height in cells, if the pictures show a grid
    picture_stride: int = 1

    def capture_state(self, base_env: Any, step: int, is_last: bool) -> None:
        if position := get_position(base_env):
            self.positions.append(position)
        if (is_last or step % self.picture_stride == 0) and (picture := render_picture(base_env)):
            self.pictures[step] = picture.quantize(method=Image.Quantize.FASTOCTREE)  # a quarter of the memory
        if len(self.pictures) > MAX_PICTURE_COUNT and not is_last:
            self.picture_stride *= 2
            self.pictures = {key: value for key, value in self.pictures.items() if key % self.picture_stride == 0}

    def accumulate_bonus(self, revisits: bool) -> list[float]:
        """Return the sum of C × bonus after 0, 1, 2… steps, over revisits or else over first visits."""
        steps = zip(self.weights, self.bonuses, self.is_revisit, strict=True)
        terms = (weight * bonus if is_revisit == revisits else 0.0 for weight, bonus, is_revisit in steps)
        return list(accumulate(terms, initial=0.0))


def record_episode(run: TrainedRun, seed: int, greedy: bool, max_steps: int) -> Recording:
    with open_ppo_player(run, 1, seed) as player:
        compute_intrinsic_reward = player.restore_bonus()
        base_env = player.get_base_env()
        recording = Recording(grid_size=get_grid_size(base_env))
        recording.capture_state(base_env, 0, is_last=False)

        def capture_next_state() -> None:
            recording.capture_state(base_env, len(recording.rewards) + 1, is_last=player.envs.done[0])

        for rollout in player.iterate_rollouts(greedy, max_steps, capture_next_state):
            recording.rewards.append(rollout.reward.item())
            recording.bonuses.append(compute_intrinsic_reward(rollout).item())
            recording.weights.append(rollout.weight.item())
            recording.is_revisit.append(rollout.visits.item() > 1)
            if (rollout.terminated | rollout.truncated).item() or len(recording.rewards) == max_steps:
                break
    return recording

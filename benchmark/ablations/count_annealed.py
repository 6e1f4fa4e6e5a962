"""COUNT with a β that falls linearly to 0 at --total-timesteps. Give it --adareg off."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

import ppo_count_adareg as count

from ..baselines.command import run_command


@dataclass
class Args(count.Args):
    exp_name: str = "count_annealed"  # part of the default run directory's name


class AnnealedAdvantages:
    """`compute_advantages`, with the bonus scaled by the fraction of the run that remains before each rollout."""

    def __init__(self, step: int) -> None:
        self.step = step

    def __call__(self, rollout: count.Rollout, intrinsic: Tensor, agent: Any, args: Args) -> tuple[Tensor, Tensor]:
        remaining_fraction = 1 - self.step / args.total_timesteps
        self.step += intrinsic.numel()
        return count.compute_advantages(rollout, remaining_fraction * intrinsic, agent, args)


def train(args: Args) -> dict[str, Any]:
    path = Path(args.run_dir, "checkpoint.pt")
    first_step = count.load_checkpoint(path)["step"] if args.resume and path.exists() else 0
    return count.train(args, estimate_advantages=AnnealedAdvantages(first_step))


if __name__ == "__main__":
    run_command(lambda: train(count.parse_args(args_class=Args)))

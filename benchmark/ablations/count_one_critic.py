"""COUNT under AdaReg, with one critic that learns r_e + C · r_i in place of the paper's two."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

import ppo_count_adareg as count

from ..baselines.command import run_command


@dataclass
class Args(count.Args):
    exp_name: str = "count_one_critic"  # part of the default run directory's name


def compute_advantages(rollout: count.Rollout, intrinsic: Tensor, agent: Any, args: Args) -> tuple[Tensor, Tensor]:
    """C moves into the reward, and only V_ei is used. The two heads start equal, and one target keeps them equal."""
    unweighted = rollout._replace(weight=rollout.weight.new_ones(()))
    advantages, returns = count.compute_advantages(unweighted, rollout.weight * intrinsic, agent, args)
    return advantages, returns[..., :1].expand_as(returns)


def train(args: Args) -> dict[str, Any]:
    return count.train(args, estimate_advantages=compute_advantages)


if __name__ == "__main__":
    run_command(lambda: train(count.parse_args(args_class=Args)))

"""A3C with the intrinsic curiosity module (Pathak et al., 2017), whose bonus is a forward model's error.

The features φ are trained to predict the action, so they need not represent what the agent cannot affect.

    r    = η · ½ ‖f(φ(s), a) − φ(s′)‖²
    loss = (1 − w) · inverse + w · forward

The paper has η = 0.01 and w = 0.2. With those, φ collapses on 24×24 frames, so `tuned` has other values.

    python -m benchmark.baselines.a3c_icm --env-id TCMaze-2-v0
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import a3c_tcmemory as a3c
import ppo_ride_adareg as ppo
from a3c_tcmemory import Actor, Agent, Envs, make_seeds

from .args import BaselineArgs
from .command import run_command
from .protocols import A3CBonus

__all__ = ["Actor", "Agent", "Args", "Bonus", "Envs", "make_seeds", "train"]


@dataclass
class Args(BaselineArgs):
    """Train A3C on ICM's prediction error. The defaults shown follow --env-id and --preset."""

    int_coef: float = 0.1  # η, the weight of the bonus
    forward_coef: float = 0.05  # w, the weight of the forward model's loss
    bonus_learning_rate: float = 1e-3  # Adam's, for φ and its two models
    num_workers: int = a3c.Args.num_workers  # processes that act and update the shared weights
    num_steps: int = a3c.Args.num_steps  # n of the n-step return
    learning_rate: float = a3c.Args.learning_rate  # RMSProp's
    rmsprop_eps: float = a3c.Args.rmsprop_eps  # inside the square root
    ent_coef: float = a3c.Args.ent_coef  # weight of the policy's entropy
    vf_coef: float = a3c.Args.vf_coef  # weight of the critic's loss
    max_grad_norm: float = a3c.Args.max_grad_norm  # the gradient is clipped to this norm
    init_from: str = ""  # a run directory whose agent to start from
    exp_name: str = "a3c_icm"  # part of the default run directory's name

    MAZE_DEFAULTS = dict(gamma=0.0, ent_coef=0.0, forward_coef=0.001, bonus_learning_rate=1e-4)
    PAPER_DEFAULTS = dict(int_coef=0.01, forward_coef=0.2)
    RANGES = dict(forward_coef=(0, 1), num_steps=(2, 2048))


class Curiosity(nn.Module):
    """φ, the forward model and the inverse model, with the layers of the published ICM and RIDE."""

    def __init__(self, args: Args, num_actions: int) -> None:
        super().__init__()
        self.num_actions = num_actions
        self.encoder = nn.Sequential()
        for inputs, outputs in pairwise([3, 32, 32, 32, 32]):
            convolution = nn.Conv3d(inputs, outputs, (1, 3, 3), 2, (0, 1, 1))  # as in RIDE, on a stack of one frame
            nn.init.orthogonal_(convolution.weight, math.sqrt(2))
            nn.init.zeros_(convolution.get_parameter("bias"))
            self.encoder.extend([convolution, nn.ELU()])
        size = self.encoder(torch.zeros(3, 1, args.resolution, args.resolution)).numel()
        self.forward_model = nn.Sequential(nn.Linear(size + num_actions, 256), nn.ReLU(), nn.Linear(256, size))
        self.inverse_model = nn.Sequential(nn.Linear(2 * size, 256), nn.ReLU(), nn.Linear(256, num_actions))

    def embed(self, frames: Tensor) -> Tensor:
        """From frames as [steps, envs, height, width, 3] to φ as [steps, envs, features]."""
        stacks = a3c.to_images(frames.flatten(0, 1)).movedim(1, -1)[:, None]
        feature_maps = self.encoder(stacks.movedim(-1, 1))  # with the channels last in memory, which is faster
        return feature_maps.movedim(1, -1).reshape(*frames.shape[:2], -1)

    def compute_error(self, phi: Tensor, actions: Tensor, next_phi: Tensor) -> Tensor:
        predicted_phi = self.forward_model(torch.cat([phi, F.one_hot(actions, self.num_actions)], -1))
        return (predicted_phi - next_phi).square().sum(-1) / 2


class CuriosityReward:
    """A worker's part. ICM has no episodic state, so it reads the shared network's current weights."""

    def __init__(self, args: Args, network: Curiosity, env_count: int) -> None:
        self.args, self.network = args, network

    def start_episodes(self, is_new: np.ndarray, frames: Tensor) -> None:
        pass

    def reward(self, frames: Tensor, actions: Tensor, next_frames: Tensor) -> Tensor:
        phi, next_phi = self.network.embed(torch.stack([frames, next_frames]))
        return self.args.int_coef * self.network.compute_error(phi, actions, next_phi)

    def get_metrics(self) -> dict[str, Tensor]:
        return {}


class Bonus:
    """The parent's part: one gradient step on each unroll."""

    reward_model_class = CuriosityReward

    def __init__(self, args: Args, num_actions: int, device: torch.device) -> None:
        self.args, self.device = args, device
        self.network = Curiosity(args, num_actions).to(device)
        self.optimizer = ppo.Adam(self.network.parameters(), args.bonus_learning_rate)

    def update(self, unroll: a3c.Unroll) -> dict[str, Any]:
        if len(unroll.frames) < 2:
            return {}
        phi = self.network.embed(torch.as_tensor(unroll.frames, device=self.device))  # of one episode each
        actions = torch.as_tensor(unroll.actions[:-1], device=self.device)
        logits = self.network.inverse_model(torch.cat([phi[:-1], phi[1:]], -1))
        inverse_loss = F.cross_entropy(logits.flatten(0, 1), actions.flatten())
        forward_loss = self.network.compute_error(phi[:-1], actions, phi[1:]).mean()
        ppo.take_gradient_step(self.optimizer, torch.lerp(inverse_loss, forward_loss, self.args.forward_coef))
        return {"losses/forward_loss": forward_loss, "losses/inverse_loss": inverse_loss}


def train(args: Any, bonus_class: Callable[..., A3CBonus] = Bonus) -> dict[str, Any]:
    args.check_ranges()
    return a3c.train(args, bonus_class)


if __name__ == "__main__":
    run_command(lambda: train(a3c.parse_args(args_class=Args)))

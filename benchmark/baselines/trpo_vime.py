"""TRPO with VIME (Houthooft et al., 2016), whose bonus is a transition's information gain for a dynamics model.

A Bayesian MLP predicts the next state. Each weight is a Gaussian with mean μ and deviation σ = softplus(ρ). With g the
gradient of one transition's negative log-likelihood, its information gain is about

    Σ  g_μ² σ²  +  g_ρ² σ² / (2 sigmoid(ρ)²)

The authors have no version for pixels. Our state is a small grey image.

    python -m benchmark.baselines.trpo_vime --env-id TCMaze-2-v0
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import a3c_tcmemory as a3c
import ppo_ride_adareg as ppo

from . import trpo
from .command import run_command
from .protocols import Rollout
from .replay import Replay
from .trpo import Actor, Agent, Envs, make_seeds

__all__ = ["Actor", "Agent", "Args", "Bonus", "Envs", "make_seeds", "train"]


@dataclass
class Args(trpo.Args):
    """Train TRPO on VIME's information gain. The defaults shown follow --env-id and --preset."""

    int_coef: float = 0.1  # η, the weight of the gain, which is first divided by its recent median
    thumbnail: int = 8  # the side of the grey image that the model predicts
    noise: float = 0.5  # the deviation of the model's likelihood
    bonus_learning_rate: float = 3e-3  # Adam's, for the model
    bonus_updates: int = 16  # its gradient steps after each rollout
    replay_size: int = 100_000  # the number of transitions that it learns from
    exp_name: str = "trpo_vime"  # part of the default run directory's name

    MAZE_DEFAULTS = trpo.Args.MAZE_DEFAULTS | dict(gamma=0.0, ent_coef=0.15, thumbnail=2, max_kl=0.003)
    RANGES = trpo.Args.RANGES | dict(bonus_updates=(1, 1024), replay_size=(1, 1e6))
    RANGES |= dict(noise=(1e-6, 1e3), thumbnail=(1, 64))


class BayesianMLP(nn.Module):
    """Each layer's last row of weights is its bias."""

    PRIOR_SIGMA = 0.5
    INITIAL_SIGMA = 0.02

    def __init__(self, *sizes: int) -> None:
        super().__init__()
        self.mu = nn.ParameterList(torch.randn(a + 1, b) / math.sqrt(a) for a, b in pairwise(sizes))
        self.rho = nn.ParameterList(torch.full_like(mu, math.log(math.expm1(self.INITIAL_SIGMA))) for mu in self.mu)
        self.medians: Tensor = nn.Buffer(torch.full([10], torch.nan))  # of the gain, in the last ten rollouts
        self.seen = nn.Buffer(torch.tensor(0))  # the number of transitions so far

    def sample_epsilons(self) -> list[Tensor]:
        """The ε of one sample of the weights, μ + σ ε."""
        return [torch.randn_like(mu) for mu in self.mu]

    def forward(self, x: Tensor, epsilons: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """The input and the output of each layer. The last output is the prediction."""
        layers = []
        for mu, rho, epsilon in zip(self.mu, self.rho, epsilons, strict=True):
            x = F.pad(x, (0, 1), value=1)
            output = x @ (mu + F.softplus(rho) * epsilon)
            layers.append((x, output))
            x = output.relu()
        return layers

    def compute_prior_kl(self) -> Tensor:
        mu = trpo.flatten_tensors(self.mu) / self.PRIOR_SIGMA
        sigma = F.softplus(trpo.flatten_tensors(self.rho)) / self.PRIOR_SIGMA
        return ((mu.square() + sigma.square() - 1) / 2 - sigma.log()).sum()


def compute_nll(prediction: Tensor, target: Tensor, noise: float) -> Tensor:
    """Each transition's negative log-likelihood, up to a constant."""
    return ((prediction - target) / noise).square().sum(-1) / 2


def compute_gain(model: BayesianMLP, x: Tensor, target: Tensor, noise: float, epsilons: list[Tensor]) -> Tensor:
    """The information gain of every transition at once.

    A weight's gradient is its layer's input times the gradient δ of its output. That is g_μ, and g_ρ is
    g_μ ε sigmoid(ρ), so the sum is Σ input² δ² σ² (1 + ε² / 2).
    """
    inputs, outputs = zip(*model(x, epsilons), strict=True)
    deltas = torch.autograd.grad(compute_nll(outputs[-1], target, noise).sum(), outputs)
    gain = torch.zeros_like(x[:, 0])
    with torch.no_grad():
        for layer_input, delta, rho, epsilon in zip(inputs, deltas, model.rho, epsilons, strict=True):
            weight_factor = F.softplus(rho).square() * (1 + epsilon.square() / 2)
            gain += (layer_input.square() @ weight_factor * delta.square()).sum(-1)
    return gain


class Bonus:
    reward_model_class = trpo.ZeroReward
    BATCH_SIZE = 256

    def __init__(self, args: Args, num_actions: int, device: torch.device) -> None:
        self.args, self.num_actions, self.device = args, num_actions, device
        size = args.vector_size or args.thumbnail**2
        self.network = BayesianMLP(size + num_actions, args.width, args.width, size).to(device)
        self.optimizer = ppo.Adam(self.network.parameters(), args.bonus_learning_rate)
        self.column_sizes = [size + num_actions, size]  # a row is the model's input, then its target
        self.replay = Replay(args.replay_size, (sum(self.column_sizes),), torch.float32, device)

    def get_checkpoint_parts(self) -> dict[str, Any]:
        return {"bonus": self.network, "bonus_optimizer": self.optimizer, "replay": self.replay}

    def to_state(self, obs: Tensor) -> Tensor:
        if self.args.vector_size:
            return obs
        return F.adaptive_avg_pool2d(a3c.to_images(obs), self.args.thumbnail).mean(1).flatten(1)

    def update(self, rollout: Rollout) -> tuple[Tensor, dict[str, Any]]:
        """Computes the bonus, then fits the model."""
        args, model = self.args, self.network
        action = F.one_hot(rollout.action, self.num_actions)
        rows = torch.cat([self.to_state(rollout.obs), action, self.to_state(rollout.next_obs)], 1).to(self.device)
        x, target = rows.split(self.column_sizes, 1)
        gain = compute_gain(model, x, target, args.noise, model.sample_epsilons())
        model.medians = torch.cat([model.medians[1:], gain.median()[None]])
        self.replay.add(rows)
        model.seen.add_(len(rows))
        for _ in range(args.bonus_updates):
            x, target = self.replay.sample(self.BATCH_SIZE).split(self.column_sizes, 1)
            loss = compute_nll(model(x, model.sample_epsilons())[-1][1], target, args.noise).mean()
            prior_loss = model.compute_prior_kl() / model.seen.clamp(max=args.replay_size)
            ppo.take_gradient_step(self.optimizer, loss + prior_loss)
        scalars = {"losses/model_loss": loss, "intrinsic/raw_mean": gain.mean()}
        return args.int_coef * (gain / (model.medians.nanmean() + 1e-12)).cpu(), scalars


def train(args: Args) -> dict[str, Any]:
    return trpo.train(args, Bonus)


if __name__ == "__main__":
    run_command(lambda: train(a3c.parse_args(args_class=Args)))

"""TRPO with amortised EX2 (Fu et al., 2017), which rewards states that are easy to distinguish from earlier ones.

A discriminator sees two states, each through a noisy encoder of its own. It learns to accept (x, x) and to reject
(x, a replayed state). The more replayed states resemble x, the lower its logit on (x, x), which is the bonus.

    python -m benchmark.baselines.trpo_ex2 --env-id TCMaze-2-v0
"""

from dataclasses import dataclass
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
    """Train TRPO on EX2's exemplar bonus. The defaults shown follow --env-id and --preset."""

    int_coef: float = 0.1  # β, the weight of the logit, minus its median in the rollout
    kl_coef: float = 0.001  # weight of the latents' KL divergence from N(0, I)
    bonus_learning_rate: float = 1e-3  # Adam's, for the discriminator
    bonus_updates: int = 8  # its gradient steps on each rollout
    replay_size: int = 50_000  # the number of earlier states that are kept
    exp_name: str = "trpo_ex2"  # part of the default run directory's name

    MAZE_DEFAULTS = trpo.Args.MAZE_DEFAULTS | dict(ent_coef=0.2, gae_lambda=0.98)
    RANGES = trpo.Args.RANGES | dict(bonus_updates=(1, 1024), replay_size=(1, 1e6))


class Discriminator(nn.Module):
    LATENT_SIZE = 16

    def __init__(self, args: Args) -> None:
        super().__init__()
        width, size = args.width, 2 * self.LATENT_SIZE
        self.exemplar, self.other = (nn.Sequential(trpo.Encoder(args), nn.Linear(width, size)) for _ in range(2))
        self.head = nn.Sequential(nn.Linear(size, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.head.append(nn.Linear(width, 1))

    def forward(self, exemplars: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
        """The logits that each list of `others` is the exemplars, as [lists, states], and the latents' mean KL."""
        second = self.other(torch.cat(others)).unflatten(0, (len(others), -1))
        first = self.exemplar(exemplars).expand_as(second)
        mean, log_variance = torch.stack([first, second], -2).chunk(2, -1)
        log_variance = log_variance - 4  # an untrained encoder's noise would exceed its signal
        noise = torch.randn_like(mean) * (log_variance / 2).exp()
        latents = mean + noise if self.training else mean
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum((-1, -2)).mean() / 2
        return self.head(latents.flatten(-2)).squeeze(-1), kl


class Bonus:
    reward_model_class = trpo.ZeroReward
    BATCH_SIZE = 128  # exemplars in a gradient step

    def __init__(self, args: Args, num_actions: int, device: torch.device) -> None:
        self.args, self.device = args, device
        self.network = Discriminator(args).to(device)
        self.optimizer = ppo.Adam(self.network.parameters(), args.bonus_learning_rate)
        if args.vector_size:
            self.replay = Replay(args.replay_size, (args.vector_size,), torch.float32, device)
        else:
            self.replay = Replay(args.replay_size, (args.resolution, args.resolution, 3), torch.uint8, device)

    def get_checkpoint_parts(self) -> dict[str, Any]:
        return {"bonus": self.network, "bonus_optimizer": self.optimizer, "replay": self.replay}

    def update(self, rollout: Rollout) -> tuple[Tensor, dict[str, Any]]:
        """Fits the discriminator, computes the bonus, and only then adds the new states to the replay buffer."""
        states = rollout.next_obs.to(self.device)
        if not len(self.replay):
            self.replay.add(states)
            return torch.zeros_like(rollout.reward), {}
        self.network.train()
        for _ in range(self.args.bonus_updates):
            exemplars = states[torch.randint(len(states), (self.BATCH_SIZE,))]
            (same, different), kl = self.network(exemplars, exemplars, self.replay.sample(self.BATCH_SIZE))
            loss = (F.softplus(-same) + F.softplus(different)).mean() / 2
            ppo.take_gradient_step(self.optimizer, loss + self.args.kl_coef * kl)
        with torch.no_grad():  # evaluation mode uses the latents' means, without noise
            logits = self.network.eval()(states, states)[0][0].cpu()
        self.replay.add(states)
        scalars = {"losses/discriminator_loss": loss, "losses/latent_kl": kl, "intrinsic/raw_mean": logits.mean()}
        return self.args.int_coef * (logits - logits.median()), scalars


def train(args: Args) -> dict[str, Any]:
    return trpo.train(args, Bonus)


if __name__ == "__main__":
    run_command(lambda: train(a3c.parse_args(args_class=Args)))

"""PPO with the E3B exploration bonus, regulated by AdaReg.

E3B (Henaff et al., 2022) is a count for states that never repeat. It fits an ellipse to the embeddings φ seen so far
in the episode, and pays for the next one by how far outside it lies.
AdaReg (Zhao, Han and Xu, 2024, whose equation numbers we use) decides how far to follow that bonus: little at the
start of an episode, and less and less once the task is learned.

    r_i = β φ(s′)ᵀ M φ(s′)                          M is the inverse of λI + Σ φφᵀ over this episode
    C   = C_ext · min(1, t / L)            Eq. 8    C_ext falls from 1 as the latest returns catch up with the best
    A   = C · A_ei + (1 − C) · A_e         Eq. 17   one critic learns r_e + r_i, the other r_e

    python ppo_e3b_adareg.py --env-id MiniGrid-KeyCorridorS3R3-v0
    python ppo_e3b_adareg.py --env-id MiniGrid-MultiRoom-N10-S10-v0 --adareg off
    python ppo_e3b_adareg.py --env-id my_module:MyTask-v0 --run-dir runs/mine --resume

The default preset, `tuned`, keeps those equations, with other networks, PPO settings and β. It standardises the bonus
before β multiplies it, shows the networks the last action, and shows the critics the episode's time and visit count.
It also scales φ to unit length. `DEFAULTS` holds the paper's settings, of which there are none for MiniGrid.
On images `tuned` also takes the logarithm of the pixels.
"""

import argparse
import gc
import json
import math
import multiprocessing
import os
import re
import signal
import sys
import time
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, chdir, closing, contextmanager, redirect_stdout, suppress
from dataclasses import asdict, dataclass
from functools import cache, partial, partialmethod
from importlib import import_module, metadata, util
from inspect import unwrap
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FunctionType, SimpleNamespace
from typing import Any, Literal, NamedTuple
from unittest.mock import patch
from zipfile import ZipFile

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from gymnasium import spaces, wrappers
from minigrid.core.constants import COLOR_TO_IDX, DIR_TO_VEC, OBJECT_TO_IDX
from minigrid.minigrid_env import MiniGridEnv
from PIL import Image
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass
class Args:
    """Train PPO with an exploration bonus under AdaReg. The defaults shown follow --env-id and --preset."""

    int_coef: float = 0.05  # β, the weight of the bonus; 0 is plain PPO
    bonus_norm: Literal["none", "center", "standardize"] = "standardize"  # applied to the bonus before β
    ridge: float = 0.1  # λ; M starts each episode at I / λ
    bonus_learning_rate: float = 1e-3  # for φ and the inverse model
    bonus_minibatches: int = 4  # their gradient steps on each rollout
    gae_lambda: float = 0.9  # λ of generalised advantage estimation

    adareg: Literal["full", "extrinsic", "episodic", "off"] = "full"  # which regulators are on
    episode_norm: int = 0  # L; 0 takes the longest episode so far
    adareg_k: int = 100  # K, the number of best and of latest returns that are compared
    adareg_eps: float = 0.001  # ε, the most that C_ext falls in one episode
    ext_coef: float = 1.0  # weight of the environment's reward; 0 is reward-free exploration

    env_id: str = "MiniGrid-KeyCorridorS3R3-v0"  # a Gymnasium id, or module:Id for your own environment
    env_kwargs: str = "{}"  # JSON passed to the environment
    preset: Literal["tuned", "paper"] = "tuned"  # where the defaults come from; a flag that you give beats them
    seed: int = 1  # different seeds share no random stream
    total_timesteps: float = 1.5e6  # agent decisions, summed over environments
    stop_at_return: float | None = None  # stop once the last 100 episodes average this

    learning_rate: float = 1.5e-3  # Adam's, for the policy and the critics
    anneal_lr: bool = False  # lower it linearly to 0 at --total-timesteps
    num_envs: int = 32  # parallel environments
    num_steps: int = 64  # steps of each environment in a rollout
    num_minibatches: int = 4  # gradient steps in an epoch
    update_epochs: int = 3  # passes over each rollout
    gamma: float = 0.99  # discount
    clip_coef: float = 0.2  # PPO's limit on the change of an action's probability
    ent_coef: float = 0.008  # weight of the policy's entropy
    vf_coef: float = 0.5  # weight of the critics' loss
    max_grad_norm: float = 0.5  # each network's gradient is clipped to this norm
    advantage_eps: float = 0.07  # added to the advantages' deviation, so that a faint signal is not blown up
    frame_stack: int = 1  # frames that the policy and the critics see
    bootstrap_timeouts: bool = True  # if off, a time limit counts as a true end

    exp_name: str = Path(__file__).stem  # part of the default folder's name
    run_dir: str = ""  # by default runs/{env_id}__{exp_name}__{seed}__{time}
    resume: bool = False  # continue from the checkpoint in --run-dir, or start there if it has none
    checkpoint_seconds: float = 60.0  # time between checkpoints
    threads: int = 1  # torch threads, and the processes that step ViZDoom or MiniWorld
    cuda: bool = False  # use a GPU if there is one
    track: bool = False  # mirror TensorBoard to Weights & Biases


# Args holds the tuned MiniGrid values. `parse_args` overrides them with each row, in order, whose words all apply.
DEFAULTS: list[tuple[str, dict[str, Any]]] = [
    ("image", dict(learning_rate=1e-3, num_minibatches=8, update_epochs=2, ent_coef=0.01, advantage_eps=0.05)),
    ("image", dict(gae_lambda=0.9, threads=min(8, torch.get_num_threads()))),
    ("vizdoom", dict(frame_stack=4)),
    ("paper", dict(learning_rate=1e-3, num_minibatches=8, update_epochs=4, gae_lambda=0.95, ent_coef=0.01)),
    ("paper", dict(bonus_norm="none", advantage_eps=1e-8, bootstrap_timeouts=False)),
    ("paper image", dict(cuda=True)),
    ("paper minigrid", dict(learning_rate=3e-4, frame_stack=4)),
    # This bonus's own settings
    ("image", dict(int_coef=0.003)),
    ("miniworld", dict(int_coef=0.01)),
    ("paper", dict(int_coef=6e-6, bonus_learning_rate=1e-4, bonus_minibatches=1)),
    ("paper adareg=off", dict(int_coef=3e-6)),
]


class Bonus(nn.Module):
    """E3B. The inverse model trains φ to hold what the agent's actions change."""

    ellipses: Tensor

    def __init__(self, args: Args, envs: Envs) -> None:
        super().__init__()
        if args.preset == "paper" and envs.family == "minigrid":
            sys.exit("The paper has no settings for E3B on MiniGrid. Use --preset tuned.")
        self.args, actions = args, envs.num_actions
        self.encoder, size = make_encoder(args, envs, frames=1, width=64, maps=[32] * 4)
        if args.preset == "tuned":
            self.encoder = nn.Sequential(self.encoder, nn.LayerNorm(size), nn.ReLU())
        hidden = 256 if args.preset == "paper" else 64
        self.inverse_model = nn.Sequential(nn.Linear(2 * size, hidden), nn.ReLU(), nn.Linear(hidden, actions))
        self.optimizer = Adam(self.parameters(), lr=args.bonus_learning_rate)
        # M, for each environment. A checkpoint leaves it out, since a resumed run starts new episodes.
        self.register_buffer("ellipses", torch.zeros(args.num_envs, size, size), persistent=False)

    def embed(self, frame: Tensor) -> Tensor:
        features = self.encoder(frame)
        return features if self.args.preset == "paper" else F.normalize(features, dim=-1)

    def reward(self, rollout: Rollout) -> Tensor:
        """φᵀ M φ without β, as [steps, envs]."""
        bonuses, first = [], rollout.t == 1
        counts = first.sum(1).tolist()
        first_phis = self.embed(rollout.frame[first]).split(counts) if any(counts) else ()
        for t, next_phi in enumerate(self.embed(rollout.next_frame)):
            if counts[t]:  # a new episode's ellipse holds its reset frame, which is not paid for
                phi = first_phis[t]
                fresh = torch.diag_embed(torch.full_like(phi, 1 / self.args.ridge))
                self.absorb(fresh, phi)
                self.ellipses[first[t]] = fresh
            bonuses.append(self.absorb(self.ellipses, next_phi))
        return torch.stack(bonuses)

    @staticmethod
    def absorb(ellipses: Tensor, phi: Tensor) -> Tensor:
        """Gives φᵀ M φ, and then adds φ to each M in place, by the Sherman–Morrison formula."""
        u = (phi[:, None] @ ellipses).squeeze(1)
        bonus = (phi * u).sum(-1).clamp(min=0)  # rounding must not make it negative
        u = u / (1 + bonus[:, None]).sqrt()
        ellipses.addcmul_(u[:, :, None], u[:, None], value=-1)
        return bonus

    def update(self, rollout: Rollout) -> dict[str, Tensor]:
        for frame, action, next_frame in deal(rollout.transitions, self.args.bonus_minibatches):
            phi, next_phi = self.embed(torch.stack([frame, next_frame]))
            action_logits = self.inverse_model(torch.cat([phi, next_phi], -1))
            inverse_loss = F.cross_entropy(action_logits, action)
            descend(self.optimizer, inverse_loss)
        return {"inverse_loss": inverse_loss, "inverse_accuracy": (action_logits.argmax(-1) == action).float().mean()}


# ---------------------------------------------------------------------------------------------------------------------
# AdaReg. From here on, the four PPO scripts are the same.


class AdaReg:
    """The weight C of the bonus. One regulator serves all environments."""

    def __init__(self, args: Args) -> None:
        self.args = args
        self.c_ext = 1.0
        self.best: list[float] = []  # the K best returns ever
        self.latest: list[float] = []  # the K latest
        self.max_gap = 0.0
        self.longest = 1

    def weight(self, t: np.ndarray) -> np.ndarray:
        """Eq. 8, for steps that are the t-th of their episodes."""
        self.longest = max(self.longest, int(t.max()))  # Eq. 19
        if self.args.adareg in ("extrinsic", "off"):
            return np.full(t.shape, self.c_ext)
        return self.c_ext * np.minimum(1, t / (self.args.episode_norm or self.longest))  # Eq. 11

    def end_episode(self, episode_return: float) -> None:
        if self.args.adareg in ("episodic", "off"):
            return
        self.best = sorted([*self.best, episode_return])[-self.args.adareg_k :]
        self.latest = [*self.latest, episode_return][-self.args.adareg_k :]
        best, latest = sum(self.best) / len(self.best), sum(self.latest) / len(self.latest)
        self.max_gap = max(self.max_gap, best - latest)
        # While all returns are equal, Eq. 9 is 0/0 up to rounding. Reading that as 0 would switch the bonus off.
        if self.max_gap > 1e-6 * max(abs(self.best[0]), abs(best)):
            target = max(0.0, best - latest) / self.max_gap  # Eq. 9
            self.c_ext += min(max(target - self.c_ext, -self.args.adareg_eps), 0)  # Eq. 10

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "args"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Normalizer(nn.Module):
    """Centres the bonus, so that it does not pay for merely staying alive, and perhaps scales it."""

    def __init__(self, mode: str) -> None:
        super().__init__()
        self.mode = mode
        self.moments: Tensor = nn.Buffer(torch.tensor([1.0, 0.0]))  # the latest deviation and mean, kept for replays

    def forward(self, bonus: Tensor, seen: Tensor) -> Tensor:
        if self.training:  # a running average would lag behind a learned bonus, which can shrink a hundredfold
            self.moments = torch.stack(torch.std_mean(bonus[seen], correction=0))
        deviation, mean = self.moments
        scale = deviation.clamp(min=0.01 * mean.abs() + 1e-12)  # the floor keeps a constant bonus at 0
        return seen * {"none": bonus, "center": bonus - mean, "standardize": (bonus - mean) / scale}[self.mode]


# ---------------------------------------------------------------------------------------------------------------------
# Networks

MINIGRID_CODES = len(OBJECT_TO_IDX), len(COLOR_TO_IDX), 4  # how many types, colours and states a cell can have


class Adam(torch.optim.Adam):
    """Without the wrappers through which torch imports its compiler, and so doubles the time to start."""

    __init__ = partialmethod(torch.optim.Adam.__init__, eps=1e-5, fused=True)
    step = torch.no_grad()(unwrap(torch.optim.Adam.step))
    add_param_group, zero_grad = unwrap(torch.optim.Adam.add_param_group), unwrap(torch.optim.Adam.zero_grad)
    state_dict, load_state_dict = unwrap(torch.optim.Adam.state_dict), unwrap(torch.optim.Adam.load_state_dict)


class Agent(nn.Module):
    """The policy, and the two critics as heads of a second network."""

    def __init__(self, args: Args, envs: Envs) -> None:
        super().__init__()
        self.actor = Network(args, envs, envs.num_actions)
        self.critic = Network(args, envs, 2, is_critic=True)  # V_ei and V_e
        self.optimizer = Adam([{"params": net.parameters()} for net in self.children()], lr=args.learning_rate)

    def act(self, obs: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Sampled actions, and the log-probabilities of all actions."""
        log_probs = self.actor(obs, context).log_softmax(-1)
        return (log_probs - torch.empty_like(log_probs).exponential_().log()).argmax(-1), log_probs  # Gumbel-max


class Network(nn.Module):
    """From a stack of frames to logits or values, which start at 0."""

    def __init__(self, args: Args, envs: Envs, outputs: int, is_critic: bool = False) -> None:
        super().__init__()
        self.encoder, size = make_encoder(args, envs, frames=args.frame_stack, width=64, maps=[32, 32, 32])
        if args.preset == "paper":
            context_size, layers = 0, [nn.Linear(size, 256), nn.ELU(), head := nn.Linear(256, outputs)]
        else:
            # The context is the last action, then the episode's time and visit count, which only a critic sees.
            context_size = envs.num_actions + 2 * is_critic
            layers = [nn.LayerNorm(size), nn.ReLU(), nn.Linear(size, 64), nn.LayerNorm(64), nn.ReLU()]
            layers.append(head := nn.Linear(64, outputs))
        self.context_weight, self.layers = nn.Parameter(0.06 * torch.randn(context_size, size)), nn.Sequential(*layers)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)

    def forward(self, obs: Tensor, context: Tensor) -> Tensor:
        return self.layers(self.encoder(obs) + context[..., : len(self.context_weight)] @ self.context_weight)


def make_encoder(args: Args, envs: Envs, frames: int, width: int, maps: list[int]) -> tuple[nn.Module, int]:
    """Maps [..., frames, *frame_shape] to features, by a layer of `width` or convolutions of `maps`. Gives the size."""
    shape = (frames, *envs.frame_shape)
    if envs.family == "vector":
        return nn.Sequential(nn.Flatten(-2), nn.Linear(math.prod(shape), width), nn.ELU()), width
    if envs.family == "minigrid" and args.preset == "tuned":
        return OneHotLinear(shape, width), width
    # A first kernel as deep as the stack treats frames as channels, and spares their transposition.
    layers: list[nn.Module] = []
    if args.preset == "paper":
        for inputs, outputs in pairwise([shape[-1], *maps]):
            layers += [layer := nn.Conv3d(inputs, outputs, (1 if layers else frames, 3, 3), 2, (0, 1, 1)), nn.ELU()]
            nn.init.orthogonal_(layer.weight, math.sqrt(2))
            nn.init.zeros_(layer.get_parameter("bias"))
    else:  # patches that do not overlap cost a tenth as much
        side = min(8, math.ceil(min(shape[1:3]) / 7))
        layers += [nn.Conv3d(shape[-1], 16, (frames, side, side), side), nn.ReLU()]
        layers += [nn.Conv3d(16, 32, (1, 3, 3), 2, (0, 1, 1)), nn.ReLU()]
    size = len((encoder := Convolutions(args, *layers))(torch.zeros(shape)))
    return (encoder, size) if args.preset == "paper" else (nn.Sequential(encoder, nn.Linear(size, width)), width)


class Convolutions(nn.Sequential):
    """Layers that take [..., frames, height, width, channels], and give flat features."""

    def __init__(self, args: Args, *layers: nn.Module) -> None:
        super().__init__(*layers)
        self.preset = args.preset
        self.centre = 3.84 if engine_of(args.env_id) == "vizdoom" else 4.6  # the mean of log(pixel + 5); Doom is dark

    def forward(self, obs: Tensor) -> Tensor:
        features = []
        for chunk in obs.reshape(-1, *obs.shape[-4:]).split(256):  # a whole rollout as floats would outgrow the cache
            images = chunk.movedim(-1, 1).float()
            if obs.dtype == torch.uint8:  # centred, and with the shadows lifted, frames are sooner told apart
                images = images.div_(255) if self.preset == "paper" else images.add_(5).log_().sub_(self.centre)
            features.append(super().forward(images).movedim(1, -1))
        return torch.cat(features).reshape(*obs.shape[:-4], -1)


class OneHotLinear(nn.Module):
    """A linear layer on MiniGrid's (type, colour, state) codes, each one-hot, with no input for the code 0."""

    latest: Any = None, None  # the last batch and its 1s, since the policy and the critics take the same

    def __init__(self, shape: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.sizes = sizes = np.resize(np.array(MINIGRID_CODES, np.uint8) - 1, math.prod(shape))
        inputs = [(entry, code) for entry, size in enumerate(sizes.tolist()) for code in range(1, size + 1)]
        self.inputs = nn.Buffer(torch.tensor(inputs).T, persistent=False)
        self.starts = (sizes.cumsum() - sizes).astype(np.min_scalar_type(sizes.sum()))  # small integers sort fastest
        self.weight = nn.Parameter(0.02 * torch.randn(len(inputs), width))

    def forward(self, obs: Tensor) -> Tensor:
        if not obs.is_cpu:
            entries, codes = self.inputs
            return (obs.flatten(-4)[..., entries] == codes).float() @ self.weight
        codes = obs.numpy().reshape(-1, len(self.starts))  # the same product, without the zeros
        if (key := (codes.shape, codes.tobytes())) != self.latest[0]:
            if (codes > self.sizes).any():
                sys.exit("A cell has a code that MiniGrid does not define. Flatten the observation with a wrapper.")
            ones = np.flatnonzero(codes > 0)
            rows, columns = ones // len(self.starts), (codes + self.starts).take(ones) - 1
            OneHotLinear.latest = key, cache(partial(as_bags, rows, columns, (len(codes), len(self.weight))))
        return SparseProduct.apply(self.weight, self.latest[1]).view(*obs.shape[:-4], -1)


def as_bags(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int], transposed: bool) -> dict[str, Any]:
    """The matrix X that is 1 at (rows, columns) and 0 elsewhere, or Xᵀ, as `embedding_bag` takes it."""
    if transposed:
        rows, columns = columns[order := columns.argsort(kind="stable")], rows[order]
    starts = rows.searchsorted(np.arange(shape[transposed], dtype=rows.dtype))
    return dict(input=torch.from_numpy(columns.astype(np.int64)), offsets=torch.from_numpy(starts), mode="sum")


class SparseProduct(torch.autograd.Function):
    """X @ matrix, several times as fast as with torch's sparse tensors."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, bags: Any) -> Tensor:
        ctx.bags = bags
        return F.embedding_bag(weight=matrix.detach(), **bags(transposed=False))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return F.embedding_bag(weight=grad.contiguous(), **ctx.bags(transposed=True)), None


# ---------------------------------------------------------------------------------------------------------------------
# PPO


class Rollout(NamedTuple):
    """Every field is [steps, envs, ...], and index t is one transition."""

    obs: Tensor  # the last few frames
    context: Tensor  # see Envs.context
    action: Tensor
    log_probs: Tensor  # of all actions, under the policy that acted
    weight: Tensor  # AdaReg's C
    t: Tensor  # 1 for the first step of an episode
    next_obs: Tensor  # where the action led: never the start of the next episode
    next_context: Tensor
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    visits: Tensor  # N(s′): this episode's visits to the next state, this one included
    seen: Tensor  # False where the next frame is blank, as ViZDoom's is at a true end: no bonus may use it

    @property
    def frame(self) -> Tensor:
        return self.obs[:, :, -1:]

    @property
    def next_frame(self) -> Tensor:
        return self.next_obs[:, :, -1:]

    @property
    def transitions(self) -> tuple[Tensor, ...]:
        """The frames, actions and next frames that a bonus's models may learn from, as [1, steps seen, ...]."""
        return tuple(field[self.seen][None] for field in (self.frame, self.action, self.next_frame))


@torch.no_grad()
def collect_rollout(envs: Envs, agent: Agent, adareg: AdaReg, args: Args) -> tuple[Rollout, list[Any]]:
    device = next(agent.parameters()).device
    transitions, episodes = [], []
    for step in range(1, args.num_steps + 1):
        inputs, t = (envs.obs, envs.context), envs.lengths + 1
        action, log_probs = (x.cpu().numpy() for x in agent.act(*(torch.as_tensor(x, device=device) for x in inputs)))
        transitions.append((*inputs, action, log_probs, adareg.weight(t), t, *envs.step(action)))
        for total_reward, length in envs.reset_finished():
            adareg.end_episode(args.ext_coef * total_reward)
            episodes.append((step * args.num_envs, total_reward, length, adareg.c_ext))  # for episodes.csv
    fields = (torch.as_tensor(np.array(field), device=device) for field in zip(*transitions, strict=True))
    return Rollout(*(x.float() if x.is_floating_point() else x for x in fields)), episodes


def compute_gae(rollout: Rollout, reward: Tensor, value: Tensor, next_value: Tensor, args: Args) -> Tensor:
    """Generalised advantage estimates. Rewards and values are [steps, envs, critics]."""
    done = (rollout.terminated | rollout.truncated)[..., None]
    final = rollout.terminated[..., None] if args.bootstrap_timeouts else done
    advantage = reward + args.gamma * next_value * ~final - value
    decay = args.gamma * args.gae_lambda * ~done
    for t in reversed(range(len(advantage) - 1)):
        advantage[t].addcmul_(decay[t], advantage[t + 1])
    return advantage


@torch.no_grad()
def compute_advantages(rollout: Rollout, intrinsic: Tensor, agent: Agent, args: Args) -> tuple[Tensor, Tensor]:
    """The regulated advantage, and the targets of both critics."""
    extrinsic = args.ext_coef * rollout.reward
    value, next_value = agent.critic(rollout.obs, rollout.context), agent.critic(rollout.next_obs, rollout.next_context)
    gae = compute_gae(rollout, torch.stack([extrinsic + intrinsic, extrinsic], -1), value, next_value, args)
    a_ei, a_e = gae.unbind(-1)
    return rollout.weight * a_ei + (1 - rollout.weight) * a_e, gae + value  # Eq. 17, and Eq. 14, which has no C


def update(agent: Agent, rollout: Rollout, advantages: Tensor, returns: Tensor, args: Args) -> dict[str, Tensor]:
    # Standardise after mixing: standardising each critic's advantage would erase β.
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + args.advantage_eps)
    batch = rollout.obs, rollout.context, rollout.action, rollout.log_probs, advantages, returns
    for *inputs, action, old_log_probs, advantage, target in deal(batch, args.num_minibatches, args.update_epochs):
        log_probs = agent.actor(*inputs).log_softmax(-1)
        log_ratio = (log_probs - old_log_probs).gather(-1, action[:, None]).squeeze(-1)
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
        policy_loss = -torch.min(advantage * ratio, advantage * clipped).mean()
        entropy = -(log_probs.exp() * log_probs).sum(-1).mean()
        value_loss = F.mse_loss(agent.critic(*inputs), target)
        descend(agent.optimizer, policy_loss - args.ent_coef * entropy + args.vf_coef * value_loss, args.max_grad_norm)
    drift = {"approx_kl": (ratio - 1 - log_ratio).mean(), "clipfrac": (ratio != clipped).float().mean()}
    return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, **drift}


def deal(fields: tuple[Tensor, ...], count: int, epochs: int = 1) -> Iterator[list[Tensor]]:
    """Shuffles [steps, envs, ...] tensors alike, and deals them out in `count` minibatches each epoch."""
    flat = [field.flatten(0, 1) for field in fields]
    for _ in range(epochs):
        for indices in torch.randperm(len(flat[0]), device=flat[0].device).tensor_split(count):
            yield [field.index_select(0, indices) for field in flat]


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, max_grad_norm: float = 0) -> None:
    optimizer.zero_grad()
    loss.backward()
    if max_grad_norm:
        for network in optimizer.param_groups:
            nn.utils.clip_grad_norm_(network["params"], max_grad_norm, foreach=True)
    optimizer.step()


# ---------------------------------------------------------------------------------------------------------------------
# Environments

for rooms, room_size in [(7, 4), (7, 8), (10, 4), (10, 10), (12, 10)]:
    if (name := f"MiniGrid-MultiRoom-N{rooms}-S{room_size}-v0") not in gym.registry:
        layout = dict(minNumRooms=rooms, maxNumRooms=rooms, maxRoomSize=room_size)
        gym.register(name, "minigrid.envs:MultiRoomEnv", kwargs=layout)


def make_maze_s4(**kwargs: Any) -> Any:
    """The maze of RAPID (Zha et al., 2021): 4×4 cells, laid out anew in each episode, to cross corner to corner."""
    open_miniworld()
    from miniworld.envs.maze import DEFAULT_PARAMS, Maze
    from miniworld.miniworld import Room

    class MazeS4(Maze):
        def _gen_world(self) -> None:
            super()._gen_world()
            self.agent.pos, self.agent.dir = np.array([1.5, 0, 1.5]), 0.0
            self.box.pos, self.box.dir = np.array([11.25, 0, 11.25]), 0.0
            # One room with the walls of all 31 looks the same, and is drawn in half the time.
            whole = Room(np.array([[1, 1], [1, 0], [0, 0], [0, 1]]) * 12.75, wall_tex="brick_wall")
            whole._gen_static_data(self.params, self.np_random if self.domain_rand else None)
            for part in ("wall_verts", "wall_norms", "wall_texcs"):
                setattr(whole, part, np.concatenate([getattr(room, part) for room in self.rooms]))
            self.rooms: list[Any] = [whole]

    params = DEFAULT_PARAMS.copy()
    params.set("forward_step", 0.4)
    params.set("turn_step", 22.5)
    separate_walls(maze := MazeS4(num_rows=4, num_cols=4, room_size=3, params=params, **kwargs))
    return maze


if "MiniWorld-MazeS4-v0" not in gym.registry:
    gym.register("MiniWorld-MazeS4-v0", make_maze_s4)


@cache
def open_miniworld() -> Any:
    """Imports MiniWorld, set up to draw small frames quickly and with no display. Gives a hidden window to draw in."""
    os.environ.setdefault("LP_NUM_THREADS", "0")
    with suppress(ImportError):  # torch's GPU build loads triton late, and its LLVM crashes if Mesa's came first
        import_module("triton")
    try:
        import pyglet

        pyglet.options.update(debug_gl=False, headless=sys.platform == "linux")
        from miniworld import opengl

        opengl.get_file_path = cache(opengl.get_file_path)  # a third of a reset's time
        return pyglet.window.Window(width=1, height=1, visible=False)
    except Exception as error:
        needs = "`pip install miniworld`, and on Debian or Ubuntu `apt install libegl1 libgl1-mesa-dri libglu1-mesa`"
        sys.exit(f"MiniWorld cannot start ({type(error).__name__}: {error}). It needs {needs}.")


@contextmanager
def fast_miniworld() -> Iterator[None]:
    """Environments made within share one window and do without multisampling, which makes them twice as fast."""
    window = open_miniworld()  # with no gl_info, MiniWorld's test for multisampling fails, and it does without
    with patch("pyglet.window.Window", lambda **_: window), patch("miniworld.opengl.gl_info", 0), redirect_stdout(None):
        yield


def separate_walls(game: Any) -> None:
    """MiniWorld keeps its walls in display list 1, so two environments would draw each other's. Gives each its own."""
    if not hasattr(game, "_render_static") or "_render_static" in vars(game):  # not MiniWorld, or done already
        return
    from miniworld import miniworld
    from pyglet import gl

    own = gl.glGenLists(1)
    calls = dict(glNewList=lambda _, mode: gl.glNewList(own, mode), glCallList=lambda _: gl.glCallList(own))
    names = vars(miniworld) | calls | dict(glDeleteLists=lambda *_: None)
    for name in ("_render_static", "_render_world"):  # MiniWorld's own code, which now finds these three calls
        setattr(game, name, partial(FunctionType(getattr(miniworld.MiniWorldEnv, name).__code__, names), game))


class ViZDoom(gym.ObservationWrapper):
    """A scenario as the RIDE, AGAC and E3B code plays it: 42×42 grey frames, six tics a step, and no idle action."""

    def __init__(self, env_id: str, **kwargs: Any) -> None:
        import vizdoom.gymnasium_wrapper

        screen: Any = dict(screen_resolution=vizdoom.RES_160X120, screen_format=vizdoom.GRAY8)
        env: Any = gym.make(env_id, **dict[str, Any](screen, frame_skip=6, doom_config_path=os.devnull) | kwargs)
        self.game = env.unwrapped.game
        if scenario := self.game.get_doom_scenario_path():  # `reset` changes the working folder
            self.game.set_doom_scenario_path(os.path.abspath(scenario))
        if tics := self.game.get_episode_timeout():  # the engine's own time-out is a true end, with a black frame
            self.game.set_episode_timeout(0)
            env = wrappers.TimeLimit(env, math.ceil(tics / env.unwrapped.frame_skip))
        super().__init__(env)
        self.observation_space = spaces.Box(0, 255, (42, 42, 1), np.uint8)
        if isinstance(env.action_space, spaces.Discrete):
            self.action_space = spaces.Discrete(env.action_space.n - 1, start=1)

    def reset(self, **options: Any) -> Any:
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder, chdir(folder):  # where a new engine litters
            first = super().reset(**options)
        for path in Path("/dev/shm").glob(f"ViZDoom*{self.game.get_instance_id()}"):
            path.unlink()  # both sides have it open by now, and a killed run would leave it behind
        return first

    def observation(self, obs: Any) -> np.ndarray:
        return np.asarray(Image.fromarray(obs["screen"][..., 0]).resize((42, 42), Image.Resampling.BOX))[..., None]


def engine_of(env_id: str) -> str:
    """Goes by the id, less any module, since an engine must be set up before the environment is made."""
    return next((name.lower() for name in ("Vizdoom", "MiniWorld") if env_id.split(":")[-1].startswith(name)), "")


def make_env(env_id: str, env_kwargs: str) -> Any:
    """One environment, with actions from 0 and observations that are one float vector or one channels-last image."""
    try:
        kwargs: Any = dict(disable_env_checker=True, **json.loads(env_kwargs))
        if engine_of(env_id) == "miniworld":
            with fast_miniworld():
                env: Any = gym.make(env_id, **dict[str, Any](obs_width=42, obs_height=42) | kwargs)
        else:
            env = ViZDoom(env_id, **kwargs) if engine_of(env_id) else gym.make(env_id, **kwargs)
    except ModuleNotFoundError as error:
        sys.exit(f"Cannot make {env_id}: {error}. Check the name, or install it with pip.")
    except Exception as error:
        sys.exit(f"Cannot make {env_id} with --env-kwargs {env_kwargs}. {type(error).__name__}: {error}".rstrip(": "))
    separate_walls(env.unwrapped)
    space, actions = env.observation_space, env.action_space
    if not isinstance(actions, spaces.Discrete):
        sys.exit(f"{env_id} has the actions {actions}. Choose or wrap an environment so that they are Discrete.")
    if actions.start:
        env = wrappers.TransformAction(env, lambda action: action + actions.start, spaces.Discrete(actions.n))
    if isinstance(space, spaces.Dict) and (keys := [key for key in ("image", "screen") if key in space.spaces]):
        env = wrappers.TransformObservation(env, lambda obs: obs[keys[0]], space := env.observation_space[keys[0]])
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        sys.exit(f"{env_id} observes {space}. Give an image, a vector, or a dict with one under 'image' or 'screen'.")
    shape: Any = space.shape
    if not (len(shape) == 3 or (len(shape) == 2 and space.dtype == np.uint8)):
        vector, flatten = spaces.Box(-np.inf, np.inf, [spaces.flatdim(space)]), partial(spaces.flatten, space)
        return wrappers.TransformObservation(env, lambda obs: np.asarray(flatten(obs), np.float32), vector)
    if len(shape) == 2 or shape[0] <= 4 < shape[2]:  # grey, or channels first
        image = spaces.Box(0, 255, (*shape[-2:], math.prod(shape[:-2])), np.result_type(space.dtype, "u1"))
        return wrappers.TransformObservation(env, lambda obs: np.moveaxis(np.array(obs, ndmin=3), 0, -1), image)
    return env


def family_of(env: Any) -> str:
    if len(env.observation_space.shape) == 1:
        return "vector"
    # A wrapper may have turned MiniGrid's (type, colour, state) codes into pixels.
    if isinstance(env.unwrapped, MiniGridEnv) and (frame := env.reset(seed=0)[0]).shape[-1] == 3:
        return "minigrid" if frame.dtype == np.uint8 and (frame < MINIGRID_CODES).all() else "image"
    return "image"


def hasten(games: list[Any]) -> None:
    """The same layouts and moves, with plain integers in place of NumPy's slow ones, and with no view."""

    def rand_int(game: Any, low: int, high: int) -> int:
        bits = game._np_random.bit_generator.ctypes  # as in `Generator.integers`, less one redraw in a billion
        return low + (bits.next_uint32(bits.state) * int(high - low) >> 32) if high - low > 1 else low

    def front_pos(game: Any) -> tuple[int, int]:
        (x, y), (dx, dy) = game.agent_pos, ((1, 0), (0, 1), (-1, 0), (0, -1))[game.agent_dir]
        return x + dx, y + dy

    methods = dict(_rand_int=rand_int, front_pos=property(front_pos), gen_obs=lambda _: None)
    hastened, actions = type("Hastened", (type(games[0]),), methods), {x.name: x.value for x in games[0].actions}
    for game in games:
        game.__class__, game.actions = hastened, SimpleNamespace(**actions)


class BatchedMiniGrid(gym.vector.SyncVectorEnv):
    """Real MiniGrid environments whose views, most of their cost, are cut all at once from a copy of the grids."""

    # Stock tasks in which a step changes no cell but the one in front of the agent. A test compares every id.
    TASKS = (
        "BlockedUnlockPickupEnv CrossingEnv DoorKeyEnv FourRoomsEnv KeyCorridorEnv LavaGapEnv LockedRoomEnv MemoryEnv "
        "MultiRoomEnv ObstructedMaze_1Dlhb ObstructedMaze_Full ObstructedMaze_Full_V1 UnlockEnv UnlockPickupEnv"
    )
    EMPTY = (OBJECT_TO_IDX["empty"], 0, 0)

    @classmethod
    def supports(cls, env: Any) -> bool:
        game = env.unwrapped
        stock = type(game).__module__.startswith("minigrid.envs.") and type(game).__name__ in cls.TASKS.split()
        bare = stock and type(env) is wrappers.TransformObservation and type(env.env) is wrappers.OrderEnforcing
        return bare and env.env.env is game and game.agent_view_size == 7 and not game.see_through_walls

    def __init__(self, env_fns: Any, **kwargs: Any) -> None:
        super().__init__(env_fns, **kwargs)
        self.games: list[Any] = [env.unwrapped for env in self.envs]
        hasten(self.games)
        width, height = self.games[0].width + 12, self.games[0].height + 12  # a view reaches 6 cells past the edge
        self.grids = np.full((self.num_envs, width, height, 3), (OBJECT_TO_IDX["wall"], COLOR_TO_IDX["grey"], 0), "u1")
        self.carried = np.full((self.num_envs, 3), self.EMPTY, np.uint8)
        self.origins, self.stride = np.arange(self.num_envs) * width * height + 6 * height + 6, height
        right, ahead = np.mgrid[-3:4, 6:-1:-1]
        self.offsets = np.array([(x * ahead - y * right) * height + y * ahead + x * right for x, y in DIR_TO_VEC])
        # Light spreads row by row. With rows as 7-bit masks, spread[lit, clear] is what a row lights in the next one.
        lit, clear = np.mgrid[:128, :128]
        for _ in range(7):
            self.spread = ((lit & clear) << 1 | lit & clear | (lit & clear) >> 1) & 127
            lit = lit | self.spread

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        for i in np.flatnonzero(options["reset_mask"]) if options else range(self.num_envs):
            self.games[i].reset(seed=seed and seed[i])
            self.grids[i, 6:-6, 6:-6], self.carried[i] = self.games[i].grid.encode(), self.EMPTY
        return self.views(), {}

    def step(self, actions: Any) -> tuple[Any, ...]:
        results, toggle = [], self.games[0].actions.toggle
        for i, (game, action) in enumerate(zip(self.games, actions.tolist(), strict=True)):
            held = game.carrying
            results.append(game.step(action))
            if action == toggle or game.carrying is not held:
                x, y = game.front_pos
                self.grids[i, x + 6, y + 6] = cell.encode() if (cell := game.grid.get(x, y)) else self.EMPTY
                self.carried[i] = game.carrying.encode() if game.carrying else self.EMPTY
        _, rewards, terminated, truncated, _ = zip(*results, strict=True)
        return self.views(), np.array(rewards, float), np.array(terminated), np.array(truncated), {}

    def views(self) -> np.ndarray:
        centres = self.origins + [game.agent_pos[0] * self.stride + game.agent_pos[1] for game in self.games]
        cells = centres[:, None, None] + self.offsets[[game.agent_dir for game in self.games]]
        views = self.grids.reshape(-1, 3).take(cells, axis=0)  # [envs, left to right, far to near, 3]
        clear = (views[..., 0] != OBJECT_TO_IDX["wall"]) & (views[..., 2] == 0)  # only a shut door has a state
        clear_rows = np.packbits(clear, axis=1, bitorder="little")[:, 0]
        visible, lit = np.empty_like(clear_rows), np.full(self.num_envs, 1 << 3)
        for row in reversed(range(7)):
            spread = self.spread[lit, clear_rows[:, row]]
            visible[:, row], lit = lit | spread, spread
        views[:, 3, 6] = self.carried
        return views * np.unpackbits(visible[:, None], axis=1, count=7, bitorder="little")[..., None].repeat(3, -1)


def make_vector(args: Args, seeds: list[int], kind: Any = gym.vector.SyncVectorEnv) -> tuple[Any, np.ndarray]:
    """Environments and their first frames. Resetting by hand keeps an episode's true last frame, and wastes no step."""
    vector = kind([lambda: make_env(args.env_id, args.env_kwargs)] * len(seeds), autoreset_mode="Disabled")
    return vector, vector.reset(seed=seeds)[0]


def is_a_death(error: Exception) -> bool:
    """Whether the process at the other end has gone: a worker, an engine or the run."""
    return isinstance(error, EOFError | ConnectionError) or "ViZDoom" in type(error).__name__


class Workers:
    """A vector environment that is shared out among processes."""

    def __init__(self, args: Args, seeds: list[int]) -> None:
        self.count = min(args.threads, len(seeds))
        self.pipes, ends = zip(*(multiprocessing.Pipe() for _ in range(self.count)), strict=True)
        spawn = partial(multiprocessing.get_context("spawn").Process, target=self.serve, daemon=True)
        shares = np.array_split(np.array(seeds, np.uint64), self.count)
        self.processes: list[Any] = []
        for i, end in enumerate(ends):
            self.processes.append(spawn(args=(end, args, shares[i].tolist(), os.getpid() * self.count + i)))
            self.processes[-1].start()
            end.close()
        try:
            self.first_frames, _ = self.gather()
        except EOFError:
            self.close()
            sys.exit("A worker was stopped, or failed, before it was ready.")

    @staticmethod
    def serve(pipe: Any, args: Args, seeds: list[int], core: int) -> None:
        """A worker. It answers until the run hangs up or dies."""
        if sys.platform == "linux":  # ViZDoom answers every tic, and twice as fast from the same core
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, [cores[core % len(cores)]])
        if os.name == "posix":
            os.setpgid(0, 0)  # Ctrl-C is for the run alone, and `close` can find this worker's engines
            os.set_inheritable(pipe.fileno(), False)  # an engine that held it open would hide this worker's death
        vector, *answer = make_vector(args, seeds)
        try:
            while True:
                pipe.send(answer)
                if (order := pipe.recv()).dtype != bool:
                    answer = vector.step(order)[:-1]
                else:
                    answer = vector.reset(options={"reset_mask": order})[:1] if order.any() else answer[:1]
        except Exception as error:
            if not is_a_death(error):
                raise
        finally:
            vector.close()

    def gather(self) -> list[Any]:
        return [*map(np.concatenate, zip(*(pipe.recv() for pipe in self.pipes), strict=True)), {}]

    def step(self, order: np.ndarray) -> list[Any]:
        """Takes each environment's action or, as booleans, whether to reset it."""
        for pipe, share in zip(self.pipes, np.array_split(order, self.count), strict=True):
            pipe.send(share)
        return self.gather()

    def reset(self, options: dict[str, np.ndarray]) -> list[Any]:
        return self.step(options["reset_mask"])

    def close(self) -> None:
        for pipe in self.pipes:
            pipe.close()
        for process in self.processes:
            process.join(5)
            with suppress(AttributeError, OSError):  # what is left, if a worker died or hangs
                os.killpg(process.pid, signal.SIGKILL)


class Envs:
    """Parallel environments, each with its episode's frame stack, length, return and visit counts."""

    def __init__(self, args: Args, seeds: list[Any]) -> None:
        with make_env(args.env_id, args.env_kwargs) as probe:
            self.family, self.num_actions = family_of(probe), int(probe.action_space.n)
            vector_env = BatchedMiniGrid if BatchedMiniGrid.supports(probe) else gym.vector.SyncVectorEnv
        self.count_key = getattr(args, "count_key", "view")
        # A walk in a small circle gives MiniWorld new frames for ever, but few new 6×6 thumbnails in 8 shades of red.
        self.thumbnails = engine_of(args.env_id) == "miniworld" and args.preset == "tuned"
        if self.count_key != "view" and not isinstance(probe.unwrapped, MiniGridEnv):
            sys.exit(f"{args.env_id} cannot give --count-key {self.count_key}. Use --count-key view.")
        if engine_of(args.env_id) and min(args.threads, len(seeds)) > 1:
            self.vector: Any = Workers(args, seeds)
            self.games, frames = list[Any]([None] * len(seeds)), self.vector.first_frames
        else:
            self.vector, frames = make_vector(args, seeds, vector_env)
            self.games = [env.unwrapped for env in self.vector.envs]
        self.frame_shape, self.close = frames.shape[1:], self.vector.close
        self.obs = frames[:, None].repeat(args.frame_stack, axis=1)
        # The last action, one-hot, then the time and the count, scaled to about 1. All are 0 when an episode starts.
        self.context = np.zeros((len(seeds), self.num_actions + 2), np.float32)
        self.lengths, self.returns = np.zeros(len(seeds), int), np.zeros(len(seeds))
        self.counts: list[dict[Hashable, int]] = [{} for _ in seeds]
        for i in range(len(seeds)):
            self.visit(i)

    def visit(self, i: int) -> int:
        """Counts a visit to the present state of environment i, and gives N."""
        game, counts = self.games[i], self.counts[i]
        if self.count_key == "view" and self.thumbnails:
            key: Hashable = (np.asarray(Image.fromarray(self.obs[i, -1, :, :, 0]).reduce(7)) // 32).tobytes()
        elif self.count_key == "view":
            key = hash(self.obs[i, -1].tobytes())
        elif self.count_key == "position":
            key = tuple(game.agent_pos)
        elif isinstance(self.vector, BatchedMiniGrid):  # what game.hash() reads, at a fraction of its cost
            cells = self.vector.grids[i].tobytes(), self.vector.carried[i].tobytes()
            key = hash((*cells, *game.agent_pos, game.agent_dir))
        else:
            key = game.hash()
        if len(counts) > 100_000:  # an episode that never ends must not fill the memory
            counts.clear()
        counts[key] = counts.get(key, 0) + 1
        return counts[key]

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns the fields of Rollout from `next_obs` on. Call `reset_finished` before the next step."""
        frames, reward, terminated, truncated, _ = self.vector.step(actions)
        self.obs = np.concatenate([self.obs[:, 1:], frames[:, None]], axis=1)
        self.lengths, self.returns, self.done = self.lengths + 1, self.returns + reward, terminated | truncated
        visits = np.array([self.visit(i) for i in range(len(actions))])
        self.context = (actions[:, None] == np.arange(self.num_actions + 2)).astype(np.float32)
        self.context[:, -2], self.context[:, -1] = np.log1p(self.lengths / 50), 2 / np.sqrt(visits)
        seen = ~terminated | frames.any((1, 2, 3)) if self.family == "image" else np.ones_like(terminated)
        return self.obs, self.context, reward, terminated, truncated, visits, seen

    def reset_finished(self) -> list[tuple[float, int]]:
        """Starts a new episode wherever one has ended, and gives the return and length of each old one."""
        if not self.done.any():
            return []
        finished = list(zip(self.returns[self.done].tolist(), self.lengths[self.done].tolist(), strict=True))
        frames, _ = self.vector.reset(options={"reset_mask": self.done})
        self.obs, self.context = self.obs.copy(), self.context.copy()  # the rollout holds the old arrays
        for i in np.flatnonzero(self.done).tolist():
            self.obs[i], self.context[i], self.lengths[i], self.returns[i], self.counts[i] = frames[i], 0, 0, 0, {}
            self.visit(i)
        return finished


def make_envs(args: Args, step: int = 0) -> Envs:
    """Seeds depend on `step`, so that a resumed run meets new layouts."""
    return Envs(args, np.random.SeedSequence([args.seed, step]).generate_state(args.num_envs, np.uint64).tolist())


# ---------------------------------------------------------------------------------------------------------------------
# The command line, the run folder and the loop

FORMAT_VERSION = 1
RANGES = {  # for the flags of all four scripts
    (0, 1): "gamma gae_lambda adareg_eps",
    (0, 1e6): "int_coef ext_coef ent_coef vf_coef forward_coef inverse_coef adv_coef count_coef adv_loss_coef",
    (0, 1e15): "seed episode_norm",
    (1e-12, 1): "learning_rate bonus_learning_rate clip_coef advantage_eps",
    (1e-3, 1e9): "max_grad_norm checkpoint_seconds ridge adv_lr_ratio",
    (1, 256): "frame_stack threads update_epochs adv_epochs",
    (1, 4096): "num_envs",
    (1, 65_536): "num_steps num_minibatches bonus_minibatches adareg_k",
    (1, 1e15): "total_timesteps",
    (-1e15, 1e15): "stop_at_return",
}
FREE_ON_RESUME = "stop_at_return exp_name run_dir resume checkpoint_seconds threads cuda track"


def parse_args(argv: list[str] | None = None) -> Args:
    """Reads the environment and the preset first, since they choose the defaults of the other flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("env_id", "env_kwargs", "preset", "adareg"):
        parser.add_argument(flag(name), f"--{name}", default=getattr(Args, name))
    known, _ = parser.parse_known_args(argv)
    with make_env(known.env_id, known.env_kwargs) as env:
        facts = {known.preset, family_of(env), engine_of(known.env_id), f"adareg={known.adareg}"}
    rows = [row for conditions, row in DEFAULTS if facts.issuperset(conditions.split())]
    return tyro.cli(Args, args=argv, default=Args(**{name: value for row in rows for name, value in row.items()}))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_common_args(args: Args, ranges: dict[Any, str] = RANGES) -> None:
    for (low, high), names in ranges.items():
        for name in names.split():
            if (value := getattr(args, name, None)) is not None and not low <= value <= high:
                sys.exit(f"{flag(name)} is {value}. Choose a value from {low:g} to {high:g}.")
    if args.resume and not args.run_dir:
        sys.exit("--resume needs --run-dir, the folder of the run to continue.")
    if args.track and not util.find_spec("wandb"):
        sys.exit("--track needs wandb: pip install wandb")


def check_args(args: Args) -> None:
    check_common_args(args)
    batch = args.num_envs * args.num_steps
    if batch > min(args.total_timesteps, 2**22):
        sys.exit(f"A rollout, --num-envs × --num-steps = {batch}, must not exceed --total-timesteps or {2**22}.")
    for name in ("num_minibatches", "bonus_minibatches"):
        if batch % getattr(args, name, 1):
            sys.exit(f"{flag(name)} must divide the steps of a rollout, --num-envs × --num-steps = {batch}.")


@contextmanager
def reading(path: Path, fault: str = "is damaged or missing") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        sys.exit(f"{path} {fault} ({type(error).__name__}). Restore it, or choose another run.")


def load_checkpoint(path: Path) -> dict[str, Any]:
    with reading(path), ZipFile(path) as archive:
        list(map(archive.read, archive.namelist()))  # checks the checksums, which torch writes but does not read
        return dict(torch.load(path, map_location="cpu", weights_only=True))  # which runs no code from the file


class Run:
    """The run folder and the progress bar."""

    def __init__(self, args: Args) -> None:
        """Reads the folder, if the run resumes. Nothing is written until `start`."""
        name = f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns() // 1000}"
        self.args, self.dir = args, Path(args.run_dir or Path("runs", re.sub(r"[^\w.-]", "_", name)))
        self.config = {**asdict(args), "script": type(args).exp_name, "format_version": FORMAT_VERSION}
        self.config["total_timesteps"] = int(args.total_timesteps)
        self.saved: dict[str, Any] = {"step": 0, "seconds": 0.0, "returns": [], "csv_bytes": 0}
        files = {path.name: path.stat().st_size for path in self.dir.glob("*") if path.suffix != ".tmp"}
        if args.resume and "config.json" in files:
            with reading(path := self.dir / "config.json"):
                old = dict(json.loads(path.read_bytes()))
            if files.keys() & {"checkpoint.pt", "summary.json"}:
                with reading(path := self.dir / "checkpoint.pt"):
                    self.saved = load_checkpoint(path)
                    old = self.saved["config"]
            free = FREE_ON_RESUME.split() + ["total_timesteps"] * (args.total_timesteps >= self.saved["step"])
            free += ["env_kwargs"] * (json.loads(old.get("env_kwargs", "0")) == json.loads(args.env_kwargs))
            for name in ["script", *self.config]:
                if name not in free and (was := old.get(name)) != (now := self.config[name]):
                    sys.exit(f"{path} has {name} = {was!r:.80}, not {now!r:.80}. Resume with its settings.")
            if self.saved["csv_bytes"] > files.get("episodes.csv", 0):
                sys.exit(f"{self.dir / 'episodes.csv'} has lost rows. Restore it, or choose another --run-dir.")
        elif files not in ({}, {"episodes.csv": 0}):
            sys.exit(f"{self.dir} is in use. Give an empty --run-dir, or that of an earlier run with --resume.")
        self.step, self.signal = self.saved["step"], 0
        self.notes: dict[str, Any] = self.saved.get("notes", {})  # further entries of summary.json
        self.returns: deque[float] = deque(self.saved["returns"], maxlen=100)
        self.seconds = self.saved_at = self.printed_at = self.saved["seconds"]

    def catch_signals(self, stack: ExitStack) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):  # either one stops the run after its current rollout
            stack.callback(signal.signal, number, signal.signal(number, lambda got, _: setattr(self, "signal", got)))

    def start(self, parts: dict[str, Any], more_columns: str, stack: ExitStack) -> None:
        """Restores `parts`, which are what a checkpoint holds, and opens the logs."""
        for name in parts.keys() & self.saved.keys():
            with reading(self.dir / "checkpoint.pt", f"holds {name} for another script or environment"):
                parts[name].load_state_dict(self.saved[name])
        self.dir.mkdir(parents=True, exist_ok=True)
        self.csv = stack.enter_context((self.dir / "episodes.csv").open("ab"))
        try:
            os.lockf(self.csv.fileno(), os.F_TLOCK, 0)
        except (AttributeError, OSError) as error:  # Windows has no such locks, nor has every file system
            if isinstance(error, BlockingIOError | PermissionError):
                sys.exit(f"Another process is writing {self.dir}. Stop it, or choose another --run-dir.")
        libraries = {"torch", "numpy", "gymnasium", "minigrid", "vizdoom", "miniworld"} & sys.modules.keys()
        versions = {name: metadata.version(name) for name in sorted(libraries)}
        self.write("config.json", {**self.config, "command": sys.argv, "versions": versions})
        if self.step:  # an extended run is unfinished again
            self.write("summary.json", self.summary())
        self.csv.seek(self.csv.truncate(self.saved["csv_bytes"]))  # drops the rows from after the checkpoint
        self.csv.write(b"" if self.csv.tell() else f"step,seconds,return,length{more_columns}\n".encode())
        if self.args.track:
            import wandb

            self.tracker = stack.enter_context(wandb.init(dir=self.dir, name=self.dir.name, config=self.config))
        self.writer = stack.enter_context(SummaryWriter(str(self.dir), purge_step=self.step + 1))
        progress = tqdm(total=self.args.total_timesteps, initial=self.step, unit="step", unit_scale=True, disable=None)
        self.progress, self.parts = stack.enter_context(progress), parts
        self.began = time.monotonic() - self.saved["seconds"]

    def summary(self) -> dict[str, Any]:
        mean_return = sum(self.returns) / len(self.returns) if self.returns else None
        target = getattr(self.args, "stop_at_return", None)
        solved = target is not None and len(self.returns) == 100 and sum(self.returns) / 100 >= target
        timing = {"steps": self.step, "seconds": self.seconds, "steps_per_second": self.step / max(self.seconds, 1e-9)}
        finished = solved or self.step >= self.args.total_timesteps
        return {**timing, "mean_return": mean_return, "finished": finished, **self.notes}

    def log(self, steps: int, episodes: list[Any], scalars: dict[str, Any]) -> None:
        """An episode is its step within these `steps`, its return, its length, and any further column."""
        scalars = {tag: torch.as_tensor(value).item() for tag, value in scalars.items()}
        if broken := [tag for tag, value in scalars.items() if not math.isfinite(value)]:
            sys.exit(f"{broken[0]} is not finite: check the environment and the learning rate. {self.dir} is kept.")
        self.seconds = time.monotonic() - self.began
        for step, *row in episodes:
            self.csv.write(f"{self.step + step},{self.seconds:.3f},{','.join(map(str, row))}\n".encode())
            self.returns.append(row[0])
        self.csv.flush()
        self.step += steps
        if episodes:
            scalars["charts/episodic_return"], scalars["charts/episodic_length"] = np.mean(episodes, axis=0)[1:3]
        scalars["charts/SPS"] = self.step / self.seconds
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, value, self.step)
        if self.args.track:  # wandb's sync_tensorboard would find its own copy of the events, and log them twice
            self.tracker.log(scalars, step=self.step)
        self.progress.set_postfix_str(self.score(), refresh=False)
        self.progress.update(min(self.step, self.args.total_timesteps) - self.progress.n)
        if self.progress.disable and self.seconds - self.printed_at > 10:
            self.printed_at = self.seconds
            print(self.status(), flush=True)
        if self.seconds - self.saved_at > self.args.checkpoint_seconds:
            self.save()

    def score(self) -> str:
        mean_return = f"mean return {np.mean(self.returns):.3f}" if self.returns else "no episode has ended"
        return ", ".join([mean_return, *(f"{name} {x:.3f}" for name, x in self.notes.items() if type(x) is float)])

    def status(self) -> str:
        rate = self.summary()["steps_per_second"]
        return f"{self.step:,} steps in {self.seconds:.0f} s ({rate:,.0f}/s), {self.score()}"

    def end(self) -> dict[str, Any]:
        print(f"{'Interrupted' if self.signal else 'Finished'}: {self.status()}. Results are in {self.dir}")
        if self.signal:
            sys.exit(128 + self.signal)
        return self.summary()

    def save(self) -> None:
        self.csv.flush()
        os.fsync(self.csv.fileno())
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state |= {"step": self.step, "seconds": self.seconds, "returns": list(self.returns), "notes": self.notes}
        self.write("checkpoint.pt", {**state, "config": self.config, "csv_bytes": self.csv.tell()})
        self.write("summary.json", self.summary())
        self.saved_at = self.seconds

    def write(self, name: str, content: dict[str, Any]) -> None:
        """Replaces a file in one step, so that a crash leaves the old one or the new one."""
        data = BytesIO()  # writing a file itself, torch would hide a full disk behind an error of its own
        torch.save(content, data) if name.endswith(".pt") else data.write(json.dumps(content, indent=2).encode())
        with (self.dir / f"{name}.tmp").open("wb") as file:
            file.write(data.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, self.dir / name)


@contextmanager
def collecting(run: Run, adareg: AdaReg) -> Iterator[None]:
    """If an environment fails, saves the run as it stood before this rollout."""
    regulator = adareg.state_dict()
    torch.set_num_threads(1)  # idle threads spin, on the cores that the environments need
    try:
        yield
    except Exception as error:
        adareg.load_state_dict(regulator)
        run.save()
        if run.signal:  # which may have reached the engines too
            run.end()
        if is_a_death(error):
            sys.exit(f"An engine or a worker has died. To go on, use --resume --run-dir {run.dir}")
        raise
    torch.set_num_threads(run.args.threads)


def train(args: Args) -> dict[str, Any]:
    """Algorithm 1 of the paper. Returns the content of summary.json."""
    check_args(args)
    run = Run(args)
    torch.set_num_threads(args.threads)
    torch.manual_seed(int(np.random.SeedSequence([args.seed, run.step], spawn_key=[1]).generate_state(1)[0]))
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    with ExitStack() as stack:
        run.catch_signals(stack)
        envs = stack.enter_context(closing(make_envs(args, run.step)))
        agent, bonus, adareg = Agent(args, envs).to(device), Bonus(args, envs).to(device), AdaReg(args)
        normalize = Normalizer(args.bonus_norm).to(device)
        parts = {"agent": agent, "bonus": bonus, "adareg": adareg, "normalizer": normalize}
        optimizers = {f"{name}_optimizer": part.optimizer for name, part in parts.items() if hasattr(part, "optimizer")}
        run.start(parts | optimizers, ",c_ext", stack)
        gc.freeze()  # resets make much garbage, and each collection would otherwise scan all of torch
        stack.callback(gc.unfreeze)

        while not (run.summary()["finished"] or run.signal):
            learning_rate = args.learning_rate * (1 - run.step / args.total_timesteps if args.anneal_lr else 1)
            for group in agent.optimizer.param_groups:
                group["lr"] = learning_rate

            with collecting(run, adareg):
                rollout, episodes = collect_rollout(envs, agent, adareg, args)
            with torch.no_grad():
                raw_bonus = bonus.reward(rollout)
            intrinsic = args.int_coef * normalize(raw_bonus, rollout.seen)
            advantages, returns = compute_advantages(rollout, intrinsic, agent, args)
            losses = update(agent, rollout, advantages, returns, args) | bonus.update(rollout)

            scalars = {
                "charts/learning_rate": learning_rate,
                "adareg/c_ext": adareg.c_ext,
                "intrinsic/raw_mean": raw_bonus[rollout.seen].mean(),
                "intrinsic/reward_std": intrinsic.std(correction=0),
                "intrinsic/first_visit_share": (rollout.visits == 1).float().mean(),
            }
            run.notes["rewarded"] = run.notes.get("rewarded") or bool((rollout.reward > 0).any())
            run.log(rollout.t.numel(), episodes, {f"losses/{name}": loss for name, loss in losses.items()} | scalars)
        run.save()

    if not run.notes.get("rewarded") and not run.signal:
        print("No step earned a positive reward. If one should have, try more steps, or another --int-coef.")
    return run.end()


def main() -> None:
    sys.path.append(os.getcwd())  # so that --env-id module:Id finds a module in the working folder
    try:
        train(parse_args())
    except OSError as error:
        sys.exit(f"The run cannot go on: {error}")


if __name__ == "__main__":
    main()

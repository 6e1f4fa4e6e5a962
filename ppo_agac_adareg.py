"""PPO with the AGAC exploration bonus, regulated by AdaReg.

AGAC (Flet-Berliac et al., 2021) rewards first visits, and differing from an adversary that imitates the policy.
AdaReg (Zhao, Han and Xu, 2024, whose equation numbers we use) weights its advantage by C, which rises within an
episode and falls as the task is learned. By default the bonus is standardised before β multiplies it.

    r_i = β (β_adv KL(π ‖ π_adv) + β_count [N(s′) = 1])    Eq. 6    N counts the visits in this episode
    C   = C_ext · min(1, t / L)            Eq. 8    C_ext falls from 1 as the latest returns approach the best
    A   = C · A_ei + (1 − C) · A_e         Eq. 17   one critic learns r_e + r_i, the other r_e

    python ppo_agac_adareg.py --env-id MiniGrid-KeyCorridorS3R3-v0
    python ppo_agac_adareg.py --env-id MiniGrid-KeyCorridorS3R3-v0 --preset paper --adareg off
    python ppo_agac_adareg.py --env-id my_module:MyTask-v0 --run-dir runs/mine --resume
"""

import csv
import gc
import json
import math
import os
import pkgutil
import random
import re
import signal
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, fields
from functools import lru_cache, partial
from importlib import metadata, util
from io import BytesIO
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args, get_origin
from zipfile import ZipFile

if __name__ in ("__main__", Path(sys.argv[0]).name):  # run as a file, or as the installed command
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during start-up exits without a traceback

import gymnasium as gym
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock
from gymnasium import spaces
from minigrid.core.mission import MissionSpace
from PIL import Image
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
lazy import wandb
lazy from adareg_benchmark import envs as package_envs  # optional: faster environments, and MiniWorld


@dataclass
class Args:
    """Train PPO with an exploration bonus under AdaReg. The defaults shown follow --env-id and --preset."""

    int_coef: float = 0.01  # β, the weight of the bonus; 0 is plain PPO
    count_key: Literal["state", "view", "position"] = "position"  # what N counts; only `view` needs no simulator state
    adv_coef: float = 0.3  # β_adv, the weight of the divergence from the adversary
    count_coef: float = 1.0  # β_count, the weight of a first visit
    adv_lr_ratio: float = 0.3  # the adversary's learning rate, as a fraction of --learning-rate
    adv_loss_coef: float = 1.0  # weight of the adversary's loss
    adv_epochs: int = 1  # the adversary's passes over each rollout
    gae_lambda: float = 0.9  # λ of generalised advantage estimation

    adareg: Literal["full", "extrinsic", "episodic", "off"] = "full"  # which regulators are on
    episode_norm: int = 0  # L; 0 takes the longest episode so far
    adareg_k: int = 100  # K, the number of best and of latest returns that are compared
    adareg_eps: float = 0.001  # ε, the most that C_ext falls in one episode
    bonus_norm: Literal["none", "center", "standardize"] = "standardize"  # applied to the bonus before β
    ext_coef: float = 1.0  # weight of the environment's reward; 0 is reward-free exploration

    env_id: str = "MiniGrid-KeyCorridorS3R3-v0"  # a Gymnasium id, or module:Id for your own environment
    env_kwargs: str = "{}"  # JSON passed to the environment
    env_wrappers: Sequence[str] = ()  # each module:Class, applied in order
    obs_keys: Sequence[str] = ()  # the entries of a Dict observation to use; by default all but MiniGrid's direction
    preset: Literal["tuned", "paper"] = "tuned"  # selects the networks, and the defaults of the other flags
    seed: int = 1  # different seeds share no random stream
    total_timesteps: float = 1.5e6  # agent decisions, summed over environments
    stop_at_return: float | None = None  # stop once the last max(100, 3 × --num-envs) episodes average this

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
    advantage_eps: float = 0.07  # added to the advantages' standard deviation, so that noise is not amplified
    frame_stack: int = 1  # frames that the policy and the critics see
    bootstrap_timeouts: bool = True  # if off, a truncation counts as a termination

    exp_name: str = Path(__file__).stem  # part of the default run directory's name
    run_dir: str = ""  # by default runs/{env_id}__{exp_name}__{seed}__{time}
    resume: bool = False  # continue from the checkpoint in --run-dir, or start there if it has none
    init_from: str = ""  # a run directory whose networks to start from
    checkpoint_seconds: float = 60.0  # time between checkpoints
    threads: int = 1  # torch threads, and the processes that step ViZDoom or MiniWorld
    cuda: bool = False  # use a GPU if there is one
    track: bool = False  # mirror TensorBoard to Weights & Biases

    def __new__(cls, **given: Any) -> Self:
        args = super().__new__(cls)
        vars(args)["given"] = set(given)  # DEFAULTS applies only to the other fields
        return args

    def __post_init__(self) -> None:
        apply_defaults(self, vars(self).pop("given"))


# Args holds the tuned MiniGrid values. Each row whose conditions all hold overrides them, in order.
DEFAULTS: list[tuple[set[str], dict[str, Any]]] = [
    ({"image"}, dict(learning_rate=1e-3, num_minibatches=8, update_epochs=2, ent_coef=0.01, advantage_eps=0.05)),
    ({"image"}, dict(gae_lambda=0.9, threads=min(8, torch.get_num_threads()))),
    ({"vizdoom"}, dict(frame_stack=4)),
    ({"paper"}, dict(learning_rate=1e-3, num_minibatches=8, update_epochs=4, gae_lambda=0.95, ent_coef=0.01)),
    ({"paper"}, dict(bonus_norm="none", advantage_eps=1e-8, bootstrap_timeouts=False)),
    ({"paper", "image"}, dict(cuda=True)),
    ({"paper", "minigrid"}, dict(learning_rate=3e-4, frame_stack=4, obs_keys=("image",))),
    # This bonus's own settings
    ({"vector"}, dict(count_key="view")),
    ({"image"}, dict(int_coef=0.003, count_key="view")),
    ({"miniworld"}, dict(int_coef=0.005)),
    ({"paper"}, dict(int_coef=1.0, adv_coef=4e-5, count_coef=0.0, adv_loss_coef=4e-5, adv_epochs=4)),
    ({"paper", "minigrid"}, dict(adv_coef=4e-4, count_coef=0.1, count_key="state")),
]


class Bonus(nn.Module):
    """AGAC. The adversary learns more slowly than the policy, so it represents the policy's past behaviour."""

    def __init__(self, args: Args, envs: Envs) -> None:
        super().__init__()
        self.args = args
        self.adversary = Network(args, envs, envs.num_actions)
        self.optimizer = Adam(self.parameters(), lr=args.adv_lr_ratio * args.learning_rate)

    def compute_divergence(self, obs: Tensor, context: Tensor, log_probs: Tensor) -> Tensor:
        """KL(π ‖ π_adv), where `log_probs` are those of the policy that acted."""
        return (log_probs.exp() * (log_probs - self.adversary(obs, context).log_softmax(-1))).sum(-1)

    def reward(self, rollout: Rollout) -> Tensor:
        """Eq. 6 without β, as [steps, envs]."""
        divergence = self.compute_divergence(rollout.obs, rollout.context, rollout.log_probs)
        return self.args.adv_coef * divergence + self.args.count_coef * (rollout.visits == 1)

    def update(self, rollout: Rollout) -> dict[str, Tensor]:
        batch = rollout.obs, rollout.context, rollout.log_probs
        for minibatch in iterate_minibatches(batch, self.args.num_minibatches, self.args.adv_epochs):
            adversary_loss = self.compute_divergence(*minibatch).mean()
            take_gradient_step(self.optimizer, self.args.adv_loss_coef * adversary_loss)
        return {"adversary_loss": adversary_loss}


# ---- AdaReg and the training loop. From here on, the four PPO scripts are identical.
class AdaReg:
    """The weight C of the bonus. One regulator serves all environments. To add it to a PPO with two critics:

    each step:     weight[step] = adareg.weight(t)  # t: each environment's step in its episode, from 1
    each episode:  adareg.end_episode(extrinsic_return)
    each update:   advantage = adareg.mix_advantages(a_ei, a_e, weight)  # from GAE on r_e + r_i, and on r_e
    """

    def __init__(self, k: int = 100, eps: float = 0.001, episode_norm: int = 0, mode: str = "full") -> None:
        self.k, self.eps, self.episode_norm = k, eps, episode_norm
        modes = {"full": (True, True), "extrinsic": (True, False), "episodic": (False, True), "off": (False, False)}
        self.is_extrinsic, self.is_episodic = modes[mode]
        self.c_ext = 1.0
        self.best_returns: list[float] = []
        self.latest_returns: list[float] = []
        self.max_gap = 0.0
        self.longest_episode = 1

    def weight(self, t: np.ndarray) -> np.ndarray:
        """Eq. 8, for steps that are the t-th of their episodes."""
        self.longest_episode = max(self.longest_episode, int(t.max()))  # Eq. 19
        c_ep = np.minimum(1, t / (self.episode_norm or self.longest_episode))  # Eq. 11
        return self.c_ext * (c_ep if self.is_episodic else np.ones_like(c_ep))

    def end_episode(self, episode_return: float) -> None:
        self.best_returns = sorted([*self.best_returns, episode_return])[-self.k :]
        self.latest_returns = [*self.latest_returns, episode_return][-self.k :]
        best_mean = sum(self.best_returns) / len(self.best_returns)
        gap = max(0.0, best_mean - sum(self.latest_returns) / len(self.latest_returns))
        self.max_gap = max(self.max_gap, gap)
        # While all returns are equal, Eq. 9 is 0/0 up to rounding. Reading that as 0 would switch the bonus off.
        if self.is_extrinsic and self.max_gap > 1e-6 * max(abs(self.best_returns[0]), abs(best_mean)):
            target = gap / self.max_gap  # Eq. 9
            self.c_ext += min(max(target - self.c_ext, -self.eps), 0)  # Eq. 10: it falls by at most ε, and never rises

    @staticmethod
    def mix_advantages(a_ei: torch.Tensor, a_e: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Eq. 17. Standardise afterwards: standardising each advantage first would cancel β."""
        return weight * a_ei + (1 - weight) * a_e

    def state_dict(self) -> dict:
        return dict(vars(self))

    def load_state_dict(self, state: dict) -> None:
        vars(self).update(state)


@torch.no_grad()
def compute_advantages(rollout: Rollout, intrinsic_reward: Tensor, agent: Agent, args: Args) -> tuple[Tensor, Tensor]:
    """The regulated advantage (Eq. 17), and the targets of V_ei and V_e (Eq. 14), which do not depend on C."""
    extrinsic_reward = args.ext_coef * rollout.reward
    rewards = torch.stack([extrinsic_reward + intrinsic_reward, extrinsic_reward], -1)
    values = agent.critic(rollout.obs, rollout.context)
    gae = compute_gae(rollout, rewards, values, agent.critic(rollout.next_obs, rollout.next_context), args)
    return AdaReg.mix_advantages(gae[..., 0], gae[..., 1], rollout.weight), gae + values


def train(args: Args, bonus_class: Any = Bonus, estimate_advantages: Callable = compute_advantages) -> dict[str, Any]:
    """Algorithm 1 of the paper. Returns the content of summary.json."""
    check_args(args)
    with Run(args) as run, closing(make_envs(args, run.step)) as envs:
        agent = Agent(args, envs).to(run.device)
        bonus = bonus_class(args, envs).to(run.device)
        normalizer = Normalizer(args.bonus_norm).to(run.device)
        adareg = AdaReg(args.adareg_k, args.adareg_eps, args.episode_norm, args.adareg)
        parts = dict(agent=agent, bonus=bonus, reader=envs.reader, normalizer=normalizer, adareg=adareg)
        run.start(parts, dict.fromkeys(["agent", "bonus", "reader"], args.init_from), ["c_ext"], envs.describe())

        while not run.is_finished():
            for group in agent.optimizer.param_groups:
                group["lr"] = args.learning_rate * (1 - run.step / args.total_timesteps if args.anneal_lr else 1)
            rollout, episodes = collect_rollout(envs, agent, adareg, args)
            with torch.no_grad():
                raw_bonus = bonus.reward(rollout)
            intrinsic_reward = args.int_coef * normalizer(raw_bonus, rollout.next_frame_valid)
            advantages, returns = estimate_advantages(rollout, intrinsic_reward, agent, args)
            losses = update_agent(agent, rollout, advantages, returns, args) | bonus.update(rollout)

            scalars = {f"losses/{name}": loss for name, loss in losses.items()}
            scalars |= {"adareg/c_ext": adareg.c_ext, "intrinsic/first_visit_share": (rollout.visits == 1).float()}
            scalars |= {"intrinsic/raw_mean": raw_bonus, "intrinsic/reward_std": intrinsic_reward.std(correction=0)}
            run.notes["rewarded"] = run.notes.get("rewarded") or bool((rollout.reward > 0).any())
            run.state["probe_inputs"] = rollout.obs[-1, :4].clone(), rollout.context[-1, :4].clone()
            run.log(rollout.t.numel(), episodes, scalars)
        return run.finish()


# ---- PPO
class Rollout(NamedTuple):
    """Every field is [steps, envs, ...], and each entry is one transition."""

    obs: Tensor  # the last --frame-stack frames
    context: Tensor  # the observation's other features, the last action (one-hot), the episode's time, the visit count
    action: Tensor
    log_probs: Tensor  # of all actions, under the policy that acted
    weight: Tensor  # AdaReg's C
    t: Tensor  # 1 for the first step of an episode
    next_obs: Tensor  # the result of the action, never the start of the next episode
    next_context: Tensor
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    visits: Tensor  # N(s′): this episode's visits to the next state, this one included
    next_frame_valid: Tensor  # False for a blank frame, as ViZDoom's is at a termination: no bonus may use it

    @property
    def frame(self) -> Tensor:
        return self.obs[:, :, -1:]

    @property
    def next_frame(self) -> Tensor:
        return self.next_obs[:, :, -1:]

    @property
    def transitions(self) -> tuple[Tensor, ...]:
        """The frames, actions and next frames that a bonus may learn from, as [1, valid steps, ...]."""
        return tuple(field[self.next_frame_valid][None] for field in (self.frame, self.action, self.next_frame))


@torch.no_grad()
def collect_rollout(envs: Envs, agent: Agent, adareg: AdaReg, args: Args) -> tuple[Rollout, list[tuple]]:
    to_tensor = partial(torch.as_tensor, device=next(agent.parameters()).device)
    transitions, episodes = [], []
    torch.set_num_threads(1)  # idle threads would spin on the cores that the environments need
    for step in range(1, args.num_steps + 1):
        obs, context, t = envs.obs, envs.context, envs.lengths + 1
        action, log_probs = (output.cpu().numpy() for output in agent.act(to_tensor(obs), to_tensor(context)))
        transitions.append((obs, context, action, log_probs, adareg.weight(t), t, *envs.step(action)))
        for episode_return, length in envs.reset_finished():
            adareg.end_episode(args.ext_coef * episode_return)
            episodes.append((step * args.num_envs, episode_return, length, adareg.c_ext))  # for episodes.csv
    torch.set_num_threads(args.threads)
    columns = (to_tensor(np.array(column)) for column in zip(*transitions, strict=True))
    return Rollout(*(column.float() if column.is_floating_point() else column for column in columns)), episodes


class Normalizer(nn.Module):
    """Centres the bonus within each rollout, so that it does not reward mere survival, and optionally scales it."""

    def __init__(self, mode: str) -> None:
        super().__init__()
        self.mode = mode
        self.moments: Tensor = nn.Buffer(torch.tensor([1.0, 0.0]))  # the latest standard deviation and mean

    def forward(self, bonus: Tensor, valid: Tensor) -> Tensor:
        if self.training:  # a running average would lag behind a learned bonus, which can shrink a hundredfold
            self.moments = torch.stack(torch.std_mean(bonus[valid], correction=0))
        std, mean = self.moments
        scale = std.clamp(min=0.01 * mean.abs() + 1e-12)  # the lower bound keeps a constant bonus at 0
        return valid * {"none": bonus, "center": bonus - mean, "standardize": (bonus - mean) / scale}[self.mode]


def compute_gae(rollout: Rollout, rewards: Tensor, values: Tensor, next_values: Tensor, args: Args) -> Tensor:
    """Generalised advantage estimates. Rewards and values are [steps, envs, critics]."""
    done = (rollout.terminated | rollout.truncated)[..., None]
    terminal = rollout.terminated[..., None] if args.bootstrap_timeouts else done
    advantages = rewards + args.gamma * next_values * ~terminal - values
    decay = args.gamma * args.gae_lambda * ~done
    for t in reversed(range(len(advantages) - 1)):
        advantages[t].addcmul_(decay[t], advantages[t + 1])
    return advantages


def update_agent(agent: Agent, rollout: Rollout, advantages: Tensor, returns: Tensor, args: Args) -> dict[str, Any]:
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + args.advantage_eps)
    batch = rollout.obs, rollout.context, rollout.action, rollout.log_probs, advantages, returns
    for minibatch in iterate_minibatches(batch, args.num_minibatches, args.update_epochs):
        obs, context, action, old_log_probs, advantage, target = minibatch
        log_probs = agent(obs, context)
        log_ratio = (log_probs - old_log_probs).gather(-1, action[:, None]).squeeze(-1)
        ratio = log_ratio.exp()
        clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
        policy_loss = -torch.min(advantage * ratio, advantage * clipped_ratio).mean()
        entropy = -(log_probs.exp() * log_probs).sum(-1).mean()
        value_loss = F.mse_loss(agent.critic(obs, context), target)
        loss = policy_loss - args.ent_coef * entropy + args.vf_coef * value_loss
        take_gradient_step(agent.optimizer, loss, args.max_grad_norm)
    diagnostics = {"approx_kl": ratio - 1 - log_ratio, "clipfrac": (ratio != clipped_ratio).float()}
    return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, **diagnostics}


def iterate_minibatches(batch: tuple[Tensor, ...], minibatch_count: int, epochs: int = 1) -> Iterator[list[Tensor]]:
    """Shuffles tensors of [steps, envs, ...] by one permutation in each epoch, and splits them."""
    columns = [column.flatten(0, 1) for column in batch]
    for _ in range(epochs):
        for indices in torch.randperm(len(columns[0]), device=columns[0].device).tensor_split(minibatch_count):
            yield [column.index_select(0, indices) for column in columns]


def take_gradient_step(optimizer: torch.optim.Optimizer, loss: Tensor, max_grad_norm: float = 0) -> None:
    optimizer.zero_grad()
    loss.backward()
    if max_grad_norm:
        for group in optimizer.param_groups:
            nn.utils.clip_grad_norm_(group["params"], max_grad_norm, foreach=True)
    optimizer.step()


# ---- Networks
Adam = partial(torch.optim.Adam, eps=1e-5, fused=True)


class Agent(nn.Module):
    """The policy, and the two critics V_ei and V_e as heads of a second network."""

    def __init__(self, args: Args, envs: Envs) -> None:
        super().__init__()
        self.actor = Network(args, envs, envs.num_actions)
        self.critic = Network(args, envs, 2, is_critic=True)
        self.optimizer = Adam([{"params": network.parameters()} for network in self.children()], lr=args.learning_rate)

    def forward(self, obs: Tensor, context: Tensor) -> Tensor:
        return self.actor(obs, context).log_softmax(-1)

    @torch.inference_mode()
    def act(self, obs: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self(obs, context)
        return (log_probs - torch.empty_like(log_probs).exponential_().log()).argmax(-1), log_probs  # Gumbel-max


class Network(nn.Module):
    """From a stack of frames and a prefix of the context to logits or values, which start at 0."""

    def __init__(self, args: Args, envs: Envs, output_size: int, is_critic: bool = False) -> None:
        super().__init__()
        self.encoder, size = make_encoder(args, envs, frames=args.frame_stack, width=64, maps=[32, 32, 32])
        if args.preset == "paper":
            context_size = envs.num_features
            self.layers = nn.Sequential(nn.Linear(size, 256), nn.ELU(), nn.Linear(256, output_size))
        else:
            context_size = envs.num_features + envs.num_actions + (2 if is_critic else 0)  # the time and the count
            hidden_layers = nn.LayerNorm(size), nn.ReLU(), nn.Linear(size, 64), nn.LayerNorm(64), nn.ReLU()
            self.layers = nn.Sequential(*hidden_layers, nn.Linear(64, output_size))
        self.context_weight = nn.Parameter(0.06 * torch.randn(context_size, size))
        for parameter in self.layers[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, obs: Tensor, context: Tensor) -> Tensor:
        return self.layers(self.encoder(obs) + context[..., : len(self.context_weight)] @ self.context_weight)


def make_encoder(args: Args, envs: Envs, frames: int, width: int, maps: list[int]) -> tuple[nn.Module, int]:
    """An encoder of [..., frames, *frame_shape], and its output size. Only `paper` uses convolutions of `maps`."""
    shape = (frames, *envs.frame_shape)
    if envs.family == "vector":
        return nn.Sequential(nn.Flatten(-2), nn.Linear(math.prod(shape), width), nn.ELU()), width
    if envs.family == "minigrid" and args.preset == "tuned":
        return OneHotLinear(shape, type(envs.reader.env.unwrapped), width), width
    encoder = Convolutions(args.preset, envs.reader.engine)  # a first kernel of depth `frames` reads them as channels
    if args.preset == "paper":
        for inputs, outputs in zip([shape[-1], *maps], maps, strict=False):
            convolution: Any = nn.Conv3d(inputs, outputs, (1 if encoder else frames, 3, 3), 2, (0, 1, 1))
            nn.init.orthogonal_(convolution.weight, math.sqrt(2))
            nn.init.zeros_(convolution.bias)
            encoder.extend([convolution, nn.ELU()])
        return encoder, encoder(torch.zeros(1, *shape)).numel()
    stride = min(8, math.ceil(min(shape[1:3]) / 7))  # patches, which overlap only enough to cover the last pixels
    kernel = frames, stride + shape[1] % stride, stride + shape[2] % stride
    encoder.extend([nn.Conv3d(shape[-1], 16, kernel, stride), nn.ReLU()])
    encoder.extend([nn.Conv3d(16, 32, (1, 3, 3), 2, (0, 1, 1)), nn.ReLU()])
    return nn.Sequential(encoder, nn.Linear(encoder(torch.zeros(1, *shape)).numel(), width)), width


class Convolutions(nn.Sequential):
    """From [..., frames, height, width, channels] to flat features."""

    def __init__(self, preset: str, engine: str) -> None:
        super().__init__()
        self.preset = preset
        self.log_pixel_mean = 3.84 if engine == "vizdoom" else 4.6  # of log(pixel + 5); ViZDoom's frames are dark

    def forward(self, obs: Tensor) -> Tensor:
        features = []
        for chunk in obs.reshape(-1, *obs.shape[-4:]).split(256):  # a whole rollout of floats would exceed the cache
            images = chunk.movedim(-1, 1).float()
            if obs.dtype == torch.uint8:
                images = images.div_(255) if self.preset == "paper" else images.add_(5).log_().sub_(self.log_pixel_mean)
            features.append(super().forward(images).movedim(1, -1))
        return torch.cat(features).flatten(1).unflatten(0, obs.shape[:-4])


class OneHotLinear(nn.Module):
    """A linear layer on MiniGrid's (type, colour, state) codes, each one-hot, with no input for the code 0."""

    def __init__(self, shape: tuple[int, ...], env_class: type, width: int) -> None:
        super().__init__()
        is_stock = env_class.__module__.startswith("minigrid.") and shape[-1] % 3 == 0  # others may add object types
        self.max_codes = np.resize(np.array([10, 5, 3] if is_stock else [31], np.uint8), math.prod(shape))
        self.offsets = (self.max_codes.cumsum() - self.max_codes).astype(np.min_scalar_type(self.max_codes.sum()))
        self.weight = nn.Parameter(0.02 * torch.randn(int(self.max_codes.sum()), width))

    def forward(self, obs: Tensor) -> Tensor:
        codes = obs.cpu().numpy().reshape(-1, len(self.offsets))
        if (codes > self.max_codes).any():
            sys.exit("A cell has a code that is out of range. Use --env-wrappers minigrid.wrappers:FlatObsWrapper.")
        nonzero = np.flatnonzero(codes > 0)
        rows, columns = nonzero // len(self.offsets), (codes + self.offsets).take(nonzero) - 1
        return SparseProduct.apply(self.weight, rows, columns, len(codes)).unflatten(0, obs.shape[:-4])


class SparseProduct(torch.autograd.Function):
    """X @ matrix, for an X that is 1 at (rows, columns) and 0 elsewhere. Faster than torch's sparse tensors."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, rows: np.ndarray, columns: np.ndarray, row_count: int) -> Tensor:
        ctx.operands = rows, columns, len(matrix)
        starts = rows.searchsorted(np.arange(row_count, dtype=rows.dtype))
        indices, offsets = (torch.as_tensor(array.astype(int), device=matrix.device) for array in (columns, starts))
        return F.embedding_bag(indices, matrix.detach().contiguous(), offsets, mode="sum")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        rows, columns, column_count = ctx.operands
        order = columns.argsort(kind="stable")
        return SparseProduct.apply(grad, columns[order], rows[order], column_count), None, None, None  # Xᵀ @ grad


# ---- Environments
HAS_PACKAGE = util.find_spec("adareg_benchmark") is not None
FRAME_SIZE = 42  # of ViZDoom and MiniWorld

for room_count, room_size in [(7, 4), (7, 8), (10, 4), (10, 10), (12, 10)]:
    if (multiroom_id := f"MiniGrid-MultiRoom-N{room_count}-S{room_size}-v0") not in gym.registry:
        layout = dict(minNumRooms=room_count, maxNumRooms=room_count, maxRoomSize=room_size)
        gym.register(multiroom_id, "minigrid.envs:MultiRoomEnv", kwargs=layout)


class ViZDoom(gym.ObservationWrapper):
    """A scenario as the RIDE, AGAC and E3B code plays it: 42×42 grey frames, and no idle action."""

    def __init__(self, env: Any) -> None:
        if tics := env.unwrapped.game.get_episode_timeout():  # the engine's timeout terminates, with a blank frame
            env.unwrapped.game.set_episode_timeout(0)
            env = gym.wrappers.TimeLimit(env, math.ceil(tics / env.unwrapped.frame_skip))
        super().__init__(env)
        screen_space = spaces.Box(0, 255, (FRAME_SIZE, FRAME_SIZE), np.uint8)
        self.observation_space = spaces.Dict(dict(env.observation_space, screen=screen_space))
        if isinstance(env.action_space, spaces.Discrete):
            self.action_space = spaces.Discrete(env.action_space.n - 1, start=1)

    def observation(self, obs: Any) -> dict:
        screen = Image.fromarray(obs["screen"][..., 0]).resize((FRAME_SIZE, FRAME_SIZE), Image.Resampling.BOX)
        return obs | {"screen": np.asarray(screen)}


def get_engine_name(env: gym.Env) -> str:
    packages = {base.__module__.partition(".")[0] for base in type(env.unwrapped).__mro__}
    return min(packages & {"minigrid", "miniworld", "vizdoom"}, default="")


def make_env(env_id: str, env_kwargs: str, env_wrappers: Sequence[str]) -> Any:
    if not HAS_PACKAGE and re.search("MiniWorld|TCMaze", env_id):
        sys.exit(f"{env_id} needs this project's package: run `pip install .` in its repository.")
    full_id = f"vizdoom.gymnasium_wrapper:{env_id}" if env_id.startswith("Vizdoom") else env_id
    make = partial(package_envs.make_env, full_id, FRAME_SIZE) if HAS_PACKAGE else partial(gym.make, full_id)
    with exit_on_error(f"Cannot make {env_id} with --env-kwargs {env_kwargs}"):
        env = make(disable_env_checker=True, **json.loads(env_kwargs))
        if is_vizdoom := get_engine_name(env) == "vizdoom":
            screen = dict(screen_resolution="RES_160X120", screen_format="GRAY8", doom_config_path=os.devnull)
            env.close()
            env = make(disable_env_checker=True, **dict(screen, frame_skip=6) | json.loads(env_kwargs))
        for name in env_wrappers:
            env = pkgutil.resolve_name(name)(env)
        env = ViZDoom(env) if is_vizdoom else env
        if not isinstance(env.action_space, spaces.Discrete):
            sys.exit(f"{env_id} has the actions {env.action_space}. Wrap it so that they are Discrete.")
        return package_envs.adapt_observations(env) if HAS_PACKAGE else env


@lru_cache(maxsize=4096)
def hash_words(text: str) -> np.ndarray:
    """A bag of words in 64 buckets. Later words weigh more, so that word order is represented."""
    buckets = np.array([zlib.crc32(word.encode()) % 64 for word in re.findall(r"\w+", text)], int)
    return np.bincount(buckets, np.linspace(0.5, 1.5, len(buckets)), minlength=64)


def get_entries(obs: Any) -> dict[str, Any]:
    return dict(obs) if isinstance(obs, dict | spaces.Dict) else {"image": obs}


def is_plain_image(space: Any) -> bool:
    """Whether it has bytes or floats in [0, 1], and an obvious channel axis. The package converts other images."""
    first, middle, last = [1, *space.shape][-3:]
    is_scaled = space.low.min() == 0 and space.high.max() == (255 if space.dtype == np.uint8 else 1)
    return is_scaled and (last <= 4 or first <= 4 < middle)


class ObservationReader(nn.Module):
    """Reads a batch of observations as frames (the image, or else a vector of all entries) and other features."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        with make_env(args.env_id, args.env_kwargs, args.env_wrappers) as env, exit_on_error(f"Cannot reset {env}"):
            self.env, self.engine, entries = env, get_engine_name(env), get_entries(env.observation_space)
            sample = get_entries(env.reset(seed=0)[0]) if self.engine == "minigrid" else {}
        self.keys = args.obs_keys or [key for key in entries if (self.engine, key) != ("minigrid", "direction")]
        self.family, self.image_key, self.encoders = "vector", "", dict[str, Callable]()
        for key in sorted(self.keys, key=lambda key: key not in ("image", "screen")):
            if (space := entries.get(key)) is None:
                sys.exit(f"The observation has no key {key!r}. Choose --obs-keys from {list(entries)}.")
            elif isinstance(space, spaces.Text | MissionSpace):
                self.encoders[key] = hash_words
            elif space.shape is not None and (self.image_key or len(space.shape) < (2 if space.dtype == "u1" else 3)):
                self.encoders[key] = partial(spaces.flatten, space)
            elif isinstance(space, spaces.Box) and is_plain_image(space):
                has_codes = sample and space.dtype == np.uint8 and sample[key].max() < 32  # not rendered as pixels
                self.family, self.image_key = "minigrid" if has_codes else "image", key
            else:
                sys.exit(f"Cannot read {space}. Wrap it, or run `pip install .` in this project's repository.")
        self.box_keys = {key for key in self.encoders if isinstance(entries[key], spaces.Box)}
        sizes = [len(encode(entries[key].sample())) for key, encode in self.encoders.items()]
        self.is_mission = np.repeat([isinstance(entries[key], MissionSpace) for key in self.encoders], sizes)
        self.success_rate: Tensor = nn.Buffer(torch.zeros(()))  # a moving average over about 2,000 episodes
        self.moments: Tensor = nn.Buffer(torch.zeros(3, size := sum(sizes), dtype=torch.float64))
        self.projection = np.random.default_rng(0).normal(0, 2 / math.sqrt(size or 1), (size, 4))

    def standardize(self, features: np.ndarray, update: bool) -> np.ndarray:
        count, mean, variance = self.moments.numpy()
        if update and self.training:
            batch_mean = features.sum(0) / len(features)
            batch_variance = np.square(features - batch_mean).sum(0) / len(features)
            count += 1
            variance += (batch_variance + np.square(batch_mean - mean) * (1 - 1 / count) - variance) / count
            mean += (batch_mean - mean) / count
        return (features - mean) / np.sqrt(variance + 1e-30)

    def read(self, obs: Any, update: bool = True) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Also returns the features as they are counted: continuous ones as a bin of a random 4D grid."""
        entries = get_entries(obs)
        columns: list = [
            entries[key].reshape(len(entries[key]), -1) if key in self.box_keys else list(map(encode, entries[key]))
            for key, encode in self.encoders.items()
        ]
        features = bins = np.concatenate(columns or [np.empty((len(entries[self.image_key]), 0))], 1, dtype=np.float64)
        if self.box_keys:
            features = self.standardize(features, update)
            bins = np.floor(features @ self.projection)
        if self.engine == "minigrid":  # until many episodes have earned a reward, the mission only adds noise
            features = features * np.where(self.is_mission, 0.1 + 4 * self.success_rate.item(), 1)
        if not self.image_key:
            return features.astype(np.float32), features[:, :0], bins
        image = entries[self.image_key]
        image = np.moveaxis(image, (-3, -2) if image.shape[-1] <= 4 else (-2, -1), (1, 2))
        return image.reshape(*image.shape[:3], -1), features, bins


class SyncVectorEnv(gym.vector.SyncVectorEnv):
    """The fallback for the package's make_vector_env."""

    def _add_info(self, *_: Any) -> Any:
        return {}  # Gymnasium cannot merge infos whose values vary in type

    def close_extras(self, **kwargs: Any) -> None:
        super().close_extras(**kwargs)
        with suppress(OSError):
            os.rmdir("_vizdoom")  # which ViZDoom creates in the working directory


class Envs:
    """Parallel environments, each with its episode's frame stack, length, return and visit counts."""

    def __init__(self, args: Args, seeds: list[int]) -> None:
        self.args, self.reader, self.count_key = args, ObservationReader(args), getattr(args, "count_key", "view")
        if self.count_key != "view" and self.reader.engine != "minigrid":
            sys.exit(f"Only MiniGrid has --count-key {self.count_key}. Use --count-key view.")
        env_fns = [partial(make_env, args.env_id, args.env_kwargs, args.env_wrappers)] * len(seeds)
        with exit_on_error(f"Cannot start {args.env_id}"):
            if HAS_PACKAGE:
                self.vector: Any = package_envs.make_vector_env(env_fns, args.threads)
            else:
                self.vector = SyncVectorEnv(env_fns, autoreset_mode="Disabled")
            frames, features, bins = self.reader.read(self.vector.reset(seed=seeds)[0])
        self.family, self.frame_shape, self.num_features = self.reader.family, frames.shape[1:], features.shape[1]
        self.num_actions, self.close = int(self.vector.single_action_space.n), self.vector.close
        self.obs = frames[:, None].repeat(args.frame_stack, axis=1)
        self.context = np.pad(features, [(0, 0), (0, self.num_actions + 2)]).astype(np.float32)
        self.lengths, self.returns = np.zeros(len(seeds), int), np.zeros(len(seeds))
        self.counts: list[dict] = [{} for _ in seeds]
        self.count_visits(frames, bins, range(len(seeds)))
        rollout_bytes = (self.obs.nbytes + self.context.nbytes) * args.num_steps
        if 6 * rollout_bytes > psutil.virtual_memory().available:  # an update holds about six copies
            self.close()
            sys.exit("A rollout does not fit in the free memory. Lower --num-envs or --num-steps.")

    def describe(self) -> str:
        unused = [key for key in get_entries(self.reader.env.observation_space) if key not in self.reader.keys]
        observation = f"{self.family} {self.frame_shape} and {self.num_features} features, unused keys {unused}"
        count_key = self.count_key + (" (not privileged)" if self.count_key == "view" else " (privileged)")
        return f"Observation: {observation}\nCount key: {count_key}\nVector class: {type(self.vector).__name__}"

    def count_visits(self, frames: np.ndarray, bins: np.ndarray, indices: Any) -> np.ndarray:
        """Counts a visit to the current state of each environment in `indices`, and returns N."""
        if self.reader.engine == "miniworld" and self.args.preset == "tuned":  # thumbnails: exact frames never repeat
            frames = np.array([Image.fromarray(frame[..., 0]).reduce(7) for frame in frames]) // 32
        if self.count_key == "view":
            has_image = self.family != "vector"
            keys: Any = {i: hash((has_image and frames[i].tobytes(), bins[i].tobytes())) for i in indices}
        elif self.count_key == "position":
            keys = [tuple(position) for position in self.vector.get_attr("agent_pos")]
        else:
            keys = self.vector.call("hash")
        for i in indices:
            if len(counts := self.counts[i]) > 100_000:  # bounds the memory of an episode that never ends
                counts.clear()
            counts[keys[i]] = counts.get(keys[i], 0) + 1
        return np.array([self.counts[i][keys[i]] for i in indices])

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns the fields of Rollout from `next_obs` on. Call `reset_finished` before the next step."""
        obs, reward, terminated, truncated, _ = self.vector.step(actions + self.vector.single_action_space.start)
        frames, features, bins = self.reader.read(obs)
        self.lengths, self.returns, self.done = self.lengths + 1, self.returns + reward, terminated | truncated
        visits = self.count_visits(frames, bins, range(len(actions)))
        self.obs = np.concatenate([self.obs[:, 1:], frames[:, None]], axis=1)
        one_hot = actions[:, None] == np.arange(self.num_actions)
        episode_time = np.log1p(self.lengths / 50)  # scaled to be of order 1, like the visit count below
        self.context = np.column_stack([features, one_hot, episode_time, 2 / np.sqrt(visits)]).astype(np.float32)
        valid = ~terminated | frames.any((1, 2, 3)) if self.family == "image" else np.ones_like(terminated)
        return self.obs, self.context, reward, terminated, truncated, visits, valid

    def reset_finished(self) -> list[tuple[float, int]]:
        """Starts a new episode wherever one has ended. Returns each old one's return and length."""
        finished = list(zip(self.returns[self.done].tolist(), self.lengths[self.done].tolist(), strict=True))
        if indices := np.flatnonzero(self.done).tolist():
            success_rate = self.reader.success_rate.numpy()
            for episode_return, _ in finished if self.reader.training else ():
                success_rate += 0.0005 * ((episode_return > 0) - success_rate)
            obs, _ = self.vector.reset(options={"reset_mask": self.done})
            frames, features, bins = self.reader.read(obs, update=False)
            self.obs, self.context = self.obs.copy(), self.context * ~self.done[:, None]  # the rollout has the old ones
            for i in indices:
                self.obs[i], self.context[i, : self.num_features] = frames[i], features[i]
                self.lengths[i], self.returns[i], self.counts[i] = 0, 0, {}
            self.count_visits(frames, bins, indices)
        return finished


def make_envs(args: Args, step: int = 0) -> Envs:
    """Seeds depend on `step`, so that a resumed run gets new layouts."""
    return Envs(args, np.random.SeedSequence([args.seed, step]).generate_state(args.num_envs).tolist())


# ---- The command line and the run directory
FORMAT_VERSION = 2
RANGES = {  # each applies to the flags whose names end in one of these
    (0, 1): ("gamma", "gae_lambda", "adareg_eps"),
    (0, 1e15): ("coef", "seed", "episode_norm"),
    (1e-12, 1): ("learning_rate", "clip_coef", "advantage_eps"),
    (1e-3, 1e9): ("max_grad_norm", "checkpoint_seconds", "ridge", "ratio"),
    (1, 256): ("frame_stack", "threads", "epochs"),
    (1, 4096): ("num_envs",),
    (1, 65_536): ("num_steps", "minibatches", "adareg_k"),
    (-1e15, 1e15): ("total_timesteps", "stop_at_return"),
}
FREE_ON_RESUME = {"stop_at_return", "exp_name", "run_dir", "resume", "checkpoint_seconds", "threads", "cuda", "track"}


def parse_args(argv: list[str] | None = None, args_class: Any = Args) -> Any:
    """Parses twice, since the flags that are given select the defaults of the others."""
    argv = sys.argv[1:] if argv is None else argv
    names = {re.sub(r"^--(no-)?|=.*", "", flag).replace("-", "_") for flag in argv if flag.startswith("--")}
    parsed, _ = tyro.cli(args_class, args=argv, add_help=False, return_unknown_args=True)
    given = {name: value for name, value in vars(parsed).items() if name in names}
    return tyro.cli(args_class, args=argv, default=args_class(**given))


def apply_defaults(args: Args, given: set[str]) -> None:
    path = Path(args.run_dir, "config.json")
    if args.resume and given <= FREE_ON_RESUME | {"total_timesteps"} and path.exists():
        with exit_on_error(f"{path} is damaged"):
            defaults = json.loads(path.read_bytes())
    else:
        reader = ObservationReader(args)
        engine = "" if reader.engine == "minigrid" else reader.engine  # rendered as pixels, MiniGrid is any image
        conditions = {args.preset, reader.family, engine, f"adareg={args.adareg}"}
        defaults = {**row for required, row in DEFAULTS if required <= conditions}
    vars(args).update({name: defaults[name] for name in defaults.keys() & vars(args).keys() - given})


def format_flag(name: str, value: Any) -> list[str]:
    flag = "--" + (f"no_{name}" if value is False else name).replace("_", "-")
    return [flag] if isinstance(value, bool) else [flag, *value] if isinstance(value, list) else [f"{flag}={value}"]


def check_args(args: Args) -> None:
    for field in fields(args):
        value, flag = getattr(args, field.name), "--" + field.name.replace("_", "-")
        value = np.asarray(str(value) if field.type is str else value).tolist()  # checkpoints hold only plain values
        setattr(args, field.name, value)
        if get_origin(field.type) is Literal and value not in get_args(field.type):
            sys.exit(f"{flag} is {value!r}. Choose one of {get_args(field.type)}.")
        for (low, high), suffixes in RANGES.items():
            if field.name.endswith(suffixes) and value is not None and not low <= value <= high:
                sys.exit(f"{flag} is {value}. Choose a value from {low:g} to {high:g}.")
    if args.resume and not args.run_dir:
        sys.exit("--resume needs --run-dir, the directory of the run to continue.")
    if args.track and not util.find_spec("wandb"):
        sys.exit("--track needs wandb: pip install wandb")
    size = args.num_envs * args.num_steps
    if size > args.total_timesteps or any(size % n for name, n in vars(args).items() if name.endswith("minibatches")):
        sys.exit(f"--num-envs × --num-steps, {size}, must fit --total-timesteps and divide into any minibatches.")


@contextmanager
def exit_on_error(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        sys.exit(f"{message}. {type(error).__name__}: {' '.join(str(error).split()):.300}")


def load_checkpoint(path: Path) -> dict[str, Any]:
    with exit_on_error(f"{path} is damaged or missing"), ZipFile(path) as archive:
        list(map(archive.read, archive.namelist()))  # verifies the checksums, which torch.load ignores
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if checkpoint["config"]["format_version"] < FORMAT_VERSION:
            sys.exit(f"{path} has an older format. Run `python -m benchmark migrate {path.parent}` first.")
    return checkpoint


class Run(ExitStack):
    """The run directory, and the process state that training changes, which the end of the `with` block restores."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns() // 1000}")
        self.args, self.directory = args, Path(args.run_dir or f"runs/{name}")
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.config: dict = asdict(args) | {"script": type(args).exp_name, "format_version": FORMAT_VERSION}
        self.state: dict = dict(step=0, seconds=0.0, returns=[], row_count=0, notes={}, id=os.urandom(8).hex())
        self.files, self.signal, self.window = self.list_files(), 0, max(100, 3 * args.num_envs)
        if self.files and not (args.resume and "config.json" in self.files):
            sys.exit(f"{self.directory} is in use. Give an empty --run-dir, or that of an earlier run with --resume.")
        if self.files.keys() & {"checkpoint.pt", "summary.json"}:
            self.state = load_checkpoint(self.directory / "checkpoint.pt")
            for name in ["script", *self.config]:
                old, new = self.state["config"].get(name), self.config[name]
                is_equal = json.loads(old) == json.loads(new) if name == "env_kwargs" else old == new
                if not (is_equal or name in FREE_ON_RESUME or (name == "total_timesteps" and new >= self.step)):
                    sys.exit(f"{self.directory} has {name} = {old!r:.80}, not {new!r:.80}. Resume with its settings.")
        self.notes = self.state["notes"]  # further entries of summary.json
        self.callback(torch.set_num_threads, torch.get_num_threads())
        self.callback(np.random.set_state, np.random.get_state())
        self.callback(random.setstate, random.getstate())
        self.enter_context(torch.random.fork_rng([self.device] if self.device.type == "cuda" else []))
        torch.set_num_threads(args.threads)
        for set_seed in (torch.manual_seed, np.random.seed, random.seed):
            set_seed(int(np.random.SeedSequence([args.seed, self.step], spawn_key=[1]).generate_state(1)[0]))

    step = property(lambda self: self.state["step"])

    def list_files(self) -> dict[str, int]:
        return {path.name: path.stat().st_mtime_ns for path in self.directory.glob("[!.]*")}

    def start(self, parts: dict[str, Any], init_from: dict[str, str], columns: list[str], description: str) -> None:
        """Loads `parts`, which checkpoints hold, from the checkpoint or the runs in `init_from`, and opens the logs."""
        optimizers = {f"{name}_optimizer": part.optimizer for name, part in parts.items() if hasattr(part, "optimizer")}
        self.parts = parts | optimizers
        for name, part in self.parts.items():
            if source := self.directory if name in self.state else init_from.get(name):
                state = self.state if name in self.state else load_checkpoint(Path(source, "checkpoint.pt"))
                with exit_on_error(f"The {name} of {source} does not fit these settings"):
                    part.load_state_dict(state[name])
        for number in (signal.SIGINT, signal.SIGTERM):  # either stops the run after the current rollout
            with suppress(ValueError):  # only the main thread can handle signals
                self.callback(signal.signal, number, signal.signal(number, lambda n, _: setattr(self, "signal", n)))
        with exit_on_error(f"Cannot lock {self.directory}, which another process may be writing"):
            self.enter_context(FileLock(self.directory / ".lock", blocking=False))
        if self.list_files() != self.files:
            sys.exit(f"Another process has written {self.directory}. Choose another --run-dir.")
        rows = self.read_rows(len(header := ["step", "seconds", "return", "length", *columns]))
        libraries = sorted({"torch", "numpy", "gymnasium", "minigrid", "vizdoom", "miniworld"} & sys.modules.keys())
        versions = {name: metadata.version(name) for name in libraries}
        command = [f"{self.config['script']}.py", *(*format_flag(*item) for item in asdict(self.args).items())]
        self.write("config.json", json.dumps(self.config | {"command": command, "versions": versions}, indent=2))
        self.write("script.py", Path(getattr(sys.modules[self.args.__module__], "__file__", __file__)).read_bytes())
        self.write("episodes.csv", "".join(",".join(row) + "\n" for row in [header, *rows]))
        self.csv = self.enter_context((self.directory / "episodes.csv").open("a"))
        self.writer = self.enter_context(SummaryWriter(str(self.directory), purge_step=self.step + 1))
        if self.args.track:
            group = os.environ.get("WANDB_RUN_GROUP", f"{self.args.env_id}__{self.args.exp_name}")
            identity: Any = dict(id=self.state["id"], name=str(self.directory), group=group, resume="allow")
            self.tracker = wandb.init(dir=self.directory, config=self.config, **identity)
            self.callback(self.close_tracker)
        self.start_time = time.monotonic() - self.state["seconds"]
        gc.freeze()  # otherwise each full garbage collection scans all of torch
        self.callback(gc.unfreeze)
        self.push(self.save_on_error)
        self.save()
        print(f"{description}\nDevice: {self.device}")

    def read_rows(self, column_count: int) -> list[list[str]]:
        """The rows of episodes.csv up to the checkpoint, even if an editor has saved the file again."""
        path = self.directory / "episodes.csv"
        rows = list(csv.reader(path.read_text("utf-8-sig").splitlines())) if self.state["row_count"] else []
        rows = [row for row in rows if len(row) == column_count and row[0].isdigit() and int(row[0]) <= self.step]
        if len(rows) != self.state["row_count"]:
            sys.exit(f"{path} has lost or changed rows. Restore it, or choose another --run-dir.")
        return rows

    def close_tracker(self) -> None:
        with suppress(ConnectionError):  # a signal may have stopped wandb's service too
            wandb.teardown() if self.signal else self.tracker.finish()

    def save_on_error(self, error_type: Any, *_: Any) -> None:
        if error_type and issubclass(error_type, Exception):
            self.finish() if self.signal else self.save()  # a signal may have reached the engines too

    def summarize(self) -> dict[str, Any]:
        returns, seconds, target = self.state["returns"], self.state["seconds"], self.args.stop_at_return
        mean_return: Any = sum(returns) / len(returns) if returns else None
        solved = target is not None and len(returns) == self.window and mean_return >= target
        timing = {"steps": self.step, "seconds": seconds, "steps_per_second": self.step / (seconds or 1)}
        finished = solved or self.step >= self.args.total_timesteps
        return {**timing, "mean_return": mean_return, "finished": finished, **self.notes}

    def is_finished(self) -> bool:
        return bool(self.signal) or self.summarize()["finished"]

    def log(self, steps: int, episodes: list[tuple], scalars: dict[str, Any]) -> None:
        """An episode is its step within these `steps`, its return, its length, and any further column."""
        scalars = {tag: torch.as_tensor(value).double().mean().item() for tag, value in scalars.items()}
        if tags := [tag for tag, value in scalars.items() if not math.isfinite(value)]:
            sys.exit(f"{tags[0]} is not finite: check the environment and the learning rate.")
        previous, seconds = self.state["seconds"], time.monotonic() - self.start_time
        for step, *row in episodes:
            print(self.step + step, f"{seconds:.3f}", *row, sep=",", file=self.csv, flush=True)
        self.state["returns"] = (self.state["returns"] + [episode[1] for episode in episodes])[-self.window :]
        self.state |= dict(step=self.step + steps, seconds=seconds, row_count=self.state["row_count"] + len(episodes))
        if episodes:
            scalars["charts/episodic_return"], scalars["charts/episodic_length"] = np.mean(episodes, axis=0)[1:3]
        scalars["charts/SPS"] = self.step / seconds
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, value, self.step)
        if self.args.track and not self.signal:
            with suppress(ConnectionError):
                self.tracker.log(scalars, step=self.step)
        if seconds // 5 > previous // 5:
            print(self.format_status(), flush=True)
        if seconds // self.args.checkpoint_seconds > previous // self.args.checkpoint_seconds:
            self.save()

    def format_status(self) -> str:
        summary = self.summarize()
        scores = [f"{key} {summary[key]:.3f}" for key in ("mean_return", *self.notes) if type(summary[key]) is float]
        timing = "{steps:,} steps in {seconds:.0f} s ({steps_per_second:,.0f}/s)".format(**summary)
        return ", ".join([timing, *scores]).replace("_", " ")

    def finish(self) -> dict[str, Any]:
        self.save()
        print(f"{'Interrupted' if self.signal else 'Finished'}: {self.format_status()}. Results: {self.directory}")
        if self.notes.get("rewarded") is False and not self.signal:
            print("No step earned a positive reward. If one should have, try more steps, or another --int-coef.")
        return sys.exit(128 + self.signal) if self.signal else self.summarize()

    def save(self) -> None:
        os.fsync(self.csv.fileno())
        checkpoint = self.state | {name: part.state_dict() for name, part in self.parts.items()}
        if inputs := self.state.get("probe_inputs"):  # `evaluate` refuses code that does not reproduce these outputs
            checkpoint["probe_outputs"] = self.parts["agent"](*(tensor.to(self.device) for tensor in inputs))
        torch.save(checkpoint | {"config": self.config}, data := BytesIO())
        self.write("checkpoint.pt", data.getvalue())
        self.write("summary.json", json.dumps(self.summarize(), indent=2))

    def write(self, name: str, content: str | bytes) -> None:
        """Replaces a file atomically, so that a crash leaves the old one or the new one."""
        with (self.directory / f".{name}.tmp").open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, self.directory / name)


def main() -> None:
    sys.path.append(os.getcwd())  # so that module:Id finds a module in the working directory
    try:
        train(parse_args())
    except KeyboardInterrupt:  # before the run has started
        sys.exit(128 + signal.SIGINT)
    except OSError as error:
        sys.exit(f"The run cannot continue. {type(error).__name__}: {error}")


if __name__ == "__main__":
    main()

"""A3C that explores a 3D maze from pixels, with no reward, using an episodic memory (Ruan et al., 2021).

A temporal-correlation (TC) network learns whether two frames are within k steps of each other. The memory stores each
frame of an episode that is far from all its entries. With m the entry most similar to a frame, and c that similarity
(by default relative to the frame's similarity to itself):

    if 1 − c > threshold:   store the frame, with n = 1;   r = α + β (1 − c)
    otherwise:              n(m) += 1;                     r = α / √n(m)

Worker processes act, compute r with a `Memory`, and update a shared agent. They send their frames to the parent, whose
`Bonus` trains the TC-network: first on random walks in a training maze, then on the agent's episodes. The equations
are reconstructed from the paper's prose, and the mazes are rebuilt on MiniWorld in place of DeepMind Lab.

    python a3c_tcmemory.py --env-id TCMaze-2-v0 --run-dir runs/first
    python a3c_tcmemory.py --maze-file my_maze.txt --tc-from runs/first --init-from runs/first
    python a3c_tcmemory.py --env-id TCMaze-3-v0 --preset paper --run-dir runs/mine --resume
"""

import csv
import gc
import json
import math
import multiprocessing
import os
import pkgutil
import random
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, fields, replace
from importlib import metadata, util
from io import BytesIO
from itertools import pairwise
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args, get_origin
from zipfile import ZipFile
lazy import fcntl

if __name__ in ("__main__", Path(sys.argv[0]).name):  # run as a file, or as the installed command
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during start-up exits without a traceback

import gymnasium as gym
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock
from PIL import Image
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
lazy import wandb
lazy from adareg_benchmark import envs as package_envs  # optional: the mazes, and MiniWorld


@dataclass
class Args:
    """Train A3C on the bonus of a temporal-correlation memory. The defaults shown follow --preset."""

    alpha: float = 0.3  # α, the weight of the count bonus
    beta: float = 0.7  # β, the weight of the distance bonus
    novelty_threshold: float = 0.18  # a frame is stored if 1 − c exceeds this
    relative: bool = True  # divide a frame's similarities by its similarity to itself
    memory_size: int = 200  # once a memory is full, a new entry replaces a random one
    tc_k: int = 4  # k: frames at most this many steps apart are near
    tc_gap: int = 5  # M: frames at least M·k steps apart are far
    tc_pretrain_steps: float = 5e4  # of random walks in the training maze; they count towards --total-timesteps
    tc_interval: int = 320  # steps between the TC-network's updates
    tc_learning_rate: float = 4e-3  # Adam's
    tc_width: int = 8  # channels in the first stage of the ResNet-18
    comparator_width: int = 32  # units in each of the comparator's four layers
    tc_from: str = ""  # a run directory whose TC-network replaces pre-training
    init_from: str = ""  # a run directory whose agent to start from
    ext_coef: float = 0.0  # weight of the environment's reward

    env_id: str = "TCMaze-2-v0"  # TCMaze-{Train,1,2,3}-v0, or module:Id for your own, with RGB frames
    env_kwargs: str = "{}"  # JSON passed to the environment
    env_wrappers: Sequence[str] = ()  # each module:Class, applied in order
    maze_file: str = ""  # a text map that replaces the maze's own: # is wall, and . or a space is floor
    maze_text: str = ""  # the map itself; by default the content of --maze-file
    resolution: int = 24  # the side of a frame, in pixels
    preset: Literal["tuned", "paper"] = "tuned"  # selects the defaults of the other flags; `tuned` adds a LayerNorm
    seed: int = 1  # different seeds share no random stream
    total_timesteps: float = 1e6  # agent decisions, summed over environments
    stop_at_return: float | None = None  # stop once the last max(100, 3 × --num-envs) episodes average this

    num_workers: int = min(8, torch.get_num_threads())  # processes that act and update the shared weights
    num_envs: int = 32  # environments, divided among the workers
    num_steps: int = 10  # n of the n-step return
    width: int = 64  # units in the agent's hidden layer and LSTM
    learning_rate: float = 2e-3  # RMSProp's
    rmsprop_eps: float = 1e-8  # inside the square root
    gamma: float = 0.95  # discount
    ent_coef: float = 0.001  # weight of the policy's entropy
    vf_coef: float = 0.5  # weight of the critic's loss
    max_grad_norm: float = 40.0  # the gradient is clipped to this norm

    exp_name: str = Path(__file__).stem  # part of the default run directory's name
    run_dir: str = ""  # by default runs/{env_id}__{exp_name}__{seed}__{time}
    resume: bool = False  # continue from the checkpoint in --run-dir, or start there if it has none
    checkpoint_seconds: float = 60.0  # time between checkpoints
    threads: int = 1  # torch threads of the parent; a worker has one
    cuda: bool = False  # train the TC-network on a GPU if there is one
    track: bool = False  # mirror TensorBoard to Weights & Biases

    def __new__(cls, **given: Any) -> Self:
        args = super().__new__(cls)
        vars(args)["given"] = set(given)  # PAPER applies only to the other fields
        return args

    def __post_init__(self) -> None:
        apply_defaults(self, vars(self).pop("given"), lambda: PAPER if self.preset == "paper" else {})


PAPER: dict[str, Any] = {  # the paper's settings, and our choices where it gives none
    **dict(resolution=84, tc_width=64, comparator_width=512, width=256, num_workers=8, num_envs=8, cuda=True),
    **dict(tc_pretrain_steps=2.5e6, tc_interval=64, tc_learning_rate=1e-4, total_timesteps=1e7),
    **dict(learning_rate=7e-4, rmsprop_eps=0.1, gamma=0.99, ent_coef=2e-3, num_steps=20),
    **dict(novelty_threshold=0.5, relative=False),
}


class Memory:
    """The episodic memories of one worker's environments, and the reward r that they define."""

    def __init__(self, args: Args, network: TCNetwork, env_count: int) -> None:
        self.args, self.network = args, network
        self.entries = torch.zeros(env_count, args.memory_size, args.comparator_width)
        self.counts = torch.zeros(env_count, args.memory_size)  # n(m), or 0 for an empty slot
        self.stored = torch.zeros(env_count, dtype=torch.bool)  # whether the latest frame was stored
        # An episode uses one frozen snapshot of the network throughout, so that its entries stay comparable.
        self.snapshots: dict[TCNetwork, np.ndarray] = {}  # for each one, a mask of the environments that use it

    def start_episodes(self, is_new: np.ndarray, frames: Tensor) -> None:
        """Clears the memories where `is_new`, and stores each first frame, with no reward."""
        remaining = {snapshot: mask & ~is_new for snapshot, mask in self.snapshots.items()}
        self.snapshots = {snapshot: mask for snapshot, mask in remaining.items() if mask.any()}
        # Each snapshot costs a forward pass at every step, so while two are in use, an episode takes the newer.
        snapshot = self.network.make_frozen_copy() if len(self.snapshots) < 2 else list(self.snapshots)[-1]
        self.snapshots[snapshot] = self.snapshots.get(snapshot, is_new) | is_new
        self.entries[is_new, 0] = snapshot.as_entry(snapshot.embed(frames[is_new]))
        self.counts[is_new] = 0
        self.counts[is_new, 0] = 1

    def reward(self, frames: Tensor, actions: Tensor, next_frames: Tensor) -> Tensor:
        """Compares each next frame with all entries of its memory. `frames` and `actions` are unused here."""
        slot_count = int(self.counts.count_nonzero(1).max())
        similarity = torch.empty(len(next_frames), slot_count)
        new_entry = torch.empty_like(self.entries[:, 0])
        for snapshot, mask in self.snapshots.items():
            rows = slice(None) if mask.all() else mask  # a slice avoids copying the entries
            embedding = snapshot.embed(next_frames[rows])
            new_entry[rows] = snapshot.as_entry(embedding)
            entries = torch.cat([new_entry[rows, None], self.entries[rows, :slot_count]], 1)
            to_self, to_memory = snapshot.compare(entries, embedding[:, None]).sigmoid().split([1, slot_count], 1)
            # Where the network is uncertain, a frame is far even from itself, and would be rewarded at every visit.
            similarity[rows] = (to_memory / to_self).clamp(max=1) if self.args.relative else to_memory
        return self.record_visit(similarity.masked_fill(self.counts[:, :slot_count] == 0, -1), new_entry)

    def record_visit(self, similarity: Tensor, new_entry: Tensor) -> Tensor:
        """The two equations above. `similarity` is [envs, slots]."""
        c, nearest_slot = similarity.max(1)  # the first of several maxima
        self.stored = 1 - c > self.args.novelty_threshold
        size = self.counts.count_nonzero(1)
        new_slot = torch.where(size < self.args.memory_size, size, torch.randint_like(size, self.args.memory_size))
        rows, slot = torch.arange(len(c)), torch.where(self.stored, new_slot, nearest_slot)
        self.entries[self.stored, slot[self.stored]] = new_entry[self.stored]
        n = torch.where(self.stored, 1, self.counts[rows, slot] + 1)
        self.counts[rows, slot] = n
        return self.args.alpha / n.sqrt() + self.args.beta * (1 - c) * self.stored

    def get_metrics(self) -> dict[str, Tensor]:
        return {"intrinsic/stored_share": self.stored}


class TCNetwork(nn.Module):
    """Predicts whether two frames are near in time: a ResNet-18 embeds each, and a comparator classifies the pair."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        size, width = 8 * args.tc_width, args.comparator_width
        self.resnet = make_resnet18(args.tc_width)
        # The first layer on a pair is W[a; b] = as_entry(a) + as_query(b), so a memory stores as_entry(a).
        self.as_entry = nn.Linear(size, width, bias=False)
        self.as_query = nn.Linear(size, width)
        self.comparator = make_comparator(width)
        self.as_query.weight.data = -self.as_entry.weight.data  # so the sum starts as the embeddings' difference

    def embed(self, frames: Tensor) -> Tensor:
        return self.resnet(to_images(frames))

    def compare(self, entry: Tensor, embedding: Tensor) -> Tensor:
        """The logit of being near. Its sigmoid is the similarity."""
        hidden = entry + self.as_query(embedding)
        return self.comparator(hidden.flatten(0, -2)).view(hidden.shape[:-1])

    def forward(self, frames: Tensor) -> Tensor:
        """From two lists of frames for each episode, [episodes, 2, n, ...], to the logits of all n × n pairs."""
        first, second = self.embed(frames.flatten(0, 2)).unflatten(0, frames.shape[:3]).unbind(1)
        return self.compare(self.as_entry(first)[:, :, None], second[:, None])

    def make_frozen_copy(self) -> Self:
        return fold_batch_norms(deepcopy(self).eval().requires_grad_(False))


class Bonus:
    """The parent's part of the method: it trains the TC-network on the frames that the workers send."""

    reward_model_class = Memory  # the workers' part
    EPISODE_COUNT, PAIR_COUNT = 4, 16  # a batch has this many episodes, and near pairs from each

    def __init__(self, args: Args, num_actions: int, device: torch.device) -> None:
        self.args, self.device = args, device
        self.network = TCNetwork(args).to(device)
        self.optimizer = torch.optim.Adam(self.network.parameters(), args.tc_learning_rate, fused=True)
        self.ring = FrameRing(args)
        self.is_held_out = np.arange(args.num_envs) % 8 == 0  # excluded from TC training, to measure its accuracy
        self.rng = np.random.default_rng(torch.initial_seed())
        self.pending_steps = self.update_count = 0

    def sample_pairs(self, env_mask: np.ndarray, episode_count: int) -> list[Tensor]:
        """Returns near pairs of frames as [episodes, 2, n, ...], and the labels `near` and `far` as [episodes, n, n].

        The labels cover each first frame with each second frame, which gives far pairs at no further embedding.
        """
        k, frames, gaps = self.args.tc_k, [], []
        for env_index, slots in self.ring.sample_episodes(env_mask, episode_count, self.rng):
            first = self.rng.integers(max(1, len(slots) - k), size=self.PAIR_COUNT)
            second = np.minimum(first + self.rng.integers(1, k + 1, self.PAIR_COUNT), len(slots) - 1)
            pairs = self.rng.permuted([first, second], axis=0)  # either frame may be the earlier one
            frames.append(self.ring.frames[env_index, slots[pairs]])
            gaps.append(abs(pairs[0, :, None] - pairs[1]))
        gap = torch.as_tensor(np.array(gaps), device=self.device)
        near, far = (gap > 0) & (gap <= k), gap >= self.args.tc_gap * k
        return [torch.as_tensor(np.array(frames), device=self.device), near, far]

    def update(self, unroll: Unroll) -> dict[str, Any]:
        """Takes one gradient step for every --tc-interval frames. Returns scalars to log if it took any."""
        self.ring.add(unroll)
        due_count, self.pending_steps = divmod(self.pending_steps + unroll.t.size, self.args.tc_interval)
        scalars = {}
        for _ in range(due_count if self.ring.has_far_pairs(~self.is_held_out) else 0):
            frames, near, far = self.sample_pairs(~self.is_held_out, self.EPISODE_COUNT)
            logits = self.network(frames)
            loss = average_by_label(F.softplus(-logits), near, F.softplus(logits), far)  # binary cross-entropy
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.update_count += 1
            scalars["losses/tc_loss"] = loss
            if self.update_count % 100 == 0 and self.ring.has_far_pairs(self.is_held_out):
                scalars["charts/tc_accuracy"] = self.measure_accuracy(self.is_held_out)
        return scalars

    def measure_accuracy(self, env_mask: np.ndarray) -> Tensor:
        frames, near, far = self.sample_pairs(env_mask, 64)
        network = self.network.make_frozen_copy()
        logits = torch.cat([network(batch) for batch in frames.split(self.EPISODE_COUNT)])
        return average_by_label(logits > 0, near, logits <= 0, far)


def average_by_label(if_near: Tensor, near: Tensor, if_far: Tensor, far: Tensor) -> Tensor:
    """A mean in which the two labels have equal weight."""
    return ((if_near * near).sum() / near.sum().clamp(min=1) + (if_far * far).sum() / far.sum().clamp(min=1)) / 2


# ---- A3C and the training loop
class Actor:
    """Plays the agent in one worker's environments. Neither it nor its reward sees the true position."""

    def __init__(self, args: Args, envs: Envs, agent: nn.Module, reward_model: Any) -> None:
        self.args, self.envs, self.agent, self.reward_model = args, envs, agent, reward_model
        self.context = torch.zeros(len(envs.t), envs.num_actions + 1)  # the last action, one-hot, and the last reward
        self.state: Any = (torch.zeros(1, len(envs.t), args.width),) * 2  # the LSTM's

    @torch.no_grad()
    def start_episodes(self) -> None:
        self.envs.reset_finished()
        if (is_new := self.envs.t == 0).any():
            self.reward_model.start_episodes(is_new, torch.as_tensor(self.envs.frames))
            is_ongoing = torch.as_tensor(~is_new)[:, None]
            self.context = self.context * is_ongoing
            self.state = tuple(part * is_ongoing for part in self.state)

    @torch.no_grad()
    def step(self, greedy: bool = False) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        frames, context = torch.as_tensor(self.envs.frames), self.context
        log_probs, _, self.state = self.agent(frames[None], context[None], self.state)
        actions = log_probs[0].argmax(-1) if greedy else log_probs[0].exp().multinomial(1)[:, 0]
        extrinsic_rewards = self.args.ext_coef * torch.as_tensor(self.envs.step(actions.numpy()))
        rewards = self.reward_model.reward(frames, actions, torch.as_tensor(self.envs.frames)) + extrinsic_rewards
        self.context = torch.cat([F.one_hot(actions, self.envs.num_actions), rewards[:, None]], 1)
        return frames, context, actions, rewards


def compute_returns(rewards: Tensor, last_value: Tensor, gamma: float) -> Tensor:
    """n-step returns, as [steps, envs]."""
    returns = torch.cat([rewards, last_value[None]])
    for t in reversed(range(len(rewards))):
        returns[t] += gamma * returns[t + 1]
    return returns[:-1]


def collect_unroll(actor: Actor, env_indices: np.ndarray) -> tuple[Tensor, Unroll]:
    """Acts for --num-steps, or until any episode ends. Returns A3C's loss, and the message for the parent."""
    args, envs = actor.args, actor.envs
    actor.start_episodes()
    first_state, first_t = actor.state, envs.t
    steps, metrics = list[tuple](), list[dict]()
    while len(steps) < args.num_steps and not envs.done.any():
        steps.append(actor.step())
        metrics.append(actor.reward_model.get_metrics())
    frames, context, actions, rewards = map(torch.stack, zip(*steps, strict=True))

    # A second pass, with gradients. It includes the next frame, whose value is bootstrapped except at a termination.
    inputs = torch.cat([frames, torch.as_tensor(envs.frames)[None]]), torch.cat([context, actor.context[None]])
    log_probs, values, _ = actor.agent(*inputs, first_state)
    returns = compute_returns(rewards, values[-1].detach() * torch.as_tensor(~envs.terminated), args.gamma)
    advantages, log_probs = returns - values[:-1], log_probs[:-1]
    policy_loss = -(advantages.detach() * log_probs.gather(-1, actions[..., None]).squeeze(-1)).mean()
    value_loss = advantages.square().mean()
    entropy = -(log_probs.exp() * log_probs).sum(-1).mean()
    loss = len(steps) * (policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy)  # summed over time

    logged = {"losses/policy_loss": policy_loss, "losses/value_loss": value_loss, "losses/entropy": entropy}
    logged |= {"charts/reward_mean": rewards} | {tag: torch.stack([row[tag] for row in metrics]) for tag in metrics[0]}
    scalars = {tag: tensor.float().mean().item() for tag, tensor in logged.items()}
    t = first_t + np.arange(len(steps))[:, None]
    return loss, Unroll(env_indices, frames.numpy(), t, actions.numpy(), envs.get_finished_episodes(), scalars)


def run_a3c(args: Args, env_indices: np.ndarray, shared: Shared, open_envs: Callable) -> Iterator[Unroll]:
    """A worker's loop. The parent receives what it yields."""
    if shared.step < args.tc_pretrain_steps:
        with open_envs(replace(args, **TRAINING_MAZE), "pre-training") as envs:
            while shared.step < args.tc_pretrain_steps:
                yield collect_random_walk(envs, env_indices, args.num_steps)
    with open_envs(args, "episodes") as envs:
        agent = deepcopy(shared.agent)
        actor = Actor(args, envs, agent, shared.reward_model_class(args, shared.network, len(env_indices)))
        while True:
            agent.load_state_dict(shared.agent.state_dict())
            loss, unroll = collect_unroll(actor, env_indices)
            shared.optimizer.step(torch.autograd.grad(loss, list(agent.parameters())))
            yield unroll


def train(args: Args, bonus_class: Any = Bonus) -> dict[str, Any]:
    """The parent's loop: it trains the bonus and writes the run directory. Returns the content of summary.json."""
    args = resolve_args(args)
    with Run(args) as run, make_env(args) as env:
        agent = Agent(args, int(env.action_space.n))  # the copy for checkpoints, which no worker changes
        bonus = bonus_class(args, int(env.action_space.n), run.device)
        optimizer = SharedRMSProp(args, shared_agent := deepcopy(agent))
        parts = dict(agent=agent.to(run.device), agent_optimizer=optimizer)
        start_run(run, env, parts | dict(bonus=bonus.network, bonus_optimizer=bonus.optimizer))
        shared_agent.load_state_dict(agent.state_dict())
        network, step = deepcopy(bonus.network).cpu().share_memory(), torch.tensor(run.step).share_memory_()

        with Workers(args, Shared(shared_agent, optimizer, network, step, bonus.reward_model_class)) as workers:
            for unroll in workers.receive_until(run.is_finished):
                if scalars := bonus.update(unroll):
                    network.load_state_dict(bonus.network.state_dict())
                agent.load_state_dict(shared_agent.state_dict())
                episodes = [(unroll.t.size, *episode) for episode in unroll.episodes]
                log_progress(run, unroll.t.size, episodes, scalars | unroll.scalars)
                step.fill_(run.step)
        return run.finish()


# ---- Data that the processes exchange
class Unroll(NamedTuple):
    """A worker's message to the parent. `frames`, `t` and `actions` are [steps, envs, ...]."""

    env_indices: np.ndarray  # among all environments of the run
    frames: np.ndarray
    t: np.ndarray  # 0 for the first frame of an episode
    actions: np.ndarray
    episodes: list[tuple[float, ...]]
    scalars: dict[str, float]


class FrameRing:
    """The latest frames of each environment, each with its step `t` in its episode."""

    CAPACITY = 50_000  # frames of all environments

    def __init__(self, args: Args) -> None:
        self.far_gap = args.tc_gap * args.tc_k
        self.length = max(self.CAPACITY // args.num_envs, 4 * self.far_gap)
        shape = (args.num_envs, self.length, args.resolution, args.resolution, 3)
        check_memory(math.prod(shape), "The frame ring", "--resolution, --num-envs, --tc-k or --tc-gap")
        self.frames = np.zeros(shape, np.uint8)
        self.t = np.zeros(shape[:2], int)
        self.frame_counts = np.zeros(args.num_envs, int)  # including the frames that have been overwritten

    def add(self, unroll: Unroll) -> None:
        slots = (self.frame_counts[unroll.env_indices] + np.arange(len(unroll.t))[:, None]) % self.length
        self.frames[unroll.env_indices, slots] = unroll.frames
        self.t[unroll.env_indices, slots] = unroll.t
        self.frame_counts[unroll.env_indices] += len(unroll.t)

    def has_far_pairs(self, env_mask: np.ndarray) -> bool:
        return bool((self.t[env_mask] >= self.far_gap).any())

    def sample_episodes(self, env_mask: np.ndarray, count: int, rng: np.random.Generator) -> Iterator[tuple]:
        """Yields an environment's index, and the slots of one of its episodes that lasted `far_gap`, in order."""
        for env_index, slot in rng.choice(np.argwhere((self.t >= self.far_gap) & env_mask[:, None]), count):
            slots = (self.frame_counts[env_index] + np.arange(self.length)) % self.length  # oldest first
            episode_starts = np.arange(self.length) - self.t[env_index, slots]
            yield env_index, slots[episode_starts == episode_starts[slots == slot]]


class SharedRMSProp:
    """RMSProp on shared weights, with shared statistics. Workers call `step` concurrently, with no lock."""

    def __init__(self, args: Args, agent: nn.Module) -> None:
        self.args = args
        self.weights = [weight.data for weight in agent.share_memory().parameters()]
        self.squares = torch.zeros(sum(weight.numel() for weight in self.weights)).share_memory_()
        self.count = torch.tensor(0).share_memory_()

    def step(self, gradients: Sequence[Tensor]) -> None:
        gradient = torch.cat([part.flatten() for part in gradients])
        if not math.isfinite(norm := float(gradient.norm())):
            sys.exit("A gradient is not finite: check the environment and the learning rate.")
        gradient *= self.args.max_grad_norm / max(norm, self.args.max_grad_norm)
        # The decay is 0.99. A plain mean over the first 100 steps corrects the bias towards the initial 0.
        self.squares.lerp_(gradient.square(), max(0.01, 1 / int(self.count.add_(1))))
        change = self.args.learning_rate * gradient / (self.squares + self.args.rmsprop_eps).sqrt()
        for weight, part in zip(self.weights, change.split([weight.numel() for weight in self.weights]), strict=True):
            weight -= part.view_as(weight)

    def state_dict(self) -> dict[str, Tensor]:
        return {"squares": self.squares.clone(), "count": self.count.clone()}  # a save must not see a later update

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.squares.copy_(state["squares"])
        self.count.copy_(state["count"])


class Shared(NamedTuple):
    agent: Agent
    optimizer: SharedRMSProp
    network: nn.Module  # the bonus's
    step: Tensor  # of the run
    reward_model_class: Any


# ---- Networks
class Agent(nn.Module):
    """The policy and the critic, as heads of one LSTM."""

    def __init__(self, args: Args, num_actions: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, 16, 8, 4, 2), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU())
        size = self.encoder(torch.zeros(3, args.resolution, args.resolution)).numel()
        norm = nn.LayerNorm(args.width) if args.preset == "tuned" else nn.Identity()
        self.encoder.extend([nn.Flatten(), nn.Linear(size, args.width), norm, nn.ReLU()])
        self.lstm = nn.LSTM(args.width + num_actions + 1, args.width)
        self.policy = nn.Linear(args.width, num_actions)
        self.value = nn.Linear(args.width, 1)

    def forward(self, frames: Tensor, context: Tensor, state: Any = None) -> tuple[Tensor, Tensor, Any]:
        """Log-probabilities and values, as [steps, envs, ...], and the LSTM's next state."""
        features = self.encoder(to_images(frames.flatten(0, 1))).unflatten(0, frames.shape[:2])
        hidden, state = self.lstm(torch.cat([features, context], -1), state)
        return self.policy(hidden).log_softmax(-1), self.value(hidden).squeeze(-1), state


def to_images(frames: Tensor) -> Tensor:
    """From bytes as [count, height, width, 3] to centred floats as [count, 3, height, width]."""
    return frames.permute(0, 3, 1, 2).float().div_(64).sub_(2)


def make_comparator(width: int) -> nn.Sequential:
    """Initialised to decrease with the size of its input, since a random start is slow to learn a distance."""
    comparator = nn.Sequential(nn.BatchNorm1d(width), nn.ReLU(inplace=True))
    for _ in range(3):
        layer = nn.Linear(width, width)
        nn.init.eye_(layer.weight)
        comparator.extend([NormedLayer(layer, nn.BatchNorm1d(width)), nn.ReLU(inplace=True)])
    head = nn.Linear(width, 1)
    nn.init.constant_(head.weight, -4 / width)
    nn.init.constant_(head.bias, 1.6)  # cancels the weights on average, as a normalised ReLU's mean is 0.4
    return comparator.append(head)


def make_resnet18(width: int) -> nn.Module:
    """He et al. (2016), without the classifier. It outputs 8 × `width` features."""
    blocks = [ResidualBlock(width * a, width * b) for a, b in pairwise([1, 1, 1, 2, 2, 4, 4, 8, 8])]
    stem = make_convolution(3, width, 7, 2), nn.MaxPool2d(3, 2, 1), nn.ReLU()
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def make_convolution(inputs: int, outputs: int, kernel: int, stride: int) -> NormedLayer:
    return NormedLayer(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = make_convolution(inputs, outputs, 3, outputs // inputs)
        self.second = make_convolution(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if inputs == outputs else make_convolution(inputs, outputs, 1, 2)
        nn.init.zeros_(self.second.get_parameter("1.weight"))  # each block starts as its shortcut

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()


class NormedLayer(nn.Sequential):
    """A layer and its batch norm."""


def fold_batch_norms[Network: nn.Module](network: Network) -> Network:
    """Merges each batch norm into its layer, which makes a frozen network faster."""
    pairs: list[Any] = [module for module in network.modules() if isinstance(module, NormedLayer)]
    for pair in pairs:
        if isinstance(pair[0], nn.Linear):
            pair[0] = nn.utils.fuse_linear_bn_eval(pair[0], pair.pop(1))
        else:
            pair[0] = FrozenConv(nn.utils.fuse_conv_bn_eval(pair[0], pair.pop(1)))
    return network


class FrozenConv(nn.Module):
    """On an input of a few hundred numbers a convolution is nearly all overhead, so it runs as a matrix product."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv, self.matrix = conv, torch.empty(0)

    def forward(self, x: Tensor) -> Tensor:
        if (size := math.prod(x.shape[1:])) > 300:
            return self.conv(x)
        if not len(self.matrix):
            self.offset = self.conv(torch.zeros_like(x[:1])).contiguous()
            self.matrix = (self.conv(torch.eye(size).to(x).view(size, *x.shape[1:])) - self.offset).flatten(1)
        return torch.addmm(self.offset.flatten(), x.flatten(1), self.matrix).view(-1, *self.offset.shape[1:])


# ---- Environments
HAS_PACKAGE = util.find_spec("adareg_benchmark") is not None
TRAINING_MAZE: dict[str, Any] = dict(env_id="TCMaze-Train-v0", env_kwargs="{}", env_wrappers=(), maze_text="")


def is_maze(env: gym.Env) -> bool:
    return HAS_PACKAGE and package_envs.mazes.is_maze(env)


def make_raw_env(args: Any) -> Any:
    if not HAS_PACKAGE and re.search("TCMaze|MiniWorld", args.env_id):
        remedy = "Run `pip install .` in its repository, or give another --env-id and --tc-pretrain-steps 0."
        sys.exit(f"The TC mazes and MiniWorld need this project's package. {remedy}")
    with exit_on_error(f"Cannot make {args.env_id} with --env-kwargs {args.env_kwargs}"):
        kwargs: dict = {"disable_env_checker": True} | ({"text": args.maze_text} if args.maze_text else {})
        kwargs |= json.loads(args.env_kwargs)
        if HAS_PACKAGE:
            env = package_envs.make_env(args.env_id, args.resolution, **kwargs)
        else:
            env = gym.make(args.env_id, **kwargs)
        for name in args.env_wrappers:
            env = pkgutil.resolve_name(name)(env)
    if not isinstance(env.action_space, gym.spaces.Discrete):
        sys.exit(f"{args.env_id} has the actions {env.action_space}. Wrap it so that they are Discrete.")
    return env


def make_env(args: Any) -> Any:
    return resize_frames(make_raw_env(args), args)


def resize_frames(env: Any, args: Any) -> Any:
    size = (args.resolution, args.resolution)
    space = env.observation_space
    if space.dtype != np.uint8 or space.shape[2:] != (3,):
        sys.exit(f"{args.env_id} observes {space!s:.200}. Use --env-wrappers for RGB bytes, as [height, width, 3].")
    if space.shape[:2] == size:
        return env
    space = gym.spaces.Box(0, 255, (*size, 3), np.uint8)
    return gym.wrappers.TransformObservation(env, lambda frame: np.asarray(Image.fromarray(frame).resize(size)), space)


class Envs:
    """Environments that are stepped in turn. `frames` holds an episode's last frame until `reset_finished`."""

    make_env = staticmethod(make_env)

    def __init__(self, args: Any, seeds: np.ndarray, heartbeat: Callable[[], Any] = lambda: None) -> None:
        self.heartbeat = heartbeat  # called for each environment that has returned
        self.envs, first_frames = [], []
        for seed in seeds:
            self.envs.append(env := self.make_env(args))
            first_frames.append(env.reset(seed=int(seed))[0])
            heartbeat()
        self.frames = np.array(first_frames)
        self.num_actions, self.first_action = int(env.action_space.n), int(env.action_space.start)
        self.t, self.returns, self.done = np.zeros(len(seeds), int), np.zeros(len(seeds)), np.zeros(len(seeds), bool)

    def step(self, actions: np.ndarray) -> np.ndarray:
        """Returns the environments' own rewards."""
        results = []
        for env, action in zip(self.envs, actions.tolist(), strict=True):
            results.append(env.step(self.first_action + action)[:4])
            self.heartbeat()
        self.frames, rewards, terminated, truncated = map(np.array, zip(*results, strict=True))
        if not np.isfinite(rewards).all():
            sys.exit("The environment returned a reward that is not finite.")
        self.terminated, self.done = terminated.astype(bool), np.logical_or(terminated, truncated)
        self.t, self.returns = self.t + 1, self.returns + rewards
        return rewards.astype(np.float32)

    def get_finished_episodes(self) -> list[tuple[float, ...]]:
        """The return, the length and, in a maze, the coverage of each episode that has just ended."""
        episodes = []
        for i in np.flatnonzero(self.done):
            coverage = [self.envs[i].unwrapped.coverage] if is_maze(self.envs[i]) else []
            episodes.append((float(self.returns[i]), int(self.t[i]), *coverage))
        return episodes

    def reset_finished(self) -> None:
        for i in np.flatnonzero(self.done):
            self.frames, self.t = self.frames.copy(), self.t.copy()  # an unroll holds the old arrays
            self.frames[i] = self.envs[i].reset()[0]
            self.t[i] = self.returns[i] = self.done[i] = 0
            self.heartbeat()

    def close(self) -> None:
        for env in self.envs:
            env.close()


def make_seeds(args: Any, step: int, purpose: str) -> np.ndarray:
    """One for each environment. They depend on `step`, so that a resumed run plays new episodes."""
    return np.random.SeedSequence([args.seed, step], spawn_key=list(purpose.encode())).generate_state(args.num_envs)


def collect_random_walk(envs: Envs, env_indices: np.ndarray, step_count: int) -> Unroll:
    rows = []
    for actions in torch.randint(envs.num_actions, (step_count, len(env_indices))).numpy():
        envs.reset_finished()
        rows.append((envs.frames, envs.t, actions))
        envs.step(actions)
    frames, t, actions = map(np.array, zip(*rows, strict=True))
    return Unroll(env_indices, frames, t, actions, [], {})


# ---- Worker processes
WORKER_TIMEOUT = 40  # seconds without a heartbeat
STARTUP_TIMEOUT = 600  # further seconds before the first one


def run_worker(sender: Any, idle_seconds: Tensor, args: Args, env_indices: Any, step: int, shared: Shared) -> None:
    def open_envs(env_args: Args, purpose: str) -> closing[Envs]:
        return closing(Envs(env_args, make_seeds(args, step, purpose)[env_indices], heartbeat=idle_seconds.zero_))

    if sys.platform == "linux":  # have the kernel kill this worker and its engines when the parent exits
        os.setpgid(0, 0)
        parent: Any = multiprocessing.parent_process()
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
        os.set_inheritable(sender.fileno(), False)  # an engine that held it open would hide this worker's exit
    torch.set_num_threads(1)
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(int(make_seeds(args, step, "actions")[env_indices[0]]))
    with suppress(BrokenPipeError):  # the parent has closed the pipe
        try:
            for unroll in run_a3c(args, env_indices, shared, open_envs):
                sender.send(unroll)
        except (Exception, SystemExit) as error:
            sender.send(str(error) if isinstance(error, SystemExit) else traceback.format_exc().strip())


class Workers(ExitStack):
    """The worker processes, which the end of the `with` block stops."""

    def __init__(self, args: Args, shared: Shared) -> None:
        super().__init__()
        self.args, self.shared, self.processes = args, shared, dict[Any, Any]()  # by the pipe that each writes
        self.idle_seconds = torch.full([args.num_workers], -STARTUP_TIMEOUT).share_memory_()

    def start(self) -> None:
        context, step = multiprocessing.get_context("spawn"), int(self.shared.step)
        for index, env_indices in enumerate(np.array_split(np.arange(self.args.num_envs), self.args.num_workers)):
            receiver, sender = context.Pipe(duplex=False)
            arguments = sender, self.idle_seconds[index], self.args, env_indices, step, self.shared
            process = context.Process(target=run_worker, args=arguments, name=f"Worker {index}")
            with sender, ExitStack() as signal_mask:
                if os.name == "posix":  # the worker inherits the mask, so only the parent acts on these signals
                    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
                    signal_mask.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
                process.start()
            self.processes[receiver] = process
            self.callback(stop_worker, receiver, process)
        monitor = threading.Thread(target=self.kill_idle_workers, args=[is_stopped := threading.Event()])
        monitor.start()
        self.callback(monitor.join)
        self.callback(is_stopped.set)

    def kill_idle_workers(self, is_stopped: threading.Event) -> None:
        while not is_stopped.wait(1):  # counting waits, not reading a clock, excludes the time after Ctrl-Z
            for idle_seconds, (receiver, process) in zip(self.idle_seconds, self.processes.items(), strict=True):
                if receiver.poll():  # the worker is waiting for the parent, or has exited
                    continue
                if psutil.Process(process.pid).status() == psutil.STATUS_STOPPED:
                    idle_seconds.clamp_(min=0)  # a suspended worker gets no STARTUP_TIMEOUT
                if idle_seconds.add_(1) > WORKER_TIMEOUT:
                    process.kill()

    def receive_until(self, is_finished: Callable[[], bool]) -> Iterator[Unroll]:
        if not is_finished():
            self.start()
        ready: list = []
        while not is_finished():
            if ready := ready or wait(self.processes, timeout=1):
                yield self.receive(ready.pop())

    def receive(self, receiver: Any) -> Unroll:
        process = self.processes[receiver]
        try:
            if isinstance(message := receiver.recv(), Unroll):
                return message
            cause = f"failed: {message}"
        except EOFError, OSError:
            process.join(2)
            is_idle = self.idle_seconds[list(self.processes).index(receiver)] > WORKER_TIMEOUT
            cause = f"did not respond for {WORKER_TIMEOUT} s." if is_idle else f"exited with code {process.exitcode}."
        raise ChildProcessError(f"{process.name} (pid {process.pid}) {cause}")


def stop_worker(receiver: Any, process: Any) -> None:
    receiver.close()  # the worker's next send fails, and it closes its environments
    process.join(1)
    if sys.platform == "linux":
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


# ---- The command line and the run directory
FORMAT_VERSION = 2
RANGES = {  # each applies to the flags whose names end in one of these
    (0, 1): ("gamma", "threshold"),
    (0, 1e6): ("alpha", "beta", "coef"),
    (0, 1e15): ("seed", "steps"),
    (1e-12, 1): ("learning_rate", "rmsprop_eps"),
    (1e-3, 1e9): ("max_grad_norm", "seconds"),
    (1, 100): ("tc_k", "num_workers", "threads"),
    (2, 20): ("tc_gap",),
    (1, 128): ("tc_width",),
    (16, 128): ("resolution",),
    (2, 256): ("num_envs",),
    (1, 2048): ("width", "memory_size", "num_steps"),
    (1, 1e15): ("tc_interval",),
    (-1e15, 1e15): ("stop_at_return",),
}
FREE_ON_RESUME = {"stop_at_return", "exp_name", "run_dir", "resume", "checkpoint_seconds", "threads", "cuda", "track"}
FREE_ON_RESUME |= {"num_workers", "maze_file"}


def apply_defaults(args: Any, given: set[str], get_defaults: Callable[[], dict]) -> None:
    path = Path(args.run_dir, "config.json")
    if args.resume and given <= FREE_ON_RESUME | {"total_timesteps"} and path.exists():
        with exit_on_error(f"{path} is damaged"):
            defaults = json.loads(path.read_bytes()) | ({"maze_text": ""} if "maze_file" in given else {})
    else:
        defaults = get_defaults()
    vars(args).update({name: defaults[name] for name in defaults.keys() & vars(args).keys() - given})


def read_maze_file(args: Any) -> Any:
    if not args.maze_file or args.maze_text:  # a resumed run may already have the text
        return args
    with make_raw_env(args) as env, exit_on_error("Cannot use --maze-file"):
        if not is_maze(env):
            sys.exit(f"--maze-file needs a TCMaze, which {args.env_id} is not.")
        return replace(args, maze_text=package_envs.mazes.load_maze_file(args.maze_file))


def resolve_args(args: Args) -> Args:
    check_args(args)
    args = replace(read_maze_file(args), num_workers=min(args.num_workers, args.num_envs))
    if args.tc_from:
        return replace(args, tc_pretrain_steps=0)
    if args.tc_pretrain_steps > args.total_timesteps:
        sys.exit(f"--total-timesteps must be at least --tc-pretrain-steps, {args.tc_pretrain_steps:,.0f}.")
    if args.tc_pretrain_steps:
        make_env(replace(args, **TRAINING_MAZE)).close()  # fails before the run directory exists
    return args


def check_memory(byte_count: int, name: str, flags: str) -> None:
    if byte_count > psutil.virtual_memory().available:
        sys.exit(f"{name} needs {byte_count / 1e9:.1f} GB, more than the free memory. Lower {flags}.")


def start_run(run: Run, env: Any, parts: dict[str, Any]) -> None:
    args, shape = run.args, env.observation_space.shape
    check_memory(20 * math.prod(shape) * args.num_envs * args.num_steps, "A batch", "--num-envs or --num-steps")
    sources = {"agent": args.init_from, "bonus": args.tc_from}
    for source in filter(None, [] if run.step else sources.values()):
        if load_checkpoint(Path(source, "checkpoint.pt"))["config"].get("resolution") != args.resolution:
            sys.exit(f"{source} was not trained with --resolution {args.resolution}.")
    frames = torch.as_tensor(np.random.randint(256, size=(1, 4, *shape)).astype(env.observation_space.dtype))
    run.state.setdefault("probe_inputs", (frames, torch.rand(1, 4, int(env.action_space.n) + 1)))
    description = f"Observation: {env.observation_space}\nActions: {env.action_space}"
    run.start(parts, sources, ["coverage"] if is_maze(env) else [], description)


def log_progress(run: Run, step_count: int, episodes: list[tuple], scalars: dict[str, Any]) -> None:
    if coverages := [episode[3] for episode in episodes if len(episode) > 3]:
        run.state["coverage"] = (run.state.get("coverage", []) + coverages)[-100:]
        run.notes["coverage"] = float(np.mean(run.state["coverage"]))
        scalars["charts/coverage"] = coverages
    if "charts/tc_accuracy" in scalars:
        run.notes["tc_accuracy"] = float(scalars["charts/tc_accuracy"])
    run.log(step_count, episodes, scalars)


def parse_args(argv: list[str] | None = None, args_class: Any = Args) -> Any:
    """Parses twice, since the flags that are given select the defaults of the others."""
    argv = sys.argv[1:] if argv is None else argv
    names = {re.sub(r"^--(no-)?|=.*", "", flag).replace("-", "_") for flag in argv if flag.startswith("--")}
    parsed, _ = tyro.cli(args_class, args=argv, add_help=False, return_unknown_args=True)
    given = {name: value for name, value in vars(parsed).items() if name in names}
    return tyro.cli(args_class, args=argv, default=args_class(**given))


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

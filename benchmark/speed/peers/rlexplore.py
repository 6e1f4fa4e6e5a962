"""RLeXplore's bonuses (rllte-core) on a stock PPO loop, connected through their `watch` and `compute`.

It imports nothing else of this project, so that it runs in an environment of its own:

    python benchmark/speed/peers/rlexplore.py --bonus RIDE --max-seconds 20
"""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
import tyro
from common import CommonArgs, Timer, make_env, run_driver
from rllte.xplore import reward as bonuses
from torch import nn
from torch.distributions import Categorical

MINIGRID_CODE_COUNTS = (11, 6, 4)  # object types, colours and states
GAMMA = 0.99
GAE_LAMBDA = 0.95

type Tensors = dict[str, torch.Tensor]


@dataclass
class Args(CommonArgs):
    """The PPO settings are the usual ones for MiniGrid, and the bonus keeps RLeXplore's own defaults."""

    bonus: Literal["RIDE", "E3B", "ICM"] = "RIDE"
    int_coef: float = 0.01
    num_steps: int = 128
    num_minibatches: int = 4
    update_epochs: int = 4
    separate_critic: bool = False  # as in our scripts; otherwise the logits and the value share one trunk
    one_hot: bool = False  # our tuned MiniGrid policy; the bonus gets that input, a φ of 32, and PPO's minibatches


def make_network(shape: tuple[int, ...], output_size: int) -> nn.Module:
    """For images, the three-convolution network of the RIDE and AGAC papers."""
    layers: list[nn.Module] = []
    if len(shape) == 1:
        for input_size in (shape[0], 64):
            layers += [nn.Linear(input_size, 64), nn.LayerNorm(64), nn.ReLU()]
        return nn.Sequential(*layers, nn.Linear(64, output_size))
    for channel_count in (shape[0], 32, 32):
        layers += [nn.Conv2d(channel_count, 32, 3, 2, 1), nn.ELU()]
    feature_count = nn.Sequential(*layers)(torch.zeros(shape)).numel()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(feature_count, 256), nn.ReLU(), nn.Linear(256, output_size))


def encode_one_hot(obs: np.ndarray) -> np.ndarray:
    """Encodes MiniGrid's three channels, with no input for the code 0."""
    channels = [obs[:, index, ..., None] == np.arange(1, count) for index, count in enumerate(MINIGRID_CODE_COUNTS)]
    return np.concatenate(channels, -1).reshape(len(obs), -1).astype(np.float32)


class Agent(nn.Module):
    def __init__(self, shape: tuple[int, ...], action_count: int, args: Args) -> None:
        super().__init__()
        output_sizes = [action_count, 1] if args.separate_critic else [action_count + 1]
        self.networks = nn.ModuleList(make_network(shape, size) for size in output_sizes)
        self.has_pixels = "MiniGrid" not in args.env_id

    def forward(self, obs: torch.Tensor) -> tuple[Categorical, torch.Tensor]:
        inputs = obs / 255 if self.has_pixels else obs
        output = torch.cat([network(inputs) for network in self.networks], 1)
        return Categorical(logits=output[:, :-1]), output[:, -1]


def convert_observation(obs: np.ndarray, args: Args) -> torch.Tensor:
    return torch.as_tensor(encode_one_hot(obs) if args.one_hot else obs, device=args.device).float()


@torch.no_grad()
def collect_rollout(
    envs: gym.vector.VectorEnv, obs: torch.Tensor, agent: Agent, bonus: Any, timer: Timer, args: Args
) -> Tensors:
    """Each value is (num_steps, num_envs, ...). The transition's keys are those of RLeXplore's interface."""
    steps = []
    for _ in range(args.num_steps):
        policy, value = agent(obs)
        action = policy.sample()
        frames, reward, terminated, truncated, _ = envs.step(action.cpu().numpy())
        transition = {
            "observations": obs,
            "actions": action,
            "rewards": torch.as_tensor(reward, device=args.device).float(),
            "terminateds": torch.as_tensor(terminated, device=args.device).float(),
            "truncateds": torch.as_tensor(truncated, device=args.device).float(),
            "next_observations": convert_observation(frames, args),
        }
        bonus.watch(**transition)
        steps.append(transition | {"log_probs": policy.log_prob(action), "values": value})
        timer.returns.extend(reward[terminated | truncated].tolist())  # the last reward stands for the return
        obs = transition["next_observations"]
    return {key: torch.stack([step[key] for step in steps]) for key in steps[0]}


@torch.no_grad()
def compute_advantages(rollout: Tensors, rewards: torch.Tensor, agent: Agent) -> torch.Tensor:
    _, next_value = agent(rollout["next_observations"][-1])
    continues = 1 - torch.maximum(rollout["terminateds"], rollout["truncateds"])
    advantages = torch.zeros_like(rewards)
    advantage = torch.zeros_like(next_value)
    for t in reversed(range(len(rewards))):
        value = rollout["values"][t]
        advantage = rewards[t] + GAMMA * continues[t] * (next_value + GAE_LAMBDA * advantage) - value
        advantages[t] = advantage
        next_value = value
    return advantages


def update_agent(agent: Agent, optimizer: torch.optim.Optimizer, rollout: Tensors, args: Args) -> None:
    keys = ("observations", "actions", "log_probs", "advantages", "values")
    batch = [rollout[key].flatten(0, 1) for key in keys]
    for _ in range(args.update_epochs):
        for indices in torch.randperm(len(batch[0])).chunk(args.num_minibatches):
            obs, action, old_log_prob, advantage, old_value = (tensor[indices] for tensor in batch)
            policy, value = agent(obs)
            ratio = (policy.log_prob(action) - old_log_prob).exp()
            normalized = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            policy_loss = -torch.min(normalized * ratio, normalized * ratio.clamp(0.8, 1.2)).mean()
            value_loss = (value - old_value - advantage).square().mean()
            loss = policy_loss + 0.25 * value_loss - 0.01 * policy.entropy().mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def train(args: Args, timer: Timer) -> None:
    env_fns = [partial(make_env, args.env_id)] * args.num_envs
    envs: Any
    if "MiniGrid" in args.env_id:
        envs = gym.vector.SyncVectorEnv(env_fns, autoreset_mode="SameStep")
    else:
        envs = gym.vector.AsyncVectorEnv(env_fns, autoreset_mode="SameStep", context="spawn")
    obs = convert_observation(envs.reset(seed=args.seed * args.num_envs)[0], args)
    batch_size = args.num_envs * args.num_steps
    observation_space = envs.single_observation_space
    bonus_settings = {"beta": args.int_coef, "encoder_model": "espeholt"}
    if args.one_hot:
        observation_space = gym.spaces.Box(0, 1, obs.shape[1:])
        bonus_settings |= {"latent_dim": 32, "batch_size": batch_size // args.num_minibatches}
    agent = Agent(observation_space.shape, int(envs.single_action_space.n), args).to(args.device)
    optimizer = torch.optim.Adam(agent.parameters(), lr=3e-4, eps=1e-5)
    # RLeXplore expects a vector environment whose spaces are those of a single environment.
    spaces = SimpleNamespace(observation_space=observation_space, action_space=envs.single_action_space, unwrapped=envs)
    bonus = getattr(bonuses, args.bonus)(spaces, args.device, **bonus_settings)

    step = 0
    while timer.should_continue(step):
        rollout = collect_rollout(envs, obs, agent, bonus, timer, args)
        rewards = rollout["rewards"] + bonus.compute(rollout)  # this also trains the bonus
        rollout["advantages"] = compute_advantages(rollout, rewards, agent)
        update_agent(agent, optimizer, rollout, args)
        obs = rollout["next_observations"][-1]
        step += batch_size
    envs.close()


if __name__ == "__main__":
    run_driver(train, tyro.cli(Args))

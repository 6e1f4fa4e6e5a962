"""Trust region policy optimisation (Schulman et al., 2015), with no bonus. VIME and EX2 add theirs to it.

With g the policy gradient and F the Fisher matrix, a step follows F⁻¹g up to a KL limit. Where the environment has no
reward, as in the plain mazes, g is 0 and the policy stays uniform.

    python -m benchmark.baselines.trpo --env-id TCMaze-2-v0
    python -m benchmark.baselines.trpo --env-id CartPole-v1 --total-timesteps 3e5
"""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import vector_to_parameters

import a3c_tcmemory as a3c
import ppo_ride_adareg as ppo
from a3c_tcmemory import Actor, make_seeds

from .args import BaselineArgs
from .command import run_command
from .protocols import Rollout, RolloutBonus

__all__ = ["Actor", "Agent", "Args", "Bonus", "Envs", "make_seeds", "train"]


@dataclass
class Args(BaselineArgs):
    """Train TRPO with no bonus, on RGB frames or vectors. The defaults shown follow --env-id and --preset."""

    max_kl: float = 0.01  # the limit on a step's mean KL divergence
    cg_steps: int = 10  # of the conjugate gradient
    damping: float = 0.1  # added to the Fisher matrix's diagonal
    fisher_stride: int = 16  # the Fisher matrix is estimated from 1 / this of the rollout
    gamma: float = 0.99  # discount
    gae_lambda: float = 0.95  # λ of generalised advantage estimation
    ent_coef: float = 0.0  # weight of the policy's entropy
    ext_coef: float = 1.0  # weight of the environment's reward
    num_steps: int = 64  # steps of each environment in a rollout
    learning_rate: float = 5e-3  # Adam's, for the critic
    critic_minibatches: int = 32  # the critic's gradient steps on each rollout
    bootstrap_timeouts: bool = True  # if off, a truncation counts as a termination
    exp_name: str = "trpo"  # part of the default run directory's name
    vector_size: int = 0  # set by `train`: the length of a vector observation, or 0 for frames

    init_from: ClassVar[str] = ""  # the script reads this
    MAZE_DEFAULTS = dict(learning_rate=2e-3, critic_minibatches=8)
    PAPER_DEFAULTS = dict(num_envs=32, num_steps=128, learning_rate=1e-3, fisher_stride=1, ent_coef=0.0)
    RANGES = dict(gae_lambda=(0, 1), max_kl=(1e-12, 1), damping=(1e-6, 1e3))
    RANGES |= dict(cg_steps=(1, 1024), fisher_stride=(1, 1024), critic_minibatches=(1, 1024))


def solve_conjugate_gradient(multiply: Callable[[Tensor], Tensor], target: Tensor, steps: int) -> Tensor:
    """Solves A x = target, given only products with A."""
    x = torch.zeros_like(target)
    residual = direction = target
    for _ in range(steps):
        if (error := residual @ residual) <= 1e-14 * (target @ target):
            break
        product = multiply(direction)
        length = error / (direction @ product)
        x = x + length * direction
        residual = residual - length * product
        direction = residual + (residual @ residual) / error * direction
    return x


def compute_mean_kl(old_log_probs: Tensor, log_probs: Tensor) -> Tensor:
    return (old_log_probs.exp() * (old_log_probs - log_probs)).sum(-1).mean()


def make_fisher_product(policy: nn.Module, inputs: list[Tensor], damping: float) -> Callable[[Tensor], Tensor]:
    """Returns v ↦ (F + damping) v. At the current weights, F is the Hessian of the mean KL."""
    weights, log_probs = list(policy.parameters()), policy(*inputs).log_softmax(-1)
    kl_gradient = flatten_tensors(
        torch.autograd.grad(compute_mean_kl(log_probs.detach(), log_probs), weights, create_graph=True)
    )
    return lambda v: flatten_tensors(torch.autograd.grad(kl_gradient @ v, weights, retain_graph=True)) + damping * v


def flatten_tensors(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def improve_policy(policy: nn.Module, inputs: list[Tensor], actions: Tensor, advantages: Tensor, args: Args) -> Any:
    """One step, scaled by 0.8 until it improves the objective within --max-kl on the whole batch, or else no step."""
    weights, log_probs = list(policy.parameters()), policy(*inputs).log_softmax(-1)
    old_weights, old_log_probs = flatten_tensors(weights).detach(), log_probs.detach()

    def compute_objective(log_probs: Tensor) -> Tensor:
        ratio = (log_probs - old_log_probs).gather(-1, actions[:, None]).squeeze(-1).exp()
        return (ratio * advantages).mean() + args.ent_coef * compute_entropy(log_probs)

    old_objective = compute_objective(log_probs)
    gradient = flatten_tensors(torch.autograd.grad(old_objective, weights))
    scalars = {"losses/entropy": compute_entropy(old_log_probs), "losses/kl": 0.0, "charts/step_fraction": 0.0}
    if not advantages.any():
        return scalars
    sample = torch.randperm(len(actions))[:: args.fisher_stride]
    multiply = make_fisher_product(policy, [x[sample] for x in inputs], args.damping)
    direction = solve_conjugate_gradient(multiply, gradient, args.cg_steps)
    step = direction * (2 * args.max_kl / (direction @ multiply(direction))).sqrt()
    with torch.no_grad():
        for fraction in 0.8 ** np.arange(15):
            vector_to_parameters(old_weights + fraction * step, weights)
            log_probs = policy(*inputs).log_softmax(-1)
            kl = compute_mean_kl(old_log_probs, log_probs)
            if kl <= args.max_kl and compute_objective(log_probs) > old_objective:
                return scalars | {"losses/kl": kl, "charts/step_fraction": fraction}
    vector_to_parameters(old_weights, weights)
    return scalars


def compute_entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs).sum(-1).mean()


class Encoder(nn.Module):
    """From a batch of observations to `width` features. For frames, it is the A3C agent's encoder."""

    def __init__(self, args: Any) -> None:
        super().__init__()
        if args.vector_size:
            self.layers = nn.Sequential(nn.Linear(args.vector_size, args.width), nn.Tanh())
        else:
            self.layers = a3c.Agent(args, 1).encoder

    def forward(self, obs: Tensor) -> Tensor:
        return self.layers(obs if obs.is_floating_point() else a3c.to_images(obs))


class Network(nn.Module):
    """Like the A3C agent it sees the last action and reward, but it has a linear layer in place of the LSTM."""

    def __init__(self, args: Args, num_actions: int, outputs: int) -> None:
        super().__init__()
        self.encoder = Encoder(args)
        head = nn.Linear(args.width, outputs)
        self.layers = nn.Sequential(nn.Linear(args.width + num_actions + 1, args.width), nn.Tanh(), head)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)

    def forward(self, obs: Tensor, context: Tensor) -> Tensor:
        return self.layers(torch.cat([self.encoder(obs), context], -1))


class Agent(nn.Module):
    def __init__(self, args: Args, num_actions: int) -> None:
        super().__init__()
        self.policy = Network(args, num_actions, num_actions)
        self.critic = Network(args, num_actions, 1)
        self.optimizer = ppo.Adam(self.critic.parameters(), args.learning_rate)

    def forward(self, frames: Tensor, context: Tensor, state: Any = None) -> tuple[Tensor, None, Any]:
        """One step, in the A3C agent's signature. The policy is on the CPU even with --cuda."""
        return self.policy(frames[0].cpu(), context[0].cpu()).log_softmax(-1)[None], None, state


class ZeroReward:
    """The Actor's reward model. TRPO adds its bonus once the rollout is complete."""

    def __init__(self, args: Args, network: nn.Module | None, env_count: int) -> None:
        self.zeros = torch.zeros(env_count)

    def start_episodes(self, is_new: np.ndarray, frames: Tensor) -> None:
        pass

    def reward(self, frames: Tensor, actions: Tensor, next_frames: Tensor) -> Tensor:
        return self.zeros

    def get_metrics(self) -> dict[str, Tensor]:
        return {}


class Bonus:
    """The RolloutBonus of plain TRPO, which is 0."""

    reward_model_class = ZeroReward

    def __init__(self, args: Args, num_actions: int, device: torch.device) -> None:
        pass

    def get_checkpoint_parts(self) -> dict[str, Any]:
        return {}

    def update(self, rollout: Rollout) -> tuple[Tensor, dict[str, Any]]:
        return torch.zeros_like(rollout.reward), {}


def collect_rollout(actor: Actor, args: Args) -> tuple[Rollout, list[tuple]]:
    envs = actor.envs
    transitions, episodes = [], []
    for step in range(1, args.num_steps + 1):
        actor.start_episodes()
        obs, context, action, reward = actor.step()
        next_obs, terminated, done = map(torch.tensor, (envs.frames, envs.terminated, envs.done))
        transitions.append(Rollout(obs, context, action, reward, next_obs, actor.context, terminated, done))
        episodes += [(step * args.num_envs, *episode) for episode in envs.get_finished_episodes()]
    return Rollout(*map(torch.cat, zip(*transitions, strict=True))), episodes


def update_agent(agent: Agent, rollout: Rollout, rewards: Tensor, args: Any) -> dict[str, Any]:
    shape = (args.num_steps, args.num_envs)
    unflattened: Any = Rollout(*(field.unflatten(0, shape) for field in rollout))
    with torch.no_grad():
        values = agent.critic(rollout.obs, rollout.context).view(*shape, 1)
        next_values = agent.critic(rollout.next_obs, rollout.next_context).view(*shape, 1)
        advantages = ppo.compute_gae(unflattened, rewards.view(*shape, 1), values, next_values, args)
    batch = unflattened.obs, unflattened.context, advantages + values
    for obs, context, target in ppo.iterate_minibatches(batch, min(args.critic_minibatches, len(rewards))):
        value_loss = F.mse_loss(agent.critic(obs, context), target)
        ppo.take_gradient_step(agent.optimizer, value_loss)
    advantages = (advantages - advantages.mean()).flatten() / (advantages.std() + 1e-8)
    scalars = improve_policy(agent.policy, [rollout.obs, rollout.context], rollout.action, advantages, args)
    return scalars | {"losses/value_loss": value_loss}


def is_vector_space(space: gym.Space) -> bool:
    """Whether `space` is an array other than an image, which has three axes, or two of bytes."""
    return space.shape is not None and len(space.shape) != 3 and (len(space.shape), space.dtype) != (2, np.uint8)


def make_env(args: Args) -> Any:
    """One environment, with flat float vectors or else the A3C script's frames."""
    env = a3c.make_raw_env(args)
    if is_vector_space(env.observation_space):
        return gym.wrappers.DtypeObservation(gym.wrappers.FlattenObservation(env), np.float32)
    return a3c.resize_frames(env, args)


class Envs(a3c.Envs):
    make_env = staticmethod(make_env)


def resolve_args(args: Any) -> Any:
    args.check_ranges()
    checked_args = replace(args, critic_minibatches=1)  # unlike PPO's, these minibatches need not be equal in size
    a3c.check_args(checked_args)
    args = a3c.read_maze_file(replace(checked_args, critic_minibatches=int(args.critic_minibatches)))
    with make_env(args) as env:
        shape = env.observation_space.shape
    return replace(args, vector_size=shape[0] if len(shape) == 1 else 0)


def train(args: Any, bonus_class: Callable[..., RolloutBonus] = Bonus) -> dict[str, Any]:
    """Returns the content of summary.json."""
    args = resolve_args(args)
    with a3c.Run(args) as run, closing(Envs(args, make_seeds(args, run.step, "episodes"))) as envs:
        agent = Agent(args, envs.num_actions)
        bonus = bonus_class(args, envs.num_actions, run.device)
        a3c.start_run(run, envs.envs[0], {"agent": agent} | bonus.get_checkpoint_parts())
        actor = Actor(args, envs, agent, ZeroReward(args, None, args.num_envs))
        while not run.is_finished():
            rollout, episodes = collect_rollout(actor, args)
            intrinsic_reward, scalars = bonus.update(rollout)
            scalars |= update_agent(agent, rollout, rollout.reward + intrinsic_reward, args)
            a3c.log_progress(run, len(rollout.reward), episodes, scalars)
        return run.finish()


if __name__ == "__main__":
    run_command(lambda: train(a3c.parse_args(args_class=Args)))

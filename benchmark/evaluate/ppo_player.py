"""Plays a PPO checkpoint one step at a time, through its script's own `collect_rollout`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .checkpoint import UNSEEN_STEP
from .protocols import PPOBonus, PPOScript, Stateful, Step
from .scene import describe_spaces
from .settings import copy_args
from .trained_run import TrainedRun


class GreedyAgent:
    """Takes the action to which `agent` gives the highest probability."""

    def __init__(self, agent: Any) -> None:
        self.agent = agent

    def __getattr__(self, name: str) -> Any:
        return getattr(self.agent, name)

    def act(self, *inputs: Any, **options: Any) -> tuple[Tensor, ...]:
        _, log_probs, *others = self.agent.act(*inputs, **options)
        return log_probs.argmax(-1), log_probs, *others


class LimitedEnvs:
    """Ends episodes at `max_steps`, and calls `on_step` after each step, before a reset replaces the last state."""

    def __init__(self, envs: Any, max_steps: int, on_step: Callable[[], None]) -> None:
        self.envs = envs
        self.max_steps = max_steps
        self.on_step = on_step

    def __getattr__(self, name: str) -> Any:
        return getattr(self.envs, name)

    def step(self, actions: np.ndarray) -> Any:
        results = self.envs.step(actions)
        self.envs.done = self.envs.done | (self.envs.lengths >= self.max_steps)
        self.on_step()
        return results


class PPOPlayer:
    """New environments in this process, and the restored agent. The caller closes it."""

    def __init__(self, run: TrainedRun, env_count: int, seed: int) -> None:
        self.run = run
        self.module: PPOScript = run.script.module
        self.args = copy_args(run.args, num_envs=env_count, num_steps=1, threads=1)
        self.envs = self.module.make_envs(copy_args(self.args, threads=0), UNSEEN_STEP + seed)
        self.spaces = describe_spaces(self.envs)

    def close(self) -> None:
        self.envs.close()

    def get_base_env(self) -> Any:
        return self.envs.vector.envs[0].unwrapped

    def restore(self) -> None:
        if probe_inputs := self.run.checkpoint.get("probe_inputs"):  # a convolution may accept another image size
            shapes = [array.shape[1:] for array in (self.envs.obs, self.envs.context)]
            if shapes != [tensor.shape[1:] for tensor in probe_inputs[:2]]:
                raise self.run.make_mismatch_error("agent", self.spaces)
        self.agent = self.run.restore_agent(self.module.Agent(self.args, self.envs), self.spaces)
        self.adareg = self.run.restore("adareg", self.make_adareg(), self.spaces)
        self.restore_reader()

    def make_adareg(self) -> Stateful:
        args = self.args
        return self.module.AdaReg(args.adareg_k, args.adareg_eps, args.episode_norm, args.adareg)

    def restore_reader(self) -> None:
        """Also start new episodes, since the first observations were standardised without the stored moments."""
        self.run.restore("reader", self.envs.reader, self.spaces)
        self.envs.done = np.ones(self.args.num_envs, bool)
        self.envs.reset_finished()

    def get_valid_mask(self, rollout: Any) -> Tensor:
        return rollout.next_frame_valid

    def restore_bonus(self) -> Callable[[Any], Tensor]:
        """Return the function from a rollout to its intrinsic reward, which includes β."""
        bonus: PPOBonus = self.run.restore("bonus", self.run.script.bonus_class(self.args, self.envs), self.spaces)
        normalizer = self.run.restore("normalizer", self.module.Normalizer(self.args.bonus_norm), self.spaces)

        @torch.no_grad()
        def compute_intrinsic_reward(rollout: Any) -> Tensor:
            return self.args.int_coef * normalizer(bonus.reward(rollout), self.get_valid_mask(rollout))

        return compute_intrinsic_reward

    def iterate_rollouts(self, greedy: bool, max_steps: int, on_step: Callable[[], None]) -> Iterator[Any]:
        """Yield rollouts of one step, without end."""
        envs = LimitedEnvs(self.envs, max_steps, on_step)
        agent = GreedyAgent(self.agent) if greedy else self.agent
        while True:
            yield self.module.collect_rollout(envs, agent, self.adareg, self.args)[0]

    def iterate_steps(self, greedy: bool, max_steps: int) -> Iterator[Step]:
        no_coverage = np.full(self.args.num_envs, np.nan)
        for rollout in self.iterate_rollouts(greedy, max_steps, lambda: None):
            is_done = rollout.terminated | rollout.truncated
            yield Step(rollout.reward[0].numpy(), rollout.t[0].numpy(), is_done[0].numpy(), no_coverage)

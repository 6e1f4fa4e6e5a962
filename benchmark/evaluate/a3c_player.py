"""Plays a checkpoint of the A3C script or of a baseline one step at a time, through its script's own `Actor`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
lazy from adareg_benchmark.envs.mazes import CELL

from .checkpoint import UNSEEN_STEP
from .protocols import A3CScript, LearnedBonus, Maze, Step, TCBonus
from .settings import copy_args
from .trained_run import TrainedRun

ACCURACY_BATCH_COUNT = 4


class FrameBatch(NamedTuple):
    """The fields of an Unroll that the TC-network's frame ring reads."""

    env_indices: np.ndarray
    frames: np.ndarray  # [steps, envs, ...]
    t: np.ndarray


class A3CPlayer:
    """New environments, and the restored agent and reward model. The caller closes it."""

    def __init__(self, run: TrainedRun, env_count: int, seed: int) -> None:
        self.run = run
        self.module: A3CScript = run.script.module
        self.args = copy_args(run.args, num_envs=env_count)
        self.envs = self.module.Envs(self.args, self.module.make_seeds(self.args, UNSEEN_STEP + seed, "episodes"))
        base_envs = [env.unwrapped for env in self.envs.envs]
        self.mazes = [base_env for base_env in base_envs if isinstance(base_env, Maze)]  # empty outside a maze

    def close(self) -> None:
        self.envs.close()

    def restore(self) -> None:
        action_count = self.envs.num_actions
        obs_shape = self.envs.frames.shape[1:]
        spaces = f"observations of shape {obs_shape} and {action_count} actions"
        probe_inputs = self.run.checkpoint.get("probe_inputs")
        if probe_inputs and probe_inputs[0].shape[2:] != obs_shape:
            raise self.run.make_mismatch_error("agent", spaces)
        agent = self.run.restore_agent(self.module.Agent(self.args, action_count), spaces)
        self.bonus = self.run.script.bonus_class(self.args, action_count, torch.device("cpu"))
        network = None
        if isinstance(self.bonus, LearnedBonus):
            network = self.run.restore("bonus", self.bonus.network, spaces)
        self.reward_model = self.get_reward_model_class()(self.args, network, self.args.num_envs)
        self.actor = self.module.Actor(self.args, self.envs, agent, self.reward_model)

    def get_reward_model_class(self) -> Any:
        return self.bonus.reward_model_class

    def get_cell_size(self) -> float:
        return CELL

    def get_coverages(self) -> np.ndarray:
        if not self.mazes:
            return np.full(self.args.num_envs, np.nan)
        return np.array([len(maze.visited) / len(maze.floor) for maze in self.mazes])

    def iterate_steps(self, greedy: bool, max_steps: int) -> Iterator[Step]:
        """Yield steps without end. An episode restarts at `max_steps`."""
        while True:
            self.actor.start_episodes()
            self.store_frames(FrameBatch(np.arange(self.args.num_envs), self.envs.frames[None], self.envs.t[None]))
            previous_returns = self.envs.returns
            self.actor.step(greedy)
            yield Step(self.envs.returns - previous_returns, self.envs.t, self.envs.done, self.get_coverages())
            self.envs.done = self.envs.done | (self.envs.t >= max_steps)

    def store_frames(self, batch: FrameBatch) -> None:
        if isinstance(self.bonus, TCBonus):
            self.bonus.ring.add(batch)

    def measure_tc_accuracy(self) -> float | None:
        """Return the accuracy on the frames played so far, if there is a TC-network and they include far pairs."""
        env_mask = np.ones(self.args.num_envs, bool)
        if not (isinstance(self.bonus, TCBonus) and self.bonus.ring.has_far_pairs(env_mask)):
            return None
        return float(np.mean([self.bonus.measure_accuracy(env_mask) for _ in range(ACCURACY_BATCH_COUNT)]))

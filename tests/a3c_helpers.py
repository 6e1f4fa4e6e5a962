"""Helpers for the tests of a3c_tcmemory.py and the baselines. Runs reach the environments as a3c_helpers:Id."""

import csv
import ctypes
import multiprocessing
import os
import random
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch

torch.set_num_threads(1)


class Frames(gym.Env):
    """Random frames. The reward is the action, or with `global_reward` a draw from `random` and `np.random`."""

    def __init__(self, first_action=0, global_reward=False, fault=None, fault_step=0, pid_file=None):
        self.observation_space = gym.spaces.Box(0, 255, (30, 40, 3), np.uint8)
        self.action_space = gym.spaces.Discrete(3, start=first_action)
        self.global_reward = global_reward
        self.fault, self.fault_step, self.pid_file = fault, fault_step, pid_file
        self.step_count = 0

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator = np.random.RandomState(seed)  # accepts only 32 bits
        return self.make_frame(), {}

    def make_frame(self):
        return self.generator.randint(256, size=self.observation_space.shape, dtype=np.uint8)

    def step(self, action):
        assert action in self.action_space
        self.step_count += 1
        reward = random.random() + np.random.random() if self.global_reward else action
        if self.step_count > self.fault_step:
            if self.fault == "raise":
                raise RuntimeError("the simulator failed")
            if self.fault == "exit":
                os._exit(7)
            if self.fault == "hang":
                self.hang()
            if self.fault == "nan":
                reward = np.nan
        info = {"coverage": "text", "value": [None, 1, np.zeros(self.step_count % 4)][action % 3]}
        return self.make_frame(), reward, False, False, info

    def hang(self):
        """Start a stand-in for an engine, then block while holding the GIL, as an extension module can."""
        engine = subprocess.Popen([sys.executable, "-I", "-S", "-c", "import time; time.sleep(300)"], close_fds=False)
        Path(self.pid_file).write_text(f"{os.getpid()} {engine.pid}\n")
        ctypes.PyDLL(None).sleep(300)


class NegatedReward(gym.RewardWrapper):
    def reward(self, reward):
        return -reward


gym.register("Frames-v0", Frames, max_episode_steps=10)
gym.register("Renamed-v0", lambda **kwargs: gym.make("TCMaze-1-v0", **kwargs), max_episode_steps=10)
gym.register("NotATCMaze-v0", Frames, max_episode_steps=10)


@contextmanager
def use_forkserver():
    """Start workers from a process that has imported torch already, which saves seconds for each."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.utils.tensorboard", "gymnasium", "tyro"])
    with patch("multiprocessing.get_context", lambda _: context):
        yield


def read_checkpoint(run_directory):
    return torch.load(run_directory / "checkpoint.pt", weights_only=True)


def read_episodes(run_directory):
    with open(run_directory / "episodes.csv") as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]


def get_weights(module):
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach().clone()


def assert_equal_state(first, second, names):
    for name in names:
        torch.testing.assert_close(first[name], second[name], rtol=0, atol=0, equal_nan=True)

"""What the drivers share: the tasks with stock wrappers, and the timer."""

import json
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import chdir, suppress
from dataclasses import dataclass
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import wrappers
lazy from minigrid.wrappers import ImgObsWrapper
lazy from miniworld.params import DEFAULT_PARAMS
lazy from vizdoom import GRAY8, RES_160X120

RETURN_WINDOW = 100

# For MiniWorld. Importing RLeXplore already loads pyglet, so these must be set first.
os.environ.update(LP_NUM_THREADS="0", PYGLET_DEBUG_GL="0", PYGLET_HEADLESS=str(sys.platform == "linux"))
with suppress(ImportError):  # torch's optimizers import it later, and its LLVM crashes if Mesa's is loaded first
    import triton  # noqa: F401


@dataclass
class CommonArgs:
    env_id: str = "MiniGrid-KeyCorridorS3R3-v0"  # or another MiniGrid id, VizdoomMyWayHome-v1 or MiniWorld-MazeS4-v0
    seed: int = 1
    total_timesteps: float = 1e9
    max_seconds: float = 1e9  # the limit on training time
    stop_at_return: float = 1e9  # stop once the last 100 episodes average this
    num_envs: int = 8
    threads: int = 2
    device: str = "cpu"


def make_env(env_id: str) -> gym.Env:
    """Gives channels-first uint8 frames, with each engine's fastest settings. MiniWorld needs a process for each."""
    env: Any
    if env_id == "VizdoomMyWayHome-v1":
        env = gym.make(
            f"vizdoom.gymnasium_wrapper:{env_id}", frame_skip=6, screen_resolution=RES_160X120, screen_format=GRAY8
        )
        env = wrappers.TransformObservation(env, lambda obs: obs["screen"], env.observation_space["screen"])
        env = wrappers.ResizeObservation(env, (42, 42))
        env = wrappers.ReshapeObservation(env, (42, 42))
        return wrappers.FrameStackObservation(env, 4)
    if env_id == "MiniWorld-MazeS4-v0":
        params = DEFAULT_PARAMS.copy()
        params.set("forward_step", 0.4)
        params.set("turn_step", 22.5)
        env = gym.make("MiniWorld-Maze-v0", num_rows=4, num_cols=4, obs_width=42, obs_height=42, params=params)
    else:
        env = ImgObsWrapper(gym.make(f"minigrid:{env_id}"))
    channels_first = gym.spaces.Box(0, 255, (3, *env.observation_space.shape[:2]), np.uint8)
    return wrappers.TransformObservation(env, lambda obs: obs.transpose(2, 0, 1), channels_first)


class Timer:
    """Times a run and decides when it stops. The first rollout is a warm-up, and is excluded from the rate."""

    def __init__(self, args: CommonArgs) -> None:
        self.args = args
        self.returns = deque[float](maxlen=RETURN_WINDOW)
        self.best_mean_return = -np.inf
        self.steps: list[int] = []  # at the end of each rollout
        self.times: list[float] = []

    def should_continue(self, step: int) -> bool:
        """Call it before each rollout."""
        if step > 0:
            self.steps.append(step)
            self.times.append(time.perf_counter())
        if len(self.returns) == RETURN_WINDOW:
            self.best_mean_return = max(self.best_mean_return, fmean(self.returns))
        if len(self.steps) < 2:
            return True
        return (
            self.times[-1] - self.times[0] < self.args.max_seconds
            and step < self.args.total_timesteps
            and self.best_mean_return < self.args.stop_at_return
        )

    def summarize(self) -> dict[str, Any]:
        return {
            "steps": self.steps[-1],
            "steps_per_second": (self.steps[-1] - self.steps[0]) / (self.times[-1] - self.times[0]),
            "best_mean_return": self.best_mean_return if np.isfinite(self.best_mean_return) else None,
        }


def run_driver[Args: CommonArgs](train: Callable[[Args, Timer], None], args: Args) -> None:
    """Prints one line of JSON."""
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)
    timer = Timer(args)
    with TemporaryDirectory() as directory, chdir(directory):  # ViZDoom writes _vizdoom.ini to the working directory
        train(args, timer)
    print(json.dumps(timer.summarize()))

"""Environments and process checks for the tests of adareg_benchmark.envs. Workers import this module."""

import os
import random
import subprocess
import sys
import textwrap
import time
from contextlib import suppress

import gymnasium as gym
import numpy as np
import psutil
from gymnasium import spaces


class RandomEnv(gym.Env):
    """Has nested observations in a reused buffer, and infos that Gymnasium cannot merge."""

    action_space = spaces.Discrete(3)

    def __init__(self, step_seconds=0, constructor_seconds=0, size=2):
        time.sleep(constructor_seconds)
        self.step_seconds = step_seconds
        self.buffer = np.zeros(size, np.float32)
        pair_space = spaces.Tuple([spaces.Discrete(100), spaces.Text(3, charset="0123456789")])
        self.observation_space = spaces.Dict(vector=spaces.Box(0, 1, (size,)), pair=pair_space)

    def sample_observation(self):
        self.buffer[:] = self.np_random.random()
        return {"vector": self.buffer, "pair": (self.step_count, str(self.np_random.integers(1000)))}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = (options or {}).get("step_count", 0)
        return self.sample_observation(), {}

    def step(self, action):
        time.sleep(self.step_seconds)
        self.step_count += 1
        info = {"value": np.zeros(self.np_random.integers(1, 9))}
        return self.sample_observation(), int(action), self.np_random.random() < 0.2, self.step_count > 4, info

    def evaluate(self, function):
        return function()

    def sample_global_generators(self):
        return random.random(), np.random.random()


class DiscardInfo(gym.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {}


def make_doom_env():
    env_id = "vizdoom.gymnasium_wrapper:VizdoomBasic-v1"
    return gym.make(env_id, doom_config_path=os.devnull, disable_env_checker=True)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition did not become true."
        time.sleep(0.02)
    return result


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def find_engines(process):
    engines = []
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if child.name() == "vizdoom" and "+viz_instance_id" in child.cmdline():
                engines.append(child)
    return engines


def get_instance_id(engine):
    arguments = engine.cmdline()
    return arguments[arguments.index("+viz_instance_id") + 1]


def start_python(code, directory, **options):
    """Start a new interpreter in `directory`, with no display and with this module on its path."""
    environment = {name: value for name, value in os.environ.items() if name not in ("DISPLAY", "PYGLET_HEADLESS")}
    preamble = f"import sys; sys.path.append({os.path.dirname(__file__)!r})\n"
    command = [sys.executable, "-c", preamble + textwrap.dedent(code)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=directory, env=environment, text=True, **pipes, **options)


def run_python(code, directory):
    """Return the lines that `code` prints. It must succeed, and write nothing to stderr."""
    process = start_python(code, directory)
    output, errors = process.communicate(timeout=120)
    assert (process.returncode, errors) == (0, "")
    return output.splitlines()

"""Environments as users might write them. Scripts reach them as toy_envs:Id."""

import builtins
import random
import signal

import gymnasium as gym
import numpy as np
from minigrid.core.world_object import Ball
from minigrid.envs import EmptyEnv, KeyCorridorEnv
from minigrid.wrappers import FullyObsWrapper, NoDeath, RGBImgPartialObsWrapper


class Clock(gym.Env):
    """Observes [episode, time] as a 1×2 image. Without `length`, each instance's episodes are one step longer."""

    instance_count = 0

    def __init__(self, length=None, reward=0.0, first_action=0):
        Clock.instance_count += 1
        self.length = length or Clock.instance_count
        self.reward = reward
        self.action_space = gym.spaces.Discrete(2, start=first_action)
        self.observation_space = gym.spaces.Box(0, 255, (1, 2, 1), np.uint8)
        self.episode = 0

    def get_observation(self):
        return np.array([[[self.episode], [self.t]]]).astype(np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode += 1
        self.t = 0
        return self.get_observation(), {}

    def step(self, action):
        assert action in self.action_space
        self.t += 1
        return self.get_observation(), self.reward, self.t >= self.length, False, {}


class Noise(gym.Env):
    """Observes random arrays of any shape, in a Dict if `key` is given."""

    def __init__(self, shape, key=None, dtype="uint8"):
        image = gym.spaces.Box(0, 255, tuple(shape), dtype)
        self.observation_space = gym.spaces.Dict({key: image, "note": gym.spaces.Text(3)}) if key else image
        self.action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**32)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action), False, False, {}


class Faulty(Noise):
    """Raises the built-in exception named `error` at its first step."""

    def __init__(self, shape, error="RuntimeError"):
        super().__init__(shape)
        self.error_class = getattr(builtins, error)

    def step(self, action):
        raise self.error_class("the simulator broke")


class Interrupting(Noise):
    """Receives Ctrl-C while it is constructed."""

    def __init__(self, shape):
        super().__init__(shape)
        signal.raise_signal(signal.SIGINT)


class Lever(Noise):
    """The reward is offset + scale × action. After `nan_after` steps, `nan_field` ("obs" or "reward") is NaN."""

    def __init__(self, shape, dtype="uint8", scale=1, offset=0, nan_field=None, nan_after=0):
        super().__init__(shape, dtype=dtype)
        self.scale, self.offset = scale, offset
        self.nan_field, self.nan_after = nan_field, nan_after
        self.step_count = 0

    def step(self, action):
        self.step_count += 1
        result = {"obs": self.observation_space.sample(), "reward": self.offset + self.scale * int(action)}
        if self.nan_field and self.step_count > self.nan_after:
            result[self.nan_field] = result[self.nan_field] * np.nan
        return result["obs"], result["reward"], False, False, {}


class VaryingInfo(Lever):
    """Its `info` value varies in type and shape between instances and steps."""

    def sample_info(self):
        values = [3, None, "hit", np.zeros(2), np.zeros(3), {"nested": 1}]
        return {"event": values[self.np_random.integers(len(values))]}

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], self.sample_info()

    def step(self, action):
        return *super().step(action)[:4], self.sample_info()


class LegacySeeded(Lever):
    """Seeds a RandomState, which accepts only 32 bits."""

    def reset(self, *, seed=None, options=None):
        self.random_state = np.random.RandomState(seed)
        return super().reset(seed=seed)


class GlobalRandom(Lever):
    """Draws its reward from the global generators."""

    def step(self, action):
        return self.observation_space.sample(), np.random.random() + random.random(), False, False, {}


class ShortSuccess(gym.Env):
    """An episode succeeds at step 2 with probability 0.4, whatever the actions. Otherwise it fails at step 10."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_success = self.np_random.random() < 0.4
        self.remaining_steps = 2 if self.is_success else 10
        return 0, {}

    def step(self, action):
        self.remaining_steps -= 1
        terminated = self.remaining_steps == 0
        return 0, float(terminated and self.is_success), terminated, False, {}


class KeyCorridorWithBlinker(KeyCorridorEnv):
    """Changes a cell that is not in front of the agent, which the batched views would miss."""

    def step(self, action):
        self.grid.set(2, 0, Ball("red") if self.step_count % 2 else Ball("blue"))
        return super().step(action)


class EmptyWithHiddenChange(EmptyEnv):
    """Its first step changes a cell behind the agent."""

    def step(self, action):
        self.grid.set(0, 6, Ball())
        return super().step(action)


class SeedRecorder(gym.Wrapper):
    seeds = []

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        return super().reset(seed=seed, options=options)


for env_class in (Lever, VaryingInfo, LegacySeeded, GlobalRandom, Interrupting):
    gym.register(f"{env_class.__name__}-v0", env_class, max_episode_steps=10)
gym.register("Faulty-v0", Faulty, kwargs={"shape": [30, 40, 3]})
gym.register("Endless-v0", Lever)
gym.register("ShortSuccess-v0", ShortSuccess)
gym.register("Clock-v0", Clock)
gym.register("Noise-v0", Noise, max_episode_steps=5)
gym.register("Blinker-v0", KeyCorridorWithBlinker, kwargs={"room_size": 3, "num_rows": 1})
gym.register("HiddenChange-v0", EmptyWithHiddenChange)
gym.register("Limited-v0", KeyCorridorEnv, max_episode_steps=7)
gym.register("Wrapped-v0", lambda: NoDeath(KeyCorridorEnv(), ("lava",)))
gym.register("FullView-v0", lambda: FullyObsWrapper(KeyCorridorEnv(room_size=3)))
gym.register("Rendered-v0", lambda: RGBImgPartialObsWrapper(KeyCorridorEnv(room_size=3), tile_size=4))

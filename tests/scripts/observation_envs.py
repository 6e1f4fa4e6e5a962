"""Environments with arbitrary observation spaces, for test_observations.py."""

import gymnasium as gym
import numpy as np
from minigrid.core.world_object import Ball
from minigrid.envs import EmptyEnv
from minigrid.wrappers import ImgObsWrapper


class Replay(gym.Env):
    """Shows `Replay.observations` in a cycle, whatever the action."""

    space = None
    observations = []

    def __init__(self):
        self.observation_space = Replay.space
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.index = 0
        return Replay.observations[0], {}

    def step(self, action):
        self.index += 1
        return Replay.observations[self.index % len(Replay.observations)], 0.0, False, False, {}


class Cue(gym.Env):
    """Rewards the action that equals the cue. `Cue.observations[cue]` is the only sign of it."""

    def __init__(self):
        self.observation_space = Replay.space
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return Replay.observations[self.cue], {}

    def step(self, action):
        return Replay.observations[self.cue], float(action == self.cue), True, False, {}


class Gem(Ball):
    def encode(self):
        return 13, 7, 5  # none of which stock MiniGrid defines


class GemRoom(EmptyEnv):
    def _gen_grid(self, width, height):
        super()._gen_grid(width, height)
        self.put_obj(Gem(), 3, 1)


class ChannelsLast(gym.Wrapper):
    channels_last = True


class AddOne(gym.ObservationWrapper):
    def observation(self, observation):
        return observation + np.uint8(1)


class Double(gym.ObservationWrapper):
    def observation(self, observation):
        return observation * np.uint8(2)


class StackFour(gym.wrappers.FrameStackObservation):
    def __init__(self, env):
        super().__init__(ImgObsWrapper(env), 4)  # Gymnasium cannot stack a mission


gym.register("Replay-v0", Replay)
gym.register("Cue-v0", Cue)
gym.register("GemRoom-v0", GemRoom, kwargs={"size": 5})

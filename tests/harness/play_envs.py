"""Environments for the tests of `evaluate`, `watch` and `migrate`. Runs name them as play_envs:Id."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from minigrid import wrappers
from minigrid.core.world_object import WorldObj
from minigrid.envs import EmptyEnv

SPACES = {
    "bytes": lambda: spaces.Box(0, 255, (23, 30, 3), np.uint8),  # neither side is a multiple of the stride, 4
    "grey": lambda: spaces.Box(0, 255, (10, 12), np.uint8),
    "channels first": lambda: spaces.Box(0, 255, (3, 10, 12), np.uint8),
    "many channels first": lambda: spaces.Box(0, 255, (6, 10, 10), np.uint8),
    "many channels last": lambda: spaces.Box(0, 255, (10, 10, 6), np.uint8),
    "ambiguous channels": lambda: spaces.Box(0, 255, (6, 7, 8), np.uint8),
    "small bytes": lambda: spaces.Box(0, 5, (8, 8, 2), np.uint8),
    "integers": lambda: spaces.Box(0, 1, (8, 8, 2), np.int64),
    "unit floats": lambda: spaces.Box(0, 1, (8, 8, 1), np.float64),
    "wide floats": lambda: spaces.Box(-3, 3, (8, 8, 1), np.float32),
    "unbounded floats": lambda: spaces.Box(-np.inf, np.inf, (8, 8, 1), np.float32),
    "stack": lambda: spaces.Box(0, 255, (2, 5, 5, 3), np.uint8),
    "vector": lambda: spaces.Box(5, 9, (3,), np.float64),
    "matrix": lambda: spaces.Box(-1, 1, (2, 3), np.float32),
    "discrete": lambda: spaces.Discrete(5, start=2),
    "multidiscrete": lambda: spaces.MultiDiscrete([2, 3]),
    "image and vector": lambda: spaces.Dict(image=SPACES["bytes"](), goal=SPACES["vector"](), key=spaces.Discrete(2)),
    "two vectors": lambda: spaces.Dict(image=SPACES["vector"](), goal=SPACES["vector"]()),
}


class Sampler(gym.Env):
    """Observes random values of SPACES[space]."""

    def __init__(self, space):
        self.observation_space = SPACES[space]()
        self.action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action), False, False, {}


class Coin(gym.Env):
    """An episode lasts 1 step or never ends, with equal probability. Each step pays 1."""

    observation_space = spaces.Box(0, 2000, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_short = np.random.random() < 0.5  # the global generator, which --seed must cover
        return np.float32([1000]), {}

    def step(self, action):
        return np.float32([1010]), 1.0, self.is_short, False, {}


class Unusual(Coin):
    """Has the attributes that `watch` reads, in the form that `kind` selects."""

    def __init__(self, kind):
        self.kind = kind
        self.metadata = {} if kind == "no metadata" else {"render_modes": ["rgb_array"]}
        self.game = self.agent = "unrelated"

    def get_frame(self):
        raise AssertionError("only MiniGrid's get_frame draws a picture")

    @property
    def agent_pos(self):
        positions = {"scalar": 3, "text": "hall", "dict": {"x": 1}, "nan": (np.nan, 1), "pairs": [(1, 2), (3, 4)]}
        return (positions | {"grey floats": (1, 2, 3)})[self.kind]  # a KeyError for the other kinds

    def render(self):
        if self.kind == "grey floats":
            return np.full((4, 4), 0.5)
        if self.kind == "scalar":
            raise RuntimeError("no display")
        return "text"


class CustomEmpty(EmptyEnv):
    pass


class UnknownCode(EmptyEnv):
    def _gen_grid(self, width, height):
        super()._gen_grid(width, height)
        thing = WorldObj("ball", "red")
        thing.encode = lambda: (12, 0, 0)
        self.grid.set(2, 1, thing)


class DoubleReward(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


gym.register("Sampler-v0", Sampler, max_episode_steps=5)
gym.register("Hallway-v0", "miniworld.envs:Hallway")
gym.register("Coin-v0", Coin)
gym.register("Unusual-v0", Unusual, max_episode_steps=3)
gym.register("CustomEmpty-v0", CustomEmpty, kwargs={"size": 6, "agent_start_pos": None})
gym.register("UnknownCode-v0", UnknownCode, kwargs={"size": 5})
gym.register("OneHot-v0", lambda: wrappers.OneHotPartialObsWrapper(EmptyEnv(size=5)))
gym.register("Pixels-v0", lambda: wrappers.RGBImgPartialObsWrapper(EmptyEnv(size=5), tile_size=3))
gym.register("FullGrid-v0", lambda: wrappers.FullyObsWrapper(EmptyEnv(size=5)))
gym.register("Symbolic-v0", lambda: wrappers.SymbolicObsWrapper(EmptyEnv(size=5)))

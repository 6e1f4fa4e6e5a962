"""The flags that all baselines share with a3c_tcmemory.py, and how their defaults are selected."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, Self

import gymnasium as gym
lazy from adareg_benchmark.envs.maze_variants import Goal

import a3c_tcmemory as a3c


@dataclass
class BaselineArgs:
    """A subclass adds its method's flags, and sets the class variables."""

    env_id: str = a3c.Args.env_id  # TCMaze-{Train,1,2,3}-v0, or module:Id for your own
    env_kwargs: str = "{}"  # JSON passed to the environment
    env_wrappers: Sequence[str] = ()  # each module:Class, applied in order
    maze_file: str = ""  # a text map that replaces the maze's own: # is wall, and . or a space is floor
    maze_text: str = ""  # the map itself; by default the content of --maze-file
    resolution: int = a3c.Args.resolution  # the side of a frame, in pixels
    preset: Literal["tuned", "paper"] = "tuned"  # selects the defaults of the other flags
    seed: int = 1  # different seeds share no random stream
    total_timesteps: float = a3c.Args.total_timesteps  # agent decisions, summed over environments
    stop_at_return: float | None = None  # stop once the last max(100, 3 × --num-envs) episodes average this
    ext_coef: float = a3c.Args.ext_coef  # weight of the environment's reward
    num_envs: int = a3c.Args.num_envs  # parallel environments
    width: int = a3c.Args.width  # units in each hidden layer
    gamma: float = a3c.Args.gamma  # discount

    run_dir: str = ""  # by default runs/{env_id}__{exp_name}__{seed}__{time}
    resume: bool = False  # continue from the checkpoint in --run-dir, or start there if it has none
    checkpoint_seconds: float = 60.0  # time between checkpoints
    threads: int = 1  # torch threads
    cuda: bool = False  # train the bonus's network on a GPU if there is one
    track: bool = False  # mirror TensorBoard to Weights & Biases

    MAZE_DEFAULTS: ClassVar[dict[str, Any]] = {}  # for `tuned` in a TCMaze
    PAPER_DEFAULTS: ClassVar[dict[str, Any]] = {}  # for `paper`, over the script's own
    RANGES: ClassVar[dict[str, tuple[float, float]]] = {}  # in addition to the script's own

    # The script reads these two. No baseline has a TC-network.
    tc_pretrain_steps: ClassVar[float] = 0
    tc_from: ClassVar[str] = ""

    def __new__(cls, **given: Any) -> Self:
        args = super().__new__(cls)
        vars(args)["given"] = set(given)  # the defaults apply only to the other fields
        return args

    def __post_init__(self) -> None:
        given = vars(self).pop("given")
        a3c.apply_defaults(self, given, partial(self.select_defaults, given))

    def select_defaults(self, given: set[str]) -> dict[str, Any]:
        if self.preset == "paper":
            return a3c.PAPER | self.PAPER_DEFAULTS
        if self.MAZE_DEFAULTS.keys() <= given:  # nothing depends on the environment, so it need not be made
            return {}
        with a3c.make_raw_env(self) as env:
            if not a3c.is_maze(env):
                return {}
            defaults = dict(self.MAZE_DEFAULTS)
            if self.ext_coef and has_goal(env):  # whose reward is delayed, so it needs the usual discount
                defaults.pop("gamma", None)
            return defaults

    def check_ranges(self) -> None:
        for name, (low, high) in self.RANGES.items():
            if not low <= (value := getattr(self, name)) <= high:
                sys.exit(f"--{name.replace('_', '-')} is {value}. Choose a value from {low:g} to {high:g}.")


def has_goal(env: gym.Env) -> bool:
    return isinstance(env, Goal) or (isinstance(env, gym.Wrapper) and has_goal(env.env))

"""The four PPO scripts, and small instances of their parts."""

import csv
from typing import Any, NamedTuple

import torch
from toy_envs import SeedRecorder

import ppo_agac_adareg as agac
import ppo_count_adareg as count
import ppo_e3b_adareg as e3b
import ppo_ride_adareg as ride

SCRIPTS = [ride, count, agac, e3b]
FAMILY_ENV_IDS = {"minigrid": "MiniGrid-KeyCorridorS3R3-v0", "vector": "CartPole-v1", "image": "toy_envs:Rendered-v0"}
torch.set_num_threads(1)


class Parts(NamedTuple):
    args: Any
    envs: Any
    agent: Any
    bonus: Any
    rollout: Any


def make_parts(script, **settings):
    """Build a script's parts, and collect one rollout whose length differs from the number of environments."""
    torch.manual_seed(0)
    args = script.Args(**{"num_envs": 4, "num_steps": 24, "threads": 1, **settings})
    envs = script.make_envs(args)
    agent = script.Agent(args, envs)
    bonus = script.Bonus(args, envs)
    rollout, _ = script.collect_rollout(envs, agent, script.AdaReg(), args)
    return Parts(args, envs, agent, bonus, rollout)


def make_rollout(script, **fields):
    """Return a Rollout with the given fields, and None in the others."""
    tensors = {name: torch.as_tensor(value) for name, value in fields.items()}
    return script.Rollout(**dict.fromkeys(script.Rollout._fields) | tensors)


def record_seeds(step=0, **settings):
    """Return the seeds that `make_envs` gives its environments. They do not depend on the task."""
    args = ride.Args(env_id="CartPole-v1", env_wrappers=["toy_envs:SeedRecorder"], **settings)
    ride.make_envs(args, step).close()
    return SeedRecorder.seeds[-args.num_envs :]


def flatten_weights(module):
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach().clone()


def train_ppo(script, run_directory, *flags):
    """Train for four rollouts of 4 × 16 steps, unless `flags` override that."""
    sizes = ["--num-envs", "4", "--num-steps", "16", "--total-timesteps", "256", "--threads", "1"]
    return script.train(script.parse_args(["--run-dir", str(run_directory), *sizes, *flags]))


def read_episodes(run_directory):
    with open(run_directory / "episodes.csv") as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]

"""Converts a format 1 checkpoint to format 2 in memory. Its networks compute the same outputs as before."""

import json
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..files import UserError
from .checkpoint import FORMAT_1_WRAPPER, FORMAT_VERSION, UNSEEN_STEP, Checkpoint
from .format_1_observations import RandomEntry
from .scene import describe_spaces, has_engine
from .script import Script
from .settings import copy_args, make_args
from .weights import pad_format_1_weight

FROZEN_COUNT = 1e18  # running moments with this count no longer change
ADAREG_NAMES = {"best": "best_returns", "latest": "latest_returns", "longest": "longest_episode"}
MINIWORLD_FRAME_SIZE = {"obs_width": 80, "obs_height": 60}


class Reading(NamedTuple):
    """How a script reads one observation."""

    family: str
    frame: np.ndarray
    is_vizdoom: bool
    is_miniworld: bool


def convert_checkpoint(checkpoint: Checkpoint, script: Script) -> Checkpoint:
    """Return the converted checkpoint, less the entries that depend on episodes.csv. This makes the environment."""
    with torch.random.fork_rng(devices=[]):
        args, entries = convert_ppo(checkpoint, script) if script.is_ppo else convert_a3c(checkpoint, script)
    config = json.loads(json.dumps(asdict(args)))
    config |= {"script": checkpoint["config"]["script"], "format_version": FORMAT_VERSION}
    kept_entries = {name: value for name, value in checkpoint.items() if name != "csv_bytes"}
    return {"notes": {}} | kept_entries | entries | {"config": config}


def convert_a3c(checkpoint: Checkpoint, script: Script) -> tuple[Any, Checkpoint]:
    """No weights change shape. Return the run's Args, and the new entries."""
    args = make_args(script, checkpoint["config"])
    with closing(script.module.Envs(args, np.zeros(1, int))) as envs:
        agent = script.module.Agent(args, envs.num_actions)
        inputs = torch.tensor(envs.frames[None]), torch.ones(1, 1, envs.num_actions + 1)
        load_weights("agent", agent, checkpoint["agent"], f"{args.env_id}, which has {envs.num_actions} actions")
    return args, compute_probe(agent, inputs)


@torch.no_grad()
def compute_probe(agent: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Checkpoint:
    return {"probe_inputs": inputs, "probe_outputs": agent(*inputs)}


def load_weights(name: str, network: nn.Module, state: dict[str, torch.Tensor], env_description: str) -> None:
    try:
        network.load_state_dict(state)
    except RuntimeError:
        raise UserError(
            f"The run's {name} does not fit {env_description}. "
            "Give the environment of training, or give the script as it was in training with --script."
        ) from None


def convert_ppo(checkpoint: Checkpoint, script: Script) -> tuple[Any, Checkpoint]:
    """Return the run's Args, and the entries that change."""
    settings = {"env_wrappers": []} | checkpoint["config"]
    reading = read_random_observation(script, settings)
    if needs_wrapper(reading, script, settings):
        settings["env_wrappers"] = [*settings["env_wrappers"], FORMAT_1_WRAPPER]
    if reading and reading.is_miniworld and not settings["env_id"].rpartition(":")[2].startswith("MiniWorld"):
        settings["env_kwargs"] = get_miniworld_kwargs(checkpoint, script, settings)
    args = make_args(script, settings)
    with closing(make_one_env(script, args)) as envs:
        agent = script.module.Agent(args, envs)
        entries = convert_network("agent", agent, checkpoint, envs)
        entries |= convert_network("bonus", script.bonus_class(args, envs), checkpoint, envs)
        entries["reader"] = envs.reader.state_dict()
        envs.step(np.zeros(1, int))
        entries |= compute_probe(agent, (torch.tensor(envs.obs), torch.tensor(envs.context)))
    adareg = script.module.AdaReg(args.adareg_k, args.adareg_eps, args.episode_norm, args.adareg)
    old_state = {ADAREG_NAMES.get(name, name): value for name, value in checkpoint["adareg"].items()}
    entries["adareg"] = adareg.state_dict() | old_state
    return args, entries


def make_one_env(script: Script, args: Any) -> Any:
    """Return the script's Envs in this process, with a reader that leaves values as they are."""
    envs = script.module.make_envs(copy_args(args, num_envs=1, num_steps=1, threads=0), UNSEEN_STEP)
    count, mean, variance = envs.reader.eval().moments
    count.fill_(FROZEN_COUNT if envs.family == "vector" else 0)  # features beside an image start with zero weights
    mean.zero_()
    variance.fill_(1)
    return envs


def read_random_observation(script: Script, settings: dict[str, Any], *last_wrappers: str) -> Reading | None:
    """Return None if the script refuses the environment."""
    wrappers = [*settings["env_wrappers"], f"{RandomEntry.__module__}:{RandomEntry.__name__}", *last_wrappers]
    try:
        envs = make_one_env(script, make_args(script, settings | {"env_wrappers": wrappers}))
    except SystemExit as error:
        if isinstance(error.code, str):
            return None
        raise
    with closing(envs):
        envs.step(np.zeros(1, int))
        base_env = envs.vector.envs[0].unwrapped
        return Reading(envs.family, envs.obs[:, -1], has_engine(base_env, "vizdoom"), has_engine(base_env, "miniworld"))


def needs_wrapper(reading: Reading | None, script: Script, settings: dict[str, Any]) -> bool:
    """Whether `reading`, which is today's, differs from that of format 1."""
    if reading is None:
        return True  # any cause other than the observation recurs with the wrapper, and is reported then
    if reading.is_vizdoom:  # the script's own wrapper comes last, and yields the same frames as before
        return False
    old_reading = read_random_observation(script, settings, FORMAT_1_WRAPPER)
    if old_reading is None or old_reading.family != reading.family:
        return True
    is_same_scale = (reading.frame.dtype == np.uint8) == (old_reading.frame.dtype == np.uint8)  # bytes are rescaled
    return not (is_same_scale and np.array_equal(np.float32(reading.frame), np.float32(old_reading.frame)))


def get_miniworld_kwargs(checkpoint: Checkpoint, script: Script, settings: dict[str, Any]) -> str:
    """Format 1 changed MiniWorld's default frame size only for ids that start with `MiniWorld`."""
    args = make_args(script, settings)
    with closing(make_one_env(script, args)) as envs, suppress(UserError):
        convert_network("agent", script.module.Agent(args, envs), checkpoint, envs)
        return settings["env_kwargs"]
    return json.dumps(MINIWORLD_FRAME_SIZE | json.loads(settings["env_kwargs"]))


def convert_network(name: str, network: Any, checkpoint: Checkpoint, envs: Any) -> Checkpoint:
    """Load the entry `name` into `network`, and return that entry and its optimiser's in their new shapes."""
    shapes = {key: value.shape for key, value in network.state_dict().items()}

    def pad(key: str, value: torch.Tensor) -> torch.Tensor:
        return pad_format_1_weight(key, value, shapes.get(key, value.shape), envs.num_features)

    entries: Checkpoint = {name: {key: pad(key, value) for key, value in checkpoint[name].items()}}
    load_weights(name, network, entries[name], f"{checkpoint['config']['env_id']}, which has {describe_spaces(envs)}")
    if optimizer_state := checkpoint.get(f"{name}_optimizer"):
        keys = list_optimized_keys(network)
        statistics = {
            index: {label: pad(keys[index], value) if value.ndim else value for label, value in state.items()}
            for index, state in optimizer_state["state"].items()
        }
        entries[f"{name}_optimizer"] = optimizer_state | {"state": statistics}
    return entries


def list_optimized_keys(network: Any) -> list[str]:
    """Return the parameters' names in the order by which the optimiser's state numbers them."""
    keys: dict[nn.Parameter, str] = {parameter: key for key, parameter in network.named_parameters()}
    return [keys[parameter] for group in network.optimizer.param_groups for parameter in group["params"]]

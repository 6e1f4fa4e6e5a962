"""Small runs of any of the five scripts, and the files that they write."""

import json
from importlib import import_module
from unittest.mock import patch

import torch
from processes import PythonProcess, get_warm_context

NAMES = ["ppo_ride_adareg", "ppo_count_adareg", "ppo_agac_adareg", "ppo_e3b_adareg", "a3c_tcmemory"]
SCRIPTS = {name: import_module(name) for name in NAMES}
PPO = NAMES[0]  # test_copies.py shows that the other PPO scripts have the same shared code
A3C = NAMES[-1]
BATCH_SIZE = 20  # steps: one episode of Lever in each of two environments

PPO_SETTINGS = {"adareg_k": 3, "update_epochs": 1}
A3C_SETTINGS = dict(num_workers=1, tc_pretrain_steps=0, resolution=16, tc_width=1, tc_k=1, tc_gap=2, tc_interval=20)


def make_settings(name, run_directory, total_timesteps, env_id="toy_envs:Lever-v0", **env_kwargs):
    """Return the Args fields of a small run on Lever or a subclass of it."""
    shape = [16, 16, 3] if name == A3C else [3]
    settings = dict(run_dir=str(run_directory), total_timesteps=total_timesteps, num_envs=2, num_steps=10, ext_coef=1)
    settings |= dict(env_id=env_id, env_kwargs=json.dumps({"shape": shape} | env_kwargs))
    settings["threads"] = 1
    return settings | (A3C_SETTINGS if name == A3C else PPO_SETTINGS)


def make_flags(*args, **kwargs):
    """Return `make_settings` as command-line flags."""
    return [f"--{field.replace('_', '-')}={value}" for field, value in make_settings(*args, **kwargs).items()]


def train_args(name, args):
    """Train in this process. A3C's workers are forked from the warm server, which saves importing torch."""
    context = get_warm_context()
    with patch("multiprocessing.get_context", lambda method: context):
        return SCRIPTS[name].train(args)


def train_script(name, flags):
    return train_args(name, SCRIPTS[name].parse_args(flags))


def start_script(name, flags, directory, prepare=None):
    return PythonProcess([SCRIPTS[name].__file__, *flags], directory, prepare)


def load_checkpoint(run_directory):
    return torch.load(run_directory / "checkpoint.pt", weights_only=True)


def read_json(path):
    return json.loads(path.read_bytes())


def read_files(run_directory):
    """Return the content of each file, except the lock and other hidden files."""
    return {path.name: path.read_bytes() for path in run_directory.glob("[!.]*")}


def assert_equal_tensors(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)

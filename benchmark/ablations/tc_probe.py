"""a3c_tcmemory.py, followed by random walks in --env-id that measure its TC-network.

summary.json gains `probe_accuracy`, and `posm`, the share of frames that a memory stores. With --total-timesteps equal
to --tc-pretrain-steps, they measure a network that has seen the training maze alone.
"""

import json
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import a3c_tcmemory as a3c
from a3c_tcmemory import Args

from ..baselines.command import run_command
from ..files import write_text


@torch.no_grad()
def probe_network(args: Args, walk_count: int = 30) -> dict[str, float]:
    """Measure the TC-network in `args.run_dir` on `walk_count` random walks, until the first of them ends."""
    checkpoint = a3c.load_checkpoint(Path(args.run_dir, "checkpoint.pt"))
    args = replace(args, num_envs=walk_count, maze_text=checkpoint["config"]["maze_text"])
    stored_shares = []
    with torch.random.fork_rng(devices=[]), closing(a3c.Envs(args, a3c.make_seeds(args, 0, "probe"))) as envs:
        torch.manual_seed(args.seed)
        bonus = a3c.Bonus(args, envs.num_actions, torch.device("cpu"))
        bonus.network.load_state_dict(checkpoint["bonus"])
        memory = a3c.Memory(args, bonus.network, walk_count)
        memory.start_episodes(envs.t == 0, torch.as_tensor(envs.frames))
        while not envs.done.any():
            unroll = a3c.collect_random_walk(envs, np.arange(walk_count), 1)
            bonus.ring.add(unroll)
            frames, actions = torch.as_tensor(unroll.frames[0]), torch.as_tensor(unroll.actions[0])
            memory.reward(frames, actions, torch.as_tensor(envs.frames))
            stored_shares.append(float(memory.stored.float().mean()))
    all_envs = np.ones(walk_count, bool)
    if not bonus.ring.has_far_pairs(all_envs):
        sys.exit(f"The probe needs episodes of more than --tc-gap × --tc-k = {bonus.ring.far_gap} steps.")
    accuracy = np.mean([bonus.measure_accuracy(all_envs) for _ in range(8)])
    return {"probe_accuracy": float(accuracy), "posm": float(np.mean(stored_shares))}


def train(args: Args) -> dict[str, Any]:
    if not args.run_dir:
        sys.exit("tc_probe needs --run-dir.")
    summary = a3c.train(args) | probe_network(args)
    write_text(Path(args.run_dir, "summary.json"), json.dumps(summary, indent=2))
    return summary


if __name__ == "__main__":
    run_command(lambda: train(a3c.parse_args()))

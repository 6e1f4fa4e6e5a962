"""Chooses the player for a run's script, and makes its episodes repeatable."""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager

import numpy as np
import torch

from ..files import UserError
from .a3c_player import A3CPlayer
from .format_1_players import Format1A3CPlayer, Format1PPOPlayer
from .ppo_player import PPOPlayer
from .trained_run import TrainedRun


def open_ppo_player(run: TrainedRun, env_count: int, seed: int) -> AbstractContextManager[PPOPlayer]:
    return open_player(Format1PPOPlayer if run.script.format_version == 1 else PPOPlayer, run, env_count, seed)


def open_a3c_player(run: TrainedRun, env_count: int, seed: int) -> AbstractContextManager[A3CPlayer]:
    return open_player(Format1A3CPlayer if run.script.format_version == 1 else A3CPlayer, run, env_count, seed)


@contextmanager
def open_player[Player: PPOPlayer | A3CPlayer](
    player_class: Callable[[TrainedRun, int, int], Player], run: TrainedRun, env_count: int, seed: int
) -> Iterator[Player]:
    with seed_process(seed):
        try:
            player = player_class(run, env_count, seed)
        except SystemExit as error:
            if run.has_other_env and isinstance(error.code, str):  # the script's message may name a training flag
                raise UserError(f"The run's settings do not apply to {run.args.env_id}: {error.code}") from None
            raise
        with closing(player):
            player.restore()
            yield player


@contextmanager
def seed_process(seed: int) -> Iterator[None]:
    """Seed the global generators, from which environments may draw, and use one torch thread within the block."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.set_num_threads(1)
        torch.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        yield

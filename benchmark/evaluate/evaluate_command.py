"""The `evaluate` command."""

from dataclasses import dataclass

from .options import PlayOptions, check_play_options
from .process import prepare_process
lazy from .evaluation import evaluate_run
lazy from .trained_run import open_run

MAX_EPISODE_COUNT = 10_000


@dataclass(kw_only=True)
class Options(PlayOptions):
    """Measure a checkpoint's return on episodes with seeds that training did not use."""

    command_name = "evaluate"

    episodes: int | None = None
    """by default 100, or 16 for A3C and the baselines"""
    max_steps: int = 100_000
    """cut off an episode at this length"""


def main(options: Options) -> None:
    check_play_options(options.seed, options.episodes, MAX_EPISODE_COUNT, options.max_steps)
    with prepare_process(options.run_directory):
        evaluate_run(open_run(options), options.episodes, options.seed, options.greedy, options.max_steps)

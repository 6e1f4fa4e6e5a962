"""The `watch` command."""

from dataclasses import dataclass

from .options import PlayOptions, check_play_options
from .process import prepare_process
lazy from .a3c_figures import watch_a3c_run
lazy from .ppo_figures import watch_ppo_run
lazy from .trained_run import open_run

MAX_EPISODE_COUNT = 12


@dataclass(kw_only=True)
class Options(PlayOptions):
    """Write watch.gif, which shows the agent, and visits.png, a map of its visits, into the run directory."""

    command_name = "watch"

    episodes: int = 3
    """the number of episodes to record"""
    max_steps: int = 2000
    """cut off an episode at this length"""


def main(options: Options) -> None:
    check_play_options(options.seed, options.episodes, MAX_EPISODE_COUNT, options.max_steps)
    with prepare_process(options.run_directory):
        run = open_run(options)
        watch_run = watch_ppo_run if run.script.is_ppo else watch_a3c_run
        watch_run(run, range(options.seed, options.seed + options.episodes), options.greedy, options.max_steps)

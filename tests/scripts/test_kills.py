"""SIGKILL at random times. With a checkpoint after every batch, many kills interrupt a write."""

import os
import random
import signal
import sys
import time
from functools import partial

import pytest
from any_script import A3C, BATCH_SIZE, PPO, SCRIPTS, load_checkpoint, make_flags, start_script, train_script
from ppo_helpers import read_episodes

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork")

# Each file is replaced at the start of a run. The last two are replaced again at every checkpoint.
KILL_POINTS = [("config.json", 1), ("episodes.csv", 1), ("checkpoint.pt", 1), ("checkpoint.pt", 3), ("summary.json", 3)]


def kill_before_replacing(file_name, occurrence):
    destinations = []

    def on_audit_event(event, arguments):
        if event == "os.rename":
            destinations.append(os.path.basename(arguments[1]))
            if destinations.count(file_name) == occurrence:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(on_audit_event)


def count_rows(run_directory):
    return (run_directory / "episodes.csv").read_bytes().count(b"\n") - 1


def check_consistency(name, checkpoint, episodes):
    """The checkpoint must agree with the rows before it, however many kills lie between them."""
    batch_count = checkpoint["step"] // BATCH_SIZE
    assert [row["step"] for row in episodes] == [BATCH_SIZE * (i // 2 + 1) for i in range(2 * batch_count)]
    assert checkpoint["returns"] == [row["return"] for row in episodes][-100:]
    seconds = [row["seconds"] for row in episodes]
    assert seconds == sorted(seconds)
    if name == A3C:
        assert checkpoint["bonus_optimizer"]["state"][0]["step"] == batch_count
        assert checkpoint["agent_optimizer"]["count"] >= batch_count  # the worker runs ahead of the parent
        return
    for optimizer in ("agent_optimizer", "bonus_optimizer"):
        assert checkpoint[optimizer]["state"][0]["step"] == 4 * batch_count
    adareg = SCRIPTS[name].AdaReg(k=3)
    for row in episodes:
        adareg.end_episode(row["return"])
        assert row["c_ext"] == adareg.c_ext
    assert checkpoint["adareg"] == adareg.state_dict() | {"longest_episode": 10}
    assert checkpoint["normalizer"]["moments"].tolist() != [1, 0]


@pytest.mark.parametrize(
    "name, kill_points",
    [  # None is a random time
        (PPO, [*KILL_POINTS, None, None, *KILL_POINTS[:3], None]),
        (A3C, [("checkpoint.pt", 1), ("checkpoint.pt", 3), ("summary.json", 4), None, None]),
    ],
)
def test_a_run_survives_repeated_kills(name, kill_points, tmp_path):
    flags = [*make_flags(name, tmp_path, 1e9), "--resume", "--checkpoint-seconds=0.001"]
    rng = random.Random(name)
    saved_lines = []
    for kill_point in kill_points:
        if kill_point:
            result = start_script(name, flags, tmp_path, partial(kill_before_replacing, *kill_point)).wait()
            assert result.exit_code == -signal.SIGKILL, result
        else:
            target_count = count_rows(tmp_path) + 2
            with start_script(name, flags, tmp_path) as process:
                process.wait_until(lambda target_count=target_count: count_rows(tmp_path) >= target_count)
                time.sleep(rng.uniform(0, 0.06))
        if saved_lines or (tmp_path / "checkpoint.pt").exists():
            step = load_checkpoint(tmp_path)["step"]
            lines = (tmp_path / "episodes.csv").read_text().splitlines()[: 1 + 2 * step // BATCH_SIZE]
            assert lines[: len(saved_lines)] == saved_lines
            saved_lines = lines
    assert step >= 4 * BATCH_SIZE
    assert train_script(name, [*flags, f"--total-timesteps={step + BATCH_SIZE}"])["finished"]
    assert (tmp_path / "episodes.csv").read_text().splitlines()[:-2] == saved_lines
    check_consistency(name, load_checkpoint(tmp_path), read_episodes(tmp_path))
    assert not list(tmp_path.glob("*.tmp"))

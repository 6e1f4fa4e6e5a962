"""--track, with the real wandb client in offline mode."""

import json
import os
import signal
from contextlib import suppress
from functools import partial

import psutil
import pytest
from any_script import PPO, load_checkpoint, make_flags, start_script
from envs.engine_helpers import is_running
from ppo_helpers import read_episodes
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
lazy from wandb.proto.wandb_internal_pb2 import Record

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork")


def configure_wandb(home_directory, group):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_"))]:
        del os.environ[name]
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HOME=str(home_directory))
    if group:
        os.environ["WANDB_RUN_GROUP"] = group


def start_tracked_run(run_directory, total_timesteps, *flags, group=None):
    flags = [*make_flags(PPO, run_directory, total_timesteps), "--track", "--resume", *flags]
    return start_script(PPO, flags, run_directory.parent, partial(configure_wandb, run_directory.parent, group))


def read_records(path):
    """Parse LevelDB's log format: after a 7-byte header, a checksum, a length and a type precede each record."""
    records = []
    data = path.read_bytes()[7:]
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        records.append(Record.FromString(data[7:end]))
        data = data[end:]
    return records


def read_sessions(run_directory):
    """Return the records of each process that has tracked the run, oldest first."""
    paths = sorted(run_directory.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime)
    return [read_records(path) for path in paths]


def get_identity(records):
    return next(record.run for record in records if record.HasField("run"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The run `resumed` has two sessions, and `grouped` has one with $WANDB_RUN_GROUP."""
    directory = tmp_path_factory.mktemp("tracked")
    for name, total_timesteps, group in [("resumed", 40, None), ("grouped", 20, "second arm"), ("resumed", 60, None)]:
        result = start_tracked_run(directory / name, total_timesteps, group=group).wait()
        assert result.exit_code == 0, result.errors
    return directory


def test_each_scalar_is_mirrored_once(runs):
    actual = []
    for records in read_sessions(runs / "resumed"):
        for record in records:
            items = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
            if items:
                actual.append((items["_step"], items["losses/entropy"]))
    events = EventAccumulator(str(runs / "resumed")).Reload().Scalars("losses/entropy")
    assert actual == [(event.step, event.value) for event in events]
    assert [step for step, _ in actual] == [20, 40, 60]


def test_a_run_keeps_its_id_across_resumes_and_takes_the_given_group(runs):
    first, resumed = map(get_identity, read_sessions(runs / "resumed"))
    [other] = map(get_identity, read_sessions(runs / "grouped"))
    assert first.run_id == resumed.run_id != other.run_id
    assert first.run_group == resumed.run_group != other.run_group == "second arm"


def test_sigterm_to_every_process_leaves_a_checkpoint(tmp_path):
    """Slurm and systemd also signal wandb's service, which exits during the rollout."""
    run_directory = tmp_path / "run"
    path = run_directory / "episodes.csv"
    with start_tracked_run(run_directory, 1e9, "--num-steps=500") as process:
        process.wait_until(lambda: path.exists() and path.read_text().count("\n") > 1)
        descendants = process.find_descendants()
        assert descendants
        for member in [psutil.Process(process.pid), *descendants]:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGTERM)
        result = process.wait()
    assert result.exit_code == 143, result.errors
    assert "Traceback" not in result.errors
    assert load_checkpoint(run_directory)["step"] == read_episodes(run_directory)[-1]["step"]
    assert not any(map(is_running, descendants))

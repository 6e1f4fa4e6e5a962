"""Faults of the disk, the run directory, the checkpoint, the flags and the environment."""

import math
import os
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import psutil
import pytest
import torch
from any_script import (
    A3C,
    BATCH_SIZE,
    NAMES,
    PPO,
    SCRIPTS,
    load_checkpoint,
    make_flags,
    read_files,
    read_json,
    start_script,
    train_script,
)
from ppo_helpers import read_episodes

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork")


class FinishedRun(NamedTuple):
    """A run of 100 steps and 10 episodes, and the flags that would extend it to 200 steps."""

    name: str
    directory: Path
    flags: list[str]


@pytest.fixture(scope="module", params=[PPO, A3C])
def original_run(request, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("original")
    train_script(request.param, make_flags(request.param, run_directory, 100))
    return request.param, run_directory


@pytest.fixture
def run(original_run, tmp_path):
    name, original_directory = original_run
    run_directory = shutil.copytree(original_directory, tmp_path / "run")
    return FinishedRun(name, run_directory, [*make_flags(name, run_directory, 200), "--resume"])


def check_refusal(run, message, *flags):
    """Resuming must exit with a one-line message, and change no file."""
    expected_files = read_files(run.directory)
    with pytest.raises(SystemExit, match=message) as refusal:
        train_script(run.name, [*run.flags, *flags])
    assert "\n" not in refusal.value.code
    assert read_files(run.directory) == expected_files


def check_failure(result, cause):
    assert result.exit_code == 1
    assert cause in result.errors.splitlines()[-1]
    assert "Traceback" not in result.errors


def limit_file_size(file_name):
    """Once a file with `file_name` in its name is opened for writing, refuse any write past a file's byte 500."""
    import resource  # POSIX only

    def on_audit_event(event, arguments):
        if event == "open" and file_name in str(arguments[0]) and arguments[2] & os.O_WRONLY:
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))

    sys.addaudithook(on_audit_event)


@pytest.mark.parametrize("original_run", [PPO], indirect=True)
@pytest.mark.parametrize("file_name", ["config.json", "checkpoint.pt"])
def test_a_full_disk_stops_the_run_and_loses_nothing(file_name, run, tmp_path):
    expected_rows = read_episodes(run.directory)
    expected_checkpoint = read_files(run.directory)["checkpoint.pt"]
    process = start_script(run.name, run.flags, tmp_path, partial(limit_file_size, file_name))
    check_failure(process.wait(), "File too large")
    assert read_files(run.directory)["checkpoint.pt"] == expected_checkpoint
    assert read_episodes(run.directory) == expected_rows
    assert train_script(run.name, run.flags)["steps"] == 200
    assert read_episodes(run.directory)[:10] == expected_rows
    assert len(read_episodes(run.directory)) == 20


def drop_root_at_the_first_write():
    """Root ignores permissions. Another user may be unable to import libraries, so the change comes late."""

    def on_audit_event(event, arguments):
        is_in_run_directory = event == "open" and not os.path.isabs(str(arguments[0]))
        if is_in_run_directory and arguments[2] & (os.O_WRONLY | os.O_RDWR) and os.geteuid() == 0:
            os.seteuid(65534)

    sys.addaudithook(on_audit_event)


def test_a_read_only_directory_is_refused(run):
    expected_files = read_files(run.directory)
    for path in [*run.directory.iterdir(), run.directory]:
        path.chmod(0o555)
    result = start_script(run.name, [*run.flags, "--run-dir=."], run.directory, drop_root_at_the_first_write).wait()
    run.directory.chmod(0o755)
    check_failure(result, "Permission denied")
    assert read_files(run.directory) == expected_files


def test_a_second_process_is_refused_while_a_run_is_live(run, tmp_path):
    with start_script(run.name, [*run.flags, "--total-timesteps=1e9"], tmp_path) as first:
        first.wait_until(lambda: len(read_episodes_text(run).splitlines()) > 11)
        with pytest.raises(SystemExit, match="(?i)another process"):
            train_script(run.name, run.flags)
        assert first.process.is_alive()
        assert read_json(run.directory / "config.json")["total_timesteps"] == 1e9


def read_episodes_text(run):
    return (run.directory / "episodes.csv").read_text()


class RunsCallback(gym.Wrapper):
    """Calls each of `callbacks` once, when the first instance is constructed."""

    callbacks = []

    def __init__(self, env):
        super().__init__(env)
        while self.callbacks:
            self.callbacks.pop()()


@pytest.mark.parametrize("name", [PPO, A3C])
def test_a_run_that_finishes_during_another_start_is_not_overwritten(name, tmp_path):
    flags = make_flags(name, tmp_path, 40)
    args = SCRIPTS[name].parse_args([*flags, "--env-wrappers", f"{__name__}:RunsCallback"])
    RunsCallback.callbacks.append(lambda: train_script(name, [*flags, "--seed=2"]))
    with pytest.raises(SystemExit, match="(?i)another process|in use"):
        SCRIPTS[name].train(args)
    assert read_json(tmp_path / "config.json")["seed"] == load_checkpoint(tmp_path)["config"]["seed"] == 2
    assert len(read_episodes(tmp_path)) == 4


class MakesDirectoryOnLoad:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def flip_weight_bit(path):
    data = bytearray(path.read_bytes())
    weight = max(load_checkpoint(path.parent)["agent"].values(), key=torch.numel)
    data[data.index(weight.numpy().tobytes()[:64]) + 5] ^= 1
    path.write_bytes(data)


def edit_checkpoint(path, part_name, **entries):
    checkpoint = load_checkpoint(path.parent)
    checkpoint[part_name].update(entries)
    torch.save(checkpoint, path)


DAMAGED = "checkpoint.pt is damaged"
DAMAGE = {
    "missing": (Path.unlink, DAMAGED),
    "empty": (lambda path: path.write_bytes(b""), DAMAGED),
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:-100]), DAMAGED),
    "one bit": (flip_weight_bit, DAMAGED),
    "foreign": (lambda path: torch.save({"model": torch.zeros(3)}, path), DAMAGED),
    "code": (lambda path: edit_checkpoint(path, "config", code=MakesDirectoryOnLoad(path.with_name("ran"))), DAMAGED),
    "script": (lambda path: edit_checkpoint(path, "config", script="other"), "script.*other"),
    "newer format": (lambda path: edit_checkpoint(path, "config", format_version=99), "format_version.*99"),
    "older format": (lambda path: edit_checkpoint(path, "config", format_version=1), "benchmark migrate"),
    "network": (lambda path: edit_checkpoint(path, "agent", layer=torch.zeros(1)), "agent.*layer"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_checkpoint_is_refused_by_name(kind, run):
    damage, message = DAMAGE[kind]
    damage(run.directory / "checkpoint.pt")
    check_refusal(run, message)


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again(run):
    (run.directory / "checkpoint.pt").unlink()
    (run.directory / "summary.json").unlink()
    train_script(run.name, run.flags)
    assert len(read_episodes(run.directory)) == 20


@pytest.mark.parametrize(
    "flag, message",
    [
        ("--no-resume", "in use"),
        ("--seed=2", "seed.* 1.* 2"),
        ("--learning-rate=0.1", "learning.rate"),
        ("--total-timesteps=80", "total.timesteps.* 100.* 80"),
    ],
)
def test_settings_that_contradict_the_run_are_refused(flag, message, run):
    check_refusal(run, message, flag)


def test_another_script_is_refused(run):
    other_name = "ppo_count_adareg"
    check_refusal(
        FinishedRun(other_name, run.directory, make_flags(other_name, run.directory, 200)), run.name, "--resume"
    )


def test_a_damaged_config_is_refused_when_it_supplies_the_settings(run):
    os.truncate(run.directory / "config.json", 20)
    check_refusal(run._replace(flags=["--resume", "--run-dir", str(run.directory)]), "config.json is damaged")


@pytest.mark.parametrize("damage", [Path.unlink, partial(os.truncate, length=20)], ids=["missing", "truncated"])
def test_lost_episode_rows_are_refused(damage, run):
    damage(run.directory / "episodes.csv")
    expected_files = read_files(run.directory)
    with pytest.raises((SystemExit, OSError), match="episodes.csv"):  # `main` prints an OSError as one line
        train_script(run.name, run.flags)
    assert read_files(run.directory) == expected_files


RESAVES = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "BOM": lambda text: "\ufeff" + text,
    "no final newline": str.rstrip,
    "empty rows": lambda text: text.replace("\n", "\n\n") + ",,,,\n",
    "quoted": lambda text: "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines()),
    "spaces": lambda text: text.replace(",", ", "),
    "capitalised header": lambda text: text.replace("step,seconds,return", "Step,Seconds,Return"),
    "partial last row": lambda text: text + "120,1.",
}


@pytest.mark.parametrize("original_run", [PPO], indirect=True)
@pytest.mark.parametrize("kind", RESAVES)
def test_a_resume_keeps_the_rows_of_a_csv_that_was_saved_again(kind, run):
    expected_rows = read_episodes(run.directory)
    (run.directory / "episodes.csv").write_text(RESAVES[kind](read_episodes_text(run)), "utf-8", newline="")
    train_script(run.name, run.flags)
    rows = read_episodes(run.directory)
    assert rows[:10] == expected_rows
    assert [row["step"] for row in rows[10:]] == [120, 120, 140, 140, 160, 160, 180, 180, 200, 200]


def test_env_kwargs_are_compared_by_value(run):
    env_kwargs = read_json(run.directory / "config.json")["env_kwargs"]
    check_refusal(run, "env.kwargs", "--env-kwargs", env_kwargs.replace("{", '{"scale": 2, '))
    reformatted = env_kwargs.replace(" ", "\n")
    assert train_script(run.name, [*run.flags, "--total-timesteps=100", "--env-kwargs", reformatted])["finished"]


@pytest.mark.parametrize("name, nan_field", [(PPO, "reward"), (A3C, "reward"), *((name, "obs") for name in NAMES[:4])])
def test_nan_stops_the_run_at_the_last_finite_checkpoint(name, nan_field, tmp_path):
    dtype = "uint8" if name == A3C else "float32"
    flags = make_flags(name, tmp_path, 1000, nan_field=nan_field, nan_after=35, dtype=dtype)
    check_failure(start_script(name, [*flags, "--checkpoint-seconds=0.001"], tmp_path).wait(), "not finite")
    checkpoint = load_checkpoint(tmp_path)
    assert checkpoint["step"] == 3 * BATCH_SIZE
    assert all(math.isfinite(row["return"]) for row in read_episodes(tmp_path))
    assert all(tensor.isfinite().all() for part in ("agent", "bonus") for tensor in checkpoint[part].values())


@pytest.mark.parametrize(
    "name, error", [(PPO, "RuntimeError"), (PPO, "EOFError"), (PPO, "ConnectionError"), (A3C, "BrokenPipeError")]
)
def test_the_environments_own_error_is_the_last_line(name, error, tmp_path):
    result = start_script(name, make_flags(name, tmp_path, 100, "toy_envs:Faulty-v0", error=error), tmp_path).wait()
    assert result.exit_code == 1
    assert result.errors.endswith(f"{error}: the simulator broke\n")
    assert load_checkpoint(tmp_path)["step"] == 0


ZERO_IS_VALID = ("coef", "gamma", "gae_lambda", "adareg_eps", "seed", "episode_norm", "stop_at_return")
ZERO_IS_VALID += ("alpha", "beta", "threshold", "pretrain_steps")


@pytest.mark.parametrize("name", NAMES)
def test_every_number_is_refused_when_out_of_range(name, tmp_path):
    script = SCRIPTS[name]
    args = script.Args(run_dir=str(tmp_path / "run"), env_id="CartPole-v1")
    for field, default in vars(args).items():
        if default is not None and type(default) not in (int, float):
            continue
        values = [-math.inf, math.nan, math.inf, 10**30]
        if field != "stop_at_return":
            values.append(-1)
        if field == "clip_coef" or not field.endswith(ZERO_IS_VALID):
            values.append(0)
        for value in values:
            with pytest.raises(SystemExit, match=f"--{field.replace('_', '-')}"):
                script.train(replace(args, **{field: value}))
    assert not list(tmp_path.iterdir())


MINIGRID = ["--env-id=MiniGrid-KeyCorridorS3R3-v0", "--env-kwargs={}"]
SHARED_MISTAKES = [
    (["--total-timesteps=19"], "--total-timesteps"),
    (["--env-kwargs={'shape': [3]}"], "--env-kwargs"),
    (["--env-kwargs=[3]"], "--env-kwargs"),
    (['--env-kwargs={"shape": [3], "colour": 3}'], "colour"),
    (["--env-id=Pendulum-v1", "--env-kwargs={}"], "Discrete"),
    (["--env-id=CartPol-v1"], "Did you mean: `CartPole`"),
    (["--env-id=no_such_module:Task-v0"], "no_such_module"),
    (["--env-wrappers=toy_envs:NoSuchWrapper"], "NoSuchWrapper"),
    (["--gamma=nan"], "--gamma"),
    (["--resume"], "--run-dir"),
    (["--track"], "pip install wandb"),
    (["--init-from=no_such_run"], "no_such_run"),
]
PPO_MISTAKES = [
    (["--env-id=MiniGrid-KeyCoridorS3R3-v0"], "KeyCorridorS3R3"),
    ([*MINIGRID, '--env-kwargs={"agent_view_size": 4}'], "AssertionError"),
    (["--count-key=position"], "--count-key view"),
    (["--num-minibatches=7"], "minibatches"),
]


@pytest.mark.parametrize(
    "name, flags, message",
    [
        *((name, *mistake) for name in (PPO, A3C) for mistake in SHARED_MISTAKES),
        *((PPO, *mistake) for mistake in PPO_MISTAKES),
        ("ppo_e3b_adareg", [*MINIGRID, "--preset=paper", "--num-minibatches=4"], "--preset tuned"),
    ],
)
def test_a_mistake_gets_one_line_and_no_directory(name, flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(SystemExit, match=message) as refusal:
        train_script(name, [*make_flags(name, "", 100), *flags])
    assert "\n" not in refusal.value.code
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name, flags",
    [
        (PPO, ["--num-envs=32", "--num-steps=65536"]),  # 211 GB of frames
        (A3C, ["--num-envs=256", "--num-steps=2048", "--resolution=128"]),  # 103 GB of frames as floats
    ],
)
def test_a_rollout_that_exceeds_the_memory_is_refused_before_the_directory_exists(name, flags, tmp_path, monkeypatch):
    memory = psutil.virtual_memory()._replace(available=16 * 10**9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    # If the check is missing, this environment fails at its first step, before the memory is allocated.
    small_flags = make_flags(name, tmp_path / "run", 1e7, "toy_envs:Faulty-v0", shape=[210, 160, 3])
    with pytest.raises(SystemExit, match="memory.*--num-envs"):
        train_script(name, [*small_flags, *flags])
    assert not list(tmp_path.iterdir())

"""`train` as a library function: in a notebook, a thread or a sweep."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from any_script import (
    A3C,
    NAMES,
    PPO,
    SCRIPTS,
    assert_equal_tensors,
    load_checkpoint,
    make_settings,
    read_json,
    start_script,
    train_args,
)
from ppo_helpers import read_episodes

GLOBAL_RANDOM = "toy_envs:GlobalRandom-v0"


def make_args(name, *settings, **overrides):
    return SCRIPTS[name].Args(**make_settings(name, *settings) | overrides)


def read_returns(run_directory):
    return [row["return"] for row in read_episodes(run_directory)]


def check_equal_runs(name, actual_directory, expected_directory):
    assert read_returns(actual_directory) == read_returns(expected_directory) != []
    if name != A3C:  # whose worker updates the weights asynchronously
        for part in ("agent", "bonus"):
            assert_equal_tensors(load_checkpoint(actual_directory)[part], load_checkpoint(expected_directory)[part])


def get_process_state():
    return {
        "handlers": [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)],
        "signal_mask": signal.pthread_sigmask(signal.SIG_BLOCK, []) if os.name == "posix" else None,
        "thread_count": torch.get_num_threads(),
        "random": random.getstate(),
        "numpy": [np.asarray(part).tolist() for part in np.random.get_state()],
        "torch": torch.get_rng_state().tolist(),
        "directory": os.getcwd(),
    }


@pytest.mark.parametrize("name", NAMES)
def test_args_have_the_defaults_of_the_command_line(name):
    script = SCRIPTS[name]
    env_id = "toy_envs:Rendered-v0"
    assert script.Args(env_id=env_id) == script.parse_args(["--env-id", env_id])
    args = script.Args(env_id=env_id, preset="paper")
    assert args == script.parse_args(["--env-id", env_id, "--preset", "paper"])
    assert args.learning_rate == (7e-4 if name == A3C else 1e-3)
    # A given value is kept, even if it equals the default of `tuned`.
    tuned_rate = script.Args.learning_rate
    assert script.Args(env_id=env_id, preset="paper", learning_rate=tuned_rate).learning_rate == tuned_rate


@pytest.mark.parametrize("name, field, value", [(PPO, "adareg", "Off"), (PPO, "preset", "Paper"), (A3C, "preset", "")])
def test_an_invalid_choice_is_refused(name, field, value, tmp_path):
    with pytest.raises(SystemExit, match=f"--{field}"):
        train_args(name, make_args(name, tmp_path / "run", 40, **{field: value}))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [PPO, A3C])
def test_numpy_scalars_and_paths_give_a_run_that_resumes(name, tmp_path):
    scalars = dict(learning_rate=np.logspace(-3, -2, 2)[0], gamma=np.float32(0.5), seed=np.int64(3), cuda=np.False_)
    args = make_args(name, tmp_path, np.int32(40), run_dir=tmp_path, preset=np.str_("tuned"), **scalars)
    train_args(name, args)
    for config in (load_checkpoint(tmp_path)["config"], read_json(tmp_path / "config.json")):
        assert [config[field] for field in scalars] == [0.001, 0.5, 3, False]
    assert train_args(name, replace(args, resume=True, total_timesteps=80))["steps"] == 80


@pytest.mark.parametrize("name", [PPO, A3C])
def test_the_seed_alone_determines_a_run_in_any_thread(name, tmp_path):
    """The environment's rewards come from `random` and `np.random`."""
    train_args(name, make_args(name, tmp_path / "first", 60, GLOBAL_RANDOM))
    train_args(name, make_args(name, tmp_path / "other_seed", 60, GLOBAL_RANDOM, seed=2))
    assert set(read_returns(tmp_path / "first")).isdisjoint(read_returns(tmp_path / "other_seed"))
    random.seed()
    np.random.seed()
    torch.seed()
    with ThreadPoolExecutor() as executor:
        executor.submit(train_args, name, make_args(name, tmp_path / "second", 60, GLOBAL_RANDOM)).result()
    check_equal_runs(name, tmp_path / "second", tmp_path / "first")


@pytest.mark.parametrize("env_id", [GLOBAL_RANDOM, "toy_envs:Faulty-v0"])
@pytest.mark.parametrize("name", [PPO, A3C])
def test_train_restores_the_process_state(name, env_id, tmp_path, request):
    args = make_args(name, tmp_path, 40, env_id)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    expected = get_process_state()
    with suppress(RuntimeError, ChildProcessError):  # from the faulty environment
        train_args(name, args)
    assert get_process_state() == expected
    assert load_checkpoint(tmp_path)["step"] == (40 if env_id == GLOBAL_RANDOM else 0)


@pytest.mark.parametrize(
    "name, overrides",
    [
        (PPO, dict(preset="paper", num_minibatches=2, anneal_lr=True, bootstrap_timeouts=True, int_coef=0.5)),
        (
            PPO,
            dict(
                stop_at_return=-1e-5, bootstrap_timeouts=False, exp_name="-a name", env_wrappers=["gymnasium:Wrapper"]
            ),
        ),
        (A3C, dict(relative=False, env_wrappers=("gymnasium:Wrapper", "gymnasium:Wrapper"))),
    ],
)
@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_the_recorded_command_reproduces_a_run_started_from_python(name, overrides, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_args(name, make_args(name, "run", 60, GLOBAL_RANDOM, seed=5, **overrides))
    expected_directory = (tmp_path / "run").rename(tmp_path / "expected")
    expected_config = read_json(expected_directory / "config.json")
    file_name, *flags = expected_config["command"]
    assert file_name == f"{name}.py"
    result = start_script(name, flags, tmp_path).wait()
    assert result.exit_code == 0, result.errors
    config = read_json(tmp_path / "run/config.json")
    for key in ("command", "versions"):  # 60 is recorded as 60.0 here, and fewer engines may be loaded
        del config[key], expected_config[key]
    assert config == expected_config
    check_equal_runs(name, tmp_path / "run", expected_directory)

"""Whole runs: the run directory, resuming, stopping and learning."""

import os
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import any_script
import pytest
from any_script import (
    A3C,
    BATCH_SIZE,
    NAMES,
    PPO,
    assert_equal_tensors,
    load_checkpoint,
    make_flags,
    read_json,
    start_script,
    train_script,
)
from ppo_helpers import SCRIPTS, agac, count, read_episodes, ride, train_ppo
from processes import TESTS_DIRECTORY, TIMEOUT
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SHORT_EPISODES = ["--env-kwargs", '{"max_steps": 10}']
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


def test_the_run_directory(tmp_path):
    summary = train_ppo(ride, tmp_path, *SHORT_EPISODES)
    assert summary == read_json(tmp_path / "summary.json")
    assert (summary["steps"], summary["mean_return"], summary["finished"]) == (256, 0, True)
    config = read_json(tmp_path / "config.json")
    assert config.keys() == vars(ride.Args()).keys() | {"script", "format_version", "versions", "command"}
    assert (config["num_envs"], config["format_version"], config["versions"]["torch"]) == (4, 2, version("torch"))
    assert (tmp_path / "script.py").read_bytes() == Path(ride.__file__).read_bytes()
    episodes = read_episodes(tmp_path)
    assert list(episodes[0]) == ["step", "seconds", "return", "length", "c_ext"]
    assert [row["step"] for row in episodes] == [step for step in range(40, 256, 40) for _ in range(4)]
    assert set(EventAccumulator(str(tmp_path)).Reload().Tags()["scalars"]) >= {
        *("charts/episodic_return", "charts/episodic_length", "charts/SPS", "adareg/c_ext", "losses/value_loss"),
        *("losses/forward_loss", "losses/inverse_loss", "intrinsic/first_visit_share"),
    }


def test_a_run_reports_whether_any_step_was_rewarded(tmp_path, capsys):
    assert train_ppo(ride, tmp_path / "sparse", *SHORT_EPISODES)["rewarded"] is False
    assert "No step earned" in capsys.readouterr().out
    assert train_ppo(ride, tmp_path / "dense", "--env-id=CartPole-v1")["rewarded"] is True
    assert "No step earned" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags, expected",
    [
        ([], ["(7, 7, 3)", "direction", "view (not privileged)", "BatchedMiniGrid"]),
        (["--obs-keys=image", "--count-key=position"], ["direction", "mission", "position (privileged)"]),
        (["--env-id=CartPole-v1"], ["vector (4,)", "view (not privileged)", "InProcessVectorEnv"]),
    ],
)
def test_the_start_up_summary_describes_the_run(flags, expected, tmp_path, capsys):
    train_ppo(ride, tmp_path, "--total-timesteps=64", *flags)
    summary, _, conclusion = capsys.readouterr().out.partition("Finished")
    assert [text for text in [*expected, "cpu"] if text not in summary] == []
    assert ("mission" in summary) == ("mission" in expected)  # only unused keys are listed
    assert str(tmp_path) in conclusion


@pytest.mark.parametrize("script", SCRIPTS)
def test_resuming_restores_everything_and_extends(script, tmp_path):
    flags = ["--env-id=CartPole-v1", "--adareg-k=2", "--resume", "--anneal-lr", "--num-steps=64"]
    train_ppo(script, tmp_path, *flags, "--total-timesteps=512")
    before = load_checkpoint(tmp_path)
    old_rows = read_episodes(tmp_path)
    assert before["adareg"]["c_ext"] < 1
    train_ppo(script, tmp_path, *flags, "--total-timesteps=512")  # loads and saves, with no step between
    after = load_checkpoint(tmp_path)
    for key in ("config", "id"):
        assert after.pop(key) == before.pop(key)
    assert_equal_tensors(after, before)
    assert train_ppo(script, tmp_path, *flags, "--total-timesteps=1024")["steps"] == 1024
    assert read_episodes(tmp_path)[: len(old_rows)] == old_rows != read_episodes(tmp_path)
    learning_rates = [group["lr"] for group in load_checkpoint(tmp_path)["agent_optimizer"]["param_groups"]]
    assert learning_rates == pytest.approx([read_json(tmp_path / "config.json")["learning_rate"] / 4] * 2)


def interrupt_run(name, run_directory, total_timesteps, signal_number, *flags):
    """Send a signal to a run's process group once it has written four episodes, and return its result."""
    path = run_directory / "episodes.csv"
    flags = [*make_flags(name, run_directory, total_timesteps), *flags]
    with start_script(name, flags, run_directory.parent) as process:
        process.wait_until(lambda: path.exists() and path.read_text().count("\n") > 4)
        os.killpg(process.pid, signal_number)
        return process.wait()


@needs_posix
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("name", [PPO, A3C])
def test_a_signal_saves_every_episode_and_the_run_resumes(name, signal_number, tmp_path):
    run_directory = tmp_path / "run"
    result = interrupt_run(name, run_directory, 1e9, signal_number)
    assert (result.exit_code, result.errors) == (128 + signal_number, "")
    assert not read_json(run_directory / "summary.json")["finished"]
    step = load_checkpoint(run_directory)["step"]
    assert step == read_episodes(run_directory)[-1]["step"]
    total = step + 2 * BATCH_SIZE
    assert train_script(name, [*make_flags(name, run_directory, total), "--resume"])["finished"]
    assert [row["step"] for row in read_episodes(run_directory)] == sorted(2 * [*range(20, total + 1, BATCH_SIZE)])


@pytest.mark.parametrize("name", [PPO, A3C])
def test_resume_with_only_the_run_directory_uses_the_stored_settings(name, tmp_path):
    flags = ["--seed=7", "--gamma=0.5", "--env-wrappers=gymnasium.wrappers:RecordEpisodeStatistics"]
    with pytest.MonkeyPatch.context() as patch:  # a fault after two batches leaves an unfinished run
        patch.chdir(tmp_path)
        with pytest.raises((SystemExit, ChildProcessError), match="not finite"):
            faulty_flags = make_flags(name, "moved", 80, nan_field="reward", nan_after=25)
            train_script(name, [*faulty_flags, *flags, "--checkpoint-seconds=0.001"])
    run_directory = (tmp_path / "moved").rename(tmp_path / "run")
    expected = read_json(run_directory / "config.json") | {"resume": True, "run_dir": str(run_directory)}
    assert load_checkpoint(run_directory)["step"] == 40
    summary = train_script(name, ["--resume", "--run-dir", str(run_directory)])
    assert (summary["steps"], summary["finished"], len(read_episodes(run_directory))) == (80, True, 8)
    assert read_json(run_directory / "config.json") | {"command": None} == expected | {"command": None}
    assert list(tmp_path.iterdir()) == [run_directory]


@pytest.mark.parametrize("name", [PPO, "ppo_agac_adareg", "ppo_e3b_adareg"])
def test_init_from_starts_from_the_networks_of_a_run_at_step_0(name, tmp_path):
    train_script(name, make_flags(name, tmp_path / "source", 100))
    # The environment fails at its first step, so the checkpoint holds the initial state.
    flags = make_flags(name, tmp_path / "target", 100, "toy_envs:Faulty-v0")
    with pytest.raises(RuntimeError, match="the simulator broke"):
        train_script(name, [*flags, "--seed=2", f"--init-from={tmp_path / 'source'}"])
    source = load_checkpoint(tmp_path / "source")
    target = load_checkpoint(tmp_path / "target")
    assert_equal_tensors([target["agent"], target["bonus"]], [source["agent"], source["bonus"]])
    assert target["step"] == 0
    assert target["agent_optimizer"]["state"] == {}
    assert target["adareg"] == ride.AdaReg(k=3).state_dict()


def test_a_fine_tuned_run_resumes_from_its_own_checkpoint(tmp_path):
    train_script(PPO, make_flags(PPO, tmp_path / "source", 40))
    flags = [*make_flags(PPO, tmp_path / "target", 40), f"--init-from={tmp_path / 'source'}", "--resume"]
    train_script(PPO, flags)
    expected = load_checkpoint(tmp_path / "target")["agent"]
    (tmp_path / "source").rename(tmp_path / "moved")
    train_script(PPO, flags)
    assert_equal_tensors(load_checkpoint(tmp_path / "target")["agent"], expected)


def test_init_from_refuses_networks_of_another_shape(tmp_path):
    train_script(PPO, make_flags(PPO, tmp_path / "source", 20))
    with pytest.raises(SystemExit, match="source does not fit"):
        train_script(PPO, [*make_flags(PPO, tmp_path / "target", 20, shape=[5]), f"--init-from={tmp_path / 'source'}"])
    assert not (tmp_path / "target").exists()


@pytest.mark.parametrize("name", [PPO, A3C])
def test_stopping_waits_for_100_episodes(name, tmp_path):
    flags = [*make_flags(name, tmp_path, 1e5, scale=0, offset=1), "--num-envs=8", "--ext-coef=0"]
    if name == A3C:
        flags.append("--tc-interval=1000")
    summary = train_script(name, [*flags, "--stop-at-return=10"])
    assert (summary["steps"], summary["mean_return"], summary["finished"]) == (13 * 80, 10, True)


def test_short_successes_among_many_environments_do_not_stop_the_run(tmp_path):
    """The mean return is 0.4, but the first 100 episodes to end are all successes."""
    flags = ["--env-id=toy_envs:ShortSuccess-v0", "--num-envs=320", "--num-steps=2", "--update-epochs=1"]
    summary = train_ppo(count, tmp_path, *flags, "--stop-at-return=0.6", "--total-timesteps=12800")
    returns = [row["return"] for row in read_episodes(tmp_path)]
    assert returns[:100] == [1] * 100
    assert summary["steps"] == 12800
    assert summary["mean_return"] == pytest.approx(sum(returns[-960:]) / 960)


@pytest.mark.parametrize("name", [PPO, A3C])
def test_a_run_in_which_no_episode_ends_has_no_mean_return(name, tmp_path):
    summary = train_script(name, make_flags(name, tmp_path, 200, "toy_envs:Endless-v0"))
    assert (summary["finished"], summary["mean_return"], read_episodes(tmp_path)) == (True, None, [])


@pytest.mark.parametrize("env_id", ["toy_envs:VaryingInfo-v0", "toy_envs:LegacySeeded-v0"])
@pytest.mark.parametrize("name", [PPO, A3C])
def test_any_info_and_32_bit_seeding_are_accepted(name, env_id, tmp_path):
    summary = train_script(name, [*make_flags(name, tmp_path, 40, env_id, scale=0, offset=1), f"--seed={2**40}"])
    assert (summary["steps"], summary["mean_return"]) == (40, 10)


@needs_posix
@pytest.mark.parametrize("name", NAMES)
def test_ctrl_c_during_the_imports_prints_no_traceback(name, tmp_path):
    (tmp_path / "gymnasium.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    command = [sys.executable, any_script.SCRIPTS[name].__file__]
    result = subprocess.run(command, env={"PYTHONPATH": tmp_path}, cwd=tmp_path, capture_output=True, timeout=TIMEOUT)
    assert (result.returncode, result.stderr) == (-signal.SIGINT, b"")


@needs_posix
@pytest.mark.parametrize("name", [PPO, A3C])
def test_ctrl_c_while_an_environment_starts_prints_no_traceback(name, tmp_path):
    result = start_script(name, make_flags(name, "run", 100, "toy_envs:Interrupting-v0"), tmp_path).wait()
    assert (result.exit_code, result.errors) == (-signal.SIGINT, "")
    assert not list(tmp_path.iterdir())


def test_the_last_line_of_a_failure_in_a_spawned_worker_is_its_cause(tmp_path):
    """A new interpreter, since multiprocessing's resource tracker writes its warnings after the exit."""
    flags = make_flags(A3C, tmp_path, 100, "toy_envs:Faulty-v0")
    command = [sys.executable, any_script.SCRIPTS[A3C].__file__, *flags]
    result = subprocess.run(command, cwd=TESTS_DIRECTORY, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 1
    assert result.stderr.endswith("RuntimeError: the simulator broke\n")


@pytest.mark.parametrize(
    "name, scale, offset", [(PPO, 3000, 0), (PPO, 1, -5), (PPO, 1000, -9000), (A3C, 3000, 0), (A3C, 1, -5)]
)
def test_dense_negative_and_large_rewards_are_learned(name, scale, offset, tmp_path):
    flags = make_flags(name, tmp_path, 24_000 if name == A3C else 8000, scale=scale, offset=offset)
    if name == A3C:
        flags.append("--tc-interval=1000")
    target = 10 * (offset + 1.6 * scale)  # the mean action is 1 at random, and 2 at best
    summary = train_script(name, [*flags, "--num-envs=16", "--gamma=0.5", f"--stop-at-return={target}"])
    assert summary["mean_return"] >= target


@pytest.mark.parametrize("script", [ride, count, agac])
def test_the_paper_preset_trains_on_minigrid(script, tmp_path):
    assert train_ppo(script, tmp_path, "--preset=paper", "--total-timesteps=64")["finished"]


def test_ride_solves_a_small_key_corridor(tmp_path):
    args = ride.Args(env_id="MiniGrid-KeyCorridorS3R2-v0", total_timesteps=5e5, stop_at_return=0.8, run_dir=tmp_path)
    assert ride.train(args)["mean_return"] >= 0.8
    episodes = read_episodes(tmp_path)
    assert episodes[0]["c_ext"] == 1 > episodes[-1]["c_ext"]

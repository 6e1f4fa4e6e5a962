"""Run directories of format 1, as the first release wrote them. Never write the fixtures again.

In outputs.json, that release recorded what `compute_outputs` returns. The .py.xz files are two of its scripts.
"""

import importlib
import json
import os
import runpy
import shlex
import subprocess
import sys
import tarfile
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from play_helpers import (
    FIXTURES,
    ROOT,
    TINY_FLAGS,
    copy_fixture,
    edit_config,
    get_refusal,
    open_test_run,
    read_checkpoint,
    read_config,
    read_files,
    read_format_1_script,
    run_command,
    run_suggested_command,
    train_tiny_run,
)

import a3c_tcmemory as a3c
import ppo_ride_adareg as ride
from benchmark.evaluate import migration
from benchmark.evaluate.checkpoint import FORMAT_1_WRAPPER
from benchmark.evaluate.migration import migrate_run
from benchmark.evaluate.players import open_ppo_player
from benchmark.scripts import TOP_LEVEL_SCRIPTS


@pytest.fixture(scope="module")
def old_ride(tmp_path_factory):
    """The format 1 RIDE script, as a module."""
    importlib.import_module("adareg_benchmark.envs")  # or the old script would register its MazeS4 for later tests
    path = tmp_path_factory.mktemp("old") / "ppo_ride_adareg.py"
    path.write_text(read_format_1_script("ppo_ride_adareg"), "utf-8")
    return SimpleNamespace(**runpy.run_path(str(path)))


def compute_outputs(script, run_directory):
    """Return the stored networks' outputs for fixed inputs."""
    checkpoint = read_checkpoint(run_directory)
    args = script.parse_args(["--resume", "--run-dir", str(run_directory)])
    if script is a3c:
        frames = (torch.arange(2 * 16 * 16 * 3) * 7 % 251).byte().view(2, 1, 16, 16, 3)
        agent, network = script.Agent(args, 6), script.TCNetwork(args).eval()
        agent.load_state_dict(checkpoint["agent"])
        network.load_state_dict(checkpoint["bonus"])
        outputs = *agent(frames, torch.ones(2, 1, 7), None)[:2], network(frames[None])
    else:
        with closing(script.make_envs(args)) as envs:
            agent, bonus, obs = script.Agent(args, envs), script.Bonus(args, envs), torch.as_tensor(envs.obs[None])
        agent.load_state_dict(checkpoint["agent"])
        bonus.load_state_dict(checkpoint["bonus"])
        obs = (torch.arange(obs.numel()) * 5 % 4).view_as(obs).to(obs)
        context, ones = torch.ones(1, *envs.context.shape), torch.ones(1, 2)
        log_probs = agent(obs, context)
        fields = dict(obs=obs, next_obs=3 - obs, context=context, log_probs=log_probs, visits=ones, t=ones)
        rollout = script.Rollout(**dict.fromkeys(script.Rollout._fields) | fields)
        outputs = log_probs, agent.critic(obs, context), bonus.reward(rollout)
    return torch.cat([output.flatten() for output in outputs]).tolist()


def read_rows(run_directory):
    return (run_directory / "episodes.csv").read_text().splitlines()


def resume_run(script, run_directory, original_flags, total_timesteps):
    """Return the step count after the original command with --resume and a larger budget."""
    flags = ["--run-dir", str(run_directory), "--resume", "--total-timesteps", str(total_timesteps), "--threads", "1"]
    base_script = ride if "adareg" in read_config(run_directory) else a3c
    return script.train(base_script.parse_args([*original_flags, *flags], script.Args))["steps"]


def read_flags(run_directory):
    return read_config(run_directory)["command"][1:]


@pytest.mark.parametrize("name", TOP_LEVEL_SCRIPTS)
def test_migrated_networks_compute_the_same_outputs(name, tmp_path):
    run_directory = copy_fixture(name, tmp_path)
    migrate_run(run_directory)
    expected = json.loads((FIXTURES / "outputs.json").read_text())[name]
    assert compute_outputs(importlib.import_module(name), run_directory) == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("name", TOP_LEVEL_SCRIPTS)
def test_migrated_run_resumes_whole(name, tmp_path):
    script = importlib.import_module(name)
    run_directory = copy_fixture(name, tmp_path)
    migrate_run(run_directory)
    recorded_args = script.parse_args(read_flags(run_directory))
    assert json.loads(json.dumps(vars(recorded_args))).items() <= read_config(run_directory).items()
    assert (run_directory / "checkpoint.format1.pt").read_bytes() == (FIXTURES / name / "checkpoint.pt").read_bytes()
    migrated = read_checkpoint(run_directory)
    script.train(script.parse_args(["--resume", "--run-dir", str(run_directory)]))
    original, resumed = read_checkpoint(FIXTURES / name), read_checkpoint(run_directory)
    assert [resumed[key] for key in ("step", "returns", "notes")] == [
        original[key] for key in ("step", "returns", "notes")
    ]
    torch.testing.assert_close(resumed["agent"], migrated["agent"], rtol=0, atol=0)
    assert read_rows(run_directory) == read_rows(FIXTURES / name)
    assert resume_run(script, run_directory, read_flags(FIXTURES / name), 460) >= 460
    old_rows = read_rows(FIXTURES / name)
    assert read_rows(run_directory)[: len(old_rows)] == old_rows != read_rows(run_directory)


def test_adareg_and_optimizer_state_are_carried_over(tmp_path):
    run_directory = copy_fixture("ppo_count_adareg", tmp_path)
    old = read_checkpoint(run_directory)
    migrate_run(run_directory)
    new = read_checkpoint(run_directory)
    adareg = ride.AdaReg()
    adareg.load_state_dict(new["adareg"])
    assert (adareg.k, adareg.longest_episode, adareg.c_ext) == (2, old["adareg"]["longest"], old["adareg"]["c_ext"])
    assert (adareg.best_returns, adareg.latest_returns) == (old["adareg"]["best"], old["adareg"]["latest"])
    old_statistic, new_statistic = (each["agent_optimizer"]["state"][0]["exp_avg"] for each in (old, new))
    assert torch.equal(new_statistic, torch.cat([torch.zeros(64, 64), old_statistic]))  # 64 features of the mission


@pytest.mark.parametrize("name", TOP_LEVEL_SCRIPTS)
def test_evaluate_and_watch_need_no_migration(name, tmp_path):
    run_directory = copy_fixture(name, tmp_path)
    flags = ["--env-id", read_config(run_directory)["env_id"], "--episodes", "1", "--max-steps", "22"]
    output = run_command("evaluate", run_directory, *flags)
    assert "1 sampled episodes" in output
    assert read_files(run_directory) == read_files(FIXTURES / name)
    run_command("watch", run_directory, *flags, "--max-steps", "2")
    assert (run_directory / "watch.gif").exists()
    if name != "ppo_ride_adareg":  # its environment reseeds itself at random
        migrate_run(run_directory)
        assert run_command("evaluate", run_directory, *flags) == output


@pytest.mark.parametrize("name", ["count_annealed", "count_one_critic"])
def test_ablation_migrates(name, tmp_path):
    run_directory = copy_fixture("ppo_count_adareg", tmp_path)  # an ablation's checkpoint differs only in its name
    edit_config(run_directory, script=name, exp_name=name)
    run_command("migrate", run_directory)
    script = importlib.import_module(f"benchmark.ablations.{name}")
    assert resume_run(script, run_directory, read_flags(FIXTURES / "ppo_count_adareg"), 320) == 320
    assert "after 320 steps" in run_command("evaluate", run_directory, "--script", run_directory / "script.py")


@pytest.mark.parametrize("name", ["trpo", "trpo_ex2", "trpo_vime"])
def test_baseline_migrates(name, tmp_path):
    with tarfile.open(FIXTURES / "baselines.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run_directory = tmp_path / name
    original_flags = read_flags(run_directory)
    run_command("migrate", run_directory)
    run = open_test_run(run_directory)
    agent = run.script.module.Agent(run.args, 2)
    agent.load_state_dict(run.checkpoint["agent"])
    expected = json.loads((tmp_path / "outputs.json").read_text())[name]
    assert agent(torch.ones(1, 1, 4), torch.ones(1, 1, 3))[0].flatten().tolist() == pytest.approx(expected, rel=1e-4)
    script = importlib.import_module(f"benchmark.baselines.{name}")
    assert resume_run(script, run_directory, original_flags, 120) == 120
    assert "after 120 steps" in run_command("evaluate", run_directory, "--script", run_directory / "script.py")


def get_sampler_flags(space):
    return ["--env-id", "play_envs:Sampler-v0", "--env-kwargs", json.dumps({"space": space})]


SAME_SPACES = ["bytes", "grey", "channels first", "many channels last", "unit floats", "integers", "vector", "matrix"]
SAME_SPACES += ["discrete", "multidiscrete", "image and vector"]
CHANGED_SPACES = ["many channels first", "ambiguous channels", "small bytes", "wide floats", "unbounded floats"]
CHANGED_SPACES += ["stack", "two vectors"]
OBSERVATION_CASES = [
    *((get_sampler_flags(space), False) for space in SAME_SPACES),
    *((get_sampler_flags(space), True) for space in CHANGED_SPACES),
    ([*get_sampler_flags("image and vector"), "--preset", "paper", "--frame-stack", "2"], False),
    (["--env-id", "MiniGrid-Fetch-5x5-N2-v0", "--preset", "paper"], False),
    (["--env-id", "play_envs:CustomEmpty-v0", "--frame-stack", "2"], False),
    (["--env-id", "play_envs:Pixels-v0"], False),
    (["--env-id", "play_envs:FullGrid-v0"], False),
    (["--env-id", "play_envs:OneHot-v0"], True),
    (["--env-id", "play_envs:Symbolic-v0"], True),
    (["--env-id", "play_envs:UnknownCode-v0"], True),
]


@torch.no_grad()
def compute_trajectory_outputs(script, args, checkpoint):
    """Return the outputs of the policy, the critics and the bonus along fixed actions in a seeded environment."""
    with closing(script.Envs(args, [7])) as envs:
        agent, bonus = script.Agent(args, envs), script.Bonus(args, envs)
        agent.load_state_dict(checkpoint["agent"])
        bonus.load_state_dict(checkpoint["bonus"])
        if "reader" in checkpoint:
            envs.reader.load_state_dict(checkpoint["reader"])
        outputs = []
        for action in (0, 2, 1, 1):
            obs, context = map(torch.tensor, envs.step(np.array([action]))[:2])
            context[:, -1] = 1  # format 2 counts continuous states differently
            outputs += [agent.actor(obs, context), agent.critic(obs, context), bonus.embed(obs[:, -1:])]
    return outputs


@pytest.mark.parametrize("flags, needs_wrapper", OBSERVATION_CASES, ids=lambda value: str(value)[-60:])
def test_migration_preserves_the_reading_of_observations(old_ride, tmp_path, monkeypatch, flags, needs_wrapper):
    run_directory = tmp_path / "run"
    monkeypatch.setattr(sys, "argv", [old_ride.__file__, *TINY_FLAGS, *flags])
    train_tiny_run(old_ride, run_directory, *flags)
    expected = compute_trajectory_outputs(old_ride, old_ride.parse_args(), read_checkpoint(run_directory))
    message = run_command("migrate", run_directory, "--env-id", flags[1])
    assert read_config(run_directory)["env_wrappers"] == ([FORMAT_1_WRAPPER] if needs_wrapper else [])
    assert (FORMAT_1_WRAPPER in message) == needs_wrapper
    args = ride.parse_args(["--resume", "--run-dir", str(run_directory)])
    actual = compute_trajectory_outputs(ride, args, read_checkpoint(run_directory))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    added_flags = shlex.split(message.partition("add: ")[2])
    assert resume_run(ride, run_directory, [*TINY_FLAGS, *flags, *added_flags], 48) == 48


def test_miniworld_task_keeps_its_frame_size(tmp_path):
    """A new run is relabelled as format 1, since the old MiniWorld set-up cannot share a process with the new."""
    env_id = "play_envs:Hallway-v0"
    kwargs = '{"obs_width": 80, "obs_height": 60}'
    run_directory = train_tiny_run(ride, tmp_path / "run", "--env-id", env_id, "--env-kwargs", kwargs)
    edit_config(run_directory, format_version=1, env_kwargs="{}")
    assert kwargs in run_command("migrate", run_directory, "--env-id", env_id)
    assert read_checkpoint(run_directory)["probe_inputs"][0].shape == (1, 1, 60, 80, 3)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("completed_count", range(4))
def test_interrupted_migration_can_be_repeated(tmp_path, monkeypatch, completed_count):
    run_directory = copy_fixture("ppo_agac_adareg", tmp_path)
    expected = run_command("evaluate", run_directory, "--episodes", "2")
    replacements = iter([os.replace] * completed_count)

    def replace_or_kill(*paths):
        if replace := next(replacements, None):
            return replace(*paths)
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(migration.os, "replace", replace_or_kill)
        migrate_run(run_directory)
    assert run_command("evaluate", run_directory, "--episodes", "2") == expected
    assert run_command("migrate", run_directory).startswith("Migrated")
    files = read_files(run_directory)
    assert files["checkpoint.format1.pt"] == (FIXTURES / "ppo_agac_adareg" / "checkpoint.pt").read_bytes()
    assert read_config(run_directory)["format_version"] == 2
    assert "already has format 2" in run_command("migrate", run_directory)
    assert read_files(run_directory) == files


def test_live_run_is_refused(tmp_path):
    run_directory = copy_fixture("ppo_e3b_adareg", tmp_path)
    program = "import os, sys; f = open(sys.argv[1], 'ab'); os.lockf(f.fileno(), os.F_TLOCK, 0); print(); input()"
    argv = [sys.executable, "-u", "-c", program, run_directory / "episodes.csv"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        refusal = get_refusal("migrate", run_directory)
        process.communicate(b"\n")
    assert refusal.startswith("Another process is writing")
    assert read_files(run_directory) == read_files(FIXTURES / "ppo_e3b_adareg")


def test_rows_are_counted_in_a_file_that_was_saved_again(tmp_path):
    run_directory = copy_fixture("ppo_e3b_adareg", tmp_path)
    rows = read_rows(run_directory)
    quoted_rows = ['"' + row.replace(",", '","') + '"' for row in [*rows, "300,1.0,9.0,9,1.0"]]  # after the checkpoint
    (run_directory / "episodes.csv").write_bytes("\r\n".join(quoted_rows).encode("utf-8-sig"))
    migrate_run(run_directory)
    assert read_checkpoint(run_directory)["row_count"] == len(rows) - 1


def test_lost_rows_are_refused(tmp_path):
    run_directory = copy_fixture("ppo_e3b_adareg", tmp_path)
    (run_directory / "episodes.csv").write_text("\n".join(read_rows(run_directory)[:-1]))
    assert "has lost or changed rows" in get_refusal("migrate", run_directory)
    assert read_checkpoint(run_directory)["config"]["format_version"] == 1


def test_return_window_grows_with_num_envs(tmp_path):
    checkpoint = {"step": 199, "returns": list(range(100, 200)), "config": {"num_envs": 50}}
    episodes = {"step": np.arange(210), "return": np.arange(210.0)}
    progress = migration.read_progress(tmp_path, checkpoint, episodes)
    assert progress == {"row_count": 200, "returns": list(range(50, 200))}


def test_run_without_checkpoint_is_left_unchanged(tmp_path):
    run_directory = copy_fixture("ppo_e3b_adareg", tmp_path)
    (run_directory / "checkpoint.pt").unlink()
    assert "checkpoint.pt does not exist" in get_refusal("migrate", run_directory)  # summary.json shows that it had one
    (run_directory / "summary.json").unlink()
    assert "nothing to migrate" in run_command("migrate", run_directory)


@pytest.mark.parametrize("name", ["my_bonus", "ppo_ride_adareg"])
def test_users_ppo_copy_plays_through_its_own_code(old_ride, tmp_path, monkeypatch, name):
    path = tmp_path / f"{name}.py"
    source = read_format_1_script("ppo_ride_adareg")
    path.write_text(source.replace("return impact / rollout.visits.sqrt()", "return 0 * impact + 2"), "utf-8")
    monkeypatch.setattr(sys, "argv", [str(path)])
    flags = ["--env-id", "MiniGrid-Empty-5x5-v0", "--bonus-norm", "none", "--int-coef", "0.25"]
    run_directory = train_tiny_run(SimpleNamespace(**runpy.run_path(str(path))), tmp_path / "run", *flags)
    assert "needs no migration" in get_refusal("migrate", run_directory)
    refusal = get_refusal("evaluate", run_directory, "--episodes", "2")
    assert f"--script {path}" in refusal
    assert "2 sampled episodes after 32 steps" in run_suggested_command(refusal)
    with open_ppo_player(open_test_run(run_directory, script=str(path)), 1, 0) as player:
        rollout = next(player.iterate_rollouts(False, 10, lambda: None))
        assert player.restore_bonus()(rollout).item() == 0.5


def test_users_a3c_copy_plays_through_its_own_code(tmp_path):
    """In a new process, where the copy registers its own mazes."""
    run_directory = copy_fixture("a3c_tcmemory", tmp_path)
    path = tmp_path / "my_memory.py"
    path.write_text(read_format_1_script("a3c_tcmemory"), "utf-8")
    flags = [str(run_directory), "--script", str(path), "--episodes", "1"]
    program = f"from benchmark.cli import main; main({['evaluate', *flags]}); main({['watch', *flags]})"
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for text in ("mean coverage", "TC accuracy", "memories stored", "visits.png"):
        assert text in result.stdout

"""Whole runs of the baselines, alone and under the harness."""

import csv
import json
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from a3c_helpers import assert_equal_state, read_checkpoint, read_episodes, use_forkserver

import a3c_tcmemory as tc
from benchmark.baselines import a3c_icm, trpo, trpo_ex2, trpo_vime
from benchmark.cli import main

MODULES = {"trpo": trpo, "trpo_vime": trpo_vime, "trpo_ex2": trpo_ex2, "a3c_icm": a3c_icm}
SMALL_FLAGS = ["--num-envs", "2", "--num-steps", "10", "--env-kwargs", '{"max_episode_steps": 20}']
NOISY_TV = "benchmark.mazes:TCMaze-1-NoisyTV-v0"
GOAL = "benchmark.mazes:TCMaze-2-Goal-v0"


def train(module, run_directory, *flags):
    with use_forkserver():
        return module.train(tc.parse_args(["--run-dir", str(run_directory), *flags], module.Args))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A directory with one finished run of each baseline, by name."""
    directory = tmp_path_factory.mktemp("baselines")
    for name, module in MODULES.items():
        flags = ["--num-workers", "1"] if module is a3c_icm else []
        train(module, directory / name, *SMALL_FLAGS, *flags, "--env-id", NOISY_TV, "--total-timesteps", "80")
    return directory


def test_report_has_their_coverage(runs, tmp_path):
    main(["report", str(runs), "--out", str(tmp_path)])
    rows = list(csv.DictReader((tmp_path / "mazes.csv").read_text().splitlines()))
    assert {row["arm"] for row in rows} == set(MODULES)
    assert all(0 < float(row["coverage"]) < 0.2 for row in rows)


@pytest.mark.parametrize("name", MODULES)
def test_evaluate_plays_the_checkpoint(name, runs, tmp_path, capsys):
    run_directory = shutil.copytree(runs / name, tmp_path / "run")
    main(["evaluate", str(run_directory), "--episodes", "2"])
    output = capsys.readouterr().out
    assert "mean coverage 0." in output and "TC accuracy" not in output


@pytest.mark.parametrize("name", MODULES)
def test_resume_restores_state(name, runs, tmp_path):
    run_directory = shutil.copytree(runs / name, tmp_path / "run")
    before = read_checkpoint(run_directory)
    bonus_parts = {"trpo": [], "a3c_icm": ["bonus", "bonus_optimizer"]}.get(
        name, ["bonus", "bonus_optimizer", "replay"]
    )
    train(MODULES[name], run_directory, "--resume")
    assert_equal_state(before, read_checkpoint(run_directory), ["agent", "agent_optimizer", "coverage", *bonus_parts])
    assert before["config"]["script"] == name and "alpha" not in before["config"]
    summary = train(MODULES[name], run_directory, "--resume", "--total-timesteps", "120")
    episodes = read_episodes(run_directory)
    assert episodes[:4] == read_episodes(runs / name) and len(episodes) == 6
    assert summary["coverage"] == pytest.approx(sum(row["coverage"] for row in episodes) / 6)
    if "replay" in bonus_parts:
        rows = read_checkpoint(run_directory)["replay"]["rows"]
        assert len(rows) == 120 and torch.equal(rows[:80], before["replay"]["rows"])


@pytest.mark.parametrize("name", ["trpo_vime", "trpo_ex2"])
def test_checkpoint_without_a_replay_buffer_resumes(name, runs, tmp_path):
    """A migrated format 1 checkpoint has none."""
    run_directory = shutil.copytree(runs / name, tmp_path / "run")
    checkpoint = read_checkpoint(run_directory)
    del checkpoint["replay"]
    torch.save(checkpoint, run_directory / "checkpoint.pt")
    train(MODULES[name], run_directory, "--resume", "--total-timesteps", "120")
    assert len(read_checkpoint(run_directory)["replay"]["rows"]) == 40


@pytest.mark.parametrize("name", MODULES)
def test_recorded_command_gives_the_same_args(name, runs):
    config = json.loads((runs / name / "config.json").read_text())
    settings = vars(tc.parse_args(config["command"][1:], MODULES[name].Args))
    assert json.loads(json.dumps(settings)) == {key: config[key] for key in settings}
    assert (runs / name / "script.py").read_bytes() == Path(MODULES[name].__file__).read_bytes()


def test_policy_stays_uniform_only_without_a_bonus(runs):
    for name, is_trained in {"trpo": False, "trpo_vime": True, "trpo_ex2": True}.items():
        assert read_checkpoint(runs / name)["agent"]["policy.layers.2.weight"].any() == is_trained


def test_icm_starts_from_another_runs_agent(runs, tmp_path):
    flags = ["--init-from", str(runs / "a3c_icm"), "--learning-rate", "1e-12", "--num-workers", "1", "--seed", "2"]
    train(a3c_icm, tmp_path, *SMALL_FLAGS, *flags, "--env-id", GOAL, "--total-timesteps", "40")
    torch.testing.assert_close(read_checkpoint(tmp_path)["agent"], read_checkpoint(runs / "a3c_icm")["agent"])


def test_trpo_learns_cartpole_within_its_kl_limit(tmp_path, monkeypatch):
    divergences = []
    improve_policy = trpo.improve_policy

    def measure_divergence(policy, inputs, *arguments):
        old = policy(*inputs).softmax(-1).detach()
        scalars = improve_policy(policy, inputs, *arguments)
        divergences.append((old * (old / policy(*inputs).softmax(-1).detach()).log()).sum(-1).mean())
        return scalars

    monkeypatch.setattr(trpo, "improve_policy", measure_divergence)
    summary = train(trpo, tmp_path, "--env-id", "CartPole-v1", "--stop-at-return", "250", "--total-timesteps", "2e5")
    assert summary["mean_return"] >= 250 and summary["steps"] < 2e5  # a random policy scores 22
    assert 0.005 < max(divergences) <= 0.01 + 1e-6


@pytest.mark.parametrize("module", [trpo_vime, trpo_ex2])
@pytest.mark.parametrize(
    "flags, vector_size, resolution",
    [
        (["--env-id", "CartPole-v1"], 4, 24),
        (["--env-id", "FrozenLake-v1"], 16, 24),
        (["--preset", "paper", "--replay-size", "100"], 0, 84),
    ],
)
def test_vectors_and_the_paper_preset(module, flags, vector_size, resolution, tmp_path):
    assert train(module, tmp_path, *SMALL_FLAGS, *flags, "--bonus-updates", "1", "--total-timesteps", "40")["finished"]
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["vector_size"], config["resolution"]) == (vector_size, resolution)


@pytest.mark.parametrize(
    "module, settings, gamma",
    [
        (trpo_vime, dict(env_id="TCMaze-2-v0"), 0),
        (trpo_vime, dict(env_id="a3c_helpers:Renamed-v0"), 0),
        (trpo_vime, dict(env_id="a3c_helpers:NotATCMaze-v0"), 0.99),
        (trpo_vime, dict(env_id=GOAL), 0.99),
        (a3c_icm, dict(env_id=GOAL), 0),
        (a3c_icm, dict(env_id=GOAL, ext_coef=1), 0.95),
        (a3c_icm, dict(preset="paper"), 0.99),
    ],
)
def test_defaults_follow_the_environments_class(module, settings, gamma):
    args = module.Args(**settings)
    assert args.gamma == gamma
    assert args == tc.parse_args([f"--{name}={value}" for name, value in settings.items()], module.Args)


@pytest.mark.parametrize("module", MODULES.values())
def test_every_number_has_a_range(module, tmp_path):
    for name in {field.name for field in fields(module.Args) if field.type in (int, float)} - {"vector_size"}:
        with pytest.raises(SystemExit, match=f"--{name.replace('_', '-')} is -1"):
            module.train(module.Args(preset="paper", run_dir=str(tmp_path / "run"), **{name: -1}))
    assert not list(tmp_path.iterdir())


def test_replay_buffer_that_cannot_fit_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="--replay-size"):
        train(trpo_ex2, tmp_path / "run", *SMALL_FLAGS, "--resolution", "128", "--replay-size", "1000000")
    assert not list(tmp_path.iterdir())

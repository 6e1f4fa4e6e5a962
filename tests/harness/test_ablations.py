"""The scripts in benchmark/ablations, and the arms of the full-scale studies."""

import json
from contextlib import closing
from importlib import import_module
from pathlib import Path

import pytest
import torch
from a3c_helpers import read_checkpoint, use_forkserver

import a3c_tcmemory as tc
import ppo_count_adareg as count
from benchmark.ablations import count_annealed, count_one_critic, tc_probe
from benchmark.baselines.args import BaselineArgs
from benchmark.report.collect import collect_results
from benchmark.run.study import STUDIES, make_jobs, read_study


@pytest.mark.parametrize("study", sorted(path.stem for path in STUDIES.glob("paper-*")))
def test_every_arm_of_a_full_scale_study_has_valid_flags(study):
    jobs = make_jobs(read_study(study), {"seeds": 1}, Path())
    for job in [job for job in jobs if job.task == jobs[0].task or job.arm == jobs[0].arm]:
        args_class = import_module(Path(job.script).name.removesuffix(".py")).Args
        script = tc if issubclass(args_class, (tc.Args, BaselineArgs)) else count
        args = script.parse_args(job.build_argv(), args_class)
        script.check_args(args)
        assert args.preset == "paper"


def test_one_critic_learns_the_weighted_reward():
    args = count.Args(gamma=0.5, gae_lambda=1.0, num_steps=3, num_envs=4)
    with closing(count.make_envs(args)) as envs:
        agent = count.Agent(args, envs)
        rollout, _ = count.collect_rollout(envs, agent, count.AdaReg(), args)
    rollout = rollout._replace(weight=torch.tensor([0.25, 0.5, 1])[:, None].expand(3, 4), reward=torch.ones(3, 4))
    advantages, returns = count_one_critic.compute_advantages(rollout, torch.full((3, 4), 8.0), agent, args)
    expected = [3 + 5 / 2 + 9 / 4, 5 + 9 / 2, 9]  # the critics start at 0
    assert advantages[:, 0].tolist() == returns[:, 0, 0].tolist() == returns[:, 0, 1].tolist() == expected


def test_one_critics_heads_stay_equal_in_training(tmp_path):
    count_one_critic.train(count_one_critic.Args(run_dir=str(tmp_path), num_envs=4, num_steps=8, total_timesteps=64))
    checkpoint = read_checkpoint(tmp_path)
    first_head, second_head = checkpoint["agent"]["critic.layers.5.weight"]
    assert first_head.any() and checkpoint["config"]["script"] == "count_one_critic"
    torch.testing.assert_close(first_head, second_head)


def test_annealed_bonus_decreases_linearly_across_a_resume(tmp_path, monkeypatch):
    bonus_scales = []
    compute_advantages = count.compute_advantages

    def record_bonus_scale(rollout, intrinsic_reward, *arguments):
        bonus_scales.append(float(intrinsic_reward.std(correction=0)))
        if len(bonus_scales) == 3:
            raise OSError("interruption")
        return compute_advantages(rollout, intrinsic_reward, *arguments)

    monkeypatch.setattr(count, "compute_advantages", record_bonus_scale)
    settings = dict(run_dir=str(tmp_path), resume=True)
    with pytest.raises(OSError, match="interruption"):
        count_annealed.train(count_annealed.Args(num_envs=4, num_steps=8, total_timesteps=128, int_coef=1, **settings))
    count_annealed.train(count_annealed.Args(**settings))
    assert bonus_scales == pytest.approx([1, 0.75, 0.5, 0.5, 0.25], abs=1e-4)
    assert json.loads((tmp_path / "config.json").read_text())["script"] == "count_annealed"


@pytest.mark.parametrize("novelty_threshold, expected_posm", [(0.499, 1), (0.501, 0)])
def test_probe_measures_the_checkpoints_network(novelty_threshold, expected_posm, tmp_path):
    """With all weights 0, every similarity is 0.5, and exactly half of the balanced pairs are classified correctly."""
    run_directory = tmp_path / "run"
    settings = dict(env_kwargs='{"max_episode_steps": 6}', tc_k=1, tc_gap=2, tc_width=1, resolution=16, relative=False)
    settings |= dict(num_envs=2, num_workers=1, tc_pretrain_steps=0, total_timesteps=24, resume=True)
    args = tc.Args(run_dir=str(run_directory), novelty_threshold=novelty_threshold, **settings)
    with use_forkserver():
        tc.train(args)
    checkpoint = read_checkpoint(run_directory)
    for tensor in checkpoint["bonus"].values():
        tensor.zero_()
    torch.save(checkpoint, run_directory / "checkpoint.pt")
    tc_probe.train(args)
    (result,) = collect_results(tmp_path)
    assert (result.maze["posm"], result.maze["probe_accuracy"]) == (expected_posm, 0.5)

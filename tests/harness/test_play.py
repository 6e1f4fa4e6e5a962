"""`evaluate` and `watch`, on short real runs."""

import importlib
import os
import re
import shutil
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from play_helpers import (
    ROOT,
    get_refusal,
    open_test_run,
    read_checkpoint,
    run_command,
    run_suggested_command,
    train_tiny_run,
)
from scipy import stats

import ppo_count_adareg as count
from benchmark.evaluate.evaluation import collect_episodes, format_mean
from benchmark.evaluate.gif import write_gif
from benchmark.evaluate.players import open_ppo_player
from benchmark.evaluate.ppo_figures import count_visits
from benchmark.evaluate.ppo_recording import Recording, record_episode
from benchmark.evaluate.protocols import Step
from benchmark.evaluate.trained_run import GPU_TOLERANCE, is_close

EXTENSION_SOURCE = """
from dataclasses import dataclass

import torch

import ppo_count_adareg as count


@dataclass
class Args(count.Args):
    constant: float = 1.0
    exp_name: str = "constant_bonus"


class Bonus(count.Bonus):
    def __init__(self, args, envs):
        super().__init__(args, envs)
        self.constant = args.constant

    def reward(self, rollout):
        return torch.full_like(rollout.reward, self.constant)
"""


@pytest.fixture(scope="module")
def grid_run(tmp_path_factory):
    flags = ["--env-id", "MiniGrid-Empty-Random-6x6-v0", "--num-steps", "64", "--total-timesteps", "1024"]
    return train_tiny_run(count, tmp_path_factory.mktemp("grid") / "run", *flags)


@pytest.fixture(scope="module")
def coin_run(tmp_path_factory):
    return train_tiny_run(count, tmp_path_factory.mktemp("coin") / "run", "--env-id", "play_envs:Coin-v0")


def import_source(path, source, monkeypatch):
    path.write_text(source, "utf-8")
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.delitem(sys.modules, path.stem, raising=False)
    return importlib.import_module(path.stem)


def test_short_episodes_do_not_displace_long_ones():
    def iterate_steps(lengths, max_steps):
        for step in range(1000):
            t = step % np.minimum(lengths, max_steps) + 1
            yield Step(np.ones(2), t, t == lengths, np.zeros(2))

    episodes = collect_episodes(iterate_steps([1, 9], 50), np.array([2, 2]), 50)
    assert episodes == [(1, 1, False, 0)] * 2 + [(9, 9, False, 0)] * 2
    episodes = collect_episodes(iterate_steps([1, 99], 50), np.array([1, 2]), 50)
    assert episodes == [(1, 1, False, 0)] + [(50, 50, True, 0)] * 2


def test_max_steps_causes_no_bias(coin_run):
    """Half of the episodes return 1 and half are cut off at 11, so the mean is 6, with a standard error of 0.18."""
    output = run_command("evaluate", coin_run, "--env-id", "play_envs:Coin-v0", "--episodes", 800, "--max-steps", 11)
    mean_return = float(re.search(r"mean return (\S+)", output)[1])
    cut_off_count = int(re.search(r"(\d+) episodes were cut off", output)[1])
    assert "800 sampled episodes" in output
    assert mean_return == pytest.approx(6, abs=0.6)
    assert mean_return == pytest.approx(1 + 10 * cut_off_count / 800, abs=1e-3)


def test_interval_is_students():
    values = [0.2, 0.9, 0.4]
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert format_mean(values) == f"0.500 (95% interval {low:.3f} to {high:.3f}), from 0.200 to 0.900"


def test_observations_are_standardised_with_the_stored_moments(coin_run):
    moments = read_checkpoint(coin_run)["reader"]["moments"]
    _, mean, variance = moments[:, 0].tolist()
    with open_ppo_player(open_test_run(coin_run, env_id="play_envs:Coin-v0"), 2, 0) as player:
        rollout = next(player.iterate_rollouts(False, 10, lambda: None))
        assert torch.equal(player.envs.reader.moments, moments)
    assert rollout.obs.flatten().tolist() == pytest.approx([(1000 - mean) / variance**0.5] * 2)
    assert rollout.next_obs.flatten().tolist() == pytest.approx([(1010 - mean) / variance**0.5] * 2)


def test_evaluation_is_repeatable(grid_run, coin_run):
    for argv in ([grid_run], [coin_run, "--env-id", "play_envs:Coin-v0", "--max-steps", 5]):
        first, second, third = (run_command("evaluate", *argv, "--episodes", 30, "--seed", seed) for seed in (0, 0, 1))
        assert first == second != third


@pytest.mark.parametrize("env_id", ["MiniGrid-Empty-5x5-v0", "play_envs:CustomEmpty-v0"])
def test_another_task_can_be_evaluated(grid_run, env_id):
    output = run_command("evaluate", grid_run, "--episodes", 2, "--max-steps", 5, "--env-id", env_id)
    assert output.startswith(f"{env_id}, 2 sampled episodes after 1,024 steps")


def test_greedy_play_takes_the_most_probable_action_on_unused_seeds(grid_run):
    with open_ppo_player(open_test_run(grid_run), 8, 0) as player, closing(count.make_envs(player.args)) as training:
        rollout = next(player.iterate_rollouts(True, 10, lambda: None))
        assert not set(player.envs.vector.get_attr("np_random_seed")) & set(training.vector.get_attr("np_random_seed"))
    assert torch.equal(rollout.action, rollout.log_probs.argmax(-1))
    assert rollout.log_probs.std(-1).min() > 0  # an untrained policy is uniform


def test_recording_of_a_script_with_only_args_and_bonus(tmp_path, monkeypatch):
    script = import_source(tmp_path / "constant_bonus.py", EXTENSION_SOURCE, monkeypatch)
    settings = dict(env_id="MiniGrid-Empty-Random-5x5-v0", num_envs=2, num_steps=8, total_timesteps=16, constant=2.0)
    settings |= dict(int_coef=0.25, bonus_norm="none", episode_norm=100, adareg="episodic")
    count.train(script.Args(**settings, run_dir=str(tmp_path / "run")), script.Bonus)
    refusal = get_refusal("watch", tmp_path / "run", "--episodes", 1, "--max-steps", 2)
    assert "bonus +0.0" in run_suggested_command(refusal)
    run = open_test_run(tmp_path / "run", script=str(tmp_path / "run" / "script.py"))
    recordings = (record_episode(run, seed, False, 20) for seed in range(30))
    recording = next(recording for recording in recordings if sum(recording.rewards))
    length = len(recording.rewards)
    assert recording.bonuses == [0.5] * length  # β × 2
    assert recording.weights == pytest.approx(np.arange(1, length + 1) / 100)
    assert (recording.positions[-1], max(recording.pictures)) == ((3, 3), length)  # the goal
    counts = count_visits(recording)[0]
    assert (counts[3, 3], counts.sum()) == (1, length + 1)


@pytest.mark.parametrize(
    "old_text, new_text",
    [
        ("nn.LayerNorm(size), nn.ReLU(), nn.Linear", "nn.LayerNorm(size), nn.Tanh(), nn.Linear"),
        ("width=64", "width=32"),
    ],
)
def test_edited_script_is_refused_and_the_stored_copy_works(grid_run, tmp_path, old_text, new_text):
    source = (ROOT / "ppo_count_adareg.py").read_text("utf-8")
    assert old_text in source
    edited_path = tmp_path / "my copy.py"
    edited_path.write_text(source.replace(old_text, new_text), "utf-8")
    refusal = get_refusal("evaluate", grid_run, "--episodes", 3, "--script", edited_path)
    assert f"--script {grid_run / 'script.py'}" in refusal
    assert run_suggested_command(refusal) == run_command("evaluate", grid_run, "--episodes", 3)
    assert not (grid_run / "__pycache__").exists()


def test_tolerance_allows_gpu_rounding(grid_run):
    checkpoint = read_checkpoint(grid_run)
    with open_ppo_player(open_test_run(grid_run), 1, 0) as player:
        player.agent.load_state_dict({name: weight.half().float() for name, weight in checkpoint["agent"].items()})
        rounded_outputs = player.agent(*checkpoint["probe_inputs"]).detach()  # 10 bits of mantissa, as in TF32
    expected = checkpoint["probe_outputs"].detach()
    assert not torch.equal(rounded_outputs, expected)
    assert is_close(rounded_outputs, expected, GPU_TOLERANCE)
    assert not is_close((0.8 * expected).log_softmax(-1), expected, GPU_TOLERANCE)


def test_bonus_sums_are_split_by_revisits():
    recording = Recording(bonuses=[4, 2, -1], weights=[0.5, 1, 1], is_revisit=[False, True, True])
    assert recording.accumulate_bonus(revisits=False) == [0, 2, 2, 2]
    assert recording.accumulate_bonus(revisits=True) == [0, 0, 2, 1]


def test_gif_decodes_to_its_frames(tmp_path):
    rng = np.random.default_rng(0)
    arrays = [np.zeros((12, 16, 3), np.uint8)]
    for size in (3, 0, 9, 1):
        top, left = rng.integers(3, size=2)
        arrays.append(arrays[-1].copy())
        arrays[-1][top : top + size, left : left + size] = 255 * rng.integers(2, size=(size, size, 3))
    frames = [Image.fromarray(array) for array in arrays]
    write_gif(tmp_path / "test.gif", [frames[:2], frames[2:]])
    with Image.open(tmp_path / "test.gif") as gif:
        assert gif.info["loop"] == 0
        decoded = [(np.array(frame.convert("RGB")), frame.info["duration"]) for frame in ImageSequence.Iterator(gif)]
    np.testing.assert_array_equal([array for array, _ in decoded], arrays)
    assert [duration for _, duration in decoded] == [100, 1500, 100, 100, 1500]


def test_watch_writes_a_gif_and_a_map(grid_run):
    run_command("watch", grid_run, "--episodes", 2, "--max-steps", 3, "--env-id", "MiniGrid-Empty-8x8-v0")
    with Image.open(grid_run / "watch.gif") as gif, Image.open(grid_run / "visits.png") as heat_map:
        assert gif.n_frames == 8
        assert heat_map.width > heat_map.height


@pytest.mark.parametrize("kind", ["no metadata", "scalar", "text", "dict", "nan", "pairs", "grey floats"])
def test_unusual_attributes_are_tolerated(coin_run, kind):
    run = open_test_run(coin_run, env_id="play_envs:Unusual-v0", env_kwargs=f'{{"kind": "{kind}"}}')
    recording = record_episode(run, 0, False, 1)
    assert recording.rewards == [1]
    if kind == "grey floats":
        assert recording.positions == [(1, 2), (1, 2)]
        assert recording.pictures[0].convert("L").getpixel((0, 0)) == 127
    else:
        assert (recording.positions, recording.pictures) == ([], {})


def test_watch_removes_an_earlier_map_if_there_is_no_position(coin_run):
    (coin_run / "visits.png").touch()
    output = run_command("watch", coin_run, "--env-id", "play_envs:Coin-v0", "--episodes", 1, "--max-steps", 2)
    assert "There is no map" in output
    assert not (coin_run / "visits.png").exists()


def test_watch_on_vizdoom_leaves_no_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_directory = train_tiny_run(count, Path("run"), "--env-id", "VizdoomMyWayHome-v1")
    assert "visits.png" in run_command("watch", run_directory, "--episodes", 1, "--max-steps", 3)
    assert os.listdir() == ["run"]


def truncate_checkpoint(run_directory):
    path = run_directory / "checkpoint.pt"
    path.write_bytes(path.read_bytes()[:1000])


@pytest.mark.parametrize(
    "flags, damage, cause",
    [
        (["--env-id", "CartPole-v1"], None, "CartPole-v1"),
        (["--env-kwargs", '{"agent_view_size": 5}'], None, "shape (5, 5, 3)"),
        (["--env-kwargs", "{"], None, "--env-kwargs"),
        (["--episodes", "0"], None, "--episodes must be"),
        (["--script", str(ROOT / "benchmark" / "files.py")], None, "has no dataclass named Args"),
        (["--script", "a3c_tcmemory"], None, "a3c_tcmemory.py"),
        ([], truncate_checkpoint, "checkpoint.pt is damaged"),
        ([], lambda run_directory: (run_directory / "checkpoint.pt").unlink(), "checkpoint.pt does not exist"),
    ],
)
def test_mistakes_are_explained(grid_run, tmp_path, flags, damage, cause):
    run_directory = shutil.copytree(grid_run, tmp_path / "run")
    if damage:
        damage(run_directory)
    assert cause in get_refusal("evaluate", run_directory, *flags)

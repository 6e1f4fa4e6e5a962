"""The regulator, and the advantages that it mixes."""

import inspect
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ppo_helpers import make_parts, make_rollout, read_episodes, ride, train_ppo

# return   best two   latest two   d      d_max   d / d_max
#   0        0          0          0      0       hold
#   1        0.5        0.5        0      0       hold
#   0        0.5        0.5        0      0       hold
#   0        0.5        0          0.5    0.5     1
#   0.8      0.9        0.4        0.5    0.5     1
#   0.2      0.9        0.5        0.4    0.5     0.8    within ε
#   1        1          0.6        0.4    0.5     0.8
#   1        1          1          0      0.5     0      limited by ε
#   0        1          0.5        0.5    0.5     1      may not rise
WORKED_RETURNS = [0, 1, 0, 0, 0.8, 0.2, 1, 1, 0]
WORKED_C_EXT = [1, 1, 1, 1, 1, 0.8, 0.8, 0.5, 0.5]


def record_c_ext(adareg, returns):
    history = []
    for episode_return in returns:
        adareg.end_episode(float(episode_return))
        history.append(adareg.c_ext)
    return history


def test_c_ext_follows_the_worked_sequence():
    assert record_c_ext(ride.AdaReg(k=2, eps=0.3), WORKED_RETURNS) == pytest.approx(WORKED_C_EXT)


def test_the_class_pasted_alone_needs_only_numpy_and_torch():
    namespace = {}
    exec("import numpy as np\nimport torch\n" + inspect.getsource(ride.AdaReg), namespace)
    pasted_class = namespace["AdaReg"]
    for _, method in inspect.getmembers(pasted_class, inspect.isfunction):
        inspect.get_annotations(method)  # raises NameError for a type that was not pasted
    original = pasted_class(k=2, eps=0.3, episode_norm=4, mode="full")
    history = record_c_ext(original, WORKED_RETURNS[:5])
    restored = pasted_class(k=2, eps=0.3, episode_norm=4)
    restored.load_state_dict(original.state_dict())
    assert history + record_c_ext(restored, WORKED_RETURNS[5:]) == pytest.approx(WORKED_C_EXT)
    weight = torch.as_tensor(restored.weight(np.array([2, 8])))
    assert restored.mix_advantages(torch.full([2], 8), torch.full([2], 4), weight).tolist() == pytest.approx([5, 6])


@pytest.mark.parametrize("seed", range(5))
def test_c_ext_never_rises_and_falls_by_at_most_epsilon(seed):
    rng = np.random.default_rng(seed)
    returns = (rng.random(3000) < np.linspace(0, 1.5, 3000)) * rng.uniform(1, 1000) - rng.uniform(0, 500)
    changes = np.diff([1, *record_c_ext(ride.AdaReg(), returns)])
    assert changes.max() <= 0
    assert changes.min() == pytest.approx(-0.001)
    assert -1 <= changes.sum() < -0.3


@pytest.mark.parametrize("value", [0, 0.1, -0.21, 1234.567])
def test_equal_returns_hold_c_ext_at_one(value):
    rounding = 1 + 1e-15 * np.random.default_rng(0).integers(-3, 4, 4000)
    assert set(record_c_ext(ride.AdaReg(), [value] * 4000)) == {1}
    assert set(record_c_ext(ride.AdaReg(), value * rounding)) == {1}


def test_buffers_are_not_padded_with_zeros():
    assert record_c_ext(ride.AdaReg(eps=1), [-1, -3, -2, -1]) == [1, 1, 1, 1]


@pytest.mark.parametrize(
    "mode, expected", [("full", [0.125, 0.5]), ("extrinsic", [0.5, 0.5]), ("episodic", [0.25, 1]), ("off", [1, 1])]
)
def test_each_mode_enables_its_regulators(mode, expected):
    adareg = ride.AdaReg(k=1, eps=0.5, mode=mode)
    record_c_ext(adareg, [1, 0, 1])
    assert adareg.weight(np.array([2, 8])).tolist() == expected


def test_episode_norm_is_the_longest_episode_unless_given():
    adareg = ride.AdaReg()
    assert adareg.weight(np.array([5, 10])).tolist() == [0.5, 1]
    assert adareg.weight(np.array([1, 2])).tolist() == [0.1, 0.2]
    assert ride.AdaReg(episode_norm=4).weight(np.array([1, 10])).tolist() == [0.25, 1]


def test_the_flags_reach_the_regulator(tmp_path):
    weights = []

    def record_weights(rollout, *arguments):
        weights.append(rollout.weight[0])
        return ride.compute_advantages(rollout, *arguments)

    settings = dict(env_id="CartPole-v1", num_envs=4, total_timesteps=512, adareg_k=2, adareg_eps=0.25, episode_norm=8)
    ride.train(ride.Args(run_dir=str(tmp_path / "full"), **settings), estimate_advantages=record_weights)
    episodes = read_episodes(tmp_path / "full")
    expected = record_c_ext(ride.AdaReg(k=2, eps=0.25), [row["return"] for row in episodes])
    assert [row["c_ext"] for row in episodes] == expected
    assert expected[-1] < 1
    assert weights[0].tolist() == [1 / 8] * 4
    train_ppo(ride, tmp_path / "off", "--env-id", "CartPole-v1", "--adareg-k", "2", "--adareg", "off")
    assert {row["c_ext"] for row in read_episodes(tmp_path / "off")} == {1}


def test_the_regulator_receives_weighted_returns():
    settings = dict(env_id="toy_envs:Clock-v0", env_kwargs='{"length": 3, "reward": 1}', ext_coef=0.5)
    args, envs, agent, _, _ = make_parts(ride, **settings)
    adareg = ride.AdaReg()
    received = []
    adareg.end_episode = received.append
    _, episodes = ride.collect_rollout(envs, agent, adareg, args)
    assert [episode[1] for episode in episodes] == [3] * 32
    assert received == [1.5] * 32


def compute_worked_advantages(weight, **settings):
    """Three steps of four environments. At the middle step: no end, termination, truncation, and both."""
    terminated, truncated = torch.zeros(2, 3, 4, dtype=torch.bool)
    terminated[1, [1, 3]] = True
    truncated[1, [2, 3]] = True
    ones = torch.ones(3, 4)
    values = torch.tensor([2.0, 1.0]).expand(3, 4, 2)
    fields = dict(obs=values, next_obs=4 * values, reward=ones, weight=weight * ones)
    rollout = make_rollout(ride, terminated=terminated, truncated=truncated, **fields)
    agent = SimpleNamespace(critic=lambda obs, context: obs)
    return ride.compute_advantages(rollout, 2 * ones, agent, ride.Args(gamma=0.5, gae_lambda=0.5, **settings))


# V_ei: δ = 3 + 4 − 2 = 5, or 1 with no bootstrap. V_e: δ = 1 + 2 − 1 = 2, or 0. Each step back adds a quarter.
A_EI = torch.tensor([[6.5625, 5.25, 6.25, 5.25], [6.25, 1, 5, 1], [5, 5, 5, 5]])
A_E = torch.tensor([[2.625, 2, 2.5, 2], [2.5, 0, 2, 0], [2, 2, 2, 2]])


@pytest.mark.parametrize("weight, expected", [(1, A_EI), (0, A_E), (0.25, (A_EI + 3 * A_E) / 4)])
def test_advantages_equal_the_worked_values(weight, expected):
    advantages, returns = compute_worked_advantages(weight)
    assert torch.equal(advantages, expected)
    assert torch.equal(returns, torch.stack([A_EI + 2, A_E + 1], -1))  # independent of C


def test_a_truncation_can_count_as_a_termination():
    advantages, _ = compute_worked_advantages(1, bootstrap_timeouts=False)
    assert torch.equal(advantages, A_EI[:, [0, 1, 1, 1]])


def test_reward_free_advantages_ignore_the_reward():
    advantages, _ = compute_worked_advantages(0, ext_coef=0)
    assert advantages[2].tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("mode, expected", [("none", [1, 5, 0]), ("center", [-2, 2, 0]), ("standardize", [-1, 1, 0])])
def test_the_normalizer_uses_only_valid_steps(mode, expected):
    bonus = torch.tensor([1.0, 5.0, 100.0])
    assert ride.Normalizer(mode)(bonus, torch.tensor([True, True, False])).tolist() == pytest.approx(expected)


def test_the_normalizer_keeps_its_moments_in_evaluation_mode():
    normalizer = ride.Normalizer("standardize")
    normalizer(torch.tensor([1.0, 5.0]), torch.tensor([True, True]))
    assert normalizer.eval()(torch.tensor([9.0]), torch.tensor([True])).tolist() == pytest.approx([3])


@pytest.mark.parametrize("value", [0.0, 1.0, 0.3, 1e4])
def test_a_constant_bonus_is_normalized_to_zero(value):
    normalizer = ride.Normalizer("standardize")
    for _ in range(50):
        assert normalizer(torch.full([64], value), torch.full([64], True)).abs().max() < 1e-4

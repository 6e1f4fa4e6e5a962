"""The baselines' mathematics, each against a direct calculation."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from a3c_helpers import get_weights
from torch.distributions import Normal, kl_divergence
from torch.func import functional_call, jacrev

import a3c_tcmemory as tc
from benchmark.baselines import a3c_icm, trpo, trpo_ex2, trpo_vime
from benchmark.baselines.replay import Replay

CPU = torch.device("cpu")
NON_MAZE = "a3c_helpers:Frames-v0"  # selects the general defaults


def make_small_problem(seed, count=40):
    torch.manual_seed(seed)
    policy = trpo.Network(trpo.Args(env_id=NON_MAZE, vector_size=3, width=4), 3, 3).double()
    torch.nn.init.normal_(policy.layers[-1].weight)
    return policy, [torch.randn(count, 3).double(), torch.randn(count, 4).double()]


def compute_dense_fisher(policy, inputs):
    """The mean over states of Σ_a π(a) ∇log π(a) ∇log π(a)ᵀ."""
    jacobians = jacrev(lambda w: functional_call(policy, w, tuple(inputs)).log_softmax(-1))(
        dict(policy.named_parameters())
    )
    scores = torch.cat([part.flatten(2) for part in jacobians.values()], 2).detach()
    return torch.einsum("sa,sai,saj->ij", policy(*inputs).softmax(-1).detach(), scores, scores) / len(scores)


@pytest.mark.parametrize("seed", range(3))
def test_the_fisher_product_and_the_conjugate_gradient_match_a_dense_solve(seed):
    policy, inputs = make_small_problem(seed)
    matrix = compute_dense_fisher(policy, inputs) + 0.1 * torch.eye(len(get_weights(policy)))
    multiply, vector = trpo.make_fisher_product(policy, inputs, 0.1), torch.randn(len(matrix)).double()
    torch.testing.assert_close(multiply(vector), matrix @ vector)
    solution = torch.linalg.solve(matrix, vector)
    torch.testing.assert_close(trpo.solve_conjugate_gradient(multiply, vector, 100), solution, atol=1e-4, rtol=0)


def test_a_step_follows_the_natural_gradient():
    policy, inputs = make_small_problem(0)
    actions, advantages, before = torch.randint(3, (40,)), torch.randn(40).double(), get_weights(policy)
    gain = (policy(*inputs).log_softmax(-1)[range(40), actions] * advantages).mean()
    gradient = trpo.flatten_tensors(torch.autograd.grad(gain, list(policy.parameters())))
    matrix = compute_dense_fisher(policy, inputs) + 0.1 * torch.eye(len(before))
    natural = torch.linalg.solve(matrix, gradient)
    args = trpo.Args(env_id=NON_MAZE, fisher_stride=1, cg_steps=100, max_kl=1e-4, ent_coef=0, damping=0.1)
    assert trpo.improve_policy(policy, inputs, actions, advantages, args)["charts/step_fraction"] == 1
    expected = natural * (2e-4 / (natural @ matrix @ natural)).sqrt()
    torch.testing.assert_close(get_weights(policy) - before, expected, atol=1e-6, rtol=0)


def test_a_step_that_a_poor_fisher_matrix_makes_too_long_is_shortened_or_dropped():
    fractions = set()
    for seed in range(12):
        policy, inputs = make_small_problem(seed)
        old, before = policy(*inputs).softmax(-1).detach(), get_weights(policy)
        args = trpo.Args(env_id=NON_MAZE, fisher_stride=40, damping=10.0 ** -(seed % 6 + 1), max_kl=0.01)
        scalars = trpo.improve_policy(policy, inputs, torch.randint(3, (40,)), torch.randn(40).double(), args)
        assert (old * (old / policy(*inputs).softmax(-1)).log()).sum(-1).mean() <= 0.01
        assert torch.equal(before, get_weights(policy)) == (scalars["charts/step_fraction"] == 0)
        fractions.add(float(scalars["charts/step_fraction"]))
    assert 0 in fractions and any(0 < fraction < 1 for fraction in fractions)


@pytest.mark.parametrize("seed", range(3))
def test_vimes_gain_matches_per_sample_autograd(seed):
    torch.manual_seed(seed)
    model = trpo_vime.BayesianMLP(4, 5, 6, 3).double()
    for rho in model.rho:
        torch.nn.init.normal_(rho, -1)
    xs, targets, epsilons, expected = (
        torch.randn(7, 4).double(),
        torch.randn(7, 3).double(),
        model.sample_epsilons(),
        [],
    )
    for x, target in zip(xs, targets, strict=True):
        for depth, (mu, rho, epsilon) in enumerate(zip(model.mu, model.rho, epsilons, strict=True)):
            weight = mu + F.softplus(rho) * epsilon
            x = (x.relu() if depth else x) @ weight[:-1] + weight[-1]
        model.zero_grad()
        (-Normal(x, 0.7).log_prob(target).sum()).backward()
        terms = [
            mu.grad**2 * F.softplus(rho) ** 2 + rho.grad**2 * F.softplus(rho) ** 2 / (2 * rho.sigmoid() ** 2)
            for mu, rho in zip(model.mu, model.rho, strict=True)
        ]
        expected.append(sum(term.sum() for term in terms))
    torch.testing.assert_close(trpo_vime.compute_gain(model, xs, targets, 0.7, epsilons), torch.stack(expected))
    posterior = Normal(trpo.flatten_tensors(model.mu), F.softplus(trpo.flatten_tensors(model.rho)))
    torch.testing.assert_close(model.compute_prior_kl(), kl_divergence(posterior, Normal(0, 0.5)).sum())


def make_block_frames(count):
    """Distinct frames, of 4 × 4 coloured blocks."""
    return torch.randint(256, (count, 4, 4, 3), dtype=torch.uint8).repeat_interleave(6, 1).repeat_interleave(6, 2)


def make_rollout(obs, next_obs):
    fields = dict(obs=obs, next_obs=next_obs, action=torch.zeros(len(obs), dtype=int), reward=torch.zeros(len(obs)))
    return trpo.Rollout(**dict.fromkeys(trpo.Rollout._fields) | fields)


def test_vimes_gain_falls_on_a_transition_that_it_has_trained_on():
    torch.manual_seed(0)
    bonus, frames = trpo_vime.Bonus(trpo_vime.Args(env_id=NON_MAZE, bonus_updates=16), 6, CPU), make_block_frames(4)
    known = make_rollout(frames[[0] * 1024], frames[[1] * 1024])
    results = [bonus.update(known) for _ in range(12)]
    assert results[0][0] == pytest.approx(bonus.args.int_coef, rel=1e-3)  # its own median is the divisor
    assert results[-1][1]["intrinsic/raw_mean"] < results[0][1]["intrinsic/raw_mean"] / 5
    trained, new = bonus.update(make_rollout(frames[[0, 2]], frames[[1, 3]]))[0]
    assert new > 5 * trained


@pytest.mark.parametrize("rare", [0, 1])
def test_ex2s_bonus_is_higher_for_a_rare_state(rare):
    torch.manual_seed(0)
    bonus, frames = (
        trpo_ex2.Bonus(trpo_ex2.Args(env_id=NON_MAZE, int_coef=1, bonus_updates=12, bonus_learning_rate=1e-3), 6, CPU),
        make_block_frames(2),
    )
    states = frames[[rare] * 10 + [1 - rare] * 90]
    results = [bonus.update(make_rollout(states, states))[0] for _ in range(9)]
    assert not results[0].any() and len(bonus.replay) == 900  # nothing to compare with at first
    # The best logit on (x, x) is −log p(x), so the two differ by log 9, and the common state is the median.
    assert results[-1][0] == pytest.approx(np.log(9), abs=0.7) and results[-1][-1] == pytest.approx(0, abs=1e-5)


def test_icms_bonus_falls_on_a_deterministic_transition_and_stays_high_on_noise():
    torch.manual_seed(0)
    bonus, frames = (
        a3c_icm.Bonus(a3c_icm.Args(env_id=NON_MAZE, bonus_learning_rate=1e-3), 3, CPU),
        make_block_frames(10),
    )
    reward_model, actions = bonus.reward_model_class(bonus.args, bonus.network, 24), torch.arange(24) % 3

    def sample_transitions():
        """From frame 0, action a leads to frame 1 + a. Action 2 switches a TV on, which shows any frame from 1 on."""
        return frames[[0] * 24], actions, frames[torch.where(actions == 2, torch.randint(1, 10, (24,)), 1 + actions)]

    def measure_rewards():
        rewards = sum(reward_model.reward(*sample_transitions()).detach() for _ in range(4))
        return rewards[actions < 2].mean(), rewards[actions == 2].mean()

    first, _ = measure_rewards()
    for _ in range(150):
        start, _, end = sample_transitions()
        bonus.update(tc.Unroll(None, torch.stack([start, end]).numpy(), None, actions.repeat(2, 1).numpy(), [], {}))
    deterministic, noise = measure_rewards()
    assert deterministic < first / 20 and noise > 10 * deterministic


def test_icms_bonus_and_loss_have_the_published_form(monkeypatch):
    torch.manual_seed(0)
    bonus = a3c_icm.Bonus(a3c_icm.Args(preset="paper", resolution=24), 3, CPU)
    frames, actions, network, losses = make_block_frames(6).view(2, 3, 24, 24, 3), torch.arange(3), bonus.network, []
    phi, next_phi = network.embed(frames)
    errors = ((network.forward_model(torch.cat([phi, torch.eye(3)], 1)) - next_phi) ** 2).sum(1) / 2
    torch.testing.assert_close(
        bonus.reward_model_class(bonus.args, network, 3).reward(frames[0], actions, frames[1]), 0.01 * errors
    )
    inverse = -network.inverse_model(torch.cat([phi, next_phi], 1)).log_softmax(1).diagonal().mean()
    monkeypatch.setattr(a3c_icm.ppo, "take_gradient_step", lambda _, loss: losses.append(loss))
    bonus.update(tc.Unroll(None, frames.numpy(), None, np.array([[0, 1, 2], [2, 0, 1]]), [], {}))
    torch.testing.assert_close(losses, [0.8 * inverse + 0.2 * errors.mean()])


@pytest.mark.parametrize("seed", range(5))
def test_the_replay_holds_exactly_the_latest_rows_across_checkpoints(seed):
    rng, replay, total = np.random.default_rng(seed), Replay(7, (), torch.int64, CPU), 0
    for count in rng.integers(1, 12, 6).tolist():
        replay.add(torch.arange(total, total + count))
        total += count
        state = replay.state_dict()
        replay = Replay(7, (), torch.int64, CPU)
        replay.load_state_dict(state)
        assert set(replay.sample(300).tolist()) == set(range(total)[-7:])

"""The parts of a3c_tcmemory.py: the memory, the TC-network and A3C."""

import multiprocessing
from contextlib import closing

import numpy as np
import pytest
import torch
from a3c_helpers import get_weights, use_forkserver

import a3c_tcmemory as tc

CPU = torch.device("cpu")


def test_rewards_and_storage_by_hand():
    memory = tc.Memory(tc.Args(alpha=0.4, beta=0.6, novelty_threshold=0.5, comparator_width=1), None, 1)
    memory.counts[0, 0] = 1
    cases = [
        # similarities, reward, stored, counts
        ([0.9], 0.4 / 2**0.5, False, [2]),
        ([0.2], 0.4 + 0.6 * 0.8, True, [2, 1]),
        ([0.6, 0.7], 0.4 / 2**0.5, False, [2, 2]),
        ([0.5, 0.1], 0.4 / 3**0.5, False, [3, 2]),  # at the threshold, not past it
        ([0.3, 0.45], 0.4 + 0.6 * 0.55, True, [3, 2, 1]),
    ]
    for step, (similarity, reward, stored, counts) in enumerate(cases, 1):
        assert memory.record_visit(torch.tensor([similarity]), torch.tensor([[float(step)]])).item() == pytest.approx(
            reward
        )
        assert (memory.stored.item(), memory.counts[memory.counts > 0].tolist()) == (stored, counts)
    assert memory.entries[0, :4, 0].tolist() == [0, 2, 5, 0]


def test_a_full_memory_replaces_at_random():
    torch.manual_seed(0)
    memory = tc.Memory(tc.Args(memory_size=5, comparator_width=1), None, 2)
    memory.counts[:, 0] = 1
    for step in range(1, 100):
        memory.record_visit(torch.tensor([[0.0], [1.0]]), torch.full((2, 1), float(step)))
    assert memory.counts.tolist() == [[1] * 5, [100, 0, 0, 0, 0]]
    assert memory.entries[0].max() == 99 and memory.entries[0].min() > 50 and not memory.entries[1].any()


def make_random_frames(*shape):
    return torch.randint(256, (*shape, 24, 24, 3), dtype=torch.uint8)


def make_trained_network():
    torch.manual_seed(0)
    network = tc.TCNetwork(tc.Args())
    for weight in network.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    for _ in range(30):
        network(make_random_frames(2, 2, 4))
    return network


@torch.no_grad()
def test_the_frozen_copy_agrees_with_the_network_and_does_not_follow_it():
    network, frames = make_trained_network(), make_random_frames(2, 2, 3)
    frozen, expected = network.make_frozen_copy(), network.eval()(frames)
    network.as_query.bias += 1
    assert expected.std() > 0.01 and not torch.allclose(network(frames), expected, atol=1e-3)
    torch.testing.assert_close(frozen(frames), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("relative", [False, True])
@torch.no_grad()
def test_the_cached_memory_agrees_with_the_network_on_pairs_of_frames(relative):
    network, frames = make_trained_network().eval(), make_random_frames(4, 2)
    memory = tc.Memory(tc.Args(alpha=0, beta=1, novelty_threshold=-1, relative=relative), network, 2)
    memory.start_episodes(np.array([True, True]), frames[0])
    near = network(torch.stack([frames.transpose(0, 1)] * 2, 1)).sigmoid()  # [envs, stored, new]
    for t in range(1, 4):
        c = near[:, :t, t].amax(1)
        c = (c / near[:, t, t]).clamp(max=1) if relative else c
        torch.testing.assert_close(memory.reward(None, None, frames[t]), 1 - c, atol=1e-4, rtol=0)


@torch.no_grad()
def test_an_episode_keeps_the_network_that_it_started_with():
    network, frames, args = (
        make_trained_network(),
        make_random_frames(2, 2),
        tc.Args(novelty_threshold=-1, relative=False),
    )
    kept, mixed, both = tc.Memory(args, network, 2), tc.Memory(args, network, 2), np.array([True, True])
    kept.start_episodes(both, frames[0])
    mixed.start_episodes(both, frames[0])
    network.comparator[-1].bias -= 2
    mixed.start_episodes(np.array([False, True]), frames[0])
    old, new = kept.reward(None, None, frames[1]), mixed.reward(None, None, frames[1])
    assert abs(new[0] - old[0]) < 1e-4 and new[1] > old[1] + 0.01


def test_the_resnet_has_the_standard_number_of_parameters():
    assert len(get_weights(tc.make_resnet18(64))) == 11_689_512 - (512 * 1000 + 1000)  # less ImageNet's classifier


@pytest.mark.parametrize("seed", range(3))
def test_pairs_keep_their_gaps_and_never_span_two_episodes(seed, monkeypatch):
    monkeypatch.setattr(tc.FrameRing, "CAPACITY", 200)
    rng, bonus = np.random.default_rng(seed), tc.Bonus(tc.Args(num_envs=2), 6, CPU)
    t, episode, gaps = np.zeros(2, int), np.array([1, 101]), {True: set(), False: set()}
    for step in range(400):  # each frame shows its episode and its step, and the ring wraps four times
        frames = np.zeros((1, 2, 24, 24, 3), np.uint8)
        frames[0, :, 0, 0, :2] = np.transpose([episode, t])
        bonus.ring.add(tc.Unroll(np.arange(2), frames, t[None], None, [], {}))
        ended = (rng.random(2) < 0.02) | (t == 150)
        t, episode = (t + 1) * ~ended, episode + ended
        if step % 5 == 0 and bonus.ring.t[1].max() >= 20:
            sample, near, far = bonus.sample_pairs(~bonus.is_held_out, 4)
            episodes, steps = sample[..., 0, 0, :2].long().unbind(-1)
            assert (episodes == episodes[:, :1, :1]).all() and episodes.min() > 100  # environment 0 is held out
            gap = steps[:, 0, :, None] - steps[:, 1, None]
            gaps[True] |= set(gap[near].tolist())
            gaps[False] |= set(gap[far].abs().tolist())
    assert gaps[True] == {-4, -3, -2, -1, 1, 2, 3, 4} and min(gaps[False]) == 20


def test_the_labels_have_equal_weight():
    near = torch.tensor([True, False, False, False, False])
    assert tc.average_by_label(torch.ones(5), near, torch.tensor([9, 1, 0, 0, 0]), ~near) == (1 + 0.25) / 2


def test_n_step_returns_by_hand():
    returns = tc.compute_returns(torch.tensor([[1.0], [0.0], [2.0]]), torch.tensor([8.0]), 0.5)
    assert returns.flatten().tolist() == [2.5, 3, 6]


def make_optimizer():
    layer = torch.nn.Linear(2, 1, bias=False)
    layer.weight.data.zero_()
    return layer, tc.SharedRMSProp(tc.Args(learning_rate=0.1), layer)


def test_a_constant_gradient_moves_the_shared_weights_in_equal_steps():
    layer, optimizer = make_optimizer()
    for step in range(1, 150):
        optimizer.step((torch.tensor([[3.0, -0.5]]),))
        assert layer.weight[0].tolist() == pytest.approx([-0.1 * step, 0.1 * step], rel=1e-4)
    with pytest.raises(SystemExit, match="not finite"):
        optimizer.step((torch.tensor([[np.nan, 0]]),))
    assert layer.weight.isfinite().all() and optimizer.squares.isfinite().all()


def test_two_workers_share_the_optimiser_state():
    layer, optimizer = make_optimizer()
    for gradient in (1.0, 7.0):
        with use_forkserver():
            context = multiprocessing.get_context("spawn")
        worker = context.Process(target=optimizer.step, args=([torch.full((1, 2), gradient)],))
        worker.start()
        worker.join()
    assert optimizer.squares.tolist() == [25, 25]
    assert layer.weight[0].tolist() == pytest.approx([-0.1 - 0.1 * 7 / 5] * 2)


def make_actor(**settings):
    torch.manual_seed(0)
    args = tc.Args(num_envs=2, **settings)
    envs = tc.Envs(args, [1, 2])
    return tc.Actor(args, envs, tc.Agent(args, envs.num_actions), tc.Memory(args, tc.TCNetwork(args), 2))


def test_each_episode_starts_with_an_empty_memory_and_lstm():
    actor = make_actor(env_kwargs='{"max_episode_steps": 7}', novelty_threshold=-1)
    with closing(actor.envs):
        _, unroll = tc.collect_unroll(actor, np.arange(2))
        assert unroll.t[:, 0].tolist() == list(range(7)) and [episode[1] for episode in unroll.episodes] == [7, 7]
        actor.envs.done[1] = False
        before = actor.state[0].clone()
        actor.start_episodes()
    assert actor.reward_model.counts.sum(1).tolist() == [1, 8]
    assert not actor.context[0].any() and not any(part[0, 0].any() for part in actor.state)
    assert actor.context[1].any() and before[0, 1].any() and torch.equal(before[0, 1], actor.state[0][0, 1])


@pytest.mark.parametrize("terminated, target", [(False, 2 + 0.5 * 10), (True, 2)])
def test_the_loss_by_hand_at_a_truncation_and_at_a_termination(terminated, target):
    actor = make_actor(env_kwargs='{"max_episode_steps": 1}', gamma=0.5, ent_coef=0.1)
    for weight in actor.agent.parameters():
        weight.data.zero_()
    actor.agent.value.bias.data += 10
    actor.reward_model.reward = lambda *_: torch.full((2,), 2.0)
    for env in actor.envs.envs:
        env.step = lambda action, step=env.step: (step(action)[0], 0.0, terminated, True, {"coverage": 0})
    advantage = target - 10
    expected = advantage * np.log(6) + 0.5 * advantage**2 - 0.1 * np.log(6)
    assert tc.collect_unroll(actor, np.arange(2))[0].item() == pytest.approx(expected)


def test_the_true_position_never_reaches_the_agent_or_its_reward():
    """Given the same frames, actions and rewards are the same in another maze, at other positions."""
    results, frames = [], make_random_frames(11, 2).numpy()
    for env_id in ("TCMaze-1-v0", "TCMaze-3-v0"):
        actor = make_actor(env_id=env_id, novelty_threshold=0.01)
        actor.envs.frames = frames[0]
        for i, env in enumerate(actor.envs.envs):
            env.unwrapped.render_obs = iter(frames[1:, i]).__next__
        loss, unroll = tc.collect_unroll(actor, np.arange(2))
        results.append((loss.item(), unroll.actions.tolist(), unroll.scalars, actor.envs.envs[0].unwrapped.coverage))
    assert results[0][:3] == results[1][:3] and results[0][3] != results[1][3]


def test_optimizer_state_dict_does_not_follow_later_steps():
    _, optimizer = make_optimizer()
    state = optimizer.state_dict()
    optimizer.step((torch.ones(1, 2),))
    assert not state["squares"].any() and state["count"] == 0

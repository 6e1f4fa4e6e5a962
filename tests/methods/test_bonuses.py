"""Each bonus against values worked out by hand, and which loss reaches which network."""

import math

import pytest
import torch
from ppo_helpers import SCRIPTS, agac, count, e3b, flatten_weights, make_parts, make_rollout, ride


def test_count_is_one_over_root_n():
    reward = count.Bonus(None, None).reward(make_rollout(count, visits=[[1], [2], [3], [4]]))
    assert reward.flatten().tolist() == pytest.approx([1, 0.70710678, 0.57735027, 0.5])


def test_ride_is_the_distance_over_root_n():
    bonus = make_parts(ride).bonus
    bonus.embed = torch.nn.Flatten(-2)
    # Two stacked frames, of which only the newest may count.
    obs = [[[[9.0, 9.0], [1.0, 1.0]]] * 2]
    next_obs = [[[[0.0, 0.0], [4.0, 5.0]]] * 2]
    assert bonus.reward(make_rollout(ride, obs=obs, next_obs=next_obs, visits=[[1, 4]])).tolist() == [[5, 2.5]]


@pytest.mark.parametrize("script", [ride, agac, e3b])
def test_policy_and_bonus_train_only_their_own_networks(script):
    args, _, agent, bonus, rollout = make_parts(script)
    rollout = rollout._replace(log_probs=torch.randn_like(rollout.log_probs).log_softmax(-1))
    bonus_networks = list(bonus.children())
    networks = [*bonus_networks, agent.actor, agent.critic]

    def find_changes(update):
        before = [flatten_weights(network) for network in networks]
        update()
        return [not torch.equal(old, flatten_weights(network)) for old, network in zip(before, networks, strict=True)]

    def update_policy():
        advantages, returns = script.compute_advantages(rollout, bonus.reward(rollout), agent, args)
        script.update_agent(agent, rollout, advantages, returns, args)

    assert len(bonus_networks) == {ride: 3, agac: 1, e3b: 2}[script]
    assert find_changes(update_policy) == [False] * len(bonus_networks) + [True, True]
    assert all(parameter.grad is None for parameter in bonus.parameters())
    agent.zero_grad()
    assert find_changes(lambda: bonus.update(rollout)) == [True] * len(bonus_networks) + [False, False]
    assert all(parameter.grad is None for parameter in agent.parameters())


@pytest.mark.parametrize("coefficient", ["forward_coef", "inverse_coef"])
def test_each_ride_loss_reaches_the_embedding(coefficient):
    *_, bonus, rollout = make_parts(ride, **{"forward_coef": 0, "inverse_coef": 0, coefficient: 1})
    before = bonus.reward(rollout)
    bonus.update(rollout)
    assert not torch.allclose(before, bonus.reward(rollout))


def test_agac_is_the_divergence_plus_the_first_visit_bonus():
    bonus = make_parts(agac, adv_coef=2, count_coef=10).bonus
    bonus.adversary.forward = lambda obs, context: torch.tensor([0.25, 0.75]).log() + 7
    log_probs = torch.tensor([[[0.5, 0.5], [0.5, 0.5], [0.25, 0.75]]]).log()
    rollout = make_rollout(agac, log_probs=log_probs, visits=[[1, 2, 3]])
    divergence = 0.5 * math.log(2) + 0.5 * math.log(2 / 3)
    assert bonus.reward(rollout)[0].tolist() == pytest.approx([2 * divergence + 10, 2 * divergence, 0], abs=1e-5)


def test_the_adversary_learns_a_fixed_policy():
    *_, bonus, rollout = make_parts(agac)
    # The policy depends on the last action, whose one-hot precedes the last two entries of the context.
    rollout = rollout._replace(log_probs=(3 * rollout.context[..., -9:-2]).log_softmax(-1))
    losses = [bonus.update(rollout)["adversary_loss"].item() for _ in range(60)]
    assert losses[-1] < losses[0] / 4


def make_identity_e3b(size, num_envs):
    bonus = make_parts(e3b).bonus
    bonus.embed = lambda frame: frame.squeeze(-2)
    bonus.ellipses = torch.zeros(num_envs, size, size)
    return bonus


def make_e3b_rollout(features, t):
    """`features` is [steps + 1, envs, size]."""
    return make_rollout(e3b, obs=features[:-1, :, None], next_obs=features[1:, :, None], t=t)


def test_e3b_decreases_with_each_repeat_and_resets_one_environment():
    # A unit vector seen n times, the reset frame included, has the bonus 1 / (0.1 + n).
    bonus = make_identity_e3b(2, 2)
    features = torch.tensor([0.6, 0.8]).expand(5, 2, 2)
    reward = bonus.reward(make_e3b_rollout(features, [[1, 1], [2, 2], [3, 1], [4, 2]]))
    assert torch.allclose(reward, 1 / torch.tensor([[1.1, 1.1], [2.1, 2.1], [3.1, 1.1], [4.1, 2.1]]))


@pytest.mark.parametrize("rank, scale", [(32, 1), (3, 1), (3, 5)])
def test_e3b_matches_a_direct_inverse_after_thousands_of_steps(rank, scale):
    torch.manual_seed(0)
    bonus = make_identity_e3b(32, 2)
    features = scale * torch.randn(3001, 2, rank) @ torch.randn(rank, 32) / 32**0.5
    reward = bonus.reward(make_e3b_rollout(features, torch.arange(1, 3001)[:, None].expand(-1, 2)))
    direct = (torch.einsum("tei,tej->eij", features.double(), features.double()) + 0.1 * torch.eye(32)).inverse()
    assert reward.dtype == torch.float32 and reward.isfinite().all() and (reward >= 0).all()
    assert (bonus.ellipses - direct).abs().max() < 2e-3 * direct.abs().max()


def test_the_inverse_model_of_e3b_gets_more_accurate():
    *_, bonus, rollout = make_parts(e3b, num_steps=64)
    accuracies = [bonus.update(rollout)["inverse_accuracy"].item() for _ in range(80)]
    assert sum(accuracies[-5:]) / 5 > sum(accuracies[:5]) / 5 + 0.2


@pytest.mark.parametrize("frame_count", [1, 4, 80])
def test_the_sparse_layer_equals_a_dense_one(frame_count):
    layer = make_parts(ride, frame_stack=frame_count, num_steps=1).agent.actor.encoder.double()
    code_counts = (11, 6, 4)
    codes = torch.stack([torch.randint(size, (3, 5, frame_count, 7, 7)) for size in code_counts], -1).byte()
    codes[0, 0] = codes[-1, -1] = 0
    one_hots = [torch.eye(size)[codes[..., i].long()][..., 1:] for i, size in enumerate(code_counts)]
    expected = torch.cat(one_hots, -1).flatten(2).double() @ layer.weight
    actual = layer(codes)
    direction = torch.randn_like(expected)
    assert torch.allclose(actual, expected)
    assert torch.allclose(*(torch.autograd.grad(output, layer.weight, direction)[0] for output in (actual, expected)))


def test_the_sparse_layer_reads_an_input_that_changed_in_place():
    layer = make_parts(ride).agent.actor.encoder
    codes = torch.zeros(2, 1, 7, 7, 3, dtype=torch.uint8)
    assert not layer(codes).any()
    codes[1, 0, 0, 0, 0] = 3
    assert torch.equal(layer(codes)[1], layer.weight[2])


def test_the_sparse_layer_refuses_a_code_that_minigrid_does_not_define():
    codes = torch.zeros(1, 1, 7, 7, 3, dtype=torch.uint8)
    codes[0, 0, 3, 3, 0] = 11  # an object type that would other_contextwise be read as a colour
    with pytest.raises(SystemExit, match="code"):
        make_parts(ride).agent.actor.encoder(codes)


def test_actions_are_sampled_from_the_policy():
    agent = make_parts(ride).agent
    agent.actor.forward = lambda obs, context: torch.tensor([0.1, 0.6, 0.3]).log().expand(20_000, 3)
    assert (agent.act(None, None)[0].bincount() / 20_000).tolist() == pytest.approx([0.1, 0.6, 0.3], abs=0.015)


def test_only_the_critics_see_the_count():
    _, _, agent, _, rollout = make_parts(count)
    for parameter in agent.parameters():
        torch.nn.init.normal_(parameter)
    other_context = rollout.context.clone()
    other_context[..., -1] += 1
    assert torch.equal(agent.actor(rollout.obs, rollout.context), agent.actor(rollout.obs, other_context))
    assert not torch.equal(agent.critic(rollout.obs, rollout.context), agent.critic(rollout.obs, other_context))


PAPER_PPO = dict(num_minibatches=8, update_epochs=4, gamma=0.99, gae_lambda=0.95, clip_coef=0.2, ent_coef=0.01)
PAPER_PPO |= dict(max_grad_norm=0.5, bootstrap_timeouts=False, bonus_norm="none", anneal_lr=False, ext_coef=1)
PAPER_PPO |= dict(adareg="full", adareg_k=100, adareg_eps=0.001, episode_norm=0, advantage_eps=1e-8)
MINIGRID = []
PIXELS = ["--env-id", "toy_envs:Noise-v0", "--env-kwargs", '{"shape": [42, 42, 3]}']


@pytest.mark.parametrize(
    "script, task, table",
    [
        (count, MINIGRID, dict(int_coef=0.03, count_key="state")),
        (ride, MINIGRID, dict(int_coef=0.1, forward_coef=10, inverse_coef=0.1, count_key="view")),
        (agac, MINIGRID, dict(int_coef=1, count_coef=0.1, adv_coef=4e-4, count_key="state", adv_loss_coef=4e-5)),
        (count, PIXELS, dict(int_coef=0.01, count_key="view")),
        (ride, PIXELS, dict(int_coef=0.001, forward_coef=0.5, inverse_coef=0.8, bonus_learning_rate=1e-4)),
        (agac, PIXELS, dict(int_coef=1, count_coef=0, adv_coef=4e-5, adv_lr_ratio=0.3, adv_epochs=4)),
        (e3b, PIXELS, dict(int_coef=6e-6, ridge=0.1, bonus_learning_rate=1e-4)),
        (e3b, [*PIXELS, "--adareg", "off"], dict(int_coef=3e-6, adareg="off")),
    ],
)
def test_the_paper_preset_resolves_to_the_tables(script, task, table):
    args = script.parse_args(["--preset", "paper", *task])
    family = dict(learning_rate=1e-3, frame_stack=1) if task else dict(learning_rate=3e-4, frame_stack=4)
    expected = PAPER_PPO | family | table
    assert {name: getattr(args, name) for name in expected} == expected
    assert args.num_envs * args.num_steps == 2048


def test_the_paper_preset_has_the_papers_networks():
    _, _, agent, bonus, rollout = make_parts(ride, preset="paper", frame_stack=4)
    convolutions = (12 * 9 + 1) * 32 + 2 * (32 * 9 + 1) * 32
    assert len(flatten_weights(agent.actor)) == convolutions + 33 * 256 + 257 * 7
    assert bonus.embed(rollout.frame).shape == (24, 4, 128)
    *_, bonus, rollout = make_parts(e3b, preset="paper", env_id=PIXELS[1], env_kwargs=PIXELS[3])
    assert bonus.embed(rollout.frame).shape == (24, 4, 288)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_flag_overrides_the_preset(script):
    args = script.parse_args(["--int-coef", "0.5", "--preset=paper", "--learning-rate", "0.002", *PIXELS])
    assert (args.int_coef, args.learning_rate, args.update_epochs) == (0.5, 0.002, 4)

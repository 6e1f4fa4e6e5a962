"""Every part of an observation reaches the networks, on the right axis and at a usable scale."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from observation_envs import Replay

import ppo_count_adareg as script

REPLAY, CUE = "observation_envs:Replay-v0", "observation_envs:Cue-v0"
IMAGE_SPACE = spaces.Box(0, 255, (7, 7, 3), np.uint8)
IMAGE = np.ones((7, 7, 3), np.uint8)
UNBOUNDED = spaces.Box(-np.inf, np.inf, (2,), np.float64)


def make_replay_envs(space, observations, **settings):
    Replay.space, Replay.observations = space, observations
    return script.make_envs(script.Args(env_id=REPLAY, num_envs=1, **settings))


def step_once(envs):
    return envs.step(np.zeros(len(envs.obs), int))


def make_pixels(shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


@pytest.mark.parametrize(
    "space, observations, settings",
    [
        (spaces.Dict(image=IMAGE_SPACE, goal=spaces.Discrete(2)), [dict(image=IMAGE, goal=i) for i in (0, 1)], {}),
        (spaces.Tuple([IMAGE_SPACE, spaces.Discrete(2)]), [(IMAGE, 0), (IMAGE, 1)], {"preset": "paper"}),
        (spaces.Dict(a=spaces.Dict(b=UNBOUNDED)), [{"a": {"b": np.array([1e6, 1e-7 * i])}} for i in (0, 1)], {}),
        (UNBOUNDED, [np.array([1e6 + i, 0]) for i in (0, 1)], {}),
        (spaces.Text(20, charset="abc "), ["a b c", "c b a"], {}),
        (spaces.Box(0, 1, (7, 7, 3), np.uint8), [IMAGE, np.tril(IMAGE)], {}),
    ],
    ids=["dict", "tuple under paper", "nested and tiny", "offset", "word order", "binary bytes"],
)
def test_a_cue_in_any_entry_is_learned(space, observations, settings, tmp_path):
    Replay.space, Replay.observations = space, observations
    sizes = dict(num_envs=16, num_steps=16, total_timesteps=6000, stop_at_return=0.9, threads=1, learning_rate=3e-3)
    args = script.Args(env_id=CUE, run_dir=str(tmp_path), **sizes, **settings)
    assert script.train(args)["mean_return"] >= 0.9  # chance is 0.5


@pytest.mark.parametrize(
    "shape, axes",
    [
        ((9, 12, 3), (0, 1, 2)),
        ((4, 4, 16), (0, 1, 2)),
        ((30, 40, 6), (0, 1, 2)),
        ((3, 9, 12), (1, 2, 0)),
        ((6, 42, 42), (1, 2, 0)),
        ((12, 60, 80), (1, 2, 0)),
        ((9, 12), (0, 1)),
        ((9, 3), (0, 1)),
        ((4, 9, 12, 3), (1, 2, 0, 3)),
        ((4, 3, 9, 12), (2, 3, 0, 1)),
    ],
)
def test_an_image_is_read_as_height_width_channels(shape, axes):
    image = make_pixels(shape)
    expected = image.transpose(axes)
    envs = make_replay_envs(spaces.Box(0, 255, shape, np.uint8), [image])
    assert envs.family == "image"
    np.testing.assert_array_equal(envs.obs[0, 0], expected.reshape(*expected.shape[:2], -1))


def test_an_ambiguous_channel_axis_is_refused_until_it_is_declared():
    space, image = spaces.Box(0, 255, (8, 10, 20), np.uint8), make_pixels((8, 10, 20))
    with pytest.raises(SystemExit, match="ambiguous.*channels_last"):
        make_replay_envs(space, [image])
    envs = make_replay_envs(space, [image], env_wrappers=["observation_envs:ChannelsLast"])
    np.testing.assert_array_equal(envs.obs[0, 0], image)


@pytest.mark.parametrize("low, high, dtype", [(0, 255, np.float32), (-1, 1, np.float64), (-100, 100, np.int8)])
def test_an_image_is_scaled_by_its_bounds(low, high, dtype):
    image = np.full((5, 6, 3), low, dtype)
    image[0, 0, 0] = high
    frame = make_replay_envs(spaces.Box(low, high, image.shape, dtype), [image]).obs[0, 0]
    np.testing.assert_array_equal(frame, image == high)


def test_an_unbounded_image_is_standardised_as_a_vector():
    envs = make_replay_envs(spaces.Box(-np.inf, np.inf, (5, 6, 3)), [np.full((5, 6, 3), x, np.float32) for x in (0, 8)])
    assert envs.family == "vector"
    np.testing.assert_allclose(step_once(envs)[0], np.ones((1, 1, 90)))


@pytest.mark.parametrize("preset", ["tuned", "paper"])
@pytest.mark.parametrize("height, width", [(1, 5), (9, 9), (11, 11), (23, 58), (84, 84), (210, 160)])
def test_every_pixel_reaches_the_features(height, width, preset):
    envs = make_replay_envs(spaces.Box(0, 1, (height, width, 1)), [np.zeros((height, width, 1), np.float32)])
    encoder, _ = script.make_encoder(script.Args(preset=preset), envs, frames=1, width=8, maps=[8, 8])
    for parameter in encoder.parameters():
        torch.nn.init.constant_(parameter, 0.01)
    image = torch.ones(1, 1, height, width, 1, requires_grad=True)
    encoder(image).sum().backward()
    assert image.grad.all()


@pytest.mark.parametrize("seed", range(3))
def test_vectors_are_standardised_by_all_values_so_far(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(10.0 ** rng.integers(-6, 6, 2), 10.0 ** rng.integers(-4, 4, 2), (50, 2))
    envs = make_replay_envs(UNBOUNDED, list(values))
    for _ in values[1:]:
        obs, *_ = step_once(envs)
    np.testing.assert_allclose(obs[0, 0], (values[-1] - values.mean(0)) / values.std(0), rtol=1e-4)


def test_nearby_continuous_states_share_a_count_and_distant_ones_do_not():
    rng = np.random.default_rng(0)
    centres = np.tile([[3.0, 500.0], [-2.0, 100.0], [1.0, -900.0]], (100, 1))
    envs = make_replay_envs(UNBOUNDED, list(centres * rng.normal(1, 1e-5, centres.shape)))
    visits = [step_once(envs)[5].item() for _ in centres[1:]]
    assert all(80 < count <= 100 for count in visits[-3:])  # a few fall elsewhere while the moments settle


def test_discrete_states_are_counted_exactly():
    envs = make_replay_envs(spaces.Discrete(500), list(range(500)))
    assert [step_once(envs)[5].item() for _ in range(999)] == [1] * 499 + [2] * 500


def test_obs_keys_selects_entries_and_names_an_unknown_one():
    space = spaces.Dict(image=IMAGE_SPACE, goal=spaces.Discrete(3), notes=spaces.Sequence(spaces.Discrete(2)))
    observations = [{"image": IMAGE, "goal": 2, "notes": ()}]
    assert make_replay_envs(space, observations, obs_keys=["goal"]).obs.tolist() == [[[0, 0, 1]]]
    assert make_replay_envs(space, observations, obs_keys=["goal", "image"]).context[0, :3].tolist() == [0, 0, 1]
    with pytest.raises(SystemExit, match="no key 'gaol'.*'goal'"):
        make_replay_envs(space, observations, obs_keys=["gaol"])
    with pytest.raises(SystemExit, match="Cannot read Sequence"):
        make_replay_envs(space, observations)


def test_wrappers_apply_in_order():
    wrappers = ["observation_envs:AddOne", "observation_envs:Double"]
    assert (make_replay_envs(IMAGE_SPACE, [IMAGE], env_wrappers=wrappers).obs == 4).all()


@pytest.mark.parametrize("preset, feature_count", [("tuned", 64), ("paper", 0)])
def test_the_mission_is_a_feature_except_under_the_paper_preset(preset, feature_count):
    envs = script.make_envs(script.Args(env_id="MiniGrid-Fetch-8x8-N3-v0", preset=preset))
    assert envs.num_features == feature_count
    distinct_count = len(np.unique(envs.context, axis=0))
    assert distinct_count == (len(set(envs.vector.get_attr("mission"))) if feature_count else 1)


def test_the_missions_scale_grows_with_the_success_rate():
    envs = script.make_envs(script.Args(env_id="MiniGrid-Empty-5x5-v0", num_envs=1))
    bag = script.hash_words(envs.vector.get_attr("mission")[0])
    np.testing.assert_allclose(envs.context[0, :64], 0.1 * bag, rtol=1e-6)
    for action in [2, 2, 1, 2, 2] * 2:  # two episodes that reach the goal
        envs.step(np.array([action]))
        envs.reset_finished()
    np.testing.assert_allclose(envs.context[0, :64], (0.1 + 4 * (1 - 0.9995**2)) * bag, rtol=1e-6)


def test_minigrids_colours_and_objects_have_distinct_buckets():
    words = ["red", "green", "blue", "purple", "yellow", "grey", "key", "ball", "box", "door", "left", "right"]
    assert len({script.hash_words(word).argmax() for word in words}) == len(words)


@pytest.mark.parametrize(
    "wrapper, family, frame_shape",
    [
        ("minigrid.wrappers:ImgObsWrapper", "minigrid", (7, 7, 3)),
        ("minigrid.wrappers:FullyObsWrapper", "minigrid", (5, 5, 3)),
        ("minigrid.wrappers:ViewSizeWrapper", "minigrid", (7, 7, 3)),
        ("minigrid.wrappers:DictObservationSpaceWrapper", "minigrid", (7, 7, 3)),
        ("minigrid.wrappers:DirectionObsWrapper", "minigrid", (7, 7, 3)),
        ("observation_envs:StackFour", "minigrid", (7, 7, 12)),
        ("minigrid.wrappers:OneHotPartialObsWrapper", "vector", (7 * 7 * 20 + 64,)),
        ("minigrid.wrappers:FlatObsWrapper", "vector", (7 * 7 * 3 + 28 * 96,)),
        ("minigrid.wrappers:RGBImgObsWrapper", "image", (40, 40, 3)),
        ("minigrid.wrappers:RGBImgPartialObsWrapper", "image", (56, 56, 3)),
        ("minigrid.wrappers:SymbolicObsWrapper", "image", (5, 5, 3)),
    ],
)
def test_minigrids_wrappers(wrapper, family, frame_shape):
    args = script.Args(env_id="MiniGrid-Empty-5x5-v0", env_wrappers=[wrapper], num_envs=2, num_steps=4, threads=1)
    envs = script.make_envs(args)
    rollout, _ = script.collect_rollout(envs, script.Agent(args, envs), script.AdaReg(), args)
    assert (envs.family, envs.frame_shape) == (family, frame_shape)
    assert rollout.log_probs.isfinite().all()


def test_a_users_object_type_has_inputs_of_its_own():
    args = script.Args(env_id="observation_envs:GemRoom-v0", num_envs=1)
    envs = script.make_envs(args)
    encoder = script.Agent(args, envs).actor.encoder
    encoder(torch.as_tensor(envs.obs)).sum().backward()
    assert envs.obs.max() == 13
    assert encoder.weight.grad.any(1).sum() == np.count_nonzero(envs.obs)

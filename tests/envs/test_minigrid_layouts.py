"""The faster random draws and layout generators against MiniGrid's own, with the generator's state."""

import gymnasium as gym
import numpy as np
import pytest
from adareg_benchmark.envs.minigrid.overrides import install_overrides
from minigrid.envs import EmptyEnv, KeyCorridorEnv, MultiRoomEnv


def make_pair(make_env):
    fast, stock = make_env(), make_env()
    install_overrides(fast)
    return fast, stock


def make_generator_with_zero_word(word_index):
    """Return a generator whose word at `word_index` is 0, which NumPy redraws unless the span is a power of 2."""
    bit_generator = np.random.MT19937(1)
    state = bit_generator.state
    state["state"]["pos"] = 0
    state["state"]["key"][word_index] = 0
    bit_generator.state = state
    return np.random.Generator(bit_generator)


def assert_same_generator_state(fast, stock):
    np.testing.assert_equal(fast.np_random.bit_generator.state, stock.np_random.bit_generator.state)


def compare_resets(fast, stock, seed=None):
    fast.reset(seed=seed)
    stock.reset(seed=seed)
    assert fast.hash() == stock.hash()
    assert fast.mission == stock.mission
    assert_same_generator_state(fast, stock)


@pytest.mark.parametrize("span", [1, 2, 3, 7, 23, 2**31 + 1, 3 * 2**30, 2**32 - 1, 2**32, 2**40])
def test_rand_int_equals_numpy(span):
    """NumPy redraws half of all words for a span of 2**31 + 1, and a quarter for 3 * 2**30."""
    fast, stock = make_pair(EmptyEnv)
    compare_resets(fast, stock, seed=span)
    for low in range(-100, 100):
        assert fast._rand_int(low, low + span) == stock.np_random.integers(low, low + span)
    assert_same_generator_state(fast, stock)


@pytest.mark.parametrize(("span", "expected_word_count"), [(3, 2), (4, 1)])
def test_rand_int_redraws_for_a_small_span(span, expected_word_count):
    fast, _ = make_pair(EmptyEnv)
    fast.np_random = make_generator_with_zero_word(0)
    assert fast._rand_int(0, span) == make_generator_with_zero_word(0).integers(span)
    assert fast.np_random.bit_generator.state["state"]["pos"] == expected_word_count


def test_rand_int_refuses_an_empty_range():
    fast, _ = make_pair(EmptyEnv)
    with pytest.raises(ValueError, match="low >= high"):
        fast._rand_int(3, 3)


@pytest.mark.parametrize(
    "env_id",
    [
        "MiniGrid-KeyCorridorS3R3-v0",
        "MiniGrid-KeyCorridorS4R3-v0",
        "MiniGrid-ObstructedMaze-Full-v1",
        "BabyAI-SynthS5R2-v1",
    ],
)
def test_room_grid_layouts_equal_stock(env_id):
    fast, stock = make_pair(lambda: gym.make(env_id).unwrapped)
    compare_resets(fast, stock, seed=2**63 + 1)
    for _ in range(100):
        compare_resets(fast, stock)


@pytest.mark.parametrize("limit", [0, 1, 30])
def test_rejection_sampling_stops_after_the_same_draws(limit):
    """BabyAI catches RecursionError and continues with the same generator."""
    fast, stock = make_pair(KeyCorridorEnv)
    compare_resets(fast, stock, seed=0)
    for env in (fast, stock):
        with pytest.raises(RecursionError, match="place_obj"):
            env.place_obj(None, reject_fn=lambda env, position: True, max_tries=limit)
        env.get_room(1, 1).doors = [None] * 4
        env.get_room(1, 1).locked = True
        with pytest.raises(RecursionError, match="connect_all"):
            env.connect_all(max_itrs=limit)
    assert_same_generator_state(fast, stock)


@pytest.mark.parametrize(
    ("arguments", "reset_count"),
    [
        ((12, 12, 10), 6),
        ((10, 10, 10), 15),
        ((10, 10, 4), 30),  # a draw of the room size uses no word
        ((7, 7, 8), 30),
        ((1, 1, 10, 8, 8), 30),
        ((2, 5, 5, 12, 18), 30),
        ((2, 4, 20, 30, 12), 30),
        ((3, 3, 5, 300, 30), 3),  # too wide for the scanner
    ],
    ids=str,
)
def test_multiroom_layouts_equal_stock(arguments, reset_count):
    fast, stock = make_pair(lambda: MultiRoomEnv(*arguments))
    compare_resets(fast, stock, seed=2**64 - 1)
    for _ in range(reset_count):
        compare_resets(fast, stock)


@pytest.mark.parametrize("word_index", range(100, 600, 37))
def test_multiroom_layouts_equal_stock_after_a_redraw(word_index):
    fast, stock = make_pair(lambda: MultiRoomEnv(9, 9, 10))
    fast.np_random = make_generator_with_zero_word(word_index)
    stock.np_random = make_generator_with_zero_word(word_index)
    compare_resets(fast, stock)


@pytest.mark.parametrize("arguments", [(12, 12, 10), (10, 10, 4)], ids=str)
def test_multiroom_runs_only_the_first_and_the_successful_trial(monkeypatch, arguments):
    """A scanner that stopped at a failed trial would give the right layout, but slowly."""
    trials = []
    place_room = MultiRoomEnv._placeRoom

    def record_trial(env, rooms_left, rooms, *args):
        if not rooms:
            trials.append(rooms)
        return place_room(env, rooms_left, rooms, *args)

    monkeypatch.setattr(MultiRoomEnv, "_placeRoom", record_trial)
    fast, _ = make_pair(lambda: MultiRoomEnv(*arguments))
    for seed in range(10):
        trials.clear()
        fast.reset(seed=seed)
        assert len(trials) in (1, 2)

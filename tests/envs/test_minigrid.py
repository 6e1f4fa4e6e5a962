"""BatchedMiniGrid against SyncVectorEnv on real MiniGrid environments."""

import gymnasium as gym
import numpy as np
import pytest
from adareg_benchmark.envs.minigrid import BatchedMiniGrid, supports
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import data_equivalence
from minigrid.core.grid import Grid
from minigrid.utils.baby_ai_bot import BabyAIBot

STOCK_IDS = [
    env_id
    for env_id, spec in gym.registry.items()
    if str(spec.entry_point).startswith("minigrid.envs") and "wfc" not in spec.entry_point
]
SEEDS = [5, 2**64 - 3]
ACTION_POOL = [0, 1, 2, 2, 2, 3, 3, 4, 5, 5, 6]


def make_pair(env_id, env_count=2, **kwargs):
    def make_env():
        return gym.make(env_id, disable_env_checker=True, **kwargs)

    envs = [make_env() for _ in range(env_count)]
    assert supports(envs[0])
    return BatchedMiniGrid(envs), gym.vector.SyncVectorEnv([make_env] * env_count, autoreset_mode="Disabled")


def assert_same_results(actual, expected):
    """Compare the return values of `reset` or `step`, with their types and dtypes."""
    assert data_equivalence(actual, expected, exact=True)


def compare_episodes(batched, reference, step_count):
    """Take random actions in both, compare everything that a script reads, and return each episode's last reward."""
    rng = np.random.default_rng(0)
    key_pairs = set()
    last_rewards = []

    def compare_states():
        assert np.array_equal(batched.get_attr("agent_pos"), reference.get_attr("agent_pos"))
        key_pairs.update(zip(batched.call("hash"), reference.call("hash"), strict=True))

    assert_same_results(batched.reset(seed=SEEDS), reference.reset(seed=SEEDS))
    compare_states()
    for actions in rng.choice(ACTION_POOL, (step_count, len(SEEDS))):
        expected = reference.step(actions)
        assert_same_results(batched.step(actions), expected)
        compare_states()
        mask = expected[2] | expected[3]
        if mask.any():
            last_rewards.extend(expected[1][mask])
            expected = reference.reset(options={"reset_mask": mask})
            assert_same_results(batched.reset(options={"reset_mask": mask}), expected)
            compare_states()
    keys, hashes = zip(*key_pairs, strict=True)
    assert len(set(keys)) == len(set(hashes)) == len(key_pairs)
    for actual_rng, expected_rng in zip(batched.np_random, reference.np_random, strict=True):
        assert actual_rng.bit_generator.state == expected_rng.bit_generator.state
    return last_rewards


@pytest.mark.parametrize("env_id", STOCK_IDS)
def test_episodes_equal_stock(env_id):
    assert len(compare_episodes(*make_pair(env_id, max_steps=25), step_count=50)) >= 4


@pytest.mark.parametrize(
    ("class_name", "kwargs"),
    [
        ("ObstructedMazeEnv", {"num_rows": 1, "num_cols": 2, "num_rooms_visited": 2}),
        ("ObstructedMaze_2Dl", {}),
        ("ObstructedMaze_2Dlh", {}),
        ("ObstructedMaze_2Dlhb", {}),
    ],
)
def test_episodes_of_unregistered_classes_equal_stock(class_name, kwargs):
    spec = EnvSpec("Unregistered-v0", f"minigrid.envs.obstructedmaze:{class_name}")
    assert len(compare_episodes(*make_pair(spec, max_steps=25, **kwargs), step_count=50)) >= 4


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        ("MiniGrid-KeyCorridorS3R1-v0", {"max_steps": 600}),
        ("MiniGrid-MultiRoom-N2-S4-v0", {"see_through_walls": True, "max_steps": 600}),
        ("MiniGrid-Dynamic-Obstacles-5x5-v0", {}),
        ("MiniGrid-Fetch-5x5-N2-v0", {}),
        ("MiniGrid-MemoryS7-v0", {}),
        ("BabyAI-PutNextLocalS5N3-v0", {}),
    ],
)
def test_rewarded_episodes_equal_stock(env_id, kwargs):
    assert max(compare_episodes(*make_pair(env_id, **kwargs), step_count=600)) > 0


@pytest.mark.parametrize("level", ["BossLevel-v0", "UnlockPickup-v1", "MoveTwoAcrossS5N2-v0", "PutNextS6N3-v0"])
def test_solved_babyai_missions_equal_stock(level):
    """Random actions rarely unlock a door or move an object to its target, so MiniGrid's bot chooses them."""
    batched, reference = make_pair(f"BabyAI-{level}", env_count=1)
    rewards = []
    for seed in range(4):
        assert_same_results(batched.reset(seed=seed), reference.reset(seed=seed))
        bot = BabyAIBot(reference.envs[0])
        for _ in range(200):
            actions = np.array([bot.replan()])
            expected = reference.step(actions)
            assert_same_results(batched.step(actions), expected)
            if expected[2] or expected[3]:
                rewards.append(expected[1][0])
                break
    assert max(rewards) > 0


def test_babyai_tracks_objects_through_repeated_drops():
    batched, reference = make_pair("BabyAI-GoToObjS4-v0", env_count=1)
    positions = set()
    for envs in (batched, reference):
        envs.reset(seed=0)
    rng = np.random.default_rng(0)
    for action in rng.integers(5, size=300).tolist():
        # Step the environments themselves, which continue after the mission's object is found.
        actual_env, expected_env = batched.base_envs[0], reference.envs[0].unwrapped
        assert actual_env.step(action)[1:] == expected_env.step(action)[1:]
        assert actual_env.instrs.desc.obj_poss == expected_env.instrs.desc.obj_poss
        positions.update(expected_env.instrs.desc.obj_poss)
    assert len(positions) > 2


def test_views_of_random_grids():
    """Random actions rarely open distant doors, so this sets random cells and poses, at the grid's edges too."""
    batched, reference = make_pair("MiniGrid-DoorKey-8x8-v0", env_count=1)
    rng = np.random.default_rng(0)
    triples = [(1, 0, 0)] * 6 + [(2, 5, 0)] * 2 + [(4, 1, 0), (4, 2, 1), (4, 3, 2), (6, 1, 0), (9, 0, 0)]
    batched.reset(seed=0)
    reference.reset(seed=0)
    for _ in range(500):
        cells = rng.choice(triples, (8, 8))
        position = tuple(rng.integers(8, size=2).tolist())
        cells[position] = (1, 0, 0)
        attributes = {"grid": Grid.decode(cells)[0], "agent_pos": position, "agent_dir": int(rng.integers(4))}
        for name, value in attributes.items():
            batched.set_attr(name, [value])
            reference.set_attr(name, [value])
        assert np.array_equal(batched.compute_observations()["image"][0], reference.call("gen_obs")[0]["image"])


def test_environments_of_different_sizes():
    env_fns = [
        lambda: gym.make("MiniGrid-Empty-5x5-v0", disable_env_checker=True),
        lambda: gym.make("MiniGrid-Empty-8x8-v0", disable_env_checker=True, max_steps=20),
    ]
    batched = BatchedMiniGrid([env_fn() for env_fn in env_fns])
    assert compare_episodes(batched, gym.vector.SyncVectorEnv(env_fns, autoreset_mode="Disabled"), step_count=100)


def test_returned_arrays_are_not_overwritten():
    batched, reference = make_pair("MiniGrid-KeyCorridorS3R1-v0")

    def collect_results(envs):
        results = [envs.reset(seed=3)]
        results.extend(envs.step(np.array([action, 1])) for action in range(7))
        results.append(envs.reset(options={"reset_mask": np.array([True, False])}))
        return results

    assert_same_results(collect_results(batched), collect_results(reference))


def test_call_runs_stock_methods():
    batched, reference = make_pair("MiniGrid-DoorKey-5x5-v0", render_mode="rgb_array", tile_size=4)
    assert batched.get_attr("max_steps") == (250, 250)
    batched.reset(seed=SEEDS)
    reference.reset(seed=SEEDS)
    calls = [("render",), ("get_frame", False, 4, True), ("gen_obs",), ("hash", 8), ("step", 1), ("reset",)]
    for call in calls:
        np.testing.assert_equal(batched.call(*call), reference.call(*call))
        assert_same_results(batched.step(np.array([1, 3])), reference.step(np.array([1, 3])))
    assert_same_results(batched.render(), reference.render())


def test_close_restores_stock_environments():
    batched, _ = make_pair("BabyAI-GoToObj-v0")
    batched.reset(seed=0)
    batched.close()
    assert all(map(supports, batched.envs))


def test_step_requires_a_running_episode():
    batched, _ = make_pair("MiniGrid-Empty-5x5-v0")
    actions = np.zeros(2, int)
    with pytest.raises(gym.error.ResetNeeded, match=r"\[0, 1\]"):
        batched.step(actions)
    batched.reset(seed=0)
    batched.set_attr("max_steps", [9, 1])
    assert batched.step(actions)[3].tolist() == [False, True]
    with pytest.raises(gym.error.ResetNeeded, match=r"\[1\]"):
        batched.step(actions)


@pytest.mark.parametrize(
    ("seed", "mask", "error"),
    [
        ([1], np.ones(2, bool), ValueError),
        (None, [True, True], TypeError),
        (None, np.ones(2, int), TypeError),
        (None, np.ones(3, bool), ValueError),
        (None, np.zeros(2, bool), ValueError),
    ],
)
def test_invalid_reset_arguments_raise_as_in_gymnasium(seed, mask, error):
    for envs in make_pair("MiniGrid-Empty-5x5-v0"):
        with pytest.raises(error, match="seed|reset_mask"):
            envs.reset(seed=seed, options={"reset_mask": mask})


@pytest.mark.parametrize(("name", "value"), [("agent_view_size", 5), ("width", 9), ("gen_obs", dict)])
def test_set_attr_refuses_to_leave_the_fast_path(name, value):
    batched, _ = make_pair("MiniGrid-Empty-5x5-v0")
    with pytest.raises(ValueError, match=name):
        batched.set_attr(name, value)

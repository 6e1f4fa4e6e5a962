"""What the PPO scripts receive from an environment, compared with the plain environment."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from ppo_helpers import count, make_parts, record_seeds, ride

TURN_RIGHT, NO_OPERATION = 1, 6


def step_envs(envs, actions):
    """Return the fields of Rollout that one step produces, by name, and start any new episode."""
    names = ride.Rollout._fields[ride.Rollout._fields.index("next_obs") :]
    fields = dict(zip(names, envs.step(np.array(actions)), strict=True))
    envs.reset_finished()
    return fields


@pytest.mark.parametrize(
    "env_id, env_kwargs",
    [
        ("MiniGrid-KeyCorridorS3R1-v0", {"max_steps": 50}),
        ("MiniGrid-MultiRoom-N2-S4-v0", {}),
        ("MiniGrid-Dynamic-Obstacles-6x6-v0", {}),
        ("MiniGrid-Empty-5x5-v0", {}),
        ("MiniGrid-KeyCorridorS3R1-v0", {"agent_view_size": 5, "max_steps": 50}),
        ("MiniGrid-DoorKey-5x5-v0", {"see_through_walls": True, "max_steps": 50}),
        ("toy_envs:Blinker-v0", {"max_steps": 50}),
        ("toy_envs:Limited-v0", {}),
        ("toy_envs:Wrapped-v0", {}),
        ("toy_envs:FullView-v0", {}),
    ],
)
def test_frames_rewards_and_counts_equal_those_of_plain_minigrid(env_id, env_kwargs):
    envs = ride.make_envs(ride.Args(env_id=env_id, env_kwargs=json.dumps(env_kwargs), count_key="state", num_envs=2))
    plain_envs = [gym.make(env_id, **env_kwargs) for _ in range(2)]
    hashes = []
    for i, (env, seed) in enumerate(zip(plain_envs, record_seeds(num_envs=2), strict=True)):
        assert np.array_equal(envs.obs[i, -1], env.reset(seed=seed)[0]["image"])
        hashes.append([env.unwrapped.hash()])
    for actions in np.random.default_rng(0).choice([0, 1, 2, 2, 2, 3, 3, 4, 5, 5, 6], (110, 2)) % envs.num_actions:
        fields = step_envs(envs, actions)
        for i, env in enumerate(plain_envs):
            obs, reward, terminated, truncated, _ = env.step(actions[i])
            assert np.array_equal(fields["next_obs"][i, -1], obs["image"])
            assert [fields[name][i] for name in ("reward", "terminated", "truncated")] == [
                reward,
                terminated,
                truncated,
            ]
            hashes[i].append(env.unwrapped.hash())
            assert fields["visits"][i] == hashes[i].count(hashes[i][-1])
            if terminated or truncated:
                obs, _ = env.reset()
                hashes[i] = [env.unwrapped.hash()]
            assert np.array_equal(envs.obs[i, -1], obs["image"])


def test_an_episode_ends_for_its_own_environment_only():
    toy_envs.Clock.instance_count = 0
    rollout = make_parts(ride, env_id="toy_envs:Clock-v0", num_envs=3, num_steps=16, frame_stack=2).rollout
    last_length = toy_envs.Clock.instance_count
    assert last_length < 8
    for env_index, length in enumerate(range(last_length - 2, last_length + 1)):
        for step in range(16):
            episode, t = step // length + 1, step % length
            index = step, env_index
            assert rollout.obs[index].flatten(1).tolist() == [[episode, max(t - 1, 0)], [episode, t]]
            assert rollout.next_obs[index].flatten(1).tolist() == [[episode, t], [episode, t + 1]]
            assert (rollout.t[index], rollout.terminated[index]) == (t + 1, t + 1 == length)
            assert rollout.next_context[index][rollout.action[index]] == 1
            expected_context = rollout.next_context[step - 1, env_index] if t else torch.zeros(4)
            assert torch.equal(rollout.context[index], expected_context)


class OneShortEpisode(gym.Wrapper):
    """Truncates at step 2, if its seed was `seed`."""

    seed = None

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.is_short = seed == self.seed
        return super().reset(seed=seed, options=options)

    def step(self, action):
        obs, reward, terminated, _, info = super().step(action)
        return obs, reward, terminated, self.is_short and self.unwrapped.step_count == 2, info


def test_counts_include_the_reset_state_and_restart_for_one_environment():
    OneShortEpisode.seed = record_seeds(num_envs=2)[0]
    envs = count.make_envs(count.Args(num_envs=2, env_wrappers=[f"{__name__}:OneShortEpisode"]))
    visits = [step_envs(envs, [NO_OPERATION] * 2)["visits"].tolist() for _ in range(4)]
    assert visits == [[2, 2], [3, 3], [2, 4], [3, 5]]


def test_episode_time_carries_across_rollouts():
    args, envs, agent, _, _ = make_parts(ride, num_steps=5)
    rollout, _ = ride.collect_rollout(envs, agent, ride.AdaReg(), args)
    assert rollout.t[:, 0].tolist() == [6, 7, 8, 9, 10]


@pytest.mark.parametrize("count_key, expected", [("state", [1, 1]), ("view", [2, 1]), ("position", [2, 3])])
def test_each_count_key_distinguishes_its_own_changes(count_key, expected):
    """The first step changes a cell behind the agent, and the second is a turn."""
    envs = count.make_envs(count.Args(env_id="toy_envs:HiddenChange-v0", num_envs=1, count_key=count_key))
    assert [step_envs(envs, [action])["visits"].item() for action in (NO_OPERATION, TURN_RIGHT)] == expected


def test_count_tables_stay_bounded():
    envs = count.make_envs(count.Args(env_id="toy_envs:Clock-v0", env_kwargs='{"length": 3}', num_envs=2))
    for _ in range(301):  # 100 episodes in each environment, with no state twice
        step_envs(envs, [0, 0])
    assert [len(table) for table in envs.counts] == [2, 2]
    envs.counts[0].update(dict.fromkeys(range(100_001), 1))  # as in an episode that never ends
    step_envs(envs, [0, 0])
    assert [len(table) for table in envs.counts] == [1, 3]


def test_no_two_environments_share_a_seed_across_runs_or_resumes():
    seeds = [record_seeds(step, seed=seed, num_envs=8) for seed in (0, 1, 2) for step in (0, 1, 2048)]
    assert len(np.unique(seeds)) == 72


@pytest.mark.parametrize("room_count, room_size", [(7, 4), (7, 8), (10, 4), (10, 10), (12, 10)])
def test_the_registered_multiroom_ids_match_their_names(room_count, room_size):
    env = gym.make(f"MiniGrid-MultiRoom-N{room_count}-S{room_size}-v0").unwrapped
    env.reset(seed=0)
    assert (len(env.rooms), env.maxRoomSize, env.max_steps) == (room_count, room_size, 20 * room_count)


@pytest.mark.parametrize(
    "env_id, env_kwargs, family, frame_shape",
    [
        ("CartPole-v1", "{}", "vector", (4,)),
        ("FrozenLake-v1", "{}", "vector", (16,)),
        ("toy_envs:Clock-v0", '{"first_action": 5}', "image", (1, 2, 1)),
        ("toy_envs:Noise-v0", '{"shape": [9, 12]}', "image", (9, 12, 1)),
        ("toy_envs:Noise-v0", '{"shape": [9, 12, 3], "key": "screen"}', "image", (9, 12, 3)),
        ("toy_envs:Noise-v0", '{"shape": [3, 9, 12], "key": "image"}', "image", (9, 12, 3)),
        ("toy_envs:Noise-v0", '{"shape": [9, 9], "key": "other"}', "image", (9, 9, 1)),
        ("toy_envs:Noise-v0", '{"shape": [1, 9, 12], "dtype": "float64"}', "image", (9, 12, 1)),
        ("toy_envs:Rendered-v0", "{}", "image", (28, 28, 3)),
        ("toy_envs:FullView-v0", "{}", "minigrid", (7, 7, 3)),
    ],
)
def test_the_family_and_the_frame_shape(env_id, env_kwargs, family, frame_shape):
    _, envs, _, bonus, rollout = make_parts(ride, env_id=env_id, env_kwargs=env_kwargs)
    assert (envs.family, envs.frame_shape, bonus.reward(rollout).shape) == (family, frame_shape, (24, 4))

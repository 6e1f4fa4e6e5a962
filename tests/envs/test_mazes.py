"""The exploration mazes, their text maps and their variants."""

import importlib
import math
import textwrap
import warnings

import gymnasium as gym
import numpy as np
import pytest
from adareg_benchmark.envs import make_env, mazes
from adareg_benchmark.envs.mazes import DIRECTIONS, MAZES, is_maze, load_maze_file, read_map
from scipy import ndimage

CLEAN_MAP = "#####\n#...#\n#.###\n#####\n"
FORWARD, BACKWARD, TURN_LEFT, TURN_RIGHT, FORWARD_LEFT, FORWARD_RIGHT = range(6)


def save_and_load(directory, content):
    path = directory / "maze.txt"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_maze_file(path)


def format_rows(floor_mask):
    return ["".join("." if is_floor else "#" for is_floor in row) for row in floor_mask]


def make_maze(text):
    env = make_env("TCMaze-2-v0", 24, text=text)
    env.reset(seed=0)
    return env.unwrapped


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_MAP,
        CLEAN_MAP.replace(".", " "),
        CLEAN_MAP.replace("\n", "\r\n"),
        CLEAN_MAP.replace("\n", " \t\n"),
        "\ufeff" + CLEAN_MAP,
        "\n" + CLEAN_MAP + "\n  \n\n",
        textwrap.indent(CLEAN_MAP, "    "),
        "#####\n#...#\n#.#\n###",
        "  ####\n #...#\n #.#\n###",
        "...\n.",
    ],
)
def test_formatting_does_not_change_a_map(content, tmp_path):
    assert save_and_load(tmp_path, content) == "...\n.##"


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "no floor from line 1"),
        ("###\n###", "no floor from line 1 to line 2"),
        ("#.#\n###\n# #", "line 3 is not connected"),
        (".#\n#.", "line 2 is not connected"),
        ("\n###\n#x#", "line 3 has 'x'"),
        ("..\n" + "." * 65, "line 2 exceeds"),
        (".\n" * 10**6, "line 65 exceeds"),
        ("." + "\n" * 10**6 + ".", "exceeds"),
        (CLEAN_MAP.encode("utf-16"), "is not UTF-8 text"),
    ],
    ids=range(9),
)
def test_an_invalid_map_is_refused_with_its_path_and_the_cause(content, message, tmp_path):
    with pytest.raises(ValueError, match=f"maze.txt .*{message}"):
        save_and_load(tmp_path, content)


@pytest.mark.parametrize("seed", range(30))
def test_random_formatting_does_not_change_a_random_map(seed, tmp_path):
    rng = np.random.default_rng(seed)
    floor_mask = np.zeros((12, 12), bool)
    random_walk = 6 + np.array(DIRECTIONS)[rng.integers(4, size=30)].cumsum(0)
    floor_mask[*random_walk.clip(1, 10).T] = True
    rows = format_rows(floor_mask)
    indent = rng.choice(["", "  ", "\t"])
    newline = str(rng.choice(["\n", "\r\n", "\r"]))
    saved_rows = [indent + row.replace(".", rng.choice([".", " "])) + " " * rng.integers(3) for row in rows]
    text = "\ufeff" * rng.integers(2) + newline * rng.integers(3) + newline.join(saved_rows) + newline * rng.integers(3)
    assert save_and_load(tmp_path, text) == save_and_load(tmp_path, "\n".join(rows))


@pytest.mark.parametrize("seed", range(10))
def test_any_text_is_read_or_refused_with_a_line_number(seed):
    rng = np.random.default_rng(seed)
    for length in rng.integers(25, size=60):
        text = "".join(rng.choice(list("##...  \n\n\r\tx"), length))
        try:
            floor = read_map(text)
        except ValueError as error:
            assert "line " in str(error)
        else:
            assert text.count(".") <= len(floor) <= text.count(".") + text.count(" ")


@pytest.mark.parametrize("seed", range(20))
def test_a_random_map_is_accepted_if_and_only_if_it_is_connected(seed, tmp_path):
    floor_mask = np.random.default_rng(seed).random((5, 6)) < 0.72
    text = "\n".join(format_rows(floor_mask))
    if ndimage.label(floor_mask)[1] > 1:
        with pytest.raises(ValueError, match="not connected"):
            save_and_load(tmp_path, text)
    else:
        cells = np.argwhere(floor_mask.T)
        assert read_map(save_and_load(tmp_path, text)) == set(map(tuple, (cells - cells.min(0)).tolist()))


def test_a_maze_is_recognised_by_its_class():
    env = make_env("adareg_benchmark.mazes:TCMaze-1-Goal-v0", 24)
    assert is_maze(env)
    assert type(env.unwrapped) is mazes.TCMaze
    assert not is_maze(make_env("MiniWorld-MazeS4-v0", 24))


def test_gym_make_works_without_make_env():
    assert gym.make("TCMaze-1-v0").reset(seed=0)[0].shape == (84, 84, 3)


def test_both_module_names_register_the_variants_without_a_warning():
    with warnings.catch_warnings(action="error"):
        for name in ("benchmark.mazes", "adareg_benchmark.mazes"):
            importlib.reload(importlib.import_module(name))
    assert gym.spec("TCMaze-3-NoisyTV-v0").max_episode_steps == 1800


def test_each_action_moves_the_agent_as_documented():
    maze = make_maze("...\n...\n...")
    displacements = []
    for action in range(maze.action_space.n):
        maze.agent.pos = np.array([3.0, 0, 3.0])
        maze.agent.dir = 0.0
        maze.step(action)
        displacements.append([*(maze.agent.pos[::2] - 3), math.degrees(maze.agent.dir)])
    expected = [[0.5, 0, 0], [-0.5, 0, 0], [0, 0, 30], [0, 0, -30], [0.468, -0.159, 30], [0.468, 0.159, -30]]
    assert np.array(displacements) == pytest.approx(np.array(expected), abs=1e-3)


def test_the_agent_slides_along_a_wall_and_coverage_counts_cells():
    maze = make_maze("........")
    assert maze.coverage == 1 / 8
    maze.agent.pos = np.array([1.0, 0, 1.0])
    maze.agent.dir = math.radians(60)
    maze.visited.clear()
    infos = [maze.step(FORWARD)[4] for _ in range(16)]
    assert maze.agent.pos[0] == pytest.approx(5)
    assert 0.4 <= maze.agent.pos[2] < 0.52
    assert infos[-1]["coverage"] == maze.coverage == 3 / 8


@pytest.mark.parametrize("name", MAZES)
def test_walls_block_the_agent_and_a_random_walk_covers_less_than_half(name):
    env = make_env(f"TCMaze-{name}-v0", 24)
    maze = env.unwrapped
    coverages = []
    for seed in range(10):
        maze.reset(seed=seed)
        for action in maze.np_random.integers(6, size=1800).tolist():
            maze.move(action)
        coverages.append(maze.coverage)
    assert 0.2 < np.mean(coverages) < 0.5
    # A depth-first tour enters each cell twice, with 4 steps to cross it and 3 to turn.
    assert 2 * len(maze.floor) * (4 + 3) < env.spec.max_episode_steps == 1800
    rows = [row[1:] for row in MAZES[name].split()[1:]]
    for action in np.random.default_rng(0).choice([FORWARD] * 3 + [BACKWARD, FORWARD_LEFT, FORWARD_RIGHT], 3000):
        maze.move(action)
        x, _, z = maze.agent.pos
        assert {rows[int((z + dz) // 2)][int((x + dx) // 2)] for dx in (-0.39, 0.39) for dz in (-0.39, 0.39)} == {"."}


def test_walls_are_rendered_at_their_positions_and_independently_of_other_mazes():
    maze = make_maze("......")
    maze.agent.pos = np.array([1.0, 0, 1.0])
    sky_fractions = []
    for angle in np.arange(4) * np.pi / 2:
        maze.agent.dir = angle
        sky_fractions.append((np.abs(maze.render_obs() - 255 * maze.sky_color).max(-1) < 2).mean())
    assert sky_fractions[0] > 0.1  # only the view along the corridor is long enough to show the sky
    assert max(sky_fractions[1:]) == 0
    expected = maze.render_obs()
    make_maze(MAZES["3"])
    assert np.array_equal(maze.render_obs(), expected)


def test_the_noise_region_is_fixed_within_an_episode_and_resampled_at_each_step():
    envs = [make_env(env_id, 24) for env_id in ("TCMaze-2-v0", "benchmark.mazes:TCMaze-2-NoisyTV-v0")]
    corners = set()
    for seed in range(3):
        for env in envs:
            env.reset(seed=seed)
        plain_frames, noisy_frames = np.array([[env.step(TURN_LEFT)[0] for _ in range(20)] for env in envs])
        noise_mask = (plain_frames != noisy_frames).any((0, 3))
        assert noise_mask.sum() == 6 * 6
        assert noisy_frames[:, noise_mask].std(0).mean() == pytest.approx(72, abs=4)  # uniform bytes
        corners.add(noise_mask.argmax())
    assert len(corners) > 1


def test_an_apple_is_rewarded_once_and_the_goal_respawns_the_agent():
    env = make_env("benchmark.mazes:TCMaze-1-Goal-v0", 24)
    env.reset(seed=0)
    goal = env.get_wrapper_attr("goal")
    apples = env.get_wrapper_attr("apples")
    assert len(apples) == 8
    agent = env.unwrapped.agent
    agent.pos = apples[0].pos
    assert [env.step(TURN_LEFT)[1] for _ in range(2)] == [1, 0]
    for _ in range(2):
        agent.pos = goal.pos
        assert env.step(TURN_LEFT)[1:4] == (10, False, False)
        assert np.linalg.norm(agent.pos - goal.pos) >= 2


def test_a_goal_maze_with_one_cell_is_refused():
    with pytest.raises(ValueError, match="at least two floor cells"):
        make_env("benchmark.mazes:TCMaze-1-Goal-v0", 24, text=".")

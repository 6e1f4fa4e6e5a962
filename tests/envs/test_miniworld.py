"""make_env's set-up of MiniWorld, and MazeS4."""

import math
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import gymnasium as gym
import numpy as np
import pytest
from adareg_benchmark.envs import get_engine_name, make_env
from adareg_benchmark.envs.miniworld_setup import SYSTEM_PACKAGES_FILE, start_miniworld
from engine_helpers import run_python

MAZE_ID = "MiniWorld-MazeS4-v0"
TURN_LEFT, TURN_RIGHT, FORWARD = range(3)


@pytest.fixture
def stock_envs():
    """A lazy import cannot replace this fixture: pytest's collection would resolve it before MiniWorld is set up."""
    start_miniworld()
    return import_module("miniworld.envs")


@pytest.fixture
def make_custom_env(monkeypatch):
    def make_custom_env(entry_point, **kwargs):
        monkeypatch.setitem(gym.registry, "Custom-v0", gym.envs.registration.EnvSpec("Custom-v0", entry_point))
        return make_env("Custom-v0", 42, **kwargs)

    return make_custom_env


def check_isolation(envs):
    """Stepping `envs` in turn must give the frames that each gives when nothing else is rendered."""
    expected = []
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
        expected.append([env.step(TURN_LEFT)[0] for _ in range(16)])
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    actual = np.swapaxes([[env.step(TURN_LEFT)[0] for env in envs] for _ in range(16)], 0, 1)
    assert any(not np.array_equal(frames, expected[0]) for frames in expected)
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize("env_id", [MAZE_ID, "MiniWorld-MazeS2-v0"])
def test_environments_in_one_process_render_their_own_walls(env_id):
    check_isolation([make_env(env_id, 42) for _ in range(3)])


def test_a_subclass_keeps_its_rendering_override(stock_envs, make_custom_env):
    class DarkMaze(stock_envs.MazeS2):
        def _render_world(self, frame_buffer, render_agent):
            return super()._render_world(frame_buffer, render_agent) // 8

    expected = make_env("MiniWorld-MazeS2-v0", 42).reset(seed=0)[0] // 8
    assert np.array_equal(make_custom_env(DarkMaze).reset(seed=0)[0], expected)


def test_a_subclass_that_calls_display_list_1_renders_its_own_walls(stock_envs, make_custom_env):
    class WallsOnlyMaze(stock_envs.MazeS2):
        def _render_world(self, frame_buffer, render_agent):
            import_module("pyglet.gl").glCallList(1)
            return frame_buffer.resolve()

    check_isolation([make_custom_env(WallsOnlyMaze) for _ in range(2)])


def test_frame_size_is_only_a_default(stock_envs, make_custom_env):
    class FixedRoom(stock_envs.OneRoom):
        def __init__(self):
            super().__init__()

    assert make_custom_env(stock_envs.OneRoom).reset()[0].shape == (42, 42, 3)
    assert make_custom_env(stock_envs.OneRoom, obs_width=56).reset()[0].shape == (42, 56, 3)
    assert make_custom_env(FixedRoom).reset()[0].shape == (60, 80, 3)
    assert get_engine_name(make_custom_env(FixedRoom)) == "miniworld"


def test_another_thread_renders_the_same_frames():
    def render_first_frame():
        return make_env(MAZE_ID, 42).reset(seed=0)[0]

    expected = render_first_frame()
    with ThreadPoolExecutor(1) as executor:
        assert np.array_equal(executor.submit(render_first_frame).result(), expected)
    assert np.array_equal(render_first_frame(), expected)


USER_MODULES = {
    "top-level import": "from pyglet import gl\nfrom miniworld.envs import OneRoom as make_room\n",
    "import in a factory": "def make_room():\n    from miniworld.envs import OneRoom\n    return OneRoom()\n",
}


@pytest.mark.parametrize("name", USER_MODULES)
def test_a_user_module_works_with_no_display_and_other_environments_load_no_engine(name, tmp_path):
    source = USER_MODULES[name] + "import gymnasium\ngymnasium.register('Room-v0', make_room)"
    (tmp_path / "user_module.py").write_text(source)
    (tmp_path / "triton.py").write_text("import sys\nprint('OpenGL before triton:', 'pyglet.gl' in sys.modules)")
    code = """
        from adareg_benchmark.envs import make_env, make_vector_env, mazes

        make_vector_env([lambda: make_env("CartPole-v1", 42)], 1).reset()
        print({"miniworld", "pyglet", "triton", "vizdoom", "minigrid", "torch"} & set(sys.modules))
        env = make_env("user_module:Room-v0", 30)
        print(env.reset()[0].shape)
        pool = make_vector_env([lambda: make_env("user_module:Room-v0", 30)], 1)
        print(type(pool).__name__, pool.reset()[0].shape)
    """
    expected = {"set()", "OpenGL before triton: False", "(30, 30, 3)", "WorkerPool (1, 30, 30, 3)"}
    assert set(run_python(code, tmp_path)) == expected


@pytest.mark.parametrize("library", ["EGL", "freetype"])
def test_a_missing_system_library_is_one_line_with_the_packages(library, tmp_path):
    code = f"""
        import pyglet.lib
        from adareg_benchmark.envs import make_env

        def load_library(name, *args, load=pyglet.lib.load_library, **kwargs):
            if name == {library!r}:
                raise ImportError(f"Library {{name}}\\nnot found.")
            return load(name, *args, **kwargs)

        pyglet.lib.load_library = load_library
        sys.modules["triton"] = None
        for env_id in ("TCMaze-1-v0", "MiniWorld-OneRoom-v0"):
            try:
                make_env(env_id, 42)
            except Exception as error:
                print(error)
    """
    lines = run_python(code, tmp_path)
    assert len(lines) == 2
    for line in lines:
        assert line.startswith("MiniWorld cannot start (")
        assert f"apt install {' '.join(SYSTEM_PACKAGES_FILE.read_text().split())}`" in line


def test_the_merged_room_looks_like_the_stock_maze():
    maze = make_env(MAZE_ID, 42).unwrapped
    stock_maze = make_env("MiniWorld-Maze-v0", 42, num_rows=4, num_cols=4).unwrapped
    maze.reset(seed=3)
    stock_maze.reset(seed=3)
    stock_maze.box.pos, stock_maze.box.dir = maze.box.pos, maze.box.dir
    for cell_index, angle in enumerate(np.linspace(0, 20, 16)):
        row, column = divmod(cell_index, 4)
        for env in (maze, stock_maze):
            env.agent.pos = np.array([row * 3.25 + 0.6, 0, column * 3.25 + 0.6])
            env.agent.dir = angle
        assert np.abs(maze.render_obs() - stock_maze.render_obs().astype(int)).mean() < 4  # texture offsets differ


def test_maze_s4_matches_its_specification():
    env = make_env(MAZE_ID, 42)
    maze = env.unwrapped
    assert (env.observation_space.shape, env.action_space.n) == ((42, 42, 3), 3)
    assert make_env("MiniWorld-OneRoom-v0", 42).unwrapped.params.params["forward_step"].default == 0.15  # unchanged
    env.reset(seed=0)
    assert (maze.agent.pos.tolist(), maze.agent.dir) == ([1.5, 0, 1.5], 0)
    assert (maze.box.pos.tolist(), maze.box.color) == ([11.25, 0, 11.25], "red")
    env.step(FORWARD)
    env.step(TURN_LEFT)
    assert [*maze.agent.pos, maze.agent.dir] == pytest.approx([1.9, 0, 1.5, math.radians(22.5)])
    assert [env.step(TURN_LEFT)[1:4] for _ in range(382)] == [(0, False, False)] * 381 + [(0, False, True)]


def find_route(maze):
    """Return the cells from the start to the goal, by breadth-first search through the gaps in the walls."""
    routes = {(0, 0): [(0, 0)]}
    queue = [(0, 0)]
    for cell in queue:
        for direction in np.array([[1, 0], [0, 1], [-1, 0], [0, -1]]):
            x, z = 1.5 + 3.25 * (cell + direction / 2)
            neighbor = tuple((cell + direction).tolist())
            if neighbor not in routes and maze.intersect(maze.agent, np.array([x, 0, z]), 0.4) is not True:
                routes[neighbor] = [*routes[cell], neighbor]
                queue.append(neighbor)
    assert len(routes) == 16
    return routes[3, 3]


def follow_route(maze, route):
    """Return the last step's reward, terminated and truncated."""
    for target in 1.5 + 3.25 * np.array(route):
        while math.dist(target, maze.agent.pos[::2]) > 0.5:
            dx, dz = target - maze.agent.pos[::2]
            angle = math.remainder(math.atan2(-dz, dx) - maze.agent.dir, math.tau)
            turn = TURN_LEFT if angle > 0 else TURN_RIGHT
            _, reward, terminated, truncated, _ = maze.step(FORWARD if abs(angle) < 0.3 else turn)
            if terminated or truncated:
                return reward, terminated, truncated
    raise AssertionError("The route ended before the episode.")


def test_the_goal_of_maze_s4_is_reachable_within_the_time_limit():
    maze = make_env(MAZE_ID, 42).unwrapped
    route_lengths = set()
    for seed in range(20):
        maze.reset(seed=seed)
        route = find_route(maze)
        if len(route) not in route_lengths:
            route_lengths.add(len(route))
            reward, terminated, truncated = follow_route(maze, route)
            assert (terminated, truncated) == (True, False)
            assert reward == pytest.approx(1 - 0.2 * maze.step_count / 384)
    assert max(route_lengths) >= 13  # of at most 15 cells

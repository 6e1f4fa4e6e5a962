"""A MiniGrid environment that differs from stock never takes the fast path."""

import copy
import functools
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import minigrid
import pytest
from adareg_benchmark.envs.minigrid import BatchedMiniGrid, stock, supports
from minigrid.core import constants
from minigrid.core.grid import Grid
from minigrid.core.roomgrid import Room, RoomGrid
from minigrid.core.world_object import Door, Goal, Key, Lava, Wall, WorldObj
from minigrid.envs import KeyCorridorEnv, keycorridor
from minigrid.envs.babyai.core.verifier import GoToInstr
from minigrid.minigrid_env import MiniGridEnv
from minigrid.wrappers import FullyObsWrapper, ReseedWrapper


def make_env(env_id="MiniGrid-KeyCorridorS3R3-v0", **kwargs):
    return gym.make(env_id, disable_env_checker=True, **kwargs)


def assert_refused(env):
    assert not supports(env)
    with pytest.raises(ValueError, match="stock MiniGrid"):
        BatchedMiniGrid([env])


def test_installed_minigrid_has_the_verified_source():
    assert stock.compute_source_digest() == stock.SOURCE_DIGEST


def test_ordinary_use_is_not_mistaken_for_a_patch():
    env = make_env(render_mode="rgb_array", tile_size=4)
    env.reset(seed=0)
    env.render()
    assert supports(copy.deepcopy(env))
    assert supports(env.unwrapped)


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        ("CartPole-v1", {}),
        ("MiniGrid-KeyCorridorS3R1-v0", {"agent_view_size": 5}),
        ("MiniGrid-Empty-5x5-v0", {"render_mode": "human"}),
        ("MiniGrid-Empty-5x5-v0", {"render_mode": "rgb_array_list"}),
        ("MiniGrid-Empty-5x5-v0", {"max_episode_steps": 10}),
        ("MiniGrid-LavaGapS5-v0", {"obstacle_type": type("Lava", (Lava,), {})}),
    ],
)
def test_other_settings_are_refused(env_id, kwargs):
    assert_refused(make_env(env_id, **kwargs))


@pytest.mark.parametrize("wrapper", [gym.Wrapper, gym.wrappers.OrderEnforcing, FullyObsWrapper, ReseedWrapper])
def test_wrappers_are_refused(wrapper):
    assert_refused(wrapper(make_env()))


@pytest.mark.parametrize("module_name", [__name__, KeyCorridorEnv.__module__, "unknown_module"])
def test_subclass_with_a_stock_name_is_refused(module_name):
    assert_refused(type("KeyCorridorEnv", (KeyCorridorEnv,), {"__module__": module_name})())


@pytest.mark.parametrize("name", ["step", "gen_obs", "_rand_int", "actions"])
def test_instance_overrides_are_refused(name):
    env = make_env()
    setattr(env.unwrapped, name, lambda *args: None)
    assert_refused(env)


def test_override_on_the_wrapper_is_refused():
    env = make_env()
    env.step = env.unwrapped.step
    assert_refused(env)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (KeyCorridorEnv, "step"),
        (KeyCorridorEnv, "gen_obs"),
        (RoomGrid, "connect_all"),
        (MiniGridEnv, "gen_obs_grid"),
        (Grid, "process_vis"),
        (Room, "__init__"),
        (Door, "toggle"),
        (Key, "see_behind"),
        (WorldObj, "encode"),
        (GoToInstr, "verify_action"),
        (gym.wrappers.OrderEnforcing, "step"),
        (gym.Wrapper, "reset"),
    ],
)
def test_patched_methods_are_refused(monkeypatch, owner, name):
    env = make_env()
    method = getattr(owner, name)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, functools.wraps(method)(lambda *args, **kwargs: method(*args, **kwargs)))
        assert_refused(env)
    assert supports(env)


@pytest.mark.parametrize(
    "apply_patch",
    [
        lambda patch: patch.delattr(Wall, "see_behind"),
        lambda patch: patch.setattr(Door, "can_overlap", Goal.can_overlap),
        lambda patch: patch.setattr(MiniGridEnv, "front_pos", property(lambda env: (1, 1))),
        lambda patch: patch.setattr(Wall.__init__, "__defaults__", ("red",)),
        lambda patch: patch.setattr(minigrid.core.roomgrid, "Door", type("Door", (Door,), {})),
        lambda patch: patch.setattr(keycorridor, "COLOR_NAMES", ["red"]),
        lambda patch: patch.setitem(constants.OBJECT_TO_IDX, "water", 11),
    ],
    ids=["deleted method", "stock method", "property", "default argument", "imported class", "constant", "table entry"],
)
def test_other_patches_are_refused(monkeypatch, apply_patch):
    env = make_env()
    apply_patch(monkeypatch)
    assert_refused(env)


def test_patch_applied_before_the_import_is_refused():
    program = """
from minigrid.core.world_object import Wall
from minigrid.envs import EmptyEnv
original = Wall.see_behind
Wall.see_behind = lambda wall: True
from adareg_benchmark.envs.minigrid import supports
print(supports(EmptyEnv()))
Wall.see_behind = original
print(supports(EmptyEnv()))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-2:] == ["False", "True"]


@pytest.mark.parametrize(("old", "new", "expected"), [(b"\n", b"\r\n", True), (b"return False", b"return True", False)])
def test_edited_source_is_refused(monkeypatch, tmp_path, old, new, expected):
    ignore = shutil.ignore_patterns("__pycache__", "wfc")
    package_directory = shutil.copytree(Path(minigrid.__file__).parent, tmp_path / "minigrid", ignore=ignore)
    path = package_directory / "core" / "world_object.py"
    path.write_bytes(path.read_bytes().replace(old, new))
    monkeypatch.setattr(minigrid, "__file__", str(package_directory / "__init__.py"))
    monkeypatch.setattr(stock, "compute_source_digest", stock.compute_source_digest.__wrapped__)
    assert supports(make_env()) is expected

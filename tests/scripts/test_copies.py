"""The scripts hold copies on purpose. These tests keep the copies equal, and free of monkey-patching."""

import ast
import runpy
import shutil

import pytest

from tools import copy_shared
from tools.copy_shared import A3C, PPO_COPIES, SOURCE

ALL_SCRIPTS = [SOURCE, *PPO_COPIES, A3C]


def read_definitions(path):
    return copy_shared.find_definitions(path.read_text("utf-8"))


def run_tool_on_copies(directory, replacements):
    """Copy the scripts to `directory`, edit the source script, run the tool there, and return each script's text."""
    for path in ALL_SCRIPTS:
        shutil.copy(path, directory)
    (directory / SOURCE.name).write_text(replace_all(SOURCE.read_text("utf-8"), replacements), "utf-8")
    (directory / "tools").mkdir()
    runpy.run_path(shutil.copy(copy_shared.__file__, directory / "tools"), run_name="__main__")
    return {path: (directory / path.name).read_text("utf-8") for path in ALL_SCRIPTS}


def replace_all(text, replacements):
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    return text


@pytest.mark.parametrize("path", PPO_COPIES, ids=lambda path: path.name)
def test_only_the_bonus_and_its_settings_differ(path):
    source = read_definitions(SOURCE)
    copy = read_definitions(path)
    assert {name for name in source | copy if source.get(name) != copy.get(name)} == {"Args", "DEFAULTS", "Bonus"}


def test_the_a3c_script_differs_only_where_it_must():
    source = read_definitions(SOURCE)
    a3c = read_definitions(A3C)
    different = {"Args", "Bonus", "Agent", "make_env", "Envs", "RANGES", "apply_defaults", "train"}
    assert {name for name in source.keys() & a3c.keys() if source[name] != a3c[name]} == different
    assert source.keys() & a3c.keys() - different - {"HAS_PACKAGE", "FREE_ON_RESUME"} == set(
        copy_shared.A3C_DEFINITIONS
    )


def test_the_copies_are_up_to_date(tmp_path):
    outdated = [path for path, text in run_tool_on_copies(tmp_path, {}).items() if text != path.read_text("utf-8")]
    assert not outdated, "Edit ppo_ride_adareg.py, then run: python tools/copy_shared.py"


def test_the_tool_copies_an_edit_to_each_shared_region_and_no_other_edit(tmp_path):
    main_edit = {"def main() -> None:\n": "def main() -> None:\n    print()\n"}
    shared_edits = main_edit | {
        "\nimport json\n": "\nimport bisect\nimport json\n",
        "\n    gamma: float": "\n    discount: float",
        "\nclass AdaReg:": "\nclass Regulator:",
    }
    own_edits = {"RIDE exploration": "edited", "\n    forward_coef:": "\n    edited:", "impact = ": "edited = "}
    texts = run_tool_on_copies(tmp_path, shared_edits | own_edits | {"forward_coef=10.0": "edited=10.0"})
    for path in PPO_COPIES:
        assert texts[path] == replace_all(path.read_text("utf-8"), shared_edits)
    assert texts[A3C] == replace_all(A3C.read_text("utf-8"), main_edit)


def find_monkey_patches(source):
    """Return the code that uses a patching tool, or assigns to a special attribute or to anything imported."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    tools = {"mock", "patch", "FunctionType", "MethodType", "unwrap", "__wrapped__", "__globals__", "__code__"}
    patches = []
    for node in nodes:
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                is_patch = node.attr.startswith("__") or ast.unparse(node).partition(".")[0] in imported
            case ast.Call(func=ast.Name(id="setattr"), args=[target, *_]):
                is_patch = ast.unparse(target).partition(".")[0] in imported
            case ast.alias(name=name) | ast.ImportFrom(module=name) | ast.Attribute(attr=name) | ast.Name(id=name):
                is_patch = not tools.isdisjoint(name.split("."))
            case _:
                is_patch = False
        if is_patch:
            patches.append(ast.unparse(node))
    return patches


@pytest.mark.parametrize("path", ALL_SCRIPTS, ids=lambda path: path.name)
def test_a_script_has_no_monkey_patch(path):
    assert find_monkey_patches(path.read_text("utf-8")) == []


@pytest.mark.parametrize(
    "source",
    [
        "import unittest.mock",
        "from types import FunctionType",
        "inspect.unwrap(step)",
        "env.__class__ = FastEnv",
        "import gymnasium as gym; gym.Env.step = step",
        "from torch import nn; setattr(nn.Linear, 'forward', forward)",
    ],
)
def test_each_kind_of_monkey_patch_is_detected(source):
    assert len(find_monkey_patches(source)) == 1

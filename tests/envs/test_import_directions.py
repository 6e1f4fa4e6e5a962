"""Imports go one way: harness → scripts → adareg_benchmark.envs."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPT_PATHS = sorted(ROOT.glob("*.py"))
LEAF_PATHS = sorted(ROOT.glob("benchmark/envs/**/*.py"))
HARNESS_PATHS = sorted(set(ROOT.glob("benchmark/**/*.py")) - set(LEAF_PATHS))
SCRIPT_NAMES = [path.stem for path in SCRIPT_PATHS]
LEAF_PACKAGE = "adareg_benchmark.envs"


def parse_imports(source, package):
    """Return the absolute name of everything that `source` imports, lazily or not, at any depth."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names |= {f"{module}.{alias.name}" for alias in node.names}
    return names


def is_within(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def find_violations(paths, forbidden, package_prefix="", allowed=()):
    assert paths
    violations = []
    for path in paths:
        package = package_prefix + ".".join(path.relative_to(ROOT).parent.parts)
        for name in parse_imports(path.read_text(encoding="utf-8"), package):
            if is_within(name, forbidden) and not is_within(name, allowed):
                violations.append(f"{path.relative_to(ROOT)} imports {name}")
    return violations


@pytest.mark.parametrize(
    "source, expected",
    [
        ("def f():\n    import torch.nn", "torch.nn"),
        ("lazy from ..envs import mazes", "benchmark.envs.mazes"),
        ("from .. import envs", "benchmark.envs"),
    ],
)
def test_parse_imports_finds_nested_lazy_and_relative_imports(source, expected):
    assert parse_imports(source, "benchmark.run") == {expected}


def test_the_leaf_package_imports_no_script_no_harness_module_and_no_torch():
    forbidden = ["torch", "benchmark", "adareg_benchmark", *SCRIPT_NAMES]
    assert find_violations(LEAF_PATHS, forbidden, package_prefix="adareg_", allowed=[LEAF_PACKAGE]) == []


def test_importing_the_leaf_package_imports_nothing_through_its_parent():
    assert parse_imports((ROOT / "benchmark/__init__.py").read_text(encoding="utf-8"), "benchmark") == set()


def test_scripts_import_only_the_leaf_package():
    forbidden = ["benchmark", "adareg_benchmark", *SCRIPT_NAMES]
    assert find_violations(SCRIPT_PATHS, forbidden, allowed=[LEAF_PACKAGE]) == []


def test_the_leaf_package_is_imported_under_one_name():
    paths = [*HARNESS_PATHS, *ROOT.glob("tests/**/*.py"), *ROOT.glob("examples/*.py"), *ROOT.glob("tools/*.py")]
    assert find_violations(paths, ["benchmark.envs"]) == []

"""A hash of the user's own code and files that define a run's environment. It imports none of them."""

import ast
import importlib.util
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
lazy from importlib import metadata

from ..provenance import hash_bytes
from ..scripts import HARNESS_DIRECTORY, TOP_LEVEL_SCRIPTS, get_script_file, is_bundled_script
from .flags import get_flag_values

ENTRY_POINT = re.compile(r"([\w.]+):\w[\w./-]*")  # module:Class or module:Env-v0
LIBRARY_MODULES = {*sys.stdlib_module_names, *TOP_LEVEL_SCRIPTS, "adareg_benchmark", "torch", "numpy"}


@cache
def list_directly_installed_files() -> set[Path]:
    """The files that pip or uv installed from a directory or a URL, as opposed to a package index."""
    return {
        Path(file.locate()).resolve()
        for distribution in metadata.distributions()
        if distribution.origin and (distribution.read_text("INSTALLER") or "").strip() in ("pip", "uv")
        for file in distribution.files or []
    }


def is_user_file(path: Path) -> bool:
    if path.is_relative_to(HARNESS_DIRECTORY):
        return False
    if {"site-packages", "dist-packages"}.isdisjoint(path.parts):
        return True
    return path in list_directly_installed_files()


def find_user_modules(name: str, search_path: list[str]) -> Iterator[tuple[str, Path]]:
    """Yields the name and the file of each of the user's modules that `import name` executes, parents first."""
    parts = name.split(".")
    if not all(parts) or parts[0] in LIBRARY_MODULES:
        return
    for depth, part in enumerate(parts, start=1):
        spec = PathFinder.find_spec(part, search_path)
        if depth == 1 and not (spec and spec.origin):  # an editable install may have a finder of its own
            with suppress(ValueError):  # raised for __main__
                spec = importlib.util.find_spec(part) or spec
        if spec is None:
            return
        if spec.origin:  # a namespace package has no file
            path = Path(spec.origin).resolve()
            if not is_user_file(path):
                return
            yield ".".join(parts[:depth]), path
        search_path = list(spec.submodule_search_locations or [])


def parse_module(path: Path) -> ast.Module:
    """A compiled or invalid module becomes one constant that holds its bytes, so it still affects the hash."""
    source = path.read_bytes()
    try:
        return ast.parse(source)
    except SyntaxError, ValueError:
        return ast.Module([ast.Expr(ast.Constant(source))])


def list_referenced_modules(tree: ast.Module, package: str) -> Iterator[str]:
    """Yields the possible module names in import statements and in entry point strings."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                with suppress(ImportError):  # a relative import outside a package
                    parent = importlib.util.resolve_name("." * level + (module or ""), package)
                    yield from (f"{parent}.{alias.name}" for alias in aliases)
            case ast.Constant(value=str(text)) if entry_point := ENTRY_POINT.fullmatch(text):
                yield entry_point[1]


def collect_user_modules(names: Iterable[str], search_path: list[str]) -> dict[str, str]:
    """The source of the named modules and of those they reference, by name, without comments or formatting."""
    sources = {}
    pending_names = list(names)
    while pending_names:
        for name, path in find_user_modules(pending_names.pop(), search_path):
            if name not in sources:
                tree = parse_module(path)
                sources[name] = ast.unparse(tree)
                package = name if path.stem == "__init__" else name.rpartition(".")[0]
                pending_names += list_referenced_modules(tree, package)
    return sources


def read_environment_modules(script: str, flags: list[str]) -> dict[str, str]:
    """The modules in --env-id and --env-wrappers, and those that a user's script imports to register environments."""
    search_path = [str(Path.cwd()), *sys.path]
    if script.endswith(".py"):
        search_path.insert(0, str(Path(script).parent))
    entry_points = get_flag_values(flags, "env-id") + get_flag_values(flags, "env-wrappers")
    names = [entry_point.partition(":")[0] for entry_point in entry_points if ":" in entry_point]
    if not is_bundled_script(script):
        script_imports = list_referenced_modules(parse_module(get_script_file(script)), package="")
        for name, source in collect_user_modules(script_imports, search_path).items():
            if re.search(r"\bregister\(", source):
                names.append(name)
    return collect_user_modules(names, search_path)


def hash_data_files(flags: list[str]) -> list[str]:
    """Hashes --maze-file and the files named in --env-kwargs. The script reports a missing file or invalid JSON."""
    hashes = []
    for maze_file in get_flag_values(flags, "maze-file"):
        with suppress(OSError, ValueError):
            rows = Path(maze_file).read_text(encoding="utf-8-sig").splitlines()
            hashes.append(hash_bytes("\n".join(row.rstrip() for row in rows).strip("\n").encode()))
    for env_kwargs in get_flag_values(flags, "env-kwargs"):
        for quoted_string in re.findall(r'"(?:[^"\\]|\\.)*"', env_kwargs):
            with suppress(OSError, ValueError):
                path = Path(json.loads(quoted_string))
                if path.is_file():
                    hashes.append(hash_bytes(path.read_bytes()))
    return hashes


def compute_environment_hash(script: str, flags: list[str]) -> str:
    """Returns "" if the environment consists only of library code."""
    sources = read_environment_modules(script, flags)
    file_hashes = hash_data_files(flags)
    if not sources and not file_hashes:
        return ""
    return hash_bytes(json.dumps([sources, file_hashes], sort_keys=True).encode())

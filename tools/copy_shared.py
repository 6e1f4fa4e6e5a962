"""Copies the shared parts of ppo_ride_adareg.py into the other scripts: python tools/copy_shared.py"""

import ast
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "ppo_ride_adareg.py"
PPO_COPIES = [ROOT / f"ppo_{bonus}_adareg.py" for bonus in ("count", "agac", "e3b")]
# Each shared region runs from its first marker up to its second, or to the end of the file.
REGIONS = [
    ("\nimport csv\n", "\n    int_coef: "),
    ("\n    adareg: ", "\n    # This bonus's own settings\n"),
    ("\n# ---- AdaReg", None),
]
# The A3C script shares whole top-level definitions, by name.
A3C = ROOT / "a3c_tcmemory.py"
A3C_DEFINITIONS = (
    "FORMAT_VERSION",
    "parse_args",
    "format_flag",
    "check_args",
    "exit_on_error",
    "load_checkpoint",
    "Run",
    "main",
)


def find_definitions(text: str) -> dict[str, str]:
    """Return the source of each top-level class, function and constant."""
    definitions = {}
    lines = text.splitlines(keepends=True)
    for node in ast.parse(text).body:
        match node:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
                first_line = min(part.lineno for part in [node, *node.decorator_list])
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                first_line = node.lineno
            case _:
                continue
        definitions[name] = "".join(lines[first_line - 1 : node.end_lineno])
    return definitions


def copy_definitions(text: str, source: str) -> str:
    old_definitions, new_definitions = find_definitions(text), find_definitions(source)
    for name in A3C_DEFINITIONS:
        text = text.replace(old_definitions[name], new_definitions[name])
    return text


def find_region(text: str, start_marker: str, end_marker: str | None) -> slice:
    for marker in (start_marker, end_marker):
        if marker and marker not in text:
            sys.exit(f"A script lacks the line that starts with {marker.strip()!r}, which bounds a shared region.")
    return slice(text.index(start_marker), text.index(end_marker) if end_marker else len(text))


def copy_regions(text: str, source: str) -> str:
    for markers in REGIONS:
        region = find_region(text, *markers)
        text = text[: region.start] + source[find_region(source, *markers)] + text[region.stop :]
    return text


if __name__ == "__main__":
    for path in [*PPO_COPIES, A3C]:
        copy = copy_definitions if path == A3C else copy_regions
        path.write_text(copy(path.read_text("utf-8"), SOURCE.read_text("utf-8")), "utf-8", newline="\n")

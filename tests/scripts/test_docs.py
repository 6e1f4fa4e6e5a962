"""Every command in the documentation runs, and every link has a target."""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path

import pytest
from any_script import NAMES, load_checkpoint
from ppo_helpers import ride, train_ppo
from processes import PythonProcess, emulate_python

ROOT = Path(__file__).parent.parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = sorted([*ROOT.glob("*.py"), *ROOT.glob("benchmark/baselines/*.py"), *ROOT.glob("examples/*.py")])
# Tested elsewhere, needing a network, or with a placeholder for an argument
EXCLUDED_COMMANDS = r"-m pytest|-m venv|--slurm|--install-peers|copy_shared|sb3_adareg| RUN\b"
SMALL_RUN = ["--num-envs=2", "--num-steps=8", "--total-timesteps=32"]
HARNESS_FLAGS = {
    "speed": ["--repeats=1", "--percent=1"],
    "evaluate": ["--episodes=1", "--max-steps=5"],
    "watch": ["--episodes=1", "--max-steps=5"],
}


def read_example(page_name, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page_name).read_text("utf-8"), re.S)[1]


def find_commands(text):
    """Return the arguments of each `python …` that starts a line, follows && or fills a table's cell."""
    lines = re.findall(r"(?:^ *|&& |\| `)python (.*?)(?= &&|`|$)", text.replace("\\\n", ""), re.M)
    return [shlex.split(line, comments=True) for line in lines if not re.search(EXCLUDED_COMMANDS, line)]


def read_commands(path):
    text = path.read_text("utf-8")
    return find_commands(ast.get_docstring(ast.parse(text)) or "" if path.suffix == ".py" else text)


def reduce_budget(argv):
    """Return the same command with a small budget. Of two equal flags, the later one applies."""
    match argv:
        case ["-m", "benchmark", "run", *_]:
            separator = argv.index("--") if "--" in argv else len(argv)
            return [*argv[:separator], "--seeds", "1", "--", *argv[separator + 1 :], *SMALL_RUN]
        case ["-m", "benchmark", command, *_]:
            return argv + HARNESS_FLAGS.get(command, [])
    a3c_flags = ["--num-workers=1", "--tc-pretrain-steps=0"] if "tcmemory" in argv[0] else []
    return [*argv, *a3c_flags, *SMALL_RUN, "--threads=1"]


def run_and_exit(argv):
    exit_code = 1
    try:
        emulate_python(argv)
        exit_code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(exit_code)


class ForkingPopen(subprocess.Popen):
    """Runs a worker of `benchmark run` between fork and exec, where torch is already imported."""

    def __init__(self, command, **options):
        if command[:3] == [sys.executable, "-u", "-m"]:
            options["preexec_fn"] = partial(run_and_exit, command[2:])
        super().__init__(command, **options)


def prepare_process():
    subprocess.Popen = ForkingPopen
    for name in NAMES:  # the clone's scripts must replace those that the warm process has imported
        del sys.modules[name]


def make_clone(directory):
    """Copy the project, and add the files that the documentation tells a user to write."""
    for script in ROOT.glob("*.py"):
        shutil.copy(script, directory)
    for name in ("benchmark", "docs", "examples"):
        if (ROOT / name).exists():
            shutil.copytree(ROOT / name, directory / name)
    count_script = (ROOT / "ppo_count_adareg.py").read_text("utf-8")
    old_bonus = re.search(r"class Bonus.*?(?=\n\n\n)", count_script, re.S)[0]
    files = {
        "my_bonus.py": count_script.replace(old_bonus, read_example("new-bonus.md", "python")),
        "my_module.py": read_example("environments.md", "python"),
        "my_maze.txt": read_example("mazes.md", "text"),
    }
    for name, text in files.items():
        (directory / name).write_text(text, "utf-8")


@pytest.mark.parametrize("path", list(filter(read_commands, PAGES + MODULES)), ids=lambda path: path.name)
def test_every_documented_command_runs(path, tmp_path):
    make_clone(tmp_path)
    if path.name == "evaluate.md":  # the page starts from an existing run
        train_ppo(ride, tmp_path / "runs/mine")
    for argv in read_commands(path):
        result = PythonProcess(reduce_budget(argv), tmp_path, prepare_process).wait()
        assert result.exit_code == 0, f"python {shlex.join(argv)}\n{result.output}{result.errors}"
    if path.name == "new-bonus.md":
        checkpoint = load_checkpoint(next(tmp_path.glob("runs/*my_bonus*")))
        assert set(checkpoint["bonus"]) == {"target.weight", "predictor.weight"}
        assert checkpoint["bonus_optimizer"]["state"][0]["step"] == 8


def test_a_command_is_found_in_each_position():
    text = """
        python a.py --env-kwargs '{"size": 5}'  # a comment
        pip install . && python b.py \\
            --seed 2 && echo done
        | `python -m benchmark report runs` | a table's cell |
        Prose that mentions `python c.py`.
        python -m pytest
    """
    expected = [["a.py", "--env-kwargs", '{"size": 5}'], ["b.py", "--seed", "2"], ["-m", "benchmark", "report", "runs"]]
    assert find_commands(text) == expected


def test_the_readme_starts_with_the_main_job():
    assert read_commands(ROOT / "README.md")[0] == ["ppo_ride_adareg.py", "--env-id", "MiniGrid-KeyCorridorS3R3-v0"]


@pytest.mark.parametrize("name", NAMES)
def test_a_docstring_shows_three_different_commands_of_its_own_script(name):
    commands = read_commands(ROOT / f"{name}.py")
    assert [argv[0] for argv in commands] == [f"{name}.py"] * 3
    assert len(set(map(tuple, commands))) == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_a_target(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

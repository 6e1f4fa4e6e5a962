"""Runs from before and after an edit of the user's environment never share an arm."""

import json
import sys
from functools import partial
from pathlib import Path

import pytest
from run_helpers import (
    RECORD_PATH,
    STUB_SOURCE,
    make_stub_jobs,
    read_started_pids,
    run_grid,
    working_directory,  # noqa: F401
)

from benchmark.files import UserError
from benchmark.run import environment_hash
from benchmark.run.job import read_job
from benchmark.run.launch import launch_jobs
from benchmark.run.local import run_locally

SOURCES = {
    "task.py": "import gymnasium\nimport helper\ngymnasium.register('Task-v0', 'package.core:Env')\nraise SystemExit\n",
    "helper.py": "import task\n",
    "package/__init__.py": "",
    "package/core.py": "from . import physics\nfrom .nested.rewards import scale\n",
    "package/physics.py": "",
    "package/nested/rewards.py": "",
    "package/unused.py": "",
    "wrappers.py": "class Noise: pass\n",
    "plots.py": "",
    "maze.txt": "#..#\n",
    "level.bin": "",
}
FLAGS = [
    *("--env-id", "task:Task-v0"),
    *("--env_wrappers", "gymnasium.wrappers:TimeLimit", "wrappers:Noise"),
    *("--maze-file=maze.txt", "--env-kwargs", '{"levels": ["level.bin"], "mode": "easy"}'),
]
WRAPPER_FLAGS = ["--env-wrappers", "wrappers:Noise"]


@pytest.fixture(autouse=True)
def user_files(working_directory):  # noqa: F811
    for name, source in SOURCES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(source)


def compute_hash(flags=FLAGS, script="ppo_ride_adareg"):
    return environment_hash.compute_environment_hash(script, flags)


def edit_file(name):
    Path(name).write_text(SOURCES[name] + "reward = 2\n")


@pytest.mark.parametrize("name", SOURCES)
def test_the_hash_covers_exactly_the_files_that_the_environment_uses(name):
    original_hash = compute_hash()
    edit_file(name)
    assert (compute_hash() == original_hash) == (name in ("package/unused.py", "plots.py"))


def test_comments_and_line_endings_do_not_change_the_hash():
    original_hash = compute_hash()
    Path("task.py").write_text("\ufeff# a comment\n" + SOURCES["task.py"].replace("'", '"'), "utf-8", newline="\r\n")
    Path("maze.txt").write_text("\ufeff#..#  \n\n", "utf-8", newline="\r\n")
    assert compute_hash() == original_hash


@pytest.mark.parametrize(
    "env_id", ["CartPole-v1", "minigrid:MiniGrid-Empty-5x5-v0", "adareg_benchmark.mazes:TCMaze-2-v0", "missing:Id"]
)
def test_a_library_environment_has_an_empty_hash(env_id):
    assert compute_hash(["--env-id", env_id]) == ""


def test_a_module_that_the_users_script_imports_counts_if_it_registers_an_environment():
    Path("stub.py").write_text(STUB_SOURCE + "import plots\nimport task\n")
    compute_script_hash = partial(compute_hash, ["--env-id", "Task-v0"], str(Path("stub.py").absolute()))
    original_hash = compute_script_hash()
    edit_file("plots.py")
    assert compute_script_hash() == original_hash
    edit_file("package/physics.py")
    assert compute_script_hash() != original_hash


@pytest.mark.parametrize("is_from_index", [True, False])
def test_an_installed_package_counts_unless_it_came_from_an_index(is_from_index, monkeypatch, request):
    metadata_directory = Path("site-packages/my_env-1.0.dist-info")
    metadata_directory.mkdir(parents=True)
    Path("site-packages/my_env.py").write_text("reward = 1\n")
    (metadata_directory / "RECORD").write_text("my_env.py,,\n")
    (metadata_directory / "INSTALLER").write_text("pip\n")
    if not is_from_index:
        (metadata_directory / "direct_url.json").write_text('{"url": "file:///my_env", "dir_info": {}}')
    monkeypatch.setattr(sys, "path", [str(Path("site-packages").absolute()), *sys.path])
    environment_hash.list_directly_installed_files.cache_clear()
    request.addfinalizer(environment_hash.list_directly_installed_files.cache_clear)
    assert (compute_hash(["--env-id", "my_env:Id"]) == "") == is_from_index


def test_an_edit_is_refused_for_old_and_new_seeds_until_it_is_undone():
    run_grid(flags=WRAPPER_FLAGS)
    assert read_job(RECORD_PATH).attempts[0]["environment_hash"] == compute_hash(WRAPPER_FLAGS) != ""
    edit_file("wrappers.py")
    for first_seed in ("1", "2"):
        with pytest.raises(SystemExit, match="environment's code or files have changed since .*seed-1 was run"):
            run_grid("--first-seed", first_seed, flags=WRAPPER_FLAGS)
    Path("wrappers.py").write_text(SOURCES["wrappers.py"])
    assert "1 of 1 runs are already finished" in run_grid(flags=WRAPPER_FLAGS)


def test_an_environment_that_failed_before_any_step_was_saved_can_be_fixed():
    Path("stub.py").write_text(STUB_SOURCE.replace("deadline = ", "from wrappers import reward\ndeadline = "))
    with pytest.raises(SystemExit, match="ImportError"):
        run_grid(flags=WRAPPER_FLAGS)
    edit_file("wrappers.py")
    run_grid(flags=WRAPPER_FLAGS)
    assert [attempt["environment_hash"] for attempt in read_job(RECORD_PATH).attempts] == [compute_hash(WRAPPER_FLAGS)]


def test_a_queued_job_does_not_start_after_an_edit():
    def edit_then_run(jobs, progress):
        edit_file("wrappers.py")
        run_locally(jobs, progress, max_workers=1)

    with pytest.raises(UserError, match="changed since the launch"):
        launch_jobs(make_stub_jobs(*WRAPPER_FLAGS), edit_then_run)
    assert read_started_pids() == []


def test_a_record_without_a_hash_is_kept_with_a_notice():
    run_grid(flags=WRAPPER_FLAGS)
    record = json.loads(RECORD_PATH.read_text())
    del record["attempts"][0]["environment_hash"]
    RECORD_PATH.write_text(json.dumps(record))
    assert "1 runs are from a release that did not record" in run_grid(flags=WRAPPER_FLAGS)
    assert json.loads(RECORD_PATH.read_text()) == record

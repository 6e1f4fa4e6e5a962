"""The `run` command with the local launcher."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from run_helpers import (
    RECORD_PATH,
    RUN_DIRECTORY,
    SPECIAL_CHARACTERS,
    STUB_SOURCE,
    build_argv,
    make_stub_jobs,
    posix_only,
    read_config,
    read_started_pids,
    run_grid,
    wait_for_starts,
    working_directory,  # noqa: F401
    write_program,
)

from benchmark.files import UserError
from benchmark.provenance import get_commit
from benchmark.run import local, resume
from benchmark.run.job import RECORD_SUFFIX, read_job
from benchmark.run.launch import launch_jobs
from benchmark.run.processes import make_wandb_group
from benchmark.run.progress import Progress


def start_harness(*options, flags=()):
    command = [sys.executable, "-m", "benchmark", *build_argv(*options, flags=flags)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def read_steps():
    """The arm and the saved steps of each job that has a record."""
    jobs = map(read_job, sorted(Path("out").rglob(f"*{RECORD_SUFFIX}")))
    return [(job.arm, job.read_summary().get("steps", 0)) for job in jobs]


def read_attempt_steps():
    return [attempt["step"] for attempt in read_job(RECORD_PATH).attempts]


def test_repeating_skips_finished_runs_and_a_larger_budget_extends_them():
    run_grid()
    assert "1 of 2 runs are already finished" in run_grid("--seeds", "2")
    assert len(read_started_pids()) == 2
    run_grid("--seeds", "2", flags=["--total-timesteps", "20"])
    assert read_steps() == [("stub", 20)] * 2
    with pytest.raises(SystemExit, match="past the new budget"):
        run_grid()


def test_other_flags_are_refused_for_old_and_new_seeds():
    run_grid(flags=["--note", "a"])
    for first_seed in ("1", "2"):
        with pytest.raises(SystemExit, match="seed-1 was run as `stub --env-id Task --note a`"):
            run_grid("--first-seed", first_seed, flags=["--note", "b"])
    assert len(read_started_pids()) == len(read_steps()) == 1


def test_an_edited_script_checks_its_finished_runs_which_keep_their_provenance():
    run_grid()
    (first_attempt,) = read_job(RECORD_PATH).attempts
    Path("stub.py").write_text(STUB_SOURCE + "# edited")
    assert "script has changed" in run_grid()
    assert len(read_started_pids()) == 2
    assert resume.get_saved_attempts(read_job(RECORD_PATH)) == [first_attempt]


@posix_only
@pytest.mark.parametrize("is_used", [True, False])
def test_a_gpu_is_recorded_if_the_run_used_it(is_used, monkeypatch):
    write_program("nvidia-smi", "echo Some GPU", monkeypatch)
    Path("torch.py").write_text(f"class cuda: is_initialized = lambda: {is_used}")
    Path("stub.py").write_text(STUB_SOURCE + "import torch")
    run_grid()
    assert ("Some GPU" in read_job(RECORD_PATH).attempts[0]["hardware"]) == is_used


def test_a_killed_attempt_does_not_erase_the_history():
    run_grid()
    run_grid(flags=["--total-timesteps", "20"])
    (RUN_DIRECTORY / "summary.json").unlink()
    run_grid(flags=["--total-timesteps", "20"])
    assert read_attempt_steps() == [0, 10]


def test_a_failed_run_is_listed_and_can_be_repeated_with_other_flags():
    with pytest.raises(SystemExit, match="bad on Task, seed 1: exit code 1. This arm is broken.") as error:
        run_grid("--arm", "bad=--fail", "--arm", "good=", "--workers", "1")
    assert str(Path("out/Task/bad/seed-1.log")) in error.value.code
    assert read_steps() == [("bad", 0), ("good", 10)]
    run_grid("--arm", "bad=--note fixed")
    assert read_steps() == [("bad", 10), ("good", 10)]


def test_special_characters_in_paths_and_flags_arrive_unchanged():
    run_grid("--out", "it's a dir", "--arm", "../../up=", flags=["--note", SPECIAL_CHARACTERS])
    (run_directory,) = Path("it's a dir/Task").glob("*/seed-1")
    assert read_config(run_directory)["note"] == SPECIAL_CHARACTERS


@posix_only
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM"])
def test_an_interrupt_checkpoints_leaves_no_process_and_resumes(signal_name):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it as ignored
    harness = start_harness("--seeds", "2", "--workers", "1", flags=["--block"])
    (worker_pid,) = wait_for_starts(1)
    harness.send_signal(signal.Signals[signal_name])
    assert harness.communicate()[0].endswith("Interrupted. Repeat the command to continue.\n")
    assert harness.returncode == 130
    with pytest.raises(ProcessLookupError):
        os.kill(worker_pid, 0)
    Path("unblock").touch()
    run_grid(flags=["--block"])
    assert read_attempt_steps() == [0, 1]


def test_a_run_stays_locked_even_if_its_harness_is_killed():
    harness = start_harness(flags=["--block"])
    wait_for_starts(1)
    harness.kill()
    harness.communicate()
    with pytest.raises(SystemExit, match="Another harness is writing"):
        run_grid(flags=["--block"])
    assert len(read_started_pids()) == 1


@pytest.mark.parametrize(
    "flag, max_workers, expected",
    [
        ("--threads=1", None, 3),
        ("--threads=1", 2, 2),
        ("--threads=2", 8, 1),
        ("--threads=4", None, 1),
        ("--num-workers=2", None, 1),
    ],
)
def test_concurrent_runs_fit_on_three_cores(monkeypatch, flag, max_workers, expected):
    monkeypatch.setattr(local, "count_available_cores", lambda: 3)
    monkeypatch.setattr(local, "start_worker", lambda job: subprocess.Popen([sys.executable, "-IS", "-c", ""]))
    running_counts = []
    progress = Progress(4)
    monkeypatch.setattr(progress, "update", lambda jobs: running_counts.append(len(jobs)))
    local.run_locally(make_stub_jobs(flag, seeds=4), progress, max_workers)
    assert max(running_counts) == expected
    assert progress.exit_count == 4


def test_launching_reads_each_record_a_constant_number_of_times(monkeypatch):
    jobs = make_stub_jobs(seeds=40)
    launch_jobs(jobs, lambda jobs, progress: None)
    record_paths = []
    monkeypatch.setattr(resume, "read_job", lambda path: record_paths.append(path) or read_job(path))
    launch_jobs(jobs, lambda jobs, progress: None)
    assert len(record_paths) == 40


def test_each_arm_has_a_wandb_group_unless_the_user_sets_one(monkeypatch):
    run_grid("--arm", "a=", "--arm", "b=")
    assert [read_config(Path("out/Task", arm, "seed-1"))["wandb_group"] for arm in "ab"] == ["Task: a", "Task: b"]
    monkeypatch.setenv("WANDB_RUN_GROUP", "mine")
    run_grid()
    assert read_config()["wandb_group"] == "mine"


def test_long_wandb_groups_are_shortened_and_stay_distinct():
    (job,) = make_stub_jobs(env_id="t" * 100)
    groups = {make_wandb_group(job.model_copy(update={"arm": "a" * 99 + suffix})) for suffix in "12"}
    assert list(map(len, groups)) == [128, 128]


def test_a_record_moves_with_its_run_and_may_be_saved_again():
    run_grid()
    shutil.move("out", "moved")
    record_path = Path("moved/Task/stub/seed-1.job.json")
    record_path.write_text("\ufeff" + record_path.read_text(), encoding="utf-8", newline="\r\n")
    assert "1 of 1 runs are already finished" in run_grid("--out", "moved")


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"seed": "one"}, "seed: should be a valid integer.*, not 'one'"),
        ({"attempts": [{"step": 0}]}, "the key attempts.0.commit is missing"),
        ({"sede": 1}, "the key sede is unknown"),
    ],
)
def test_an_invalid_record_is_refused_in_one_line_with_the_file_and_the_key(changes, cause):
    (job,) = make_stub_jobs()
    RECORD_PATH.parent.mkdir(parents=True)
    RECORD_PATH.write_text(json.dumps(job.model_dump() | changes))
    with pytest.raises(UserError, match=rf"^Cannot use .*seed-1.job.json: {cause}\.$"):
        read_job(RECORD_PATH)


def test_the_commit_is_that_of_the_repository_that_tracks_the_script():
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "stub.py"], ["commit", "-qm", "first"]):
        subprocess.run(git + arguments, check=True)
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True)[:12]
    Path("other.py").touch()
    assert get_commit(Path("stub.py")) == head
    assert get_commit(Path("other.py")) == "untracked"
    Path("stub.py").write_text("")
    assert get_commit(Path("stub.py")) == f"{head}-dirty"

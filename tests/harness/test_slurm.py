"""The Slurm launcher, with mock Slurm commands and submitit's local executor."""

import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import submitit
from run_helpers import (
    SPECIAL_CHARACTERS,
    make_stub_jobs,
    posix_only,
    read_config,
    run_grid,
    wait_for_starts,
    working_directory,  # noqa: F401
    write_program,
)

from benchmark.run import slurm
from benchmark.run.job import read_job
from benchmark.run.launch import launch_jobs

pytestmark = posix_only


@pytest.fixture
def mock_slurm(monkeypatch):
    write_program("sbatch", 'cp "$1" batch.sh; env > sbatch.env; echo Submitted batch job 7', monkeypatch)
    write_program("srun", 'echo "${SRUN_CPUS_PER_TASK-unset}"', monkeypatch)


def submit_grid(*options, flags=()):
    """Returns the options as sbatch reads them: up to the first command, with an option's last value."""
    run_grid("--slurm", "main", "--no-wait", *options, flags=flags)
    header = re.split(r"^[^#\n]", Path("batch.sh").read_text(), flags=re.MULTILINE)[0]
    directives = [shlex.split(line)[1] for line in header.splitlines() if line.startswith("#SBATCH")]
    return dict(directive.removeprefix("--").partition("=")[::2] for directive in directives)


def test_the_users_options_override_those_of_the_harness(mock_slurm):
    expected = {"cpus-per-task": "8", "job-name": "my job", "time": "1:00:00", "exclusive": "", "mem": "4G"}
    options = submit_grid(
        *("--slurm-option", "cpus_per_task=8", "--slurm-option", "job-name=my job", "--slurm-option=time=1:00:00"),
        *("--slurm-option", "exclusive", "--slurm-option=--mem=4G"),
    )
    assert options.items() >= (expected | {"partition": "main"}).items()


def test_cpus_per_gpu_replaces_the_cpu_count(mock_slurm):
    assert "cpus-per-task" not in submit_grid("--slurm-option", "cpus-per-gpu=4")


@pytest.mark.parametrize("variables, expected", [({"SLURM_CPUS_PER_TASK": "4"}, "4"), ({}, "unset")])
def test_srun_receives_the_cpu_count_of_the_allocation(mock_slurm, variables, expected):
    assert submit_grid(flags=["--threads=4"])["cpus-per-task"] == "4"
    output = subprocess.check_output(["bash", "batch.sh"], env={"PATH": os.environ["PATH"], **variables}, text=True)
    assert output.strip() == expected


def test_sbatch_inherits_the_users_settings_but_no_conflicting_variable(mock_slurm, monkeypatch):
    kept = {"SLURM_CONF", "SBATCH_ACCOUNT"}
    hidden = {"SLURM_CPU_BIND", "SRUN_CPUS_PER_TASK", "SBATCH_PARTITION", "SBATCH_TIMELIMIT", "SBATCH_MEM_PER_NODE"}
    for name in kept | hidden:
        monkeypatch.setenv(name, "1")
    submit_grid("--slurm-option", "mem=4G")
    inherited = set(re.findall(r"^(\w+)=", Path("sbatch.env").read_text(), re.MULTILINE))
    assert inherited & (kept | hidden) == kept
    assert hidden <= os.environ.keys()


def test_a_job_requeues_on_the_warning_signal_and_resumes():
    (job,) = make_stub_jobs("--block", "--note", SPECIAL_CHARACTERS, out='it\'s a "dir"')
    executor = submitit.AutoExecutor(job.run_directory.parents[2] / ".slurm", cluster="local")
    executor.update_parameters(timeout_min=10)

    def preempt_once(active_jobs):
        pids = wait_for_starts(1)
        if len(pids) == 1 and not job.read_summary():
            for pid in (pids[0], psutil.Process(pids[0]).ppid()):  # Slurm signals every process of the job
                os.kill(pid, signal.SIGUSR2)
            wait_for_starts(2)
            Path("unblock").touch()

    def launcher(jobs, progress):
        progress.update = preempt_once
        slurm.run_on_cluster(jobs, progress, executor, options={}, wait=True)

    launch_jobs([job], launcher)
    assert [attempt["step"] for attempt in read_job(job.record_path).attempts] == [0, 1]
    assert job.read_summary()["finished"]
    assert read_config(job.run_directory)["note"] == SPECIAL_CHARACTERS


@pytest.mark.parametrize(
    "options, cause",
    [
        ([], "srun is not on the PATH"),
        (["--out", "50%a"], "would rewrite the %"),
        (["--slurm-option", "comment=a\nb"], "NAME=VALUE on one line"),
        (["--slurm-option", "mem 4G"], "NAME=VALUE on one line"),
    ],
)
def test_an_impossible_submission_is_refused_before_any_directory_exists(monkeypatch, options, cause):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match=cause):
        run_grid("--slurm", "main", *options)
    assert os.listdir() == ["stub.py"]


@pytest.mark.parametrize(
    "squeue, expected_ids", [("echo JOBID 7_10", {"7_1"}), ("echo JOBID", {"7_1", "7_10"}), ("exit 1", set())]
)
def test_a_job_is_dequeued_only_if_squeue_succeeds_and_omits_it(monkeypatch, squeue, expected_ids):
    write_program("squeue", squeue, monkeypatch)
    handles = [submitit.SlurmJob("out", job_id) for job_id in ("7_1", "7_10")]
    assert {handle.job_id for handle in slurm.find_dequeued(handles)} == expected_ids

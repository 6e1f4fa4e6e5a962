"""Synthetic run directories and results, for the tests of `report` and `verdicts`."""

import csv
import json

import pytest

from benchmark.cli import main
from benchmark.report.results import Result
from benchmark.run.job import Job


def write_run(root, arm="a", seed=1, failure_count=0, episode_count=200, finished=True, flags=(), **settings):
    """Write episodes of 10 steps and 1 s that return 0, then 1. The mean is 0.8 at step 10 × (failure_count + 80)."""
    run_directory = root / f"run{len(list(root.glob('run*/')))}"
    returns = [int(index >= failure_count) for index in range(episode_count)]
    config = {
        "env_id": "Task",
        "exp_name": arm,
        "seed": seed,
        "total_timesteps": 10 * episode_count,
        "script": "x",
        "command": ["x.py", *flags],
    }
    return write_run_files(run_directory, returns, config | settings, finished)


def write_run_files(run_directory, returns, config, finished=True):
    run_directory.mkdir(parents=True)
    rows = "".join(f"{10 * number},{number},{value},10,0.75\n" for number, value in enumerate(returns, 1))
    (run_directory / "episodes.csv").write_text("step,seconds,return,length,c_ext\n" + rows)
    (run_directory / "config.json").write_text(json.dumps(config))
    mean_return = sum(returns[-100:]) / len(returns[-100:]) if returns else None
    summary = {"steps": 10 * len(returns), "seconds": len(returns), "mean_return": mean_return, "finished": finished}
    (run_directory / "summary.json").write_text(json.dumps(summary))
    return run_directory


def write_job_record(run_directory, arm="a", seed=1, attempts=({},)):
    default_attempt = {"step": 0, "commit": "c1", "script_hash": "s1", "hardware": "CPU"}
    Job(
        arm=arm,
        task="Task",
        seed=seed,
        position=(0, 0),
        script="x.py",
        flags=[],
        threshold=0.8,
        budget=2000,
        stop_at_return=None,
        threads=1,
        cores=1,
        run_dir=str(run_directory),
        attempts=[default_attempt | attempt for attempt in attempts],
    ).save_record()


def make_result(**fields):
    defaults = {
        "task": "Task",
        "arm": "a",
        "seed": 1,
        "status": "finished",
        "budget": 100,
        "steps": 100,
        "seconds": 1,
        "threshold": None,
        "solved_step": None,
        "solved_seconds": None,
        "final_return": 1,
        "command": "python x.py",
        "commits": [],
        "script_hashes": [],
        "hardware": [],
        "curve": {"step": [0, 100], "seconds": [0, 1], "return": [0, 1]},
    }
    return Result(**defaults | fields)


def run_report(*argv):
    main(["report", *map(str, argv)])


def get_report_error(*argv):
    with pytest.raises(SystemExit) as exit_info:
        run_report(*argv)
    return exit_info.value.code


def read_csv(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


@pytest.fixture
def skip_figures(monkeypatch):
    """Rendering takes most of a report's time, and test_report_figures.py covers it."""
    monkeypatch.setattr("benchmark.report.command.render_figures", lambda *arguments: {})

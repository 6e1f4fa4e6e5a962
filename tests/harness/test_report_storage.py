"""results.json never loses a run."""

import shutil
from pathlib import Path

import pytest
from report_helpers import (
    get_report_error,
    make_result,
    read_csv,
    run_report,
    skip_figures,  # noqa: F401
    write_job_record,
    write_run,
)

from benchmark.report.results import read_results, write_results

RESULTS_DIRECTORY = Path(__file__).parents[2] / "benchmark/results"
pytestmark = pytest.mark.usefixtures("skip_figures")


def list_backups(directory):
    return sorted(path.name for path in directory.glob("results.*.json"))


def test_committed_results_load_without_loss(tmp_path):
    paths = list(RESULTS_DIRECTORY.glob("*/results.json"))
    assert paths
    for path in paths:
        write_results(read_results(path), tmp_path / "results.json")
        assert (tmp_path / "results.json").read_text("utf-8") == path.read_text("utf-8")


def test_new_run_is_added_to_the_stored_runs(tmp_path, capsys):
    shutil.copy(RESULTS_DIRECTORY / "beta/results.json", tmp_path)
    stored_results = read_results(tmp_path / "results.json")
    write_run(tmp_path)
    run_report(tmp_path)
    assert read_results(tmp_path / "results.json")[1:] == stored_results
    assert "not in this report: 84" in capsys.readouterr().out
    assert len(read_csv(tmp_path / "runs.csv")) == 1
    run_report(tmp_path / "results.json")
    assert len(read_csv(tmp_path / "runs.csv")) == 85


def test_seeds_accumulate_in_one_output_directory(tmp_path):
    for seed in (1, 2):
        write_run(tmp_path / f"batch{seed}", seed=seed)
        run_report(tmp_path / f"batch{seed}", "--out", tmp_path / "report")
    run_report(tmp_path / "report")
    assert read_csv(tmp_path / "report/table.csv")[0]["seeds"] == "2"
    assert list_backups(tmp_path / "report") == []


def test_deleted_run_directory_with_a_job_record_keeps_its_result(tmp_path):
    run_directories = [write_run(tmp_path, seed=seed, failure_count=110) for seed in (1, 2)]
    for seed, run_directory in enumerate(run_directories, 1):
        write_job_record(run_directory, seed=seed)
    run_report(tmp_path)
    expected = {name: (tmp_path / name).read_bytes() for name in ("results.json", "table.csv")}
    for run_directory in run_directories:
        shutil.rmtree(run_directory)
        run_report(tmp_path)
        assert {name: (tmp_path / name).read_bytes() for name in expected} == expected
    assert list_backups(tmp_path) == []


def test_continued_run_or_new_threshold_replaces_the_stored_result(tmp_path):
    write_run(tmp_path / "early", episode_count=150, finished=False)
    write_run(tmp_path / "late")
    run_report(tmp_path / "early", "--out", tmp_path)
    run_report(tmp_path / "late", "--out", tmp_path)
    run_report(tmp_path / "late", "--out", tmp_path, "--threshold", 0.5)
    assert [(run.steps, run.threshold) for run in read_results(tmp_path / "results.json")] == [(2000, 0.5)]
    assert list_backups(tmp_path) == []


@pytest.mark.parametrize(
    "changes",
    [{"episode_count": 150}, {"failure_count": 150}, {"episode_count": 300, "gamma": 0.5}, {"seed": 2, "gamma": 0.5}],
)
def test_conflicting_stored_run_is_kept_in_a_backup(tmp_path, capsys, changes):
    write_run(tmp_path / "old")
    write_run(tmp_path / "new", **changes)
    (tmp_path / "results.1.json").write_text("an earlier backup")
    run_report(tmp_path / "old", "--out", tmp_path)
    expected = (tmp_path / "results.json").read_bytes()
    run_report(tmp_path / "new", "--out", tmp_path)
    assert (tmp_path / "results.2.json").read_bytes() == expected
    assert (tmp_path / "results.1.json").read_text() == "an earlier backup"
    assert len(read_results(tmp_path / "results.json")) == 1
    assert "results.2.json" in capsys.readouterr().out


@pytest.mark.parametrize("flags, seed_count", [("--threads=4", 2), ("--gamma 0.5", 1)])
def test_result_of_an_earlier_release_is_compared_by_its_command(tmp_path, flags, seed_count):
    write_results([make_result(seed=2, command=f"python x.py --seed=2 {flags}")], tmp_path / "results.json")
    write_run(tmp_path, flags=["--seed", "1"])
    run_report(tmp_path)
    assert len(read_results(tmp_path / "results.json")) == seed_count
    assert len(list_backups(tmp_path)) == 2 - seed_count


def test_users_own_results_json_is_not_replaced(tmp_path):
    write_run(tmp_path)
    (tmp_path / "results.json").write_text('{"mine": 1}')
    assert "give another --out" in get_report_error(tmp_path)
    assert (tmp_path / "results.json").read_text() == '{"mine": 1}'


@pytest.mark.parametrize(
    "original, replacement, cause",
    [
        ('"seed":1,', "", "runs.0.seed is missing"),
        ('"seed":2', '"seed":1', "seed 1, twice"),
        ('"finished"', '"done"', "runs.0.status"),
        ('"return":[0,1]', '"return":[0]', "curve.return must have one value for each step"),
        ('"return":[0,1]', '"return":[0,NaN]', "curve.return"),
        ('"step":[0,100]', '"step":[100,0]', "ascending"),
        ('"format_version":1', '"format_version":9', "format_version"),
    ],
)
def test_invalid_results_json_is_refused(tmp_path, original, replacement, cause):
    path = tmp_path / "results.json"
    write_results([make_result(seed=1), make_result(seed=2)], path)
    path.write_text(path.read_text().replace(original, replacement))
    message = get_report_error(tmp_path)
    assert str(path) in message
    assert cause in message


def test_new_threshold_requires_the_run_directories():
    assert "downsampled" in get_report_error(RESULTS_DIRECTORY / "pilot", "--threshold", 0.5)

"""From run directories to tables."""

import json
import math
import shlex
from pathlib import Path

import numpy as np
import pytest
from report_helpers import (
    get_report_error,
    make_result,
    read_csv,
    run_report,
    skip_figures,  # noqa: F401
    write_job_record,
    write_run,
    write_run_files,
)

from benchmark.report.collect import MAX_CURVE_POINTS, collect_results, downsample_curve
from benchmark.report.latex import escape_latex, format_latex_table
from benchmark.report.markup import format_markdown_report
from benchmark.report.tables import build_arm_rows, build_pair_rows

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.usefixtures("skip_figures")


def test_table_matches_values_computed_by_hand(tmp_path):
    for arm, failure_counts in {"a": [21, 123, 300, 950, 1000], "b": [200, 960, 1000]}.items():
        for seed, failure_count in enumerate(failure_counts):
            write_run(tmp_path, arm, seed, failure_count, episode_count=1000)
    results = collect_results(tmp_path, 0.8)
    assert [run.steps_to_threshold for run in results[:5]] == [1010, 2030, 3800, math.inf, math.inf]

    first, second = rows = build_arm_rows(results)
    assert (first.solved, first.seeds) == (3, 5)
    assert (first.median_steps_to_threshold, first.median_seconds_to_threshold) == (3800, 380)
    assert (first.median_seconds, first.median_steps_per_second, first.notes) == (1000, 10, "")
    assert (second.solved, second.median_steps_to_threshold) == (1, math.inf)
    # The final returns 1, 1, 1, 0.5, 0 have variance 0.2, so the half-width is t(4) × 0.2 = 0.555.
    assert (first.final_return_mean, first.final_return_iqm) == pytest.approx((0.7, 2.5 / 3))
    assert (first.final_return_low, first.final_return_high) == pytest.approx((0.145, 1.255), abs=1e-3)

    (pair,) = build_pair_rows(results)
    assert pair.p_fewer_steps == pytest.approx((3 + 3 + 2 + 1 + 1) / 15)  # against 2800, ∞, ∞
    assert pair.p_higher_return == pytest.approx((3 * 2.5 + 2 + 0.5) / 15)  # against 1, 0.4, 0
    page = format_markdown_report(results, rows, [pair])
    assert "| 0.700 (0.145 to 1.255) | 0.833 | 100 |" in page
    assert "| 1/3 | ∞ | 0: 2,800; 1: ∞; 2: ∞ |" in page
    assert "†" not in page
    assert r"a & 3/5 & 3,800 & $0.700 \pm 0.555$ & 100 \\" in format_latex_table(rows).splitlines()


@pytest.mark.parametrize("partial_row", ["2020,20", "2020,202,0,10,", "2020,202,0,10,1e-"])
def test_stopped_and_unfinished_runs_are_marked(tmp_path, partial_row):
    write_run(tmp_path, "a", 1, 50, episode_count=130, stop_at_return=0.8, total_timesteps=10_000)
    live_directory = write_run(tmp_path, "b", 1, 500, finished=False, total_timesteps=20_000)
    with (live_directory / "episodes.csv").open("a") as file:
        file.write("2010,201,0,10,1.0\n" + partial_row)
    write_job_record(tmp_path / "queued", "b", 2, attempts=[])
    results = collect_results(tmp_path, 0.8)
    assert [(run.status, run.steps) for run in results] == [("stopped", 1300), ("unfinished", 2010), ("unfinished", 0)]
    rows = build_arm_rows(results)
    assert [row.notes for row in rows] == [
        "1 stopped at the threshold; unequal budgets",
        "2 unfinished; 1 without an episode; unequal budgets",
    ]
    pairs = build_pair_rows(results)
    assert pairs[0].p_higher_return is None
    assert "| 0.800 † |" in format_markdown_report(results, rows, pairs)
    assert r"$0.800^\dagger$" in format_latex_table(rows)


def test_table_shows_the_smallest_episode_count(tmp_path):
    write_run(tmp_path, seed=1)
    write_run(tmp_path, seed=2, episode_count=1)
    run_report(tmp_path)
    assert read_csv(tmp_path / "table.csv")[0]["final_episodes"] == "1"
    assert [row["final_episodes"] for row in read_csv(tmp_path / "runs.csv")] == ["100", "1"]
    assert "| 1.000 | 1 |" in (tmp_path / "table.md").read_text("utf-8")
    assert r"$ & 1 \\" in (tmp_path / "table.tex").read_text("utf-8")


def test_episode_count_of_an_earlier_release_is_given_only_if_determined():
    assert make_result().final_episode_count is None
    assert make_result(solved_step=50).final_episode_count == 100


@pytest.mark.parametrize("num_envs, solved_step, final_return", [(32, 1000, 0), (320, None, 110 / 960)])
def test_short_episodes_that_end_first_do_not_solve_the_task(tmp_path, num_envs, solved_step, final_return):
    config = {"env_id": "Task", "exp_name": "a", "seed": 1, "script": "x", "command": ["x.py"], "num_envs": num_envs}
    write_run_files(tmp_path / "run", [1] * 150 + [0] * 850, config)
    (result,) = collect_results(tmp_path, 0.7)
    assert (result.solved_step, result.final_return) == (solved_step, pytest.approx(final_return))
    assert (max(result.curve["return"]) < 0.7) == (solved_step is None)


@pytest.mark.parametrize("window_size", [100, 150, 192], ids=["format 1", "migrated", "format 2"])
def test_summary_may_average_either_formats_window(tmp_path, window_size):
    summary_path = write_run(tmp_path, failure_count=150, num_envs=64) / "summary.json"
    summary_path.write_text(json.dumps(json.loads(summary_path.read_text()) | {"mean_return": 50 / window_size}))
    assert collect_results(tmp_path)[0].final_return == pytest.approx(50 / 192)


RESAVED_FILES = {
    "no final newline": str.rstrip,
    "CRLF and BOM": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "empty rows": lambda text: "\n" + text.replace("\n50,", "\n\n ,,,,\n50,") + ",,,,\n",
    "capitalized header": str.title,
    "spaces": lambda text: text.replace(",", " , "),
    "quoted cells": lambda text: '"' + text.rstrip().replace(",", '","').replace("\n", '"\n"') + '"\n',
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "title row": lambda text: "Episodes, by step count\n" + text,
    "added text column": lambda text: text.replace("\n", ',"a, b"\n'),
}


@pytest.mark.parametrize("variant", RESAVED_FILES)
@pytest.mark.parametrize("finished", [True, False])
def test_resaved_episodes_give_the_same_result(tmp_path, variant, finished):
    path = write_run(tmp_path, failure_count=110, finished=finished) / "episodes.csv"
    expected = collect_results(tmp_path, 0.8)
    assert (expected[0].final_return, expected[0].curve["c_ext"][-1]) == (0.9, 0.75)
    path.write_text(RESAVED_FILES[variant](path.read_text()), "utf-8", newline="")
    assert collect_results(tmp_path, 0.8) == expected


@pytest.mark.parametrize(
    "file_name, original, replacement, cause",
    [
        ("episodes.csv", "\n50,5,", "\n50,five,", "line 6 has seconds = 'five'"),
        ("episodes.csv", "\n50,5,", "\n50,", "line 6 has 4 cells"),
        ("episodes.csv", "\n50,5,", "\n50,5,5,", "line 6 has 6 cells"),
        ("episodes.csv", "\n50,5,0", "\n50,5,nan", "line 6 has return = 'nan'"),
        ("episodes.csv", "\n1010,", "\n1.010,", "line 102 has step = '1.010'"),
        ("episodes.csv", "\n50,5,", "\n5000,5,", "out of order"),
        ("episodes.csv", "return", "reward", "lacks the column return"),
        ("episodes.csv", "length", "return", "more than once"),
        ("episodes.csv", "step,", "", "no header"),
        ("episodes.csv", "2000,200,1,10,0.75\n", "", "lost or changed rows"),
        ("summary.json", "}", "", "line 1"),
        ("summary.json", '"steps"', '"step"', "steps is missing"),
        ("config.json", '"seed": 1', '"seed": "one"', "seed: should be a valid integer"),
    ],
)
def test_corrupt_file_is_named_and_nothing_is_written(tmp_path, file_name, original, replacement, cause):
    path = write_run(tmp_path, failure_count=100) / file_name
    path.write_text(path.read_text().replace(original, replacement))
    message = get_report_error(tmp_path, "--out", tmp_path / "report")
    assert str(path) in message
    assert cause in message
    assert not (tmp_path / "report").exists()


@pytest.mark.parametrize("files", ["none", "empty config", "config of the repeated seed"])
@pytest.mark.parametrize("episodes", ["", "step,seconds,return,length\n", "step,seconds,return,length\n1"])
def test_failed_start_does_not_block_the_report(tmp_path, capsys, files, episodes):
    config = (write_run(tmp_path) / "config.json").read_text()
    failed_directory = tmp_path / "failed"
    failed_directory.mkdir()
    (failed_directory / "episodes.csv").write_text(episodes)
    if files != "none":
        (failed_directory / "config.json").write_text("" if files == "empty config" else config)
    assert [run.status for run in collect_results(tmp_path)] == ["finished"]
    assert f"Skipping {failed_directory}" in capsys.readouterr().err
    write_job_record(failed_directory, seed=2)
    assert [run.status for run in collect_results(tmp_path)] == ["finished", "unfinished"]


def test_empty_or_missing_directory_is_named(tmp_path):
    assert f"{tmp_path} holds no runs" in get_report_error(tmp_path)
    assert "typo does not exist" in get_report_error(tmp_path / "typo")


@pytest.mark.parametrize(
    "flags, expected",
    [
        (["--run-dir", "/home/me/run", "--resume", "--run_dir=x", "--seed", "1"], ["--seed", "1"]),
        (["--maze-file=/home/me/my maze.txt"], ["--maze-file=my maze.txt"]),
        (
            ["--init-from", "/home/me/source/", "--tc-from", "runs/tc"],
            ["--init-from", "source", "--tc-from", "runs/tc"],
        ),
        (["--maze-file", r"C:\Users\me\maze.txt"], ["--maze-file", "maze.txt"]),
        ([r'--env-kwargs={"a": ["/home/me/x", "\\\\host\\share\\y"]}'], ['--env-kwargs={"a": ["x", "y"]}']),
        (["--env-kwargs", '{"url": "file:///home/me/level"}'], ["--env-kwargs", '{"url": "level"}']),
        (["--env-kwargs", r'{"layout":"\nAAA\nBBB","wall":"/","url":"https://example.org/a"}'], None),
        (["--env-id", "ALE/Pong-v5", "--learning-rate", "1e-3"], None),
    ],
)
def test_recorded_command_changes_only_absolute_paths(tmp_path, flags, expected):
    write_run(tmp_path, flags=flags)
    assert shlex.split(collect_results(tmp_path)[0].command) == ["python", "x.py", *(expected or flags)]


def test_arm_name_stays_text_in_every_format(tmp_path):
    arm = "=$\\bad{$ | <b>"
    write_run(tmp_path, arm)
    run_report(tmp_path)
    assert read_csv(tmp_path / "runs.csv")[0]["arm"] == f"'{arm}"
    assert r"| =\$\\bad{\$ \| \<b\> |" in (tmp_path / "table.md").read_text("utf-8")
    expected = r"=\$\textbackslash{}bad\{\$ \textbar{} \textless{}b\textgreater{} & "
    assert expected in (tmp_path / "table.tex").read_text("utf-8")


@pytest.mark.parametrize(
    "text, expected",
    [
        ("a_b & 50% #1", r"a\_b \& 50\% \#1"),
        ("[1] *", "{[}1] {*}"),
        ("~^", r"\textasciitilde{}\textasciicircum{}"),
        ("β ≥ 1", r"$\beta$ $\geq$ 1"),
        ("--no\n\nbonus\0", "-{}-no bonus"),
    ],
)
def test_escape_latex(text, expected):
    assert escape_latex(text) == expected


def test_arms_and_labels_select_order_and_rename_rows(tmp_path):
    for failure_count, arm in enumerate("abc", 100):
        write_run(tmp_path, arm, failure_count=failure_count)
    run_report(tmp_path, "--arms", "c", "a", "--labels", "a", "Ours")
    rows = read_csv(tmp_path / "table.csv")
    assert [(row["arm"], row["final_return_mean"]) for row in rows] == [("a", "0.98"), ("Ours", "1")]
    assert [run["arm"] for run in json.loads((tmp_path / "results.json").read_text())["runs"]] == ["a", "b", "c"]


@pytest.mark.parametrize(
    "argv, cause",
    [
        (["--arms", "z"], "no arm 'z'. Give --arms from: 'a'"),
        (["--labels", "A"], "--labels has 1 values and --arms has 0"),
        (["--arms", "a", "b", "--labels", "A", "A"], "'A' more than once"),
        (["--smoothing", "2"], "--smoothing must be from 0 to 1"),
        (["--figure-size", "800", "600"], "inches"),
        (["--threshold", "nan"], "finite"),
    ],
)
def test_invalid_option_is_refused(tmp_path, argv, cause):
    write_run(tmp_path)
    assert cause in get_report_error(tmp_path, "--out", tmp_path / "report", *argv)
    assert not (tmp_path / "report").exists()


def test_format_1_runs_are_reported():
    results = collect_results(ROOT / "tests/format_1")
    assert len(results) == 5
    for run in results:
        summary = json.loads((ROOT / "tests/format_1" / run.arm / "summary.json").read_text())
        assert (run.status, run.steps) == ("finished", summary["steps"])
        assert run.final_return == pytest.approx(summary["mean_return"])


@pytest.mark.parametrize("seed", range(10))
def test_downsampled_curve_is_short_ordered_and_ends_with_the_run(seed):
    steps = np.random.default_rng(seed).integers(0, 3, 3**seed).cumsum() + 10**9
    curve = downsample_curve({"step": steps.astype(float), "return": np.arange(len(steps), dtype=float)}, 100)
    assert len(curve["step"]) <= MAX_CURVE_POINTS
    assert (np.diff(curve["step"]) > 0).all()
    assert steps[np.array(curve["return"], int)].tolist() == curve["step"]
    assert curve["return"][-1] == len(steps) - 1

"""A report's figures, and the set of files that it leaves."""

import shutil

import matplotlib.image
import numpy as np
import pytest
from matplotlib.figure import Figure
from report_helpers import get_report_error, make_result, run_report, write_run

from benchmark.report.collect import collect_results
from benchmark.report.curves import FigureOptions, align_curves, assign_colors, draw_figure, smooth_curves
from benchmark.report.outputs import remove_stale_outputs

TABLE_FILES = {"results.json", "table.md", "table.csv", "table.tex", "runs.csv"}


def list_files(directory):
    return {path.name for path in directory.iterdir() if path.is_file()}


def name_figures(*names):
    return {f"{name}.{suffix}" for name in names for suffix in ("png", "pdf")}


def test_run_that_has_ended_stays_in_the_curve(tmp_path):
    write_run(tmp_path, seed=1, episode_count=100, stop_at_return=0.8, total_timesteps=10_000)
    write_run(tmp_path, seed=2, failure_count=1000, episode_count=1000)
    grid, values, first_end = align_curves(collect_results(tmp_path), "step", "return")
    assert (grid[-1], values[:, -1].tolist(), first_end) == (10_000, [1, 0], 1000)


def test_band_is_the_t_interval_and_the_legend_keeps_the_given_order():
    curves = [{"step": [0, 100], "seconds": [0, 1], "return": [value, value]} for value in (1, 2, 3)]
    results = [make_result(arm="_b", seed=seed, curve=curve) for seed, curve in enumerate(curves)] + [make_result()]
    figure = draw_figure(results, "step", "return", assign_colors(["a", "_b"]), FigureOptions())
    (axes,) = figure.axes
    (band,) = axes.collections
    band_values = band.get_paths()[0].vertices[:, 1]
    assert (band_values.min(), band_values.max()) == pytest.approx((-0.484, 4.484), abs=1e-3)  # 2 ± 4.303 / √3
    assert set(axes.lines[0].get_ydata()) == {2}
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["a", "_b"]


def test_smoothing_is_a_centered_moving_average():
    impulse_and_ramp = np.array([[0, 0, 0, 0, 3, 0, 0, 0, 0, 0], np.arange(10)], float)
    smoothed = smooth_curves(impulse_and_ramp, 0.2)
    assert smoothed == pytest.approx(np.array([[0, 0, 0, 1, 1, 1, 0, 0, 0, 0], np.arange(10)]))
    assert (smooth_curves(impulse_and_ramp, 0) == impulse_and_ramp).all()


def test_results_json_regenerates_every_file(tmp_path):
    for seed in (1, 2):
        write_run(tmp_path / "runs", "$\\invalid{$", seed, failure_count=50 * seed)
    run_report(tmp_path / "runs", "--threshold", 0.8, "--out", tmp_path / "first")
    shutil.rmtree(tmp_path / "runs")
    run_report(tmp_path / "first", "--out", tmp_path / "second")
    assert list_files(tmp_path / "second") == TABLE_FILES | name_figures("return_steps", "return_time", "c_ext")
    for path in (tmp_path / "first").iterdir():
        assert path.read_bytes() == (tmp_path / "second" / path.name).read_bytes(), path.name


def test_options_reach_the_figures_and_stale_outputs_are_removed(tmp_path, monkeypatch):
    write_run(tmp_path, "a", failure_count=100)
    write_run(tmp_path, "b")
    run_report(tmp_path, "--x-axis", "steps")
    assert list_files(tmp_path) == TABLE_FILES | {"pairs.csv"} | name_figures("return_steps", "c_ext")

    user_files = {"mazes.csv", "coverage.png", "notes.txt"}
    (tmp_path / "mazes.csv").write_text("task,arm\n")
    (tmp_path / "notes.txt").touch()
    Figure().savefig(tmp_path / "coverage.png")
    figures = []

    def record_figure(*arguments):
        figures.append(draw_figure(*arguments))
        return figures[-1]

    monkeypatch.setattr("benchmark.report.outputs.draw_figure", record_figure)
    run_report(tmp_path, "--x-axis", "seconds", "--figure-size", 3, 2.5, "--smoothing", 0.5, "--arms", "a")
    assert list_files(tmp_path) == TABLE_FILES | user_files | name_figures("return_time", "c_ext")
    assert matplotlib.image.imread(tmp_path / "return_time.png").shape[:2] == (375, 450)
    assert b"/MediaBox [ 0 0 216 180 ]" in (tmp_path / "return_time.pdf").read_bytes()
    assert [figure.axes[0].get_xlabel() for figure in figures] == ["Wall time (s)"] * 2
    seconds, returns = figures[0].axes[0].lines[0].get_data()
    # The mean rises by 0.01 per second from 100 s. Averaging it over 100 ± 45 s gives 0.45 / 4.
    assert np.interp(100, seconds, returns) == pytest.approx(0.1125, abs=0.005)


def test_stale_figure_of_an_earlier_release_is_removed(tmp_path):
    for name in ("return_time.png", "coverage.png"):
        Figure().savefig(tmp_path / name)
    remove_stale_outputs(tmp_path, set(), stored_results=[make_result()])
    assert list_files(tmp_path) == {"coverage.png"}  # the stored runs have no coverage, so no report wrote it


@pytest.mark.parametrize("arm, size", [("a" * 80, (3, 3)), ("a", (3, 1))])
def test_figure_too_small_for_its_content_is_refused(tmp_path, arm, size):
    write_run(tmp_path, arm)
    assert "larger --figure-size" in get_report_error(tmp_path, "--out", tmp_path / "report", "--figure-size", *size)
    assert not (tmp_path / "report").exists()

"""The verdicts, and the pages that show them."""

from pathlib import Path

import numpy as np
import pytest
from report_helpers import make_result

from benchmark.claims.command import generate_pages
from benchmark.claims.figures import draw_study
from benchmark.claims.judge import Comparison, Verdict, build_comparisons, compute_score, decide_claim
from benchmark.claims.page import Study, format_seed_table, format_verdict_cell
from benchmark.claims.schema import CLAIMS_PATH, read_claims
from benchmark.claims.studies import read_study_results
from benchmark.cli import main
from benchmark.files import UserError
from benchmark.report.results import write_results
from benchmark.run.study import make_jobs, read_study

ROOT = Path(__file__).parents[2]
CLAIMS = read_claims()
NOISE = np.array([-0.02, -0.01, 0, 0.01, 0.02])  # two such samples give an interval of ±0.023


def make_comparison(first_scores, second_scores, expect="more"):
    return Comparison("", "mean", expect, 0.05, 0, list(first_scores), list(second_scores))


def write_study(directory, results):
    directory.mkdir()
    write_results(results, directory / "results.json")


def test_interval_is_welchs():
    # Variances of the means: 1/3 and 0, so 2 degrees of freedom and a half-width of 4.303 / √3. Pooling would give 6.
    assert make_comparison([1, 2, 3], [1] * 5).compute_effect() == pytest.approx((1, -1.484, 3.484), abs=1e-3)
    # Equal variances of 0.00005, so 8 degrees of freedom and a half-width of 2.306 × 0.01.
    assert make_comparison(NOISE, NOISE).compute_effect() == pytest.approx((0, -0.02306, 0.02306), abs=1e-5)
    assert make_comparison([2] * 5, [1] * 5).compute_effect() == (1, 1, 1)


@pytest.mark.parametrize(
    "expect, difference, expected",
    [
        ("more", 0.06, Verdict.HOLDS),
        ("more", 0.04, Verdict.UNDECIDED),
        ("more", 0.02, Verdict.FAILS),
        ("at least", -0.02, Verdict.HOLDS),
        ("at least", -0.06, Verdict.UNDECIDED),
        ("at least", -0.08, Verdict.FAILS),
        ("same", 0.02, Verdict.HOLDS),
        ("same", 0.04, Verdict.UNDECIDED),
        ("same", 0.08, Verdict.FAILS),
        ("same", -0.08, Verdict.FAILS),
    ],
)
def test_verdict_depends_on_the_interval(expect, difference, expected):
    assert make_comparison(NOISE + difference, NOISE, expect).decide_verdict() == expected


def test_verdict_requires_five_seeds_or_three_without_overlap():
    assert make_comparison(NOISE[:3] + 1, NOISE[:3]).decide_verdict() == Verdict.HOLDS
    assert make_comparison(NOISE[:2] + 1, NOISE[:2]).decide_verdict() == Verdict.UNDECIDED
    assert make_comparison(NOISE[:4], NOISE).decide_verdict() == Verdict.UNDECIDED


def test_claim_requires_all_parts():
    holding = make_comparison(NOISE + 1, NOISE)
    failing = make_comparison(NOISE, NOISE)
    missing = make_comparison([], [])
    assert decide_claim([holding, holding]) == Verdict.HOLDS
    assert decide_claim([holding, missing]) == Verdict.UNDECIDED
    assert format_verdict_cell([holding, missing, failing]) == "**does not hold**: 1 pass, 1 fail, 1 not run"


@pytest.mark.parametrize("score, expected", [(0, Verdict.UNDECIDED), (0.5, Verdict.FAILS)])
def test_arms_that_have_not_learned_decide_nothing(score, expected):
    assert make_comparison([score] * 5, [score] * 5).decide_verdict() == expected


def test_scores_end_at_the_horizon():
    run = make_result(steps=400, curve={"step": [0, 100, 200, 400], "seconds": [0] * 4, "return": [0, 1, 0.5, 9]})
    scores = [compute_score(run, measure, 200) for measure in ("mean", "final", "decline")]
    assert scores == pytest.approx([0.625, 0.5, 0.5], abs=1e-3)
    assert compute_score(run, "mean", 401) is None


@pytest.mark.parametrize(
    "original, replacement, cause",
    [
        ('expect = "more"', 'expect = "greater"', "A1.tests.0.expect"),
        ('measure = "mean"', 'measure = "median"', "A1.tests.0.measure"),
        ("margin = 0.03", "margin = -0.03", "A1.tests.0.margin"),
        ("KeyCorridor = 6e5, ", "", "steps.tuned has no horizon for the task KeyCorridor"),
    ],
)
def test_invalid_claim_is_refused(tmp_path, original, replacement, cause):
    (tmp_path / "claims.toml").write_text(CLAIMS_PATH.read_text("utf-8").replace(original, replacement), "utf-8")
    with pytest.raises(UserError, match=cause):
        read_claims(tmp_path / "claims.toml")


def test_pages_match_the_committed_results(tmp_path):
    page_path = ROOT / "docs/replication.md"
    pages = generate_pages(ROOT / "benchmark/results", page_path)
    assert list(pages) == [page_path, ROOT / "docs/replication-data.md"]
    for path, text in pages.items():
        assert path.read_text("utf-8") == text, "Run: python -m benchmark verdicts"
    assert generate_pages(tmp_path, page_path)[page_path].count("**not decided**: not run") == 2 * len(CLAIMS)


def test_seed_table_scores_every_seed_at_the_claims_horizon():
    ramp = {"step": [0, 800_000], "seconds": [0, 1], "return": [0, 1]}  # its mean up to B2's 400,000 steps is 1/4
    runs = [make_result(seed=seed, steps=steps, curve=ramp) for seed, steps in ((1, 800_000), (2, 399_999))]
    table = format_seed_table(Study("tuned", {"B2": CLAIMS["B2"]}, runs))
    assert table.splitlines()[2:] == ["| Task | a | 1, 2 | 0.250, – |"]


def test_parts_of_a_study_are_merged_by_the_longer_run(tmp_path):
    studies = {"a": [(1, 10), (2, 30)], "a-part": [(1, 20), (2, 20), (3, 20)], "another": [(4, 20)]}
    for name, runs in studies.items():
        write_study(tmp_path / name, [make_result(seed=seed, steps=steps) for seed, steps in runs])
    assert [(run.seed, run.steps) for run in read_study_results(tmp_path, "a")] == [(1, 20), (2, 30), (3, 20)]


@pytest.mark.parametrize("started_count", [0, 1])
def test_verdicts_accepts_runs_without_episodes(started_count, tmp_path):
    queued = make_result(seed=9, steps=0, status="unfinished", curve={"step": [], "seconds": [], "return": []})
    write_study(tmp_path / "tuned-minigrid", [queued] + [make_result()] * started_count)
    (tmp_path / "page.md").write_text("<!-- claims -->\n<!-- end -->\n")
    main(["verdicts", "--results", str(tmp_path), "--page", str(tmp_path / "page.md")])
    assert "| A1 |" in (tmp_path / "page.md").read_text("utf-8")
    assert "### tuned-minigrid" in (tmp_path / "page-data.md").read_text("utf-8")
    assert (tmp_path / "img/tuned-minigrid.png").exists() == bool(started_count)


def test_missing_results_directory_does_not_erase_the_verdicts(tmp_path):
    with pytest.raises(UserError, match="typo is not a directory"):
        generate_pages(tmp_path / "typo", ROOT / "docs/replication.md")


def test_sweep_and_probe_figures_plot_the_scores():
    sweep_figure = draw_study([make_result(arm=f"a int-coef={beta}") for beta in (0.1, 0.01)])
    betas, means = sweep_figure.axes[0].lines[0].get_data()
    assert (list(betas), list(means)) == ([0.01, 0.1], pytest.approx([0.5, 0.5], abs=1e-3))
    probe_figure = draw_study([make_result(maze={"probe_accuracy": 0.8, "posm": 0.1})])
    assert [list(axes.lines[0].get_xdata()) for axes in probe_figure.axes] == [[0.8], [0.1]]


@pytest.mark.parametrize("label", CLAIMS)
def test_full_scale_study_has_every_arm_that_its_claim_compares(label):
    claim = CLAIMS[label]
    jobs = make_jobs(read_study(f"paper-{claim.study}"), {}, Path())
    maze = {"posm": 0.0, "probe_accuracy": 0.0}
    results = [make_result(arm=job.arm, task=job.task, steps=job.budget, maze=maze) for job in jobs]
    assert {comparison.seed_count for comparison in build_comparisons(claim, "paper", results)} == {5}

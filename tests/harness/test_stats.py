"""Each expected value is derived in the comment beside it, or by an independent implementation."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from benchmark.report.stats import (
    compute_interquartile_mean,
    compute_mean_interval,
    compute_probability_greater,
    compute_running_mean,
    compute_window_size,
    find_threshold_index,
)

ROOT = Path(__file__).parents[2]
# Each distribution's sampler and true mean, by its row in docs/reports.md.
DISTRIBUTIONS = {
    "Normal": (lambda rng, shape: rng.normal(size=shape), 0),
    "Uniform": (lambda rng, shape: rng.random(shape), 0.5),
    "Exponential": (lambda rng, shape: rng.exponential(size=shape), 1),
    "Success or failure, 70% succeeding": (lambda rng, shape: rng.random(shape) < 0.7, 0.7),
}


def find_index(returns, threshold, window_size=100):
    return find_threshold_index(compute_running_mean(returns, window_size), threshold, window_size)


def test_window_has_three_episodes_per_environment_and_at_least_100():
    assert [compute_window_size(num_envs) for num_envs in (1, 32, 33, 34, 320)] == [100, 100, 100, 102, 960]


def test_running_mean_grows_to_the_window_size():
    means = compute_running_mean(np.arange(1.0, 151), 100)
    assert means[[0, 1, 99, 149]].tolist() == [1, 1.5, 50.5, 100.5]  # of 1; 1..2; 1..100; 51..150


@pytest.mark.parametrize("window_size", [100, 960])
def test_solving_requires_a_full_window(window_size):
    assert find_index(np.ones(window_size - 1), 0.8, window_size) is None
    assert find_index(np.ones(2000), 0.8, window_size) == window_size - 1


@pytest.mark.parametrize("value", [0.1, 0.3, 0.7, 0.8, -0.1, -0.3, -0.7])
def test_mean_equal_to_the_threshold_solves_despite_rounding(value):
    returns = np.repeat([value - 0.37, value], [100_000, 100])
    assert find_index(returns, value) == 100_099


def test_interquartile_mean():
    assert compute_interquartile_mean([100, 1, 2, 3, 4, 11, 12, -50]) == 5  # (2 + 3 + 4 + 11) / 4
    assert compute_interquartile_mean([0, 1, 2, 6, 100]) == 3  # (1 + 2 + 6) / 3


def test_mean_interval():
    half_width = 4.303 / math.sqrt(3)  # the tabulated t quantile for 2 degrees of freedom
    assert compute_mean_interval([1, 2, 3]) == pytest.approx((2 - half_width, 2 + half_width), abs=1e-3)
    assert compute_mean_interval([5, 5]) == (5, 5)
    assert np.isnan(compute_mean_interval([3.0])).all()


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_simulated_coverage_is_as_documented(name):
    sample, true_mean = DISTRIBUTIONS[name]
    coverages = []
    for seed_count in (3, 5, 10):
        low, high = compute_mean_interval(sample(np.random.default_rng(0), (seed_count, 100_000)))
        coverages.append(100 * np.mean((low <= true_mean) & (true_mean <= high)))
    page = (ROOT / "docs/reports.md").read_text("utf-8")
    cells = page.partition(f"| {name} |")[2].partition("\n")[0].split("|")[:3]
    assert coverages == pytest.approx([float(cell.strip(" %")) for cell in cells], abs=0.7)
    assert name != "Normal" or coverages == pytest.approx([95] * 3, abs=0.3)


def test_probability_counts_ties_and_infinities():
    # 2 beats 1 and ties 2; ∞ beats 1 and 2 and ties ∞: 4 of 6 pairs.
    assert compute_probability_greater([2, math.inf], [1, 2, math.inf]) == pytest.approx(4 / 6)


@pytest.mark.parametrize("seed", range(10))
def test_agreement_with_independent_implementations(seed):
    rng = np.random.default_rng(seed)
    returns = (rng.random(400) < np.linspace(0, rng.random() * 2, 400)).astype(float)
    expected_index = next((index for index in range(99, 400) if sum(returns[index - 99 : index + 1]) >= 60), None)
    assert find_index(returns, 0.6) == expected_index

    first = rng.choice([1, 2, 3, math.inf], rng.integers(1, 9))
    second = rng.choice([1, 2, 3, math.inf], rng.integers(1, 9))
    expected_probability = stats.mannwhitneyu(first, second, method="asymptotic").statistic / len(first) / len(second)
    assert compute_probability_greater(first, second) == pytest.approx(expected_probability)

    scores = rng.normal(size=2 + seed)
    assert compute_interquartile_mean(scores) == pytest.approx(stats.trim_mean(scores, 0.25))
    assert compute_mean_interval(scores) == pytest.approx(tuple(stats.ttest_1samp(scores, 0).confidence_interval()))


def test_import_loads_neither_matplotlib_nor_scipy():
    code = "import sys, benchmark.report.stats; print(sorted({'matplotlib', 'scipy'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "[]\n"

"""The `speed` command's scheduling and arithmetic. No assertion depends on elapsed time."""

import itertools
import sys

import pytest

import ppo_ride_adareg
from benchmark.cli import main
from benchmark.files import UserError
from benchmark.speed import phases, sections
from benchmark.speed.measure import measure_command
from benchmark.speed.profiler import PhaseProfiler
from benchmark.speed.runner import Runner


class MockRunner(Runner):
    """Returns fixed measurements, and records the programs that it was asked to run."""

    def __init__(self, has_peers=True):
        super().__init__(peer_directory=None, repeats=3, scale=1, cuda=False)
        self.has_peers = lambda: has_peers
        self.calls = []

    def measure_script(self, script, *flags, run_directory=None):
        rate = [900, 30_000, 20_000][self.calls.count(script) % 3]
        self.calls.append(script)
        mean_return = 0.8 if "ride" in script else 0.5
        return dict(steps_per_second=rate, megabytes=300, wall_seconds=10, steps=5, mean_return=mean_return)

    def measure_peer(self, driver, seconds, *flags):
        self.calls.append(driver)
        rate = {"--bonus=RIDE": 2000, "--bonus=E3B": 4000, "--bonus=ICM": 5000}[flags[0]] if driver != "sb3" else 8000
        wall_seconds = seconds if "--bonus=ICM" in flags else seconds + 50
        return dict(steps_per_second=rate, megabytes=400, wall_seconds=wall_seconds, steps=5, best_mean_return=None)


def index_rows(rows):
    return {row.pop(""): list(row.values()) for row in rows}


def test_programs_are_interleaved_and_medians_are_compared():
    runner = MockRunner()
    rows = index_rows(sections.measure_minigrid(runner))
    assert runner.calls == 3 * ["rlexplore", "rlexplore", "rlexplore", "sb3", *sections.SCRIPTS.values()]
    assert rows["E3B"] == ["20,000", "900 to 30,000", "10.00× RLeXplore RIDE", "300 MB"]


def test_only_a_script_that_solves_is_compared_with_the_fastest_peer():
    rows = index_rows(sections.measure_time_to_solve(MockRunner()))
    assert rows["RIDE"] == ["3/3", "10.0, 10.0, 10.0", "5", "21×"]
    assert rows["COUNT"] == ["0/3", "10.0, 10.0, 10.0", "5", ""]
    assert rows["RLeXplore ICM"] == ["0/1", "210.0", "5", ""]


def test_on_pixels_a_script_is_compared_with_the_same_bonus_or_else_the_fastest():
    rows = {row[""]: row for row in sections.measure_pixels(MockRunner())}
    assert rows["E3B"]["Ratio"] == "5.00× RLeXplore E3B"
    assert rows["COUNT"]["Ratio"] == "4.00× RLeXplore ICM"
    assert rows["COUNT"]["Against no bonus"] == "2.50× SB3 PPO"


def test_without_the_peers_there_are_no_ratios():
    rows = sections.measure_pixels(MockRunner(has_peers=False))
    assert [(row[""], row["Ratio"]) for row in rows] == 2 * [(name, "") for name in sections.SCRIPTS]


def test_memory_includes_child_processes():
    child = "data = b'x' * 10**8; import time; time.sleep(1)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    assert 100 < measure_command([sys.executable, "-c", parent])["megabytes"] < 200


def test_a_failed_command_shows_its_error():
    with pytest.raises(UserError, match="ZeroDivisionError"):
        measure_command([sys.executable, "-c", "1 / 0"])


def test_the_command_writes_the_table_of_a_real_script(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sections, "SCRIPTS", {"RIDE": "ppo_ride_adareg"})
    main(["speed", "minigrid", "--repeats", "1", "--percent", "1", "--peers", str(tmp_path), "--out", str(tmp_path)])
    page = (tmp_path / "minigrid.md").read_text("utf-8")
    assert page.count("| RIDE |") == 1
    assert "RLeXplore" not in page
    assert "--install-peers" in capsys.readouterr().out


def test_a_phase_excludes_the_phases_that_it_calls():
    durations = []

    def inner():
        durations.append(5)

    def outer():
        durations.append(1)
        inner()
        inner()
        durations.append(2)

    profiler = PhaseProfiler({"outer": [outer], "inner": [inner]}, sample_after="outer", clock=lambda: sum(durations))
    with profiler.enable():
        outer()
        durations.append(100)
        outer()
    outer()
    assert profiler.samples == [{"outer": 3, "inner": 10, "Total": 13}, {"outer": 6, "inner": 20, "Total": 126}]


def test_the_profile_counts_every_call_of_a_rollout():
    """The clock advances by one at each start and return, so a phase's time is its calls plus their profiled calls."""
    flags = ["--num-envs=4", "--num-steps=8", "--total-timesteps=96", '--env-kwargs={"max_steps": 4}']
    windows = phases.profile_training(ppo_ride_adareg.parse_args(flags), clock=itertools.count().__next__)
    reset_count = 4 * 8 // 4
    env_call_count = 2 * 8  # step and reset_finished
    expected = {
        "Environments": env_call_count + reset_count,
        "Layouts": reset_count,
        "Acting": 1 + env_call_count,
        "Bonus": 2,
        "PPO": 2,
        "Logging": 1,
        "Total": 2 * (env_call_count + reset_count + 6),
    }
    assert windows["early"] == windows["late"] == {phase: 1e6 * ticks / 32 for phase, ticks in expected.items()}

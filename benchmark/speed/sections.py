"""What `speed` measures. Each section returns the rows of one table, and its docstring is the table's caption."""

import shutil
import sys
from collections.abc import Iterable
from functools import partial
from statistics import median

from ..provenance import count_available_cores
from .measure import Benchmarks, Measurement, measure_command, measure_json_command, run_interleaved
from .runner import Runner, make_temporary_path, measure_imports, measure_startup

HARNESS_PACKAGE = __name__.partition(".")[0]
SCRIPTS = {name: f"ppo_{name.lower()}_adareg" for name in ("RIDE", "COUNT", "AGAC", "E3B")}
PIXEL_TASKS = {"MyWayHome": "VizdoomMyWayHome-v1", "MazeS4": "MiniWorld-MazeS4-v0"}
PEER_INT_COEFS = {"RLeXplore RIDE": 0.002, "RLeXplore E3B": 0.0004, "RLeXplore ICM": 0.0004}  # see docs/speed.md
PEER_RIDE = "RLeXplore RIDE"
PEER_PPO = "SB3 PPO"
SOLVED_RETURN = 0.8
PEER_TIME_LIMIT_RATIO = 21  # just above the target speed-up in time to solve

type Row = dict[str, str]
type Results = dict[str, list[Measurement]]


def make_peer_benchmarks(
    runner: Runner, seconds: float, *flags: str, names: Iterable[str] = (*PEER_INT_COEFS, PEER_PPO)
) -> Benchmarks:
    """Empty if the peers are not installed."""
    benchmarks: Benchmarks = {}
    for name in names if runner.has_peers() else ():
        if name == PEER_PPO:
            benchmarks[name] = partial(runner.measure_peer, "sb3", seconds, *flags)
        else:
            bonus_flags = [f"--bonus={name.removeprefix('RLeXplore ')}", f"--int-coef={PEER_INT_COEFS[name]}"]
            benchmarks[name] = partial(runner.measure_peer, "rlexplore", seconds, *bonus_flags, *flags)
    return benchmarks


def make_script_benchmarks(runner: Runner, *flags: str) -> Benchmarks:
    return {name: partial(runner.measure_script, script, *flags) for name, script in SCRIPTS.items()}


def compute_median(measurements: list[Measurement], key: str = "steps_per_second") -> float:
    return median(measurement[key] for measurement in measurements)


def format_ratio(results: Results, name: str, reference: str | None) -> str:
    if reference is None or reference == name or reference not in results:
        return ""
    return f"{compute_median(results[name]) / compute_median(results[reference]):.2f}× {reference}"


def make_rate_rows(results: Results, references: dict[str, str]) -> list[Row]:
    """`references` maps a benchmark's name to the one that it is compared with."""
    rows = []
    for name, measurements in results.items():
        rates = [measurement["steps_per_second"] for measurement in measurements]
        row = {
            "": name,
            "Steps a second": f"{median(rates):,.0f}",
            "Range": f"{min(rates):,.0f} to {max(rates):,.0f}",
            "Ratio": format_ratio(results, name, references.get(name)),
            "Memory": f"{compute_median(measurements, 'megabytes'):,.0f} MB",
        }
        rows.append(row)
    return rows


def measure_minigrid(runner: Runner) -> list[Row]:
    """KeyCorridorS3R3, with each program's defaults, in the long episodes before it is solved"""
    benchmarks = make_peer_benchmarks(runner, 5 * runner.scale)
    benchmarks |= make_script_benchmarks(runner, runner.format_budget(1.5e5))
    return make_rate_rows(run_interleaved(benchmarks, runner.repeats), dict.fromkeys(benchmarks, PEER_RIDE))


def measure_equal_settings(runner: Runner) -> list[Row]:
    """KeyCorridorS3R3, with the same policy and critic, 32 × 64 steps, and the same epochs and minibatches"""

    def compare(title: str, shared_flags: list[str], peer_flags: list[str], script_flags: list[str]) -> list[Row]:
        shared_flags = [*shared_flags, "--num-envs=32", "--num-steps=64"]
        peer_flags = [*shared_flags, *peer_flags, "--separate-critic"]
        benchmarks = make_peer_benchmarks(runner, 5 * runner.scale, *peer_flags, names=[PEER_RIDE])
        benchmarks["RIDE"] = partial(runner.measure_script, SCRIPTS["RIDE"], *shared_flags, *script_flags)
        rows = make_rate_rows(run_interleaved(benchmarks, runner.repeats), {"RIDE": PEER_RIDE})
        return [{"Settings": title} | row for row in rows]

    default_rows = compare(
        "Our defaults",
        shared_flags=["--num-minibatches=4", "--update-epochs=3"],
        peer_flags=["--one-hot"],
        script_flags=[runner.format_budget(1.5e5)],
    )
    paper_flags = ["--preset=paper", "--frame-stack=1", "--bonus-minibatches=8"]
    paper_rows = compare(
        "The paper's, on one frame",
        shared_flags=["--num-minibatches=8", "--update-epochs=4"],
        peer_flags=[],
        script_flags=[*paper_flags, f"--threads={count_available_cores()}", runner.format_budget(4e4)],
    )
    return default_rows + paper_rows


def is_solved(measurement: Measurement) -> bool:
    mean_return = measurement.get("best_mean_return", measurement.get("mean_return"))
    return mean_return is not None and mean_return >= SOLVED_RETURN


def measure_time_to_solve(runner: Runner) -> list[Row]:
    """The whole command, until 100 episodes of KeyCorridorS3R3 average 0.8. Each peer has one seed, and a time limit"""
    stop_flag = f"--stop-at-return={SOLVED_RETURN}"
    script_results: Results = {name: [] for name in SCRIPTS}
    for name, script in SCRIPTS.items():
        for seed in range(1, runner.repeats + 1):
            measurement = runner.measure_script(script, stop_flag, f"--seed={seed}", runner.format_budget(1.5e6))
            script_results[name].append(measurement)
    script_seconds = {name: compute_median(results, "wall_seconds") for name, results in script_results.items()}
    time_limit = PEER_TIME_LIMIT_RATIO * max(script_seconds.values()) * min(1, runner.scale)
    peer_results = run_interleaved(make_peer_benchmarks(runner, time_limit, stop_flag), repeats=1)
    peer_seconds = [measurement["wall_seconds"] for (measurement,) in peer_results.values()]
    rows = []
    for name, measurements in (script_results | peer_results).items():
        solved_count = sum(map(is_solved, measurements))
        ratio = ""
        if peer_seconds and name in SCRIPTS and solved_count == len(measurements):
            ratio = f"{min(peer_seconds) / script_seconds[name]:.0f}×"
        row = {
            "": name,
            "Solved": f"{solved_count}/{len(measurements)}",
            "Seconds": ", ".join(f"{measurement['wall_seconds']:.1f}" for measurement in measurements),
            "Steps": f"{compute_median(measurements, 'steps'):,.0f}",
            "The fastest peer takes at least": ratio,
        }
        rows.append(row)
    return rows


def measure_pixels(runner: Runner) -> list[Row]:
    """ViZDoom and MiniWorld. RLeXplore has no COUNT or AGAC, so those are compared with its fastest bonus"""
    rows = []
    for task, env_id in PIXEL_TASKS.items():
        benchmarks = make_peer_benchmarks(runner, 5 * runner.scale, f"--env-id={env_id}")
        benchmarks |= make_script_benchmarks(runner, f"--env-id={env_id}", runner.format_budget(2.4e4))
        results = run_interleaved(benchmarks, runner.repeats)
        references = {"RIDE": PEER_RIDE, "E3B": "RLeXplore E3B"}
        if runner.has_peers():
            _, fastest_bonus = max((compute_median(results[name]), name) for name in PEER_INT_COEFS)
            references |= {"COUNT": fastest_bonus, "AGAC": fastest_bonus}
        for name, row in zip(results, make_rate_rows(results, references), strict=True):
            ratio = format_ratio(results, name, PEER_PPO) if name in SCRIPTS else ""
            rows.append({"Task": task, **row, "Against no bonus": ratio})
    return rows


def measure_mazes(runner: Runner) -> list[Row]:
    """Maze-2, with no pre-training. The rates include the start of A3C's workers"""
    budget = runner.format_budget(6e4, minimum=2048)
    baselines = ("a3c_icm", "trpo", "trpo_vime", "trpo_ex2")
    benchmarks: Benchmarks = {
        "TC memory": partial(runner.measure_script, "a3c_tcmemory", "--tc-pretrain-steps=0", budget)
    }
    for baseline in baselines:
        benchmarks[baseline] = partial(runner.measure_script, baseline, budget)
    bare_command = [sys.executable, "-m", f"{__package__}.bare_mazes", str(3 * runner.scale)]
    benchmarks["Bare rendering"] = partial(measure_json_command, bare_command)
    references = dict.fromkeys(baselines, "TC memory") | {"TC memory": "Bare rendering"}
    return make_rate_rows(run_interleaved(benchmarks, runner.repeats), references)


def measure_startups(runner: Runner) -> list[Row]:
    """Seconds from the command to its first step on MiniGrid"""
    reference = "Importing the libraries"
    benchmarks: Benchmarks = {reference: partial(measure_imports, SCRIPTS["RIDE"])}
    benchmarks |= {name: partial(measure_startup, script) for name, script in SCRIPTS.items()}
    results = run_interleaved(benchmarks, runner.repeats)
    seconds = {name: compute_median(measurements, "wall_seconds") for name, measurements in results.items()}
    return [
        {"": name, "Seconds": f"{seconds[name]:.2f}", "Ratio": f"{seconds[name] / seconds[reference]:.2f}×"}
        for name in results
    ]


def measure_long_runs(runner: Runner) -> list[Row]:
    """Whole default runs on KeyCorridorS3R3, and two continuations of RIDE's"""
    steps = 1.5e6
    with make_temporary_path() as ride_directory:

        def measure_continuation(added_steps: float) -> Measurement:
            budget = runner.format_budget(steps + added_steps, minimum=added_steps / 25)
            with make_temporary_path() as copy_directory:
                shutil.copytree(ride_directory, copy_directory)
                return runner.measure_script(SCRIPTS["RIDE"], "--resume", budget, run_directory=copy_directory)

        benchmarks = make_peer_benchmarks(runner, 10 * runner.scale, names=[PEER_RIDE])
        benchmarks |= make_script_benchmarks(runner, runner.format_budget(steps))
        benchmarks["RIDE"] = partial(
            runner.measure_script, SCRIPTS["RIDE"], runner.format_budget(steps), run_directory=ride_directory
        )
        benchmarks["A further 300k"] = partial(measure_continuation, 3e5)
        benchmarks["A further 3M"] = partial(measure_continuation, 3e6)
        results = run_interleaved(benchmarks, repeats=1)
    return make_rate_rows(results, dict.fromkeys(SCRIPTS, PEER_RIDE) | {"A further 3M": "A further 300k"})


def measure_phases(runner: Runner) -> list[Row]:
    """Microseconds a step of RIDE, in the first and the last tenth of a run"""
    tasks = [
        ("KeyCorridor", "MiniGrid-KeyCorridorS3R3-v0", 1e6),
        ("MultiRoom", "MiniGrid-MultiRoom-N10-S10-v0", 2e5),
        ("CartPole", "CartPole-v1", 1e5),
        *((task, env_id, 4e4) for task, env_id in PIXEL_TASKS.items()),
    ]
    rows = []
    for task, env_id, steps in tasks:
        flags = [f"--env-id={env_id}", runner.format_budget(steps)]
        result = measure_json_command([sys.executable, "-m", f"{__package__}.phases", *flags])
        limit = f"{result['bare']:.1f} + {result['arithmetic']:.1f}"
        labels = {"early": f"{task}, early", "late": f"{task}, late"} if task == "KeyCorridor" else {"late": task}
        for window, label in labels.items():
            cells = {phase: f"{microseconds:.1f}" for phase, microseconds in result[window].items()}
            rows.append({"": label, **cells, "Limit": limit})
    return rows


def measure_corner_cases(runner: Runner) -> list[Row]:
    """Settings and commands that the speed code does not target"""
    ride = partial(runner.measure_script, SCRIPTS["RIDE"])
    large_grid = partial(runner.measure_script, SCRIPTS["COUNT"], "--env-id=MiniGrid-MultiRoom-N12-S10-v0")
    empty_grid = partial(ride, "--env-id=MiniGrid-Empty-16x16-v0")
    my_way_home = partial(ride, f"--env-id={PIXEL_TASKS['MyWayHome']}")
    budget = runner.format_budget
    benchmarks: Benchmarks = {
        "`--preset paper`": partial(ride, "--preset=paper", budget(2e4)),
        "`--preset paper`, MyWayHome": partial(my_way_home, "--preset=paper", budget(0)),
        "COUNT, 25×25 grid": partial(large_grid, budget(5e4)),
        "COUNT, 25×25 grid, `--count-key state`": partial(large_grid, "--count-key=state", budget(5e4)),
        "Empty-16x16": partial(empty_grid, budget(3e4)),
        "Empty-16x16, `--count-key state`": partial(empty_grid, "--count-key=state", budget(2e4)),
        "Acrobot": partial(ride, "--env-id=Acrobot-v1", budget(5e4)),
        "`--num-envs 1`": partial(ride, "--num-envs=1", budget(8e3, minimum=64)),
        "`--num-envs 512`": partial(ride, "--num-envs=512", budget(2e5, minimum=512 * 64)),
    }
    with make_temporary_path() as run_directory:
        short_run = partial(ride, budget(5e4), run_directory=run_directory)
        benchmarks["A short default run"] = short_run
        benchmarks["Resuming it, with no steps left"] = partial(short_run, "--resume")
        for name in ("evaluate", "watch", "report"):
            command = [sys.executable, "-m", HARNESS_PACKAGE, name, str(run_directory)]
            benchmarks[f"`{name}` on it"] = partial(measure_command, command)
        results = run_interleaved(benchmarks, repeats=1)
    rows = []
    for name, (measurement,) in results.items():
        rate = measurement.get("steps_per_second")
        row = {
            "": name,
            "Steps a second": f"{rate:,.0f}" if rate else "",
            "Seconds": f"{measurement['wall_seconds']:.1f}",
            "Memory": f"{measurement['megabytes']:,.0f} MB",
        }
        rows.append(row)
    return rows


SECTIONS = {
    "minigrid": measure_minigrid,
    "equal": measure_equal_settings,
    "solve": measure_time_to_solve,
    "pixels": measure_pixels,
    "mazes": measure_mazes,
    "start": measure_startups,
    "length": measure_long_runs,
    "phases": measure_phases,
    "corners": measure_corner_cases,
}
CPU_ONLY_SECTIONS = ("start", "phases")

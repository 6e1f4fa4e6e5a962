import random
from pathlib import Path

import pytest

import a3c_tcmemory
from benchmark.cli import main
from benchmark.files import UserError
from benchmark.run.flags import A3C_PAPER_WORKER_COUNT
from benchmark.run.job import make_directory_name
from benchmark.run.study import STUDIES, build_grid_study, make_jobs, read_study

STUDY = """\
seeds = 2
first_seed = 11
stop_at_threshold = true
flags = "--gamma 0.9"

[arms."β = 1"]
script = "mine.py"
flags = ["--env-kwargs", '{"a": "b c"}']

[arms.ppo_ride_adareg]
flags = "--total-timesteps 5e3 --threads 2"

[tasks.Easy]
env_id = "Easy-v0"
threshold = 0.8
budget = 1e6

[tasks.Hard-v0]
threshold = 0.5
budget = 2_000_000
flags = "--num-envs 4"
"""


def load_jobs(tmp_path, content, **overrides):
    (tmp_path / "mine.py").touch()
    (tmp_path / "study.toml").write_bytes(content.encode())
    return make_jobs(read_study(str(tmp_path / "study.toml")), overrides, tmp_path / "out")


def test_a_study_becomes_jobs_seed_by_seed(tmp_path):
    jobs = load_jobs(tmp_path, STUDY)
    assert [job.seed for job in jobs] == [11] * 4 + [12] * 4
    assert jobs[2].script == str(tmp_path / "mine.py")
    assert jobs[2].build_argv() == [
        *["--env-id", "Hard-v0", "--gamma", "0.9", "--num-envs", "4", "--env-kwargs", '{"a": "b c"}'],
        *["--seed=11", "--total-timesteps=2000000", "--stop-at-return=0.5", "--threads=1"],
    ]
    second = jobs[1]
    assert (second.script, second.flags[1], second.budget, second.cores) == ("ppo_ride_adareg", "Easy-v0", 5000, 2)


def test_the_command_line_overrides_the_study(tmp_path):
    jobs = load_jobs(tmp_path, STUDY, seeds=1, first_seed=0, stop_at_threshold=False, flags=["--total_timesteps=7"])
    assert [(job.seed, job.budget, job.stop_at_return) for job in jobs] == [(0, 7, None)] * 4


@pytest.mark.parametrize(
    "old, new", [("\n", "\r\n"), ("\n", " \t\n  "), ("--gamma 0.9", "--gamma\xa00.9"), (" = 2", "\xa0=\xa02")]
)
def test_a_study_with_other_whitespace_is_the_same(old, new, tmp_path):
    assert load_jobs(tmp_path, "\ufeff" + STUDY.replace(old, new).rstrip()) == load_jobs(tmp_path, STUDY)


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("seeds = 2", "seeds = ", "line 1"),
        ("seeds = 2", "seed = 2", "seed is unknown. The valid keys are flags, seeds"),
        ("seeds = 2", "seeds = 2.5", "seeds: should be a valid integer"),
        ("seeds = 2", "seeds = true", "seeds: should be a valid integer"),
        ("seeds = 2", "seeds = 10000", "40,000 runs"),
        ("seeds = 2", "#" * 1_000_001, "at most 1,000,000 bytes"),
        ("budget = 1e6", 'budget = "1M"', "tasks.Easy.budget"),
        ("threshold = 0.8", "threshold = nan", "tasks.Easy.threshold"),
        ("threshold = 0.8", "", "Easy has no threshold"),
        ("mine.py", "missing.py", "no script missing.py"),
        ("--gamma 0.9", "--seed 3", "flags: remove --seed"),
        ("--gamma 0.9", "--note 'open", "No closing quotation"),
        ("5e3", "many", "--total-timesteps"),
        ("tasks.Hard-v0", "tasks.easy", "differ only in case"),
        ("env_id =", "id =", "tasks.Easy: the key id is unknown"),
        ("Hard-v0", "x" * 101, "1 to 100 printable characters"),
        ("--threads 2", "--threads 0", "threads: should be greater than or equal to 1"),
        (STUDY, "arms = {a = 1}", "arms.a: should be a table"),
        (STUDY, "", "no [arms.NAME]"),
    ],
    ids=lambda text: text[:20],
)
def test_an_invalid_study_is_refused_with_its_name_and_the_cause(tmp_path, old, new, cause):
    (tmp_path / "mine.py").touch()
    (tmp_path / "bad.toml").write_text(STUDY.replace(old, new), encoding="utf-8")
    with pytest.raises(SystemExit) as error:
        main(["run", str(tmp_path / "bad.toml"), "--out", str(tmp_path / "out")])
    assert "bad.toml" in error.value.code and cause in error.value.code
    assert not (tmp_path / "out").exists()


def test_a_grid_crosses_scripts_and_arms(tmp_path):
    user_script = tmp_path / "mine.py"
    user_script.touch()
    study = build_grid_study(["ppo_ride_adareg", str(user_script)], ["A-v0"], ["on=", "off=--adareg=off"])
    assert list(study.arms) == ["ppo_ride_adareg on", "ppo_ride_adareg off", "mine on", "mine off"]
    assert study.arms["mine off"].flags == ["--adareg=off"]
    with pytest.raises(ValueError, match="two arms are called mine"):
        build_grid_study([str(user_script), str(user_script)], ["A-v0"], [])


@pytest.mark.parametrize("file", sorted(STUDIES.glob("*.toml")), ids=lambda file: file.stem)
def test_each_bundled_study_gives_distinct_runs(file):
    directories = [job.run_dir for job in make_jobs(read_study(file.stem), {}, Path("out"))]
    assert len(set(directories)) == len(directories) > 0


def test_any_name_gives_one_directory_of_its_own():
    rng = random.Random(0)
    names = {"".join(rng.choices("./\\ a-_%β:'", k=rng.randint(1, 5))) for _ in range(2000)}
    directories = {make_directory_name(name) for name in names}
    assert len(directories) == len(names)
    assert not any(directory[0] in ".-" or set(directory) & set("/\\%:") for directory in directories)


def test_a_sweep_is_an_arm_for_each_combination(tmp_path):
    study = "seeds = 1\n[tasks.T]\n[arms.ppo_ride_adareg]\nflags = '--a'\nsweep = "
    jobs = load_jobs(tmp_path, study + "{int-coef = [0.1, 3], --adareg = ['off']}")
    assert [(job.arm, job.script, job.flags[2:]) for job in jobs] == [
        (
            f"ppo_ride_adareg int-coef={value} adareg=off",
            "ppo_ride_adareg",
            ["--a", f"--int-coef={value}", "--adareg=off"],
        )
        for value in (0.1, 3)
    ]
    for sweep, cause in [
        ("{a = 1}", "sweep.a: should be a valid list"),
        ("{a = []}", "list of"),
        ("{a = [1, 1.5, [2]]}", "list of"),
        ("{seed = [1]}", "remove --seed"),
    ]:
        with pytest.raises(UserError, match=cause):
            load_jobs(tmp_path, study + sweep)


def test_an_arm_can_be_limited_to_some_tasks(tmp_path):
    study = "seeds = 1\n[tasks.S]\n[tasks.T]\n[arms.ppo_count_adareg]\n[arms.ppo_ride_adareg]\nonly = "
    pairs = [(job.task, job.arm.split("_")[1]) for job in load_jobs(tmp_path, study + "['T']")]
    assert pairs == [("S", "count"), ("T", "count"), ("T", "ride")]
    for only in ("[]", "['U']", "'T'", "[['T']]"):
        with pytest.raises(UserError, match=r"arms\.ppo_ride_adareg\.only"):
            load_jobs(tmp_path, study + only)


@pytest.mark.parametrize(
    "script, flags, expected_cores",
    [
        ("a3c_tcmemory", "", 1),
        ("a3c_tcmemory", "--num-workers 4", 4),
        ("a3c_tcmemory", "--num_workers=4 --num-envs 2", 2),
        ("a3c_tcmemory", "--preset paper", 8),
        ("a3c_icm", "--preset=paper", 8),
        ("a3c_icm", "--preset paper --num-workers 2", 2),
        ("trpo", "--preset paper", 1),
        ("ppo_ride_adareg", "--preset paper", 1),
    ],
)
def test_a_job_reserves_a_core_for_each_a3c_worker(script, flags, expected_cores):
    (job,) = make_jobs(build_grid_study([script], ["T"], []), {"seeds": 1, "flags": flags}, Path("out"))
    assert (job.cores, job.threads) == (expected_cores, 1)


def test_the_paper_preset_has_the_worker_count_that_the_harness_reserves():
    assert a3c_tcmemory.parse_args(["--preset", "paper"]).num_workers == A3C_PAPER_WORKER_COUNT

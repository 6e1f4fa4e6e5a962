"""Which runs may share a row of a report."""

import pytest
from report_helpers import write_job_record, write_run

from benchmark.files import UserError
from benchmark.report.collect import collect_results
from benchmark.report.tables import build_arm_rows


def write_seeds(root, all_settings):
    return [write_run(root, seed=seed, **settings) for seed, settings in enumerate(all_settings, 1)]


def count_pooled_seeds(root, **options):
    (row,) = build_arm_rows(collect_results(root, **options))
    return row.seeds


@pytest.mark.parametrize(
    "all_settings, cause",
    [
        ([{"gamma": 0.9}, {"gamma": 0.5}], "differ in gamma"),
        ([{}, {"obs_keys": []}], "differ in obs_keys"),
        ([{"stop": None}, {"stop": 1}], "differ in stop"),
        ([{"format_version": 1}, {"format_version": 2, "obs_keys": []}], "differ in format_version.*migrate"),
        ([{"env_wrappers": ["a:B"]}, {"env_wrappers": []}], "differ in env_wrappers"),
        ([{"env_kwargs": '{"size": 1}'}, {"env_kwargs": '{"size": 2}'}], "differ in env_kwargs"),
    ],
)
def test_different_settings_are_refused(tmp_path, all_settings, cause):
    write_seeds(tmp_path, all_settings)
    with pytest.raises(UserError, match=cause):
        collect_results(tmp_path)


def test_repeated_seed_is_refused(tmp_path):
    write_run(tmp_path)
    write_run(tmp_path)
    with pytest.raises(UserError, match="are both a on Task, seed 1"):
        collect_results(tmp_path)


def test_equivalent_settings_are_pooled_and_hash_equally(tmp_path):
    first = {"env_kwargs": '{"a":1,"b":2}', "threads": 1, "width": 4}
    second = {"env_kwargs": '{"b": 2, "a": 1}', "threads": 2, "width": 4.0}
    write_seeds(tmp_path, [first, second])
    first_result, second_result = collect_results(tmp_path)
    assert first_result.settings_hash == second_result.settings_hash != ""


@pytest.mark.parametrize("name", ["init_from", "tc_from"])
@pytest.mark.parametrize(
    "sources",
    [
        ["", "runs/source"],
        ["runs/a", "runs/b"],
        ["runs/Maze-1/seed-1", "runs/Maze-2/seed-2"],
        ["runs/pretrain-100", "runs/pretrain-200"],
        ["runs/a/seed-1", "runs/a/seed-1", "runs/a/seed-3"],
    ],
)
def test_different_sources_are_refused(tmp_path, name, sources):
    write_seeds(tmp_path, [{name: source} for source in sources])
    with pytest.raises(UserError, match=f"differ in {name}"):
        collect_results(tmp_path)


@pytest.mark.parametrize(
    "sources",
    [
        ["runs/a", "./runs/a/"],
        ["runs/a/seed-101", "runs/a/seed-102"],
        ["runs/source1", "runs/source2"],
        ["runs/Task__x__7__1700000001", "runs/Task__x__8__1700000002"],
    ],
)
def test_one_source_or_one_seed_of_the_source_each_is_pooled(tmp_path, sources):
    write_seeds(tmp_path, [{"init_from": source} for source in sources])
    assert count_pooled_seeds(tmp_path) == 2


def test_existing_sources_are_compared_by_their_settings(tmp_path):
    sources = write_seeds(tmp_path / "sources", [{"gamma": 0.9}, {"gamma": 0.5}, {"gamma": 0.9}])
    write_seeds(tmp_path / "same", [{"init_from": str(source)} for source in sources[::2]])
    write_seeds(tmp_path / "different", [{"init_from": str(source)} for source in sources[:2]])
    assert count_pooled_seeds(tmp_path / "same") == 2
    with pytest.raises(UserError, match="differ in init_from"):
        collect_results(tmp_path / "different")


def write_seeds_with_attempts(root, all_attempts):
    for seed, attempts in enumerate(all_attempts, 1):
        write_job_record(write_run(root, seed=seed), seed=seed, attempts=attempts)


@pytest.mark.parametrize(
    "last_attempts", [[{"environment_hash": "b"}], [{"environment_hash": "a"}, {"step": 10, "environment_hash": "b"}]]
)
def test_edited_environment_is_refused(tmp_path, last_attempts):
    write_seeds_with_attempts(tmp_path, [[{"environment_hash": "a"}], [{}], last_attempts])
    with pytest.raises(UserError, match="run0 and .*run2 were trained on different versions of the environment"):
        collect_results(tmp_path)


def test_empty_environment_hash_and_attempt_without_steps_are_ignored(tmp_path):
    attempts = [{"environment_hash": "a"}, {"step": 2000, "environment_hash": "b"}]
    write_seeds_with_attempts(tmp_path, [attempts, [{"environment_hash": ""}], [{"environment_hash": "a"}]])
    assert count_pooled_seeds(tmp_path) == 3


def test_edit_to_the_scripts_code_is_refused_but_not_to_its_comments(tmp_path):
    first_directory, second_directory = write_seeds(tmp_path, [{}, {}])
    (first_directory / "script.py").write_text('"""Old."""\nraise SystemExit(1)\n')
    (second_directory / "script.py").write_text('"""New."""\n\nraise SystemExit( 1 )  # comment\n')
    assert count_pooled_seeds(tmp_path) == 2
    (second_directory / "script.py").write_text('"""Old."""\nraise SystemExit(2)\n')
    with pytest.raises(UserError, match="different code.*--allow-code-changes"):
        collect_results(tmp_path)
    assert count_pooled_seeds(tmp_path, allow_code_changes=True) == 2


def test_allowing_code_changes_accepts_a_new_flag_but_not_a_different_value(tmp_path):
    write_seeds(tmp_path, [{}, {"new_flag": 1}])
    assert count_pooled_seeds(tmp_path, allow_code_changes=True) == 2
    write_run(tmp_path, seed=3, new_flag=2)
    with pytest.raises(UserError, match="differ in new_flag"):
        collect_results(tmp_path, allow_code_changes=True)

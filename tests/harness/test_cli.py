import subprocess
import sys
from pathlib import Path

import pytest

from benchmark.cli import main
from benchmark.run import command


def test_help_lists_every_command(capsys):
    main(["--help"])
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    assert names == ["run", "report", "evaluate", "watch", "migrate", "speed", "verdicts"]


def test_run_imports_no_other_commands_libraries():
    code = "import sys, benchmark.cli, benchmark.run.command, benchmark.run.worker; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True)
    assert {"pydantic", "torch", "numpy", "matplotlib", "submitit"} & set(output.split()) == {"pydantic"}


def test_repeated_flags_negative_values_and_script_flags_are_parsed(monkeypatch):
    calls = []
    monkeypatch.setattr(command, "main", calls.append)
    arms = ["--arm", "on=", "--arm", "off=--adareg off"]
    script_flags = ["--seeds", "9", "--help", "--", "x"]
    main(["run", "--threshold", "-110", *arms, "--no-stop-at-threshold", "None", "--", *script_flags])
    expected = command.Options(
        study="None",
        arm=["on=", "off=--adareg off"],
        threshold=-110,
        stop_at_threshold=False,
        script_flags=script_flags,
    )
    assert calls == [expected]


@pytest.mark.parametrize(
    "argv, cause",
    [
        ([], "usage"),
        (["train"], "no command train"),
        (["run"], "either a study"),
        (["run", "smoke", "--arm", "a="], "Remove --scripts"),
        (["run", "smoke", "--no-wait"], "need --slurm"),
        (["run", "smoke", "--workers", "2", "--slurm", "main"], "only to local runs"),
        (["run", "smoke", "--workers", "0"], "--workers must be from 1"),
        (["run", "smoke", "--seeds", "0"], "seeds: should be greater than or equal to 1, not 0"),
        (["run", "smoke", "--threshold", "nan"], "threshold: should be a finite number"),
        (["run", "smoke", "--", "--seed", "3"], "remove --seed"),
        (["speed", "fast"], "no section fast"),
    ],
)
def test_an_invalid_command_line_gets_a_message_and_creates_nothing(argv, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=cause):
        main(argv)
    assert list(tmp_path.iterdir()) == []

"""Reading the committed results of a study."""

from pathlib import Path

from ..report.results import RESULTS_FILE_NAME, Result, RunKey, read_results
from .judge import compute_score
from .schema import Measure

BETA_SEPARATOR = " int-coef="  # precedes the value in the name of each arm of a sweep over β
PROBE_LABELS: dict[Measure, str] = {"probe_accuracy": "TC accuracy", "posm": "POSM"}

type Sweep = dict[str, dict[float, list[float]]]


def read_study_results(results_directory: Path, study: str) -> list[Result]:
    """Return the runs of STUDY and of every STUDY-PART. Of two runs with one task, arm and seed, the longer counts."""
    paths = [*results_directory.glob(f"{study}/{RESULTS_FILE_NAME}")]
    paths += sorted(results_directory.glob(f"{study}-*/{RESULTS_FILE_NAME}"))
    runs: dict[RunKey, Result] = {}
    for path in paths:
        for run in read_results(path):
            if run.key not in runs or run.steps > runs[run.key].steps:
                runs[run.key] = run
    return list(runs.values())


def is_sweep(results: list[Result]) -> bool:
    return bool(results) and all(BETA_SEPARATOR in run.arm for run in results)


def build_sweep(results: list[Result]) -> Sweep:
    """Return each seed's mean return over its budget, by arm and β."""
    sweep: Sweep = {}
    for run in results:
        arm, _, beta = run.arm.rpartition(BETA_SEPARATOR)
        score = compute_score(run, "mean", run.budget or run.steps)
        if score is not None:
            sweep.setdefault(arm, {}).setdefault(float(beta), []).append(score)
    return sweep

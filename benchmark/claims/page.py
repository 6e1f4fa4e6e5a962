"""The generated Markdown: the table of claims in docs/replication.md, and all of docs/replication-data.md."""

from pathlib import Path
from typing import NamedTuple

from ..report.markup import Cells, escape_markdown, format_markdown_table, format_number
from ..report.results import RESULTS_FILE_NAME, Result, group_by_task_and_arm
from .judge import Comparison, Verdict, build_comparisons, compute_score, decide_claim
from .schema import PRESETS, Claim, Preset
from .studies import PROBE_LABELS, build_sweep, is_sweep, read_study_results

DATA_PAGE_INTRODUCTION = """\
# Replication data

`python -m benchmark verdicts` generates this page from `benchmark/results/`. Do not edit it.
[Replication]({page_name}) has the verdicts, the rules and the limits.

## Parts of each claim

An effect is the first arm's mean score minus the second's, with Welch's 95% interval. "Arm @ task" takes an arm from
another task. "mean: more, margin 0.03" expects the first arm's `mean` score to be higher by 0.03. Parts that have not
been run are omitted.
"""
SCORES_INTRODUCTION = """\
Each cell lists one score for each seed, up to the horizon of its claim. Mean is the average of the return curve, or
of the coverage curve in a maze. Final is its last value, and Decline is its maximum minus its last value.
"""


class Study(NamedTuple):
    """The results that one or more claims use under one preset."""

    preset: Preset
    claims: dict[str, Claim]
    results: list[Result]


def read_claim_studies(claims: dict[str, Claim], results_directory: Path) -> dict[str, Study]:
    """Return the studies by name, such as tuned-minigrid."""
    studies: dict[str, Study] = {}
    for label, claim in claims.items():
        for preset in PRESETS:
            name = f"{preset}-{claim.study}"
            if name not in studies:
                studies[name] = Study(preset, {}, read_study_results(results_directory, name))
            studies[name].claims[label] = claim
    return studies


def read_sweep_studies(results_directory: Path) -> dict[str, list[Result]]:
    """Return the studies whose arms are all values of β. A STUDY-PART is included in its STUDY."""
    sweeps: dict[str, list[Result]] = {}
    for name in sorted(path.parent.name for path in results_directory.glob(f"*/{RESULTS_FILE_NAME}")):
        if not any(name.startswith(f"{study}-") for study in sweeps):
            results = read_study_results(results_directory, name)
            if is_sweep(results):
                sweeps[name] = results
    return sweeps


def compare_arms(claim: Claim, preset: Preset, studies: dict[str, Study]) -> list[Comparison]:
    return build_comparisons(claim, preset, studies[f"{preset}-{claim.study}"].results)


def select_measured(comparisons: list[Comparison]) -> list[Comparison]:
    """Return the comparisons with enough seeds for an interval."""
    return [comparison for comparison in comparisons if comparison.seed_count > 1]


def format_effect(comparison: Comparison) -> str:
    effect = comparison.compute_effect()
    return f"{effect.difference:+.3f} ({effect.low:+.3f} to {effect.high:+.3f})"


def format_sample_size(comparison: Comparison) -> str:
    seeds = f"{comparison.seed_count} seeds"
    return f"{seeds}, {comparison.horizon:,.0f} steps" if comparison.horizon else seeds


def format_verdict_cell(comparisons: list[Comparison]) -> str:
    """Give the claim's verdict, and count its parts by their own verdicts."""
    verdict = decide_claim(comparisons)
    measured_verdicts = [comparison.decide_verdict() for comparison in select_measured(comparisons)]
    if not measured_verdicts:
        return f"**{verdict}**: not run"
    counts = {
        "pass": measured_verdicts.count(Verdict.HOLDS),
        "fail": measured_verdicts.count(Verdict.FAILS),
        "undecided": measured_verdicts.count(Verdict.UNDECIDED),
        "not run": len(comparisons) - len(measured_verdicts),
    }
    return f"**{verdict}**: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)


def format_claims_table(claims: dict[str, Claim], studies: dict[str, Study]) -> str:
    rows = []
    for label, claim in claims.items():
        verdicts = {f"`{preset}`": format_verdict_cell(compare_arms(claim, preset, studies)) for preset in PRESETS}
        rows.append({"": label, "Claim": claim.claim, **verdicts})
    return format_markdown_table(rows)


def format_parts_table(claims: dict[str, Claim], studies: dict[str, Study]) -> str:
    rows = [
        {
            "": f"{label}, `{preset}`",
            "Part": comparison.title,
            "Expected": f"{comparison.measure}: {comparison.expect}, margin {comparison.margin}",
            "Effect": format_effect(comparison),
            "From": format_sample_size(comparison),
            "Verdict": str(comparison.decide_verdict()),
        }
        for label, claim in claims.items()
        for preset in PRESETS
        for comparison in select_measured(compare_arms(claim, preset, studies))
    ]
    return format_markdown_table(rows) if rows else "Nothing has been run.\n"


def format_score_cells(runs: list[Result], study: Study) -> Cells:
    """Give each seed's score in each measure that the study's claims use."""
    cells = {}
    for claim in study.claims.values():
        horizon = claim.get_horizon(study.preset, runs[0].task)
        for test in claim.tests:
            scores = [compute_score(run, test.measure, horizon) for run in runs]
            if any(score is not None for score in scores):
                heading = PROBE_LABELS.get(test.measure, test.measure.title())
                cells[heading] = ", ".join(format_number(score, ".3f") for score in scores)
    return cells


def format_seed_table(study: Study) -> str:
    rows = []
    for task, arms in group_by_task_and_arm(study.results).items():
        for arm, runs in arms.items():
            seeds = ", ".join(str(run.seed) for run in runs)
            names = {"Task": escape_markdown(task), "Arm": escape_markdown(arm), "Seeds": seeds}
            rows.append(names | format_score_cells(runs, study))
    empty_row = {heading: "–" for row in rows for heading in row}
    return format_markdown_table([empty_row | row for row in rows])


def format_sweep_table(results: list[Result]) -> str:
    sweep = build_sweep(results)
    rows = []
    for beta in sorted({beta for scores_by_beta in sweep.values() for beta in scores_by_beta}):
        row = {"β": f"{beta:g}"}
        for arm, scores_by_beta in sweep.items():
            row[escape_markdown(arm)] = ", ".join(f"{score:.2f}" for score in scores_by_beta.get(beta, []))
        rows.append(row)
    return format_markdown_table(rows) if rows else "No run has reached its budget.\n"


def describe_sweep(results: list[Result]) -> str:
    tasks = ", ".join(escape_markdown(task) for task in group_by_task_and_arm(results))
    seeds = ", ".join(map(str, sorted({run.seed for run in results})))
    budgets = " or ".join(map(format_number, sorted({run.budget or run.steps for run in results})))
    return f"{tasks}: the mean return over {budgets} steps, for seeds {seeds}.\n"


def format_data_page(
    claims: dict[str, Claim], studies: dict[str, Study], sweeps: dict[str, list[Result]], page_name: str
) -> str:
    """`page_name` is the file name of the page with the verdicts."""
    blocks = [DATA_PAGE_INTRODUCTION.format(page_name=page_name), format_parts_table(claims, studies)]
    blocks += ["## Scores of each seed\n", SCORES_INTRODUCTION]
    for name, study in studies.items():
        if study.results:
            blocks += [f"### {name}\n", f"Claims: {', '.join(study.claims)}.\n", format_seed_table(study)]
            if any(run.curve["step"] or run.maze for run in study.results):
                blocks.append(f"![{name}](img/{name}.png)\n")
    blocks.append("## Sweeps over β\n")
    for name, results in sweeps.items():
        blocks += [f"### {name}\n", describe_sweep(results), format_sweep_table(results)]
    return "\n".join(blocks)

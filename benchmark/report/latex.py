"""Formatting table.tex: one `tabular` to `\\input`, which requires no LaTeX package."""

import math
import re
from itertools import groupby

from .tables import ArmRow

GREEK_LETTERS = {
    "α": "alpha", "β": "beta", "γ": "gamma", "δ": "delta", "ε": "varepsilon", "ϵ": "epsilon", "ζ": "zeta", "η": "eta",
    "θ": "theta", "ι": "iota", "κ": "kappa", "λ": "lambda", "μ": "mu", "ν": "nu", "ξ": "xi", "π": "pi", "ρ": "rho",
    "σ": "sigma", "τ": "tau", "υ": "upsilon", "φ": "phi", "χ": "chi", "ψ": "psi", "ω": "omega", "Γ": "Gamma",
    "Δ": "Delta", "Θ": "Theta", "Λ": "Lambda", "Ξ": "Xi", "Π": "Pi", "Σ": "Sigma", "Φ": "Phi", "Ψ": "Psi", "Ω": "Omega",
}  # fmt: skip
MATH_SYMBOLS = {"≤": "leq", "≥": "geq", "≈": "approx", "≠": "neq", "∞": "infty"}
# pdfLaTeX reads Latin letters with accents from UTF-8, but not Greek letters or mathematical symbols.
REPLACEMENTS = {
    **{character: rf"$\{name}$" for character, name in (GREEK_LETTERS | MATH_SYMBOLS).items()},
    **{character: rf"\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "−": "$-$",
    # Without braces, these two would be arguments of the preceding row's \\.
    "[": "{[}",
    "*": "{*}",
}
HEADINGS = ("Arm", "Solved", "Steps to threshold", r"Final return (95\% interval)", "Episodes")
UNDEFINED = "--"


def escape_latex(text: str) -> str:
    printable = filter(str.isprintable, " ".join(text.split()))
    escaped = "".join(REPLACEMENTS.get(character, character) for character in printable)
    return re.sub(r"-(?=-)", "-{}", escaped)  # LaTeX would join -- into a dash


def format_integer(value: float | None) -> str:
    if value is None:
        return UNDEFINED
    return r"$\infty$" if value == math.inf else f"{value:,.0f}"


def format_final_return(row: ArmRow) -> str:
    if row.final_return_mean is None:
        return UNDEFINED
    formula = f"{row.final_return_mean:z.3f}"
    if row.final_return_high is not None:
        formula += rf" \pm {row.final_return_high - row.final_return_mean:.3f}"
    if row.ended_early:
        formula += r"^\dagger"
    return f"${formula}$"


def format_row(row: ArmRow) -> str:
    cells = (
        escape_latex(row.arm),
        f"{format_integer(row.solved)}/{row.seeds}",
        format_integer(row.median_steps_to_threshold),
        format_final_return(row),
        format_integer(row.final_episodes),
    )
    return " & ".join(cells) + r" \\"


def format_spanning_row(text: str) -> str:
    return rf"\multicolumn{{{len(HEADINGS)}}}{{l}}{{{text}}} \\"


def format_latex_table(rows: list[ArmRow]) -> str:
    lines = [r"\begin{tabular}{lrrrr}", r"\hline", " & ".join(HEADINGS) + r" \\"]
    for task, task_rows in groupby(rows, key=lambda row: row.task):
        lines += [r"\hline", format_spanning_row(rf"\textbf{{{escape_latex(task)}}}")]
        for row in task_rows:
            lines.append(f"{format_row(row)} % {row.notes}" if row.notes else format_row(row))
    lines.append(r"\hline")
    if any(row.ended_early for row in rows):
        lines.append(format_spanning_row(r"\footnotesize $^\dagger$ Some runs ended before their budget."))
    lines.append(r"\end{tabular}")
    return "\n".join(lines) + "\n"

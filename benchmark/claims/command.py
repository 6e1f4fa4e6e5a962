"""The `verdicts` command."""

import re
from dataclasses import dataclass
from pathlib import Path

import matplotlib

from ..files import UserError, wrap_read_errors, write_text
from ..report.curves import STYLE
from .figures import draw_study
from .page import format_claims_table, format_data_page, read_claim_studies, read_sweep_studies
from .schema import read_claims
from .studies import read_study_results

CLAIMS_TABLE_PATTERN = re.compile(r"(?<=<!-- claims -->\n).*?(?=<!-- end -->)", re.DOTALL)
FIGURE_LINK_PATTERN = re.compile(r"\(img/([\w-]+)\.png\)")
FIGURE_DPI = 110


@dataclass
class Options:
    """Regenerate the pages on the papers' claims from committed results, in a checkout."""

    results: Path = Path("benchmark/results")
    """the directory that holds STUDY/results.json for each study"""
    page: Path = Path("docs/replication.md")
    """the page whose table of claims is updated; NAME-data.md and img/ are written beside it"""


def generate_pages(results_directory: Path, page_path: Path) -> dict[Path, str]:
    """Return the text of the verdicts page and of the data page, by path."""
    if not results_directory.is_dir():
        raise UserError(f"{results_directory} is not a directory. Run this in a checkout, or give --results.")
    with wrap_read_errors(page_path):
        page = page_path.read_text("utf-8-sig")
    claims = read_claims()
    studies = read_claim_studies(claims, results_directory)
    sweeps = read_sweep_studies(results_directory)
    return {
        page_path: CLAIMS_TABLE_PATTERN.sub(lambda _: format_claims_table(claims, studies), page),
        page_path.with_stem(f"{page_path.stem}-data"): format_data_page(claims, studies, sweeps, page_path.name),
    }


def main(options: Options) -> None:
    """Write both pages, and the figure of each study that they link as img/STUDY.png."""
    pages = generate_pages(options.results, options.page)
    for path, text in pages.items():
        write_text(path, text)
    image_directory = options.page.parent / "img"
    with matplotlib.rc_context(STYLE):
        for study in sorted(set(FIGURE_LINK_PATTERN.findall("".join(pages.values())))):
            if figure := draw_study(read_study_results(options.results, study)):
                image_directory.mkdir(exist_ok=True)
                figure.savefig(image_directory / f"{study}.png", dpi=FIGURE_DPI)
    print(f"Regenerated {' and '.join(map(str, pages))} from {options.results}")

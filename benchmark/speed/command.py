"""The `speed` command."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from tyro.conf import FlagCreatePairsOff, Positional, arg

from ..files import UserError, check_range, write_text
from ..provenance import describe_hardware
from ..report.markup import format_markdown_table
from .peer_environment import install_peers
from .runner import Runner
from .sections import CPU_ONLY_SECTIONS, SECTIONS


@dataclass
class Options:
    """Time the scripts beside other libraries. Keep the machine idle meanwhile."""

    sections: Annotated[Positional[list[str]], arg(help=f"Any of {', '.join(SECTIONS)}. By default all.")] = field(
        default_factory=list
    )
    peers: Path = Path(".venv-peers")
    """The virtual environment of the other libraries."""
    install_peers: FlagCreatePairsOff[bool] = False
    """First create that environment, with pip."""
    repeats: int = 3
    """The number of times that each program runs."""
    percent: int = 100
    """Scales the length of each run."""
    cuda: FlagCreatePairsOff[bool] = False
    """Run the scripts and the peers on a GPU."""
    out: Path = Path("runs/speed")
    """The output directory, which gets one Markdown file for each section."""


def main(options: Options) -> None:
    check_range("--repeats", options.repeats, 1, 100)
    check_range("--percent", options.percent, 1, 1000)
    for name in options.sections:
        if name not in SECTIONS:
            raise UserError(f"There is no section {name}. Give any of: {', '.join(SECTIONS)}.")
    if options.install_peers:
        install_peers(options.peers)
    runner = Runner(options.peers, options.repeats, options.percent / 100, options.cuda)
    if not runner.has_peers():
        print(f"{options.peers} holds no peers, so only our scripts are timed. --install-peers creates it.")
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.sections or SECTIONS:
        section = SECTIONS[name]
        hardware = describe_hardware(options.cuda and name not in CPU_ONLY_SECTIONS)
        page = f"## {name}\n\n{section.__doc__}. On {hardware}.\n\n{format_markdown_table(section(runner))}"
        write_text(options.out / f"{name}.md", page)
        print(page, flush=True)

"""Writes the two files of `watch`."""

from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from .gif import write_gif


def write_outputs(
    run_directory: Path, animations: Iterable[Iterable[Image.Image]], visit_map: Image.Image | None, no_map_reason: str
) -> None:
    gif_path = run_directory / "watch.gif"
    map_path = run_directory / "visits.png"
    for path in (gif_path, map_path):  # an earlier map must not look current, and a link must not be followed
        path.unlink(missing_ok=True)
    write_gif(gif_path, animations)
    if visit_map:
        visit_map.save(map_path)
        print(f"Wrote {gif_path} and {map_path}")
    else:
        print(f"Wrote {gif_path}. There is no map, since {no_map_reason}.")

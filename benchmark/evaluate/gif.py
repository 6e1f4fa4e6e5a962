"""Writes a GIF one frame at a time. `Image.save` would hold every frame in memory."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import GifImagePlugin, Image

TRANSPARENT_INDEX = 255
FRAME_MILLISECONDS = 100
PAUSE_MILLISECONDS = 1500


def write_gif(path: Path, episodes: Iterable[Iterable[Image.Image]]) -> None:
    """Write the RGB frames of each episode, which have one size, and pause on the last frame of each."""
    blocks: list[bytes] = []
    previous = None
    for frames in episodes:
        iterator = iter(frames)
        frame: Image.Image | None = next(iterator)
        while frame:
            next_frame = next(iterator, None)
            if previous is None:
                blocks += GifImagePlugin.getheader(Image.new("P", frame.size), info={"loop": 0})[0]
            blocks += encode_frame(frame, previous, FRAME_MILLISECONDS if next_frame else PAUSE_MILLISECONDS)
            previous, frame = frame, next_frame
    path.write_bytes(b"".join([*blocks, b";"]))  # ";" is the GIF trailer


def encode_frame(frame: Image.Image, previous: Image.Image | None, milliseconds: int) -> list[bytes]:
    """Encode only the pixels that differ from `previous`."""
    is_changed = np.ones(frame.size[::-1], bool) if previous is None else pack_pixels(frame) != pack_pixels(previous)
    box = Image.fromarray(is_changed).getbbox() or (0, 0, 1, 1)
    left, top, right, bottom = box
    region = frame.crop(box).quantize(TRANSPARENT_INDEX, Image.Quantize.FASTOCTREE)
    palette = region.getpalette() or []
    region.putpalette(palette + [0] * (3 * 256 - len(palette)))  # the table must contain TRANSPARENT_INDEX
    region.paste(TRANSPARENT_INDEX, mask=Image.fromarray(~is_changed[top:bottom, left:right]))
    settings = dict(duration=milliseconds, transparency=TRANSPARENT_INDEX, disposal=1, include_color_table=True)
    return GifImagePlugin.getdata(region, (left, top), **settings)


def pack_pixels(frame: Image.Image) -> np.ndarray:
    """Return one integer for each pixel, as [height, width]."""
    return np.frombuffer(frame.tobytes("raw", "RGBX"), np.uint32).reshape(frame.size[::-1])

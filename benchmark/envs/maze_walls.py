"""The walls of a TC maze. Textures, tints and portraits vary, so that locations can be told apart."""

import zlib
from collections import defaultdict
from functools import cache
from typing import NamedTuple
from unittest import mock

import numpy as np
from PIL import Image
lazy import pyglet
lazy from miniworld import entity, opengl, utils
lazy from pyglet import gl

from .mazes import CELL, DIRECTIONS, Cell
from .miniworld_setup import start_miniworld

start_miniworld()  # must precede the first use of the lazy imports

WALL_HEIGHT = 2.5  # metres
WALL_TEXTURES = (
    "brick_wall",
    "cinder_blocks",
    "wood_planks",
    "stucco",
    "marble",
    "cardboard",
    "airduct_grate",
    "drywall",
)
PORTRAITS = ("byron", "hans_holbein", "parmigianino", "richard_bergh", "robert_dampier", "velazquez_diego")
PORTRAIT_PROBABILITY = 0.15
REGION_SIDE = 3  # cells; the walls of a region share a texture and a tint
TEXTURE_SIZE = 256  # pixels
UNIT_SQUARE = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])


class Quad(NamedTuple):
    tint: np.ndarray  # RGB
    vertices: np.ndarray  # [4, 3]


def build_quads(floor: set[Cell]) -> dict[str, list[Quad]]:
    """Return the quads of each texture. The random choices are seeded by `floor`, so a map always looks the same."""
    rng = np.random.default_rng(zlib.crc32(str(sorted(floor)).encode()))

    def sample_style() -> tuple[str, np.ndarray]:
        return f"{rng.choice(WALL_TEXTURES)}_1", rng.permutation([1, *rng.uniform(0.3, 1, 2)])

    region_styles: dict[Cell, tuple[str, np.ndarray]] = defaultdict(sample_style)
    quads = defaultdict(list)
    for x, z in sorted(floor):
        for dx, dz in DIRECTIONS:
            if (x + dx, z + dz) in floor:
                continue
            center = np.array([(x + 0.5 + dx / 2) * CELL, WALL_HEIGHT / 2, (z + 0.5 + dz / 2) * CELL])
            offsets = np.array([(-dz * u * CELL, v * WALL_HEIGHT, dx * u * CELL) for u, v in UNIT_SQUARE - 0.5])
            texture_name, tint = region_styles[x // REGION_SIDE, z // REGION_SIDE]
            brightness = 0.8 if dx else 1  # makes corners visible without lighting
            quads[texture_name].append(Quad(tint * brightness, center + offsets))
            if rng.random() < PORTRAIT_PROBABILITY:
                vertices = center + 0.6 * offsets - [0.05 * dx, 0, 0.05 * dz]  # 5 cm in front of the wall
                quads[f"portraits/{rng.choice(PORTRAITS)}1"].append(Quad(np.ones(3), vertices))
    return quads


@cache
def load_texture(name: str) -> opengl.Texture:
    """Load one of MiniWorld's textures. `Texture.get` takes 0.3 s for each, and does not find the portraits' files."""
    with Image.open(utils.get_file_path("textures", name, "png")) as file:
        pixels = np.asarray(file.convert("RGBA").resize((TEXTURE_SIZE, TEXTURE_SIZE)))[::-1]
    image = pyglet.image.ImageData(TEXTURE_SIZE, TEXTURE_SIZE, "RGBA", pixels.tobytes())
    with mock.patch("pyglet.image.load", lambda _: image):
        return opengl.Texture(opengl.Texture.load(name), name)


class Walls(entity.Entity):
    """All walls of a maze, as one static entity."""

    is_static = True

    def __init__(self, quads: dict[str, list[Quad]]) -> None:
        super().__init__()
        self.textured_quads = [(load_texture(name), texture_quads) for name, texture_quads in quads.items()]

    def render(self) -> None:
        gl.glDisable(gl.GL_LIGHTING)
        for texture, quads in self.textured_quads:
            texture.bind()
            gl.glBegin(gl.GL_QUADS)
            for tint, vertices in quads:
                gl.glColor3f(*tint)
                for texture_coordinates, vertex in zip(UNIT_SQUARE.tolist(), vertices.tolist(), strict=True):
                    gl.glTexCoord2f(*texture_coordinates)
                    gl.glVertex3f(*vertex)
            gl.glEnd()
        gl.glEnable(gl.GL_LIGHTING)

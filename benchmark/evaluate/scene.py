"""Reads a picture and a position from any environment. Training needs neither, so each may be absent or unusual."""

import warnings
from typing import Any

import numpy as np
from PIL import Image
lazy from vizdoom import GameVariable

PICTURE_SIZE = 400  # pixels
MAX_TILE_SIZE = 24  # MiniGrid draws each kind of tile pixel by pixel in Python


def has_engine(base_env: object, package_name: str) -> bool:
    """`adareg_benchmark.envs` is not imported for this, since it would replace a format 1 script's tasks."""
    return any(base.__module__.partition(".")[0] == package_name for base in type(base_env).__mro__)


def get_grid_size(base_env: Any) -> tuple[int, int] | None:
    return (base_env.width, base_env.height) if has_engine(base_env, "minigrid") else None


def get_position(base_env: Any) -> tuple[float, float] | None:
    """Return the agent's two horizontal coordinates, or None if the environment has no such numbers."""
    try:
        if has_engine(base_env, "miniworld"):
            position = base_env.agent.pos[::2]  # axis 1 is the height
        elif has_engine(base_env, "vizdoom"):
            position = [base_env.game.get_game_variable(GameVariable.POSITION_X)]
            position.append(base_env.game.get_game_variable(GameVariable.POSITION_Y))
        else:
            position = base_env.agent_pos
        coordinates = np.array(position, float)
    except Exception:  # a user's attribute can have any type, and a property can raise anything
        return None
    if coordinates.ndim != 1 or len(coordinates) < 2 or not np.isfinite(coordinates).all():
        return None
    return float(coordinates[0]), float(coordinates[1])


def render_picture(base_env: Any) -> Image.Image | None:
    """Return a picture of at most PICTURE_SIZE a side, or None if the environment cannot render one."""
    try:
        if grid_size := get_grid_size(base_env):
            pixels = base_env.get_frame(tile_size=min(MAX_TILE_SIZE, max(4, PICTURE_SIZE // max(grid_size))))
        elif "rgb_array" in base_env.metadata["render_modes"]:
            pixels = render_array(base_env)
        else:
            return None
        picture = convert_to_image(pixels)
        picture.thumbnail((PICTURE_SIZE, PICTURE_SIZE), Image.Resampling.BOX)
        return picture
    except Exception:  # training never calls this code, so it may be broken or lack a dependency
        return None


def render_array(base_env: Any) -> Any:
    """Select the mode only for this call. `gym.make` cannot select it, since a constructor need not accept it."""
    render_mode = base_env.render_mode
    try:
        if render_mode != "rgb_array":
            base_env.render_mode = "rgb_array"
        with warnings.catch_warnings(action="ignore"):
            return base_env.render()
    finally:
        if base_env.render_mode != render_mode:
            base_env.render_mode = render_mode


def convert_to_image(pixels: Any) -> Image.Image:
    """Accept grey, RGB or RGBA pixels, as numbers from 0 to 255 or floats from 0 to 1."""
    array = np.asarray(pixels)
    if array.dtype.kind in "fb" and array.max() <= 1:
        array = 255 * array
    if array.shape[2:] == (1,):
        array = array[..., 0]
    return Image.fromarray(array.clip(0, 255).astype(np.uint8)).convert("RGB")


def describe_spaces(envs: Any) -> str:
    return f"{envs.family} frames of shape {tuple(envs.frame_shape)} and {envs.num_actions} actions"

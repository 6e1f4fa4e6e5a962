"""Sets MiniWorld up to render small frames quickly, with no display. Each workaround is commented where it is made."""

import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any
lazy from unittest import mock

lazy import pyglet
lazy from miniworld import miniworld, opengl

from .imports import find_module_spec
lazy from .miniworld_display_list import assign_display_list

SYSTEM_PACKAGES_FILE = Path(__file__).with_name("system-packages.txt")
FRAME_SIZE_PARAMETERS = ("obs_width", "obs_height")

active_frame_size: ContextVar[int | None] = ContextVar("active_frame_size", default=None)
constructor_lock = threading.RLock()


class MiniWorldStartError(RuntimeError):
    """MiniWorld, or a system library that it loads, is missing or broken."""


@contextmanager
def wrap_start_errors() -> Iterator[None]:
    try:
        yield
    except MiniWorldStartError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        packages = " ".join(SYSTEM_PACKAGES_FILE.read_text().split())
        remedy = f"`pip install miniworld`, and on Debian or Ubuntu `apt install {packages}`"
        raise MiniWorldStartError(f"MiniWorld cannot start ({cause}). It needs {remedy}.") from error


def start_miniworld() -> None:
    """Import and patch MiniWorld. Call this before importing `miniworld` outside `configure_miniworld`."""
    with wrap_start_errors():
        configure_opengl()
        import_module("miniworld")
        patch_miniworld()


@contextmanager
def configure_miniworld(frame_size: int | None = None) -> Iterator[None]:
    """Set up MiniWorld if this block imports it, and every MiniWorld environment that this block constructs.

    The outermost `frame_size` applies. With None, MiniWorld is only prepared for import.
    """
    if sys.modules.get("miniworld"):
        patch_miniworld()
    finder = MiniWorldFinder()
    sys.meta_path.insert(0, finder)
    try:
        with active_frame_size.set(active_frame_size.get() or frame_size):
            yield
    finally:
        sys.meta_path.remove(finder)


class MiniWorldFinder:
    """An import hook. Importing MiniWorld opens a window, and any user module or factory function may import it."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name in ("pyglet.gl", "pyglet.window") and not os.environ.get("DISPLAY"):
            configure_opengl()  # a subclass with its own OpenGL calls may import these before MiniWorld
        if name != "miniworld":
            return None
        spec = find_module_spec(name, MiniWorldFinder)
        if spec and spec.origin:
            spec.loader = MiniWorldLoader(name, spec.origin)
        return spec


class MiniWorldLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with wrap_start_errors():
            configure_opengl()
            super().exec_module(module)
            patch_miniworld()


def configure_opengl() -> None:
    """Apply the settings that take effect only before OpenGL is loaded."""
    if "pyglet.gl" in sys.modules:
        return
    os.environ.setdefault("LP_NUM_THREADS", "0")  # Mesa's rasteriser threads slow small frames down
    with suppress(ImportError):
        import_module("triton")  # torch's GPU build imports triton late, and its LLVM crashes if Mesa's is loaded first
    pyglet.options.update(debug_gl=False, headless=sys.platform == "linux")


@cache
def patch_miniworld() -> None:
    opengl.get_file_path = cache(opengl.get_file_path)  # saves a third of a reset's time
    miniworld.MiniWorldEnv.__init__ = wrap_constructor(miniworld.MiniWorldEnv.__init__)


@cache
def get_shared_window(thread: threading.Thread) -> Any:
    """Return the hidden window of `thread`. An OpenGL context can be current in only one thread."""
    with wrap_start_errors():
        return pyglet.window.Window(width=1, height=1, visible=False)


def accepts_frame_size(env_class: type) -> bool:
    """A class that cannot be given a frame size may assume MiniWorld's 80×60, so it keeps that size."""
    parameters = inspect.signature(env_class).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def wrap_constructor(constructor: Callable[..., None]) -> Callable[..., None]:
    """Wrap `MiniWorldEnv.__init__`. Outside `configure_miniworld(frame_size)`, the wrapper changes nothing."""

    @wraps(constructor)
    def construct(env: Any, *args: Any, **kwargs: Any) -> None:
        frame_size = active_frame_size.get()
        if frame_size is None:
            return constructor(env, *args, **kwargs)
        if accepts_frame_size(type(env)):
            given_arguments = inspect.signature(constructor).bind(env, *args, **kwargs).arguments
            kwargs |= {name: frame_size for name in FRAME_SIZE_PARAMETERS if name not in given_arguments}
        with constructor_lock:
            window = get_shared_window(threading.current_thread())
            window.switch_to()
            assign_display_list(env)
            with wrap_start_errors():
                import_module("pyglet.font")  # loads FreeType, which the text label of MiniWorldEnv needs
            with (
                # A window for each environment is never freed, and every step would switch the OpenGL context.
                mock.patch("pyglet.window.Window", lambda **_: window),
                # Without gl_info the check for multisampling fails, which doubles the frame rate and prints a notice.
                mock.patch.object(opengl, "gl_info", None),
                mock.patch.object(opengl, "print", lambda *_: None, create=True),
            ):
                return constructor(env, *args, **kwargs)

    return construct

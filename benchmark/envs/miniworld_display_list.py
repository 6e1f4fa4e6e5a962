"""Gives each MiniWorld environment its own OpenGL display list.

MiniWorld compiles every environment's walls into display list 1, so two environments in one process render each
other's walls. While an environment's rendering methods run, calls on list 1 are redirected to that environment's list.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from pyglet import gl

MINIWORLD_LIST_ID = 1
RENDERING_METHODS = ("_render_static", "_render_world")

active_list_id: ContextVar[int] = ContextVar("active_list_id", default=MINIWORLD_LIST_ID)


def call_with_active_list(gl_function: Callable[..., None], list_id: int, *args: int) -> None:
    gl_function(active_list_id.get() if list_id == MINIWORLD_LIST_ID else list_id, *args)


REDIRECTED_FUNCTIONS = {
    name: partial(call_with_active_list, getattr(gl, name)) for name in ("glNewList", "glCallList", "glDeleteLists")
}


def call_rendering_method(env: Any, method_name: str, list_id: int, /, *args: Any, **kwargs: Any) -> Any:
    with active_list_id.set(list_id):
        return getattr(type(env), method_name)(env, *args, **kwargs)


def assign_display_list(env: Any) -> None:
    """Redirect the rendering methods of `env`, including a subclass's overrides that name list 1 themselves."""
    list_id = gl.glGenLists(2) + 1  # the second of two ids is never MINIWORLD_LIST_ID
    namespaces = [vars(gl)]
    for method_name in RENDERING_METHODS:
        setattr(env, method_name, partial(call_rendering_method, env, method_name, list_id))
        namespaces += [getattr(vars(base).get(method_name), "__globals__", {}) for base in type(env).__mro__]
    for namespace in namespaces:
        namespace.update({name: function for name, function in REDIRECTED_FUNCTIONS.items() if name in namespace})

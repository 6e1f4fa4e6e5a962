"""Tasks and accelerators for the training scripts. Import this package as `adareg_benchmark.envs` only.

Importing it registers MiniWorld-MazeS4-v0 and TCMaze-{Train,1,2,3}-v0, and loads no engine.
"""

from .engines import get_engine_name
from .observations import adapt_observations
from .registration import make_env, register_tasks
from .vector import make_vector_env

__all__ = ["adapt_observations", "get_engine_name", "make_env", "make_vector_env"]

register_tasks()

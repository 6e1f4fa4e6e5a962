"""The worker pool: runs ViZDoom and MiniWorld in child processes, so that a hung or killed engine is an exception."""

from .vector_env import WorkerPool

__all__ = ["WorkerPool"]

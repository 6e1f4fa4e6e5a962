"""A fast vector environment for stock MiniGrid and BabyAI tasks, with the same episodes as SyncVectorEnv."""

from .stock import supports
from .vector import BatchedMiniGrid

__all__ = ["BatchedMiniGrid", "supports"]

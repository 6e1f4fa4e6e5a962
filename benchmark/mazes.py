"""Registers the maze variants: --env-id benchmark.mazes:TCMaze-2-NoisyTV-v0, or benchmark.mazes:TCMaze-2-Goal-v0."""

from adareg_benchmark.envs.registration import register_maze_variants

register_maze_variants()

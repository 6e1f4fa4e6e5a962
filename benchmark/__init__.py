"""The benchmark harness: runs grids of scripts, tasks and seeds, and reports on them."""

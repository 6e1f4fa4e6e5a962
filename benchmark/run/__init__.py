"""The `run` command: studies, their jobs, and the local and Slurm launchers."""

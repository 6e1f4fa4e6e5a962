"""The `report` command: loading runs, statistics, curves and tables."""

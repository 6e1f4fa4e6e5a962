"""The `speed` command. See docs/speed.md."""

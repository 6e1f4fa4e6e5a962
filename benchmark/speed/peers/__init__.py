"""Drivers for the published packages that `speed` compares the scripts with. See docs/speed.md."""

"""Variants that only a study needs. Each changes one thing in a script, and takes that script's flags."""

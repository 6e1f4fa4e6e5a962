"""The `evaluate`, `watch` and `migrate` commands."""

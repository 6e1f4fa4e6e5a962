"""The papers' claims, and our verdicts on them. See docs/replication.md."""

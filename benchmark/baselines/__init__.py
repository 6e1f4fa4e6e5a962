"""The agents that the temporal-correlation memory is compared with. See docs/baselines.md."""

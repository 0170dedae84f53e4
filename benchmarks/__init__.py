"""rlserve beside its baselines. docs/performance.md has the methods and the figures."""

"""rlserve beside its baselines. docs/reference/benchmarks.md has the methods and the figures."""

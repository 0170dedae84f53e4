"""A training run's folder."""

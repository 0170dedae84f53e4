"""Running adapters on a model."""

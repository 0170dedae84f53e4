"""Reading the adapter out of a trainer's model."""

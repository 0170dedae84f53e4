"""A version's weights as one value, and how they are read from a trainer and packed."""

"""Which rows run next, and how many at once."""

"""The live page at /: what it remembers, its routes, and its files in `static/`."""

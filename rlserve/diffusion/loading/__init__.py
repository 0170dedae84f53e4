"""A checkpoint's files, its identity, and the memory that it takes."""

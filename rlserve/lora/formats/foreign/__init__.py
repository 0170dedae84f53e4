"""The names and conventions of other trainers' single files."""

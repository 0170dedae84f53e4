"""The trainer's side: scoring, and one training loop with a file for each algorithm."""

"""The trainer's side: scoring and a compact GRPO loop."""

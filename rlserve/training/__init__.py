"""The trainer's side: scoring, rewards and a compact GRPO loop."""

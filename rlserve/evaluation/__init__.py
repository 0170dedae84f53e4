"""Images for a list of prompts from several adapters, side by side."""

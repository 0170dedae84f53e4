"""The routes that take weights, and those that give them back."""

"""Weights on their way to the service and back: publishing, rollback and download."""

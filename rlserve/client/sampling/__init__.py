"""Sampling that takes several requests."""

"""Whole tensors, which replace a denoiser's own: full weights, and what an adapter trains beside its branches."""

"""A version's weights as one value, and their way from a trainer's model or files into a denoiser."""

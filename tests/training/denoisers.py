"""A trainer's denoisers for the parity tests, and the options of their rollouts."""

import torch

from tests.loading import load_denoiser

OPTIONS = {"n": 2, "seed": 0, "steps": 3, "max_sequence_length": 8, "guidance_scale": 1, "window": [1]}


def denoiser(sd3, seed=None):
    """With a seed, other weights than the checkpoint's."""
    model = load_denoiser(str(sd3), torch.float32)
    return model if seed is None else nudge(model, "", 0.02, seed)


def nudge(model, part, size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if part in name:
            parameter.data = parameter.data + size * torch.randn(parameter.shape, generator=generator)
    return model

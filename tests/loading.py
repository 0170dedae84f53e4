"""A model's parts as a replica loads them, for tests and benchmarks that play the trainer."""

import torch

from rlserve.config import ServeConfig
from rlserve.diffusion.models import load_for_replica, open_model


def load_family(model, dtype, device, revision=None, variant=None):
    config = ServeConfig(model=model, revision=revision, variant=variant)
    return load_for_replica(config, dtype, torch.device(device), asleep=False)


def load_denoiser(model, dtype, revision=None, variant=None, *, name=None):
    """Frozen, in eval mode and on the CPU. `name` chooses among several, and the default is the first."""
    with open_model(model, revision, variant) as checkpoint:
        return checkpoint.network(name or checkpoint.denoiser, dtype, "cpu")


def load_denoisers(model, dtype):
    """By the pipeline's names for them."""
    with open_model(model) as checkpoint:
        return {name: checkpoint.network(name, dtype, "cpu") for name in checkpoint.denoisers}

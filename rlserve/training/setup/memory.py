"""What one rank holds to train full weights, from the model's configs alone. Activations aren't counted."""

from collections.abc import Collection

import torch

from rlserve import devices
from rlserve.config import GiB
from rlserve.diffusion.loading.checkpoint import Checkpoint
from rlserve.diffusion.loading.memory import weigh
from rlserve.diffusion.models import loading_quietly
from rlserve.errors import ConfigError
from rlserve.training.algorithms import ALGORITHMS
from rlserve.training.config import TrainConfig
from rlserve.training.setup.model import dtype_of


def full_weights_bytes(
    model: str,
    dtype: torch.dtype,
    revision: str | None = None,
    trained: Collection[str] | None = None,
    averages: Collection[str] = (),
    reference: bool = False,
) -> dict[str, int]:
    """By what they are for. `trained` names denoisers, by default all."""
    weights = weigh(model, dtype, revision)
    with loading_quietly(model):
        pipeline = Checkpoint(model, revision).meta_pipeline()
    values = sum(each.numel() for name in trained or weights.denoisers for each in getattr(pipeline, name).parameters())
    float32, narrow = values * torch.float32.itemsize, dtype != torch.float32
    sizes = {
        **{name: weights.components[name] for name in weights.denoisers},
        "master weights": float32 * narrow,
        "gradients": float32,
        "optimiser state": 2 * float32,
        "reference": values * dtype.itemsize * reference,
        # While an average takes the model's place, it is there in the model's dtype too.
        "averages": float32 * len(averages) + values * dtype.itemsize * (narrow and bool(averages)),
    }
    return {name: size for name, size in sizes.items() if size}


def check_memory(config: TrainConfig, device: torch.device) -> str:
    """Refuses full weights that can't fit the GPU, and otherwise gives the estimate in words."""
    algorithm = ALGORITHMS[config.algorithm]
    copies = algorithm.average_names(config), algorithm.needs_reference(config)
    dtype = getattr(torch, dtype_of(config))
    sizes = full_weights_bytes(config.model, dtype, config.revision, config.denoisers, *copies)
    parts = ", ".join(f"{name} {size / GiB:.2f}" for name, size in sizes.items())
    estimate = f"each rank holds {sum(sizes.values()) / GiB:.2f} GiB before activations ({parts})"
    if (room := devices.total_bytes(device)) and sum(sizes.values()) > room:
        advice = "Train an adapter, or shard the weights with a trainer such as verl-omni"
        raise ConfigError(f"full: {estimate}, and its GPU has {room / GiB:.1f} GiB. {advice}", "full")
    return f"Full weights: {estimate}"

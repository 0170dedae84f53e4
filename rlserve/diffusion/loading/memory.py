"""How many bytes a model's weights take once loaded, from its configs alone. Activations aren't counted."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import nn

from rlserve.diffusion.loading.checkpoint import cast_as_loaded
from rlserve.diffusion.loading.offload import check_offload, offloaded_blocks, swaps_denoisers
from rlserve.diffusion.models import open_model


@dataclass(frozen=True)
class WeightBytes:
    components: dict[str, int]  # bytes, by the pipeline's name for each
    denoisers: list[str]
    on_device: dict[str, int]  # the most bytes of each that are on the device at once, under `offload`
    quantised: dict[str, bool]  # for each quantised one, whether its format is known; if not, it counts in full


def weigh(model: str, dtype: torch.dtype, revision: str | None = None, offload: Collection[str] = ()) -> WeightBytes:
    """No weights are read or downloaded."""
    with open_model(model, revision) as checkpoint:
        check_offload(checkpoint, offload)
        pipeline = checkpoint.meta_pipeline()
        networks = {name: getattr(pipeline, name) for name in checkpoint.networks}
        if "safety_checker" in networks:  # a replica loads it, but the meta pipeline has none
            networks["safety_checker"] = checkpoint.meta_network("safety_checker")
        for name, network in networks.items():
            cast_as_loaded(network, checkpoint.dtype_of(name, dtype))
        checkpoint.family(pipeline)  # a family may cast a component again, as SDXL's does with a float16 VAE
    packed = {name: each.layer_bytes(networks[name]) for name, each in checkpoint.quantisation.items()}
    sizes = {}
    on_device = {}
    for name, network in networks.items():
        layers = packed.get(name) or {}
        sizes[name] = _bytes(network, layers)
        blocks = [_bytes(block, layers) for block in offloaded_blocks(name, network, offload)]
        on_device[name] = sizes[name] - sum(blocks) + max(blocks, default=0)
    if swaps_denoisers(offload):
        on_device[min(reversed(checkpoint.denoisers), key=sizes.__getitem__)] = 0
    return WeightBytes(sizes, checkpoint.denoisers, on_device, {name: packed[name] is not None for name in packed})


def _bytes(module: nn.Module, packed: dict[nn.Linear, int]) -> int:
    # Tied weights count once, since `parameters` gives them once.
    plain = sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
    quantised = [layer for layer in module.modules() if isinstance(layer, nn.Linear) and layer in packed]
    return plain + sum(packed[layer] - layer.weight.nbytes for layer in quantised)

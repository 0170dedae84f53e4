"""How many bytes a model's weights take once loaded, from its configs alone. Activations aren't counted."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import diffusers
import torch
from torch import nn

from rlserve.diffusion.models import _Checkpoint, _loading
from rlserve.lora.table import TEXT_ENCODERS, LayerTable


@dataclass(frozen=True)
class WeightBytes:
    components: dict[str, int]  # bytes, by the pipeline's name for each
    denoiser: str

    def replica(self, adapter_bytes: int = 0) -> dict[str, int]:
        """With one version of an adapter."""
        return self.components | ({"adapter": adapter_bytes} if adapter_bytes else {})

    def trainer(self, adapter_values: int) -> dict[str, int]:
        """One rank of `rlserve train`: the denoiser, a float32 adapter, its gradients and AdamW's two moments."""
        adapter = adapter_values * torch.float32.itemsize
        return {
            self.denoiser: self.components[self.denoiser],
            "adapter": adapter,
            "gradients": adapter,
            "optimiser state": 2 * adapter,
        }


def weigh(model: str, dtype: torch.dtype, revision: str | None = None) -> WeightBytes:
    """No weights are read or downloaded."""
    with _loading(model):
        checkpoint = _Checkpoint(model, revision)
        pipeline = checkpoint.skeleton()
        networks = {name: getattr(pipeline, name) for name in checkpoint.networks}
        if "safety_checker" in networks:  # a replica loads it, but the skeleton has none
            cls = checkpoint._class("safety_checker")
            with torch.device("meta"):
                networks["safety_checker"] = cls(cls.config_class.from_pretrained(checkpoint.folder / "safety_checker"))
        for network in networks.values():
            _cast_as_loaded(network, dtype)
        checkpoint.family(pipeline)  # a family may cast a component again, as SDXL's does with a float16 VAE
    return WeightBytes({name: _bytes(network) for name, network in networks.items()}, checkpoint.denoiser)


def lora_values(table: LayerTable, rank: int, targets: Sequence[str]) -> int:
    """The values in A and B of a new adapter on the denoiser's layers whose names end in `targets`."""
    endings = tuple(f".{target}" for target in targets)
    shapes = [
        shape
        for name, shape in table.layers.items()
        if f".{name}".endswith(endings) and name.partition(".")[0] not in TEXT_ENCODERS
    ]
    return sum(rank * (outputs + math.prod(inputs)) for outputs, *inputs in shapes)


def _cast_as_loaded(network: nn.Module, dtype: torch.dtype) -> None:
    """`from_pretrained` casts only what a checkpoint stores."""
    for name, tensor in network.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(torch.float32 if _stays_float32(network, name, dtype) else dtype)


def _stays_float32(network: nn.Module, name: str, dtype: torch.dtype) -> bool:
    """A model's class names such layers. diffusers always spares them, and transformers mostly in float16 alone."""

    def listed(attribute: str) -> list[str]:
        return list(getattr(network, attribute) or ())

    if isinstance(network, diffusers.ModelMixin):
        return any(part in name.split(".") for part in listed("_keep_in_fp32_modules"))
    parts = listed("_keep_in_fp32_modules_strict")
    if dtype == torch.float16:
        parts += listed("_keep_in_fp32_modules")
    return any(part in name for part in parts)


def _bytes(network: nn.Module) -> int:
    """Tied weights count once, since `parameters` gives them once."""
    return sum(tensor.nbytes for tensor in (*network.parameters(), *network.buffers()))

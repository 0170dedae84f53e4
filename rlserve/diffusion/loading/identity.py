"""Telling models apart, though their names and shapes are the same."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from safetensors import safe_open
from torch import nn

_INTEGERS = {2: torch.int16, 4: torch.int32}  # by the bytes in a float


@dataclass(frozen=True)
class ModelIdentity:
    """What a replica loads. The digests decide; the rest says where it came from."""

    model: str
    revision: str | None
    variant: str | None
    weights: str  # of every network's tensors as they are stored
    configs: str  # of the other files: configs, the scheduler, tokenizers

    def __str__(self) -> str:
        revision = f" at revision {self.revision}" if self.revision else ""
        variant = f", variant {self.variant}" if self.variant else ""
        return f"{self.model}{revision}{variant} (weights {self.weights[:8]}, configs {self.configs[:8]})"


def weights_digest(networks: Mapping[str, Iterable[Path]]) -> str:
    """The same for the same tensors, wherever the files lie and however they are sharded."""
    tensors = []
    for network, files in networks.items():
        for path in files:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (it isn't iterable)
                    raw = file.get_tensor(key).flatten().view(torch.uint8)
                    tensors.append((network, key, xxhash.xxh3_128_hexdigest(raw.numpy().data)))
    return xxhash.xxh3_128_hexdigest(repr(sorted(tensors)).encode())


def base_checksum(denoiser: nn.Module, dtype: str) -> str:
    """`COUNT:SUM`: how many base weights a live denoiser has, and the sum of their bits once cast to `dtype`.

    A sum needs no copy off the device, and is the same whatever wraps or renames the layers. Two checksums can be
    compared if their counts are equal. Every rank of an FSDP2 model must call this.
    """
    count = total = 0
    for name, parameter in denoiser.named_parameters():
        if "lora_" not in name:
            values = parameter.detach()
            if hasattr(values, "full_tensor"):
                values = values.full_tensor()
            values = values.to(getattr(torch, dtype))
            count += values.numel()
            total += int(values.view(_INTEGERS[values.itemsize]).sum(dtype=torch.int64))
    return f"{count}:{total:x}"

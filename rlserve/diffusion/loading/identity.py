"""What a replica and its trainer must have in common: the same weights, and kernels that round alike.

Names and shapes can't tell two models apart, so weights are compared by digests and checksums.
"""

import functools
import importlib.metadata
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import safe_open
from torch import nn

from rlserve import devices
from rlserve.diffusion.loading.quantised import stored_tensors, weight_count

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by the bytes in a value
_SUMMED_AT_ONCE = 1 << 19  # torch first copies what it sums into 64-bit integers
_LIBRARIES = (
    "torch",
    "diffusers",
    "triton",
    "nvidia-cutlass-dsl",  # torch 2.13 takes RMSNorm from it, if it and the next one are installed
    "apache-tvm-ffi",
    "bitsandbytes",
    "torchao",
)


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
            with safe_open(path, "pt", backend="pread") as file:  # mapped, all of it would count as the process's
                for key in file.keys():  # noqa: SIM118 (it isn't iterable)
                    raw = file.get_tensor(key).flatten().view(torch.uint8)
                    tensors.append((network, key, xxhash.xxh3_128_hexdigest(raw.numpy().data)))
    return xxhash.xxh3_128_hexdigest(repr(sorted(tensors)).encode())


def base_checksum(denoiser: nn.Module | Mapping[str, nn.Module], dtype: str, skip: Set[Any] = frozenset()) -> str:
    """`COUNT:SUM`: how many base weights the live denoisers have, and the sum of their bits once cast to `dtype`.

    Layers that Wan keeps in float32 count in float32, so a copy with every layer cast has another sum.
    A quantised weight counts as its packed values and scales.
    A sum needs no copy off the device, and is the same whatever wraps or renames the layers. Two checksums can be
    compared if their counts are equal. Every rank of an FSDP2 model must call this.
    Ranks that each `skip` the parameters which others count get terms for `add_checksums`.
    """
    model = nn.ModuleDict(denoiser) if isinstance(denoiser, Mapping) else denoiser
    float32_layers = _float32_layers(model)
    count = 0
    sums: Counter[bool] = Counter()  # by whether they are the second denoiser's
    parameter: Any  # FSDP2 and the quantisers have tensor classes of their own
    for name, parameter in model.named_parameters():
        path = name.split(".")
        if parameter in skip:
            sums["transformer_2" in path] += 0  # so that the other denoiser keeps its place
        elif "lora_" not in name and ".modules_to_save." not in name:  # PEFT keeps the base's as `original_module`
            weight = parameter.detach().full_tensor() if hasattr(parameter, "full_tensor") else parameter
            cast = getattr(torch, dtype) if float32_layers.isdisjoint(path) else torch.float32
            count += weight_count(weight)
            sums["transformer_2" in path] += sum(_sum_of_bits(tensor.data, cast) for tensor in stored_tensors(weight))
    # The second denoiser's sum counts twice. Otherwise swapping the two denoisers would go unnoticed.
    total = sum(place * sums[key] for place, key in enumerate(sorted(sums), start=1))
    return f"{count}:{total:x}"


def add_checksums(terms: Iterable[str]) -> str:
    counts, totals = zip(*(term.split(":") for term in terms), strict=True)
    return f"{sum(map(int, counts))}:{sum(int(total, 16) for total in totals):x}"


def describe_kernels(device: torch.device) -> dict[str, str]:
    """The device's model and the libraries' versions, as `Batch.kernels` holds them."""
    return {"device": devices.model_name(device)} | {name: _version(name) for name in _LIBRARIES}


def _sum_of_bits(values: torch.Tensor, dtype: torch.dtype) -> int:
    chunks = values.flatten().split(_SUMMED_AT_ONCE)
    cast = (chunk.to(dtype) if chunk.is_floating_point() else chunk for chunk in chunks)
    bits = (chunk.view(_INTEGERS[chunk.itemsize]) for chunk in cast)
    # NumPy sums without a wider copy, which would leave holes in the host's heap.
    return int(sum(each.numpy().sum(dtype="int64") if each.is_cpu else each.sum(dtype=torch.int64) for each in bits))


def _float32_layers(model: nn.Module) -> set[str]:
    """The names that diffusers never casts when it loads Wan, whatever wraps it.

    A few pipelines without a family have such layers too, but saved evaluations hold their sums with every layer cast.
    """
    classes: set[Any] = {cls for module in model.modules() for cls in type(module).__mro__}
    return {name for cls in classes if cls.__name__ == "WanTransformer3DModel" for name in cls._keep_in_fp32_modules}


@functools.cache
def _version(library: str) -> str:
    if library == "torch":
        return str(torch.__version__)  # which also names its CUDA build
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"

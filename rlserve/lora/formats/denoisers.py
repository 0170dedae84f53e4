"""Adapters for a pipeline with two denoisers. Their layers have the same names and shapes, so a source must say which
one it is for: on the other, it would bind all the same.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from rlserve.errors import AdapterError
from rlserve.weights.keys import SECOND_DENOISER, SECOND_PREFIX, component
from rlserve.weights.value import Adapter, LayerSpec, listing

NAMES = ("transformer", SECOND_DENOISER)
# The key in the metadata of rlserve's files that says whose the layers without a prefix are.
METADATA_KEY = "rlserve_denoiser"
FIRST, SECOND = "first", "second"

BY_NAME = '{"transformer": ..., "transformer_2": ...}'


def is_by_denoiser(source: Any) -> bool:
    """Whether it is {"transformer": ..., "transformer_2": ...} or a part of that, rather than a state dict."""
    if not isinstance(source, Mapping) or not any(name in source for name in NAMES):
        return False
    if others := [str(key) for key in source if key not in NAMES]:
        raise AdapterError(f"adapters by denoiser are {BY_NAME}, without {listing(others)}")
    return True


def are_named(layers: Mapping[str, str], origin: str) -> bool:
    """Whether a source's keys tell the denoisers apart. `layers` has a key for each canonical name."""
    keys = [key for name, key in layers.items() if not component(name)]
    if not keys or any(component(name) == SECOND_PREFIX for name in layers):
        return True
    # Keys that were taken from a module with both denoisers still have PEFT's own prefix inside the attribute's.
    from_a_module = origin == "model" or (origin == "state dict" and all(".base_model." in key for key in keys))
    return from_a_module and all(NAMES[0] in key.split(".") for key in keys)


def unnamed_error(origin: str) -> AdapterError:
    message = (
        f"the pipeline has two denoisers, and this {origin} doesn't say which one it is for: pass it in a dict, "
        f"{BY_NAME}, with either key or both"
    )
    if origin in ("file", "upload"):
        message += (
            f"; or write a file that says it: rlserve export FILE OUT --model MODEL --denoiser {SECOND_DENOISER} "
            "(low noise), or --denoiser transformer (high noise)"
        )
    if origin != "model":
        message += ". Keys that begin with `transformer.` don't say it, since diffusers saves both under those"
    return AdapterError(message, "denoiser")


def in_second(name: str) -> str:
    """A canonical name, moved from the first denoiser to the second."""
    return name if component(name) else SECOND_PREFIX + name


def denoisers_of(layers: Iterable[LayerSpec]) -> list[str]:
    found = {component(layer.name) for layer in layers}
    return [name for name in NAMES if component(f"{name}.") in found]


def combine(parts: Mapping[str, Adapter]) -> tuple[dict[str, torch.Tensor], dict[str, float]]:
    """The tensors by key, and the scales by layer, of adapters that are each for the denoiser of that name."""
    tensors: dict[str, torch.Tensor] = {}
    scales: dict[str, float] = {}
    for denoiser, part in parts.items():
        held = denoisers_of(part.manifest)
        if SECOND_DENOISER in held and held != [denoiser]:
            raise AdapterError(f"the adapter given for {denoiser} says that it is for {' and '.join(held)}")
        for layer in part.manifest:
            name = in_second(layer.name) if denoiser == SECOND_DENOISER else layer.name
            if name in scales:
                raise AdapterError(f"the adapters of both denoisers adapt {name}")
            scales[name] = layer.scale
            tensors |= {f"{name}.{end}": part.tensor(spec) for end, spec in layer.named().items()}
    return tensors, scales


def combine_whole(parts: Mapping[str, Adapter]) -> dict[str, torch.Tensor]:
    """Their whole tensors, by canonical name."""
    tensors = {}
    for denoiser, part in parts.items():
        for own, tensor in part.whole.tensors() if part.whole else ():
            name = in_second(own) if denoiser == SECOND_DENOISER else own
            if name in tensors:
                raise AdapterError(f"the adapters of both denoisers replace {name}")
            tensors[name] = tensor
    return tensors

"""Writing an adapter as the folder that PEFT and vLLM open, and that reads back to the same digest."""

import functools
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rlserve.errors import AdapterError
from rlserve.lora.adapter import DENOISER_KEY, FIRST, Adapter
from rlserve.weights.keys import SECOND_PREFIX, component, exact_entry
from rlserve.weights.tensor_file import file_header
from rlserve.weights.value import EXTRA_TENSORS, LayerSpec, Layout, Weights, lay_out, single_precision

WEIGHTS_NAME = "adapter_model.safetensors"
CONFIG_NAME = "adapter_config.json"


def write_peft(adapter: Weights, folder: str | os.PathLike[str]) -> None:
    """Writes an adapter as a PEFT folder, which it creates. Flushing its files to disk is left to the caller."""
    pieces, config = _contents(adapter)
    Path(folder).mkdir(parents=True, exist_ok=True)
    with Path(folder, WEIGHTS_NAME).open("wb") as file:
        file.writelines(pieces)
    Path(folder, CONFIG_NAME).write_bytes(config)


def peft_files(adapter: Weights) -> tuple[bytes, bytes]:
    """The contents of the weights file and of the config file."""
    pieces, config = _contents(adapter)
    return b"".join(pieces), config


def lora_config(layers: Mapping[str, LayerSpec], by_ending: bool = False) -> dict[str, Any]:
    """The fields of a LoraConfig that gives each of these module paths its layer's rank and scale.

    PEFT matches plain names by their endings, so FLUX's `proj_out` would also select every block's. The config matches
    entire paths instead, unless `by_ending` asks for that.
    """
    sizes = {re.escape(path): (layer.rank, alpha_of(layer)) for path, layer in layers.items()}
    rank, alpha = Counter(sizes.values()).most_common(1)[0][0]
    anchor = "" if by_ending else "^"
    return {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": list(layers) if by_ending else "|".join(sizes),
        "rank_pattern": {anchor + path: own for path, (own, _) in sizes.items() if own != rank},
        "alpha_pattern": {anchor + path: own for path, (_, own) in sizes.items() if own != alpha},
        "use_rslora": False,
        **{option: getattr(next(iter(layers.values())), role) is not None for option, role in EXTRA_TENSORS.items()},
        "bias": "none",
        "lora_dropout": 0.0,
        "inference_mode": True,
    }


def alpha_of(layer: LayerSpec) -> float:
    """An alpha with alpha / rank == scale: an integer if possible, and at worst equal in single precision."""
    product = layer.scale * layer.rank
    exact = (alpha for alpha in (round(product), product) if alpha / layer.rank == layer.scale)
    return next(exact, single_precision(layer.scale) * layer.rank)


def _contents(adapter: Weights) -> tuple[list[bytes | memoryview], bytes]:
    """The weights file in pieces, and the config file."""
    if adapter.branches is None:
        raise AdapterError("full weights are no adapter, and can't be written as a PEFT folder")
    unnamed = isinstance(adapter, Adapter) and adapter.unnamed
    if adapter.whole is None:
        header, config = _header_and_config(adapter.layers, unnamed)
        return [header, adapter.branches.buffer.numpy().data], config
    # PEFT loads whatever else the file holds into the model, if the keys are those of the wrapped model.
    adapted = {layer.name for layer in adapter.layers}
    sources = {key: (spec, adapter.branches.buffer) for key, spec in _branch_specs(adapter.layers)}
    for bucket in adapter.whole.buckets():
        for name, spec in bucket.spec.layout:
            layer, _, own = name.rpartition(".")
            sources[f"{layer}.base_layer.{own}" if layer in adapted else name] = spec, bucket.buffer
    layout = lay_out(sorted((key, spec.dtype, spec.shape) for key, (spec, _) in sources.items()))
    ordered = (sources[key] for key, _ in layout)
    pieces = [buffer[spec.offset : spec.end].numpy().data for spec, buffer in ordered]
    return [_header(layout, unnamed), *pieces], _config_file(adapter.layers, adapter.whole.shapes)


@functools.lru_cache(maxsize=8)  # a policy's versions all have the same layers
def _header_and_config(layers: tuple[LayerSpec, ...], unnamed: bool) -> tuple[bytes, bytes]:
    return _header(_branch_specs(layers), unnamed), _config_file(layers)


def _branch_specs(layers: tuple[LayerSpec, ...]) -> Layout:
    return tuple((f"{layer.name}.{suffix}", spec) for layer in layers for suffix, spec in layer.named().items())


def _header(layout: Layout, unnamed: bool) -> bytes:
    metadata = {"format": "pt"} | ({} if unnamed else {DENOISER_KEY: FIRST})
    return file_header(((f"base_model.model.{key}", spec) for key, spec in layout), metadata)


def _config_file(layers: tuple[LayerSpec, ...], whole_names: Collection[str] = ()) -> bytes:
    second = {layer.name: layer for layer in layers if component(layer.name) == SECOND_PREFIX}
    config = lora_config({layer.name: layer for layer in layers if layer.name not in second} or second)
    if second:  # options of its own, since the first denoiser's patterns would match its layers too
        config |= {SECOND_PREFIX + option: value for option, value in lora_config(second).items()}
    for option, role in EXTRA_TENSORS.items():
        flags = {component(layer.name): getattr(layer, role) is not None for layer in layers}
        config[option] = flags.get("", config[option])
        config |= {prefix + option: own for prefix, own in flags.items() if own != config[option]}
    if whole_names:
        config["modules_to_save"] = [exact_entry(sorted(whole_names))]
    return json.dumps(config, indent=2).encode() + b"\n"

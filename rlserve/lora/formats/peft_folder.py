"""Writing an adapter as the folder that PEFT and vLLM open, and that reads back to the same digest."""

import functools
import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlserve.errors import AdapterError
from rlserve.lora.formats.denoisers import FIRST, METADATA_KEY
from rlserve.lora.formats.tensor_file import DTYPE_CODES
from rlserve.lora.formats.whole_keys import exact_entry
from rlserve.weights.keys import SECOND_PREFIX, component
from rlserve.weights.value import EXTRA_TENSORS, Adapter, LayerSpec, Layout, lay_out, single_precision

WEIGHTS_NAME = "adapter_model.safetensors"
CONFIG_NAME = "adapter_config.json"


def write_peft(adapter: Adapter, folder: str | os.PathLike[str], over_spare: bool = False) -> None:
    """Write both files, creating the folder. Flushing them to disk is left to the caller.

    `over_spare` writes into the weights file that is there, which keeps its blocks and its pages in the cache.
    """
    pieces, config = _contents(adapter)
    Path(folder).mkdir(parents=True, exist_ok=True)
    with Path(folder, WEIGHTS_NAME).open("r+b" if over_spare else "wb") as file:
        file.writelines(pieces)
        file.truncate()
    Path(folder, CONFIG_NAME).write_bytes(config)


def peft_files(adapter: Adapter) -> tuple[bytes, bytes]:
    """The contents of the weights file and of the config file."""
    pieces, config = _contents(adapter)
    return b"".join(pieces), config


def _contents(adapter: Adapter) -> tuple[list[bytes | memoryview], bytes]:
    """The weights file in pieces, and the config file."""
    if adapter.is_full:
        raise AdapterError("full weights are no adapter, and can't be written as a PEFT folder")
    if adapter.whole is None:
        header, config = _header_and_config(adapter.manifest, adapter.unnamed)
        return [header, adapter.buffer.numpy().data], config
    # PEFT loads whatever else the file holds into the model, if the keys are those of the wrapped model.
    adapted = {layer.name for layer in adapter.manifest}
    sources = {key: (spec, adapter.buffer) for key, spec in _branch_specs(adapter.manifest)}
    for bucket in adapter.whole.buckets():
        for name, spec in bucket.spec.layout:
            layer, _, own = name.rpartition(".")
            sources[f"{layer}.base_layer.{own}" if layer in adapted else name] = spec, bucket.buffer
    layout = lay_out((key, spec.dtype, spec.shape) for key, (spec, _) in sources.items())
    ordered = (sources[key] for key, _ in layout)
    pieces = [buffer[spec.offset : spec.offset + spec.nbytes].numpy().data for spec, buffer in ordered]
    options = _config(adapter.manifest) | {"modules_to_save": [exact_entry(sorted(adapter.whole.shapes))]}
    return [_header(layout, adapter.unnamed), *pieces], _as_json(options)


@functools.lru_cache(maxsize=8)
def _header_and_config(manifest: tuple[LayerSpec, ...], unnamed: bool) -> tuple[bytes, bytes]:
    return _header(_branch_specs(manifest), unnamed), _as_json(_config(manifest))


def _branch_specs(manifest: tuple[LayerSpec, ...]) -> Layout:
    return tuple((f"{layer.name}.{suffix}", spec) for layer in manifest for suffix, spec in layer.named().items())


def _header(layout: Layout, unnamed: bool) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"} | ({} if unnamed else {METADATA_KEY: FIRST})}
    for key, spec in layout:
        header[f"base_model.model.{key}"] = {
            "dtype": DTYPE_CODES[spec.dtype],
            "shape": spec.shape,
            "data_offsets": (spec.offset, spec.offset + spec.nbytes),
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _as_json(config: dict[str, Any]) -> bytes:
    return json.dumps(config, indent=2).encode() + b"\n"


def _config(manifest: tuple[LayerSpec, ...]) -> dict[str, Any]:
    layers = {layer.name: layer for layer in manifest}
    second = {name: layer for name, layer in layers.items() if component(name) == SECOND_PREFIX}
    config = lora_config({name: layer for name, layer in layers.items() if name not in second} or layers)
    if second:  # options of its own, since the first denoiser's patterns would match its layers too
        config |= {SECOND_PREFIX + option: value for option, value in lora_config(second).items()}
    for option, role in EXTRA_TENSORS.items():
        flags = {component(layer.name): getattr(layer, role) is not None for layer in manifest}
        config[option] = flags.get("", config[option])
        config |= {prefix + option: own for prefix, own in flags.items() if own != config[option]}
    return config


def lora_config(layers: Mapping[str, LayerSpec], by_ending: bool = False) -> dict[str, Any]:
    """The fields of a LoraConfig that gives each of these module paths its layer's rank and scale.

    PEFT matches plain names by their endings, so FLUX's `proj_out` would also select every block's. The config matches
    whole paths instead, unless `by_ending` asks for that.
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
    """An alpha with alpha / rank == scale: whole if possible, and at worst equal in single precision."""
    product = layer.scale * layer.rank
    exact = (alpha for alpha in (round(product), product) if alpha / layer.rank == layer.scale)
    return next(exact, single_precision(layer.scale) * layer.rank)

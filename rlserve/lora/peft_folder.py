"""Writing an adapter as the folder that PEFT and vLLM open, and that reads back to the same digest."""

from __future__ import annotations

import functools
import json
import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlserve.lora.adapter import single_precision
from rlserve.lora.keys import component
from rlserve.lora.tensor_file import DTYPE_CODES

if TYPE_CHECKING:
    import os

    from rlserve.lora.adapter import Adapter, LayerSpec

WEIGHTS_NAME = "adapter_model.safetensors"
CONFIG_NAME = "adapter_config.json"
_SUFFIXES = ("lora_A.weight", "lora_B.weight", "lora_magnitude_vector")


def write_peft(adapter: Adapter, folder: str | os.PathLike[str], over_spare: bool = False) -> None:
    """Write both files, creating the folder. Flushing them to disk is left to the caller.

    `over_spare` writes into the weights file that is there, which keeps its blocks and its pages in the cache.
    """
    header, config = _describe(adapter.manifest)
    Path(folder).mkdir(parents=True, exist_ok=True)
    with Path(folder, WEIGHTS_NAME).open("r+b" if over_spare else "wb") as file:
        file.write(header)
        file.write(adapter.buffer.numpy().data)
        file.truncate()
    Path(folder, CONFIG_NAME).write_bytes(config)


def peft_files(adapter: Adapter) -> tuple[bytes, bytes]:
    """The contents of the weights file and of the config file."""
    header, config = _describe(adapter.manifest)
    return b"".join((header, adapter.buffer.numpy().data)), config


@functools.lru_cache(maxsize=8)
def _describe(manifest: tuple[LayerSpec, ...]) -> tuple[bytes, bytes]:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    for layer in manifest:
        for suffix, spec in zip(_SUFFIXES, layer.tensors, strict=False):
            header[f"base_model.model.{layer.name}.{suffix}"] = {
                "dtype": DTYPE_CODES[spec.dtype],
                "shape": spec.shape,
                "data_offsets": (spec.offset, spec.offset + spec.nbytes),
            }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, json.dumps(_config(manifest), indent=2).encode() + b"\n"


def _config(manifest: tuple[LayerSpec, ...]) -> dict[str, Any]:
    layers = {re.escape(layer.name): (layer.rank, _alpha(layer)) for layer in manifest}
    rank, alpha = Counter(layers.values()).most_common(1)[0][0]
    dora = {component(layer.name): layer.magnitude is not None for layer in manifest}
    use_dora = dora.get("", manifest[0].magnitude is not None)
    return {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        # PEFT matches a list by endings, so FLUX's `proj_out` would also select every block's. An expression is exact.
        "target_modules": "|".join(layers),
        "rank_pattern": {f"^{name}": own for name, (own, _) in layers.items() if own != rank},
        "alpha_pattern": {f"^{name}": own for name, (_, own) in layers.items() if own != alpha},
        "use_rslora": False,
        "use_dora": use_dora,
        **{f"{prefix}use_dora": own for prefix, own in dora.items() if own != use_dora},
        "bias": "none",
        "lora_dropout": 0.0,
        "inference_mode": True,
    }


def _alpha(layer: LayerSpec) -> float:
    """The plainest alpha that gives the scale back; the last choice always does, in single precision."""
    product = layer.scale * layer.rank
    exact = (alpha for alpha in (round(product), product) if alpha / layer.rank == layer.scale)
    return next(exact, single_precision(layer.scale) * layer.rank)

"""The full weights of a trainer's model."""

from typing import Any

from rlserve.errors import AdapterError
from rlserve.lora.formats.live.parts import NO_ADAPTER, ModelPart, find_parts, refuse_offloaded
from rlserve.lora.keys import DENOISER_PREFIXES
from rlserve.lora.tensors import listing


def model_tensors(model: Any, ignore_adapters: bool = False) -> dict[str, Any]:
    """Tensors or shards, under keys that begin with their denoiser's name if the model says which it is."""
    adapter_name = NO_ADAPTER if ignore_adapters else None
    # What was written to gathered copies, as by merging an adapter, isn't in the shards yet.
    parts = find_parts(model, adapter_name, summoned=True, reshard=False)
    if not ignore_adapters:
        _require_merged(parts)
    if not any(layer.merged_adapters for part in parts.values() for layer in part.layers.values()):
        parts = find_parts(model, adapter_name, summoned=True)
    tensors = {
        (prefix or ("transformer." if part.is_named else "")) + name: tensor
        for prefix, part in parts.items()
        if prefix in DENOISER_PREFIXES
        for name, tensor in part.tensors.items()
    }
    refuse_offloaded(model, tensors)
    return tensors


def _require_merged(parts: dict[str, ModelPart]) -> None:
    for prefix, part in parts.items():
        if part.layers and prefix not in DENOISER_PREFIXES:
            raise AdapterError(
                f"{prefix[:-1]} has an adapter, which full weights would leave out: they are only the denoiser's. "
                "Pass the denoiser alone, and publish that adapter under a name of its own"
            )
        merged = {name for layer in part.layers.values() for name in layer.merged_adapters}
        unmerged = {
            name
            for layer in part.layers.values()
            for name in _adapters_on(layer) - set(layer.merged_adapters)
            if name in layer.active_adapters or not merged
        }
        if unmerged:
            raise AdapterError(
                f"the model's adapter {listing(sorted(unmerged))} isn't merged, so full weights would leave it out. "
                "Merge it first, with merge_adapter() or fuse_lora(); or publish the adapter, without full=True",
                "full",
            )


def _adapters_on(layer: Any) -> set[str]:
    return {name for attribute in layer.adapter_layer_names for name in getattr(layer, attribute, ())}

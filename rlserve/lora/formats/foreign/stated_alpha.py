"""What a safetensors file's metadata says about its adapter's strength."""

from collections.abc import Collection, Mapping
from typing import Any

from rlserve.errors import AdapterError


def config_in_metadata(metadata: Mapping[str, Any], keys: Collection[str]) -> tuple[Any, tuple[str, ...]]:
    """A config, or None, and notes for the user. A layer's own `.alpha` tensor takes precedence over the metadata."""
    if "lora_adapter_metadata" in metadata:
        return metadata["lora_adapter_metadata"], ()
    if any(key.endswith(".alpha") for key in keys):
        return None, ()
    if (alpha := _number(metadata.get("lora_alpha"))) is not None:
        return {"lora_alpha": alpha}, (f"alpha {alpha:g} is the lora_alpha of the file's metadata",)
    alpha = _number(metadata.get("ss_network_alpha"))
    rank = _number(metadata.get("ss_network_dim"))
    if alpha is None or alpha == rank:
        return None, ()
    if not any(".lora_down." in key for key in keys):
        # Converters from kohya's layout multiply alpha into the weights, and copy the metadata as it is.
        return None, (f"ss_network_alpha {alpha:g} is not applied again, as in diffusers and ComfyUI",)
    # kohya always saves `.alpha` tensors, so another tool has removed them, with or without applying them.
    raise AdapterError(
        f"the file has no alpha tensors, and its metadata's ss_network_alpha {alpha:g} may or may not be in the "
        f'weights already. Pass config, or put an adapter_config.json beside it: {{"lora_alpha": {alpha:g}}} applies '
        "that alpha, and a lora_alpha equal to the rank gives scale 1, as diffusers does",
        "config",
    )


def _number(text: Any) -> float | None:
    try:
        return float(text)
    except (TypeError, ValueError, OverflowError):  # kohya writes "None"
        return None

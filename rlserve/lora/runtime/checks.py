"""Whether a model can run an adapter. The publisher and the workers both ask here, so they can't disagree."""

import math
from collections.abc import Sequence

import torch

from rlserve.errors import AdapterError, InvalidRequestError, TooLargeError
from rlserve.lora.adapter import Adapter
from rlserve.lora.runtime.replacing import check_parts, weights_key, whole_parts
from rlserve.lora.runtime.staging import staged_bytes
from rlserve.lora.table import LayerTable
from rlserve.lora.tensors import listing


def check_adapter(
    adapter: Adapter,
    table: LayerTable,
    lora_dtype: torch.dtype | None,
    slot_rank: int | None,
    max_device_bytes: int | None,
) -> None:
    """Refuses an adapter that could never be activated under these settings."""
    table.check(adapter)
    widest = max(adapter.manifest, key=lambda layer: layer.rank, default=None)
    if slot_rank is not None and widest is not None and widest.rank > slot_rank:
        raise AdapterError(
            f"{widest.name} has rank {widest.rank}, but the compiled model has room for {slot_rank}: "
            "raise max_lora_rank",
            "max_lora_rank",
        )
    if max_device_bytes is not None and (size := staged_bytes(adapter.manifest, lora_dtype)) > max_device_bytes:
        raise TooLargeError(
            f"the adapter takes {size} bytes on the device, and the budget for adapters is {max_device_bytes}: "
            "raise max_device_lora_bytes, or use a lower rank or a narrower lora_dtype"
        )
    if lora_dtype == torch.float16:
        _check_float16_range(adapter)
    if adapter.whole is not None and not adapter.is_full:  # full weights come in the model's dtypes
        narrowed = (pair for pair in adapter.whole.tensors() if table.tensors.tensors[pair[0]].dtype == "float16")
        if names := [name for name, tensor in narrowed if _overflows_float16(tensor)]:
            raise AdapterError(f"{listing(names)} would overflow in the model's float16: serve bfloat16 or float32")


def check_stacks(rows: Sequence[Sequence[tuple[Adapter, float]]]) -> None:
    """Refuses stacks that no model could run in one batch."""
    for row in rows:
        for _, scale in row:
            check_scale(scale)
    parts = [whole_parts(adapter for adapter, _ in row) for row in rows]
    check_parts(parts[0])
    if len(set(map(weights_key, parts))) > 1:
        raise InvalidRequestError("the samples of a batch must all have the same whole tensors")


def check_scale(scale: float) -> None:
    if not math.isfinite(scale):
        raise InvalidRequestError(f"an adapter's scale must be finite, not {scale}", "scale")


def _check_float16_range(adapter: Adapter) -> None:
    layers = (layer for layer in adapter.manifest if any(_overflows_float16(adapter.tensor(x)) for x in layer.tensors))
    if names := [layer.name for layer in layers]:
        raise AdapterError(f"{listing(names)} would overflow in the lora_dtype float16: use bfloat16 or float32")


def _overflows_float16(tensor: torch.Tensor) -> bool:
    if tensor.dtype == torch.float16 or not tensor.numel():
        return False
    return any(abs(float(end)) > torch.finfo(torch.float16).max for end in tensor.aminmax())

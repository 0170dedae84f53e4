"""Whether a model can run an adapter. The publisher and the workers both ask here, so they can't disagree."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from rlserve.errors import AdapterError, TooLargeError
from rlserve.lora.adapter import DTYPES, listing
from rlserve.lora.runtime.slots import check_rank
from rlserve.lora.runtime.staging import staged_bytes

if TYPE_CHECKING:
    from rlserve.lora.adapter import Adapter, TensorSpec
    from rlserve.lora.table import LayerTable


def check_adapter(
    adapter: Adapter,
    table: LayerTable,
    lora_dtype: torch.dtype | None,
    slot_rank: int | None,
    max_device_bytes: int | None,
) -> None:
    """Refuses an adapter that could never be activated under these settings."""
    table.check(adapter)
    if slot_rank is not None:
        check_rank(adapter, slot_rank)
    if max_device_bytes is not None and (size := staged_bytes(adapter.manifest, lora_dtype)) > max_device_bytes:
        raise TooLargeError(
            f"the adapter takes {size} bytes on the device, and the budget for adapters is {max_device_bytes}: "
            "raise max_device_lora_bytes, or use a lower rank or a narrower lora_dtype"
        )
    if lora_dtype == torch.float16:
        _check_float16_range(adapter)


def _check_float16_range(adapter: Adapter) -> None:
    largest = torch.finfo(torch.float16).max

    def overflows(spec: TensorSpec) -> bool:
        if DTYPES[spec.dtype] == torch.float16:
            return False
        return any(abs(float(bound)) > largest for bound in torch.aminmax(adapter.tensor(spec)))

    if names := [layer.name for layer in adapter.manifest if any(map(overflows, layer.tensors))]:
        raise AdapterError(f"{listing(names)} would overflow in the lora_dtype float16: use bfloat16 or float32")

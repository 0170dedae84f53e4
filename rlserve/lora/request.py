"""vLLM's way to ask for an adapter."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlserve.errors import InvalidRequestError
from rlserve.lora.formats.read import read_adapter

if TYPE_CHECKING:
    from rlserve.lora.adapter import Adapter
    from rlserve.lora.table import LayerTable


@dataclass(frozen=True)
class LoRARequest:
    """Has the fields of vLLM's class, and may carry the adapter itself in place of a path."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False
    adapter: Adapter | None = None

    def __post_init__(self) -> None:
        if self.lora_int_id < 1:
            raise InvalidRequestError(f"lora_int_id must be at least 1, not {self.lora_int_id}", "lora_int_id")
        if not self.lora_path and self.adapter is None:
            raise InvalidRequestError("a LoRARequest needs a lora_path or an adapter", "lora_path")


def adapter_of(request: Any, table: LayerTable | None = None) -> Adapter:
    """The adapter behind our request, vLLM's, or verl's subclass with `lora_tensors` and `peft_config`."""
    carried, tensors = getattr(request, "adapter", None), getattr(request, "lora_tensors", None)
    config = getattr(request, "peft_config", None)
    if carried is not None:
        adapter = read_adapter(carried, config=config, table=table)
    elif tensors is not None:
        adapter = read_adapter(tensors, config=config, table=table)
    elif getattr(request, "lora_path", None):
        adapter = read_adapter(request.lora_path, config=config, table=table)
    else:
        raise InvalidRequestError(f"expected a LoRARequest with a lora_path, not {type(request).__name__}", "lora_path")
    adapter.check_finite()
    return adapter

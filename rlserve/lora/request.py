"""vLLM's way to ask for an adapter."""

from dataclasses import dataclass
from typing import Any

from rlserve.errors import InvalidRequestError
from rlserve.lora.adapter import Adapter
from rlserve.lora.formats import read_adapter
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
    in_memory = (getattr(request, name, None) for name in ("adapter", "lora_tensors"))
    source = next((each for each in in_memory if each is not None), getattr(request, "lora_path", None) or None)
    if source is None:
        raise InvalidRequestError(f"expected a LoRARequest with a lora_path, not {type(request).__name__}", "lora_path")
    adapter = read_adapter(source, config=getattr(request, "peft_config", None), table=table)
    adapter.check_finite()
    return adapter

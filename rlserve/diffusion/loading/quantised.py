"""Networks that were saved quantised, with torchao or bitsandbytes. Neither is imported here."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

QUANTISERS = ("bitsandbytes", "torchao")  # each is a `quant_method`, a package and an extra of rlserve
_BLOCK = 64  # weights that share a scale in bitsandbytes' 4-bit formats


@dataclass(frozen=True)
class Quantisation:
    method: str
    config: dict[str, Any]

    @classmethod
    def read(cls, config_file: Path) -> "Quantisation | None":
        config = json.loads(config_file.read_text()).get("quantization_config")
        return cls(config.get("quant_method", "bitsandbytes"), config) if config else None  # old ones name no method

    def layer_bytes(self, network: Any) -> dict[nn.Linear, int] | None:
        """About how much each quantised layer's weight takes, with its scales. None for an unknown format."""
        if (per_weight := self._bytes_per_weight()) is None:
            return None
        skipped = self.config.get("llm_int8_skip_modules") or self.config.get("modules_to_not_convert") or ["lm_head"]
        skipped = [*skipped, *(network._keep_in_fp32_modules or ())]
        row_scale = 4 if per_weight == 1 else 0  # 8-bit formats have a float32 scale for each row
        return {
            layer: round(layer.out_features * (layer.in_features * per_weight + row_scale))
            for name, layer in network.named_modules()
            if isinstance(layer, nn.Linear) and not any(f"{part}." in f"{name}." for part in skipped)
        }

    def _bytes_per_weight(self) -> float | None:
        if self.method == "bitsandbytes":
            if not self.config.get("load_in_4bit"):
                return 1
            return 1 / 2 + (1 if self.config.get("bnb_4bit_use_double_quant") else 4) / _BLOCK
        if self.method == "torchao" and isinstance(kinds := self.config.get("quant_type"), dict):
            kind = kinds.get("default", {})
            if bits := re.search(r"([48])Weight", kind.get("_type", "")):  # as in Int8WeightOnlyConfig
                group = kind.get("_data", {}).get("group_size")
                return int(bits[1]) / 8 + (4 / group if group else 0)
        return None


def stored_tensors(weight: Any) -> list[Tensor]:
    """The ordinary tensors that hold a weight: itself, or a quantised one's packed values and scales."""
    if type(weight).__module__.startswith("torchao."):
        return [inner for name in weight.__tensor_flatten__()[0] for inner in stored_tensors(getattr(weight, name))]
    if (state := getattr(weight, "quant_state", None)) is not None:  # bitsandbytes, in 4 bits
        return [weight, state.absmax]
    return [weight]


def weight_count(weight: Any) -> int:
    """How many values a weight stands for, however they are packed."""
    state = getattr(weight, "quant_state", None)
    return int((weight if state is None else state).shape.numel())


def couples_samples(network: nn.Module) -> bool:
    """bitsandbytes' 8-bit layers pick their outlier columns over the whole batch, so each sample changes the others."""
    return any(type(layer).__name__ == "Linear8bitLt" for layer in network.modules())


def move(module: nn.Module, device: torch.device | str) -> None:
    """`module.to(device)`, also where diffusers' override of it declines, and for what bitsandbytes keeps aside."""
    nn.Module.to(module, device)
    layer: Any
    for layer in module.modules():
        if type(layer).__name__ == "Linear8bitLt":
            # It refers to its weight a second time, which would keep the old copy alive. The first pass hands that
            # reference and the scales from `weight` to `state`.
            for holder in (layer.weight, layer.state):
                if getattr(holder, "CB", None) is not None:
                    holder.CB = layer.weight.data
                if getattr(holder, "SCB", None) is not None:
                    holder.SCB = holder.SCB.to(device)

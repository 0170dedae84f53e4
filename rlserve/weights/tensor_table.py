"""The tensors of a model's denoisers, as plain data: enough to validate whole tensors without the weights."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from rlserve.errors import AdapterError, listing
from rlserve.weights.keys import SECOND_PREFIX, canonical_name
from rlserve.weights.value import dtype_name

QUANTISED = "the service's denoiser is quantised, so its tensors can't be replaced: serve the plain checkpoint"


class BaseTensor(NamedTuple):
    dtype: str  # as the model holds it
    shape: tuple[int, ...]
    keeps_float32: bool = False  # diffusers never casts it


def denoiser_tensors(denoisers: Mapping[str, nn.Module]) -> dict[str, torch.Tensor]:
    """The parameters and saved buffers, by canonical name. `denoisers` is by the prefix of their tensors' names."""
    found = {}
    for prefix, denoiser in denoisers.items():
        for path, module in denoiser.named_modules():
            for key, tensor in (module._parameters | module._buffers).items():
                if tensor is not None and key not in module._non_persistent_buffers_set:
                    found[canonical_name(f"{prefix}{path}.{key}" if path else prefix + key)] = tensor
    return found


@dataclass(frozen=True, eq=False)
class TensorTable:
    """The floating-point tensors by canonical name, in the model's order."""

    tensors: Mapping[str, BaseTensor]
    integers: tuple[str, ...] = ()  # saved tensors that nobody trains; they always keep the checkpoint's values
    refusal: str | None = None  # why this model's tensors can't be replaced
    obsolete: tuple[str, ...] = ()  # patterns of the keys that diffusers ignores in older checkpoints

    @classmethod
    def of(cls, denoisers: Mapping[str, nn.Module]) -> TensorTable:
        tensors, integers = {}, []
        obsolete: list[str] = []
        for prefix, denoiser in denoisers.items():
            obsolete += getattr(denoiser, "_keys_to_ignore_on_load_unexpected", None) or ()
            float32 = set(getattr(denoiser, "_keep_in_fp32_modules", None) or ())
            for name, tensor in denoiser_tensors({prefix: denoiser}).items():
                if tensor.is_floating_point():
                    kept = not float32.isdisjoint(name.split("."))
                    tensors[name] = BaseTensor(dtype_name(tensor.dtype), tuple(tensor.shape), kept)
                else:
                    integers.append(name)
        quantised = any(getattr(denoiser, "is_quantized", False) for denoiser in denoisers.values())
        return cls(tensors, tuple(integers), QUANTISED if quantised else None, tuple(obsolete))

    @property
    def has_second_denoiser(self) -> bool:
        return any(name.startswith(SECOND_PREFIX) for name in self.tensors)

    def ignores(self, name: str) -> bool:
        """Whether full weights may hold this tensor, though it replaces nothing."""
        return name not in self.tensors and (
            name in self.integers or any(re.search(each, name) for each in self.obsolete)
        )

    def cast(self, dtype: str) -> TensorTable:
        """The table of the model once diffusers has loaded it in `dtype`."""
        tensors = {
            name: each._replace(dtype="float32" if each.keeps_float32 else dtype) for name, each in self.tensors.items()
        }
        return replace(self, tensors=tensors)

    def check(self, shapes: Iterable[tuple[str, tuple[int, ...]]]) -> None:
        """Refuses any of these names and shapes that isn't the model's."""
        if self.refusal:
            raise AdapterError(self.refusal)
        bad = [(name, shape) for name, shape in shapes if name not in self.tensors or self.tensors[name].shape != shape]
        if bad:
            more = f"; and {len(bad) - 5} more" if len(bad) > 5 else ""
            reasons = listing((self._explain(*each) for each in bad[:5]), separator="; ")
            raise AdapterError(f"the weights don't fit the model: {reasons}{more}")

    def _explain(self, name: str, shape: tuple[int, ...]) -> str:
        if name in self.tensors:
            return f"{name} is {list(shape)}, but the model's is {list(self.tensors[name].shape)}"
        nearest = difflib.get_close_matches(name[:200], self.tensors, n=1, cutoff=0.8)
        return f"{name} is no tensor of the denoiser" + (f" (nearest: {nearest[0]})" if nearest else "")

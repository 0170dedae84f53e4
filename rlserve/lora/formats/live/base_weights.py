"""Refusing a model whose base weights are being trained too: its adapter alone would give another policy.

The service's weights aren't at hand to compare with, so the evidence is the trainer's own:

- A few weights require grad in a base that is otherwise frozen. Somebody unfroze them to train them.
- In a base that was never frozen, an optimiser has been updating a weight, or its values differ from the last read's.

`Tensor._version` is no evidence: loading a checkpoint raises it, and a write through `.data` doesn't.
"""

import gc
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from rlserve.errors import AdapterError
from rlserve.lora.keys import canonical_name
from rlserve.lora.tensors import listing

_SAMPLED = 64  # about as many values of each weight; an optimiser's step moves nearly all of them
# A cast or another sharding changes the values that we see, so each dtype and shape has samples of its own.
_Samples = dict[tuple[str, torch.dtype, tuple[int, ...]], bytes]
_first_samples: weakref.WeakKeyDictionary[nn.Module, _Samples] = weakref.WeakKeyDictionary()


class BaseWeights:
    """The parameters of one denoiser or text encoder, other than its adapters'."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._frozen = 0
        self._trainable: dict[str, torch.Tensor] = {}

    def add(self, module: nn.Module, path: str) -> None:
        """Record the module's own parameters, without its children's."""
        for name, weight in module._parameters.items():
            if weight is None:
                continue
            if not weight.requires_grad:
                self._frozen += 1
            elif name != "_flat_param":
                self._trainable[path + name] = weight
            elif held := [inner for inner in weight._fqns if "lora_" not in inner]:  # type: ignore[attr-defined]
                self._trainable[path + held[0]] = weight  # FSDP trains all that is in a flat parameter, or nothing

    def check(self) -> None:
        if not self._trainable:
            return
        if len(self._trainable) <= self._frozen:
            raise _refusal(list(self._trainable), "require grad while the rest of the base model is frozen")
        if self._root not in _first_samples and (stepped := _in_optimizers(self._trainable)):
            raise _refusal(stepped, "are being updated by an optimiser")
        first = _first_samples.setdefault(self._root, {})
        samples = _sample(self._trainable)
        if changed := [key[0] for key, values in samples.items() if first.setdefault(key, values) != values]:
            raise _refusal(changed, "have changed since this model's adapter was first read")


def _refusal(paths: list[str], evidence: str) -> AdapterError:
    names = listing(canonical_name(path).replace(".base_layer.", ".") for path in paths)
    return AdapterError(
        f"base weights {evidence}: {names}. Only the adapter is published, so the service would sample from another "
        "model. Keep them as the checkpoint has them, with requires_grad_(False), and train such layers through "
        "target_modules"
    )


def _in_optimizers(weights: Mapping[str, torch.Tensor]) -> list[str]:
    """No tensor refers to its optimiser, so this searches the process. It runs once for a model."""
    stepped = {
        id(weight)
        for optimizer in gc.get_objects()
        if issubclass(type(optimizer), torch.optim.Optimizer)
        for group in getattr(optimizer, "param_groups", ())
        if group.get("lr") != 0
        for weight in group["params"]
        if weight.grad is not None or optimizer.state.get(weight)
    }
    return [path for path, weight in weights.items() if id(weight) in stepped]


def _sample(weights: Mapping[str, torch.Tensor]) -> _Samples:
    """Evenly spaced values of this rank's part of each weight, with one transfer for each device and dtype."""
    groups: dict[Any, dict[Any, torch.Tensor]] = {}
    for path, weight in weights.items():
        local = getattr(weight, "_local_tensor", weight).data.contiguous()
        if (size := local.numel()) and not local.is_meta:
            step = size // _SAMPLED | 1  # odd, so that it doesn't stay in one column
            spaced = local.as_strided((size // step,), (step,))
            groups.setdefault((local.device, local.dtype), {})[path, local.dtype, tuple(local.shape)] = spaced
    samples = {}
    for group in groups.values():
        data = torch.cat(list(group.values())).cpu().view(torch.uint8).numpy().tobytes()
        start = 0
        for key, spaced in group.items():
            samples[key] = data[start : start + spaced.nbytes]
            start += spaced.nbytes
    return samples

"""Keeps a trainer's rounding from depending on where its weights lie in memory.

diffusers leaves CPU weights mapped from their file, at any address, and the CPU's matrix-vector product sums in
another order there than on the aligned copy that a replica holds.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter, functional
from torch.overrides import TorchFunctionMode

_ALIGNMENT = 64  # of torch's own CPU allocations
_PRODUCTS = (functional.linear, functional.conv1d, functional.conv2d, functional.conv3d)


def aligned_weights(model: Any) -> contextlib.AbstractContextManager[Any]:
    """Inside it, products read an aligned copy of any weight that needs one. The model isn't changed."""
    needed = isinstance(model, torch.nn.Module) and any(map(_misaligned, model.parameters()))
    return _Aligning() if needed else contextlib.nullcontext()


def _misaligned(value: Any) -> bool:
    # A subclass, such as a sharded tensor, has no address of its own.
    return type(value) in (Tensor, Parameter) and value.is_cpu and value.data_ptr() % _ALIGNMENT != 0


class _Aligning(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS:
            args = [args[0], *(value.clone() if _misaligned(value) else value for value in args[1:])]
        return func(*args, **(kwargs or {}))

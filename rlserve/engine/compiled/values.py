"""A denoiser's arguments and results: tensors inside any nesting of lists, dicts and objects."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

PLAIN = (bool, int, float, str, torch.dtype, torch.device, type(None))


def shape_of(value: Any) -> tuple[Any, ...]:
    """All of a value but what its tensors hold. Equal for arguments that make a model run the same kernels."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, PLAIN):
        return type(value), value
    return type(value), tuple((name, shape_of(part)) for name, part in _parts(value))


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif not isinstance(value, PLAIN):
        for _, part in _parts(value):
            yield from tensors_in(part)


def same_bits(first: Any, second: Any) -> bool:
    """Stricter than `torch.equal`, which takes -0 for 0 and compares across dtypes. It waits for the device."""
    ours, theirs = list(tensors_in(first)), list(tensors_in(second))
    return len(ours) == len(theirs) and all(
        (one.shape, one.dtype) == (other.shape, other.dtype) and torch.equal(_bytes(one), _bytes(other))
        for one, other in zip(ours, theirs, strict=True)
    )


def is_finite(value: Any) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors_in(value))


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _parts(value: Any) -> Iterator[tuple[Hashable, Any]]:
    if isinstance(value, list | tuple):
        return enumerate(value)
    return iter((value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).items())

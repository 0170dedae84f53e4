"""Tensors that lie in a flat buffer of bytes."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from rlserve.errors import AdapterError

DTYPES = {"float64": torch.float64, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class TensorSpec(NamedTuple):
    """One tensor of the buffer. `offset` is in bytes."""

    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def view(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer[self.offset : self.offset + self.nbytes].view(DTYPES[self.dtype]).view(self.shape)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_finite(tensor: torch.Tensor) -> bool:
    # NaN propagates through aminmax, which is some fifty times faster than isfinite().all().
    return not tensor.numel() or all(math.isfinite(bound) for bound in torch.aminmax(tensor))


def require_dense(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_meta or tensor.layout != torch.strided:
        state = "on the meta device, as offloaded weights are" if tensor.is_meta else "sparse"
        raise AdapterError(f"{name:.300} is {state}: it can't be copied")


def listing(items: Iterable[str], limit: int = 5, separator: str = ", ") -> str:
    """The first few of many, for a message."""
    found = list(items)
    more = f" and {len(found) - limit} more" if len(found) > limit else ""
    return separator.join(item[:300] for item in found[:limit]) + more

"""Copying a tensor into its bucket, on one thread.

Between operations torch's threads spin, which takes the cores from the sending of the bucket before. And whenever one
of them loses its core, the others wait for it. NumPy has no such threads.
"""

import functools
import math

import numpy as np
import torch

from rlserve.errors import AdapterError
from rlserve.lora.tensors import dtype_name, is_finite

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size; NumPy has no bfloat16


def copy_checked(name: str, tensor: torch.Tensor, target: torch.Tensor) -> None:
    """Refuses a tensor that isn't finite in the dtype of `target`, which is on the host."""
    source = tensor.detach()
    if source.is_cuda:
        # A copy off a GPU would cast on the host, and move float32 master weights at their full size.
        target.copy_(source.to(target.dtype))
    elif type(source) is torch.Tensor and source.is_cpu and source.dtype == target.dtype and source.is_contiguous():
        np.copyto(_bits(target), _bits(source))
    else:
        target.copy_(source)
    if _has_finite_bits(target):
        return
    if is_finite(source):
        raise AdapterError(
            f"{name} would overflow in the service's {dtype_name(target.dtype)}: serve bfloat16 or float32"
        )
    raise AdapterError(f"the weights hold NaN or infinite values in {name}")


def _bits(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(_INTEGERS[tensor.itemsize]).numpy()


def _unsigned(bits: np.ndarray) -> np.ndarray:
    return bits.view(f"u{bits.itemsize}")


@functools.cache
def _infinities(dtype: torch.dtype) -> tuple[int, int]:
    """The bits of infinity as a signed integer, and of minus infinity as an unsigned one."""
    bits = _bits(torch.tensor([math.inf, -math.inf], dtype=dtype, device="cpu"))
    return int(bits[0]), int(_unsigned(bits)[1])


def _has_finite_bits(tensor: torch.Tensor) -> bool:
    """Read as integers, the floats of one sign rise from zero through the finite ones to infinity, and then to NaN."""
    bits = _bits(tensor)
    positive, negative = _infinities(tensor.dtype)
    return bool(bits.max(initial=0) < positive and _unsigned(bits).max(initial=0) < negative)

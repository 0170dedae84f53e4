"""Checking named tensors, and copying them into buckets."""

import fnmatch
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
import torch

from rlserve import devices
from rlserve.errors import AdapterError, listing
from rlserve.weights.keys import SECOND_PREFIX, canonical_name, component
from rlserve.weights.tensor_table import TensorTable
from rlserve.weights.value import (
    DTYPES,
    Bucket,
    Layout,
    WholeTensors,
    dtype_name,
    host_buffer,
    is_finite,
    lay_out,
    layout_bytes,
    require_dense,
    tensor_bytes,
)

BUCKET_BYTES = 64 << 20  # a larger tensor has a bucket to itself
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size; NumPy has no bfloat16
Frozen = bool | Collection[str]  # which tensors may be missing: any, or those with these names, prefixes or wildcards


def pack_full(
    pairs: Iterable[tuple[str, torch.Tensor]], table: TensorTable, frozen: Frozen = False
) -> Iterator[Bucket]:
    """Gives full weights as checked buckets in the service's dtypes, each as soon as its last tensor has come.

    A tensor has been copied before the next is asked for, so the stream may reuse its memory. The model's own order
    keeps one bucket at a time in memory. Unless tensors are missing, any order gives the same buckets.
    """
    table.check(())
    optional = _frozen_names(table, frozen)
    layouts = bucket_layouts((name, each.dtype, each.shape) for name, each in table.tensors.items())
    places = {name: index for index, layout in enumerate(layouts) for name, _ in layout}
    filling: dict[int, _OpenBucket] = {}
    seen: set[str] = set()
    latest = 0
    in_order = True
    for key, tensor in pairs:
        if table.ignores(name := canonical_name(key)):
            continue
        _require_floats(name, tensor)
        table.check([(name, tuple(tensor.shape))])
        if name in seen:
            raise AdapterError(f"the weights hold {name} twice")
        seen.add(name)
        index = places[name]
        in_order = in_order and index >= latest
        if in_order and index > latest and latest in filling and filling[latest].missing <= optional:
            yield filling.pop(latest).close()  # its frozen tensors would have come by now
        latest = index
        if index not in filling:
            filling[index] = _OpenBucket(layouts[index])
        filling[index].add(name, tensor)
        if not filling[index].missing:
            yield filling.pop(index).close()

    if not seen:
        raise AdapterError("the weights hold no tensor")
    if missing := [name for name in table.tensors if name not in seen and name not in optional]:
        raise AdapterError(
            f"{len(missing)} of the denoiser's {len(table.tensors)} tensors are missing: {listing(missing)}. "
            "If they keep the checkpoint's values, name them in frozen=[...], or pass frozen=True",
            "frozen",
        )
    while filling:
        yield filling.popitem()[1].close()


def pack_trained(tensors: Mapping[str, torch.Tensor]) -> WholeTensors:
    """The whole tensors that an adapter carries beside its branches, in the trainer's dtypes."""
    for name, tensor in tensors.items():
        _require_floats(name, tensor)
    layouts = bucket_layouts(
        (name, dtype_name(each.dtype), tuple(each.shape)) for name, each in sorted(tensors.items())
    )
    return WholeTensors.of(_copied(layout, tensors) for layout in layouts)


def bucket_layouts(tensors: Iterable[tuple[str, str, tuple[int, ...]]]) -> list[Layout]:
    """Cuts (name, dtype, shape) into buckets. Values play no part, so an unchanged bucket keeps its digest."""
    runs: list[list[tuple[str, str, tuple[int, ...]]]] = []
    used = 0
    for name, dtype, shape in tensors:
        size = tensor_bytes(dtype, shape)
        # A bucket is stored as one file, and each denoiser has files of its own.
        if not runs or used + size > BUCKET_BYTES or component(name) != component(runs[-1][0][0]):
            runs.append([])
            used = 0
        runs[-1].append((name, dtype, shape))
        used += size
    return [lay_out(sorted(run)) for run in runs]


def least_bytes(table: TensorTable, frozen: Frozen) -> int:
    """The size of the tensors that full weights must have."""
    optional = _frozen_names(table, frozen)
    required = (each for name, each in table.tensors.items() if name not in optional)
    return sum(tensor_bytes(each.dtype, each.shape) for each in required)


class _OpenBucket:
    """A bucket that is being filled. If it is closed with tensors missing, they are left out of its layout."""

    def __init__(self, layout: Layout) -> None:
        self.missing = {name for name, _ in layout}
        self._specs = dict(layout)
        # Buffers of one size can be reused, and new memory costs more than the copy into it.
        size = layout_bytes(layout)
        self._buffer = host_buffer(max(size, BUCKET_BYTES) if size > BUCKET_BYTES // 4 else size)[:size]

    def add(self, name: str, tensor: torch.Tensor) -> None:
        copy_checked(name, tensor, self._specs[name].view(self._buffer))
        self.missing.remove(name)

    def close(self) -> Bucket:
        if not self.missing:
            return Bucket.of(tuple(self._specs.items()), self._buffer)
        given = {name: spec for name, spec in self._specs.items() if name not in self.missing}
        layout = lay_out((name, spec.dtype, spec.shape) for name, spec in given.items())
        return _copied(layout, {name: spec.view(self._buffer) for name, spec in given.items()})


def _copied(layout: Layout, tensors: Mapping[str, torch.Tensor]) -> Bucket:
    buffer = host_buffer(layout_bytes(layout))
    for name, spec in layout:
        spec.view(buffer).copy_(tensors[name].detach())
    return Bucket.of(layout, buffer)


def _require_floats(name: str, tensor: torch.Tensor) -> None:
    require_dense(name, tensor)
    if tensor.dtype not in DTYPES.values():
        raise AdapterError(f"{name:.300} is {dtype_name(tensor.dtype)}; weights are one of {', '.join(DTYPES)}")


def _frozen_names(table: TensorTable, frozen: Frozen) -> set[str]:
    if isinstance(frozen, bool):
        return set(table.tensors) if frozen else set()
    names: set[str] = set()
    for given in [frozen] if isinstance(frozen, str) else frozen:
        if not isinstance(given, str):
            raise AdapterError(f"frozen is True, or names, prefixes and wildcards; not {given!r:.100}", "frozen")
        pattern = canonical_name(f"{given.rstrip('.')}.*").removesuffix("*").rstrip(".")
        if pattern:
            found = {*fnmatch.filter(table.tensors, pattern), *fnmatch.filter(table.tensors, f"{pattern}.*")}
        else:  # "transformer", whose tensors have no prefix
            found = {name for name in table.tensors if not name.startswith(SECOND_PREFIX)}
        if not found:
            raise AdapterError(f"frozen names {given!r:.100}, which matches no tensor of the denoiser", "frozen")
        names |= found
    return names


def copy_checked(name: str, tensor: torch.Tensor, target: torch.Tensor) -> None:
    """Copies a tensor to the host, and refuses it if it isn't finite in the dtype of `target`.

    It uses NumPy where it can, which works on one thread. torch's threads spin between operations, and so would take
    the cores that are sending the previous bucket.
    """
    source = tensor.detach()
    if devices.is_accelerator(source.device):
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


@functools.cache
def _infinities(dtype: torch.dtype) -> np.ndarray:
    return _bits(torch.tensor([math.inf, -math.inf], dtype=dtype, device="cpu"))


def _has_finite_bits(tensor: torch.Tensor) -> bool:
    """Read as integers, the floats of one sign rise from zero through the finite ones to infinity, and then to NaN."""
    bits = _bits(tensor)
    positive, negative = _infinities(tensor.dtype)
    unsigned = f"u{bits.itemsize}"  # as unsigned integers, the negative floats are above all positive ones
    return bool(bits.max(initial=0) < positive and bits.view(unsigned).max(initial=0) < negative.view(unsigned))

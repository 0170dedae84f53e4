"""Checking named tensors, and copying them into buckets."""

import fnmatch
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch

from rlserve import devices
from rlserve.errors import AdapterError, listing
from rlserve.weights.deltas import are_finite, bits
from rlserve.weights.keys import SECOND_PREFIX, canonical_name, component
from rlserve.weights.sharding import Shard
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

T = TypeVar("T")
BUCKET_BYTES = 64 << 20  # a larger tensor has a bucket to itself
Frozen = bool | Collection[str]  # which tensors may be missing: any, or those with these names, prefixes or wildcards


def pack_full(
    pairs: Iterable[tuple[str, torch.Tensor]], table: TensorTable, frozen: Frozen = False
) -> Iterator[Bucket]:
    """Gives full weights as checked buckets in the service's dtypes."""
    buffers: WeakValueDictionary[Layout, torch.Tensor] = WeakValueDictionary()  # what `add` returns keeps each alive

    def add(name: str, tensor: torch.Tensor, layout: Layout) -> tuple[torch.Tensor, torch.Tensor]:
        if (buffer := buffers.get(layout)) is None:
            buffer = buffers[layout] = _new_buffer(layout)
        copy_checked(name, tensor, view := dict(layout)[name].view(buffer))
        return view, buffer

    def close(layout: Layout, added: dict[str, tuple[torch.Tensor, torch.Tensor]]) -> Bucket:
        if layout in buffers:  # otherwise some of its tensors are frozen
            return Bucket.of(layout, buffers[layout])
        return copied(layout, {name: view for name, (view, _) in added.items()})

    return itertools.starmap(close, fill_buckets(pairs, table, frozen, add))


def fill_buckets(
    pairs: Iterable[tuple[str, torch.Tensor | Shard]],
    table: TensorTable,
    frozen: Frozen,
    add: Callable[[str, Any, Layout], T],
) -> Iterator[tuple[Layout, dict[str, T]]]:
    """Checks each tensor's name and shape, and calls `add` with it and its bucket's layout.

    Once a bucket's last tensor has come, this gives the layout of those that came, and what `add` returned for them.
    A tensor is added before the next is asked for, so the stream may reuse its memory. The model's own order keeps one
    bucket at a time open. Unless tensors are missing, any order gives the same buckets.
    """
    table.check(())
    optional = _frozen_names(table, frozen)
    layouts = bucket_layouts((name, each.dtype, each.shape) for name, each in table.tensors.items())
    places = {name: index for index, layout in enumerate(layouts) for name, _ in layout}
    filling: dict[int, dict[str, T]] = {}
    seen: set[str] = set()
    latest = 0
    in_order = True

    def awaited(index: int) -> set[str]:
        return {name for name, _ in layouts[index]} - filling[index].keys()

    def close(index: int) -> tuple[Layout, dict[str, T]]:
        given = ((name, spec.dtype, spec.shape) for name, spec in layouts[index] if name in filling[index])
        return lay_out(given), filling.pop(index)

    for key, tensor in pairs:
        if table.ignores(name := canonical_name(key)):
            continue
        _require_floats(name, tensor.local if isinstance(tensor, Shard) else tensor)
        table.check([(name, tuple(tensor.shape))])
        if name in seen:
            raise AdapterError(f"the weights hold {name} twice")
        seen.add(name)
        index = places[name]
        in_order = in_order and index >= latest
        if in_order and index > latest and latest in filling and awaited(latest) <= optional:
            yield close(latest)  # its frozen tensors would have come by now
        latest = index
        filling.setdefault(index, {})[name] = add(name, tensor, layouts[index])
        if len(filling[index]) == len(layouts[index]):
            yield close(index)

    if not seen:
        raise AdapterError("the weights hold no tensor")
    if missing := [name for name in table.tensors if name not in seen and name not in optional]:
        raise AdapterError(
            f"{len(missing)} of the denoiser's {len(table.tensors)} tensors are missing: {listing(missing)}. "
            "If they keep the checkpoint's values, name them in frozen=[...], or pass frozen=True",
            "frozen",
        )
    yield from map(close, list(filling))


def pack_trained(tensors: Mapping[str, torch.Tensor]) -> WholeTensors:
    """The whole tensors that an adapter carries beside its branches, in the trainer's dtypes."""
    for name, tensor in tensors.items():
        _require_floats(name, tensor)
    layouts = bucket_layouts(
        (name, dtype_name(each.dtype), tuple(each.shape)) for name, each in sorted(tensors.items())
    )
    return WholeTensors.of(copied(layout, tensors) for layout in layouts)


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


def copied(layout: Layout, tensors: Mapping[str, torch.Tensor]) -> Bucket:
    buffer = _new_buffer(layout)
    for name, spec in layout:
        _copy(tensors[name], spec.view(buffer))
    return Bucket.of(layout, buffer)


def _new_buffer(layout: Layout) -> torch.Tensor:
    """Buffers of one size can be reused, and new memory costs more than the copy into it."""
    size = layout_bytes(layout)
    return host_buffer(max(size, BUCKET_BYTES) if size > BUCKET_BYTES // 4 else size)[:size]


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
    """Copies a tensor to the host, and refuses it if it isn't finite in the dtype of `target`."""
    _copy(tensor, target)
    if not are_finite(bits(target).numpy(), target.dtype):
        raise not_finite(name, tensor, target.dtype)


def not_finite(name: str, source: torch.Tensor, dtype: torch.dtype) -> AdapterError:
    if is_finite(source.detach()):
        return AdapterError(f"{name} would overflow in the service's {dtype_name(dtype)}: serve bfloat16 or float32")
    return AdapterError(f"the weights hold NaN or infinite values in {name}")


def _copy(tensor: torch.Tensor, target: torch.Tensor) -> None:
    """Uses NumPy where it can. torch's threads spin between operations, and take the cores that are sending."""
    source = tensor.detach()
    if devices.is_accelerator(source.device):
        # A copy off a GPU would cast on the host, and move float32 master weights at their full size.
        target.copy_(source.to(target.dtype))
    elif type(source) is torch.Tensor and source.is_cpu and source.dtype == target.dtype and source.is_contiguous():
        np.copyto(bits(target).numpy(), bits(source).numpy())
    else:
        target.copy_(source)

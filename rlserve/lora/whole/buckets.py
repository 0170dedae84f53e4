"""Whole tensors travel and are stored in buckets: flat buffers, each known by a digest of its contents."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
import xxhash

from rlserve.errors import AdapterError
from rlserve.lora.tensors import DTYPES, TensorSpec, is_finite, listing

Layout = tuple[tuple[str, TensorSpec], ...]  # tensors by canonical name, in the order of their offsets


def lay_out(tensors: Iterable[tuple[str, str, tuple[int, ...]]]) -> Layout:
    """Places (name, dtype, shape) as a safetensors data section: no gaps, and the widest dtype first."""
    layout = []
    offset = 0
    for name, dtype, shape in sorted(tensors, key=lambda each: (-DTYPES[each[1]].itemsize, each[0])):
        spec = TensorSpec(dtype, tuple(shape), offset)
        layout.append((name, spec))
        offset += spec.nbytes
    return tuple(layout)


def layout_bytes(layout: Layout) -> int:
    return sum(spec.nbytes for _, spec in layout)


class BucketSpec(NamedTuple):
    digest: str
    layout: Layout

    @property
    def nbytes(self) -> int:
        return layout_bytes(self.layout)


class Bucket(NamedTuple):
    """Nobody writes to `buffer`: it may be a view of shared memory."""

    spec: BucketSpec
    buffer: torch.Tensor

    @classmethod
    def of(cls, layout: Layout, buffer: torch.Tensor) -> Bucket:
        state = xxhash.xxh3_128(repr([(name, spec.dtype, *spec.shape) for name, spec in layout]).encode())
        state.update(buffer.numpy().data)
        return cls(BucketSpec(state.hexdigest(), layout), buffer)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, spec.view(self.buffer)) for name, spec in self.spec.layout)

    def check_finite(self) -> None:
        if bad := [name for name, tensor in self.tensors() if not is_finite(tensor)]:
            raise AdapterError(f"the weights hold NaN or infinite values in {listing(bad)}")


@dataclass(frozen=True, eq=False)
class WholeTensors:
    """The tensors that a version replaces. All others keep the checkpoint's values."""

    specs: tuple[BucketSpec, ...]
    full: bool = False  # full weights, as opposed to an adapter's `modules_to_save`, biases or trained base tensors
    # By digest. A publisher of full weights doesn't keep what it has sent, so there this is empty.
    buffers: Mapping[str, torch.Tensor] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, buckets: Iterable[Bucket], full: bool = False) -> WholeTensors:
        found = list(buckets)
        return cls(tuple(each.spec for each in found), full, {each.spec.digest: each.buffer for each in found})

    def __post_init__(self) -> None:
        object.__setattr__(self, "specs", tuple(sorted(self.specs, key=lambda spec: spec.layout[0][0])))

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(repr([self.full, *(spec.digest for spec in self.specs)]).encode())

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for spec in self.specs for name, tensor in spec.layout}

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs)

    def buckets(self) -> Iterator[Bucket]:
        return (Bucket(spec, self.buffers[spec.digest]) for spec in self.specs)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return (pair for bucket in self.buckets() for pair in bucket.tensors())

    def without_buffers(self) -> WholeTensors:
        return WholeTensors(self.specs, self.full)

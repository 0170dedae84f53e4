"""A version's weights as one immutable value: low-rank branches, whole tensors, or both.

The tensors lie in flat buffers of bytes: one for all branches, and one for each bucket of whole tensors. A buffer is
laid out like the data of a safetensors file, so equal weights have equal bytes and are stored without another copy.
A bucket may instead be a delta against an earlier one. Nobody writes to a buffer once it is filled, since it may be a
view of shared memory.
"""

from __future__ import annotations

import ctypes
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
import xxhash

from rlserve.errors import AdapterError, listing
from rlserve.weights import deltas

T = TypeVar("T")
DTYPES = {"float64": torch.float64, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
PEFT_SUFFIXES = ("lora_A.weight", "lora_B.weight", "lora_magnitude_vector", "lora_B.bias")
# PEFT's options that give every layer a third tensor, and its field in `LayerSpec`.
EXTRA_TENSORS = {"use_dora": "magnitude", "lora_bias": "bias"}
_ALIGNMENT = 64  # torch's own; a replica would copy every tensor of an unaligned buffer again
_MAX_REUSED_BYTES = 512 << 20
# Page faults on new memory cost more than the copy into it, so the buffers that were freed last are reused.
_free_buffers: deque[np.ndarray] = deque(maxlen=2)


class _cached_without_lock(Generic[T]):
    """A `cached_property` for slow work. Before Python 3.12, that has one lock for all instances, even across forks."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


@dataclass(frozen=True, eq=False)
class Weights:
    """An adapter has branches, and whole tensors if it trains any of the base's. Full weights have only the latter."""

    branches: Branches | None = None
    whole: WholeTensors | None = None

    @staticmethod
    def of_full(specs: Iterable[BucketSpec]) -> Weights:
        """Full weights whose buckets are held elsewhere."""
        return Weights(whole=WholeTensors(tuple(specs), full=True))

    def with_digest(self, digest: str | None) -> Weights:
        """Saves hashing the buffers again, where the digest is already known."""
        weights = Weights(self.branches, self.whole)
        if digest is not None:
            vars(weights)["digest"] = digest
        return weights

    @_cached_without_lock
    def digest(self) -> str:
        """Stored versions are known by it, so what it covers must never change."""
        state = xxhash.xxh3_128(_describe(self.layers))
        if self.branches:
            state.update(self.branches.buffer.numpy().data)
        if self.whole:
            state.update(self.whole.digest.encode())
        return state.hexdigest()

    @cached_property
    def full(self) -> bool:
        return self.whole is not None and self.whole.full

    @cached_property
    def layers(self) -> tuple[LayerSpec, ...]:
        return self.branches.layers if self.branches else ()

    @cached_property
    def whole_shapes(self) -> Mapping[str, tuple[int, ...]]:
        return self.whole.shapes if self.whole else {}

    @cached_property
    def adapts_text(self) -> bool:
        return any(layer.name.startswith("text_encoder") for layer in self.layers)

    @cached_property
    def branch_bytes(self) -> int:
        return self.branches.buffer.numel() if self.branches else 0

    @cached_property
    def nbytes(self) -> int:
        return self.branch_bytes + (self.whole.nbytes if self.whole else 0)

    def branch_tensors(self) -> Iterator[tuple[LayerSpec, list[torch.Tensor]]]:
        """Each layer with views of its A, its B, and its magnitude or bias if it has one."""
        if branches := self.branches:
            for layer in branches.layers:
                yield layer, [branches.tensor(spec) for spec in layer.tensors]

    def whole_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self.whole.tensors() if self.whole else iter(())

    def check_finite(self) -> None:
        """Refuses NaN and infinity, naming the tensors or layers that hold them."""
        for bucket in self.whole.buckets() if self.whole else ():
            bucket.check_finite()
        if self.branches and not self.branches.are_finite():
            bad = (
                layer.name
                for layer, tensors in self.branch_tensors()
                if not (math.isfinite(layer.scale) and all(map(is_finite, tensors)))
            )
            raise AdapterError(f"the adapter holds NaN or infinite values in {listing(bad)}")


@dataclass(frozen=True, eq=False, repr=False)
class Branches:
    """The low-rank updates of an adapter's layers, in the order of their names, and the buffer with their tensors."""

    layers: tuple[LayerSpec, ...]
    buffer: torch.Tensor

    def tensor(self, spec: TensorSpec) -> torch.Tensor:
        return spec.view(self.buffer)

    def are_finite(self) -> bool:
        """The tensors of one dtype are adjacent, so they are checked in one call."""
        specs = [spec for layer in self.layers for spec in layer.tensors]
        for name, dtype in DTYPES.items():
            own = [spec for spec in specs if spec.dtype == name]
            if own and not is_finite(self.buffer[own[0].offset : own[-1].end].view(dtype)):
                return False
        return all(math.isfinite(layer.scale) for layer in self.layers)

    def __repr__(self) -> str:
        return f"Branches({len(self.layers)} layers, {self.buffer.numel()} bytes)"


class LayerSpec(NamedTuple):
    """The update of one layer: `scale * b @ a`, in PEFT's shapes.

    For a weight [out, in, *kernel], `a` is [rank, in, *kernel] and `b` [out, rank, 1, …]. DoRA's `magnitude` is [out]
    on a linear layer and [1, out, 1, …] on a convolution. B's `bias` is [out], and is scaled too. No layer has both.
    """

    name: str
    scale: float
    a: TensorSpec
    b: TensorSpec
    magnitude: TensorSpec | None = None
    bias: TensorSpec | None = None

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(filter(None, (self.a, self.b, self.magnitude, self.bias)))

    def named(self, suffixes: tuple[str, ...] = PEFT_SUFFIXES) -> dict[str, TensorSpec]:
        """Its tensors by the ending of their keys."""
        specs = (self.a, self.b, self.magnitude, self.bias)
        return {suffix: spec for suffix, spec in zip(suffixes, specs, strict=True) if spec}


@dataclass(frozen=True, eq=False)
class WholeTensors:
    """The tensors that a version replaces. All others keep the checkpoint's values."""

    specs: tuple[BucketSpec, ...]
    full: bool = False  # full weights, as opposed to an adapter's `modules_to_save`, biases or trained base tensors
    # By digest. It is empty where the buckets are held elsewhere, as in a client that has uploaded them.
    held: Mapping[str, Bucket] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, buckets: Iterable[Bucket], full: bool = False) -> WholeTensors:
        found = list(buckets)
        return cls(tuple(each.spec for each in found), full, {each.spec.digest: each for each in found})

    def __post_init__(self) -> None:
        object.__setattr__(self, "specs", tuple(sorted(self.specs, key=lambda spec: spec.layout[0][0])))

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(repr([self.full, *(spec.digest for spec in self.specs)]).encode())

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for spec in self.specs for name, tensor in spec.layout}

    @cached_property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs)

    def buckets(self) -> Iterator[Bucket]:
        return (self.held[spec.digest] for spec in self.specs)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return (pair for bucket in self.buckets() for pair in bucket.tensors())

    def without_buffers(self) -> WholeTensors:
        return WholeTensors(self.specs, self.full)


class BucketSpec(NamedTuple):
    digest: str
    layout: Layout

    @property
    def nbytes(self) -> int:
        return layout_bytes(self.layout)


@dataclass(frozen=True, eq=False, repr=False)
class Bucket:
    """Some whole tensors in one buffer, known by a digest of their contents. It is sent and stored as one."""

    spec: BucketSpec
    data: torch.Tensor  # the buffer; or, if there is a `base`, the delta that turns the base's buffer into it
    base: Bucket | None = None

    @classmethod
    def of(cls, layout: Layout, buffer: torch.Tensor) -> Bucket:
        state = xxhash.xxh3_128(repr([(name, spec.dtype, *spec.shape) for name, spec in layout]).encode())
        state.update(buffer.numpy().data)
        return cls(BucketSpec(state.hexdigest(), layout), buffer)

    @property
    def chain(self) -> list[Bucket]:
        """The whole bucket that this one starts from, and then each delta up to its own."""
        return [*self.base.chain, self] if self.base else [self]

    @_cached_without_lock
    def runs(self) -> dict[int, list[deltas.Run]]:
        """Of a bucket that is a delta."""
        return deltas.read_runs(self.data.numpy())

    def runs_of(self, name: str) -> list[deltas.Run]:
        return self.runs.get(deltas.tensor_key(name), [])

    @property
    def buffer(self) -> torch.Tensor:
        """For a delta this is built, anew each time."""
        return self.copy() if self.base else self.data

    def copy(self) -> torch.Tensor:
        """The buffer, in memory that the caller may write to."""
        root, *later = self.chain
        buffer = host_buffer(self.spec.nbytes)
        np.copyto(buffer.numpy(), root.data.numpy())
        for name, spec in self.spec.layout:
            deltas.apply((run for each in later for run in each.runs_of(name)), spec.view(buffer))
        return buffer

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        buffer = self.buffer
        return ((name, spec.view(buffer)) for name, spec in self.spec.layout)

    def check_finite(self) -> None:
        if bad := [name for name, tensor in self.tensors() if not is_finite(tensor)]:
            raise AdapterError(f"the weights hold NaN or infinite values in {listing(bad)}")


class Changes(NamedTuple):
    """What one sender has of some new buckets, from which the publisher builds them."""

    bases: tuple[BucketSpec, ...]  # the bucket that each replaces; the digest is empty if the runs have all values
    runs: Any  # as `write_runs` gives them, or a reference to that in the object store
    team: str = ""  # a random id that the ranks of a sharded model have agreed on
    ranks: int = 1


class TensorSpec(NamedTuple):
    """Where one tensor lies in a buffer. `offset` and `end` are in bytes."""

    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return tensor_bytes(self.dtype, self.shape)

    @property
    def end(self) -> int:
        return self.offset + self.nbytes

    def view(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer[self.offset : self.end].view(getattr(torch, self.dtype)).view(self.shape)


Layout = tuple[tuple[str, TensorSpec], ...]  # a buffer's tensors by name


def lay_out(tensors: Iterable[tuple[T, str, tuple[int, ...]]]) -> tuple[tuple[T, TensorSpec], ...]:
    """Places each (name, dtype, shape) in a buffer without gaps.

    The widest dtypes come first, which aligns every tensor. Tensors of one width keep the order that they are given in.
    """
    layout = []
    offset = 0
    for name, dtype, shape in sorted(tensors, key=lambda each: -getattr(torch, each[1]).itemsize):
        spec = TensorSpec(dtype, tuple(shape), offset)
        layout.append((name, spec))
        offset = spec.end
    return tuple(layout)


def layout_bytes(layout: Layout) -> int:
    return sum(spec.nbytes for _, spec in layout)


def tensor_bytes(dtype: str, shape: Iterable[int]) -> int:
    return math.prod(shape) * getattr(torch, dtype).itemsize


def host_buffer(nbytes: int) -> torch.Tensor:
    """Uninitialised memory for a buffer of a size that will be needed again."""
    memory = _reuse_or_allocate(nbytes + _ALIGNMENT)
    start = -memory.ctypes.data % _ALIGNMENT
    # The tensor's storage keeps this view alive, so the view dies only after every tensor and array made from it.
    view = memory[start : start + nbytes]
    if nbytes <= _MAX_REUSED_BYTES:
        weakref.finalize(view, _free_buffers.append, memory).atexit = False
    return torch.from_numpy(view)


def _reuse_or_allocate(nbytes: int) -> np.ndarray:
    for _ in range(len(_free_buffers)):
        try:
            memory = _free_buffers.popleft()
        except IndexError:  # another thread took it
            break
        if memory.nbytes == nbytes:
            return memory
        _free_buffers.append(memory)
    return np.empty(nbytes, np.uint8)


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_finite(tensor: torch.Tensor) -> bool:
    # NaN propagates through aminmax, which is some fifty times faster than isfinite().all().
    return not tensor.numel() or all(math.isfinite(bound) for bound in torch.aminmax(tensor))


def require_dense(name: str, tensor: object) -> None:
    """Refuses anything but a tensor whose values can be copied."""
    if not isinstance(tensor, torch.Tensor):
        raise AdapterError(f"{name:.300} is a {type(tensor).__name__}, not a tensor")
    if tensor.is_meta or tensor.layout != torch.strided:
        state = "on the meta device, as offloaded weights are" if tensor.is_meta else "sparse"
        raise AdapterError(f"{name:.300} is {state}: it can't be copied")


def single_precision(scale: float) -> float:
    """The scale as torch multiplies by it. Two ways to compute one scale differ only in the bits that this drops."""
    return ctypes.c_float(scale).value + 0.0  # adding zero turns -0.0 into 0.0


@lru_cache(maxsize=8)  # a policy's versions all have the same layers
def _describe(layers: tuple[LayerSpec, ...]) -> bytes:
    described = [
        (layer.name, single_precision(layer.scale), [(spec.dtype, *spec.shape) for spec in layer.tensors])
        + (("bias",) if layer.bias else ())  # by its shape alone, a bias could be a magnitude
        for layer in layers
    ]
    return repr(described).encode()

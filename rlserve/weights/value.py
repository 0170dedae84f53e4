"""What an adapter is: one flat buffer, a manifest that says where each tensor lies in it, and a digest."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import NamedTuple, cast

import numpy as np
import torch
import xxhash

from rlserve.errors import AdapterError

# MERGED: Tensors that lie in a flat buffer of bytes.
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


# MERGED: Whole tensors travel and are stored in buckets: flat buffers, each known by a digest of its contents.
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


PEFT_SUFFIXES = ("lora_A.weight", "lora_B.weight", "lora_magnitude_vector", "lora_B.bias")
# PEFT's options that give every layer a third tensor, and its field in `LayerSpec`.
EXTRA_TENSORS = {"use_dora": "magnitude", "lora_bias": "bias"}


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


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Adapter:
    """An immutable LoRA adapter. Nobody writes to `buffer`: it may be a view of shared memory.

    The buffer is a safetensors data section: no gaps, the widest dtype first, and within a dtype the manifest's order.
    So equal adapters have equal bytes, and every tensor is aligned.

    `whole` has the base tensors that it replaces. Full weights are an adapter with only those, and no layers.
    """

    buffer: torch.Tensor
    manifest: tuple[LayerSpec, ...]
    notes: tuple[str, ...]  # what the reader had to assume, for the user to see
    format: str  # what it was read from
    whole: WholeTensors | None
    unnamed: bool  # read without the model, from a source that doesn't say which of two denoisers it would be for
    _digest: str | None  # computed on first use

    def __init__(
        self,
        buffer: torch.Tensor,
        manifest: Iterable[LayerSpec],
        digest: str | None = None,
        *,
        notes: Iterable[str] = (),
        format: str = "buffer",
        whole: WholeTensors | None = None,
        unnamed: bool = False,
    ) -> None:
        vars(self).update(whole=whole, unnamed=unnamed)
        vars(self).update(buffer=buffer, manifest=tuple(manifest), notes=tuple(notes), format=format, _digest=digest)

    @classmethod
    def of_full_weights(cls, whole: WholeTensors) -> "Adapter":
        return cls(torch.empty(0, dtype=torch.uint8), (), format="full weights", whole=whole)

    @property
    def nbytes(self) -> int:
        """Of the branches."""
        return self.buffer.numel()

    @property
    def total_bytes(self) -> int:
        return self.nbytes + (self.whole.nbytes if self.whole else 0)

    @property
    def is_full(self) -> bool:
        return self.whole is not None and self.whole.full

    @property
    def digest(self) -> str:
        if self._digest is None:
            state = xxhash.xxh3_128(_manifest_bytes(self.manifest))
            state.update(self.buffer.numpy().data)
            if self.whole is not None:
                state.update(self.whole.digest.encode())
            vars(self)["_digest"] = state.hexdigest()
        return cast(str, self._digest)

    def tensor(self, spec: TensorSpec, buffer: torch.Tensor | None = None) -> torch.Tensor:
        """A view of one tensor, in this adapter's buffer or in a copy of it on some device."""
        return spec.view(self.buffer if buffer is None else buffer)

    def check_finite(self) -> None:
        """Refuse NaN and infinity, naming the layers that hold them."""
        for bucket in self.whole.buckets() if self.whole else ():
            bucket.check_finite()
        regions = (self.tensor(region) for region in self._regions())
        if all(math.isfinite(layer.scale) for layer in self.manifest) and all(map(is_finite, regions)):
            return
        bad = [
            layer.name
            for layer in self.manifest
            if not (math.isfinite(layer.scale) and all(is_finite(self.tensor(spec)) for spec in layer.tensors))
        ]
        raise AdapterError(f"the adapter holds NaN or infinite values in {listing(bad)}")

    def _regions(self) -> Iterator[TensorSpec]:
        """All tensors of one dtype, as one."""
        specs = [spec for layer in self.manifest for spec in layer.tensors]
        for dtype in DTYPES:
            if own := [spec for spec in specs if spec.dtype == dtype]:
                size = own[-1].offset + own[-1].nbytes - own[0].offset
                yield TensorSpec(dtype, (size // DTYPES[dtype].itemsize,), own[0].offset)

    def __repr__(self) -> str:
        return f"Adapter({len(self.manifest)} layers, {self.nbytes} bytes, {self.format})"


@lru_cache(maxsize=8)
def _manifest_bytes(manifest: tuple[LayerSpec, ...]) -> bytes:
    layers = [
        (layer.name, single_precision(layer.scale), [(spec.dtype, *spec.shape) for spec in layer.tensors])
        + (("bias",) if layer.bias else ())  # which has the shape of a magnitude
        for layer in manifest
    ]
    return repr(layers).encode()


def single_precision(scale: float) -> float:
    """The scale as torch multiplies by it. Two ways to reach one scale differ only in the bits that this drops."""
    return ctypes.c_float(scale).value + 0.0  # adding zero turns -0.0 into 0.0


def borrow(array: np.ndarray) -> torch.Tensor:
    """A tensor over bytes that nobody will write to, such as the object store's."""
    if not array.flags.writeable:
        # torch warns about every read-only array, and no filter for that is safe across threads.
        writable = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=writable, owner=array))
    return torch.from_numpy(array)

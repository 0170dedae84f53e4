"""An adapter's tensors on the device that computes with them."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from rlserve.lora.adapter import DTYPES
from rlserve.lora.runtime.branch import Branch, SharedInput, Weights

if TYPE_CHECKING:
    from collections.abc import Hashable, Iterator

    from rlserve.lora.adapter import Adapter, LayerSpec, TensorSpec
    from rlserve.lora.runtime.sites import Layout, Site

# BLAS libraries choose kernels by alignment, so these match what a trainer's freshly allocated tensors have.
HOST_ALIGNMENT, DEVICE_ALIGNMENT = 64, 256
_SCALES_KEPT = 8


class Arithmetic(NamedTuple):
    """`dtype` None keeps the adapter's own. `stack` lays A's with one input end to end, for one product."""

    dtype: torch.dtype | None
    exact: bool
    stack: bool


class Block(NamedTuple):
    """Tensors of the adapter, joined along dim 0."""

    specs: tuple[TensorSpec, ...]
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(spec.shape[0] for spec in self.specs), *self.specs[0].shape[1:])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def padded(self) -> int:
        return -(-self.nbytes // DEVICE_ALIGNMENT) * DEVICE_ALIGNMENT


class Staged:
    """Views of the adapter's own buffer on a CPU; elsewhere, of one allocation that a single copy fills."""

    def __init__(self, adapter: Adapter, layout: Layout, arithmetic: Arithmetic, device: torch.device) -> None:
        self.device = device
        self._layout, self._exact = layout, arithmetic.exact
        self._arrival: tuple[Tensor, torch.cuda.Event] | None = None
        self._branches: dict[float, dict[Site, list[Branch]]] = {}

        groups = _groups(adapter.manifest, layout, arithmetic)
        blocks = [block for group in groups for block in _blocks(group, arithmetic)]
        self.nbytes = sum(block.padded for block in blocks)
        with torch.inference_mode(False):
            if device.type == "cpu":
                tensors: Iterator[Tensor] = (_on_host(adapter, block) for block in blocks)
            else:
                tensors = views(self._send(pack(adapter, blocks, pin=device.type == "cuda")), blocks)
            self.weights = dict(pair for group in groups for pair in _weights(group, tensors, arithmetic))

    def branches(self, scale: float) -> dict[Site, list[Branch]]:
        """The branches at a request's scale. Call it on the thread that runs them."""
        if self._arrival is not None:
            buffer, arrived = self._arrival
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(arrived)  # the stream waits, the host doesn't
            buffer.record_stream(stream)  # or the side stream could reuse the memory under a running kernel
        if scale not in self._branches:
            branches: dict[Site, list[Branch]] = {}
            for name, weights in self.weights.items():
                for target in self._layout.layers[name].targets:
                    if weights.magnitude is not None:
                        target.site.weight()  # refuses now what would otherwise fail in the middle of a pass
                    branches.setdefault(target.site, []).append(Branch(target, weights, scale, self._exact))
            if len(self._branches) >= _SCALES_KEPT:
                del self._branches[next(iter(self._branches))]
            self._branches[scale] = branches
        return self._branches[scale]

    def _send(self, host: Tensor) -> Tensor:
        if self.device.type != "cuda":
            return host.to(self.device)
        stream = _side_stream(self.device)
        with torch.cuda.stream(stream):
            buffer = host.to(self.device, non_blocking=True)  # torch keeps pinned memory until the copy is done
        self._arrival = buffer, stream.record_event()
        return buffer


@lru_cache(64)  # a policy's versions share one manifest
def staged_bytes(manifest: tuple[LayerSpec, ...], dtype: torch.dtype | None) -> int:
    """The most that an adapter takes on a device, computing in `dtype` or else in its own.

    It is the same for every model and device, so the publisher knows it too. Stacking only ever saves some padding.
    """
    unstacked = Arithmetic(dtype, exact=False, stack=False)
    return sum(block.padded for layer in manifest for block in _blocks([layer], unstacked))


def pack(adapter: Adapter, blocks: list[Block], pin: bool) -> Tensor:
    """The blocks in one host buffer: cast, joined and aligned."""
    host = torch.empty(sum(block.padded for block in blocks), dtype=torch.uint8, pin_memory=pin)
    source, target, start = adapter.buffer.numpy(), host.numpy(), 0
    for block in blocks:
        end = start
        for spec in block.specs:
            begin, end = end, end + math.prod(spec.shape) * block.dtype.itemsize
            if DTYPES[spec.dtype] == block.dtype:  # over hundreds of tensors, torch's calls cost more than the copies
                target[begin:end] = source[spec.offset : spec.offset + end - begin]
            else:
                host[begin:end].view(block.dtype).copy_(adapter.tensor(spec).flatten())
        start += block.padded
    return host


def views(buffer: Tensor, blocks: list[Block]) -> Iterator[Tensor]:
    typed, start = {dtype: buffer.view(dtype) for dtype in {block.dtype for block in blocks}}, 0
    for block in blocks:
        shape = block.shape
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        yield typed[block.dtype].as_strided(shape, strides, start // block.dtype.itemsize)
        start += block.padded


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _on_host(adapter: Adapter, block: Block) -> Tensor:
    if len(block.specs) == 1:
        view = adapter.tensor(block.specs[0])
        if view.dtype == block.dtype and view.data_ptr() % HOST_ALIGNMENT == 0:
            return view
    return next(views(pack(adapter, [block], pin=False), [block]))


def _dtype(layer: LayerSpec, arithmetic: Arithmetic) -> torch.dtype:
    return arithmetic.dtype or torch.promote_types(DTYPES[layer.a.dtype], DTYPES[layer.b.dtype])


def _groups(manifest: tuple[LayerSpec, ...], layout: Layout, arithmetic: Arithmetic) -> list[list[LayerSpec]]:
    """The adapter's layers, with those that read one input in one dtype together."""
    groups: dict[Hashable, list[LayerSpec]] = {}
    for layer in manifest:
        source = layout.layers[layer.name].source
        groups.setdefault(layer.name if source is None else (source, _dtype(layer, arithmetic)), []).append(layer)
    return list(groups.values())


def _stacks(group: list[LayerSpec], arithmetic: Arithmetic) -> bool:
    return arithmetic.stack and len(group) > 1


def _blocks(group: list[LayerSpec], arithmetic: Arithmetic) -> Iterator[Block]:
    """A group's A's, then each layer's B and magnitude. `_weights` reads them back in this order."""
    dtype = _dtype(group[0], arithmetic)
    if _stacks(group, arithmetic):
        yield Block(tuple(layer.a for layer in group), dtype)
    else:
        yield from (Block((layer.a,), dtype) for layer in group)
    for layer in group:
        yield Block((layer.b,), dtype)
        if layer.magnitude is not None:
            yield Block((layer.magnitude,), arithmetic.dtype or DTYPES[layer.magnitude.dtype])


def _weights(
    group: list[LayerSpec], tensors: Iterator[Tensor], arithmetic: Arithmetic
) -> Iterator[tuple[str, Weights]]:
    ranks = [layer.rank for layer in group]
    stacked = next(tensors) if _stacks(group, arithmetic) else None
    downs = [next(tensors) for _ in group] if stacked is None else stacked.split(ranks)
    shared = SharedInput(ranks, stacked)
    for layer, a, offset in zip(group, downs, shared.offsets, strict=True):
        b, magnitude = next(tensors), next(tensors) if layer.magnitude else None
        yield layer.name, Weights(a, b, magnitude, layer.scale, shared if len(group) > 1 else None, offset)

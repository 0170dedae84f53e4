"""An adapter's branches on the device that computes with them.

`StagedAdapter` casts, joins and copies their tensors. CUDA graphs record addresses, so for those a `Slot` keeps one
such copy in place, and each swap refills it.
"""

import math
from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from cachetools import FIFOCache
from torch import Tensor

from rlserve import devices
from rlserve.lora.branch import Branch, BySite, LayerWeights, ModelSites, SharedInput
from rlserve.weights.value import DTYPES, Branches, LayerSpec, TensorSpec, Weights

# BLAS libraries choose kernels by alignment, so these match what a trainer's freshly allocated tensors have.
HOST_ALIGNMENT, DEVICE_ALIGNMENT = 64, 256
_SCALES_KEPT = 8


class ComputeOptions(NamedTuple):
    """`dtype` None keeps the adapter's own. Layers with one input `share` its cast, and `concatenate` their A's."""

    dtype: torch.dtype | None
    exact: bool
    concatenate: bool
    share: bool = True


class StagedTensor(NamedTuple):
    """Tensors of the adapter, joined along dim 0."""

    specs: tuple[TensorSpec, ...]
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(spec.shape[0] for spec in self.specs), *self.specs[0].shape[1:])

    @property
    def padded_bytes(self) -> int:
        return math.ceil(math.prod(self.shape) * self.dtype.itemsize / DEVICE_ALIGNMENT) * DEVICE_ALIGNMENT


class StagedAdapter:
    """On a CPU it uses views of the adapter's own buffer. Elsewhere, or if `writable`, it makes one copy of all."""

    def __init__(
        self, weights: Weights, sites: ModelSites, compute: ComputeOptions, device: torch.device, writable: bool = False
    ) -> None:
        branches = weights.branches
        assert branches is not None
        self.digest = weights.digest
        self.device = device
        self._sites = sites
        self._exact = compute.exact
        self._branches: FIFOCache[float, BySite] = FIFOCache(_SCALES_KEPT)

        groups = _groups(branches.layers, sites, compute)
        blocks = [block for group in groups for block in _blocks(group, compute)]
        self.nbytes = sum(block.padded_bytes for block in blocks)
        with torch.inference_mode(False):
            if device.type == "cpu" and not writable:
                tensors: Iterator[Tensor] = (_on_host(branches, block) for block in blocks)
            else:
                host = _pack(branches, blocks, pin=(pin := devices.has_streams(device)))
                tensors = _views(host.to(device, non_blocking=pin), blocks)  # torch keeps `host` until the copy is done
            self.weights = dict(pair for group in groups for pair in _weights(group, tensors, compute))

    def branches(self, scale: float) -> BySite:
        """The branches at a request's scale."""
        if scale not in self._branches:
            branches: BySite = {}
            for name, weights in self.weights.items():
                for placement in self._sites.layers[name].placements:
                    if weights.magnitude is not None:
                        placement.site.dequantised_weight()  # refuses now what would otherwise fail mid-pass
                    branches.setdefault(placement.site, []).append(Branch(placement, weights, scale, self._exact))
            self._branches[scale] = branches
        return self._branches[scale]

    def tensors(self) -> list[Tensor]:
        tensors = (each for layer in self.weights.values() for each in (layer.a, layer.b, layer.magnitude, layer.bias))
        return [each for each in tensors if each is not None]

    def forget_gains(self) -> None:
        """Call it after the model's weights were overwritten."""
        for by_site in self._branches.values():
            for branches in by_site.values():
                for branch in branches:
                    branch.gains.clear()


@lru_cache(64)  # a policy's versions all have the same layers
def staged_bytes(layers: tuple[LayerSpec, ...], dtype: torch.dtype | None) -> int:
    """The most that an adapter takes on a device, computing in `dtype` or else in its own.

    It is the same for every model and device, so the publisher knows it too. Joining only ever saves some padding.
    """
    separate = ComputeOptions(dtype, exact=False, concatenate=False)
    return sum(block.padded_bytes for layer in layers for block in _blocks([layer], separate))


class Slot:
    """Fixed memory for one adapter at one scale. Any adapter with the same layers and shapes can be loaded into it."""

    def __init__(self, storage: StagedAdapter, scale: float) -> None:
        self.branches = storage.branches(scale)
        self.digest: str | None = storage.digest  # None makes the next `load` copy, and compute DoRA's gains again
        self._tensors = storage.tensors()

    def load(self, staged: StagedAdapter) -> None:
        if staged.digest == self.digest:
            return
        self.digest = None  # until all of it is there
        with torch.inference_mode(False), torch.no_grad():
            torch._foreach_copy_(self._tensors, staged.tensors())
        for branches in self.branches.values():
            for branch in branches:
                branch.refresh_gains()
        self.digest = staged.digest


def _pack(branches: Branches, blocks: list[StagedTensor], pin: bool) -> Tensor:
    """The blocks in one host buffer: cast, joined and aligned."""
    host = torch.empty(sum(block.padded_bytes for block in blocks), dtype=torch.uint8, pin_memory=pin)
    source, target = branches.buffer.numpy(), host.numpy()
    start = 0
    for block in blocks:
        end = start
        for spec in block.specs:
            begin, end = end, end + math.prod(spec.shape) * block.dtype.itemsize
            if DTYPES[spec.dtype] == block.dtype:  # over hundreds of tensors, torch's calls cost more than the copies
                target[begin:end] = source[spec.offset : spec.offset + end - begin]
            else:
                host[begin:end].view(block.dtype).copy_(branches.tensor(spec).flatten())
        start += block.padded_bytes
    return host


def _views(buffer: Tensor, blocks: list[StagedTensor]) -> Iterator[Tensor]:
    typed = {dtype: buffer.view(dtype) for dtype in {block.dtype for block in blocks}}
    start = 0
    for block in blocks:
        shape = block.shape
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        yield typed[block.dtype].as_strided(shape, strides, start // block.dtype.itemsize)
        start += block.padded_bytes


def _on_host(branches: Branches, block: StagedTensor) -> Tensor:
    if len(block.specs) == 1:
        view = branches.tensor(block.specs[0])
        if view.dtype == block.dtype and view.data_ptr() % HOST_ALIGNMENT == 0:
            return view
    return next(_views(_pack(branches, [block], pin=False), [block]))


def _dtype(layer: LayerSpec, compute: ComputeOptions) -> torch.dtype:
    return compute.dtype or torch.promote_types(DTYPES[layer.a.dtype], DTYPES[layer.b.dtype])


def _groups(layers: tuple[LayerSpec, ...], sites: ModelSites, compute: ComputeOptions) -> list[list[LayerSpec]]:
    """The adapter's layers, with those that read one input in one dtype together."""
    groups: dict[Hashable, list[LayerSpec]] = {}
    for layer in layers:
        source = sites.layers[layer.name].source if compute.share else None
        groups.setdefault(layer.name if source is None else (source, _dtype(layer, compute)), []).append(layer)
    return list(groups.values())


def _blocks(group: list[LayerSpec], compute: ComputeOptions) -> Iterator[StagedTensor]:
    """A group's A's, then each layer's B and magnitude or bias. `_weights` reads them back in this order."""
    dtype = _dtype(group[0], compute)
    if compute.concatenate:
        yield StagedTensor(tuple(layer.a for layer in group), dtype)
    else:
        yield from (StagedTensor((layer.a,), dtype) for layer in group)
    for layer in group:
        yield StagedTensor((layer.b,), dtype)
        if layer.magnitude is not None:
            yield StagedTensor((layer.magnitude,), compute.dtype or DTYPES[layer.magnitude.dtype])
        if layer.bias is not None:
            yield StagedTensor((layer.bias,), dtype)


def _weights(
    group: list[LayerSpec], tensors: Iterator[Tensor], compute: ComputeOptions
) -> Iterator[tuple[str, LayerWeights]]:
    ranks = [layer.rank for layer in group]
    joined = next(tensors) if compute.concatenate and len(group) > 1 else None
    downs = [next(tensors) for _ in group] if joined is None else joined.split(ranks)
    shared = SharedInput(ranks, joined)
    for layer, a, offset in zip(group, downs, shared.offsets, strict=True):
        b = next(tensors)
        magnitude = next(tensors) if layer.magnitude else None
        bias = next(tensors) if layer.bias else None
        yield layer.name, LayerWeights(a, b, magnitude, layer.scale, shared if len(group) > 1 else None, offset, bias)

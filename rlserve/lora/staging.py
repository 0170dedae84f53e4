"""An adapter's branches on the device that computes with them.

`StagedAdapter` casts and copies their tensors. CUDA graphs record addresses, so for those a `Slot` keeps one such copy
in place, and each swap refills it.
"""

import math
from functools import lru_cache

import torch
from cachetools import FIFOCache
from torch import Tensor

from rlserve import devices
from rlserve.lora.branch import Branch, BySite, LayerWeights, ModelSites
from rlserve.weights.value import DTYPES, Branches, LayerSpec, TensorSpec, Weights, dtype_name

# BLAS libraries choose kernels by alignment, so these match what a trainer's freshly allocated tensors have.
HOST_ALIGNMENT, DEVICE_ALIGNMENT = 64, 256
_SCALES_KEPT = 8
Places = tuple[tuple[TensorSpec, TensorSpec], ...]  # each tensor in the adapter's own buffer, and in the staged one


class StagedAdapter:
    """On a CPU it uses views of the adapter's own buffer. Elsewhere, or if `writable`, it makes one copy of all.

    It computes in `dtype`, or else in the adapter's own.
    """

    def __init__(
        self, weights: Weights, sites: ModelSites, dtype: torch.dtype | None, device: torch.device, writable: bool
    ) -> None:
        branches = weights.branches
        assert branches is not None
        self.digest = weights.digest
        self.device = device
        self._sites = sites
        self._branches: FIFOCache[float, BySite] = FIFOCache(_SCALES_KEPT)

        places, self.nbytes = _lay_out(branches.layers, dtype)
        with torch.inference_mode(False):
            if device.type == "cpu" and not writable:
                self.tensors = [_on_host(branches.tensor(own), DTYPES[staged.dtype]) for own, staged in places]
            else:
                host = _pack(branches, places, self.nbytes, pin=(pin := devices.has_streams(device)))
                copied = host.to(device, non_blocking=pin)  # torch keeps `host` until the copy is done
                self.tensors = [staged.view(copied) for _, staged in places]
        self.weights: dict[str, LayerWeights] = {}
        remaining = iter(self.tensors)
        for layer in branches.layers:
            a, b = next(remaining), next(remaining)
            magnitude, bias = (next(remaining) if spec else None for spec in (layer.magnitude, layer.bias))
            self.weights[layer.name] = LayerWeights(a, b, magnitude, layer.scale, bias)

    def branches(self, scale: float) -> BySite:
        """The branches at a request's scale."""
        if scale not in self._branches:
            branches: BySite = {}
            for name, weights in self.weights.items():
                for placement in self._sites.layers[name].placements:
                    if weights.magnitude is not None:
                        placement.site.dequantised_weight()  # refuses now what would otherwise fail mid-pass
                    branches.setdefault(placement.site, []).append(Branch(placement, weights, scale))
            self._branches[scale] = branches
        return self._branches[scale]

    def forget_gains(self) -> None:
        """Call it after the model's weights were overwritten."""
        for by_site in self._branches.values():
            for branches in by_site.values():
                for branch in branches:
                    branch.gains.clear()


def staged_bytes(layers: tuple[LayerSpec, ...], dtype: torch.dtype | None) -> int:
    """What an adapter takes on a device. It is the same for every model and device, so the publisher knows it too."""
    return _lay_out(layers, dtype)[1]


class Slot:
    """Fixed memory for one adapter at one scale. Any adapter with the same layers and shapes can be loaded into it."""

    def __init__(self, storage: StagedAdapter, scale: float) -> None:
        self.branches = storage.branches(scale)
        self.digest: str | None = storage.digest  # None makes the next `load` copy, and compute DoRA's gains again
        self._tensors = storage.tensors

    def load(self, staged: StagedAdapter) -> None:
        if staged.digest == self.digest:
            return
        self.digest = None  # until all of it is there
        with torch.inference_mode(False), torch.no_grad():
            torch._foreach_copy_(self._tensors, staged.tensors)
        for branches in self.branches.values():
            for branch in branches:
                branch.refresh_gains()
        self.digest = staged.digest


@lru_cache(64)  # a policy's versions all have the same layers
def _lay_out(layers: tuple[LayerSpec, ...], dtype: torch.dtype | None) -> tuple[Places, int]:
    """Gives each of the layers' tensors an aligned place, in the dtype that it computes in. Also gives their bytes."""
    places = []
    end = 0
    for layer in layers:
        common = torch.promote_types(DTYPES[layer.a.dtype], DTYPES[layer.b.dtype])
        for own in layer.tensors:
            usual = DTYPES[own.dtype] if own is layer.magnitude else common
            places.append((own, staged := TensorSpec(dtype_name(dtype or usual), own.shape, end)))
            end += math.ceil(staged.nbytes / DEVICE_ALIGNMENT) * DEVICE_ALIGNMENT
    return tuple(places), end


def _pack(branches: Branches, places: Places, nbytes: int, pin: bool) -> Tensor:
    """The staged buffer, in host memory."""
    host = torch.empty(nbytes, dtype=torch.uint8, pin_memory=pin)
    source, target = branches.buffer.numpy(), host.numpy()
    for own, staged in places:
        if own.dtype == staged.dtype:  # over hundreds of tensors, torch's calls cost more than the copies
            target[staged.offset : staged.end] = source[own.offset : own.end]
        else:
            staged.view(host).copy_(branches.tensor(own))
    return host


def _on_host(view: Tensor, dtype: torch.dtype) -> Tensor:
    return view.to(dtype, copy=view.data_ptr() % HOST_ALIGNMENT != 0)

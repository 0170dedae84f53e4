"""Adapters at fixed addresses, which a swap refills. A CUDA graph has those addresses recorded in it."""

from collections.abc import Callable, Hashable

import torch
from cachetools import LRUCache
from torch import Tensor

from rlserve.lora.adapter import Adapter
from rlserve.lora.runtime.staging import StagedAdapter

_KEPT = 4  # at least; a larger stack makes room for itself


class Slot:
    """Holds any one adapter of a layout, at one scale. A policy's versions all have one layout."""

    def __init__(self, storage: StagedAdapter, digest: str, scale: float) -> None:
        self.branches = storage.branches(scale)
        self._tensors = _tensors(storage)
        self._digest: str | None = digest

    def outdate(self) -> None:
        self._digest = None

    def load(self, staged: StagedAdapter, digest: str) -> None:
        if digest == self._digest:
            return
        self._digest = None  # until all of it is there
        staged.wait()
        with torch.inference_mode(False), torch.no_grad():
            torch._foreach_copy_(self._tensors, _tensors(staged))
        for branches in self.branches.values():
            for branch in branches:
                branch.refresh_gains()
        self._digest = digest


class Slots:
    """A slot for each of the layouts and scales that were used last. `allocate` copies an adapter to new memory."""

    def __init__(self, allocate: Callable[[Adapter], StagedAdapter]) -> None:
        self._allocate = allocate
        self._slots: LRUCache[Hashable, Slot] = LRUCache(_KEPT)

    def load(self, place: int, adapter: Adapter, scale: float, staged: StagedAdapter) -> Slot:
        """`place` tells apart the adapters that are active together."""
        if place >= self._slots.maxsize:
            kept, self._slots = self._slots, LRUCache(place + 1)
            self._slots.update(kept)
        key = place, adapter.manifest, scale, staged.device
        if (slot := self._slots.get(key)) is None:
            slot = self._slots[key] = Slot(self._allocate(adapter), adapter.digest, scale)
        slot.load(staged, adapter.digest)
        return slot

    def outdate_gains(self) -> None:
        """For when the model's weights were overwritten. Each slot works its gains out again when it is next used."""
        for slot in self._slots.values():
            slot.outdate()

    def free(self) -> None:
        self._slots.clear()


def _tensors(staged: StagedAdapter) -> list[Tensor]:
    tensors = (each for layer in staged.weights.values() for each in (layer.a, layer.b, layer.magnitude, layer.bias))
    return [each for each in tensors if each is not None]

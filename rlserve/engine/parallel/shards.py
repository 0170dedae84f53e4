"""`parallel: {weights: N}`: each linear or convolution weight of the denoisers has one owner among the ranks.

Just before a module runs, the owners broadcast its weights into a buffer that every rank keeps. The module then
computes with whole tensors, as on one device, so its results have the same bits. At all other times a weight that
another rank owns reads as NaN, so code that reaches for it fails its sample, and never computes with stale values.

FSDP2 isn't used, because it needs all ranks to run the same modules. Here a rank may have no samples, or run out of
memory halfway through a pass, and the others go on.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlserve.engine.parallel.link import DONE, Link
from rlserve.weights.deltas import Run
from rlserve.weights.replacing import patch
from rlserve.weights.tensor_table import denoiser_tensors

_LAYERS = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
_UNITS_PER_SHARD = 16  # so the buffer adds a sixteenth to a rank's weights, unless a single layer is larger
_ALIGNMENT = 512  # as torch's allocators give; kernels are chosen by it
_MOST_HEAD_START = 0.75  # of the denoisers' bytes, so that no rank owns all of them


class Shards:
    """A unit is a module whose weights are fetched together. Weights are known by their canonical names."""

    def __init__(self, denoisers: Mapping[str, nn.Module], link: Link, sharded: bool, head_start: int) -> None:
        """The parameters may be on the meta device. `head_start` is the bytes of the first rank's other networks."""
        # A fetch needs the other ranks to listen. The first rank puts a function here that has them do so.
        self.with_all_ranks: Callable[[Callable[[], None]], object] = lambda fetch: fetch()
        self._denoisers = denoisers
        self._link = link
        self._tensors = denoiser_tensors(denoisers)
        self._units: list[list[str]] = []
        if sharded:
            self._hook_units()
        self._unit_of = {name: unit for unit, names in enumerate(self._units) for name in names}
        self._shapes = {name: self._tensors[name].shape for name in self._unit_of}
        self._owners = _assign({name: self._tensors[name].nbytes for name in self._unit_of}, link.size, head_start)
        self._absent = [name for name, owner in self._owners.items() if owner != link.rank]
        self._in_buffer: dict[str, Tensor] = {}  # for each absent weight
        self._not_a_number: dict[str, Tensor] = {}
        self._fetched: int | None = None

    def holds(self, name: str) -> bool:
        return self._owners.get(name, self._link.rank) == self._link.rank

    def others_count(self) -> set[Tensor]:
        """The tensors that this rank leaves out of a sum over the model, so that the ranks count each one once."""
        return {tensor for name, tensor in self._tensors.items() if self._owners.get(name, 0) != self._link.rank}

    def move(self, move_denoisers: Callable[[], None], device: torch.device) -> None:
        """Absent weights are emptied meanwhile, since a move to another device would give each its full size."""
        self._fetched = None
        self._in_buffer, self._not_a_number = {}, {}
        for name in self._absent:
            self._tensors[name].data = self._tensors[name].new_empty(0)
        move_denoisers()
        self.settle(device)

    def settle(self, device: torch.device) -> None:
        """Call it once the denoisers have been loaded on the device."""
        self._tensors = denoiser_tensors(self._denoisers)  # loading and moving replace some of them
        sizes = {name: self._shapes[name].numel() * self._tensors[name].itemsize for name in self._absent}
        starts, ends = {}, [0] * len(self._units)
        for name, size in sizes.items():
            starts[name] = ends[self._unit_of[name]]
            ends[self._unit_of[name]] += math.ceil(size / _ALIGNMENT) * _ALIGNMENT
        buffer = torch.empty(max(ends, default=0), dtype=torch.uint8, device=device)
        for name, start in starts.items():
            weight, shape = self._tensors[name], self._shapes[name]
            self._in_buffer[name] = buffer[start : start + sizes[name]].view(weight.dtype).view(shape)
            weight.data = self._not_a_number[name] = weight.new_full((), math.nan).expand(shape)

    def read(self, name: str) -> Tensor:
        """A tensor's values, whoever owns it. They are valid until the next fetch."""
        if not self.holds(name):
            self._need(self._unit_of[name])
        return self._tensors[name]

    def write(self, name: str, value: Tensor | None = None) -> None:
        """Replaces a tensor wherever it is held. All ranks call it, and the first gives the value."""
        with self._link.guard(f"in replacing {name}"):
            self._release()
            target = self._in_buffer.get(name, self._tensors[name])
            if value is not None:
                target.copy_(value)
            self._link.broadcast(target, 0)

    def patch(self, name: str, deltas: list[list[Run]]) -> bool:
        """Applies deltas to a tensor, if this rank holds it. Gives False if the result isn't proved."""
        self._release()
        return not self.holds(name) or patch(self._tensors[name], deltas)

    def serve(self, wanted: int = DONE) -> None:
        """Takes part in every fetch, until the unit `wanted` is here, or by default until all ranks are done."""
        while (unit := min(self._link.vote(wanted))) != DONE:
            if self._units:  # otherwise it was the vote of a split pass, whose ranks now know that this one has left
                self._fetch(unit)
            if unit == wanted:
                return

    def _need(self, unit: int, *_: Any) -> None:
        if unit != self._fetched:
            self.with_all_ranks(partial(self.serve, unit))

    def _fetch(self, unit: int) -> None:
        with self._link.guard("in fetching weights"):
            self._release()
            for name in self._units[unit]:
                weight = self._tensors[name]
                if not self.holds(name):
                    weight.data = self._in_buffer[name]
                self._link.broadcast(weight, self._owners[name])
            self._fetched = unit

    def _release(self) -> None:
        """Call it before the buffer is overwritten."""
        for name in () if self._fetched is None else self._units[self._fetched]:
            if not self.holds(name):
                self._tensors[name].data = self._not_a_number[name]
        self._fetched = None

    def _hook_units(self) -> None:
        names = {tensor: name for name, tensor in self._tensors.items()}
        limit = sum(map(_bytes, self._denoisers.values())) / (_UNITS_PER_SHARD * self._link.size)
        for denoiser in self._denoisers.values():
            for module in _units(denoiser, limit):
                for each in {module, *_layers(module)}:  # a model may call a unit's layer without calling the unit
                    each.register_forward_pre_hook(partial(self._need, len(self._units)))
                self._units.append([names[layer.weight] for layer in _layers(module)])


def most_bytes_on_a_rank(denoisers: int, head_start: int, ranks: int) -> int:
    """About what the fullest of several ranks holds, with its buffer and the first rank's other networks."""
    counted = min(head_start, _MOST_HEAD_START * denoisers)
    first = max((denoisers + counted) / ranks - counted, 0)
    return round(max(first + head_start, (denoisers - first) / (ranks - 1)) + denoisers / (_UNITS_PER_SHARD * ranks))


def _layers(module: nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if isinstance(layer, _LAYERS)]


def _bytes(module: nn.Module) -> int:
    return sum(layer.weight.nbytes for layer in _layers(module))


def _units(module: nn.Module, limit: float) -> Iterator[nn.Module]:
    """The outermost modules that are called and have at most `limit` bytes of weights, and any larger layers."""
    if not (size := _bytes(module)):
        return
    if isinstance(module, _LAYERS) or (size <= limit and not isinstance(module, nn.ModuleList | nn.ModuleDict)):
        yield module
    else:
        for child in module.children():
            yield from _units(child, limit)


def _assign(sizes: Mapping[str, int], ranks: int, head_start: int) -> dict[str, int]:
    """Gives each weight, the largest first, to the rank that holds least."""
    loads = [min(head_start, _MOST_HEAD_START * sum(sizes.values()))] + [0] * (ranks - 1)
    owners = {}
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += sizes[name]
    return owners

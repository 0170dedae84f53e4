"""A sender's copy of the full weights that it last published, against which it finds what has changed."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from rlserve import devices
from rlserve.weights import deltas, packing
from rlserve.weights.deltas import Run
from rlserve.weights.sharding import Shard
from rlserve.weights.tensor_table import TensorTable
from rlserve.weights.value import Bucket, BucketSpec, Changes, Layout, host_buffer, layout_bytes

_CPU_RUN = 1 << 20  # values. A run this long stays in the CPU's cache, and each thread takes one at a time
# Half of the cores are left to send the buckets before. More than eight threads would only wait for the memory.
_THREADS = min(max((os.cpu_count() or 1) // 2, 1), 8)


class Mirror:
    """One publish's tensors on the host, in the service's dtypes. Of a sharded model, it has this rank's parts.

    It takes over the memory of the `previous` one, and overwrites only the values that differ. Unless it is `kept`, it
    lets go of each tensor that it has packed.
    """

    def __init__(self, previous: Mirror | None = None, kept: bool = True) -> None:
        self.specs: list[BucketSpec] = []  # the caller sets them once the service has made the version
        self.changed = self.compared = 0  # counts of values
        self.kept = kept
        self._tensors: dict[str, tuple[int, Tensor]] = previous._tensors if previous else {}  # with each one's start
        # Of a model that isn't sharded, the tensors lie in their buckets' buffers, which can be sent without a copy.
        self._buffers: dict[Layout, Tensor] = previous._buffers if previous else {}
        self._bases = {spec.layout: spec.digest for spec in previous.specs} if previous else {}
        self._layouts: list[Layout] = []

    def pack(
        self, pairs: Iterable[tuple[str, Any]], table: TensorTable, frozen: packing.Frozen
    ) -> Iterator[Bucket | Changes]:
        """Gives each bucket whole, or as its changes where those are smaller."""
        if not self._buffers:  # the previous publish may have been of shards
            self._tensors, self._bases = {}, {}
        for layout, runs in self._compare(pairs, table, frozen):
            if layout in self._bases and sum(run.nbytes for run in runs) <= layout_bytes(layout) // 2:
                yield Changes((BucketSpec(self._bases[layout], layout),), deltas.write_runs(runs))
            else:
                yield self._bucket(layout)

    def pack_shards(
        self, shards: Iterable[tuple[str, Shard]], table: TensorTable, frozen: packing.Frozen, team: str, ranks: int
    ) -> Iterator[Changes]:
        """Gives this rank's parts of `ranks` buckets at a time, so that more ranks make no more calls in all."""
        if self._buffers:
            self._tensors, self._buffers, self._bases = {}, {}, {}
        buckets = self._compare(shards, table, frozen)
        while some := list(itertools.islice(buckets, ranks)):
            specs = tuple(
                BucketSpec(self._bases[layout] if any(len(run.gaps) for run in runs) else "", layout)
                for layout, runs in some
            )
            yield Changes(specs, deltas.write_runs(run for _, runs in some for run in runs), team, ranks)

    def buckets(self) -> Iterator[Bucket]:
        """All that `pack` gave, as whole buckets."""
        return map(self._bucket, self._layouts)

    def shards(self) -> list[tuple[str, Shard]]:
        """All that `pack_shards` has read."""
        found = ((name, spec, *self._tensors[name]) for layout in self._layouts for name, spec in layout)
        return [(name, Shard(kept, start, spec.shape, None, kept.device, kept)) for name, spec, start, kept in found]

    def _bucket(self, layout: Layout) -> Bucket:
        if layout in self._buffers:  # otherwise some of its tensors are frozen
            return Bucket.of(layout, self._buffers[layout])
        tensors = {name: self._tensors[name][1].view(spec.shape) for name, spec in layout}
        return packing.copied(layout, tensors)

    def _compare(
        self, pairs: Iterable[tuple[str, Any]], table: TensorTable, frozen: packing.Frozen
    ) -> Iterator[tuple[Layout, list[Run]]]:
        with ThreadPoolExecutor(_THREADS, "rlserve-compare") as threads:
            update = functools.partial(self._update, threads=threads)
            for layout, runs in packing.fill_buckets(pairs, table, frozen, update):
                self._layouts.append(layout)
                if layout not in self._bases:  # the bucket is new, so a tensor that was compared must be sent whole too
                    runs |= {name: self._whole(name) for name in runs if any(len(run.gaps) for run in runs[name])}
                yield layout, [run for of_tensor in runs.values() for run in of_tensor]
                for name in () if self.kept else runs:
                    del self._tensors[name]

    def _update(self, name: str, tensor: Tensor | Shard, layout: Layout, threads: Executor) -> list[Run]:
        """Brings one tensor up to date. It has been read when this returns, so a stream may reuse its memory."""
        start, source = (tensor.start, tensor.local) if isinstance(tensor, Shard) else (0, tensor)
        source, spec = source.detach().reshape(-1), dict(layout)[name]
        dtype, (kept_start, kept) = getattr(torch, spec.dtype), self._tensors.get(name, (None, None))
        if kept is None or (kept_start, len(kept)) != (start, len(source)):
            with torch.inference_mode(False):  # the next publish may be outside that mode
                if isinstance(tensor, Shard):
                    kept = torch.empty(len(source), dtype=dtype, device=devices.HOST)
                else:
                    if layout not in self._buffers:
                        self._buffers[layout] = host_buffer(layout_bytes(layout))
                    kept = spec.view(self._buffers[layout]).view(-1)
            self._tensors[name] = start, kept
            packing.copy_checked(name, source, kept)
            return self._whole(name)
        key, old = deltas.tensor_key(name), deltas.bits(kept)
        on_device = devices.is_accelerator(source.device)
        length = max(len(source), 1) if on_device else _CPU_RUN

        def compare(first: int) -> tuple[Run, int]:
            new = deltas.bits(source[first : first + length].to(dtype).contiguous())
            run, changed = deltas.compare(key, start + first, new, old[first : first + length])
            if not deltas.are_finite(run.values, dtype):
                raise packing.not_finite(name, source, dtype)
            return run, changed

        # A GPU's work stays on the caller's thread, and so on its stream.
        firsts = range(0, len(source), length)
        found = list(threads.map(compare, firsts) if min(len(firsts), _THREADS) > 1 else map(compare, firsts))
        self.compared += len(source)
        self.changed += sum(changed for _, changed in found)
        return [run for run, _ in found]

    def _whole(self, name: str) -> list[Run]:
        start, kept = self._tensors[name]
        return [deltas.whole_run(deltas.tensor_key(name), start, deltas.bits(kept))] if len(kept) else []

"""Building buckets from their senders' changes: a trainer's deltas, or the parts that the ranks of a sharded one have.

The publisher builds each bucket once, proves it against its senders' fingerprints, and hashes it. So it has the digest
that it would have had if it had been sent whole. Replicas and the disk then get only the delta, until the deltas that
rest on one whole bucket have grown too many, and the new bucket is stored whole in their place.
"""

import asyncio
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from cachetools import LRUCache

from rlserve.errors import AdapterError, BusyError, GoneError, UnavailableError
from rlserve.serving import rpc
from rlserve.serving.publisher.resident import Resident
from rlserve.waiting import all_of, spawn
from rlserve.weights import deltas
from rlserve.weights.deltas import Run
from rlserve.weights.value import Bucket, BucketSpec, Changes, Layout, host_buffer, layout_bytes

# A chain ends at this many deltas, or when they are as large as the bucket. That bounds a late replica's work.
_MOST_DELTAS = 32
_WHEN_CROWDED = 0.25  # of those limits, while the object store is short of room


class _Part(NamedTuple):
    key: str  # a hash of the changes
    changes: Changes
    data: np.ndarray


class Builder:
    """An upload holds its parts and its builds, so they go when it ends or expires."""

    def __init__(self, resident: Resident) -> None:
        self._resident = resident
        self._pool = resident.pool
        self._made: LRUCache[str, list[BucketSpec]] = LRUCache(4096)  # by the name of the build

    async def add(self, upload: str, key: str, changes: Changes) -> None:
        """Keeps a rank's changes. The call of the last rank to bring its own also waits for their buckets."""
        data = await rpc.get(changes.runs)
        own, place = self._pool.renew(upload), (changes.team or upload, changes.bases[0].layout[0][0])
        self._pool.arrived(upload, key)
        if place not in own.builds:  # otherwise this is a retry
            own.parts[place] = _Part(key, changes, data)
            team = [each for each in self._pool.uploads.values() if place in each.parts]
            if len(team) < changes.ranks:
                return
            parts: list[_Part] = [each.parts.pop(place) for each in team]
            build = self._start(upload, parts)
            for each, part in zip(team, parts, strict=True):
                each.builds[place] = build
                each.sizes.pop(part.key, None)
        await asyncio.shield(own.builds[place])

    async def built(self, upload: str) -> dict[str, str]:
        """The digest of each bucket that the upload has had a part in, by the name of its first tensor."""
        own = self._pool.renew(upload)
        if own.parts:
            raise GoneError("a rank's part of the weights has not reached the service. Nothing has changed")
        built = [spec for build in own.builds.values() for spec in await asyncio.shield(build)]
        return {spec.layout[0][0]: spec.digest for spec in built}

    def _start(self, upload: str, parts: list[_Part]) -> asyncio.Task[list[BucketSpec]]:
        """Ranks that each have the whole model send the same changes, and share one build."""
        name = xxhash.xxh3_128_hexdigest(repr(sorted(part.key for part in parts)).encode())
        for each in self._pool.uploads.values():
            for build in each.builds.values():
                if build.get_name() == name and not (build.done() and build.exception()):
                    return build
        (build := spawn(self._build_all(upload, name, parts))).set_name(name)
        return build

    async def _build_all(self, upload: str, name: str, parts: list[_Part]) -> list[BucketSpec]:
        if (made := self._made.get(name)) and all(map(self._pool.find, made)):  # by ranks that were quicker
            return made
        if len({tuple(base.layout for base in part.changes.bases) for part in parts}) > 1:
            raise AdapterError("the ranks publish different tensors: give each the same model and arguments")
        try:
            runs = await asyncio.to_thread(deltas.read_runs, *(part.data for part in parts))
        except AdapterError as error:  # with this error, the client sends the buckets whole
            raise GoneError(f"{error.message}. Nothing has changed") from None
        # The changes of one sender to one bucket are that bucket's delta already.
        ready = parts[0] if len(parts) == len(parts[0].changes.bases) == 1 else None
        of_ranks = zip(*(part.changes.bases for part in parts), strict=True)
        try:
            made = self._made[name] = await all_of(self._build(upload, bases, runs, ready) for bases in of_ranks)
        except (BusyError, UnavailableError) as error:  # a retry of the call would only find this build again
            raise GoneError(f"the service couldn't keep the weights: {error.message}") from None
        return made

    async def _build(
        self, upload: str, bases: tuple[BucketSpec, ...], runs: dict[int, list[Run]], ready: _Part | None
    ) -> BucketSpec:
        base = self._base(upload, {each for each in bases if each.digest})
        layout = base.spec.layout if base else bases[0].layout
        # Changing the last build in place saves copying its chain together.
        buffer = self._pool.built.pop(base.spec.digest, None) if base else None
        bucket = await asyncio.to_thread(_proved, layout, runs, base, buffer)
        spec, delta = bucket.spec, None
        if base:
            delta = ready.data if ready else await asyncio.to_thread(_joined, bucket, runs)
            if not self._extends(base, delta.nbytes):
                delta = None
        data = bucket.data.numpy() if delta is None else delta
        if await self._resident.claim_bucket(upload, spec.digest, data.nbytes):
            ref: Any = ready.changes.runs if ready and data is delta else await rpc.put(data)
            await self._pool.add(upload, spec, ref, base.spec.digest if base and data is delta else None)
        if base:
            self._pool.built[spec.digest] = bucket.data
        return spec

    def _base(self, upload: str, named: set[BucketSpec]) -> Bucket | None:
        """The bucket that the senders have compared with. It is kept for as long as the upload lasts."""
        if not named:
            return None
        if len(named) > 1 or (base := self._pool.find(*named)) is None:
            raise GoneError("the service no longer has the weights that these changes are against. Nothing has changed")
        self._pool.renew(upload).sizes[base.spec.digest] = 0
        return base

    def _extends(self, base: Bucket, nbytes: int) -> bool:
        """Whether a delta may join the chain of `base`.

        Each chain has limits of its own, from half to one and a half times the usual. Otherwise one publish would
        store all buckets whole.
        """
        root, *later = base.chain
        share = 0.5 + int(root.spec.digest[:4], 16) / 0x10000
        if self._resident.is_crowded():
            share *= _WHEN_CROWDED
        in_chain = nbytes + sum(each.data.nbytes for each in later)
        return in_chain <= share * root.data.nbytes and len(later) < share * _MOST_DELTAS


def _proved(layout: Layout, runs: dict[int, list[Run]], base: Bucket | None, buffer: torch.Tensor | None) -> Bucket:
    """Applies the runs to `buffer`, which holds the base if it is given."""
    if buffer is None:
        buffer = base.copy() if base else host_buffer(layout_bytes(layout))
    for name, spec in layout:
        own, tensor = runs.get(deltas.tensor_key(name), []), spec.view(buffer)
        fit = all(base and run.gaps.min() >= 0 for run in own if len(run.gaps))
        if not (fit and deltas.apply_and_prove([own], tensor)):
            raise GoneError(f"the changes to {name} don't give what their sender has. Nothing has changed")
        if not all(deltas.are_finite(run.values, tensor.dtype) for run in own):
            raise AdapterError(f"the weights hold NaN or infinite values in {name}")
    return Bucket.of(layout, buffer)


def _joined(bucket: Bucket, runs: dict[int, list[Run]]) -> np.ndarray:
    tensors = ((runs.get(deltas.tensor_key(name)), tensor) for name, tensor in bucket.tensors())
    return deltas.write_runs(deltas.joined(own, tensor) for own, tensor in tensors if own)

"""The buckets in Ray's object store, and the uploads that bring more.

Buckets are known by digest, whoever sent them, so versions share those that didn't change. A bucket is either whole or
a delta against another, which it keeps in the pool.
"""

import asyncio
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from rlserve.errors import AdapterError, GoneError
from rlserve.protocol.messages import PackedBucket, open_buckets
from rlserve.serving import rpc
from rlserve.waiting import Signal
from rlserve.weights.value import Bucket, BucketSpec, WholeTensors

_SENDER_WAIT = 10.0  # seconds that a rank waits for another which is sending the same bucket


class _Pooled(NamedTuple):
    spec: BucketSpec
    base: str | None
    data: np.ndarray  # a view, which stays valid after the process that put the object has died
    ref: Any


@dataclass
class _Upload:
    expires: float
    sizes: dict[str, int] = field(default_factory=dict)  # of the buckets that it has claimed, by digest
    sending: set[str] = field(default_factory=set)
    # These two are the `Builder`'s, by team and first tensor.
    parts: dict[tuple[str, str], Any] = field(default_factory=dict)  # changes that wait for other ranks'
    builds: dict[tuple[str, str], asyncio.Task[list[BucketSpec]]] = field(default_factory=dict)


class BucketPool:
    def __init__(self, ttl: float) -> None:
        """An upload that makes no call for `ttl` seconds is dropped."""
        self.uploads: dict[str, _Upload] = {}
        self.built: dict[str, torch.Tensor] = {}  # the publisher's own buffers of the newest buckets that it has built
        self._ttl = ttl
        self._buckets: dict[str, _Pooled] = {}
        self._changed = Signal()

    @property
    def nbytes(self) -> int:
        """The size of the buckets that are here or on their way."""
        coming = {digest: size for upload in self.uploads.values() for digest, size in upload.sizes.items()}
        here = sum(each.data.nbytes for each in self._buckets.values())
        return here + sum(size for digest, size in coming.items() if digest not in self._buckets)

    def begin(self, upload: str) -> None:
        self.uploads.setdefault(upload, _Upload(0)).expires = time.monotonic() + self._ttl

    def renew(self, upload: str) -> _Upload:
        if upload not in self.uploads:
            raise GoneError(
                f"the service dropped these weights while they were sent: its publisher restarted, or heard nothing "
                f"of them for {self._ttl:g} s (lease_seconds). Nothing has changed; publish again"
            )
        self.uploads[upload].expires = time.monotonic() + self._ttl
        return self.uploads[upload]

    def knows(self, digest: str) -> bool:
        return digest in self._buckets or any(digest in each.sizes for each in self.uploads.values())

    async def claim(self, upload: str, digest: str, nbytes: int) -> bool:
        """Whether the caller must send this bucket. Of ranks that bring the same one, only the first must."""
        own = self.renew(upload)
        own.sizes[digest] = nbytes

        def settled() -> bool:
            others = (each for each in self.uploads.values() if each is not own)
            return digest in self._buckets or not any(digest in each.sending for each in others)

        await self._changed.until(settled, min(_SENDER_WAIT, self._ttl / 2))
        if needed := digest not in self._buckets:
            own.sending.add(digest)
        return needed

    async def add(self, upload: str, spec: BucketSpec, ref: Any, base: str | None = None) -> None:
        data = await rpc.get(ref)
        if self.renew(upload).sizes.get(spec.digest) != data.nbytes or not (base or data.nbytes == spec.nbytes):
            raise AdapterError(f"a bucket has {data.nbytes:,} bytes, which isn't what was announced for it")
        self._buckets.setdefault(spec.digest, _Pooled(spec, base, data, ref))
        self.arrived(upload, spec.digest)

    def arrived(self, upload: str, digest: str) -> None:
        self.uploads[upload].sending.discard(digest)
        self._changed.notify()

    def end(self, upload: str) -> None:
        self.uploads.pop(upload, None)
        self._changed.notify()

    def find(self, spec: BucketSpec) -> Bucket | None:
        if spec.digest not in self._buckets:
            return None
        if self._buckets[spec.digest].spec != spec:
            raise AdapterError("a bucket holds other tensors than the publish says")
        return open_buckets((PackedBucket(*each[:3]) for each in self._chain(spec.digest)), {})[spec.digest]

    def filled(self, whole: WholeTensors) -> WholeTensors:
        """Gives `whole` with its buckets."""
        found = [bucket for spec in whole.specs if (bucket := self.find(spec))]
        if missing := len(whole.specs) - len(found):
            raise GoneError(
                f"{missing} of the weights' {len(whole.specs)} buckets aren't in the service, whose publisher may "
                "have restarted since they were sent. Publish again"
            )
        return WholeTensors.of(found, whole.full)

    async def references(
        self, whole: WholeTensors, lost: Collection[str], held: Mapping[str, int]
    ) -> list[PackedBucket]:
        """What a worker needs for `whole` beyond the buckets that it has `held`, each with the length of its chain.

        A longer chain than the pool's doesn't count, since it would keep objects in the store that no version needs.
        The references in `lost` died with their trainer, and their objects are put again.
        """
        references = []
        for spec in whole.specs:
            chain = self._chain(spec.digest)
            known = [length for length, each in enumerate(chain, 1) if held.get(each.spec.digest) == length]
            for pooled in chain[max(known, default=0) :]:
                if lost and pooled.ref.hex() in lost:
                    ref = await rpc.put(pooled.data)
                    pooled = self._buckets[pooled.spec.digest] = pooled._replace(data=await rpc.get(ref), ref=ref)
                references.append(PackedBucket(pooled.spec, pooled.base, pooled.ref))
        return references

    def keep_only(self, wholes: Iterable[WholeTensors]) -> None:
        """Frees all but the buckets of these versions, and of the uploads that are alive."""
        for upload in [key for key, each in self.uploads.items() if each.expires < time.monotonic()]:
            self.end(upload)
        named = {spec.digest for whole in wholes for spec in whole.specs}
        named.update(*(upload.sizes for upload in self.uploads.values()))
        needed = {each.spec.digest for digest in named & self._buckets.keys() for each in self._chain(digest)}
        self._buckets = {digest: each for digest, each in self._buckets.items() if digest in needed}
        self.built = {digest: buffer for digest, buffer in self.built.items() if digest in named}

    def _chain(self, digest: str) -> list[_Pooled]:
        pooled = self._buckets[digest]
        return [*self._chain(pooled.base), pooled] if pooled.base else [pooled]

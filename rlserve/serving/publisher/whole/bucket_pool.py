"""The buckets that the service keeps in the object store: those of uploads under way, and of versions in use."""

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from rlserve.errors import AdapterError, GoneError, TooLargeError
from rlserve.lora.adapter import borrow
from rlserve.lora.whole.buckets import BucketSpec, WholeTensors
from rlserve.serving import rpc
from rlserve.waiting import Signal

_SENDER_PATIENCE = 10.0  # seconds that a rank waits for another which is sending the same bucket
MORE_ROOM = (
    "Give Ray a larger store on every node (`ray start --object-store-memory`, or for rlserve's own Ray "
    "RAY_DEFAULT_OBJECT_STORE_MEMORY_PROPORTION), with a /dev/shm to match"
)


class _Pooled(NamedTuple):
    spec: BucketSpec
    ref: Any
    data: np.ndarray  # a view, which outlives the process that put the object


@dataclass
class _Upload:
    expires: float
    sizes: dict[str, int] = field(default_factory=dict)  # of the buckets that it has claimed, by digest
    sending: set[str] = field(default_factory=set)


class BucketPool:
    def __init__(self, room: Callable[[], int], ttl: float) -> None:
        """`room` gives the bytes that buckets may take on a host. An upload that is silent for `ttl` is dropped."""
        self.room = room
        self._ttl = ttl
        self._buckets: dict[str, _Pooled] = {}
        self._uploads: dict[str, _Upload] = {}
        self._changed = Signal()

    @property
    def nbytes(self) -> int:
        """Of the buckets that are here, or on their way."""
        sizes = {digest: each.data.nbytes for digest, each in self._buckets.items()}
        for upload in self._uploads.values():
            sizes |= upload.sizes
        return sum(sizes.values())

    @property
    def has_uploads(self) -> bool:
        return bool(self._uploads)

    def require_fit(self, nbytes: int) -> None:
        if nbytes > (room := self.room()):
            raise TooLargeError(
                f"the weights have {nbytes:,} bytes; the object store has room for {room:,}. {MORE_ROOM}"
            )

    def begin(self, upload: str, nbytes: int) -> None:
        self.require_fit(nbytes)
        self._uploads.setdefault(upload, _Upload(0)).expires = time.monotonic() + self._ttl

    def renew(self, upload: str) -> _Upload:
        if upload not in self._uploads:
            raise GoneError(
                f"the service dropped these weights while they were sent: its publisher restarted, or heard nothing "
                f"of them for {self._ttl:g} s (lease_seconds). Nothing has changed; publish again"
            )
        self._uploads[upload].expires = time.monotonic() + self._ttl
        return self._uploads[upload]

    def knows(self, digest: str) -> bool:
        return digest in self._buckets or any(digest in each.sizes for each in self._uploads.values())

    async def claim(self, upload: str, digest: str, nbytes: int) -> bool:
        """Whether the caller must send this bucket. Of ranks that bring the same one, only the first must."""
        own = self.renew(upload)
        own.sizes[digest] = nbytes

        def settled() -> bool:
            others = (each for each in self._uploads.values() if each is not own)
            return digest in self._buckets or not any(digest in each.sending for each in others)

        await self._changed.until(settled, min(_SENDER_PATIENCE, self._ttl / 2))
        if needed := digest not in self._buckets:
            own.sending.add(digest)
        return needed

    async def add(self, upload: str, spec: BucketSpec, ref: Any) -> None:
        data = await rpc.get(ref)
        own = self.renew(upload)
        if data.nbytes != spec.nbytes or own.sizes.get(spec.digest) != spec.nbytes:
            raise AdapterError(f"a bucket has {data.nbytes:,} bytes, which isn't what was announced for it")
        self._buckets.setdefault(spec.digest, _Pooled(spec, ref, data))
        own.sending.discard(spec.digest)
        self._changed.notify()

    def end(self, upload: str) -> None:
        self._uploads.pop(upload, None)
        self._changed.notify()

    def filled(self, whole: WholeTensors) -> WholeTensors:
        """`whole` with its buffers."""
        if missing := [spec for spec in whole.specs if spec.digest not in self._buckets]:
            raise GoneError(
                f"{len(missing)} of the weights' {len(whole.specs)} buckets aren't in the service, whose publisher may "
                "have restarted while they were sent. Nothing has changed; publish again"
            )
        if any(self._buckets[spec.digest].spec != spec for spec in whole.specs):
            raise AdapterError("a bucket holds other tensors than the publish says")
        return replace(whole, buffers={spec.digest: borrow(self._buckets[spec.digest].data) for spec in whole.specs})

    async def references(self, whole: WholeTensors, lost: Collection[str]) -> dict[str, Any]:
        """By digest. Those among the `lost` died with their trainer, and are put again."""
        references = {}
        for spec in whole.specs:
            pooled = self._buckets[spec.digest]
            if lost and pooled.ref.hex() in lost:
                ref = await rpc.put(pooled.data)
                pooled = self._buckets[spec.digest] = _Pooled(spec, ref, await rpc.get(ref))
            references[spec.digest] = pooled.ref
        return references

    def keep_only(self, wholes: Iterable[WholeTensors]) -> None:
        """Frees all but the buckets of these versions, and of the uploads that are alive."""
        for upload in [key for key, each in self._uploads.items() if each.expires < time.monotonic()]:
            self.end(upload)
        needed = {spec.digest for whole in wholes for spec in whole.specs}
        needed.update(*(upload.sizes for upload in self._uploads.values()))
        for digest in self._buckets.keys() - needed:
            del self._buckets[digest]

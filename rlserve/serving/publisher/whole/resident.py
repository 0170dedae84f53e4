"""Which versions have their whole tensors in the object store. The others are read from the disk when asked for."""

import asyncio
import contextlib
import time
import uuid
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import ray

from rlserve.errors import ObjectStoreFullError, TooLargeError
from rlserve.lora.whole.buckets import BucketSpec, WholeTensors
from rlserve.protocol.versions import Version
from rlserve.serving import rpc
from rlserve.serving.launch.devices import this_node
from rlserve.serving.publisher.replica_tracker import ReplicaTracker
from rlserve.serving.publisher.store import Store
from rlserve.serving.publisher.versions import Versions
from rlserve.serving.publisher.whole.bucket_pool import MORE_ROOM, BucketPool

_STORE_SHARE = 0.8  # of a node's object store; the rest is for adapters and replies
_ROOM_WAIT = 5.0  # seconds; a replaced version is freed only a moment after its last request


def smallest_store(nodes: Collection[str]) -> float:
    """The bytes in the smallest object store among these nodes and this one."""
    wanted = {*nodes, this_node()["NodeID"]}
    return float(
        min(
            each["Resources"]["object_store_memory"]
            for each in ray.nodes()
            if each["NodeID"] in wanted and each["Alive"]
        )
    )


class Resident:
    """A bucket in use is pinned, so Ray can't spill it. This keeps the pinned ones within the store."""

    def __init__(self, store: Store, versions: Versions, tracker: ReplicaTracker, ttl: float) -> None:
        self.pool = BucketPool(self._room, ttl)
        self._store = store
        self._versions = versions
        self._tracker = tracker
        self._wholes: dict[str, WholeTensors] = {}  # by the version's digest, without buffers; least recent first
        self._in_use: Counter[str] = Counter()  # by a publish, a fetch or a download
        self._store_sizes: dict[frozenset[str], float] = {}
        self._loading = asyncio.Lock()

    def _room(self) -> int:
        nodes = frozenset(report.details["node"] for report in self._tracker.reports())
        if nodes not in self._store_sizes:
            self._store_sizes = {nodes: smallest_store(nodes)}
        return int(_STORE_SHARE * self._store_sizes[nodes])

    def has(self, version: Version) -> bool:
        """Whether workers can have all of it without the disk."""
        return not version.whole_tensors or version.digest in self._wholes

    def whole(self, version: Version) -> WholeTensors | None:
        return self._wholes.get(version.digest)

    @contextlib.contextmanager
    def using(self, digest: str, whole: WholeTensors | None = None) -> Iterator[None]:
        """Keeps a version's buckets meanwhile. `whole` brings in a new one, whose buckets are in the pool."""
        if whole is not None:
            self._wholes[digest] = whole.without_buffers()
        self._in_use[digest] += 1
        try:
            yield
        finally:
            self._in_use -= Counter([digest])

    async def begin_upload(self, upload: str, nbytes: int) -> None:
        self.pool.begin(upload, nbytes)

    async def renew_upload(self, upload: str) -> None:
        self.pool.renew(upload)

    async def add_bucket(self, upload: str, spec: BucketSpec, data: list[Any]) -> None:
        await self.pool.add(upload, spec, data[0])

    async def end_upload(self, upload: str) -> None:
        self.pool.end(upload)

    async def claim_bucket(self, upload: str, digest: str, nbytes: int) -> bool:
        self.pool.renew(upload)
        deadline = time.monotonic() + _ROOM_WAIT
        while not self.pool.knows(digest) and not self._make_room(nbytes):
            if time.monotonic() > deadline:
                raise TooLargeError(self._no_room())
            await asyncio.sleep(0.1)
            self.pool.renew(upload)
        return await self.pool.claim(upload, digest, nbytes)

    async def references(self, version: Version, lost: Collection[str]) -> dict[str, Any]:
        with self.using(version.digest):
            await self.load(version)
            # All workers lose the same buckets, and one put serves them.
            async with self._loading if lost else contextlib.nullcontext():
                return await self.pool.references(self._wholes[version.digest], lost)

    async def load(self, version: Version) -> WholeTensors:
        """Its tensors. Call it while `using` the version."""
        if version.digest not in self._wholes:
            async with self._loading:
                if version.digest not in self._wholes:
                    await self._read(version)
        self._wholes[version.digest] = self._wholes.pop(version.digest)
        return self.pool.filled(self._wholes[version.digest])

    async def _read(self, version: Version) -> None:
        upload = uuid.uuid4().hex
        self.pool.begin(upload, version.nbytes)
        try:
            buckets = self._store.read_buckets(version)
            specs = []
            while bucket := await asyncio.to_thread(next, buckets, None):
                specs.append(spec := bucket.spec)
                if not self.pool.knows(spec.digest) and not self._make_room(spec.nbytes):
                    raise ObjectStoreFullError(self._no_room())  # the worker asks again
                if await self.pool.claim(upload, spec.digest, spec.nbytes):
                    await self.pool.add(upload, spec, await rpc.put(bucket.buffer.numpy()))
            self._wholes[version.digest] = WholeTensors(tuple(specs), version.full)
        finally:
            self.pool.end(upload)

    def _make_room(self, nbytes: int) -> bool:
        """Lets go of versions that the disk has and that no request is running, the least recently used first."""
        needed = {lease.version.digest for lease in self._versions.leases.values() if not lease.hold}
        needed |= {version.digest for version in self._versions.held() if not version.durable}
        spare = [digest for digest in self._wholes if digest not in needed and digest not in self._in_use]
        while self.pool.nbytes + nbytes > self._room():
            if not spare:
                return False
            del self._wholes[spare.pop(0)]
            self.pool.keep_only(self._wholes.values())
            self._tracker.announce()
        return True

    def _no_room(self) -> str:
        held = [f"{each.name} v{each.version}" for each in self._versions.held() if each.digest in self._wholes]
        others = f" beside {', '.join(held)}, which are in use or only in memory" if held else ""
        return f"these weights don't fit into the object store's {self._room():,} bytes{others}. {MORE_ROOM}"

    def sweep(self) -> None:
        """Frees what no version and no upload needs."""
        live = {version.digest for version in self._versions.held()} | self._in_use.keys()
        if unused := self._wholes.keys() - live:
            self._tracker.announce()
        for digest in unused:
            del self._wholes[digest]
        self.pool.keep_only(self._wholes.values())

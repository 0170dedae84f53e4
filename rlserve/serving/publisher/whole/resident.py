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
ROOM_WAIT = 5.0  # seconds; a replaced version is freed only a moment after its last request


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
        self.waiting: set[str] = set()  # the leases of requests that wait for their turn, and so need no room yet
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
        deadline = time.monotonic() + ROOM_WAIT
        while not self.make_room({digest: nbytes}):
            if time.monotonic() > deadline:
                raise TooLargeError(self.no_room())
            await asyncio.sleep(0.1)
            self.pool.renew(upload)
        return await self.pool.claim(upload, digest, nbytes)

    async def references(self, version: Version, lost: Collection[str]) -> dict[str, Any]:
        """For a share that is on a replica already, and so must not wait for other requests to end."""
        with self.using(version.digest):
            await self.load(version, urgent=True)
            # All workers lose the same buckets, and one put serves them.
            async with self._loading if lost else contextlib.nullcontext():
                return await self.pool.references(self._wholes[version.digest], lost)

    async def bucket_sizes(self, version: Version) -> dict[str, int]:
        whole = self.whole(version) or (await asyncio.to_thread(self._store.read, version)).whole
        assert whole is not None
        return {spec.digest: spec.nbytes for spec in whole.specs}

    async def load(self, version: Version, urgent: bool = False) -> WholeTensors:
        """Its tensors. Call it while `using` the version."""
        if version.digest not in self._wholes:
            async with self._loading:
                if version.digest not in self._wholes:
                    await self._read(version, urgent)
        self._wholes[version.digest] = self._wholes.pop(version.digest)
        return self.pool.filled(self._wholes[version.digest])

    async def _read(self, version: Version, urgent: bool) -> None:
        upload = uuid.uuid4().hex
        self.pool.begin(upload, version.nbytes)
        try:
            buckets = self._store.read_buckets(version)
            specs = []
            while bucket := await asyncio.to_thread(next, buckets, None):
                specs.append(spec := bucket.spec)
                if not self.make_room({spec.digest: spec.nbytes}, urgent):
                    raise ObjectStoreFullError(self.no_room())  # the caller asks again
                if await self.pool.claim(upload, spec.digest, spec.nbytes):
                    await self.pool.add(upload, spec, await rpc.put(bucket.buffer.numpy()))
            self._wholes[version.digest] = WholeTensors(tuple(specs), version.full)
        finally:
            self.pool.end(upload)

    def make_room(self, buckets: dict[str, int], urgent: bool = False) -> bool:
        """Lets go of versions that the disk has, the least recently used first, until buckets of these sizes fit.

        Versions that requests are running go last, and only if it is `urgent`.
        """
        running = self._running()
        spare = sorted((each for each in self._evictable() if urgent or each not in running), key=running.__contains__)
        while (missing := sum(size for digest, size in buckets.items() if not self.pool.knows(digest))) and (
            self.pool.nbytes + missing > self._room()
        ):
            if not spare:
                return False
            del self._wholes[spare.pop(0)]
            self.pool.keep_only(self._wholes.values())
            self._tracker.announce()
        return True

    def room_may_come(self) -> bool:
        """Whether a request or an upload that will end takes any of the store."""
        return self.pool.has_uploads or not self._running().isdisjoint(self._evictable())

    def _running(self) -> set[str]:
        leases = self._versions.leases.items()
        return {lease.version.digest for key, lease in leases if not lease.hold and key not in self.waiting}

    def _evictable(self) -> list[str]:
        only_here = {version.digest for version in self._versions.held() if not version.durable}
        return [digest for digest in self._wholes if digest not in only_here and digest not in self._in_use]

    def no_room(self) -> str:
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

"""Which versions' bytes are in Ray's object store, from where the workers read them.

A version there is one `PackedWeights` object, with its branches and the list of its buckets, and one object for each
bucket. Workers read the very objects that the trainer put. An object dies with the process that put it, and the
publisher then puts it again.
"""

import asyncio
import contextlib
import functools
import time
import uuid
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import ray
from cachetools import LRUCache

from rlserve.config import ServeConfig
from rlserve.errors import GoneError, ObjectStoreFullError, StorageError, TooLargeError, UnavailableError
from rlserve.protocol.messages import PackedBucket, PackedWeights, Version
from rlserve.serving import rpc
from rlserve.serving.launch.placement import this_node
from rlserve.serving.publisher.pool import BucketPool
from rlserve.serving.publisher.replicas import ReplicaTracker
from rlserve.serving.publisher.store import Store
from rlserve.serving.publisher.versions import Versions
from rlserve.waiting import spawn
from rlserve.weights.value import Bucket, Weights, WholeTensors

_BUCKET_SHARE = 0.8  # of a node's object store; the rest is for branches and replies
_ROOM_WAIT = 5.0  # seconds to wait for room, since a replaced version is freed only a moment after its last request
_TURN_POLL = 10.0  # seconds after which the ingress is told to ask for its turn again
_MORE_ROOM = (
    "Give Ray a larger store on every node (`ray start --object-store-memory`, or for rlserve's own Ray "
    "RAY_DEFAULT_OBJECT_STORE_MEMORY_PROPORTION), with a /dev/shm to match"
)


class _Waiter(NamedTuple):
    versions: list[Version]  # those of its stack that have whole tensors
    outcome: asyncio.Future[Exception | None]


class Resident:
    """Ray can't spill a bucket that is in use, so this keeps them within the store. The rest stay on the disk."""

    def __init__(self, config: ServeConfig, store: Store, versions: Versions, workers: ReplicaTracker) -> None:
        self.pool = BucketPool(config.lease_seconds)
        self._store = store
        self._versions = versions
        self._workers = workers
        # These three are by the version's digest.
        self.packed: LRUCache[str, Any] = LRUCache(config.max_cpu_loras)  # references to `PackedWeights`
        self._wholes: dict[str, WholeTensors] = {}  # whose buckets are all in the pool, least recently used first
        self._in_use: Counter[str] = Counter()  # by a publish, a fetch or a download
        self._waiters: dict[tuple[str, ...], _Waiter] = {}  # requests by their leases, oldest first
        # All workers ask for the same version at once, and one read or put serves them.
        self._loading_packed = asyncio.Lock()
        self._loading_buckets = asyncio.Lock()

    # For a publish.

    def begin_upload(self, upload: str, nbytes: int) -> None:
        if nbytes > (room := self._room()):
            raise TooLargeError(
                f"the weights have {nbytes:,} bytes; the object store has room for {room:,}. {_MORE_ROOM}"
            )
        self.pool.begin(upload)

    async def claim_bucket(self, upload: str, digest: str, nbytes: int) -> bool:
        self.pool.renew(upload)
        deadline = time.monotonic() + _ROOM_WAIT
        while not self._make_room({digest: nbytes}):
            if time.monotonic() > deadline:
                raise TooLargeError(self._no_room())
            await asyncio.sleep(0.1)
            self.pool.renew(upload)
        return await self.pool.claim(upload, digest, nbytes)

    def is_crowded(self) -> bool:
        """Whether a whole new copy of the largest version would only just fit, or not at all."""
        copy = max((whole.nbytes for whole in self._wholes.values()), default=0)
        return self.pool.nbytes + 1.25 * copy > self._room()

    @contextlib.contextmanager
    def receiving(self, weights: Weights) -> Iterator[Weights]:
        """Gives the weights with the buffers of the buckets that were uploaded for them, and keeps those meanwhile."""
        if weights.whole is None:
            yield weights
            return
        filled = Weights(weights.branches, self.pool.filled(weights.whole))
        self._wholes[filled.digest] = weights.whole.without_buffers()
        with self.using(filled.digest):
            yield filled

    async def living_reference(self, version: Version) -> Any:
        """A reference with which a stored version can be published again. Call it while `using` the version."""
        if version.whole_tensors:
            await self.load(version)
        ref = await self.reference(version, None)
        try:
            await rpc.get(ref)
        except UnavailableError:  # it has died with its trainer
            return await self.reference(version, ref.hex())
        return ref

    # For the workers.

    def has_buckets(self, version: Version) -> bool:
        """Whether all of the version's buckets are here, which is true of a version that has none."""
        return not version.whole_tensors or version.digest in self._wholes

    async def reference(self, version: Version, lost: str | None) -> Any:
        """A reference to the version's `PackedWeights`. They are put again if there is none, or if it is `lost`."""
        async with self._loading_packed:
            ref = self.packed.get(version.digest)
            if ref is None or (lost and ref.hex() == lost):
                # Without branches, the list of buckets is all that the object holds.
                whole = None if version.layers else self._wholes.get(version.digest)
                weights = Weights(whole=whole) if whole else await self._read(version)
                ref = self.packed[version.digest] = await rpc.put(PackedWeights.of(weights))
            return ref

    async def bucket_references(
        self, version: Version, lost: Collection[str], held: Mapping[str, int]
    ) -> list[PackedBucket]:
        """References to the buckets. The load is urgent, because the share that needs them is on a replica already."""
        with self.using(version.digest):
            whole = await self.load(version, urgent=True)
            async with self._loading_buckets if lost else contextlib.nullcontext():
                return await self.pool.references(whole, lost, held)

    # For requests whose whole tensors don't all fit. They take turns here, before they are dispatched: a share that
    # waited on a replica would keep out the very shares that must finish to make room for it.

    def must_wait(self, version: Version) -> bool:
        """While any request waits, new requests for evictable versions wait too. Otherwise none could be evicted."""
        return version.durable and (bool(self._waiters) or not self.has_buckets(version))

    async def take_turn(self, leases: dict[str, Version]) -> bool:
        """Gives whether the request may be dispatched. It keeps its place for as long as its leases last."""
        if (waiter := self._waiters.get(key := tuple(leases))) is None:
            if not self._waiters:
                spawn(self._serve_waiters())
            wanted = [each for each in leases.values() if each.whole_tensors]
            waiter = self._waiters[key] = _Waiter(wanted, asyncio.get_running_loop().create_future())
        done, _ = await asyncio.wait([waiter.outcome], timeout=_TURN_POLL)
        if done and (error := waiter.outcome.result()):
            raise error
        return bool(done)

    async def _serve_waiters(self) -> None:
        while self._waiters:
            leases, first = next(iter(self._waiters.items()))
            try:
                with self.using(*(version.digest for version in first.versions)):
                    for version in first.versions:
                        await self._load_when_there_is_room(version, leases)
            except Exception as error:
                self._waiters.pop(leases).outcome.set_result(error)
                continue
            # Every request whose buckets are now loaded is released too, so that one disk read serves many.
            for leases, waiter in list(self._waiters.items()):
                if waiter is first or all(map(self.has_buckets, waiter.versions)):
                    self._waiters.pop(leases).outcome.set_result(None)

    async def _load_when_there_is_room(self, version: Version, leases: tuple[str, ...]) -> None:
        whole = self._wholes.get(version.digest) or (await self._read(version)).whole
        assert whole is not None
        sizes = {spec.digest: spec.nbytes for spec in whole.specs}
        deadline = time.monotonic() + _ROOM_WAIT
        while any(lease in self._versions.leases for lease in leases):
            with contextlib.suppress(ObjectStoreFullError):  # an upload has taken the room meanwhile
                if self._make_room(sizes):
                    await self.load(version)
                    return
            if self.pool.uploads or not self._running().isdisjoint(self._evictable()):
                deadline = time.monotonic() + _ROOM_WAIT  # room will come when that upload or request ends
            elif time.monotonic() > deadline:
                raise TooLargeError(self._no_room())
            await asyncio.sleep(0.05)
        raise UnavailableError(f"the request's lease ended while it waited for room for {version.name}")

    # From the disk.

    async def load(self, version: Version, urgent: bool = False) -> WholeTensors:
        """The version's whole tensors, once their buckets are in the pool. They are read from the disk if need be."""
        with self.using(version.digest):
            if not self.has_buckets(version):
                async with self._loading_buckets:
                    if not self.has_buckets(version):
                        weights = await self._read(version)
                        with self._noting_damage(version):
                            await self.put_buckets(weights, self._store.read_buckets(version, weights), urgent)
            whole = self._wholes[version.digest] = self._wholes.pop(version.digest)  # now the most recently used
            return whole

    async def verify_buckets(self) -> None:
        """Reads every stored bucket once. That takes too long for a start to wait, and `load` checks them too."""
        for version in self._versions.held():
            if version.whole_tensors and not self._versions.damage(version):
                with contextlib.suppress(StorageError, GoneError):
                    buckets = self._store.read_buckets(version, await self._read(version))
                    with self._noting_damage(version):
                        while await asyncio.to_thread(next, buckets, None):
                            pass

    async def put_buckets(self, weights: Weights, buckets: Iterator[Bucket], urgent: bool = False) -> None:
        """The publisher's own upload. It takes one bucket at a time, so that the process never holds them all."""
        assert weights.whole is not None
        upload = uuid.uuid4().hex
        self.begin_upload(upload, weights.whole.nbytes)
        try:
            while bucket := await asyncio.to_thread(next, buckets, None):
                spec = bucket.spec
                if not self._make_room({spec.digest: spec.nbytes}, urgent):
                    raise ObjectStoreFullError(self._no_room())  # the caller asks again
                if await self.pool.claim(upload, spec.digest, spec.nbytes):
                    await self.pool.add(upload, spec, await rpc.put(bucket.buffer.numpy()))
            self._wholes[weights.digest] = weights.whole.without_buffers()
        finally:
            self.pool.end(upload)

    async def _read(self, version: Version) -> Weights:
        with self._noting_damage(version):
            return await asyncio.to_thread(self._store.read, version)

    @contextlib.contextmanager
    def _noting_damage(self, version: Version) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            if self._versions.mark_damaged(version, error):
                rpc.log.error(error.message)
            raise

    # Making room.

    def sweep(self) -> None:
        """Frees what no version and no upload needs."""
        needed = {version.digest for version in self._versions.held()} | self._in_use.keys()
        if unused := (self.packed.keys() | self._wholes.keys()) - needed:
            self._workers.announce()  # they may have loaded a version whose commit failed
        for digest in unused:
            self.packed.pop(digest, None)
            self._wholes.pop(digest, None)
        self.pool.keep_only(self._wholes.values())

    @contextlib.contextmanager
    def using(self, *digests: str) -> Iterator[None]:
        """These versions are neither evicted nor swept meanwhile."""
        self._in_use.update(digests)
        try:
            yield
        finally:
            self._in_use -= Counter(digests)

    def _make_room(self, sizes: dict[str, int], urgent: bool = False) -> bool:
        """Evicts versions, the least recently used first, until buckets with these digests and sizes fit.

        Versions that requests are running go last, and only if it is `urgent`.
        """
        running = self._running()
        spare = sorted((each for each in self._evictable() if urgent or each not in running), key=running.__contains__)
        while (missing := sum(size for digest, size in sizes.items() if not self.pool.knows(digest))) and (
            self.pool.nbytes + missing > self._room()
        ):
            if not spare:
                return False
            del self._wholes[spare.pop(0)]
            self.pool.keep_only(self._wholes.values())
            self._workers.announce()
        return True

    def _running(self) -> set[str]:
        """The digests that dispatched requests need. A hold, or a request that waits for its turn, needs no room."""
        waiting = {key for leases in self._waiters for key in leases}
        leases = self._versions.leases.items()
        return {lease.version.digest for key, lease in leases if not lease.hold and key not in waiting}

    def _evictable(self) -> list[str]:
        only_here = {version.digest for version in self._versions.held() if not version.durable}
        return [digest for digest in self._wholes if digest not in only_here and digest not in self._in_use]

    def _room(self) -> int:
        """The bytes that buckets may take. Each node that has a worker keeps a copy of them."""
        nodes = frozenset(report.details["node"] for report in self._workers.reports())
        return int(_BUCKET_SHARE * smallest_store(nodes))

    def _no_room(self) -> str:
        held = [f"{each.name} v{each.version}" for each in self._versions.held() if each.digest in self._wholes]
        others = f" beside {', '.join(held)}, which are in use or only in memory" if held else ""
        return f"these weights don't fit into the object store's {self._room():,} bytes{others}. {_MORE_ROOM}"


@functools.lru_cache(1)
def smallest_store(nodes: frozenset[str]) -> float:
    """The bytes in the smallest object store among these nodes and this one."""
    wanted = {*nodes, this_node()["NodeID"]}
    alive = [each for each in ray.nodes() if each["NodeID"] in wanted and each["Alive"]]
    return float(min(each["Resources"]["object_store_memory"] for each in alive))

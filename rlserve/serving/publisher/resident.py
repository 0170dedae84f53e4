"""Requests take turns at the object store when their whole tensors don't all fit into it.

They wait here, before they are dispatched. A share that waited on a replica would keep out the very shares that must
finish to make room for it.
"""

import asyncio
import contextlib
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import ray

from rlserve.errors import AdapterError, GoneError, ObjectStoreFullError, TooLargeError, UnavailableError
from rlserve.protocol.messages import Version
from rlserve.serving import rpc
from rlserve.serving.launch.placement import this_node
from rlserve.serving.publisher.replica_tracker import ReplicaTracker
from rlserve.serving.publisher.store import Store
from rlserve.serving.publisher.versions import Versions
from rlserve.waiting import Signal, spawn
from rlserve.weights.value import BucketSpec, WholeTensors, borrow

# MERGED: The buckets that the service keeps in the object store: those of uploads under way, and of versions in use.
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


# MERGED: Which versions have their whole tensors in the object store. The others are read from the disk when asked for.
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


_POLL = 10.0  # seconds after which the ingress is told to ask again


class _Waiter(NamedTuple):
    versions: list[Version]  # those with whole tensors
    outcome: asyncio.Future[Exception | None]


class Turns:
    def __init__(
        self,
        resident: Resident,
        versions: Versions,
        noting_damage: Callable[[Version], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._resident = resident
        self._noting_damage = noting_damage
        self._versions = versions
        self._waiters: dict[tuple[str, ...], _Waiter] = {}  # by their leases, oldest first

    def is_ready(self, version: Version | None) -> bool:
        """Whether a request needs no turn. While any waits, those for versions that could make room queue behind it."""
        if version is None or not (version.whole_tensors and version.durable):
            return True
        return self._resident.has(version) and not self._waiters

    async def take(self, leases: dict[str, Version]) -> bool:
        """Gives whether the request may be dispatched. It keeps its place for as long as its leases last."""
        if (waiter := self._waiters.get(key := tuple(leases))) is None:
            if not self._waiters:
                spawn(self._serve())
            wanted = [each for each in leases.values() if each.whole_tensors]
            waiter = self._waiters[key] = _Waiter(wanted, asyncio.get_running_loop().create_future())
            self._resident.waiting.update(key)
        done, _ = await asyncio.wait([waiter.outcome], timeout=_POLL)
        if done and (error := waiter.outcome.result()):
            raise error
        return bool(done)

    async def _serve(self) -> None:
        while self._waiters:
            key, first = next(iter(self._waiters.items()))
            try:
                await self._bring_in(key, first.versions)
            except Exception as error:
                self._let_go(key, error)
                continue
            self._let_go(key)
            # All whose weights are in the store go with it, so that one read from the disk serves many requests.
            for key, waiter in list(self._waiters.items()):
                if all(map(self._resident.has, waiter.versions)):
                    self._let_go(key)

    def _let_go(self, key: tuple[str, ...], error: Exception | None = None) -> None:
        self._resident.waiting.difference_update(key)
        self._waiters.pop(key).outcome.set_result(error)

    async def _bring_in(self, leases: tuple[str, ...], versions: list[Version]) -> None:
        with contextlib.ExitStack() as stack:
            for version in versions:
                stack.enter_context(self._resident.using(version.digest))
            for version in versions:
                with self._noting_damage(version):
                    await self._load(leases, version)

    async def _load(self, leases: tuple[str, ...], version: Version) -> None:
        sizes = await self._resident.bucket_sizes(version)
        deadline = time.monotonic() + ROOM_WAIT
        while any(lease in self._versions.leases for lease in leases):
            with contextlib.suppress(ObjectStoreFullError):  # an upload has taken the room meanwhile
                if self._resident.make_room(sizes):
                    await self._resident.load(version)
                    return
            if self._resident.room_may_come():
                deadline = time.monotonic() + ROOM_WAIT
            elif time.monotonic() > deadline:
                raise TooLargeError(self._resident.no_room())
            await asyncio.sleep(0.05)
        raise UnavailableError(f"the request's lease ended while it waited for room for {version.name}")

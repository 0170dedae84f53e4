"""Every change to the stored versions: a publish from top to bottom, other changes, and the clean-up after them."""

import asyncio
import contextlib
import json
import math
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from cachetools import LRUCache

from rlserve.config import DEFAULT_ADAPTER, ServeConfig
from rlserve.errors import ConflictError, GoneError, InvalidRequestError, RLServeError, StorageError, TooLargeError
from rlserve.lora.formats import read_adapter
from rlserve.lora.runtime import check_weights
from rlserve.lora.table import LayerTable
from rlserve.protocol.messages import Cursor, Lora, PackedWeights, PublishOptions, Sender, Version, check_name
from rlserve.serving import rpc
from rlserve.serving.publisher.replicas import ReplicaTracker
from rlserve.serving.publisher.resident import Resident
from rlserve.serving.publisher.store import Store
from rlserve.serving.publisher.versions import AdapterIndex, Versions
from rlserve.waiting import spawn, within
from rlserve.weights.value import DTYPES, Weights

T = TypeVar("T")
_CONFIRM_WAIT = 2.0  # seconds to wait for the workers, plus one per 100 MB. A slower one fetches the version on demand


class PathRequest(NamedTuple):
    """A request whose `local_path` is being published."""

    lease: str
    lora: Lora
    source: str


class Publish(NamedTuple):
    """What a publish asks for."""

    name: str
    ref: Any  # the object reference of its `PackedWeights`, whose buckets have been uploaded already
    options: PublishOptions
    sender: Sender | None = None
    request: PathRequest | None = None
    going_back: bool = False  # it repeats an earlier version on purpose, and so is never taken for a late rank's


class _Outcome(NamedTuple):
    version: Version
    new: bool
    cursor: Cursor  # the change that the workers should confirm
    notes: list[str]


@dataclass(eq=False)
class Writer:
    config: ServeConfig
    table: LayerTable
    store: Store
    versions: Versions
    resident: Resident
    workers: ReplicaTracker

    def __post_init__(self) -> None:
        self.counts = Counter(published=0, unchanged=0, refused=0, bytes=0, sent_bytes=0)
        self.seconds = {"validate": 0.0, "store": 0.0, "confirm": 0.0}
        self.uncommitted: list[Version] = []  # the version that workers are loading while the disk is written
        self._staging = asyncio.Lock()
        self._serials: LRUCache[tuple[str, str], int] = LRUCache(4096)  # each sender's latest publish, by name

    async def publish(self, publish: Publish) -> tuple[Version, list[str]]:
        """Checks the weights, commits them, and waits briefly for the workers. Gives the version, and any notes."""
        began = time.perf_counter()
        try:
            check_name(publish.name)
            packed = await within(self.config.request_timeout, "the adapter's bytes", rpc.get(publish.ref))
            with self.resident.receiving(packed.open()) as weights:
                draft = await self._draft(publish, weights)
                validated = time.perf_counter()
                async with self._staged(draft, weights, publish.options):
                    outcome = await self._exclusively(lambda: self._make_newest(publish, draft, weights))
        except RLServeError as error:
            self.note_refused(publish.name, error.message)
            raise
        stored = time.perf_counter()
        try:
            await self.workers.wait_for_reachable(outcome.cursor, _CONFIRM_WAIT + draft.nbytes / 1e8)
        finally:
            if outcome.new:
                phases = {"validate": validated - began, "store": stored - validated}
                self._note_published(outcome.version, phases | {"confirm": time.perf_counter() - stored})
        return outcome.version, outcome.notes

    async def _draft(self, publish: Publish, weights: Weights) -> Version:
        """Checks and hashes the weights, and gives a version that has no number yet."""
        options, sender = publish.options, publish.sender
        if not (options.durable or weights.full):
            raise InvalidRequestError("durable=False is for full weights; an adapter is always stored", "durable")
        await asyncio.gather(asyncio.to_thread(self._check, weights), asyncio.to_thread(lambda: weights.digest))
        sent_bytes = weights.branch_bytes + sender.uploaded_bytes if sender else weights.nbytes
        return Version(
            publish.name,
            weights.digest,
            len(weights.layers),
            weights.nbytes,
            options.step,
            options.int_id,
            source=publish.request.source if publish.request else None,
            whole_tensors=len(weights.whole_shapes),
            full=weights.full,
            durable=options.durable,
            as_deltas=bool(weights.full and weights.whole and any(each.base for each in weights.whole.buckets())),
            sent_bytes=0 if publish.going_back else sent_bytes,
            changed=sender.changed if sender else None,
        )

    def _check(self, weights: Weights) -> None:
        """Refuses any weights that a worker would refuse later."""
        config = self.config
        if weights.full:  # their sender has looked for NaN, while each tensor was in the CPU's cache
            self.table.check(weights)
            return
        if weights.nbytes > (limit := config.max_adapter_bytes):
            raise TooLargeError(f"the adapter has {weights.nbytes:,} bytes; max_adapter_bytes is {limit:,}")
        lora_dtype = DTYPES[config.lora_dtype] if config.lora_dtype else None
        slot_rank = config.max_lora_rank if config.compile else None
        check_weights(weights, self.table, lora_dtype, slot_rank, config.max_device_lora_bytes)
        weights.check_finite()

    @contextlib.asynccontextmanager
    async def _staged(self, draft: Version, weights: Weights, options: PublishOptions) -> AsyncIterator[None]:
        """Full weights are slow to write, so they are written before the publish locks the state folder."""
        if not (draft.full and draft.durable):
            yield
            return

        async def stage() -> None:
            # A rank that repeats another's publish makes no new version, and so writes nothing.
            if self.versions.is_new(self._propose(draft, options)):
                await asyncio.to_thread(self.store.stage, weights)

        async def unstage() -> None:
            # A caller that gives up stops neither the write nor the commit, so this waits for both.
            try:
                await asyncio.gather(staging, return_exceptions=True)
                async with self.store.changing:
                    await asyncio.to_thread(self.store.unstage)
            finally:
                self._staging.release()

        await self._staging.acquire()
        staging = spawn(stage())
        try:
            await asyncio.shield(staging)
            yield
        finally:
            await asyncio.shield(spawn(unstage()))

    async def _exclusively(self, change: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Runs one change to the state folder. Once it has begun, it finishes even if the caller gives up."""
        await self.store.changing.acquire()
        task = spawn(change())
        task.add_done_callback(lambda _: self.store.changing.release())
        return await asyncio.shield(task)

    async def _make_newest(self, publish: Publish, draft: Version, weights: Weights) -> _Outcome:
        """Numbers the draft, announces it to the workers, and commits it."""
        options, sender, request = publish.options, publish.sender, publish.request
        draft = replace(draft, published_at=time.time())
        if sender is not None:
            if sender.serial < self._serials.get((sender.id, draft.name), 0):
                raise ConflictError(f"this client has since made a later publish of {draft.name}")
            self._serials[sender.id, draft.name] = sender.serial
        earlier = self.versions.late_repeat(draft, options.if_version, sender, self.store.service["started_at"])
        if earlier and not publish.going_back:
            newest = self.versions.resolve(draft.name)
            note = (
                f"step {earlier.step} was version {earlier.version} already, so this counts as a late rank and step "
                f"{newest.step} stays the newest. To go back on purpose, publish with if_version={newest.version}"
            )
            return _Outcome(earlier, False, self.workers.cursor, [note])

        entry = self._propose(draft, options)
        version, new = entry.kept[-1], self.versions.is_new(entry)
        if request is not None:  # a request that will be refused must publish nothing
            self.versions.require_awake(request.lease)
            version.require(min_version=request.lora.min_version, digest=request.lora.digest, int_id=draft.int_id)
        if new:
            # Workers cache by digest, so they can fetch while the disk is written: no request names the version yet.
            self.resident.packed[version.digest] = publish.ref
            self.uncommitted = [version]
            self.workers.announce(publish=True)
        cursor = self.workers.cursor
        try:
            await self._commit(entry, weights if new else None)
        finally:
            self.uncommitted = []
        if new and entry.pinned:
            cursor = self.workers.announce()  # the pin moves to the new version
        if request is not None:
            self.versions.lease(request.lease, version)
        return _Outcome(version, new, cursor, [])

    def _propose(self, draft: Version, options: PublishOptions) -> AdapterIndex:
        if self.versions.newest_of(draft.name) is None and len(self.versions.newest()) >= self.config.max_adapters:
            raise TooLargeError(f"max_adapters is {self.config.max_adapters}: remove an adapter first", "name")
        return self.versions.publishing(draft, options.keep, options.if_version)

    async def _commit(self, entry: AdapterIndex, weights: Weights | None = None) -> None:
        """Writes the entry on another thread, and then notes it in memory. Requests see it only once it is on disk."""
        if entry != self.versions.entries.get(entry.name):
            await asyncio.to_thread(self.store.commit, entry, weights)
            self.versions.commit(entry)

    def _note_published(self, version: Version, phases: dict[str, float]) -> None:
        self.counts.update(published=1, unchanged=int(version.unchanged))
        self.counts.update(bytes=version.nbytes, sent_bytes=version.sent_bytes or 0)
        for phase, seconds in phases.items():
            self.seconds[phase] += seconds
        shown = "name", "version", "digest", "step", "unchanged", "nbytes", "sent_bytes", "changed"
        fields = {key: getattr(version, key) for key in shown}
        line = {"event": "publish", **fields, **{f"{key}_ms": round(1000 * s, 1) for key, s in phases.items()}}
        (rpc.log.warning if version.unchanged else rpc.log.info)(json.dumps(line))

    def note_refused(self, name: str, reason: str) -> None:
        self.counts["refused"] += 1
        rpc.log.warning(json.dumps({"event": "publish_refused", "name": name, "error": reason}))

    # Other changes.

    async def republish(self, name: str, source: Lora, options: PublishOptions, sender: Sender | None) -> Version:
        """Makes a version that the service still has the newest of `name`."""
        try:
            kept = self.versions.requested(source)
        except GoneError:
            # Another rank, or an earlier attempt, may have made this very rollback, which then retired its source.
            newest = self.versions.newest_of(name)
            if newest is None or (newest.digest, newest.step) != (source.digest, options.step):
                raise
            kept = self.versions.requested(Lora(name=name))
        lease = f"republish/{uuid.uuid4().hex}"
        self.versions.lease(lease, kept, seconds=math.inf)
        try:
            with self.resident.using(kept.digest):
                ref = await self.resident.living_reference(kept)
                version, _ = await self.publish(Publish(name, ref, options, sender, going_back=True))
            return version
        finally:
            self.versions.release(lease)

    async def change(self, propose: Callable[[], AdapterIndex]) -> None:
        """Commits a change that brings no weights, such as a removal or a pin."""

        async def commit() -> None:
            await self._commit(propose())
            self.workers.announce()

        await self._exclusively(commit)
        await self.sweep()
        async with self.store.changing:
            with contextlib.suppress(StorageError):  # a removal may have made room for the service's record
                await asyncio.to_thread(self.store.save_service)
        await self.workers.wait_for_reachable(self.workers.cursor, _CONFIRM_WAIT)

    # Starting, cleaning up and stopping.

    def verify_stored(self) -> None:
        """Marks the stored versions that are damaged, or that this service's settings would refuse."""
        for version in self.versions.held():
            try:
                self._check(self.store.read(version))
            except RLServeError as error:
                if not isinstance(error, StorageError | GoneError):
                    label = f"the stored version {version.version} of {version.name}"
                    error = StorageError(f"{label} doesn't fit this service: {error.message}")
                self.versions.mark_damaged(version, error)
                rpc.log.error(error.message)

    async def publish_lora_path(self) -> None:
        """A restart doesn't undo a publish that replaced the start-up adapter, unless its file has changed."""
        config = self.config
        if not config.lora_path or config.lora_backend != "peft":
            return
        weights = read_adapter(config.lora_path, table=self.table, max_bytes=config.max_adapter_bytes)
        if weights.digest != self.store.service.get("static") or not self.versions.newest_of(DEFAULT_ADAPTER):
            try:
                with self.resident.using(weights.digest):
                    if weights.whole:
                        await self.resident.put_buckets(weights, weights.whole.buckets())
                    ref = await rpc.put(PackedWeights.of(weights))
                    await self.publish(Publish(DEFAULT_ADAPTER, ref, PublishOptions()))
            except StorageError as error:  # starting without it would give its requests other weights
                raise StorageError(f"{error.message}. Start without lora_path to remove stored versions") from None
            self.store.write_service(static=weights.digest)

    async def sweep(self) -> None:
        """Frees the retired versions whose last lease has ended: in the workers, the object store and on the disk."""
        async with self.store.changing:  # a commit under way has copied the list of retired versions
            if freed := self.versions.sweep():
                self.workers.announce()
            self.resident.sweep()
        if freed:  # the deletion finishes even if the caller of `remove` gives up
            await asyncio.shield(spawn(asyncio.to_thread(self.store.delete, *freed)))

"""Every change to the stored adapters: a publish from top to bottom, and the work on the disk that follows it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from cachetools import LRUCache

from rlserve.config import DEFAULT_ADAPTER, ServeConfig
from rlserve.errors import (
    ConflictError,
    InvalidRequestError,
    RLServeError,
    StorageError,
    TooLargeError,
    UnavailableError,
)
from rlserve.lora.formats import read_adapter
from rlserve.lora.table import LayerTable
from rlserve.protocol.messages import Cursor, Lora, PackedWeights, PublishOptions, Sender, Version, check_name
from rlserve.serving import rpc
from rlserve.serving.publisher.adapter_refs import AdapterRefs
from rlserve.serving.publisher.modes import Modes
from rlserve.serving.publisher.replica_tracker import ReplicaTracker
from rlserve.serving.publisher.status import PublishLog, late_note
from rlserve.serving.publisher.store import Store
from rlserve.serving.publisher.versions import AdapterIndex, Versions
from rlserve.serving.uploads import uploaded
from rlserve.waiting import spawn, within
from rlserve.weights.value import Weights

T = TypeVar("T")
_CONFIRM_WAIT = 2.0  # and a second more for each 100 MB; a worker that misses the announcement fetches on demand


class PathRequest(NamedTuple):
    """A request whose `local_path` is being published."""

    lease: str
    lora: Lora
    source: str


class _Outcome(NamedTuple):
    """What a publish came to."""

    version: Version
    new: bool
    cursor: Cursor  # the change that workers should confirm
    notes: list[str]


def _draft(name: str, weights: Weights, options: PublishOptions, source: str | None) -> Version:
    return Version(
        name,
        weights.digest,
        len(weights.layers),
        weights.nbytes,
        options.step,
        options.int_id,
        source,
        whole_tensors=len(weights.whole_shapes),
        full=weights.full,
        durable=options.durable,
    )


class Writer:
    def __init__(
        self,
        config: ServeConfig,
        store: Store,
        versions: Versions,
        refs: AdapterRefs,
        tracker: ReplicaTracker,
        modes: Modes,
    ) -> None:
        self.log = PublishLog()
        self.staged: list[Version] = []  # being broadcast, and not yet committed
        self._config = config
        self._store = store
        self._versions = versions
        self._refs = refs
        self._tracker = tracker
        self._modes = modes
        self._tending = asyncio.Lock()  # for the work on the disk that no publish waits for
        self._staging = asyncio.Lock()
        self._spare_bytes = 0  # of the spare file to make: a trainer's next version has the size of its last
        self._serials: LRUCache[tuple[str, str], int] = LRUCache(4096)  # each sender's latest publish, by name

    async def publish(
        self,
        name: str,
        ref: Any,
        options: PublishOptions,
        sender: Sender | None = None,
        request: PathRequest | None = None,
        going_back: bool = False,
    ) -> tuple[Version, list[str]]:
        """Gives the version, and notes for the sender. With `going_back`, it can't be a late rank's."""
        began = time.perf_counter()
        try:
            check_name(name)
            weights = (await within(self._config.request_timeout, "the adapter's bytes", rpc.get(ref))).open()
            if not (options.durable or weights.full):
                raise InvalidRequestError("durable=False is for full weights; an adapter is always stored", "durable")
            with self._with_buckets(weights) as weights:
                checks = asyncio.to_thread(self._refs.validate, weights), asyncio.to_thread(lambda: weights.digest)
                await asyncio.gather(*checks)
                draft = _draft(name, weights, options, request.source if request else None)
                validated = time.perf_counter()
                async with self._staged_on_disk(weights, draft, options):
                    made = await self._exclusively(
                        lambda: self._make_newest(draft, weights, ref, options, sender, request, going_back)
                    )
        except RLServeError as error:
            self.log.refused(name, error.message)
            raise
        stored = time.perf_counter()

        def confirmed() -> bool:
            reachable = {report.id for report in self._tracker.reachable() if report.state != "starting"}
            return not any(report.id in reachable for report in self._tracker.behind(made.cursor))

        try:
            await self._tracker.until(confirmed, _CONFIRM_WAIT + draft.nbytes / 1e8)
        finally:
            if made.new:
                phases = {"validate": validated - began, "store": stored - validated}
                self.log.published(made.version, phases | {"confirm": time.perf_counter() - stored})
        return made.version, made.notes

    async def republish(
        self, name: str, source: Version, options: PublishOptions, sender: Sender | None
    ) -> tuple[Version, list[str]]:
        """Makes a version that the service still has the newest of `name`. The caller holds a lease on it."""
        resident = self._refs.resident
        with resident.using(source.digest):
            if source.whole_tensors:
                with self._refs.noting_damage(source):
                    await resident.load(source)
            ref = await self._refs.reference(source, None)
            try:
                await rpc.get(ref)
            except UnavailableError:  # it has died with its trainer
                ref = await self._refs.reference(source, ref.hex())
            return await self.publish(name, ref, options, sender, going_back=True)

    @contextlib.contextmanager
    def _with_buckets(self, weights: Weights) -> Iterator[Weights]:
        """The weights with the buffers of their whole tensors, which were uploaded ahead of them."""
        if weights.whole is None:
            yield weights
            return
        resident = self._refs.resident
        filled = Weights(weights.branches, resident.pool.filled(weights.whole))
        with resident.using(filled.digest, weights.whole):
            yield filled

    @contextlib.asynccontextmanager
    async def _staged_on_disk(self, weights: Weights, draft: Version, options: PublishOptions) -> AsyncIterator[None]:
        """Full weights take long to write, so that comes before their turn, and holds up no other change."""
        if weights.whole is None or not (weights.full and options.durable):
            yield
            return
        whole = weights.whole

        async def write() -> None:
            before = self._versions.entries.get(draft.name) or AdapterIndex(draft.name)
            if self._propose(before, draft, options).last > before.last:  # or a rank repeats another's publish
                await asyncio.to_thread(self._store.stage, whole)

        await self._staging.acquire()
        writing = spawn(write())
        try:
            await asyncio.shield(writing)
            yield
        finally:
            await asyncio.shield(spawn(self._unstage(writing)))

    async def _unstage(self, writing: asyncio.Task[None]) -> None:
        """A caller that gives up stops neither the write nor the commit, so this waits for both."""
        try:
            await asyncio.gather(writing, return_exceptions=True)
            async with self._store.changing:
                await asyncio.to_thread(self._store.unstage)
        finally:
            self._staging.release()

    async def _exclusively(self, change: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Runs one change to the state folder. A caller that gives up stops it until it begins, and not after."""
        await self._store.changing.acquire()
        task = spawn(change())
        task.add_done_callback(lambda _: self._store.changing.release())
        return await asyncio.shield(task)

    async def _make_newest(
        self,
        draft: Version,
        weights: Weights,
        ref: Any,
        options: PublishOptions,
        sender: Sender | None,
        request: PathRequest | None,
        going_back: bool,
    ) -> _Outcome:
        draft = replace(draft, published_at=time.time())
        if sender is not None:
            if sender.serial < self._serials.get((sender.id, draft.name), 0):
                raise ConflictError(f"this client has since made a later publish of {draft.name}")
            self._serials[sender.id, draft.name] = sender.serial
        before = self._versions.entries.get(draft.name) or AdapterIndex(draft.name)
        started_at = self._store.service["started_at"]
        if not going_back and (earlier := self._versions.late_repeat(draft, options.if_version, sender, started_at)):
            return _Outcome(earlier, False, self._tracker.cursor, [late_note(earlier, before.kept[-1])])

        entry = self._propose(before, draft, options)
        version = entry.kept[-1]
        new = entry.last > before.last
        if request is not None:
            self._modes.require_awake(request.lease in self._versions.leases)
            version.require(min_version=request.lora.min_version, digest=request.lora.digest, int_id=draft.int_id)
        if new:
            # Workers cache by digest, so they can fetch while the disk is written: no request names it yet.
            self._refs.keep(version, ref)
            self.staged = [version]
            self._tracker.announce(publish=True)
        cursor = self._tracker.cursor
        try:
            await self._commit(entry, weights if new else None)
        finally:
            self.staged = []
        if new and not version.full:
            self._spare_bytes = version.nbytes
        if new and entry.pinned:
            cursor = self._tracker.announce()  # the pin moves to the new version
        if request is not None:
            self._versions.lease(request.lease, version)
        return _Outcome(version, new, cursor, [])

    def _propose(self, before: AdapterIndex, draft: Version, options: PublishOptions) -> AdapterIndex:
        newest = before.kept[-1] if before.kept else None
        if newest is None and len(self._versions.newest()) >= self._config.max_adapters:
            raise TooLargeError(f"max_adapters is {self._config.max_adapters}: remove an adapter first", "name")
        if newest and draft.source and not newest.source:
            if newest.digest != draft.digest:
                raise ConflictError(f"{draft.name} was published, and a local_path may not replace it", "lora")
            return replace(before, kept=(*before.kept[:-1], replace(newest, int_id=draft.int_id or newest.int_id)))
        damaged = newest is not None and self._refs.damage(newest) is not None
        newly_durable = newest is not None and draft.durable and not newest.durable
        return self._versions.publishing(draft, options.keep, options.if_version, anew=damaged or newly_durable)

    async def _commit(self, entry: AdapterIndex, weights: Weights | None = None) -> None:
        """Write everything, then announce it."""
        if entry != self._versions.entries.get(entry.name):
            await asyncio.to_thread(self._store.commit, entry, weights)
            self._versions.commit(entry)

    async def load_static(self, table: LayerTable) -> None:
        """A restart doesn't undo a publish that replaced the start-up adapter, unless its file has changed."""
        config = self._config
        if config.lora_path and config.lora_backend == "peft":
            weights = read_adapter(config.lora_path, table=table, max_bytes=config.max_adapter_bytes)
            held = self._versions.entries.get(DEFAULT_ADAPTER)
            if weights.digest != self._store.service.get("static") or not (held and held.kept):
                try:
                    async with uploaded(self._refs.resident, weights):
                        await self.publish(DEFAULT_ADAPTER, await rpc.put(PackedWeights.of(weights)), PublishOptions())
                except StorageError as error:  # starting without it would give its requests other weights
                    raise StorageError(f"{error.message}. Start without lora_path to remove stored versions") from None
                self._store.write_service(static=weights.digest)

    async def change(self, propose: Callable[[], AdapterIndex]) -> None:
        async def commit() -> None:
            await self._commit(propose())
            self._tracker.announce()

        await self._exclusively(commit)
        await self.sweep()
        async with self._store.changing:
            with contextlib.suppress(StorageError):  # a removal may have made room for it
                await asyncio.to_thread(self._store.save_service)
        cursor = self._tracker.cursor
        await self._tracker.until(lambda: not self._tracker.behind(cursor), _CONFIRM_WAIT)

    async def close(self) -> None:
        async with self._tending, self._store.changing:
            if self._config.state_dir is None:
                self._store.destroy()
            else:
                self._store.write_service(session=None)

    async def sweep(self) -> None:
        async with self._store.changing:  # a commit under way has copied the list of retired versions
            freed = self._versions.sweep()
            if self._refs.forget_others(self._versions.held()) or freed:
                self._tracker.announce()
            self._refs.resident.sweep()
        if freed:  # one call, which ends even if the caller of `remove` gives up
            await asyncio.shield(spawn(asyncio.to_thread(self._store.delete, *freed)))

    async def keep_spare(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            async with self._tending:
                if nbytes := self._spare_bytes:
                    self._spare_bytes = 0
                    await asyncio.to_thread(self._store.make_spare, nbytes)

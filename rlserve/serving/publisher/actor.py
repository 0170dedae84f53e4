"""The one actor that numbers versions, stores them, and broadcasts them to the workers."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from cachetools import LRUCache

from rlserve.config import DEFAULT_ADAPTER, ServeConfig
from rlserve.diffusion.identity import ModelIdentity
from rlserve.errors import (
    AsleepError,
    CacheFullError,
    ConfigError,
    ConflictError,
    DeadlineError,
    RLServeError,
    StorageError,
    TooLargeError,
)
from rlserve.lora import Adapter
from rlserve.lora.formats import read_adapter
from rlserve.protocol.api import PublisherApi
from rlserve.protocol.messages import Admitted, Cursor, DesiredState, Lora, ModelInfo, PackedAdapter, WorkerReport
from rlserve.protocol.replies import AdapterStatus, IngressStatus, Mode, ReplicaStatus, Status
from rlserve.protocol.versions import PublishOptions, Sender, Version, check_name
from rlserve.serving import rpc
from rlserve.serving.launch.cluster import session, state_folder
from rlserve.serving.publisher.adapter_refs import AdapterRefs
from rlserve.serving.publisher.model_record import ModelRecord, accept_model
from rlserve.serving.publisher.replica_tracker import ReplicaTracker
from rlserve.serving.publisher.status import PublishLog, adapter_status, late_note, replica_status
from rlserve.serving.publisher.store import Store
from rlserve.serving.publisher.versions import AdapterIndex, Versions
from rlserve.serving.ray_internals import keep_replica_private
from rlserve.waiting import spawn, within

T = TypeVar("T")
_LOCK_WAIT = 30.0  # for this deployment's previous replica to exit
_CONFIRM_WAIT = 2.0  # and a second more for each 100 MB; a worker that misses the news fetches on demand


class _PathRequest(NamedTuple):
    """A request whose `local_path` is being published."""

    lease: str
    lora: Lora
    source: str


class _Outcome(NamedTuple):
    """What a publish came to."""

    version: Version
    new: bool
    cursor: Cursor  # the news that workers should confirm
    notes: list[str]


@rpc.implements(PublisherApi)
class Publisher:
    async def __init__(self, config: ServeConfig, model_info: ModelInfo, deployment: str) -> None:  # type: ignore[misc]
        """`deployment` is new for each start of the application, and stays when only this actor restarts."""
        keep_replica_private()
        self._config, self._table = config, model_info.table
        self._store = await asyncio.to_thread(Store, state_folder(config), _LOCK_WAIT)
        self._versions = Versions(self._store.recover(), config.lease_seconds)
        self._refs = AdapterRefs(self._store, model_info.table, config)
        self._tracker = ReplicaTracker()
        self._turn = asyncio.Lock()  # one change to the state folder at a time
        self._tending = asyncio.Lock()  # for the work on it that no publish waits for
        self._staged: list[Version] = []  # being broadcast, and not yet committed
        self._unflushed: list[Version] = []
        self._serials: LRUCache[tuple[str, str], int] = LRUCache(4096)  # each sender's latest publish, by name
        self._log = PublishLog()
        self._deployment = deployment
        self._model = self._store.read_model()
        self._model_error: str | None = None  # why the last replica to start was refused
        await asyncio.to_thread(self._refs.verify, self._versions.held())
        starting = self._store.service.get("session") != session()  # the whole service, not just this actor
        if not starting:
            self._versions.grant_grace()
        if starting or self._store.service.get("lora_path") != str(config.lora_path):
            await self._load_static()
            if starting:
                self._store.write_mode("awake")
            self._store.write_service(session=session(), lora_path=str(config.lora_path))
        self._mode: Mode = self._store.read_mode()
        spawn(self._housekeeping())
        spawn(self._tend_disk())

    async def publish(
        self, name: str, packed: list[Any], options: PublishOptions, sender: Sender | None
    ) -> AdapterStatus:
        version, notes = await self._publish(name, packed[0], options, sender=sender)
        return self._record(version) | {"notes": notes} if notes else self._record(version)

    async def admit_path(self, lease: str, lora: Lora, packed: list[Any], source: str) -> Admitted:
        """Publishes the adapter that a request names by path and admits the request, or does neither."""
        assert lora.name is not None
        self._require_awake(lease)
        if lease not in self._versions.leases:  # a retry keeps its version, whatever the path holds by now
            options = PublishOptions(int_id=lora.int_id)
            version, _ = await self._publish(lora.name, packed[0], options, request=_PathRequest(lease, lora, source))
            lora = lora.model_copy(update={"version": version.version})
        return self._admit(lease, lora)

    async def refused(self, name: str, reason: str) -> None:
        """The ingress reports here too, for files that it couldn't read."""
        self._log.refused(name, reason)

    async def _publish(
        self,
        name: str,
        ref: Any,
        options: PublishOptions,
        sender: Sender | None = None,
        request: _PathRequest | None = None,
    ) -> tuple[Version, list[str]]:
        """Gives the version, and notes for the sender."""
        began = time.perf_counter()
        try:
            check_name(name)
            adapter = (await within(self._config.request_timeout, "the adapter's bytes", rpc.get(ref))).open()
            checks = asyncio.to_thread(self._refs.validate, adapter), asyncio.to_thread(lambda: adapter.digest)
            _, digest = await asyncio.gather(*checks)
            source = request.source if request else None
            draft = Version(name, digest, len(adapter.manifest), adapter.nbytes, options.step, options.int_id, source)
            validated = time.perf_counter()
            made = await self._in_turn(lambda: self._make_newest(draft, adapter, ref, options, sender, request))
        except RLServeError as error:
            self._log.refused(name, error.message)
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
                self._log.published(made.version, phases | {"confirm": time.perf_counter() - stored})
        return made.version, made.notes

    async def _in_turn(self, change: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Runs one change to the state folder. A caller that gives up stops it until it begins, and not after."""
        await self._turn.acquire()
        task = spawn(change())
        task.add_done_callback(lambda _: self._turn.release())
        return await asyncio.shield(task)

    async def _make_newest(
        self,
        draft: Version,
        adapter: Adapter,
        ref: Any,
        options: PublishOptions,
        sender: Sender | None,
        request: _PathRequest | None,
    ) -> _Outcome:
        draft = replace(draft, published_at=time.time())
        if sender is not None:
            if sender.serial < self._serials.get((sender.id, draft.name), 0):
                raise ConflictError(f"this client has since made a later publish of {draft.name}")
            self._serials[sender.id, draft.name] = sender.serial
        before = self._versions.entries.get(draft.name) or AdapterIndex(draft.name)
        if earlier := self._versions.late_repeat(draft, options.if_version, sender):
            return _Outcome(earlier, False, self._tracker.cursor, [late_note(earlier, before.kept[-1])])

        entry = self._propose(before, draft, options)
        version = entry.kept[-1]
        new = entry.last > before.last
        if request is not None:
            self._require_awake(request.lease)
            version.require(min_version=request.lora.min_version, digest=request.lora.digest, int_id=draft.int_id)
        if new:
            # Workers cache by digest, so they can fetch while the disk is written: no request names it yet.
            self._refs.keep(version, ref)
            self._staged = [version]
            self._tracker.announce(publish=True)
        cursor = self._tracker.cursor
        try:
            await self._commit(entry, adapter if new else None)
        finally:
            self._staged = []
        if new:
            self._unflushed.append(version)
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
            return before
        damaged = newest is not None and self._refs.damage(newest) is not None
        return self._versions.publishing(draft, options.keep, options.if_version, anew=damaged)

    async def _commit(self, entry: AdapterIndex, adapter: Adapter | None = None) -> None:
        """Write everything, then announce it."""
        if entry != self._versions.entries.get(entry.name):
            await asyncio.to_thread(self._store.commit, entry, adapter)
            self._versions.commit(entry)

    async def _load_static(self) -> None:
        """A restart doesn't undo a publish that replaced the start-up adapter, unless its file has changed."""
        config = self._config
        if config.lora_path and config.lora_backend == "peft":
            adapter = read_adapter(config.lora_path, table=self._table, max_bytes=config.max_adapter_bytes)
            held = self._versions.entries.get(DEFAULT_ADAPTER)
            if adapter.digest != self._store.service.get("static") or not (held and held.kept):
                await self._publish(DEFAULT_ADAPTER, await rpc.put(PackedAdapter.of(adapter)), PublishOptions())
                self._store.write_service(static=adapter.digest)

    async def _change(self, propose: Callable[[], AdapterIndex]) -> None:
        async def change() -> None:
            await self._commit(propose())
            self._tracker.announce()

        await self._in_turn(change)
        await self._sweep()
        cursor = self._tracker.cursor
        await self._tracker.until(lambda: not self._tracker.behind(cursor), _CONFIRM_WAIT)

    async def remove(self, name: str) -> None:
        await self._change(lambda: self._versions.removing(name))

    async def pin(self, name: str, pinned: bool) -> None:
        def propose() -> AdapterIndex:
            entry = self._versions.entry(name)
            others = [each.name for each in self._versions.entries.values() if each.pinned and each.name != name]
            if pinned and len(others) >= self._config.max_cpu_loras:
                raise CacheFullError(f"{', '.join(others)} are pinned and fill max_cpu_loras={len(others)}")
            return replace(entry, pinned=pinned)

        await self._change(propose)

    async def admit(self, lease: str, lora: Lora | None, optional: bool = False) -> Admitted:
        """Resolves a request to a version, once. A retry finds its own lease, and so the same version."""
        return self._admit(lease, lora, optional)

    def _require_awake(self, lease: str) -> None:
        if self._mode == "asleep" or (self._mode == "draining" and lease not in self._versions.leases):
            raise AsleepError("the service is asleep; call wake first")

    def _admit(self, lease: str, lora: Lora | None, optional: bool = False) -> Admitted:
        self._require_awake(lease)
        version = None
        if lora is not None and lora.name is not None:
            entry = self._versions.entries.get(lora.name)
            if (earlier := self._versions.leases.get(lease)) and earlier.version.name == lora.name:
                version = earlier.version
            elif not optional or (entry and entry.kept):
                version = self._resolve(lora)
        if version is not None:
            self._versions.lease(lease, version)
        return Admitted(version, [report.id for report in self._tracker.reachable() if report.state == "ready"])

    def _resolve(self, lora: Lora) -> Version:
        version = self._versions.resolve(lora.name or "", lora.version, lora.min_version)
        version.require(digest=lora.digest, int_id=lora.int_id)
        self._refs.require(version)
        return version

    async def hold(self, lease: str, lora: Lora) -> None:
        self._versions.lease(f"hold/{lease}", self._resolve(lora), hold=True)

    async def release(self, lease: str) -> None:
        self._versions.release(f"hold/{lease}")

    async def renew(self, running: dict[str, Version], ended: list[str]) -> None:
        for lease in ended:
            self._versions.release(lease)
        held = {(version.name, version.version) for version in self._versions.held()}
        for lease, version in running.items():
            if (version.name, version.version) in held:
                self._versions.lease(lease, version)

    async def fetch(self, version: Version, lost: str | None) -> list[Any]:
        """A reference to the version's bytes. `lost` names one whose owner has died."""
        self._log.counts["fetches"] += 1
        return [await self._refs.reference(self._versions.find(version.name, version.version), lost)]

    async def poll(self, report: WorkerReport, actor: str) -> DesiredState | None:
        if not await self._tracker.poll(report, actor):
            return None
        newest = self._versions.newest()
        pinned = [version for version in newest if self._versions.entries[version.name].pinned]
        wanted = list(dict.fromkeys([*pinned, *self._staged, *newest]))[: self._config.max_cpu_loras]
        return DesiredState(
            self._tracker.cursor,
            self._mode,
            live={version.digest for version in (*self._versions.held(), *self._staged)},
            pinned={version.name: version.digest for version in pinned},
            wanted=[(each, self._refs.cached(each)) for each in wanted if each.digest not in report.digests],
        )

    async def offer_model(self, identity: ModelIdentity) -> None:
        """A starting replica says what it is about to load. It must not serve if this raises."""
        async with self._turn:
            may_change = self._config.allow_other_model or not self._versions.held()
            try:
                record = accept_model(self._model, ModelRecord(identity, self._deployment), may_change)
            except ConfigError as error:
                self._model_error = error.message
                raise
            if record != self._model:
                await asyncio.to_thread(self._store.write_model, record)
            self._model = record
            self._model_error = None

    async def leave(self, replica: str) -> None:
        self._tracker.forget(replica)

    async def set_mode(self, mode: Mode, timeout: float) -> None:
        """Returns once every worker is asleep, or awake."""
        async with self._turn:
            if mode == "draining" and self._mode == "asleep":
                return
            if mode == "asleep" and self._mode == "awake":
                raise ConflictError("the service was woken while it was draining for this sleep")
            self._enter(mode)
        cursor, unwanted = self._tracker.announce(), {"asleep": ("ready", "starting"), "awake": ("asleep",)}.get(mode)

        def late() -> list[str]:
            behind = {report.id for report in self._tracker.behind(cursor) if report.state != "starting"}
            return sorted(
                behind | {report.id for report in self._tracker.reports() if report.state in (unwanted or ())}
            )

        if unwanted:
            await self._tracker.settled()
            if not await self._tracker.until(lambda: not late(), timeout):
                raise DeadlineError(
                    f"waited {timeout:g} s for replicas {', '.join(late())} to be {mode}; they will follow"
                )

    async def stop_draining(self) -> None:
        """Undoes the first half of a sleep that failed."""
        async with self._turn:
            if self._mode == "draining":
                self._enter("awake")
                self._tracker.announce()

    def _enter(self, mode: Mode) -> None:
        self._mode = mode
        try:
            self._store.write_mode(mode)
        except StorageError as error:
            rpc.log.warning(f"the service is {mode}, but a restart of the publisher would forget that: {error}")

    async def adapter(self, name: str, version: int | None) -> AdapterStatus:
        return self._record(self._versions.resolve(name, version))

    async def status(self, ingress: IngressStatus) -> Status:
        await self._tracker.settled()
        return {
            **ingress,
            "model": self._config.model,
            "min_replicas": self._config.replicas,
            "mode": self._mode,
            "revision": self._config.revision,
            "variant": self._model.identity.variant if self._model else self._config.variant,
            "model_error": self._model_error,
            "adapters": [self._record(version) for version in self._versions.newest()],
            "replicas": replica_status(self._tracker, self._versions),
            "leases": sum(not key.startswith("restart/") for key in self._versions.leases),
            "publishes": dict(self._log.counts),
            "sync_seconds": dict(self._log.seconds),
        }

    async def replicas(self) -> list[ReplicaStatus]:
        return replica_status(self._tracker, self._versions)

    def _record(self, version: Version) -> AdapterStatus:
        return adapter_status(version, self._versions, self._store.folder(version), self._refs.damage(version))

    async def close(self) -> None:
        """The service is stopping on purpose."""
        async with self._tending, self._turn:
            await self._flush()
            if self._config.state_dir is None:
                self._store.destroy()
            else:
                self._store.write_service(session=None)

    async def _sweep(self) -> None:
        async with self._turn:  # a commit under way has copied the list of retired versions
            freed = self._versions.sweep()
            if self._refs.forget_others(self._versions.held()) or freed:
                self._tracker.announce()
        if freed:  # one call, which ends even if the caller of `remove` gives up
            await asyncio.shield(spawn(asyncio.to_thread(self._store.delete, *freed)))

    async def _flush(self) -> None:
        if self._config.state_dir is None:
            self._unflushed.clear()  # a temporary folder needn't survive a power cut
        while self._unflushed:
            await asyncio.to_thread(self._store.flush, self._unflushed.pop())

    async def _housekeeping(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            self._tracker.check()
            await self._sweep()

    async def _tend_disk(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            async with self._tending:
                if self._unflushed:
                    nbytes = self._unflushed[-1].nbytes  # a trainer's next version has the size of its last
                    await self._flush()
                    await asyncio.to_thread(self._store.make_spare, nbytes)

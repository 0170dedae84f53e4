"""The publisher deployment: it gives each request its version, and tells the workers what to hold."""

import asyncio
import math
import os
import time
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rlserve.config import ServeConfig
from rlserve.diffusion.loading.identity import ModelIdentity
from rlserve.diffusion.plan import check_rewards
from rlserve.errors import CacheFullError, ConfigError, GoneError
from rlserve.protocol.api import PublisherApi
from rlserve.protocol.messages import (
    Admitted,
    DesiredState,
    Lora,
    ModeChange,
    ModelInfo,
    PublishOptions,
    Sender,
    Version,
    WorkerReport,
)
from rlserve.protocol.replies import AdapterStatus, IngressStatus, Mode, ReplicaStatus, Status
from rlserve.serving import rpc
from rlserve.serving.launch.cluster import session, state_folder
from rlserve.serving.publisher.adapter_refs import AdapterRefs
from rlserve.serving.publisher.downloads import Downloads
from rlserve.serving.publisher.full_folder import FullFolders
from rlserve.serving.publisher.model_record import ModelRecord, accept_model
from rlserve.serving.publisher.modes import Modes
from rlserve.serving.publisher.replica_tracker import ReplicaTracker
from rlserve.serving.publisher.resident import Resident, Turns
from rlserve.serving.publisher.status import adapter_status, history, replica_health, replica_status, reward_status
from rlserve.serving.publisher.store import Store
from rlserve.serving.publisher.versions import AdapterIndex, Versions
from rlserve.serving.publisher.writer import PathRequest, Writer
from rlserve.serving.ray_internals import keep_replica_private
from rlserve.waiting import spawn
from rlserve.weights.value import BucketSpec

_LOCK_WAIT = 30.0  # for this deployment's previous replica to exit
_HISTORIES = 16  # names whose history the status has: those published last


@rpc.implements(PublisherApi)
class Publisher:
    async def __init__(  # type: ignore[misc]
        self, config: ServeConfig, model_info: ModelInfo, deployment: str, variables: Mapping[str, str] | None = None
    ) -> None:
        """`deployment` is new for each start of the application, and stays when only this actor restarts."""
        os.environ.update(variables or {})
        keep_replica_private()
        self._config = config
        folders = FullFolders(config, model_info)
        self._store = await asyncio.to_thread(Store, state_folder(config), _LOCK_WAIT, folders, not config.state_dir)
        self._versions = Versions(self._store.recover(), config.lease_seconds)
        self._tracker = ReplicaTracker()
        self._resident = Resident(self._store, self._versions, self._tracker, config.lease_seconds)
        self._refs = AdapterRefs(self._store, model_info.table, config, self._resident)
        self._turns = Turns(self._resident, self._versions, self._refs.noting_damage)
        self._downloads = Downloads(self._store, self._resident)
        # Trackers of their own, so that a publish neither wakes the rewards' replicas nor waits for them.
        self._reward_trackers = {name: ReplicaTracker() for name in config.rewards}
        self._all_trackers = [self._tracker, *self._reward_trackers.values()]
        self._modes = Modes(self._store, self._all_trackers)
        self._writer = Writer(config, self._store, self._versions, self._refs, self._tracker, self._modes)
        self._deployment = deployment
        self._model = self._store.read_model()
        self._model_error: str | None = None  # why the last replica to start was refused
        await asyncio.to_thread(self._refs.verify, self._versions.held())
        starting = self._store.service.get("session") != session()  # the whole service, not just this actor
        folders.checkpoint_at_start = (
            folders.checkpoint_signature() if starting else self._store.service.get("checkpoint")
        )
        if self._store.service.get("deployment") != deployment:
            self._store.write_service(deployment=deployment, started_at=time.time())
        if not starting:
            self._versions.grant_grace()
        if starting or self._store.service.get("lora_path") != str(config.lora_path):
            await self._writer.load_static(model_info.table)
            if starting:
                self._modes.enter("awake")
            self._store.write_service(
                session=session(), lora_path=str(config.lora_path), checkpoint=folders.checkpoint_at_start
            )
        spawn(self._refs.verify_shards(self._versions.held()))
        spawn(self._housekeeping())
        spawn(self._writer.keep_spare())

    async def publish(
        self, name: str, packed: list[Any], options: PublishOptions, sender: Sender | None
    ) -> AdapterStatus:
        version, notes = await self._writer.publish(name, packed[0], options, sender=sender)
        return self._record(version) | {"notes": notes} if notes else self._record(version)

    async def republish(self, name: str, source: Lora, options: PublishOptions, sender: Sender | None) -> AdapterStatus:
        """Publishes a kept or held version again, under any name: a rollback, or a copy."""
        try:
            kept = self._resolve(source)
        except GoneError:
            # Another rank, or an earlier attempt, has made this very rollback, and that has retired its source.
            entry = self._versions.entries.get(name)
            if (
                not entry
                or not entry.kept
                or (entry.kept[-1].digest, entry.kept[-1].step) != (source.digest, options.step)
            ):
                raise
            kept = self._resolve(Lora(name=name))
        lease = f"republish/{uuid.uuid4().hex}"
        self._versions.lease(lease, kept, seconds=math.inf)
        try:
            version, _ = await self._writer.republish(name, kept, options, sender)
            return self._record(version)
        finally:
            self._versions.release(lease)

    async def begin_upload(self, upload: str, nbytes: int) -> None:
        """Refuses at once if `nbytes`, the least that the weights will have, could never fit."""
        await self._resident.begin_upload(upload, nbytes)

    async def renew_upload(self, upload: str) -> None:
        """An upload is dropped after `lease_seconds` without any call."""
        await self._resident.renew_upload(upload)

    async def claim_bucket(self, upload: str, digest: str, nbytes: int) -> bool:
        """Keeps this bucket for the upload, and gives whether the caller must send it."""
        return await self._resident.claim_bucket(upload, digest, nbytes)

    async def add_bucket(self, upload: str, spec: BucketSpec, data: list[Any]) -> None:
        """`data` refers to a uint8 array. Its sender vouches for the digest, and that the values are finite."""
        await self._resident.add_bucket(upload, spec, data)

    async def end_upload(self, upload: str) -> None:
        """After its `publish`, or in place of it. Buckets that no version has taken are freed."""
        await self._resident.end_upload(upload)

    async def version_files(self, name: str, version: int) -> dict[str, int]:
        return await self._downloads.files(self._resolve(Lora(name=name, version=version)))

    async def read_version_file(self, name: str, version: int, path: str, offset: int) -> bytes:
        return await self._downloads.read(self._resolve(Lora(name=name, version=version)), path, offset)

    async def admit_path(self, lease: str, lora: Lora, packed: list[Any], source: str) -> Admitted:
        """Publishes the adapter that a request names by path and admits the request, or does neither."""
        assert lora.name is not None
        self._modes.require_awake(lease in self._versions.leases)
        if lease not in self._versions.leases:  # a retry keeps its version, whatever the path holds by now
            options = PublishOptions(int_id=lora.int_id)
            request = PathRequest(lease, lora, source)
            version, _ = await self._writer.publish(lora.name, packed[0], options, request=request)
            lora = lora.model_copy(update={"version": version.version})
        return self._admit(lease, lora)

    async def refused(self, name: str, reason: str) -> None:
        """The ingress reports here too, for files that it couldn't read."""
        self._writer.log.refused(name, reason)

    async def remove(self, name: str) -> None:
        await self._writer.change(lambda: self._versions.removing(name))

    async def pin(self, name: str, pinned: bool) -> None:
        def propose() -> AdapterIndex:
            entry = self._versions.entry(name)
            others = [each.name for each in self._versions.entries.values() if each.pinned and each.name != name]
            if pinned and len(others) >= self._config.max_cpu_loras:
                raise CacheFullError(f"{', '.join(others)} are pinned and fill max_cpu_loras={len(others)}")
            return replace(entry, pinned=pinned)

        await self._writer.change(propose)

    async def admit(self, lease: str, lora: Lora | None, optional: bool = False) -> Admitted:
        """Resolves a request to a version, once. A retry finds its own lease, and so the same version."""
        return self._admit(lease, lora, optional)

    def _admit(self, lease: str, lora: Lora | None, optional: bool = False) -> Admitted:
        self._modes.require_awake(lease in self._versions.leases)
        version = None
        if lora is not None and lora.name is not None:
            entry = self._versions.entries.get(lora.name)
            if (earlier := self._versions.leases.get(lease)) and earlier.version.name == lora.name:
                version = earlier.version
            elif not optional or (entry and entry.kept):
                version = self._resolve(lora)
        if version is not None:
            self._versions.lease(lease, version)
        return Admitted(version, self._turns.is_ready(version))

    async def take_turn(self, leases: dict[str, Version]) -> bool:
        """Waits for an admitted request's whole tensors to be in the object store. After False, call it again."""
        for lease, version in leases.items():  # a publisher that has restarted doesn't know them yet
            self._versions.lease(lease, self._versions.find(version.name, version.version))
        return await self._turns.take(leases)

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
        self._writer.log.counts["fetches"] += 1
        return [await self._refs.reference(self._versions.find(version.name, version.version), lost)]

    async def fetch_buckets(self, version: Version, lost: list[str]) -> dict[str, Any]:
        """References to its buckets, by digest. `lost` names those whose owner has died."""
        version = self._versions.find(version.name, version.version) if version not in self._writer.staged else version
        with self._refs.noting_damage(version):
            return await self._resident.references(version, lost)

    async def poll(self, report: WorkerReport, actor: str) -> DesiredState | None:
        if not await self._tracker.poll(report, actor):
            return None
        newest = self._versions.newest()
        pinned = [version for version in newest if self._versions.entries[version.name].pinned]
        # Whole tensors that have left the object store stay out of it until a request names them.
        wanted = list(filter(self._resident.has, dict.fromkeys([*pinned, *self._writer.staged, *newest])))
        del wanted[self._config.max_cpu_loras :]
        return DesiredState(
            self._tracker.cursor,
            self._modes.current,
            live={
                version.digest
                for version in (*self._versions.held(), *self._writer.staged)
                if self._resident.has(version)
            },
            pinned={version.name: version.digest for version in pinned},
            wanted=[(each, self._refs.cached(each)) for each in wanted if each.digest not in report.digests],
        )

    async def poll_mode(self, reward: str, report: WorkerReport, actor: str) -> ModeChange | None:
        check_rewards([reward], self._config)  # a replica may outlive a redeployment without its reward
        tracker = self._reward_trackers[reward]
        return ModeChange(tracker.cursor, self._modes.current) if await tracker.poll(report, actor) else None

    async def offer_model(self, identity: ModelIdentity) -> None:
        """A starting replica says what it is about to load. It must not serve if this raises."""
        async with self._store.changing:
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

    async def leave(self, replica: str, failure: str | None = None) -> None:
        for tracker in self._all_trackers:
            tracker.forget(replica, failure and f"failed: {failure}")

    async def set_mode(self, mode: Mode, timeout: float) -> None:
        await self._modes.set(mode, timeout)

    async def stop_draining(self) -> None:
        await self._modes.stop_draining()

    async def adapter(self, name: str, version: int | None) -> AdapterStatus:
        return self._record(self._versions.resolve(name, version))

    async def status(self, ingress: IngressStatus) -> Status:
        await self._tracker.settled()
        adapters = [self._record(version) for version in self._versions.newest()]
        for record in adapters[:_HISTORIES]:
            record["history"] = history(self._versions.entries[record["name"]])
        return {
            **ingress,
            "model": self._config.model,
            **replica_health(self._tracker, self._config.replicas),
            "mode": self._modes.current,
            "revision": self._config.revision,
            "variant": self._model.identity.variant if self._model else self._config.variant,
            "weights_digest": self._model.identity.weights if self._model else None,
            "fused_adapter": self._config.lora_backend == "distill",  # it changes the weights that the files hold
            "lora_dtype": self._config.lora_dtype,
            "autocast": self._config.autocast,
            "model_error": self._model_error,
            "adapters": adapters,
            "replicas": replica_status(self._tracker, self._versions),
            "rewards": [
                reward_status(name, reward.spec, self._reward_trackers[name], reward.replicas)
                for name, reward in self._config.rewards.items()
            ],
            "leases": sum(not key.startswith("restart/") for key in self._versions.leases),
            "bucket_bytes": self._resident.pool.nbytes,
            "publishes": dict(self._writer.log.counts),
            "sync_seconds": dict(self._writer.log.seconds),
        }

    async def replicas(self) -> list[ReplicaStatus]:
        return replica_status(self._tracker, self._versions)

    def _record(self, version: Version) -> AdapterStatus:
        return adapter_status(version, self._versions, self._store.folder(version), self._refs.damage(version))

    async def close(self) -> None:
        """The service is stopping on purpose."""
        await self._writer.close()

    async def _housekeeping(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            for tracker in self._all_trackers:
                tracker.check()
            await self._writer.sweep()

"""The publisher deployment: it gives each request its version, and tells the workers what to hold.

`versions` has the rules, `writer` makes the changes, `store` is the disk, `resident` and its `pool` are the object
store, `building` turns deltas and shards into buckets, and `replicas` follows the replicas.
"""

import asyncio
import os
import time
from collections.abc import Mapping
from typing import Any, cast

import xxhash

from rlserve.config import ServeConfig
from rlserve.diffusion.loading.identity import ModelIdentity
from rlserve.diffusion.plan import check_rewards
from rlserve.errors import ConfigError, ConflictError, NotFoundError, StorageError
from rlserve.protocol.api import PublisherApi
from rlserve.protocol.messages import (
    Admitted,
    DesiredState,
    Lora,
    ModelInfo,
    PackedBucket,
    PublishOptions,
    Sender,
    Version,
    WorkerReport,
)
from rlserve.protocol.replies import AdapterStatus, IngressStatus, Mode, ReplicaStatus, RewardStatus, Status
from rlserve.rewards import redact
from rlserve.serving import rpc
from rlserve.serving.launch.cluster import session, state_folder
from rlserve.serving.publisher.building import Builder
from rlserve.serving.publisher.full_folders import DiffusersFolders, FolderFile
from rlserve.serving.publisher.replicas import ReplicaTracker
from rlserve.serving.publisher.resident import Resident
from rlserve.serving.publisher.store import Store, StoredFile
from rlserve.serving.publisher.versions import Versions
from rlserve.serving.publisher.writer import PathRequest, Publish, Writer
from rlserve.serving.ray_internals import keep_replica_private
from rlserve.waiting import all_of, spawn
from rlserve.weights.value import BucketSpec, Changes

_LOCK_WAIT = 30.0  # seconds for this deployment's previous replica to exit
_HISTORIES = 16  # the status has the history of this many names: those that were published last
_PIECE_BYTES = 16 << 20  # of a download


@rpc.implements(PublisherApi)
class Publisher:
    async def __init__(  # type: ignore[misc]
        self, config: ServeConfig, model_info: ModelInfo, deployment: str, variables: Mapping[str, str] | None = None
    ) -> None:
        """`deployment` is new for each start of the application, and stays when only this actor restarts."""
        os.environ.update(variables or {})
        keep_replica_private()
        self._config = config
        self._diffusers = DiffusersFolders(config, model_info)
        temporary = not config.state_dir
        self._store = await asyncio.to_thread(Store, state_folder(config), _LOCK_WAIT, self._diffusers, temporary)
        self._versions = Versions(self._store.recover(), config.lease_seconds)
        self._versions.mode = self._store.read_mode()
        self._workers = ReplicaTracker()
        # Each reward has a tracker of its own, so that a publish neither wakes its replicas nor waits for them.
        self._rewards = {name: ReplicaTracker() for name in config.rewards}
        self._trackers = [self._workers, *self._rewards.values()]
        self._resident = Resident(config, self._store, self._versions, self._workers)
        self._builder = Builder(self._resident)
        self._writer = Writer(config, model_info.table, self._store, self._versions, self._resident, self._workers)
        self._model_error: str | None = None  # why the last replica to start was refused
        self._fetches = 0
        await self._start(deployment)
        spawn(self._resident.verify_buckets())
        spawn(self._housekeeping())

    async def _start(self, deployment: str) -> None:
        """Tells a start of the service from a restart of this actor alone, by what the state folder last recorded."""
        store, lora_path = self._store, str(self._config.lora_path)
        await asyncio.to_thread(self._writer.verify_stored)
        new_service = store.service.get("session") != session()
        checkpoint = self._diffusers.checkpoint_signature() if new_service else store.service.get("checkpoint")
        self._diffusers.checkpoint_at_start = checkpoint
        if store.service.get("deployment") != deployment:
            store.write_service(deployment=deployment, started_at=time.time())
        if not new_service:
            self._versions.grant_grace()
        if new_service or store.service.get("lora_path") != lora_path:
            await self._writer.publish_lora_path()
            if new_service:
                self._enter_mode("awake")
            store.write_service(session=session(), lora_path=lora_path, checkpoint=checkpoint)

    async def _housekeeping(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            for tracker in self._trackers:
                tracker.check()
            await self._writer.sweep()

    # Calls from clients.

    async def publish(
        self, name: str, packed: list[Any], options: PublishOptions, sender: Sender | None
    ) -> AdapterStatus:
        version, notes = await self._writer.publish(Publish(name, packed[0], options, sender))
        return self._describe(version) | {"notes": notes} if notes else self._describe(version)

    async def republish(self, name: str, source: Lora, options: PublishOptions, sender: Sender | None) -> AdapterStatus:
        """Publishes a kept or held version again, under any name: a rollback, or a copy."""
        return self._describe(await self._writer.republish(name, source, options, sender))

    async def begin_upload(self, upload: str, nbytes: int) -> None:
        """Refuses at once if `nbytes`, the least that the weights will have, could never fit."""
        self._resident.begin_upload(upload, nbytes)

    async def renew_upload(self, upload: str) -> None:
        """An upload is dropped after `lease_seconds` without any call."""
        self._resident.pool.renew(upload)

    async def claim_bucket(self, upload: str, digest: str, nbytes: int) -> bool:
        """Keeps this bucket for the upload, and gives whether the caller must send it."""
        return await self._resident.claim_bucket(upload, digest, nbytes)

    async def add_bucket(self, upload: str, spec: BucketSpec, data: list[Any]) -> None:
        """`data` refers to a uint8 array. Its sender vouches for the digest, and that the values are finite."""
        await self._resident.pool.add(upload, spec, data[0])

    async def add_changes(self, upload: str, key: str, changes: Changes) -> None:
        """`key` is a hash of the changes, under which the upload has claimed their room."""
        await self._builder.add(upload, key, changes)

    async def built_buckets(self, upload: str) -> dict[str, str]:
        return await self._builder.built(upload)

    async def end_upload(self, upload: str) -> None:
        """Comes after the upload's `publish`, or in place of it. Buckets that no version has taken are freed."""
        self._resident.pool.end(upload)

    async def adapter(self, name: str, version: int | None) -> AdapterStatus:
        return self._describe(self._versions.resolve(name, version))

    async def version_files(self, name: str, version: int) -> dict[str, int]:
        """The sizes of the files in a version's folder, by path, for a caller that can't read the state folder."""
        return {path: file.nbytes for path, file in (await self._files(name, version)).items()}

    async def read_version_file(self, name: str, version: int, path: str, offset: int) -> bytes:
        """The next piece from `offset` on. It is empty at the file's end."""
        if (file := (await self._files(name, version)).get(path)) is None:
            raise NotFoundError(f"version {version} of {name} has no file {path!r:.200}", "path")
        return await asyncio.to_thread(file.read, offset, _PIECE_BYTES)

    async def _files(self, name: str, number: int) -> Mapping[str, StoredFile | FolderFile]:
        version = self._versions.requested(Lora(name=name, version=number))
        if version.durable:
            return await asyncio.to_thread(self._store.list_files, self._store.folder(version))
        whole = self._resident.pool.filled(await self._resident.load(version))
        return await asyncio.to_thread(self._diffusers.files, whole)

    async def remove(self, name: str) -> None:
        await self._writer.change(lambda: self._versions.removing(name))

    async def pin(self, name: str, pinned: bool) -> None:
        await self._writer.change(lambda: self._versions.pinning(name, pinned, self._config.max_cpu_loras))

    async def hold(self, lease: str, lora: Lora) -> None:
        self._versions.lease(f"hold/{lease}", self._versions.requested(lora), hold=True)

    async def release(self, lease: str) -> None:
        self._versions.release(f"hold/{lease}")

    # Calls from the ingress.

    async def admit(self, lease: str, lora: Lora | None, optional: bool = False) -> Admitted:
        """Resolves and leases a request's version. With `optional`, a name without a version gives the base model."""
        return self._admit(lease, lora, optional)

    async def admit_path(self, lease: str, lora: Lora, packed: list[Any], source: str) -> Admitted:
        """Publishes the adapter that a request names by path and admits the request, or does neither."""
        assert lora.name is not None
        self._versions.require_awake(lease)
        if lease not in self._versions.leases:  # a retry keeps its version, whatever the path holds by now
            options, request = PublishOptions(int_id=lora.int_id), PathRequest(lease, lora, source)
            version, _ = await self._writer.publish(Publish(lora.name, packed[0], options, request=request))
            lora = lora.model_copy(update={"version": version.version})
        return self._admit(lease, lora)

    def _admit(self, lease: str, lora: Lora | None, optional: bool = False) -> Admitted:
        version = self._versions.admit(lease, lora, optional)
        if version is not None and version.whole_tensors:
            return Admitted(version, ready=not self._resident.must_wait(version))
        return Admitted(version)

    async def take_turn(self, leases: dict[str, Version]) -> bool:
        """Waits for an admitted request's whole tensors to be in the object store. After False, call it again."""
        for lease, version in leases.items():  # a publisher that has restarted doesn't know them yet
            self._versions.lease(lease, self._versions.find(version.name, version.version))
        return await self._resident.take_turn(leases)

    async def renew(self, running: dict[str, Version], ended: list[str]) -> None:
        self._versions.renew(running, ended)

    async def refused(self, name: str, reason: str) -> None:
        """Counts a publish whose files the ingress couldn't read."""
        self._writer.note_refused(name, reason)

    async def set_mode(self, mode: Mode, timeout: float) -> None:
        """Returns once every replica is asleep, or awake."""
        async with self._store.changing:
            if mode == "draining" and self._versions.mode == "asleep":
                return
            if mode == "asleep" and self._versions.mode == "awake":
                raise ConflictError("the service was woken while it was draining for this sleep")
            self._enter_mode(mode)
        if mode != "draining":  # while the service drains, replicas carry on as they are
            await all_of(tracker.wait_for_mode(tracker.cursor, mode, timeout) for tracker in self._trackers)

    async def stop_draining(self) -> None:
        """Undoes the first half of a sleep that failed."""
        async with self._store.changing:
            if self._versions.mode == "draining":
                self._enter_mode("awake")

    def _enter_mode(self, mode: Mode) -> None:
        self._versions.mode = mode
        try:
            self._store.write_mode(mode)
        except StorageError as error:
            rpc.log.warning(f"the service is {mode}, but a restart of the publisher would forget that: {error}")
        for tracker in self._trackers:
            tracker.announce()

    async def status(self, ingress: IngressStatus) -> Status:
        await self._workers.settled()
        config, model = self._config, self._store.model
        adapters = [self._describe(version) for version in self._versions.newest()]
        for adapter in adapters[:_HISTORIES]:
            adapter["history"] = [
                {"version": version, "step": step, "unchanged": unchanged, "published_at": published_at}
                for version, step, unchanged, published_at in self._versions.entries[adapter["name"]].log
            ]
        return {
            **ingress,
            "model": config.model,
            **self._workers.health(config.replicas),
            "mode": self._versions.mode,
            "revision": config.revision,
            "variant": model.identity.variant if model else config.variant,
            "weights_digest": model.identity.weights if model else None,
            "fused_adapter": config.lora_backend == "distill",  # it changes the weights that the files hold
            "lora_dtype": config.lora_dtype,
            "autocast": config.autocast,
            "draft": config.draft.model_dump(),
            "model_error": self._model_error,
            "adapters": adapters,
            "replicas": self._workers.worker_status(self._versions.held()),
            "rewards": [self._reward_status(name) for name in self._rewards],
            "leases": sum(not key.startswith("restart/") for key in self._versions.leases),
            "bucket_bytes": self._resident.pool.nbytes,
            "publishes": {**self._writer.counts, "fetches": self._fetches},
            "sync_seconds": dict(self._writer.seconds),
        }

    def _reward_status(self, name: str) -> RewardStatus:
        tracker, settings = self._rewards[name], self._config.rewards[name]
        return {
            **tracker.health(settings.replicas),
            "name": name,
            "spec": redact(settings.spec),
            "replicas": [{"id": each.id, "state": each.state, **each.details} for each in tracker.reports()],
        }

    def _describe(self, version: Version) -> AdapterStatus:
        entry, damage = self._versions.entries[version.name], self._versions.damage(version)
        own = {key: value for key, value in vars(version).items() if key in AdapterStatus.__annotations__}
        return cast(AdapterStatus, own) | {
            "int_id": version.int_id or xxhash.xxh32_intdigest(version.name.encode()) // 2 + 1,
            "versions": [each.version for each in entry.kept],
            "pinned": entry.pinned,
            "path": str(self._store.folder(version)) if version.durable and not version.as_deltas else "",
            "error": damage.message if damage else None,
        }

    # Calls from the workers and the rewards' replicas.

    async def offer_model(self, identity: ModelIdentity) -> None:
        """A starting worker says which model it is about to load. It must not serve if this raises."""
        async with self._store.changing:
            may_change = self._config.allow_other_model or not self._versions.held()
            try:
                await asyncio.to_thread(self._store.record_model, identity, may_change)
            except ConfigError as error:
                self._model_error = error.message
                raise
            self._model_error = None

    async def poll(self, report: WorkerReport, actor: str, reward: str | None) -> DesiredState | None:
        """The long poll of a worker, or of a replica of `reward`. It gives None if nothing has changed for a while."""
        if reward is not None:
            check_rewards([reward], self._config)  # a replica may outlive a redeployment without its reward
        tracker = self._workers if reward is None else self._rewards[reward]
        if not await tracker.poll(report, actor):
            return None
        if reward is not None:
            return DesiredState(tracker.cursor, self._versions.mode, live=set(), pinned={}, wanted=[])
        newest, uncommitted = self._versions.newest(), self._writer.uncommitted
        pinned = [version for version in newest if self._versions.entries[version.name].pinned]
        # Whole tensors that have left the object store stay out of it until a request names them.
        live = filter(self._resident.has_buckets, [*self._versions.held(), *uncommitted])
        wanted = list(filter(self._resident.has_buckets, dict.fromkeys([*pinned, *uncommitted, *newest])))
        missing = [version for version in wanted[: self._config.max_cpu_loras] if version.digest not in report.digests]
        return DesiredState(
            self._workers.cursor,
            self._versions.mode,
            live={version.digest for version in live},
            pinned={version.name: version.digest for version in pinned},
            wanted=[(version, self._resident.packed.get(version.digest)) for version in missing],
        )

    async def fetch(self, version: Version, lost: str | None) -> list[Any]:
        """A reference to the version's `PackedWeights`. `lost` names a reference whose owner has died."""
        self._fetches += 1
        return [await self._resident.reference(self._versions.find(version.name, version.version), lost)]

    async def fetch_buckets(self, version: Version, lost: list[str], held: dict[str, int]) -> list[PackedBucket]:
        """References to the version's buckets and deltas, as `BucketPool.references` gives them."""
        if version not in self._writer.uncommitted:
            version = self._versions.find(version.name, version.version)
        return await self._resident.bucket_references(version, lost, held)

    async def leave(self, replica: str, failure: str | None = None) -> None:
        for tracker in self._trackers:
            tracker.forget(replica, failure and f"failed: {failure}")

    # Calls from the launcher.

    async def replicas(self) -> list[ReplicaStatus]:
        return self._workers.worker_status(self._versions.held())

    async def close(self) -> None:
        """The service is stopping on purpose."""
        async with self._store.changing:
            self._store.end_service()

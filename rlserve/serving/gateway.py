"""The way in for samples: resolve the version, split, route, retry. HTTP and the Ray client both come through here."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from rlserve.config import DEFAULT_ADAPTER, ServeConfig
from rlserve.diffusion.packing import Packed
from rlserve.diffusion.plan import Plan, make_plan
from rlserve.diffusion.request import ImageRequest
from rlserve.errors import (
    BusyError,
    DeadlineError,
    GoneError,
    InvalidRequestError,
    NotFoundError,
    RLServeError,
    SampleError,
    StorageError,
    UnavailableError,
)
from rlserve.lora import Adapter
from rlserve.lora.formats import read_adapter
from rlserve.serving import paths, rpc
from rlserve.serving.admission import Admission
from rlserve.serving.messages import Admitted, Card, Lora, Parcel
from rlserve.serving.routing import Loads, split
from rlserve.serving.versions import PublishOptions, Version
from rlserve.waiting import all_of, persist, removal, spawn, within

_MAX_DEATHS = 3  # replicas that may die under one share before the request is blamed
_LINGER = 3.0  # a reference dies with its worker, so the lease stays until its caller has read it or retried
CONTROL_TIMEOUT = 120.0  # for calls that wait only for the publisher, which restarts in seconds


class Gateway:
    def __init__(self, config: ServeConfig, card: Card, publisher: Any, workers: Any) -> None:
        self.config, self.card = config, card
        self._publisher, self._workers = publisher, workers
        self.admission, self._loads = Admission(config), Loads()
        self._suspects = asyncio.Lock()
        self._running: dict[str, Version] = {}
        self._ended: dict[str, float] = {}  # and when each one's lease may go
        self._by_path: LRUCache[Hashable, dict[str, Any]] = LRUCache(256)
        spawn(self._keep_leases())

    async def ask(self, method: str, *args: Any, timeout: float = CONTROL_TIMEOUT) -> Any:
        """Calls the publisher, through any restart of it."""
        return await persist(lambda: rpc.call(self._publisher, method, *args), timeout, "the publisher")

    async def sample(
        self, request: ImageRequest, lora: Lora | None, key: str, timeout: float | None = None, fetch: bool = False
    ) -> list[Any]:
        """The batch's packed pieces in order: as references where they are large, unless `fetch`.

        `lora` None is the base model, and one without a name is the start-up adapter. A retry repeats its `key`.
        """
        plan = make_plan(request, self.card.profile, self.config)
        waiting_for = "the publisher"

        async def run() -> list[Any]:
            nonlocal waiting_for
            version, replicas = await self._admit(key, lora)
            if version is not None:
                self._running[key] = version
            shares = split(self._scaled(plan, lora, version), len(replicas))
            waiting_for = f"{len(plan)} samples" + ("" if replicas else ", with no replica ready when they arrived")
            return await all_of(self._share(each, version, replicas, len(shares) == 1, fetch) for each in shares)

        with self.admission.admit(plan):
            self._ended.pop(key, None)
            linger = 0.0
            try:
                pieces = await within(timeout or self.config.request_timeout, lambda: waiting_for, run())
                linger = 0 if all(isinstance(piece, Packed) for piece in pieces) else _LINGER
                return pieces
            finally:
                self._running.pop(key, None)
                if lora is not None:
                    self._ended[key] = time.monotonic() + linger

    def _scaled(self, plan: Plan, lora: Lora | None, version: Version | None) -> Plan:
        if lora is None or version is None:
            return plan
        default = self.config.lora_scale if version.name == DEFAULT_ADAPTER and self.has_default else 1.0
        return replace(plan, settings=replace(plan.settings, lora_scale=default if lora.scale is None else lora.scale))

    @property
    def has_default(self) -> bool:
        return self.config.lora_path is not None and self.config.lora_backend == "peft"

    async def _admit(self, key: str, lora: Lora | None) -> Admitted:
        optional = lora is not None and not lora.model_dump(exclude_none=True)  # then the base model will do
        if lora is not None and lora.local_path is not None:
            return await self._admit_path(key, lora, lora.local_path)
        if lora is not None and lora.name is None:
            if not optional and (lora.int_id or not self.has_default):
                raise InvalidRequestError("say which adapter: lora needs a name or a local_path", "lora")
            lora = lora.model_copy(update={"name": DEFAULT_ADAPTER}) if self.has_default else None
        admitted: Admitted = await self.ask("admit", key, lora, optional, timeout=self.config.request_timeout)
        return admitted

    async def _admit_path(self, key: str, lora: Lora, given: str) -> Admitted:
        if lora.version is not None:
            raise InvalidRequestError("give a version or a local_path, not both", "lora")
        path = paths.allowed(given, self.config.lora_dirs)
        name = lora.name or re.sub(r"[^A-Za-z0-9._-]", "-", path.name).lstrip("._-")[:128]

        async def admit(record: dict[str, Any]) -> Admitted:
            exact = lora.model_copy(update={"name": name, "version": record["version"], "digest": record["digest"]})
            admitted: Admitted = await self.ask("admit", key, exact)
            return admitted

        seen = (name, signature) if (signature := paths.signature(path)) else None
        if seen in self._by_path:
            with contextlib.suppress(GoneError, NotFoundError, StorageError):
                return await admit(self._by_path[seen])
        record = await self.publish(name, await self.read(path), PublishOptions(int_id=lora.int_id), str(path), key)
        if seen and paths.signature(path) == signature:
            self._by_path[seen] = record
        return await admit(record)

    async def read(self, path: Path) -> Adapter:
        limit = self.config.max_adapter_bytes
        return await asyncio.to_thread(read_adapter, path, table=self.card.table, max_bytes=limit)

    async def publish(
        self, name: str, adapter: Adapter, options: PublishOptions, source: str | None = None, lease: str | None = None
    ) -> dict[str, Any]:
        parcel = [await rpc.put(Parcel.of(adapter))]
        return dict(
            await self.ask("publish", name, parcel, options, source, lease, timeout=self.config.request_timeout)
        )

    async def _share(self, plan: Plan, version: Version | None, replicas: list[str], whole: bool, fetch: bool) -> Any:
        """Serve doesn't retry a request that a replica accepted, so this does: same version, same seeds."""
        deaths = 0
        while True:
            # Suspects run one at a time, so that a request isn't blamed for dying beside the guilty one.
            alone = self._suspects if deaths == _MAX_DEATHS - 1 else contextlib.nullcontext()
            async with alone, self._loads.place(plan, replicas, whole) as replica:
                try:
                    [piece] = await rpc.call(self._workers, "run", plan, version, prefer=replica)
                    return await rpc.get(piece) if fetch else piece
                except BusyError:
                    await asyncio.sleep(0.25)
                except UnavailableError as error:
                    if (deaths := deaths + 1) == _MAX_DEATHS:
                        raise SampleError(f"{deaths} replicas failed while running this request: {error}") from None
                    rpc.log.warning(f"retrying {len(plan)} samples: {error}")
            replicas = [each for each in replicas if each != replica]

    async def _keep_leases(self) -> None:
        """Renews and releases in bulk, off the requests' path."""
        renewed = 0.0
        while True:
            await asyncio.sleep(0.25)
            ended = [key for key, due in self._ended.items() if due <= time.monotonic()]
            if ended or (self._running and time.monotonic() - renewed > self.config.lease_seconds / 4):
                renewed = time.monotonic()
                for key in ended:
                    del self._ended[key]
                with contextlib.suppress(RLServeError):  # what isn't released expires
                    await self.ask("renew", dict(self._running), ended)

    async def remove(self, name: str) -> None:
        await persist(removal(lambda: rpc.call(self._publisher, "remove", name)), CONTROL_TIMEOUT, "the publisher")

    async def sleep(self, timeout: float | None = None) -> None:
        timeout = timeout or self.config.request_timeout
        deadline = time.monotonic() + timeout
        await self.ask("set_mode", "draining", timeout)
        drained = False
        try:
            drained = await self.admission.drained(timeout)
        finally:
            if not drained:
                await asyncio.shield(spawn(self.wake(CONTROL_TIMEOUT)))
        if not drained:
            raise DeadlineError(f"waited {timeout:g} s for {self.admission.queued['samples']} samples to finish")
        await self.ask("set_mode", "asleep", max(deadline - time.monotonic(), 0), timeout=timeout + 1)

    async def wake(self, timeout: float | None = None) -> None:
        timeout = timeout or self.config.request_timeout
        await self.ask("set_mode", "awake", timeout, timeout=timeout + 1)

    async def status(self, timeout: float = CONTROL_TIMEOUT) -> dict[str, Any]:
        own = {"queued": dict(self.admission.queued), "samples": dict(self.admission.totals)}
        return {
            "name": self.config.name,
            "model": self.config.model,
            "min_replicas": self.config.replicas,
            "samples_per_second": self.admission.samples_per_second(),
            **own,
            **await self.ask("status", timeout=timeout),
        }

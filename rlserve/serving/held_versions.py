"""The versions that a worker holds: fetching them, loading them ahead, and giving requests their turn at the cache."""

import asyncio
import contextlib
import weakref
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rlserve.config import ServeConfig
from rlserve.diffusion.batch import AdapterStamp, Batch
from rlserve.diffusion.plan import Plan
from rlserve.engine import Engine
from rlserve.engine.jobs import OnGroup
from rlserve.errors import CacheFullError, CacheInUseError, DeviceFullError, RLServeError, UnavailableError
from rlserve.lora.runtime import Scaled, Stack
from rlserve.protocol.api import PublisherApi
from rlserve.protocol.messages import DesiredState, Version, VersionStack
from rlserve.serving import rpc
from rlserve.waiting import Signal, retry, spawn, within
from rlserve.weights.value import Branches, Weights, host_buffer

_AHEAD_TIMEOUT = 120.0
_GET_TIMEOUT = 60.0
_RECHECK = 1.0  # a pin may end while a share waits for room in the cache
_STORE_SHARE = 1 / 32  # of its node's object store, which a replica may pin by reading adapters where they lie


def stamped(batch: Batch, versions: VersionStack) -> Batch:
    """The engine knows what it ran by digest. This adds the names and numbers."""
    if not versions:
        return batch
    adapters = tuple(
        AdapterStamp(version.name, version.version, ran.digest, ran.scale, version.step, ran.full)
        for (version, _), ran in zip(versions, batch.adapters, strict=True)
    )
    last = adapters[-1]
    return replace(batch, adapters=adapters, name=last.name, version=last.version, step=last.step)


class HeldVersions:
    def __init__(
        self, config: ServeConfig, engine: Engine, publisher: PublisherApi, awake: asyncio.Event, store_bytes: float
    ) -> None:
        """`store_bytes` is the size of this node's object store."""
        self.counts = {"adapter_loads": 0, "adapter_hits": 0}
        self._config = config
        self._engine = engine
        self._publisher = publisher
        self._awake = awake
        self._offered: set[str] = set()
        self._pins: dict[str, str] = {}
        self._loading: dict[str, asyncio.Task[Weights]] = {}
        self._borrowed: weakref.WeakSet[Weights] = weakref.WeakSet()
        self._store_room = _STORE_SHARE * store_bytes
        self._turn = asyncio.Lock()
        self._released = Signal()
        loop = asyncio.get_running_loop()
        engine.cache.on_release = lambda: loop.call_soon_threadsafe(self._released.notify)

    async def submit(self, plan: Plan, versions: VersionStack, on_group: OnGroup | None) -> Future[Batch]:
        """Starts a share with exactly these versions, fetching them if need be."""
        stack = tuple([Scaled(await self._weights(version), scale) for version, scale in versions])
        digests = {weights.digest for weights, _ in stack}
        # Shares take the cache in turn. Otherwise the adapters that fill it could stay busy, and keep another out.
        async with self._turn if stack else contextlib.nullcontext():
            while True:
                try:
                    return self._submit(plan, versions, stack, on_group)
                except CacheInUseError:
                    await self._released.until(lambda: self._engine.cache.has_room(digests), _RECHECK)

    def _submit(self, plan: Plan, versions: VersionStack, stack: Stack, on_group: OnGroup | None) -> Future[Batch]:
        while True:
            try:
                return self._engine.submit(plan, stack, on_group)
            except CacheFullError:
                pins = self._pins | {each.name: each.digest for each, _ in versions if each.name in self._pins}
                if pins == self._pins:
                    raise
                # Another version of a pinned name takes that name's place, so a publish never fails a request.
                self._pin(pins)

    def drop_others(self, desired: DesiredState) -> None:
        cache = self._engine.cache
        self._pin(desired.pinned)
        for digest in set(cache.digests()) - desired.live:
            cache.discard(digest)
        self._offered &= desired.live

    async def load_ahead(self, desired: DesiredState) -> None:
        for version, ref in reversed(desired.wanted):
            # Each version is loaded ahead only once: one that was evicted comes back when a request names it.
            if version.digest not in self._offered or version.name in desired.pinned:
                self._offered.add(version.digest)
                try:
                    await within(_AHEAD_TIMEOUT, "an adapter", self._weights(version, ref))
                except RLServeError as error:
                    rpc.log.warning(f"didn't load version {version.version} of {version.name} ahead: {error}")

    def _pin(self, pins: dict[str, str]) -> None:
        self._pins = pins
        self._engine.cache.set_pinned(pins.values())

    async def _weights(self, version: Version, ref: Any = None) -> Weights:
        cache = self._engine.cache
        if (weights := cache.acquire(version.digest)) is not None:
            cache.release(version.digest)
            self.counts["adapter_hits"] += 1
            return weights
        if version.digest not in self._loading:  # one fetch, however many requests wait for it
            self._loading[version.digest] = spawn(self._fetch(version, ref))
        return await asyncio.shield(self._loading[version.digest])

    async def _fetch(self, version: Version, ref: Any) -> Weights:
        lost = None

        async def attempt() -> Weights:
            nonlocal ref, lost
            if ref is None:
                [ref] = await self._publisher.fetch(version, lost)
            try:
                packed = await asyncio.wait_for(rpc.get(ref), _GET_TIMEOUT + version.nbytes / 1e7)
            except (UnavailableError, asyncio.TimeoutError):
                lost = ref.hex()
                ref = None
                raise UnavailableError("the adapter's owner is gone") from None
            shared = packed.open(version.digest, await self._buckets(version) if version.whole_tensors else None)
            if fits := sum(each.branch_bytes for each in (shared, *self._borrowed)) <= self._store_room:
                self._borrowed.add(shared)
            return await asyncio.to_thread(self._install, shared, copy=not fits)

        try:
            return await retry(attempt, self._config.request_timeout, f"version {version.version} of {version.name}")
        finally:
            del self._loading[version.digest]

    async def _buckets(self, version: Version) -> dict[str, np.ndarray]:
        """Views of this node's object store, so that all of its replicas share one copy."""
        timeout = _GET_TIMEOUT + version.nbytes / 1e7
        lost: list[str] = []
        for _ in range(2):
            refs = await self._publisher.fetch_buckets(version, lost)
            found = await asyncio.gather(
                *(asyncio.wait_for(rpc.get(ref), timeout) for ref in refs.values()), return_exceptions=True
            )
            lost = [
                ref.hex() for ref, data in zip(refs.values(), found, strict=True) if isinstance(data, BaseException)
            ]
            if not lost:
                return dict(zip(refs, found, strict=True))  # type: ignore[arg-type]
        raise UnavailableError("the buckets' owner is gone")

    def _install(self, weights: Weights, copy: bool) -> Weights:
        if copy and weights.branches:
            buffer = host_buffer(weights.branch_bytes).copy_(weights.branches.buffer)
            weights = Weights(Branches(weights.layers, buffer), weights.whole).with_digest(weights.digest)
        self.counts["adapter_loads"] += 1
        # `submit` deals with a full cache, and the engine with a full device.
        with contextlib.suppress(CacheInUseError, DeviceFullError, CacheFullError, torch.OutOfMemoryError):
            self._engine.cache.put(weights)
            if self._awake.is_set():
                self._engine.preload(weights)
        return weights

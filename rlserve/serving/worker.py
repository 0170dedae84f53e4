"""A worker replica: an engine, and a long poll that keeps its adapters current."""

import asyncio
import contextlib
import os
import weakref
from dataclasses import replace
from typing import Any

import ray
import torch
from ray import serve

from rlserve.config import ServeConfig
from rlserve.diffusion import packing
from rlserve.diffusion.engine import Engine, load_engine
from rlserve.diffusion.engine.compiled.toolchain import check_compiler, keep_cache_in
from rlserve.diffusion.loading.identity import ModelIdentity
from rlserve.diffusion.loading.model_files import downloaded_bytes
from rlserve.diffusion.plan import Plan
from rlserve.errors import (
    CacheFullError,
    CacheInUseError,
    DeviceFullError,
    ReplicaFailedError,
    RLServeError,
    UnavailableError,
)
from rlserve.lora import Adapter
from rlserve.lora.formats import host_buffer
from rlserve.lora.runtime.activation import Scaled
from rlserve.protocol.api import PublisherApi, WorkerApi
from rlserve.protocol.messages import Cursor, DesiredState, Weights, WorkerReport
from rlserve.protocol.replies import ReplicaDetails, ReplicaState
from rlserve.protocol.versions import Version
from rlserve.serving import rpc
from rlserve.serving.launch.devices import claim_device, this_node, torch_threads
from rlserve.serving.ray_internals import direct, keep_replica_private
from rlserve.serving.rewards.caller import GroupScorer, reward_callers
from rlserve.serving.rpc import log
from rlserve.waiting import all_of, retry, spawn, within

_INLINE_BYTES = 64 << 10  # a reply this small is quicker in the message than through the object store
_POLL_TIMEOUT = 120.0
_GET_TIMEOUT = 60.0
_STORE_SHARE = 1 / 32  # of its node's object store, which a replica may pin by reading adapters where they lie


@rpc.implements(WorkerApi)
class Worker:
    async def __init__(self, config: ServeConfig, publisher: Any, rewards: dict[str, Any]) -> None:  # type: ignore[misc]
        keep_replica_private()
        self._config = config
        self._publisher = rpc.stub(PublisherApi, direct(publisher))
        self._rewards = reward_callers(config, rewards)
        self._id = serve.get_replica_context().replica_id.unique_id
        self._actor = str(ray.get_runtime_context().get_actor_name())
        self._node = this_node()
        self._engine: Engine | None = None
        self._cursor: Cursor | None = None
        self._offered: set[str] = set()
        self._pins: dict[str, str] = {}
        self._counts = {"adapter_loads": 0, "adapter_hits": 0}
        self._loading: dict[str, asyncio.Task[Adapter]] = {}
        self._awake = asyncio.Event()
        self._borrowed: weakref.WeakSet[Adapter] = weakref.WeakSet()
        self._store_room = _STORE_SHARE * self._node["Resources"].get("object_store_memory", 0)

        self._claim = await asyncio.to_thread(claim_device, config)
        if config.compile:  # before the model's download
            check_compiler(torch.device(self._claim.device).type)
            await asyncio.to_thread(keep_cache_in, config.state_dir)
        desired = await self._poll()
        assert desired is not None
        self._cursor = desired.cursor
        self._follower = spawn(self._follow())  # so that `sleep` waits for this replica
        try:
            await self._offer_model()
            engine = await asyncio.to_thread(self._load, desired.mode == "asleep")
        finally:
            self._follower.cancel()
        if desired.mode != "asleep":
            self._awake.set()
        # Serve routes to this replica once the constructor returns, and by then it has the current versions.
        self._cursor = None
        desired = await self._poll()
        assert desired is not None
        self._engine = engine
        await self._apply(desired)
        self._follower = spawn(self._follow())

    async def _offer_model(self) -> None:
        """Downloads the model if need be. The publisher refuses it unless it is the service's."""

        def identify() -> ModelIdentity:
            from rlserve.diffusion.models import identify_model  # after the claim: importing diffusers may start CUDA

            return identify_model(self._config.model, self._config.revision, self._config.variant)

        identity = await asyncio.to_thread(identify)
        await retry(lambda: self._publisher.offer_model(identity), _POLL_TIMEOUT, "the publisher")

    def _load(self, asleep: bool) -> Engine:
        torch.set_num_threads(torch_threads(self._config, self._node))
        return load_engine(self._config, self._claim.device, asleep)

    @property
    def engine(self) -> Engine:
        assert self._engine is not None
        return self._engine

    async def run(self, plan: Plan, weights: Weights, *, prefer: str | None) -> list[Any]:
        """Samples with exactly these versions, fetching them if need be. `prefer` is for `PreferenceRouter`."""
        await self._awake.wait()
        if self.engine.failure:
            raise ReplicaFailedError(self.engine.failure)
        stack = tuple([Scaled(await self._adapter(version), scale) for version, scale in weights])
        scorer = GroupScorer(plan, self._rewards)
        while True:
            try:
                future = self.engine.submit(plan, stack, scorer.on_group if plan.rewards else None)
                break
            except CacheInUseError:
                await asyncio.sleep(0.02)
            except CacheFullError:
                pins = self._pins | {each.name: each.digest for each, _ in weights if each.name in self._pins}
                if pins == self._pins:
                    raise
                # Another version of a pinned name takes that name's place, so a publish never fails a request.
                self._pin(pins)
        # Whichever of the two fails stops the other.
        works: list[Any] = [asyncio.wrap_future(future), scorer.scores()]
        batch, rewards = await all_of(works)
        batch = replace(batch, rewards=rewards)
        if weights:
            version, _ = weights[-1]
            batch = replace(batch, name=version.name, version=version.version, step=version.step)
        packed = packing.pack(batch)
        small = sum(raw.size for _, _, raw in packed.buffers.values()) < _INLINE_BYTES
        return [packed if small else await rpc.put(packed)]

    async def _adapter(self, version: Version, ref: Any = None) -> Adapter:
        cache = self.engine.adapters
        if (adapter := cache.acquire(version.digest)) is not None:
            cache.release(version.digest)
            self._counts["adapter_hits"] += 1
            return adapter
        if version.digest not in self._loading:  # one fetch, however many requests wait for it
            self._loading[version.digest] = spawn(self._fetch(version, ref))
        return await asyncio.shield(self._loading[version.digest])

    async def _fetch(self, version: Version, ref: Any) -> Adapter:
        lost = None

        async def attempt() -> Adapter:
            nonlocal ref, lost
            if ref is None:
                [ref] = await self._publisher.fetch(version, lost)
            try:
                packed = await asyncio.wait_for(rpc.get(ref), _GET_TIMEOUT + version.nbytes / 1e7)
            except (UnavailableError, asyncio.TimeoutError):
                lost = ref.hex()
                ref = None
                raise UnavailableError("the adapter's owner is gone") from None
            shared = packed.open(version.digest)
            if fits := sum(each.nbytes for each in (shared, *self._borrowed)) <= self._store_room:
                self._borrowed.add(shared)
            return await asyncio.to_thread(self._install, shared, copy=not fits)

        try:
            return await retry(attempt, self._config.request_timeout, f"version {version.version} of {version.name}")
        finally:
            del self._loading[version.digest]

    def _install(self, adapter: Adapter, copy: bool) -> Adapter:
        if copy:
            adapter = Adapter(host_buffer(adapter.nbytes).copy_(adapter.buffer), adapter.manifest, adapter.digest)
        self._counts["adapter_loads"] += 1
        # `run` deals with a full cache, and the engine with a full device.
        with contextlib.suppress(CacheInUseError, DeviceFullError, CacheFullError, torch.OutOfMemoryError):
            self.engine.adapters.put(adapter)
            if self._awake.is_set():
                self.engine.preload(adapter)
        return adapter

    async def _poll(self) -> DesiredState | None:
        return await retry(lambda: self._publisher.poll(self._report(), self._actor), _POLL_TIMEOUT, "the publisher")

    async def _follow(self) -> None:
        while True:
            try:
                if (desired := await self._poll()) is not None:
                    if self._engine is not None:
                        await self._apply(desired)
                    self._cursor = desired.cursor
            except RLServeError as error:
                log.warning(f"following the publisher: {error}")
                await asyncio.sleep(1)
            except Exception as error:  # such as no memory to wake in
                log.exception("following the publisher")
                self.engine.close(f"the replica failed: {error!r}")
                await asyncio.sleep(1)

    async def _apply(self, desired: DesiredState) -> None:
        cache = self.engine.adapters
        self._pin(desired.pinned)
        for digest in set(cache.digests()) - desired.live:
            cache.discard(digest)
        await self._set_awake(desired.mode != "asleep")
        self._offered &= desired.live
        for version, ref in reversed(desired.wanted):
            # Each version is loaded ahead only once: one that was evicted comes back when a request names it.
            if version.digest not in self._offered or version.name in desired.pinned:
                self._offered.add(version.digest)
                try:
                    await within(_POLL_TIMEOUT, "an adapter", self._adapter(version, ref))
                except RLServeError as error:
                    log.warning(f"didn't load version {version.version} of {version.name} ahead: {error}")
        self._cursor = desired.cursor

    def _pin(self, pins: dict[str, str]) -> None:
        self._pins = pins
        self.engine.adapters.set_pinned(pins.values())

    async def _set_awake(self, awake: bool) -> None:
        if awake and not self._awake.is_set():
            await asyncio.to_thread(self.engine.wake)
            self._awake.set()
        elif not awake and self._awake.is_set():
            self._awake.clear()
            while not (self.engine.idle or self.engine.failure):  # bounded by the health check
                await asyncio.sleep(0.01)
            await asyncio.to_thread(self.engine.sleep)

    def _report(self) -> WorkerReport:
        rank = serve.get_replica_context().rank
        details: ReplicaDetails = {
            "node": self._node["NodeID"],
            "pid": os.getpid(),
            "rank": rank.rank if rank else None,
        }
        if (engine := self._engine) is None:
            if self._config.revision is not None:
                details["downloaded_bytes"] = downloaded_bytes(self._config.model)
            return WorkerReport(self._id, "starting", self._cursor, [], details)
        details |= {
            "device": engine.device.type,
            "dtype": engine.dtype,
            "counts": {**engine.counts, **self._counts},
            "adapter_bytes": engine.adapters.nbytes,
            "fallbacks": list(engine.fallbacks),
            "error": engine.failure,
        }
        state: ReplicaState = "failed" if engine.failure else "ready" if self._awake.is_set() else "asleep"
        return WorkerReport(self._id, state, self._cursor, engine.adapters.digests(), details)

    async def check_health(self) -> None:
        """Serve's own check passes while the engine's thread is stuck."""
        if (stalled := self.engine.stalled_for()) > self._config.stall_timeout:
            self.engine.close(f"the engine has finished no step for {stalled:.0f} s (stall_timeout)")
        if self.engine.failure:
            raise RuntimeError(self.engine.failure)

    async def __del__(self) -> None:
        if self._engine is not None:
            self._follower.cancel()
            self._engine.close()
            with contextlib.suppress(RLServeError):
                await within(1, "the publisher", self._publisher.leave(self._id))

"""A worker replica: an engine, and a long poll that keeps its adapters current."""

import asyncio
import contextlib
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import ray
import torch
from ray import serve

from rlserve.config import ServeConfig
from rlserve.diffusion import packing
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.loading.identity import ModelIdentity
from rlserve.diffusion.loading.model_files import downloaded_bytes
from rlserve.diffusion.plan import Plan
from rlserve.engine import Engine, load_engine
from rlserve.engine.compiled import check_compiler, keep_cache_in
from rlserve.errors import (
    ReplicaFailedError,
    RLServeError,
)
from rlserve.protocol.api import PublisherApi, WorkerApi
from rlserve.protocol.messages import Cursor, DesiredState, ProbeReply, ShareReply, VersionStack, WorkerReport
from rlserve.protocol.replies import ReplicaDetails, ReplicaState
from rlserve.serving import rpc
from rlserve.serving.autoscaling import DemandGauge
from rlserve.serving.held_versions import HeldVersions, stamped
from rlserve.serving.launch.placement import claim_device, this_node, torch_threads
from rlserve.serving.ray_internals import direct, keep_replica_private
from rlserve.serving.rewards.caller import GroupScorer, reward_callers
from rlserve.serving.rpc import log
from rlserve.serving.summaries import ScoredFrames, summarise
from rlserve.waiting import all_of, retry, spawn, within

_INLINE_BYTES = 64 << 10  # a reply this small is quicker in the message than through the object store
_POLL_TIMEOUT = 120.0


@rpc.implements(WorkerApi)
class Worker:
    async def __init__(  # type: ignore[misc]
        self, config: ServeConfig, publisher: Any, rewards: dict[str, Any], variables: Mapping[str, str] | None = None
    ) -> None:
        os.environ.update(variables or {})
        keep_replica_private()
        self._config = config
        self._publisher = rpc.stub(PublisherApi, direct(publisher))
        self._rewards = reward_callers(config, rewards)
        self._id = serve.get_replica_context().replica_id.unique_id
        self._actor = str(ray.get_runtime_context().get_actor_name())
        self._node = this_node()
        self._engine: Engine | None = None
        self._cursor: Cursor | None = None
        self._awake = asyncio.Event()
        self._demand = DemandGauge()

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
        store_bytes = self._node["Resources"].get("object_store_memory", 0)
        self._versions = HeldVersions(config, engine, self._publisher, self._awake, store_bytes)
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

    async def run(self, plan: Plan, versions: VersionStack, *, prefer: str | None, demand: int) -> ShareReply:
        """Samples with exactly these versions. `prefer` is for `PreferenceRouter`, and `demand` for the autoscaler."""
        with self._demand.during_share(demand):
            return await self._sample(plan, versions)

    async def probe(self, *, prefer: str | None) -> ProbeReply:
        if self.engine.failure:
            raise ReplicaFailedError(self.engine.failure)
        return ProbeReply(self._id, not self.engine.idle)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Serve calls this by name."""
        return self._demand.read()

    async def _sample(self, plan: Plan, versions: VersionStack) -> ShareReply:
        await self._awake.wait()
        if self.engine.failure:
            raise ReplicaFailedError(self.engine.failure)
        scorer = GroupScorer(plan, self._rewards)
        scored = ScoredFrames(scorer.on_group, self._config)
        future = await self._versions.submit(plan, versions, scored.on_group if plan.rewards else None)

        async def sampled() -> tuple[Batch, float]:
            return await asyncio.wrap_future(future), time.monotonic()

        # Whichever of the two fails stops the other.
        works: list[Any] = [sampled(), scorer.scores()]
        try:
            (batch, finished), rewards = await all_of(works)
        finally:
            future.cancel()
        timings = batch.timings | {"reward": time.monotonic() - finished if plan.rewards else 0.0}
        own_seconds = timings.pop("own", 0.0)
        batch = replace(stamped(batch, versions), rewards=rewards, timings=timings)
        packed = packing.pack(batch)
        small = sum(raw.size for _, _, raw in packed.buffers.values()) < _INLINE_BYTES
        summary = summarise(batch, self._id, self._config, scored.frames)
        return ShareReply(
            packed if small else await rpc.put(packed), summary, self.engine.batch_size(plan), own_seconds
        )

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
        self._versions.drop_others(desired)
        await self._set_awake(desired.mode != "asleep")
        await self._versions.load_ahead(desired)
        self._cursor = desired.cursor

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
            "counts": {**engine.counts, **self._versions.counts},
            "adapter_bytes": engine.cache.branch_bytes,
            "fallbacks": list(engine.fallbacks),
            "error": engine.failure,
            **engine.usage(),
        }
        state: ReplicaState = "failed" if engine.failure else "ready" if self._awake.is_set() else "asleep"
        return WorkerReport(self._id, state, self._cursor, engine.cache.digests(), details)

    async def check_health(self) -> None:
        """Serve's own check passes while the engine's thread is stuck."""
        if (stalled := self.engine.stalled_for()) > self._config.stall_timeout:
            self.engine.close(f"the engine has finished no step for {stalled:.0f} s (stall_timeout)")
        if self.engine.failure:
            raise RuntimeError(self.engine.failure)

    async def __del__(self) -> None:
        if self._engine is not None:
            self._follower.cancel()
            failure = self._engine.failure
            self._engine.close()
            with contextlib.suppress(RLServeError):
                await within(1, "the publisher", self._publisher.leave(self._id, failure))

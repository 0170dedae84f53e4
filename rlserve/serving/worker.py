"""A worker replica. It runs shares on its engine, and keeps a long poll open that tells it which versions to hold.

A share's samples may go straight to the client, so its reply also has a summary, with previews, for the ingress.
"""

import asyncio
import contextlib
import io
import math
import time
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image

from rlserve import errors
from rlserve.config import ServeConfig
from rlserve.diffusion.batch import AdapterStamp, Batch
from rlserve.diffusion.loading.identity import ModelIdentity
from rlserve.diffusion.loading.model_files import downloaded_bytes
from rlserve.diffusion.plan import Plan
from rlserve.diffusion.settings import Prompt
from rlserve.engine import load_engine
from rlserve.engine.compiled import check_compiler, keep_cache_in
from rlserve.engine.jobs import OnGroup
from rlserve.lora.runtime import Scaled
from rlserve.protocol import messages
from rlserve.protocol.api import PublisherApi, WorkerApi
from rlserve.protocol.replies import ReplicaDetails, ReplicaState
from rlserve.serving import rpc
from rlserve.serving.autoscaling import DemandGauge
from rlserve.serving.launch.placement import claim_device, lock_devices, torch_threads
from rlserve.serving.publisher.replicas import PUBLISHER_TIMEOUT, Follower
from rlserve.serving.ranks import FurtherRanks
from rlserve.serving.rewards.caller import GroupScorer, reward_callers
from rlserve.waiting import Signal, all_of, retry, spawn, within
from rlserve.weights.value import Branches, Bucket, Weights, host_buffer

if TYPE_CHECKING:  # importing it may start CUDA, before the worker has claimed its GPU
    from rlserve.engine.loop import Engine

_INLINE_BYTES = 64 << 10  # a reply this small is quicker in the message than through the object store
_AHEAD_TIMEOUT = 120.0  # for loading a version that no request has asked for yet
_GET_TIMEOUT = 60.0  # for reading from the object store, with a second more for each 10 MB
_RECHECK = 1.0  # seconds between looks at a full cache, since nothing signals the end of a pin
_STORE_FRACTION = 1 / 32  # a replica reads branches in place while they fit in this much of its node's object store

PREVIEW_SIDE = 192  # the most pixels of a preview's longer side
_PREVIEWS_PER_SHARE = 4
_PREVIEWS_PER_SECOND = 2  # on average, however fast the worker samples
_PREVIEW_IDS = 48  # the most token ids that a preview shows of its prompt
_LOSSLESS_SIDE = 64  # JPEG would smear so small a picture


@rpc.implements(WorkerApi)
class Worker(Follower):
    async def __init__(  # type: ignore[misc]
        self, config: ServeConfig, publisher: Any, rewards: dict[str, Any], secrets: dict[str, str]
    ) -> None:
        super().__init__(config, publisher, secrets)
        self._rewards = reward_callers(config, rewards)
        self._loaded = False
        self._awake = asyncio.Event()
        self._demand = DemandGauge()
        self._summariser = Summariser(self._id, config)
        self._ranks = FurtherRanks(config)

        shared = await asyncio.to_thread(lock_devices, config)
        device = await asyncio.to_thread(claim_device, config, shared[0])
        if config.compile:  # a missing compiler should fail before the model's long download
            check_compiler(torch.device(device).type)
            await asyncio.to_thread(keep_cache_in, config.state_dir)
        asleep = (await self._poll()).mode == "asleep"
        while_loading = spawn(self._follow())  # so that `sleep` waits for this replica
        try:
            works: list[Any] = [asyncio.to_thread(self._identify_model), self._ranks.start(shared, secrets)]
            identity, _ = await all_of(works)
            await retry(lambda: self._publisher.offer_model(identity), PUBLISHER_TIMEOUT, "the publisher")
            self._engine = await self._ranks.load(partial(self._load, device, asleep), asleep)
        finally:
            while_loading.cancel()
        self._ranks.watch(self._fail)
        if not asleep:
            self._awake.set()
        # Serve routes to this replica once the constructor returns, and by then it has the current versions.
        self._cursor = None
        desired = await self._poll()
        store_bytes = self._node["Resources"].get("object_store_memory", 0)
        self._versions = HeldVersions(config, self._engine, self._publisher, self._awake, store_bytes)
        self._loaded = True
        await self._act_on(desired)
        self._following = spawn(self._follow())

    def _identify_model(self) -> ModelIdentity:
        """Downloads the model if need be. The publisher refuses it unless it is the service's."""
        from rlserve.diffusion.models import identify_model  # after the claim: importing diffusers may start CUDA

        return identify_model(self._config.model, self._config.revision, self._config.variant)

    def _load(self, device: str, asleep: bool, meeting: str | None) -> "Engine":
        torch.set_num_threads(torch_threads(self._config, self._node))
        return load_engine(self._config, device, asleep, meeting)

    async def run(
        self, plan: Plan, versions: messages.VersionStack, *, prefer: str | None, demand: int
    ) -> messages.ShareReply:
        """Samples with exactly these versions. `prefer` is for `PreferenceRouter`, and `demand` for the autoscaler."""
        with self._demand.during_share(demand) if self._config.max_replicas else contextlib.nullcontext():
            await self._awake.wait()
            if self._engine.failure:
                raise errors.ReplicaFailedError(self._engine.failure)
            frames: dict[int, np.ndarray] = {}
            if plan.rewards:
                batch = await self._sample_and_score(plan, versions, frames)
            else:
                batch = await asyncio.wrap_future(await self._versions.submit(plan, versions, None))
            timings = batch.timings | {"reward": batch.timings.get("reward", 0.0)}
            own_seconds = timings.pop("own", 0.0)
            batch = replace(stamped(batch, versions), timings=timings)
            packed = messages.pack(batch)
            small = sum(raw.size for _, _, raw in packed.buffers.values()) < _INLINE_BYTES
            summary = self._summariser.summarise(batch, frames)
            piece = packed if small else await rpc.put(packed)
            return messages.ShareReply(piece, summary, self._engine.batch_size(plan), own_seconds)

    async def probe(self, *, prefer: str | None) -> messages.ProbeReply:
        if self._engine.failure:
            raise errors.ReplicaFailedError(self._engine.failure)
        return messages.ProbeReply(self._id, not self._engine.idle)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Serve calls this by name, if the deployment autoscales."""
        return self._demand.read()

    async def _sample_and_score(
        self, plan: Plan, versions: messages.VersionStack, frames: dict[int, np.ndarray]
    ) -> Batch:
        """Scores each group as the engine finishes it."""
        scorer = GroupScorer(plan, self._rewards)
        future = await self._versions.submit(plan, versions, self._summariser.keeping_frames(scorer.on_group, frames))

        async def sampled() -> tuple[Batch, float]:
            return await asyncio.wrap_future(future), time.monotonic()

        # Whichever of the two fails stops the other.
        works: list[Any] = [sampled(), scorer.scores()]
        try:
            (batch, finished), rewards = await all_of(works)
        finally:
            future.cancel()
        return replace(batch, rewards=rewards, timings=batch.timings | {"reward": time.monotonic() - finished})

    async def _apply(self, desired: messages.DesiredState) -> None:
        if self._loaded:
            self._versions.drop_others(desired)
            await self._set_awake(desired.mode != "asleep")
            await self._versions.load_ahead(desired)

    def _fail(self, reason: str) -> None:
        self._engine.close(reason)

    async def _set_awake(self, awake: bool) -> None:
        if awake and not self._awake.is_set():
            await asyncio.to_thread(self._engine.wake)
            self._awake.set()
        elif not awake and self._awake.is_set():
            self._awake.clear()
            while not (self._engine.idle or self._engine.failure):  # the health check fails a stuck engine
                await asyncio.sleep(0.01)
            await asyncio.to_thread(self._engine.sleep)

    def _report(self, details: ReplicaDetails) -> messages.WorkerReport:
        if not self._loaded:
            if self._config.revision is not None:
                details["downloaded_bytes"] = downloaded_bytes(self._config.model)
            return messages.WorkerReport(self._id, "starting", self._cursor, [], details)
        engine = self._engine
        details |= {
            "device": engine.device.type,
            "dtype": engine.dtype,
            "counts": {**engine.counts, **self._versions.counts},
            "adapter_bytes": sum(each.branch_bytes for each in engine.cache.values()),
            "fallbacks": list(engine.fallbacks),
            "error": engine.failure,
            **engine.usage(),
        }
        if self._ranks.details:
            details["parallel"] = self._config.parallel.model_dump(exclude_defaults=True)
            details["further_ranks"] = list(self._ranks.details.values())
        state: ReplicaState = "failed" if engine.failure else "ready" if self._awake.is_set() else "asleep"
        return messages.WorkerReport(self._id, state, self._cursor, engine.cache.digests(), details)

    async def check_health(self) -> None:
        """Serve's own check passes while the engine's thread is stuck."""
        if (stalled := self._engine.stalled_for()) > self._config.stall_timeout:
            self._engine.close(f"the engine has finished no step for {stalled:.0f} s (stall_timeout)")
        if self._engine.failure:
            raise RuntimeError(self._engine.failure)

    async def __del__(self) -> None:
        if self._loaded:
            failure = self._engine.failure
            self._engine.close()
            await self._leave(failure)
        self._ranks.close()


def stamped(batch: Batch, versions: messages.VersionStack) -> Batch:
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
    """Brings versions into the engine's cache: ahead of requests, or when a share names one that is missing."""

    def __init__(
        self, config: ServeConfig, engine: "Engine", publisher: PublisherApi, awake: asyncio.Event, store_bytes: float
    ) -> None:
        """`store_bytes` is the size of this node's object store."""
        self.counts = {"adapter_loads": 0, "adapter_hits": 0}
        self._config = config
        self._engine = engine
        self._publisher = publisher
        self._awake = awake
        self._tried_ahead: set[str] = set()  # digests, including those whose load failed
        self._pins: dict[str, str] = {}  # each pinned name's digest
        self._last_run: set[str] = set()  # the names in the last share's stack
        self._loading: dict[str, asyncio.Task[Weights]] = {}
        self._borrowed: weakref.WeakSet[Weights] = weakref.WeakSet()  # those read in place in the object store
        self._store_room = _STORE_FRACTION * store_bytes
        self._turn = asyncio.Lock()
        self._released = Signal()
        loop = asyncio.get_running_loop()
        engine.cache.on_release = lambda: loop.call_soon_threadsafe(self._released.notify)

    async def submit(self, plan: Plan, versions: messages.VersionStack, on_group: OnGroup | None) -> Future[Batch]:
        """Hands a share to the engine's thread with exactly these versions, fetching them if need be."""
        stack = tuple([Scaled(await self._weights(version), scale) for version, scale in versions])
        digests = {weights.digest for weights, _ in stack}
        self._last_run = {version.name for version, _ in versions}
        # Shares wait in line for room in the cache. Otherwise its adapters could stay busy, and keep another out.
        async with self._turn if stack else contextlib.nullcontext():
            while True:
                try:
                    return self._engine.submit(plan, stack, on_group)
                except errors.CacheInUseError:
                    await self._released.until(lambda: self._engine.cache.has_room(digests), _RECHECK)
                except errors.CacheFullError:
                    pins = self._pins | {each.name: each.digest for each, _ in versions if each.name in self._pins}
                    if pins == self._pins:
                        raise
                    # The pin moves to the version that this share needs, so that a publish never fails a request.
                    self._pin(pins)

    def drop_others(self, desired: messages.DesiredState) -> None:
        cache = self._engine.cache
        self._pin(desired.pinned)
        for digest in set(cache.digests()) - desired.live:
            cache.discard(digest)
        self._tried_ahead &= desired.live

    async def load_ahead(self, desired: messages.DesiredState) -> None:
        for version, ref in reversed(desired.wanted):
            # Each version is loaded ahead only once: one that was evicted comes back when a request names it.
            if version.digest not in self._tried_ahead or version.name in desired.pinned:
                self._tried_ahead.add(version.digest)
                try:
                    weights = await within(_AHEAD_TIMEOUT, "an adapter", self._weights(version, ref))
                    if weights.full and version.name in self._last_run and self._awake.is_set():
                        self._engine.load_when_idle(weights)
                except errors.RLServeError as error:
                    rpc.log.warning(f"didn't load version {version.version} of {version.name} ahead: {error}")

    def _pin(self, pins: dict[str, str]) -> None:
        self._pins = pins
        self._engine.cache.set_pinned(pins.values())

    async def _weights(self, version: messages.Version, ref: Any = None) -> Weights:
        """Gives the version's weights from the engine's cache, or else fetches them."""
        cache = self._engine.cache
        if (weights := cache.acquire(version.digest)) is not None:
            cache.release(version.digest)
            self.counts["adapter_hits"] += 1
            return weights
        if version.digest not in self._loading:  # one fetch, however many requests wait for it
            self._loading[version.digest] = spawn(self._fetch(version, ref))
        return await asyncio.shield(self._loading[version.digest])

    async def _fetch(self, version: messages.Version, ref: Any) -> Weights:
        """Fetches a version. Its buckets stay in the node's object store, so the node's replicas share one copy."""
        lost: list[str] = []  # the references whose owner has died. The publisher puts those objects again

        async def get(each: Any) -> Any:
            try:
                return await asyncio.wait_for(rpc.get(each), _GET_TIMEOUT + version.nbytes / 1e7)
            except (errors.UnavailableError, asyncio.TimeoutError):
                lost.append(each.hex())
                raise errors.UnavailableError("the adapter's owner is gone") from None

        async def buckets() -> dict[str, Bucket]:
            """Fetches only what it needs beyond the buckets of the versions that this replica has."""
            wholes = [each.whole for each in self._engine.cache.values() if each.whole]
            held = {digest: bucket for whole in wholes for digest, bucket in whole.held.items()}
            lengths = {digest: len(bucket.chain) for digest, bucket in held.items()}
            needed = await self._publisher.fetch_buckets(version, list(lost), lengths)
            arrays = await asyncio.gather(*(get(each.data) for each in needed))
            return messages.open_buckets(
                (each._replace(data=data) for each, data in zip(needed, arrays, strict=True)), held
            )

        async def attempt() -> Weights:
            nonlocal ref
            if ref is None or (lost and ref.hex() in lost):
                [ref] = await self._publisher.fetch(version, None if ref is None else ref.hex())
            packed = await get(ref)
            shared = packed.open(version.digest, await buckets() if version.whole_tensors else None)
            if fits := sum(each.branch_bytes for each in (shared, *self._borrowed)) <= self._store_room:
                self._borrowed.add(shared)
            return await asyncio.to_thread(self._install, shared, copy=not fits)

        try:
            return await retry(attempt, self._config.request_timeout, f"version {version.version} of {version.name}")
        finally:
            del self._loading[version.digest]

    def _install(self, weights: Weights, copy: bool) -> Weights:
        """Runs off the event loop. Caches the weights if there is room."""
        if copy and weights.branches:
            buffer = host_buffer(weights.branch_bytes).copy_(weights.branches.buffer)
            weights = Weights(Branches(weights.layers, buffer), weights.whole).with_digest(weights.digest)
        self.counts["adapter_loads"] += 1
        with contextlib.suppress(errors.CacheInUseError, errors.CacheFullError):  # `submit` deals with a full cache
            self._engine.cache.put(weights)
        return weights


class Summariser:
    """Makes each share's summary, with previews of a few samples for the live page."""

    def __init__(self, replica: str, config: ServeConfig) -> None:
        self._replica = replica
        self._most = min(_PREVIEWS_PER_SHARE, config.page_samples)
        self._next_previews_at = 0.0

    def summarise(self, batch: Batch, kept: Mapping[int, np.ndarray] | None = None) -> messages.ShareSummary:
        """`kept` are the frames from `keeping_frames`, which are used if the batch has no images."""
        rewards = {name: batch.rewards[name].tolist() for name in batch.reward_names}
        if not (self._most and self._previews_due()):
            return messages.ShareSummary(self._replica, batch.timings, rewards)
        frames = dict(kept or {})  # a copy, since the decoder's thread may still add to them
        if (pixels := batch.pixels) is not None:
            count = min(self._most, len(batch))
            places = [i * len(batch) // count for i in range(count)]  # spread out, so as to show several prompts
            frames = {place: _small_frame(pixels[place]) for place in places}
        self._next_previews_at = time.monotonic() + len(frames) / _PREVIEWS_PER_SECOND
        previews = tuple(_preview(batch, place, frame) for place, frame in frames.items())
        return messages.ShareSummary(self._replica, batch.timings, rewards, previews)

    def keeping_frames(self, on_group: OnGroup, kept: dict[int, np.ndarray]) -> OnGroup:
        """Wraps `on_group`, so that small frames of a few samples go into `kept`, by their place in the share."""

        def pass_on_and_keep(indices: list[int], images: torch.Tensor) -> None:
            on_group(indices, images)
            if len(kept) < self._most and self._previews_due():
                kept[indices[0]] = _small_frame(images[0])

        return pass_on_and_keep

    def _previews_due(self) -> bool:
        return time.monotonic() >= self._next_previews_at


def _small_frame(pixels: torch.Tensor) -> np.ndarray:
    """[3, H, W] of an image or of a video's middle frame, subsampled to at most twice `PREVIEW_SIDE`."""
    frame = pixels[len(pixels) // 2] if pixels.ndim == 4 else pixels
    stride = math.ceil(max(frame.shape[1:]) / (2 * PREVIEW_SIDE))
    return frame[:, ::stride, ::stride].cpu().numpy().copy()


def _preview(batch: Batch, place: int, frame: np.ndarray) -> messages.Preview:
    image = Image.merge("RGB", [Image.fromarray(channel) for channel in frame])
    if max(image.size) > PREVIEW_SIDE:
        image = image.reduce(2)
    kind = "png" if max(image.size) <= _LOSSLESS_SIDE else "jpeg"
    image.save(file := io.BytesIO(), kind, quality=85, compress_level=1)
    row = int(batch.prompt_index[place])
    return messages.Preview(
        file=file.getvalue(),
        media_type=f"image/{kind}",
        prompt=_as_text(batch.prompts[row]),
        group=batch.group_ids[row],
        seed=int(batch.seeds[place]),
        noise_seed=int(batch.noise_seeds[place]),
        rewards={name: float(batch.rewards[name][place]) for name in batch.reward_names},
    )


def _as_text(prompt: Prompt) -> str:
    """Token ids aren't decoded, because only the engine's thread may use the tokenizers."""
    if isinstance(prompt, dict):
        text = "; ".join(f"{encoder} {_as_text(ids)}" for encoder, ids in prompt.items())
    elif isinstance(prompt, str):
        text = prompt
    else:
        text = f"token ids {' '.join(map(str, prompt[:_PREVIEW_IDS]))}{' …' if len(prompt) > _PREVIEW_IDS else ''}"
    return text if len(text) <= messages.MAX_PREVIEW_PROMPT else f"{text[: messages.MAX_PREVIEW_PROMPT - 1]}…"

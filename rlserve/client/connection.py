"""The connection that a client and its policies share: it makes their calls, and checks what comes back.

A `Transport` makes one attempt at a call, over Ray or HTTP. A `Connection` adds the deadline and the retries. All calls
run on one event loop, on a thread of its own, so that any thread or event loop may use a client.
"""

from __future__ import annotations

import asyncio
import os
import secrets
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from dataclasses import fields, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar
from weakref import WeakSet

import numpy as np
from cachetools import LRUCache

from rlserve.client.forking import ray_session
from rlserve.client.over_http import HttpTransport
from rlserve.config import DEFAULT_ADAPTER
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.request import (
    ImageRequest,
    RolloutRequest,
    by_group,
    group_images,
    group_latents,
    group_seeds,
    group_size,
    starts_together,
)
from rlserve.errors import InvalidRequestError, RLServeError
from rlserve.protocol.credentials import MAX_TRAVELS, caller_name
from rlserve.protocol.messages import Address, LoraStack
from rlserve.protocol.replies import AdapterStatus, Scores, ServiceInfo, check_protocol
from rlserve.protocol.reward_inputs import Outputs, RewardRequest, split_for_bodies
from rlserve.protocol.uploads import Upload
from rlserve.waiting import all_of, countdown, retry, retry_change, within

if TYPE_CHECKING:
    from rlserve.client.over_ray import RayTransport

T = TypeVar("T")
Transport: TypeAlias = "HttpTransport | RayTransport"  # they have the same methods, and mypy checks calls against both
_Comparison = tuple[str, Any, Any]  # what is compared, the value that was asked for, and the value in the reply
_THREAD = "rlserve-client"
_CONNECT_TIMEOUT = 60.0
_OUTAGE = 120.0  # seconds that a service may refuse connections before it counts as dead rather than restarting
_GRACE = 1.0  # lets the service's own deadline end first, since it knows better what it was waiting for
_REWARD_REQUESTS = 8  # in flight for one call of `reward`


class Connection:
    def __init__(
        self, transport: Transport, info: ServiceInfo, timeout: float | None, caller: str | None = None
    ) -> None:
        owner = os.getpid()
        self._transport = PerProcess(  # Ray doesn't survive a fork, so a child always speaks HTTP
            lambda: transport if os.getpid() == owner else HttpTransport(info["url"], transport.api_key)
        )
        self.info = info
        self._timeout = info["request_timeout"]
        self._timeout = self.seconds(timeout)
        self.caller = caller_name(caller)
        # Only the client knows how long a request travelled. It tells the service with its next requests.
        self._travels: deque[float] = deque(maxlen=4096)
        self._calls: PerProcess[set[asyncio.Task[Any]]] = PerProcess(set)  # those under way
        self.closed = False
        if not isinstance(transport, HttpTransport):
            _over_ray.get().add(self)

    @property
    def transport(self) -> Transport:
        """This process's own: on a shared socket, one process would read another's reply."""
        return self._transport.get()

    def seconds(self, timeout: float | None) -> float:
        """A call's `timeout`, or else the default."""
        if timeout is not None and not 0 < timeout <= 1e9:
            raise InvalidRequestError(f"timeout must be a positive number of seconds, not {timeout}", "timeout")
        return float(timeout or self._timeout)

    async def call(self, what: str, attempt: Callable[[], Awaitable[T]], timeout: float | None, grace: float = 0) -> T:
        """Repeats `attempt` while the service is busy or restarting. An error says that it waited for `what`."""
        return await on_loop(self._until_closed(retry(attempt, self.seconds(timeout) + grace, what, _OUTAGE), what))

    async def change(self, what: str, attempt: Callable[[], Awaitable[T]], timeout: float, grace: float = 0) -> T:
        """A `call` that changes the service. After an error nothing has changed, unless it has `outcome_unknown`."""
        work = retry_change(attempt, timeout + grace, what, _OUTAGE)
        return await on_loop(self._until_closed(work, what, changes=True))

    async def sample(self, request: ImageRequest, stack: LoraStack, timeout: float | None) -> Batch:
        """Every attempt sends the same `key`, by which the service gives a retry the versions of the first attempt."""
        key, seconds = uuid.uuid4().hex, self.seconds(timeout)
        if request.seed is None and request.seeds is None:  # without a seed, the reply couldn't be checked
            request = request.model_copy(update={"seed": secrets.randbits(31)})

        async def attempt() -> Batch:
            return await self.transport.sample(request, stack, key, seconds, self.caller, take_travels(self._travels))

        began = time.monotonic()
        batch = await self.call("the service to sample", attempt, seconds, min(_GRACE, seconds))
        # Travel is all that the service didn't account for: the way there and back, and any earlier attempts.
        travel = max(0.0, time.monotonic() - began - sum(batch.timings.values()))
        self._travels.append(travel)
        # Comparing what the batch holds with what was asked finds a wrong service as well as a mixed-up reply.
        for comparison in chain(_adapters(batch, stack), _settings(batch, request), _samples(batch, request)):
            _require_equal(*comparison)
        return replace(batch, timings=batch.timings | {"travel": travel})

    async def reward(
        self, name: str, images: list[np.ndarray], request: RewardRequest, timeout: float | None
    ) -> list[Outputs]:
        """Scores images in as many requests as `max_body_bytes` makes necessary, which share one deadline."""
        left = countdown(self.seconds(timeout))
        in_flight = asyncio.Semaphore(_REWARD_REQUESTS)
        per_group = name in self.info["group_rewards"]

        async def score(run: range) -> list[Outputs]:
            def attempt() -> Awaitable[Scores]:
                some = images[run.start : run.stop]
                return self.transport.reward(name, some, request.part(run), per_group, left(), self.caller)

            async with in_flight:
                reply = await self.call(f"the reward {name}", attempt, left(), _GRACE)
            _require_equal("reward", name, reply.get("name"))
            _require_equal("number of scores", len(run), len(reply.get("rewards", ())))
            outputs = reply.get("outputs") or [{}] * len(run)
            return [{name: value} | own for value, own in zip(reply["rewards"], outputs, strict=True)]

        runs = [range(len(images))] if per_group else split_for_bodies(images, request, self.info["max_body_bytes"])
        return [value for values in await all_of(map(score, runs)) for value in values]

    def upload(self, least_bytes: int, left: Callable[[], float]) -> Upload:
        """An upload whose calls are retried until `left` runs out. Its methods belong on the clients' loop."""

        def retrying(attempt: Callable[[], Awaitable[T]]) -> Awaitable[T]:
            return self.call("the service to take the weights", attempt, left())

        return Upload(self.transport, self.transport.add_bucket, least_bytes, retrying, self.info["lease_seconds"])

    async def close(self) -> None:
        """Ends the calls under way with an error. The service has been told to stop them when this returns."""
        self.closed = True
        calls = self._calls.get()
        tasks = list(calls)
        calls.clear()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.transport.close()

    async def _until_closed(self, work: Coroutine[Any, Any, T], what: str, changes: bool = False) -> T:
        if self.closed:
            work.close()
            raise RLServeError("this client is closed")
        calls, task = self._calls.get(), asyncio.create_task(work)
        calls.add(task)
        try:
            return await task
        except asyncio.CancelledError:
            if task in calls:  # the caller cancelled it, and not `close`
                raise
            error = RLServeError(f"this client was closed while it waited for {what}")
            raise (error.with_unknown_outcome() if changes else error) from None
        finally:
            calls.discard(task)


class PerProcess(Generic[T]):
    """A value that a forked child makes anew. The parent's stays referenced, since freeing it could close it."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}

    def get(self) -> T:
        if (pid := os.getpid()) not in self._values:
            self._values.setdefault(pid, self._make())
        return self._values[pid]


_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process, since a fork inherits no thread
_over_ray: PerProcess[WeakSet[Connection]] = PerProcess(WeakSet)
_for_unpickled: PerProcess[LRUCache[tuple[Address, str | None], Connection]] = PerProcess(lambda: LRUCache(16))


async def open_connection(transport: Transport, timeout: float | None, caller: str | None = None) -> Connection:
    """Makes one attempt, since a wrong address should fail at once."""
    info = await within(timeout or _CONNECT_TIMEOUT, "the service", transport.info())
    return Connection(transport, check_protocol(info), timeout, caller)


async def connection_to(address: Address) -> Connection:
    """For a policy that was unpickled: over Ray if this process is on the service's cluster, or else over HTTP."""
    connections = _for_unpickled.get()
    key = address, ray_session()
    if key not in connections or connections[key].closed:
        transport: Transport
        if ray_session() == address.session:
            from rlserve.client.over_ray import find_service

            transport = await asyncio.to_thread(find_service, address.name)
        else:
            transport = HttpTransport(address.url, None)
        connections[key] = await on_loop(open_connection(transport, None))
    return connections[key]


async def close_ray_connections() -> None:
    """Call it before this process leaves its Ray cluster, which all its clients and unpickled policies share."""
    await all_of(each.close() for each in list(_over_ray.get()) if not each.closed)


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Starts work on the clients' event loop."""
    return asyncio.run_coroutine_threadsafe(work, _loop())


async def on_loop(work: Coroutine[Any, Any, T]) -> T:
    """Runs work on the clients' event loop, and awaits it from any event loop."""
    return await (work if asyncio.get_running_loop() is _loop() else asyncio.wrap_future(submit(work)))


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """Runs work on the clients' event loop, and blocks until it ends."""
    if not can_wait():
        work.close()
        raise RLServeError("a blocking call can't run in a future's callback, or while Python exits")
    return result_of(submit(work))


def result_of(future: Future[T]) -> T:
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C, so that the service stops too


def can_wait() -> bool:
    return not sys.is_finalizing() and threading.current_thread().name != _THREAD


def _loop() -> asyncio.AbstractEventLoop:
    if (pid := os.getpid()) not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(pid, loop) is loop:
            threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True).start()
    return _loops[pid]


def check_record(record: AdapterStatus, **asked: Any) -> AdapterStatus:
    for what, value in asked.items():
        _require_equal(what, value, record.get(what))
    return record


def _require_equal(what: str, asked: Any, got: Any) -> None:
    if asked != got:
        raise RLServeError(
            f"the reply doesn't answer this request: its {what} should be {asked!r:.200}, and is {got!r:.200}. "
            "Is a proxy or a cache mixing replies up?"
        )


def _adapters(batch: Batch, stack: LoraStack) -> Iterator[_Comparison]:
    optional = len(stack) == 1 and not stack[0].model_dump(exclude_none=True)  # the start-up adapter, if there is one
    if not stack or (optional and batch.name is None):
        yield "adapter", (None, None, None), (batch.name, batch.version, batch.digest)
        return
    yield "having an adapter", True, batch.digest is not None
    yield "number of adapters", len(stack), len(batch.adapters)
    for member, stamp in zip(stack, batch.adapters, strict=True):
        if member.name is None and member.local_path is not None:  # the service names it after the path
            yield "having an adapter", True, stamp.name is not None
        else:
            yield "adapter", member.name or DEFAULT_ADAPTER, stamp.name
        if member.version is not None:
            yield "version", member.version, stamp.version
        if member.min_version is not None:
            yield "least version", member.min_version, min(stamp.version or 0, member.min_version)
        if member.digest is not None:
            yield "digest", member.digest, stamp.digest
        if member.scale is not None or stamp.name != DEFAULT_ADAPTER:  # the service sets the start-up one's scale
            yield "scale", 1.0 if member.scale is None else member.scale, stamp.scale


def _settings(batch: Batch, request: ImageRequest) -> Iterator[_Comparison]:
    rollout = isinstance(request, RolloutRequest)
    yield "being a rollout", rollout, batch.settings.sampler is not None
    yield "having images", getattr(request, "images", True), batch.pixels is not None
    for field in fields(batch.settings):
        if (asked := getattr(request, field.name, None)) is not None:
            if field.name == "same_noise" and isinstance(request, RolloutRequest):
                asked = starts_together(request)
            yield field.name, asked, getattr(batch.settings, field.name)


def _samples(batch: Batch, request: ImageRequest) -> Iterator[_Comparison]:
    prompts = request.prompts or [""]
    negatives: list[Any] = request.negative_prompt or [None]
    size = group_size(request)
    yield "number of samples", len(prompts) * size, len(batch)
    yield "list of prompts", prompts, batch.prompts
    yield "list of negative prompts", negatives * (len(prompts) // len(negatives)), batch.negative_prompts
    digests = [[image.key for image in images] for images in group_images(request)]
    yield "list of input images", digests, batch.input_digests
    yield "prompt_index", [i // size for i in range(len(batch))], batch.prompt_index.tolist()
    if not isinstance(request, RolloutRequest):
        first = request.seed or 0
        yield "list of seeds", request.seeds or list(range(first, first + len(batch))), batch.seeds.tolist()
        return
    yield "list of metadata", request.metadata or [{}] * len(prompts), batch.metadata
    yield "having means", request.means, batch.means is not None
    yield "list of rewards", sorted(set(request.rewards or ())), batch.reward_names
    groups = by_group(request)
    yield "list of seeds", [seed for group in groups for seed in group.seeds or ()], batch.seeds.tolist()
    noise_seeds = [seed for pairs in group_seeds(request) for _, seed in pairs]
    yield "list of noise seeds", noise_seeds, batch.noise_seeds.tolist()
    if request.window is not None:
        windows = [sorted(group.window or ()) for group in groups for _ in range(size)]
        yield "window", windows, batch.step_indices.tolist()
    if request.branches is not None:
        leaves = None if batch.leaves is None else batch.leaves.tolist()
        yield "list of leaves", [i % size for i in range(len(batch))], leaves
    if request.latents is not None and batch.step_indices.numel():
        # A batch only holds a sample's initial latent if step 0 was recorded.
        given = [latent.array for latents in group_latents(request) for latent in latents]
        held = batch.states[:, 0] if batch.state_index is None else batch.states[batch.state_index[:, 0]]
        steps = batch.step_indices[:, 0].tolist()
        others = [i for i, step in enumerate(steps) if step == 0 and not np.array_equal(given[i], held[i].numpy())]
        yield "list of samples that start from another latent", [], others


def take_travels(unreported: deque[float]) -> list[float]:
    """Removes as many travel times as the service takes with one request."""
    return [unreported.popleft() for _ in range(min(len(unreported), MAX_TRAVELS))]

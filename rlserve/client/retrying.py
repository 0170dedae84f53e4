"""A transport with deadlines and retries: what a client and its policies share."""

import asyncio
import os
import time
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakSet

import numpy as np
from cachetools import LRUCache

from rlserve.client.checks import check_batch, seeded
from rlserve.client.forking import PerProcess, ray_session
from rlserve.client.loop import on_loop
from rlserve.client.over_http import HttpTransport
from rlserve.client.publishes import Publishes
from rlserve.client.transport import Transport
from rlserve.config import DEFAULT_ADAPTER
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.request import ImageRequest
from rlserve.errors import InvalidRequestError, RLServeError
from rlserve.protocol.credentials import MAX_TRAVELS, caller_name
from rlserve.protocol.messages import Address, LoraStack
from rlserve.protocol.replies import ServiceInfo
from rlserve.protocol.reward_inputs import RewardRequest, split_for_bodies
from rlserve.waiting import UNKNOWN_OUTCOME, all_of, countdown, retry, retry_change, within

T = TypeVar("T")
_CONNECT_TIMEOUT = 60.0
_OUTAGE = 120.0  # seconds that a service may refuse connections before it counts as dead rather than restarting
_REWARD_REQUESTS = 8  # in flight for one call of `reward`
_GRACE = 1.0  # lets the service's own deadline end first, since it knows better what it was waiting for


class RetryingTransport:
    def __init__(
        self, transport: Transport, info: ServiceInfo, timeout: float | None, caller: str | None = None
    ) -> None:
        owner = os.getpid()
        self._inner = PerProcess(lambda: transport if os.getpid() == owner else transport.for_child(info["url"]))
        self._publishes = PerProcess(lambda: Publishes(f"{info['session']}/{info['name']}"))
        self._publishes.get()
        self.info = info
        self._timeout = info["request_timeout"]
        self._timeout = self.seconds(timeout)
        self.caller = caller_name(caller)
        self._travels = UnreportedTravels()
        self._calls: PerProcess[set[asyncio.Task[Any]]] = PerProcess(set)  # those under way, on the clients' loop
        self.closed = False
        if not isinstance(transport, HttpTransport):
            _over_ray.get().add(self)

    @property
    def inner(self) -> Transport:
        """This process's own: on a shared socket, one process would read another's reply."""
        return self._inner.get()

    @property
    def publishes(self) -> Publishes:
        return self._publishes.get()

    def seconds(self, timeout: float | None) -> float:
        if timeout is not None and not 0 < timeout <= 1e9:
            raise InvalidRequestError(f"timeout must be a positive number of seconds, not {timeout}", "timeout")
        return float(timeout or self._timeout)

    async def call(self, what: str, attempt: Callable[[], Awaitable[T]], timeout: float | None, grace: float = 0) -> T:
        return await on_loop(self._until_closed(retry(attempt, self.seconds(timeout) + grace, what, _OUTAGE), what))

    async def change(self, what: str, attempt: Callable[[], Awaitable[T]], timeout: float, grace: float = 0) -> T:
        """A call that changes the service. It raises only if nothing changed, or else says that this is unknown."""
        work = retry_change(attempt, timeout + grace, what, _OUTAGE)
        return await on_loop(self._until_closed(work, f"{what}. {UNKNOWN_OUTCOME}"))

    async def _until_closed(self, work: Coroutine[Any, Any, T], what: str) -> T:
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
            raise RLServeError(f"this client was closed while it waited for {what}") from None
        finally:
            calls.discard(task)

    async def close(self) -> None:
        """Ends the calls under way with an error. The service has been told to stop them when this returns."""
        self.closed = True
        calls = self._calls.get()
        tasks = list(calls)
        calls.clear()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.inner.close()

    async def after_publishes(self, name: str | None, timeout: float | None) -> float:
        """Waits for this client's own publishes of a name, and gives the seconds that are left of `timeout`."""
        seconds = self.seconds(timeout)
        if not self.publishes.unawaited(name):
            return seconds
        left = countdown(seconds)
        await on_loop(within(seconds, f"this client's publish of {name}", self.publishes.wait_for_name(name)))
        return left()

    async def sample(self, request: ImageRequest, stack: LoraStack, timeout: float | None) -> Batch:
        key = uuid.uuid4().hex
        request = seeded(request)
        seconds = self.seconds(timeout)
        for member in stack:
            if member.version is None:
                by_default = member.name is None and member.local_path is None
                seconds = await self.after_publishes(DEFAULT_ADAPTER if by_default else member.name, seconds)

        async def attempt() -> Batch:
            return await self.inner.sample(request, stack, key, seconds, self.caller, self._travels.take())

        began = time.monotonic()
        batch = await self.call("the service to sample", attempt, seconds, min(_GRACE, seconds))
        # All that the service didn't account for: the way there and back, and any attempts before this one.
        travel = max(0.0, time.monotonic() - began - sum(batch.timings.values()))
        if batch.timings:  # an older service gives none
            self._travels.add(travel)
        return check_batch(replace(batch, timings=batch.timings | {"travel": travel}), request, stack)

    async def reward(
        self, name: str, images: list[np.ndarray], request: RewardRequest, timeout: float | None
    ) -> list[float]:
        """In as many requests as `max_body_bytes` makes necessary, which share one deadline."""
        left = countdown(self.seconds(timeout))
        in_flight = asyncio.Semaphore(_REWARD_REQUESTS)

        async def score(run: range) -> list[float]:
            prompts, metadata = request.rows(run)
            part = request.model_copy(update={"prompts": prompts, "metadata": metadata})
            some = images[run.start : run.stop]
            async with in_flight:
                return await self.call(
                    f"the reward {name}",
                    lambda: self.inner.reward(name, some, part, left(), self.caller),
                    left(),
                    _GRACE,
                )

        runs = split_for_bodies(images, request, self.info.get("max_body_bytes", 0))  # an older service doesn't say
        return [value for values in await all_of(map(score, runs)) for value in values]


_over_ray: PerProcess[WeakSet[RetryingTransport]] = PerProcess(WeakSet)
# For policies that were unpickled here.
_transports: PerProcess[LRUCache[tuple[Address, str | None], RetryingTransport]] = PerProcess(lambda: LRUCache(16))


async def close_ray_transports() -> None:
    """Before this process leaves its Ray cluster, which all its clients and unpickled policies share."""
    await all_of(each.close() for each in list(_over_ray.get()) if not each.closed)


async def open_transport(transport: Transport, timeout: float | None, caller: str | None = None) -> RetryingTransport:
    """One attempt: a wrong address should fail at once."""
    return RetryingTransport(
        transport, await within(timeout or _CONNECT_TIMEOUT, "the service", transport.info()), timeout, caller
    )


async def transport_to(address: Address) -> RetryingTransport:
    """Through the object store if this process is on the service's cluster, and otherwise over HTTP."""
    transports = _transports.get()
    key = address, ray_session()
    if key not in transports or transports[key].closed:
        transport: Transport
        if ray_session() == address.session:
            from rlserve.client.over_ray import find_service

            transport = await asyncio.to_thread(find_service, address.name)
        else:
            transport = HttpTransport(address.url, None)
        transports[key] = await on_loop(open_transport(transport, None))
    return transports[key]


class UnreportedTravels:
    """Only a client knows how long a request travelled. It tells the service with its next requests."""

    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=4096)

    def add(self, seconds: float) -> None:
        self._seconds.append(seconds)

    def take(self) -> list[float]:
        return [self._seconds.popleft() for _ in range(min(len(self._seconds), MAX_TRAVELS))]

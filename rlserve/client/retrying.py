"""A transport with deadlines and retries: what a client and its policies share."""

import asyncio
import os
import uuid
from collections.abc import Awaitable, Callable
from typing import TypeVar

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
from rlserve.protocol.messages import Address, Lora
from rlserve.protocol.replies import ServiceInfo
from rlserve.waiting import countdown, retry, retry_change, within

T = TypeVar("T")
_CONNECT_TIMEOUT = 60.0
_OUTAGE = 120.0  # seconds that a service may refuse connections before it counts as dead rather than restarting
_GRACE = 1.0  # lets the service's own deadline end first, since it knows better what it was waiting for


class RetryingTransport:
    def __init__(self, transport: Transport, info: ServiceInfo, timeout: float | None) -> None:
        owner = os.getpid()
        self._inner = PerProcess(lambda: transport if os.getpid() == owner else transport.for_child(info["url"]))
        self._publishes = PerProcess(lambda: Publishes(f"{info['session']}/{info['name']}"))
        self._publishes.get()
        self.info = info
        self._timeout = info["request_timeout"]
        self._timeout = self.seconds(timeout)
        self.closed = False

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
        self._require_open()
        return await on_loop(retry(attempt, self.seconds(timeout) + grace, what, _OUTAGE))

    async def change(self, what: str, attempt: Callable[[], Awaitable[T]], timeout: float, grace: float = 0) -> T:
        """A call that changes the service. It raises only if nothing changed, or else says that this is unknown."""
        self._require_open()
        return await on_loop(retry_change(attempt, timeout + grace, what, _OUTAGE))

    def _require_open(self) -> None:
        if self.closed:
            raise RLServeError("this client is closed")

    async def after_publishes(self, name: str | None, timeout: float | None) -> float:
        """Waits for this client's own publishes of a name, and gives the seconds that are left of `timeout`."""
        seconds = self.seconds(timeout)
        if not self.publishes.unawaited(name):
            return seconds
        left = countdown(seconds)
        await on_loop(within(seconds, f"this client's publish of {name}", self.publishes.wait_for_name(name)))
        return left()

    async def sample(self, request: ImageRequest, lora: Lora | None, timeout: float | None) -> Batch:
        key = uuid.uuid4().hex
        request = seeded(request)
        seconds = self.seconds(timeout)
        if lora is not None and lora.version is None:
            by_default = lora.name is None and lora.local_path is None
            seconds = await self.after_publishes(DEFAULT_ADAPTER if by_default else lora.name, seconds)

        async def attempt() -> Batch:
            return await self.inner.sample(request, lora, key, seconds)

        batch = await self.call("the service to sample", attempt, seconds, min(_GRACE, seconds))
        return check_batch(batch, request, lora)


# For policies that were unpickled here.
_transports: PerProcess[LRUCache[tuple[Address, str | None], RetryingTransport]] = PerProcess(lambda: LRUCache(16))


async def open_transport(transport: Transport, timeout: float | None) -> RetryingTransport:
    """One attempt: a wrong address should fail at once."""
    return RetryingTransport(
        transport, await within(timeout or _CONNECT_TIMEOUT, "the service", transport.info()), timeout
    )


async def transport_to(address: Address) -> RetryingTransport:
    """Through the object store if this process is on the service's cluster, and otherwise over HTTP."""
    transports = _transports.get()
    key = address, ray_session()
    if key not in transports:
        transport: Transport
        if ray_session() == address.session:
            from rlserve.client.over_ray import find_service

            transport = await asyncio.to_thread(find_service, address.name)
        else:
            transport = HttpTransport(address.url, None)
        transports[key] = await on_loop(open_transport(transport, None))
    return transports[key]

"""A transport with deadlines and retries: what a client and its policies share."""

from __future__ import annotations

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from rlserve.client.loop import on_loop
from rlserve.client.transport import Record, Transport
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.request import ImageRequest
from rlserve.errors import InvalidRequestError, RLServeError
from rlserve.serving.messages import Lora
from rlserve.waiting import persist

T = TypeVar("T")
log = logging.getLogger("rlserve")
_OUTAGE = 120.0  # seconds that a service may refuse connections before it counts as dead rather than restarting
_GRACE = 1.0  # lets the service's own deadline end first, since it knows better what it was waiting for


class Link:
    def __init__(self, transport: Transport, info: Record, timeout: float | None) -> None:
        self.transport, self.info = transport, info
        self._timeout = info["request_timeout"]
        self._timeout = self.seconds(timeout)
        self.closed = False
        self._unawaited: dict[str, Future[Any]] = {}  # each name's latest publish with wait=False, until it ends

    def seconds(self, timeout: float | None) -> float:
        if timeout is not None and not 0 < timeout <= 1e9:
            raise InvalidRequestError(f"timeout must be a positive number of seconds, not {timeout}", "timeout")
        return float(timeout or self._timeout)

    async def call(self, what: str, attempt: Callable[[], Awaitable[T]], timeout: float | None, grace: float = 0) -> T:
        if self.closed:
            raise RLServeError("this client is closed")
        return await on_loop(persist(attempt, self.seconds(timeout) + grace, what, _OUTAGE))

    def follow(self, name: str, publish: Future[Any]) -> None:
        """Notes a publish whose caller didn't wait, and may never look at its future."""

        def ended(_: object) -> None:
            if self._unawaited.get(name) is publish:
                del self._unawaited[name]
            if not publish.cancelled() and (error := publish.exception()):
                log.error("publishing %s failed, and the version before is still served: %s", name, error)

        self._unawaited[name] = publish
        publish.add_done_callback(ended)

    async def after_publishes(self, name: str | None) -> None:
        """A client reads its own writes, even those that it didn't wait for. If one failed, so does this."""
        if name is not None and (pending := self._unawaited.get(name)) is not None:
            await asyncio.shield(asyncio.wrap_future(pending))

    async def sample(self, request: ImageRequest, lora: Lora | None, timeout: float | None) -> Batch:
        key, seconds = uuid.uuid4().hex, self.seconds(timeout)

        async def attempt() -> Batch:
            if lora is not None and lora.version is None:
                await self.after_publishes(lora.name)
            return await self.transport.sample(request, lora, key, seconds)

        return await self.call("the service to sample", attempt, seconds, min(_GRACE, seconds))

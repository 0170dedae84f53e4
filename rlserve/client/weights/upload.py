"""Whole tensors go ahead of their publish, a bucket at a time."""

import asyncio
import contextlib
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from rlserve.client.loop import submit
from rlserve.client.retrying import RetryingTransport
from rlserve.client.weights.steps import Steps
from rlserve.errors import DeadlineError, RLServeError
from rlserve.waiting import within
from rlserve.weights.value import Bucket, BucketSpec

T = TypeVar("T")
_IN_FLIGHT = 2  # buckets that are being sent while the next is filled
_END_WAIT = 2.0  # seconds; an upload that nobody ends expires


class Upload:
    """The client's loop does the sending, so `send` can run on any thread. Whoever makes one must `end` it."""

    def __init__(self, transport: RetryingTransport, least_bytes: int, left: Callable[[], float]) -> None:
        self.specs: list[BucketSpec] = []
        self._id = uuid.uuid4().hex
        self._transport = transport
        self._left = left
        self._sending: deque[Future[None]] = deque()
        self._ending: Future[None] | None = None
        self._failure: Exception | None = None
        self._begun = submit(self._begin(least_bytes))
        self._renewing = submit(self._renew())

    def send(self, buckets: Iterator[Bucket]) -> Steps[None]:
        """Takes the buckets one by one. After each it gives a future, which must be done before it is resumed."""
        for bucket in buckets:
            self.specs.append(bucket.spec)
            self._sending.append(submit(self._send(bucket)))
            del bucket  # so that its memory can be filled again as soon as it has been sent
            yield self._sending[0] if len(self._sending) > _IN_FLIGHT else self._begun
            self.check()

    def check(self) -> None:
        """Raises if the upload has failed so far."""
        if self._ending:
            raise DeadlineError("the publish ran out of time, or was cancelled, while its weights were being sent")
        if self._failure:
            raise self._failure
        while self._sending and self._sending[0].done():
            self._sending.popleft()

    async def sent(self) -> None:
        """Waits for the last buckets."""
        for future in list(self._sending):
            if not self._failure:
                await asyncio.wrap_future(future)
        if self._failure:
            raise self._failure

    def end(self) -> Future[None]:
        """Lets the service free the buckets that no version has taken. Calling it again does nothing more."""
        self._ending = self._ending or submit(self._end())
        return self._ending

    async def ended(self) -> None:
        await asyncio.shield(asyncio.wrap_future(self.end()))

    async def _end(self) -> None:
        # A call that is on its way might otherwise arrive after the end.
        if running := [future for future in (self._begun, *self._sending) if not future.done()]:
            await asyncio.wait([asyncio.wrap_future(each) for each in running], timeout=_END_WAIT)
        for future in (self._begun, self._renewing, *self._sending):
            future.cancel()
        with contextlib.suppress(RLServeError):
            await within(_END_WAIT, "the upload to end", self._transport.inner.end_upload(self._id))

    async def _call(self, attempt: Callable[[], Awaitable[T]]) -> T:
        return await self._transport.call("the service to take the weights", attempt, self._left())

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """Several buckets may fail at once. The caller hears of the first."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error

    async def _begin(self, least_bytes: int) -> None:
        with self._noting_failure():
            await self._call(lambda: self._transport.inner.begin_upload(self._id, least_bytes))

    async def _send(self, bucket: Bucket) -> None:
        service, spec = self._transport.inner, bucket.spec
        await asyncio.wrap_future(self._begun)
        if self._failure or self._ending:
            return
        with self._noting_failure():
            if await self._call(lambda: service.claim_bucket(self._id, spec.digest, spec.nbytes)):
                await self._call(lambda: service.add_bucket(self._id, bucket))

    async def _renew(self) -> None:
        """A stream may be silent for longer than the service keeps a silent upload."""
        while not self._transport.closed:
            await asyncio.sleep(self._transport.info["lease_seconds"] / 4)
            with contextlib.suppress(RLServeError):  # the next bucket, or the publish, hears of it too
                await self._call(lambda: self._transport.inner.renew_upload(self._id))

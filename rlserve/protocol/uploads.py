"""How whole tensors reach the publisher: in buckets, ahead of the publish that names them.

The client and the service both send them with `Upload`, each either whole or as its `Changes`. Over HTTP, a body is a
`bucket_head` and then the bytes.
"""

import asyncio
import contextlib
import json
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import Annotated, Any, Protocol

from pydantic import Field, TypeAdapter, ValidationError

from rlserve.errors import AdapterError, DeadlineError, GoneError, RLServeError, explain
from rlserve.waiting import spawn, within
from rlserve.weights.value import DTYPES, Bucket, BucketSpec, Changes, lay_out

DIGEST = "^[0-9a-f]{32}$"
LENGTH_BYTES = 8  # a head begins with the length of its description, in this many bytes
_IN_FLIGHT = 2  # buckets that are being sent while the next is filled
_END_WAIT = 2.0  # seconds; an upload that isn't ended expires
_Shape = Annotated[tuple[Annotated[int, Field(ge=0, lt=2**63)], ...], Field(max_length=8)]
_Tensors = Annotated[list[tuple[str, str, _Shape]], Field(min_length=1, fail_fast=True)]  # name, dtype, shape
_Digest = Annotated[str, Field(pattern=f"{DIGEST}|^$")]  # changes that have all values name no base
_Buckets = Annotated[list[tuple[_Digest, _Tensors]], Field(min_length=1, fail_fast=True)]
_BUCKETS: TypeAdapter[_Buckets] = TypeAdapter(_Buckets)


class UploadCalls(Protocol):
    """The calls of an upload that are the same on every route to the publisher. `upload` is a random id."""

    async def begin_upload(self, upload: str, nbytes: int) -> None: ...
    async def renew_upload(self, upload: str) -> None: ...
    async def claim_bucket(self, upload: str, digest: str, nbytes: int) -> bool: ...
    async def built_buckets(self, upload: str) -> dict[str, str]: ...
    async def end_upload(self, upload: str) -> None: ...


class Upload:
    """Sends the buckets of one publish, except those that the publisher already has. Its maker must `end` it.

    `least_bytes` lets the publisher refuse at once what can't fit. `retrying` wraps each call. With `lease_seconds`,
    the upload is renewed while no bucket comes. All methods but `check` run on one event loop.
    """

    def __init__(
        self,
        publisher: UploadCalls,
        add_bucket: Callable[[str, Bucket | Changes], Awaitable[None]],
        least_bytes: int,
        retrying: Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]] = lambda attempt: attempt(),
        lease_seconds: float | None = None,
    ) -> None:
        self.sent_bytes = 0
        self._id = uuid.uuid4().hex
        self._publisher, self._add_bucket, self._retrying = publisher, add_bucket, retrying
        self._least_bytes, self._lease_seconds = least_bytes, lease_seconds
        self._specs: list[BucketSpec] = []  # for changes, their bases
        self._has_changes = False
        self._calls: set[asyncio.Task[None]] = set()  # those under way
        self._failure: BaseException | None = None  # the first, since several calls may fail at once
        self._renewing: asyncio.Task[None] | None = None
        self._ending: asyncio.Task[None] | None = None

    async def send_all(self, buckets: Iterator[Bucket]) -> list[BucketSpec]:
        """Sends buckets that any thread may read, and describes all of the upload's buckets once they have arrived.

        For a sharded model, every rank must have flushed.
        """
        while bucket := await asyncio.to_thread(next, buckets, None):
            await self.add(bucket)
        await self.flush()
        built = await self._retrying(lambda: self._publisher.built_buckets(self._id)) if self._has_changes else {}
        return [spec._replace(digest=built.get(spec.layout[0][0], spec.digest)) for spec in self._specs]

    async def add(self, bucket: Bucket | Changes) -> None:
        """Starts sending a bucket, and returns when the next one may be filled."""
        self.check()
        first = not self._specs
        self._has_changes |= isinstance(bucket, Changes)
        self._specs += bucket.bases if isinstance(bucket, Changes) else [bucket.spec]
        if first:
            self._start(self._begin())
            await self._wait(leaving=0)
        if not self._failure:
            self._start(self._send(bucket))
            await self._wait(leaving=_IN_FLIGHT)

    async def flush(self) -> None:
        """Waits for the last buckets."""
        await self._wait(leaving=0)
        if self._failure:
            raise self._failure

    def check(self) -> None:
        """Raises if the upload has failed or ended.

        A loss on the publisher's side waits for `flush`, so that a stream is read to its end and can be sent again.
        """
        if self._ending:
            raise DeadlineError("the publish ran out of time, or was cancelled, while its weights were being sent")
        if self._failure and not isinstance(self._failure, GoneError):
            raise self._failure

    async def end(self) -> None:
        """Lets the publisher free the buckets that no version has taken. A second call only waits for the first."""
        self._ending = self._ending or spawn(self._end())
        await asyncio.shield(self._ending)

    async def _begin(self) -> None:
        await self._retrying(lambda: self._publisher.begin_upload(self._id, self._least_bytes))
        if self._lease_seconds:
            self._renewing = spawn(self._renew(self._lease_seconds / 4))

    async def _send(self, bucket: Bucket | Changes) -> None:
        if isinstance(bucket, Bucket):
            spec = bucket.spec
            if not await self._retrying(lambda: self._publisher.claim_bucket(self._id, spec.digest, spec.nbytes)):
                return
        await self._retrying(lambda: self._add_bucket(self._id, bucket))
        self.sent_bytes += bucket.spec.nbytes if isinstance(bucket, Bucket) else bucket.runs.nbytes

    async def _renew(self, period: float) -> None:
        while True:
            await asyncio.sleep(period)
            with contextlib.suppress(RLServeError):  # the next bucket, or the publish, meets the same error
                await self._retrying(lambda: self._publisher.renew_upload(self._id))

    async def _end(self) -> None:
        if self._calls:  # a call that is on its way might otherwise arrive after the end
            await asyncio.wait(self._calls, timeout=_END_WAIT)
        for task in filter(None, (*self._calls, self._renewing)):
            task.cancel()
        if self._specs:
            with contextlib.suppress(RLServeError):
                await within(_END_WAIT, "the upload to end", self._publisher.end_upload(self._id))

    def _start(self, call: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._calls.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._failure = self._failure or error

        self._calls.add(task := asyncio.create_task(call))
        task.add_done_callback(ended)

    async def _wait(self, leaving: int) -> None:
        """Waits until at most `leaving` calls are under way."""
        while len(self._calls) > leaving and not self._failure:
            await asyncio.wait(self._calls, return_when=asyncio.FIRST_COMPLETED)
        self.check()


def describe_buckets(specs: Iterable[BucketSpec]) -> bytes:
    """Without offsets, which the reader works out itself."""
    described = [(spec.digest, [(name, each.dtype, each.shape) for name, each in spec.layout]) for spec in specs]
    return json.dumps(described, separators=(",", ":")).encode()


def read_buckets(text: bytes) -> list[BucketSpec]:
    try:
        described = _BUCKETS.validate_json(text)
    except ValidationError as error:
        raise AdapterError(f"the description of the buckets can't be read: {explain(error.errors())[0]}") from None
    if unknown := {dtype for _, tensors in described for _, dtype, _ in tensors} - DTYPES.keys():
        raise AdapterError(f"weights are one of {', '.join(DTYPES)}, not {min(unknown)!r:.50}")
    return [BucketSpec(digest, lay_out(sorted(tensors))) for digest, tensors in described]


def bucket_head(*specs: BucketSpec) -> bytes:
    text = describe_buckets(specs)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text

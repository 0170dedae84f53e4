"""A publish, from the caller's arguments to the service's record of the new version.

The source is copied on the caller's thread, where a sharded model's collectives and CUDA streams belong. The clients'
event loop sends the copy. An adapter is copied at once and sent in one call. Full weights are too large for that: the
caller fills a bucket while the loop uploads the ones before it, and the publish then only names the buckets.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import os
import sys
import threading
import time
import uuid
from collections.abc import AsyncIterable, Callable, Collection, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import wait as wait_all
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import psutil
import torch

import rlserve
from rlserve.client.connection import Connection, PerProcess, check_record, on_loop, result_of, submit, wait_for
from rlserve.config import parse
from rlserve.errors import DeadlineError, GoneError, InvalidRequestError, NotFoundError, RLServeError
from rlserve.lora.adapter import Adapter
from rlserve.lora.formats import read_adapter
from rlserve.lora.table import LayerTable
from rlserve.protocol.messages import Lora, PublishOptions, Sender, check_name
from rlserve.protocol.replies import AdapterStatus
from rlserve.protocol.uploads import Upload
from rlserve.waiting import within
from rlserve.weights.packing import Frozen, least_bytes, pack_full
from rlserve.weights.sources import can_read_again, named_tensors
from rlserve.weights.value import Bucket, Weights

T = TypeVar("T")
NewSender = Callable[[], Sender]  # called for each attempt, since a `Sender` says how old its process is
log = logging.getLogger("rlserve")
_READING: tuple[str, ...] = ("config", "partial", "adapter_name")  # the options of `read_adapter`
_ATTEMPTS = 3  # uploads of whole tensors, which the publisher loses if it restarts before they are published
_MAX_UNDER_WAY = 4  # with this many publishes under way, each with its copy of an adapter, `publish` waits
# By service and name, the last steps of this process's closed clients. A job that is run again continues from them.
_past_steps: PerProcess[dict[str, dict[str, int]]] = PerProcess(dict)


class PublishCall(Generic[T]):
    """The checked arguments of one publish. A `Lora` as the source names a version to publish again."""

    def __init__(
        self,
        queue: PublishQueue,
        name: str,
        source: Any,
        make_result: Callable[[AdapterStatus], T],
        keywords: dict[str, Any],
        left: Callable[[], float],
    ) -> None:
        self.queue, self.connection, self.table = queue, queue.connection, queue.table
        self.name, self.source, self.make_result, self.left = check_name(name), source, make_result, left
        self.full, frozen = keywords.pop("full", False), keywords.pop("frozen", False)
        self.reading = {key: keywords.pop(key) for key in _READING if key in keywords}
        self.options = parse(PublishOptions, keywords)
        self.frozen = _read_frozen(frozen)

        if not isinstance(self.full, bool):
            raise InvalidRequestError(f"full is True or False, not {self.full!r:.100}", "full")
        given = [key for key, value in self.reading.items() if value is not None and value is not False]
        if isinstance(source, Lora):
            if given := given + ["full"] * self.full + ["frozen"] * bool(self.frozen):
                raise InvalidRequestError(f"a Policy is published again as it is: leave out {given[0]}", given[0])
        elif self.full and given:
            advice = "; name the tensors that may be missing in frozen=" if given[0] == "partial" else ""
            raise InvalidRequestError(f"{given[0]} is for an adapter, not for full=True{advice}", given[0])
        elif self.frozen and not self.full:
            raise InvalidRequestError("frozen is for full weights: pass full=True too", "frozen")


def publish(call: PublishCall[T], wait: bool) -> Future[T]:
    """Returns once the source is copied. With `wait`, the caller leaves the source unchanged, so it may be reread."""
    call.queue.wait_for_room(call)
    if not call.full:
        return _start_publish(call)
    attempts_left = _ATTEMPTS if wait and can_read_again(call.source) else 1
    while True:
        attempts_left -= 1
        upload = _new_upload(call)
        try:
            with _publishing_when_filled(call, upload) as future:
                _fill(call, call.source, upload)
            if attempts_left:
                result_of(future)
            return future
        except Exception as error:
            wait_for(upload.end())
            if not (attempts_left and _should_resend(call, future, error)):
                raise


async def publish_async(call: PublishCall[T]) -> T:
    """The same steps as `publish`, with the caller's event loop free during each wait."""
    if not call.full:
        return await asyncio.wrap_future(_start_publish(call))
    attempts_left = _ATTEMPTS if can_read_again(call.source) else 1
    while True:
        attempts_left -= 1
        upload = _new_upload(call)
        try:
            with _publishing_when_filled(call, upload) as future:
                await _fill_async(call, upload)
            return await asyncio.wrap_future(future)
        except Exception as error:
            await on_loop(upload.end())
            if not (attempts_left and _should_resend(call, future, error)):
                raise


def _start_publish(call: PublishCall[T]) -> Future[T]:
    """Copies an adapter and queues it. A version that the service has needs no copy."""
    if isinstance(call.source, Lora):
        return call.queue.start(call, lambda sender: _request_version(call, call.source, sender))
    max_bytes = call.connection.info["max_adapter_bytes"]
    adapter = read_adapter(call.source, table=call.table, max_bytes=max_bytes, timeout=call.left(), **call.reading)
    return call.queue.start(call, lambda sender: _send_adapter(call, adapter, sender))


async def _send_adapter(call: PublishCall[T], adapter: Adapter, sender: NewSender) -> T:
    """Runs on the clients' event loop. It uploads the adapter's whole tensors, if it has any, and then publishes."""
    if adapter.whole is None:
        return await _request_version(call, adapter, sender, adapter.notes)
    attempts_left = _ATTEMPTS
    while True:
        attempts_left -= 1
        upload = call.connection.upload(adapter.whole.nbytes, call.left)
        try:
            await upload.send_all(adapter.whole.buckets())
            return await _request_version(call, adapter, sender, adapter.notes)
        except GoneError:
            if not attempts_left:
                raise
        finally:
            await upload.end()


async def _request_version(
    call: PublishCall[T], weights: Weights | Lora, sender: NewSender, notes: tuple[str, ...] = ()
) -> T:
    """Asks the service to make the version, and checks that the version it made has these weights."""
    name, options, transport = call.name, call.options, call.connection.transport
    digest = asyncio.get_running_loop().run_in_executor(None, lambda: weights.digest)  # hashed while it is sent

    async def attempt() -> AdapterStatus:
        if isinstance(weights, Lora):
            record = await transport.republish(name, weights, options, sender())
        else:
            record = await transport.publish(name, weights, options, sender())
        try:
            return check_record(record, name=name, step=options.step, digest=await asyncio.shield(digest))
        except RLServeError as error:
            raise error.with_unknown_outcome() from None

    try:
        record = await call.connection.change(f"{name} to be published", attempt, call.left())
    except GoneError as error:
        if not error.outcome_unknown:
            raise
        record = await _find_unanswered(call, await digest, error)
    for note in dict.fromkeys([*notes, *record.get("notes", ())]):
        log.warning("%s: %s", name, note)
    if record["unchanged"] and not isinstance(weights, Lora):
        log.warning(
            "%s v%d has the same weights as the version before: is the trainer learning?", name, record["version"]
        )
    return call.make_result(record)


async def _find_unanswered(call: PublishCall[Any], digest: str | None, gone: GoneError) -> AdapterStatus:
    """One attempt got no answer, and the next found the weights gone. If the first worked, its version is newest."""
    name, connection = call.name, call.connection
    try:
        what = f"the version of {name}"
        record = await connection.call(what, lambda: connection.transport.adapter(name, None), call.left())
        usable = not record["error"] and (record["durable"] or not call.options.durable)
        if usable and (record["digest"], record["step"]) == (digest, call.options.step):
            return record
    except (NotFoundError, GoneError):
        pass
    except RLServeError as error:
        raise error.with_unknown_outcome() from None
    message = f"an attempt to publish {name} got no answer, and by the next the weights were gone; publish again"
    raise GoneError(message, gone.param).with_unknown_outcome() from None


def _new_upload(call: PublishCall[Any]) -> Upload:
    call.table.tensors.check(())  # refuses a model whose tensors can't be replaced
    return call.connection.upload(least_bytes(call.table.tensors, call.frozen), call.left)


@contextlib.contextmanager
def _publishing_when_filled(call: PublishCall[T], upload: Upload) -> Iterator[Future[T]]:
    """Queues a publish of the full weights that the block adds to `upload`. If the block fails, it is cancelled.

    It is queued first, so that publishes keep the order of their calls however long each takes to copy.
    """
    filled: Future[None] = Future()

    async def send(sender: NewSender) -> T:
        try:
            # Without the shield, a deadline would cancel `filled` under the thread that is about to set it.
            await within(call.left(), "the weights' last tensor", asyncio.shield(asyncio.wrap_future(filled)))
            return await _request_version(call, Weights.of_full(await upload.sent()), sender)
        finally:
            await upload.end()

    future = call.queue.start(call, send)
    future.add_done_callback(lambda _: submit(upload.end()))  # `send` never runs if its turn never comes
    try:
        yield future
    except BaseException:
        future.cancel()
        raise
    filled.set_result(None)


def _fill(call: PublishCall[Any], source: Any, upload: Upload) -> None:
    with _read_buckets(call, source, upload) as buckets:
        for bucket in buckets:
            wait_for(upload.add(bucket))
            del bucket  # so that its memory can be filled again as soon as it has been sent


async def _fill_async(call: PublishCall[Any], upload: Upload) -> None:
    """Models and tensors are read on the caller's thread. Files and async streams get a thread of their own."""
    source = call.source
    if not isinstance(source, str | os.PathLike | AsyncIterable):
        with _read_buckets(call, source, upload) as buckets:
            for bucket in buckets:
                await on_loop(upload.add(bucket))
                del bucket
        return
    with contextlib.ExitStack() as stack:
        if isinstance(source, AsyncIterable):
            source = stack.enter_context(contextlib.closing(_BlockingIterator(source)))
        stack.callback((thread := ThreadPoolExecutor(1, "rlserve-publish")).shutdown, wait=False)
        filling = asyncio.wrap_future(thread.submit(_fill, call, source, upload))
        await within(call.left(), f"the tensors of {call.name}", filling)


@contextlib.contextmanager
def _read_buckets(call: PublishCall[Any], source: Any, upload: Upload) -> Iterator[Iterator[Bucket]]:
    """Leaving the block ends a sharded model's collectives, so that one rank's failure leaves no other waiting."""

    def in_time(pairs: Iterator[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        for pair in pairs:
            if call.left() <= 0.001:
                raise DeadlineError(f"waited until the deadline for the tensors of {call.name}; nothing changed")
            upload.check()  # a bucket may take many tensors to fill
            yield pair

    with contextlib.closing(named_tensors(source, call.table.tensors, call.left())) as pairs:
        yield pack_full(in_time(pairs), call.table.tensors, call.frozen)


def _should_resend(call: PublishCall[T], future: Future[T], error: Exception) -> bool:
    """Weights that the service lost are sent again, unless they would then overtake a later publish of the name."""
    if not (isinstance(error, GoneError) and call.queue.latest.get(call.name) is future):
        return False
    log.warning("%s: the service lost the weights before it had published them; sending again", call.name)
    return True


def _read_frozen(frozen: Any) -> Frozen:
    if frozen is None or isinstance(frozen, bool):
        return bool(frozen)
    if not isinstance(frozen, Collection):
        raise InvalidRequestError(
            f"frozen is True, or a list of names, prefixes and wildcards; not {frozen!r:.100}", "frozen"
        )
    return [frozen] if isinstance(frozen, str) else list(frozen)


class _BlockingIterator(Iterator[Any]):
    """Lets another thread iterate an async stream. The items are made on the event loop that made this iterator."""

    def __init__(self, stream: AsyncIterable[Any]) -> None:
        self._items = aiter(stream)
        self._loop = asyncio.get_running_loop()
        self._asked: Future[Any] | None = None
        self._closed = False

    def __next__(self) -> Any:
        async def following() -> Any:
            if self._closed:
                raise asyncio.CancelledError
            return await anext(self._items, self)

        self._asked = asyncio.run_coroutine_threadsafe(following(), self._loop)
        if (item := self._asked.result()) is self:
            raise StopIteration
        return item

    def close(self) -> None:
        """Frees the thread that waits for an item."""
        self._closed = True
        if self._asked is not None:
            self._asked.cancel()


class PublishQueue:
    """One client's publishes in one process. Those of one name reach the service in the order of their calls."""

    def __init__(self, connection: Connection, table: LayerTable) -> None:
        self.connection, self.table = connection, table
        self._id = uuid.uuid4().hex
        self._serials = itertools.count()
        self._past_steps = _past_steps.get().setdefault(f"{connection.info['session']}/{connection.info['name']}", {})
        self._steps: dict[str, int] = {}  # by name, the last step that this client published
        self._under_way: dict[Future[Any], str] = {}  # in order, each with its name
        self.latest: WeakValueDictionary[str, Future[Any]] = WeakValueDictionary()  # by name
        self._ordering = threading.Lock()

    def wait_for_room(self, call: PublishCall[Any]) -> None:
        if wait_all(list(self._under_way)[: 1 - _MAX_UNDER_WAY], call.left()).not_done:
            raise _never_sent(call.name)

    def start(self, call: PublishCall[T], send: Callable[[NewSender], Coroutine[Any, Any, T]]) -> Future[T]:
        """Runs `send` on the clients' loop, once the earlier publishes of the same name have ended."""
        name, step = call.name, call.options.step

        async def in_turn(earlier: list[Future[Any]], serial: int) -> T:
            # If the earlier ones fail, their own callers hear of it.
            ended = asyncio.gather(*map(asyncio.wrap_future, earlier), return_exceptions=True)
            if earlier and (await asyncio.wait([ended], timeout=call.left()))[1]:
                raise _never_sent(name)
            previous = self._steps.get(name, self._past_steps.get(name))
            if step is not None:
                self._steps[name] = step
            try:
                return await send(
                    lambda: Sender(id=self._id, serial=serial, previous_step=previous, running_for=_running_for())
                )
            except BaseException:
                # A resume or a rollback that failed must be recognised as one again when it is repeated.
                if previous is None:
                    self._steps.pop(name, None)
                elif step is not None and step < previous:
                    self._steps[name] = previous
                raise

        with self._ordering:
            earlier = [future for future, its_name in self._under_way.copy().items() if its_name == name]
            future = self.latest[name] = submit(in_turn(earlier, next(self._serials)))
            self._under_way[future] = name
        future.add_done_callback(self._under_way.pop)
        return future

    def cancel(self) -> None:
        for future in list(self._under_way):
            future.cancel()

    def close(self) -> None:
        """Waits for the publishes under way, each of which has a deadline."""
        wait_all(list(self._under_way))
        self._past_steps.update(self._steps)


def _never_sent(name: str) -> DeadlineError:
    return DeadlineError(
        f"waited until the deadline for this client's earlier publishes; this one of {name} wasn't sent"
    )


def _running_for() -> float:
    """The age of this process's job. Ray starts its workers before they have a job, so they count from the import."""
    process = psutil.Process()
    if sys.platform == "linux":  # where `create_time` alone is up to a second early
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - (process.create_time() - psutil.boot_time())
    else:
        age = time.time() - process.create_time()
    if os.environ.get("RAY_RAYLET_PID") == str(process.ppid()):
        age = min(age, time.monotonic() - rlserve._imported_at)
    return max(age, 0.0)

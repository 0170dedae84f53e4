"""A publish, from the caller's arguments to the service's record of the new version.

The source is copied on the caller's thread, where a sharded model's collectives and CUDA streams belong. The clients'
event loop sends the copy. An adapter is copied at once and sent in one call. Full weights are too large for that: the
caller compares a bucket with the client's mirror while the loop uploads the changes to the ones before it, and the
publish then only names the buckets.
"""

import asyncio
import contextlib
import logging
import os
import uuid
from collections.abc import AsyncIterable, Callable, Collection, Coroutine, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import torch.distributed as dist

from rlserve.client.connection import check_record, on_loop, result_of, submit, wait_for
from rlserve.client.publish_queue import NewSender, PublishQueue
from rlserve.config import parse
from rlserve.errors import DeadlineError, GoneError, InvalidRequestError, RLServeError, summary
from rlserve.lora.adapter import Adapter
from rlserve.lora.formats import read_adapter
from rlserve.protocol.messages import Lora, PublishOptions, check_name
from rlserve.protocol.replies import AdapterStatus
from rlserve.waiting import within
from rlserve.weights.mirror import Mirror
from rlserve.weights.packing import Frozen, least_bytes, pack_full
from rlserve.weights.sharding import OwnShards
from rlserve.weights.sources import can_read_again, named_tensors, sharded_tensors
from rlserve.weights.value import Bucket, Changes, Weights

T = TypeVar("T")
log = logging.getLogger("rlserve")
_READING: tuple[str, ...] = ("config", "partial", "adapter_name")  # the options of `read_adapter`
_ATTEMPTS = 3  # uploads of whole tensors. The publisher may lose them, or what their changes are against
_LEAST_WAIT = 30.0  # seconds for ranks that are known to be in a publish. NCCL ends a group whose wait times out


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
        self.deltas: bool | None = keywords.pop("deltas", None)
        self.reading = {key: keywords.pop(key) for key in _READING if key in keywords}
        self.options = parse(PublishOptions, keywords)
        self.frozen = _read_frozen(frozen)

        for key, value in (("full", self.full), ("deltas", self.deltas or False)):
            if not isinstance(value, bool):
                raise InvalidRequestError(f"{key} is True or False, not {value!r:.100}", key)
        given = [key for key, value in self.reading.items() if value is not None and value is not False]
        for_full = ["frozen"] * bool(self.frozen) + ["deltas"] * (self.deltas is not None)
        if isinstance(source, Lora):
            if given := given + ["full"] * self.full + for_full:
                raise InvalidRequestError(f"a Policy is published again as it is: leave out {given[0]}", given[0])
        elif self.full and given:
            advice = "; name the tensors that may be missing in frozen=" if given[0] == "partial" else ""
            raise InvalidRequestError(f"{given[0]} is for an adapter, not for full=True{advice}", given[0])
        elif for_full and not self.full:
            raise InvalidRequestError(f"{for_full[0]} is for full weights: pass full=True too", for_full[0])

    def start(self, send: Callable[[NewSender], Coroutine[Any, Any, T]]) -> Future[T]:
        return self.queue.start(self.name, self.options.step, self.left, send)


def publish(call: PublishCall[T], wait: bool) -> Future[T]:
    """Returns once the source is copied. With `wait`, the caller leaves the source unchanged, so it may be reread."""
    call.queue.wait_for_room(call.name, call.left(), for_mirror=call.full and call.deltas is not False)
    if not call.full:
        return _start_publish(call)
    if shards := _own_shards(call, wait):
        return _publish_shards(call, shards, wait)
    transfer = _Transfer(call)
    try:
        with transfer.publishing_when_filled(may_reread=wait) as future:
            transfer.fill(call.source)
    except Exception:
        wait_for(transfer.upload.end())
        raise
    return future


async def publish_async(call: PublishCall[T]) -> T:
    """The same steps as `publish`, with the caller's event loop free during each wait but those for other ranks."""
    if not call.full:
        return await asyncio.wrap_future(_start_publish(call))
    if shards := _own_shards(call, False):
        return await asyncio.wrap_future(_publish_shards(call, shards, False))
    transfer = _Transfer(call)
    with transfer.publishing_when_filled(may_reread=True) as future:
        await transfer.fill_async()
    return await asyncio.wrap_future(future)


def _start_publish(call: PublishCall[T]) -> Future[T]:
    """Copies an adapter and queues it. A version that the service has needs no copy."""
    if isinstance(call.source, Lora):
        return call.start(lambda sender: _request_version(call, call.source, sender))
    max_bytes = call.connection.info["max_adapter_bytes"]
    adapter = read_adapter(call.source, table=call.table, max_bytes=max_bytes, timeout=call.left(), **call.reading)
    return call.start(lambda sender: _send_adapter(call, adapter, sender))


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
            return await _request_version(call, adapter, sender, adapter.notes, uploaded_bytes=upload.sent_bytes)
        except GoneError:
            if not attempts_left:
                raise
        finally:
            await upload.end()


async def _request_version(
    call: PublishCall[T], weights: Weights | Lora, sender: NewSender, notes: tuple[str, ...] = (), **sent: Any
) -> T:
    """Asks the service to make the version, and checks that it has these weights. `sent` are fields of `Sender`."""
    name, options, transport = call.name, call.options, call.connection.transport
    digest = asyncio.get_running_loop().run_in_executor(None, lambda: weights.digest)  # hashed while it is sent

    async def attempt() -> AdapterStatus:
        if isinstance(weights, Lora):
            record = await transport.republish(name, weights, options, sender())
        else:
            record = await transport.publish(name, weights, options, sender().model_copy(update=sent))
        try:
            return check_record(record, name=name, step=options.step, digest=await asyncio.shield(digest))
        except RLServeError as error:
            raise error.with_unknown_outcome() from None

    record = await call.connection.change(f"{name} to be published", attempt, call.left())
    for note in dict.fromkeys([*notes, *record.get("notes", ())]):
        log.warning("%s: %s", name, note)
    if record["unchanged"] and not isinstance(weights, Lora):
        log.warning(
            "%s v%d has the same weights as the version before: is the trainer learning?", name, record["version"]
        )
    return call.make_result(record)


class _Transfer(Generic[T]):
    """Full weights on their way to the service. With `shards`, they are one rank's parts."""

    def __init__(self, call: PublishCall[T], shards: OwnShards | None = None, compares: bool = True) -> None:
        call.table.tensors.check(())  # refuses a model whose tensors can't be replaced
        self._call, self._table, self._shards = call, call.table.tensors, shards
        self._least_bytes = least_bytes(self._table, call.frozen)
        self.upload = call.connection.upload(self._least_bytes, call.left)
        self.totals: list[int] | None = None  # all ranks' `counts`
        self._borrowed = contextlib.ExitStack()
        # Ranks that all have the whole model would each keep all of it, so by default only the first does.
        first = not (dist.is_available() and dist.is_initialized() and dist.get_rank())
        deltas = (first or shards is not None) if call.deltas is None else call.deltas
        self.mirror = self._borrowed.enter_context(call.queue.next_mirror(compares)) if deltas else None

    @property
    def counts(self) -> list[int]:
        """The bytes that were sent, the values that have changed, and those that were compared."""
        return [self.upload.sent_bytes, *((self.mirror.changed, self.mirror.compared) if self.mirror else (0, 0))]

    @contextlib.contextmanager
    def publishing_when_filled(self, may_reread: bool) -> Iterator[Future[T]]:
        """Queues the publish of the weights that the block sends. If the block fails, the publish is cancelled.

        It is queued first, so that publishes keep the order of their calls however long each takes to copy.
        """
        filled: Future[None] = Future()

        async def send(sender: NewSender) -> T:
            with self._borrowed:
                # Without the shield, a deadline would cancel `filled` under the thread that is about to set it.
                last_tensor = asyncio.shield(asyncio.wrap_future(filled))
                await within(self._call.left(), "the weights' last tensor", last_tensor)
                return await self._publish(sender, may_reread)

        def clean_up(_: object) -> None:
            """`send` never runs if its turn never comes."""
            self._borrowed.close()
            submit(self.upload.end())

        (future := self._call.start(send)).add_done_callback(clean_up)
        try:
            yield future
        except BaseException:
            future.cancel()
            raise
        filled.set_result(None)

    def fill(self, source: Any) -> None:
        with self._packed(source) as buckets:
            for bucket in buckets:
                wait_for(self.upload.add(bucket))
                del bucket  # so that its memory can be filled again as soon as it has been sent

    def fill_shards(self, team: str) -> None:
        assert self._shards is not None
        mirror, shards, ranks = self.mirror or Mirror(kept=False), self._shards.shards, self._shards.ranks
        with contextlib.nullcontext() if isinstance(shards, list) else contextlib.closing(shards):
            for changes in mirror.pack_shards(self._in_time(shards), self._table, self._call.frozen, team, ranks):
                wait_for(self.upload.add(changes))
        wait_for(self.upload.flush())

    async def fill_async(self) -> None:
        """Models and tensors are read on the caller's thread. Files and async streams get a thread of their own."""
        source = self._call.source
        if not isinstance(source, str | os.PathLike | AsyncIterable):
            with self._packed(source) as buckets:
                for bucket in buckets:
                    await on_loop(self.upload.add(bucket))
                    del bucket
            return
        with contextlib.ExitStack() as stack:
            if isinstance(source, AsyncIterable):
                source = stack.enter_context(contextlib.closing(_BlockingIterator(source)))
            stack.callback((thread := ThreadPoolExecutor(1, "rlserve-publish")).shutdown, wait=False)
            filling = asyncio.wrap_future(thread.submit(self.fill, source))
            await within(self._call.left(), f"the tensors of {self._call.name}", filling)

    @contextlib.contextmanager
    def _packed(self, source: Any) -> Iterator[Iterator[Bucket | Changes]]:
        """Leaving the block ends a gathering's collectives, so that one rank's failure leaves no other waiting."""
        pack = self.mirror.pack if self.mirror else pack_full
        with contextlib.closing(named_tensors(source, self._table, self._call.left())) as pairs:
            yield pack(self._in_time(pairs), self._table, self._call.frozen)

    def _in_time(self, pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        for pair in pairs:
            if self._call.left() <= 0.001:
                raise DeadlineError(f"waited until the deadline for the tensors of {self._call.name}; nothing changed")
            self.upload.check()  # a bucket may take many tensors to fill
            yield pair

    async def _publish(self, sender: NewSender, may_reread: bool) -> T:
        """Runs on the clients' loop. If the service lacks anything, it sends all the buckets again, whole."""
        call, attempts_left = self._call, _ATTEMPTS
        again: Iterator[Bucket] | None = None
        while True:
            attempts_left -= 1
            try:
                specs = await self.upload.send_all(again or iter(()))
                sent, changed, compared = self.totals or self.counts
                share = changed / compared if compared else None
                weights = Weights.of_full(specs)
                result = await _request_version(call, weights, sender, uploaded_bytes=sent, changed=share)
                if self.mirror:
                    self.mirror.specs = specs
                return result
            except GoneError as error:
                if not attempts_left or (again := await asyncio.to_thread(self._again, may_reread)) is None:
                    raise
                log.warning("%s: sending the weights whole, since %s", call.name, error.message.partition(". ")[0])
            finally:
                await self.upload.end()
            self.upload = call.connection.upload(self._least_bytes, call.left)

    def _again(self, may_reread: bool) -> Iterator[Bucket] | None:
        call = self._call
        if self._shards is None and self.mirror:
            return self.mirror.buckets()
        if may_reread and can_read_again(call.source):
            return pack_full(named_tensors(call.source, self._table, call.left()), self._table, call.frozen)
        return None


def _own_shards(call: PublishCall[Any], wait: bool) -> OwnShards | None:
    """A sharded model's ranks each send their own parts, unless they differ in what they ask for, or whom."""
    if (shards := sharded_tensors(call.source, call.table.tensors)) is None:
        return None
    asked = [call.connection.info["session"], call.connection.info["name"], call.name, wait]
    return shards if all(each == asked for each in shards.exchange(asked, call.left())) else None


def _publish_shards(call: PublishCall[T], shards: OwnShards, wait: bool) -> Future[T]:
    """Every rank sends its parts, and then asks for the version, as ranks that each have the whole model do."""
    attempts_left = _ATTEMPTS
    while True:
        team = shards.exchange(uuid.uuid4().hex, _LEAST_WAIT)[0]
        transfer = _Transfer(call, shards, compares=attempts_left == _ATTEMPTS)
        attempts_left -= 1
        try:
            with transfer.publishing_when_filled(may_reread=False) as future:
                with _failing_together(call, shards):
                    transfer.fill_shards(team)
                counts = shards.exchange(transfer.counts, _LEAST_WAIT)
                transfer.totals = [sum(each) for each in zip(*counts, strict=True)]
            if wait:
                with _failing_together(call, shards, commits=True):
                    result_of(future)
            return future
        except GoneError as error:
            wait_for(transfer.upload.end())
            if transfer.mirror and not isinstance(shards.shards, list):  # a stream can't be read again
                shards = shards._replace(shards=transfer.mirror.shards())
            if not (attempts_left and isinstance(shards.shards, list)):
                raise
            log.warning("%s: sending the shards whole, since %s", call.name, error.message.partition(". ")[0])


@contextlib.contextmanager
def _failing_together(call: PublishCall[Any], shards: OwnShards, commits: bool = False) -> Iterator[None]:
    """If the block fails on any rank, all raise. They raise `GoneError` only if no rank has a worse error.

    If the block `commits` the version, that may exist unless every rank has been refused.
    """
    own, note = None, None
    try:
        yield
    except Exception as error:
        known = error if isinstance(error, RLServeError) else RLServeError(summary(error))
        own, note = error, type(known)(known.message[:250], outcome_unknown=known.outcome_unknown).to_json()
    try:
        notes = shards.exchange(note, call.left() + _LEAST_WAIT)
    except DeadlineError as late:
        notes = [late.to_json(), None]
    if errors := [RLServeError.from_json(each) for each in notes if each]:
        worst = min([own, *errors] if own else errors, key=lambda error: isinstance(error, GoneError))
        raise worst.with_unknown_outcome() if commits and None in notes and isinstance(worst, RLServeError) else worst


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

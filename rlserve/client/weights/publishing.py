"""One publish, of an adapter, of full weights, or of a version that the service still has."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any

import torch

from rlserve.client.checks import check_record
from rlserve.client.policy import Policy
from rlserve.client.retrying import RetryingTransport
from rlserve.client.weights.steps import Steps, run_async
from rlserve.client.weights.upload import Upload
from rlserve.config import parse
from rlserve.errors import DeadlineError, GoneError, InvalidRequestError, NotFoundError, RLServeError
from rlserve.lora.formats import read_adapter
from rlserve.lora.table import LayerTable
from rlserve.protocol.replies import AdapterStatus
from rlserve.protocol.versions import PublishOptions, Sender, check_name
from rlserve.waiting import UNKNOWN_OUTCOME, within
from rlserve.weights.packing import Frozen, least_bytes, pack_full
from rlserve.weights.sources import can_read_again, named_tensors
from rlserve.weights.value import Weights

log = logging.getLogger("rlserve")
_ATTEMPTS = 3  # at sending whole tensors, which a publisher loses if it restarts before their publish
NewSender = Callable[[], Sender]


class Publication:
    def __init__(
        self,
        transport: RetryingTransport,
        table: LayerTable,
        name: str,
        source: Any,
        left: Callable[[], float],
        /,
        *,
        full: bool = False,
        frozen: Frozen | None = False,
        config: Any = None,
        partial: bool = False,
        adapter_name: str | None = None,
        **options: Any,
    ) -> None:
        self._transport = transport
        self._table = table
        self._name = check_name(name)
        self._source = source
        self._left = left
        self._options = parse(PublishOptions, options)
        self._full = full
        self._frozen = _read_frozen(frozen)
        self._reading = {"config": config, "partial": partial, "adapter_name": adapter_name}
        self._check_arguments()

    def _check_arguments(self) -> None:
        if not isinstance(self._full, bool):
            raise InvalidRequestError(f"full is True or False, not {self._full!r:.100}", "full")
        given = [key for key, value in self._reading.items() if value is not None and value is not False]
        if isinstance(self._source, Policy):
            if given := given + ["full"] * self._full + ["frozen"] * bool(self._frozen):
                raise InvalidRequestError(f"a Policy is published again as it is: leave out {given[0]}", given[0])
        elif self._full and given:
            advice = "; name the tensors that may be missing in frozen=" if given[0] == "partial" else ""
            raise InvalidRequestError(f"{given[0]} is for an adapter, not for full=True{advice}", given[0])
        elif self._frozen and not self._full:
            raise InvalidRequestError("frozen is for full weights: pass full=True too", "frozen")

    def begin(self, wait: bool) -> Steps[Future[Policy]]:
        """Copies the source on the caller's thread, where a sharded model's collectives and CUDA streams belong.

        With `wait`, the caller leaves the source as it is until the publish has ended, so it may be read again.
        """
        if isinstance(self._source, Policy):
            return self._in_order(self._republish)
        if not self._full:
            limits: dict[str, Any] = {"max_bytes": self._transport.info["max_adapter_bytes"], "timeout": self._left()}
            adapter = read_adapter(self._source, table=self._table, **self._reading, **limits)
            return self._in_order(lambda sender: self._send(adapter, sender, adapter.notes))
        self._table.tensors.check(())
        for attempts_left in reversed(range(_ATTEMPTS if wait and can_read_again(self._source) else 1)):
            gathered: Future[None] = Future()
            upload = Upload(self._transport, least_bytes(self._table.tensors, self._frozen), self._left)
            future = self._reserve_turn(upload, gathered)
            try:
                yield from self._gather(upload)
                gathered.set_result(None)
                if attempts_left:
                    yield future
                    future.result()
                break
            except GeneratorExit:
                future.cancel()
                raise
            except BaseException as error:
                future.cancel()
                yield upload.end()
                overtaken = not self._transport.publishes.is_latest(self._name, future)
                if not (isinstance(error, GoneError) and attempts_left) or overtaken:
                    raise
                log.warning("%s: the service lost the weights before it had published them; sending again", self._name)
        return future

    def _in_order(self, send: Callable[[NewSender], Coroutine[Any, Any, Policy]]) -> Future[Policy]:
        return self._transport.publishes.begin(self._name, self._options.step, self._left, send)

    def _reserve_turn(self, upload: Upload, gathered: Future[None]) -> Future[Policy]:
        """The order of publishes is that of the calls, however long each takes to gather. Buckets wait for no turn."""

        async def send(sender: NewSender) -> Policy:
            try:
                # Not `wrap_future(gathered)` alone, whose cancellation would reach the thread that gathers.
                await within(self._left(), "the weights' last tensor", asyncio.shield(asyncio.wrap_future(gathered)))
                await upload.sent()
                return await self._commit_weights(Weights.of_full(upload.specs), sender)
            finally:
                await upload.ended()

        future = self._in_order(send)
        future.add_done_callback(lambda _: upload.end())  # its turn may never have come
        return future

    def _gather(self, upload: Upload) -> Iterator[Future[Any]]:
        def in_time(pairs: Iterator[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
            for pair in pairs:
                if self._left() <= 0.001:
                    raise DeadlineError(f"waited until the deadline for the tensors of {self._name}; nothing changed")
                upload.check()  # a bucket may take many tensors to fill
                yield pair

        # Closing the stream ends a sharded model's collectives, so that one rank's failure leaves no other waiting.
        with contextlib.closing(named_tensors(self._source, self._table.tensors, self._left())) as pairs:
            yield from upload.send(pack_full(in_time(pairs), self._table.tensors, self._frozen))

    async def _send(self, weights: Weights, sender: NewSender, notes: tuple[str, ...]) -> Policy:
        if weights.whole is None:
            return await self._commit_weights(weights, sender, notes)
        attempts_left = _ATTEMPTS
        while True:
            upload = Upload(self._transport, weights.whole.nbytes, self._left)
            try:
                await run_async(upload.send(weights.whole.buckets()))
                await upload.sent()
                return await self._commit_weights(weights, sender, notes)
            except GoneError:
                if not (attempts_left := attempts_left - 1):
                    raise
            finally:
                await upload.ended()

    async def _commit_weights(self, weights: Weights, sender: NewSender, notes: tuple[str, ...] = ()) -> Policy:
        digest = asyncio.get_running_loop().run_in_executor(None, lambda: weights.digest)  # while it is sent
        service = self._transport.inner
        return await self._commit(lambda: service.publish(self._name, weights, self._options, sender()), digest, notes)

    async def _republish(self, sender: NewSender) -> Policy:
        service, source = self._transport.inner, self._source._lora()
        digest = asyncio.get_running_loop().create_future()
        digest.set_result(source.digest)
        return await self._commit(lambda: service.republish(self._name, source, self._options, sender()), digest)

    async def _commit(
        self, call: Callable[[], Awaitable[AdapterStatus]], digest: asyncio.Future[str], notes: tuple[str, ...] = ()
    ) -> Policy:
        name = self._name

        async def attempt() -> AdapterStatus:
            record = await call()
            try:
                return check_record(record, name=name, step=self._options.step, digest=await asyncio.shield(digest))
            except RLServeError as error:
                raise RLServeError(f"{error.message} {UNKNOWN_OUTCOME}") from None

        try:
            record = await self._transport.change(f"{name} to be published", attempt, self._left())
        except GoneError as error:
            # An attempt got no answer, and the next found its buckets or its source gone. The first may have worked.
            if UNKNOWN_OUTCOME not in error.message:
                raise
            if (found := await self._newest_with(await digest)) is None:
                raise GoneError(error.message.replace("Nothing has changed; p", "P"), error.param) from None
            record = found
        for note in dict.fromkeys([*notes, *record.get("notes", ())]):
            log.warning("%s: %s", name, note)
        if record["unchanged"] and not isinstance(self._source, Policy):
            log.warning(
                "%s v%d has the same weights as the version before: is the trainer learning?", name, record["version"]
            )
        return Policy._of(record, self._transport)

    async def _newest_with(self, digest: str) -> AdapterStatus | None:
        """The name's newest version, if it is what this publish would make."""
        service, options = self._transport.inner, self._options
        with contextlib.suppress(NotFoundError, GoneError):
            what = f"the version of {self._name}. {UNKNOWN_OUTCOME}"
            record = await self._transport.call(what, lambda: service.adapter(self._name, None), self._left())
            usable = not record["error"] and (record["durable"] or not options.durable)
            if usable and (record["digest"], record["step"]) == (digest, options.step):
                return record
        return None


def _read_frozen(frozen: Any) -> Frozen:
    if frozen is None or isinstance(frozen, bool):
        return bool(frozen)
    if not isinstance(frozen, Collection):
        raise InvalidRequestError(
            f"frozen is True, or a list of names, prefixes and wildcards; not {frozen!r:.100}", "frozen"
        )
    return [frozen] if isinstance(frozen, str) else list(frozen)

"""A job's processes, and what they tell each other. With one process, all of this does nothing.

Ranks wait for each other on the CPU, since a rank that waits in NCCL takes GPU time from the replica beside it. A wait
lasts as long as the other ranks are alive and at work, and ends when one of them fails or falls silent.
"""

from __future__ import annotations

import atexit
import contextlib
import copy
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from concurrent.futures import wait as wait_for
from datetime import timedelta
from typing import Any, Literal, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

from rlserve import devices
from rlserve.errors import DeadlineError, RLServeError, UnavailableError, summary

T = TypeVar("T")
log = logging.getLogger("rlserve")
SILENCE_SECONDS = 300.0  # without a sign of life, after which a rank counts as lost
_PULSE_SECONDS = 1.0  # between a busy rank's signs of life
_REMINDER_SECONDS = 600.0  # between the lines that say whom a long wait is for
_VALUES_IN_A_REDUCTION = 1 << 25


class OtherRankError(UnavailableError):
    """Another rank has failed or is lost. That rank's own error says more, if it had one."""


class Ranks:
    """All ranks must call the same methods in the same order. Leaving its `with` block tells the others, and why."""

    def __init__(self) -> None:
        state = PartialState(cpu=not devices.has_gpu())
        devices.report_unused_accelerator()
        self.index: int = state.process_index
        self.count: int = state.num_processes
        self.device: torch.device = state.device
        self.first = self.index == 0
        self._channel = _Channel() if self.count > 1 else None
        self._shared_error: BaseException | None = None  # the last that all ranks raised at one point
        self._in_step = True  # whether all ranks have made the same collective calls on their devices
        if self.count > 1:
            atexit.register(state.destroy_process_group)

    def __enter__(self) -> Ranks:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._channel:
            self._channel.leave(self._for_others(error))

    def alone(self) -> Ranks:
        """This process as the only rank, for work that needs no other."""
        ranks = copy.copy(self)
        ranks.index, ranks.count, ranks.first, ranks._channel = 0, 1, True, None
        return ranks

    def exchange(self, value: T) -> list[T]:
        """Every rank's value. If a rank has failed instead, this raises its error."""
        if self._channel is None:
            return [value]
        messages = self._channel.send(_Message("waiting", value))
        for message in messages:
            if message.error:
                raise message.error
        return [message.value for message in messages]

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Every rank does its work, and gets all the results or the first error."""
        outcome: Any
        try:
            outcome = work()
        except (RLServeError, OSError) as error:
            outcome = error
        outcomes = self.exchange(outcome)
        for each in (outcome, *outcomes):
            if isinstance(each, RLServeError | OSError):
                self._shared_error = each
                raise each
        return outcomes

    def on_first(self, work: Callable[[], T]) -> T:
        """The first rank does the work, and every rank gets its result or its error."""
        return cast(T, self.on_each(lambda: work() if self.first else None)[0])

    def gather(self, values: Tensor) -> Tensor:
        """Every rank's values, joined along the first dimension."""
        return torch.cat(self.exchange(values.detach().cpu()))

    def wait_for_all(self) -> None:
        self.exchange(None)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """For a block with collectives on the devices. All ranks enter it at once, so none waits there for long."""
        try:
            self.wait_for_all()
            yield
        except BaseException as error:
            # A collective that ran out of time may still be open, even if all ranks have heard of that.
            self._in_step &= error is self._shared_error and not isinstance(error, DeadlineError)
            raise

    def regroup(self, error: BaseException, state: object) -> bool:
        """After a failure, tells the other ranks and waits until they have stopped too.

        Gives whether they can still work together: all are alive, have the same `state`, and left no collective open.
        """
        if self._channel is None or not self._in_step:
            return self._channel is None
        messages = self._channel.send(_Message("failed", state, self._for_others(error)))
        return all(each.kind == "failed" and each.value == state for each in messages)

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """For weights that aren't sharded. Unlike DDP, it lets each rank call the model as often as it needs."""
        if self.count == 1:
            return
        used = self.gather(torch.tensor([[each.grad is not None for each in parameters]])).any(dim=0)
        # A parameter that no rank has used keeps no gradient, so AdamW skips it. With zeros it would take a step.
        for some in _chunks([each for each, anywhere in zip(parameters, used.tolist(), strict=True) if anywhere]):
            gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in some]
            dist.all_reduce(sums := torch.cat([each.flatten() for each in gradients]))
            for parameter, mean in zip(some, (sums / self.count).split([each.numel() for each in some]), strict=True):
                parameter.grad = mean.view_as(parameter)

    def _for_others(self, error: BaseException | None) -> BaseException:
        """What the other ranks raise when this one ends with `error`."""
        if isinstance(error, RLServeError | KeyboardInterrupt):
            return error
        reason = f"failed with {summary(error)}" if isinstance(error, Exception) else "has ended"
        return OtherRankError(f"rank {self.index} {reason}")


class _Message(NamedTuple):
    kind: Literal["busy", "waiting", "failed", "gone"]
    value: Any = None
    error: BaseException | None = None


class _Channel:
    """A thread on each rank gathers one message from every rank, round after round, over gloo.

    A busy rank joins a round once a second, and a waiting one at once. So a round takes long only if a rank is lost.
    """

    def __init__(self) -> None:
        self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=SILENCE_SECONDS))
        self._changed = threading.Condition()
        self._message = _Message("busy")
        self._reply: Future[list[_Message]] = Future()
        self._latest: list[_Message] = []  # of the last round
        self._thread = threading.Thread(target=self._run, name="rlserve-ranks", daemon=True)
        self._thread.start()

    def send(self, message: _Message) -> list[_Message]:
        """Gives the messages of the first round that answers this one."""
        reply = self._post(message)
        while wait_for([reply], _REMINDER_SECONDS).not_done:
            busy = [str(rank) for rank, each in enumerate(self._latest) if each.kind == "busy"]
            log.warning("still waiting for rank %s, which is alive and at work", " and ".join(busy))
        return reply.result()

    def leave(self, error: BaseException) -> None:
        self._post(_Message("gone", error=error))
        self._thread.join(10 * _PULSE_SECONDS)
        if not self._thread.is_alive():
            dist.destroy_process_group(self._group)  # which closes its connections

    def _post(self, message: _Message) -> Future[list[_Message]]:
        with self._changed:
            self._message, self._reply = message, Future()
            if _has_ended(self._latest):
                self._reply.set_result(self._latest)
            self._changed.notify()
            return self._reply

    def _run(self) -> None:
        while not _has_ended(self._latest):
            with self._changed:
                self._changed.wait_for(lambda: self._message.kind != "busy", _PULSE_SECONDS)
                sent = self._message
            messages = self._round(sent)
            with self._changed:
                self._latest = messages
                # An interrupt may have replaced the message during the round.
                if _has_ended(messages) or (self._message is sent and _is_answered(sent, messages)):
                    self._reply.set_result(messages)
                    self._message, self._reply = _Message("busy"), Future()

    def _round(self, message: _Message) -> list[_Message]:
        messages: list[Any] = [None] * dist.get_world_size()
        try:
            dist.all_gather_object(messages, message, self._group)
        except Exception as error:
            reason = f"another rank has died, or has been silent for {SILENCE_SECONDS:g} s ({summary(error)})"
            return [_Message("gone", error=OtherRankError(reason))]
        return messages


def _has_ended(messages: Sequence[_Message]) -> bool:
    return any(each.kind == "gone" for each in messages)


def _is_answered(sent: _Message, messages: Sequence[_Message]) -> bool:
    """A rank waits until all do as it does. One that was waiting for a value stops as soon as another has failed."""
    kinds = {each.kind for each in messages}
    return sent.kind != "busy" and (kinds == {sent.kind} or (sent.kind == "waiting" and "failed" in kinds))


def _chunks(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of tensors that are reduced at once, and need little memory."""
    chunk: list[Tensor] = []
    values = 0
    for tensor in tensors:
        chunk.append(tensor)
        values += tensor.numel()
        if values >= _VALUES_IN_A_REDUCTION or tensor is tensors[-1]:
            yield chunk
            chunk, values = [], 0

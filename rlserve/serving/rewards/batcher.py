"""Joins the images that wait for a reward into calls, and runs those one at a time on the reward's own thread."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from rlserve.devices import drop_tracebacks
from rlserve.errors import ReplicaFailedError, RewardError, RLServeError
from rlserve.fair_queue import FairQueue
from rlserve.protocol.reward_inputs import Outputs, RewardRow
from rlserve.waiting import all_of, spawn

T = TypeVar("T")
Outcome = Outputs | str  # what the reward gave an image, or why it declined it
RewardFunction = Callable[[Tensor, list[RewardRow]], list[Outcome]]


@dataclass(eq=False)
class _Part:
    """At most `batch_size` images of one caller, or one whole group."""

    images: np.ndarray
    rows: list[RewardRow]
    alone: bool
    caller: str
    scores: asyncio.Future[list[Outcome]]

    def can_join(self, other: "_Part") -> bool:
        return not (self.alone or other.alone) and self.images.shape[1:] == other.images.shape[1:]


class RewardBatcher:
    def __init__(self, reward: RewardFunction, batch_size: int, timeout: float, per_group: bool = False) -> None:
        self.counts: dict[str, int | float] = {"images": 0, "calls": 0, "failures": 0, "unscored": 0, "seconds": 0.0}
        self.failure: str | None = None  # set once it can't score again
        self.last_error: str | None = None  # of the latest call, if it failed
        self._call_began: float | None = None
        self._reward = reward
        self._batch_size = batch_size
        self._timeout = timeout
        self._per_group = per_group
        self._waiting: list[_Part] = []
        self._leaders: list[str] = []  # the callers that wait, in the order in which they get to go first
        self._calling: asyncio.Task[None] | None = None
        self._thread_free = asyncio.Lock()
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        # Python joins an executor's threads at exit, so with one a call that hangs would keep the process alive.
        threading.Thread(target=self._work, name="rlserve-reward", daemon=True).start()

    @property
    def call_seconds(self) -> float:
        """How long the call in progress has run."""
        return 0.0 if self._call_began is None else time.monotonic() - self._call_began

    async def score(self, images: np.ndarray, rows: list[RewardRow], alone: bool, caller: str) -> list[Outcome]:
        """`alone` keeps other callers' images out of these calls. Cancelling drops the images that still wait."""
        if self.failure:
            raise ReplicaFailedError(self.failure)
        parts = []
        size = len(images) if self._per_group else self._batch_size
        for start in range(0, len(images), size):
            some, scores = slice(start, start + size), asyncio.get_running_loop().create_future()
            parts.append(_Part(images[some], rows[some], alone or self._per_group, caller, scores))
        self._waiting += parts
        if self._calling is None or self._calling.done():
            self._calling = spawn(self._call_until_empty())
        return [value for values in await all_of(part.scores for part in parts) for value in values]

    async def on_thread(self, work: Callable[[], T], timeout: float) -> T:
        """Runs `work` between calls. A thread can't be stopped, so after a timeout the batcher has failed for good."""
        async with self._thread_free:
            if self.failure:
                raise ReplicaFailedError(self.failure)
            result: Future[T] = Future()
            self._tasks.put((work, result))
            finished, _ = await asyncio.wait([waited := asyncio.wrap_future(result)], timeout=timeout)
            if not finished:
                self.fail(reason := f"it didn't return within {timeout:g} s")
                raise RewardError(reason)
            return waited.result()

    def fail(self, reason: str) -> None:
        """Sends the waiting images, and all later ones, to another replica."""
        self.failure = self.failure or reason
        _refuse(self._waiting, ReplicaFailedError(self.failure))
        self._waiting = []

    def _work(self) -> None:
        while True:
            work, result = self._tasks.get()
            try:
                result.set_result(work())
            except RLServeError as error:
                drop_tracebacks(error)  # its frames hold the failed call's activations on the device
                result.set_exception(error)
            except BaseException as error:  # the user's code may even call sys.exit
                result.set_exception(RewardError(f"{type(error).__name__}: {error}"))
            del work, result  # or the last call's images would stay pinned in the object store

    async def _call_until_empty(self) -> None:
        while parts := self._take():
            await self._call(parts)

    def _take(self) -> list[_Part]:
        """The parts of the next call: the first in turn, and the later ones of its shape that fit."""
        waiting = [part for part in self._waiting if not part.scores.done()]
        taken: list[_Part] = []
        room = self._batch_size
        for part in self._in_turn(waiting):
            if not taken or (part.can_join(taken[0]) and len(part.images) <= room):
                taken.append(part)
                room -= len(part.images)
        self._waiting = [part for part in waiting if part not in taken]
        return taken

    def _in_turn(self, parts: list[_Part]) -> Iterator[_Part]:
        """Callers take turns to go first, and split a call's slots equally. Each caller's parts stay in their order."""
        by_caller: dict[str, list[_Part]] = {}
        for part in parts:
            by_caller.setdefault(part.caller, []).append(part)
        order = [caller for caller in dict.fromkeys([*self._leaders, *by_caller]) if caller in by_caller]
        self._leaders = order[1:] + order[:1]
        served: FairQueue[str] = FairQueue()
        for caller in order:
            served.add(caller)
        for part in served.interleave({caller: iter(own) for caller, own in by_caller.items()}):
            served.charge(part.caller, len(part.images))
            yield part

    async def _call(self, parts: list[_Part]) -> None:
        self._call_began = time.monotonic()
        try:
            scores = await self.on_thread(lambda: self._scores(parts), self._timeout)
        except RLServeError as error:
            self.counts["failures"] += 1
            self.last_error = error.message
            if len(parts) == 1 or self.failure:
                _refuse(parts, error)
            else:  # one caller's images must not fail another's
                for part in parts:
                    part.alone = True
                self._waiting[:0] = parts
        else:
            unscored = sum(isinstance(value, str) for values in scores for value in values)
            self.counts["images"] += sum(map(len, scores)) - unscored
            self.counts["unscored"] += unscored
            self.last_error = None
            for part, values in zip(parts, scores, strict=True):
                if not part.scores.done():
                    part.scores.set_result(values)
        self.counts["calls"] += 1
        self.counts["seconds"] += self.call_seconds
        self._call_began = None

    def _scores(self, parts: list[_Part]) -> list[list[Outcome]]:
        # The images are a copy, since the reward may write to them, and a failed call's parts run again.
        images = torch.from_numpy(np.concatenate([part.images for part in parts]))
        outcomes = iter(self._reward(images, [row for part in parts for row in part.rows]))
        return [[next(outcomes) for _ in part.rows] for part in parts]


def _refuse(parts: list[_Part], error: RLServeError) -> None:
    for part in parts:
        if not part.scores.done():
            part.scores.set_exception(error)

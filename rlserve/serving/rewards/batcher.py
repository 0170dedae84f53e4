"""Joins the images that wait for a reward into calls, and runs those one at a time on the reward's own thread."""

import asyncio
import copy
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from rlserve.devices import drop_tracebacks
from rlserve.errors import ReplicaFailedError, RewardError, RewardValueError, RLServeError
from rlserve.rewards.reward import Scores
from rlserve.waiting import all_of, spawn

T = TypeVar("T")
RewardFunction = Callable[[Tensor, list[Any], list[dict[str, Any]]], Scores]
Outcome = float | str  # an image's score, or why the reward declined it


@dataclass(eq=False)
class _Part:
    """At most `batch_size` images of one caller."""

    images: np.ndarray
    prompts: list[Any]
    metadata: list[dict[str, Any]]
    alone: bool
    caller: str
    scores: asyncio.Future[list[Outcome]]


class RewardBatcher:
    def __init__(self, reward: RewardFunction, batch_size: int, timeout: float) -> None:
        self.counts: dict[str, int | float] = {"images": 0, "calls": 0, "failures": 0, "unscored": 0, "seconds": 0.0}
        self.failure: str | None = None  # set once it can't score again
        self.last_error: str | None = None  # of the latest call, if it failed
        self._call_began: float | None = None
        self._reward = reward
        self._batch_size = batch_size
        self._timeout = timeout
        self._waiting: list[_Part] = []
        self._turns: list[str] = []  # the callers that wait, the next to lead a call first
        self._caller: asyncio.Task[None] | None = None
        self._thread_free = asyncio.Lock()
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        # Not an executor, whose threads Python joins at exit: a call that hangs would keep the process alive.
        threading.Thread(target=self._work, name="rlserve-reward", daemon=True).start()

    @property
    def call_seconds(self) -> float:
        """How long the call in progress has run."""
        return 0.0 if self._call_began is None else time.monotonic() - self._call_began

    async def score(
        self,
        images: np.ndarray,
        prompts: list[Any],
        metadata: list[dict[str, Any]],
        alone: bool = False,
        caller: str = "",
    ) -> list[Outcome]:
        """`alone` keeps other callers' images out of these calls. Cancelling drops the images that still wait."""
        if self.failure:
            raise ReplicaFailedError(self.failure)
        parts = []
        for start in range(0, len(images), self._batch_size):
            rows = slice(start, start + self._batch_size)
            scores = asyncio.get_running_loop().create_future()
            parts.append(_Part(images[rows], prompts[rows], metadata[rows], alone, caller, scores))
        self._waiting += parts
        if self._caller is None or self._caller.done():
            self._caller = spawn(self._call_until_empty())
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
        """The part whose turn it is, with the later ones of its shape that fit."""
        waiting = self._in_turn([part for part in self._waiting if not part.scores.done()])
        taken: list[_Part] = []
        room = self._batch_size
        self._waiting = []
        for part in waiting:
            first = waiting[0]
            joins = not (first.alone or part.alone) and part.images.shape[1:] == first.images.shape[1:]
            if part is first or (joins and len(part.images) <= room):
                taken.append(part)
                room -= len(part.images)
            else:
                self._waiting.append(part)
        return taken

    def _in_turn(self, parts: list[_Part]) -> list[_Part]:
        """Callers lead calls in turn, and share a call's places equally. Each one's parts stay in their order."""
        callers = dict.fromkeys(part.caller for part in parts)
        turns = dict.fromkeys([*(each for each in self._turns if each in callers), *callers])
        place = {caller: index for index, caller in enumerate(turns)}
        self._turns = [*turns][1:] + [*turns][:1]
        ahead: Counter[str] = Counter()  # images
        rank = {}
        for part in parts:
            rank[part] = ahead[part.caller], place[part.caller]
            ahead[part.caller] += len(part.images)
        return sorted(parts, key=rank.__getitem__)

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
        # Copies: the reward may write to its inputs, and they may be needed again.
        images = torch.from_numpy(np.concatenate([part.images for part in parts]))
        prompts = [copy.deepcopy(prompt) for part in parts for prompt in part.prompts]
        metadata = [copy.deepcopy(row) for part in parts for row in part.metadata]
        values, unscored = self._reward(images, prompts, metadata)
        if values.float().isinf().any():
            raise RewardValueError("it gave a number too large for fp32", "reward")
        outcomes = (unscored.get(index, value) for index, value in enumerate(values.float().tolist()))
        return [[next(outcomes) for _ in part.prompts] for part in parts]


def _refuse(parts: list[_Part], error: RLServeError) -> None:
    for part in parts:
        if not part.scores.done():
            part.scores.set_exception(error)

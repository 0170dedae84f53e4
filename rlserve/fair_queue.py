"""Turns that are weighted by work: start-time fair queueing."""

import heapq
import itertools
from collections.abc import Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

K = TypeVar("K", bound=Hashable)


class FairQueue(Generic[K]):
    """The member that has had the least work done goes first. One that joins gets no credit for its absence."""

    def __init__(self, remember: int = 0) -> None:
        """The last `remember` members to leave can't shed their debt by joining again."""
        self._places: dict[K, tuple[float, int]] = {}  # work done, and the order of arrival
        self._heap: list[tuple[tuple[float, int], K]] = []  # also holds places that are out of date
        self._left: LRUCache[K, float] | None = LRUCache(remember) if remember else None
        self._start = 0.0  # the work that a newcomer counts as having had
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return len(self._places)

    def add(self, member: K) -> None:
        if member not in self._places:
            self._place(member, max(self._start, self._left.pop(member, 0.0) if self._left else 0.0))

    def discard(self, member: K) -> None:
        if (place := self._places.pop(member, None)) is not None and self._left is not None:
            self._left[member] = place[0]

    def first(self) -> K:
        while self._places.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][1]

    def charge(self, member: K, work: float) -> None:
        done, _ = self._places[member]
        # The start stays behind the members, so a newcomer goes next. Yet it moves, so newcomers can't starve them.
        self._start = max(self._start, done) + work / (len(self._places) + 1)
        self._place(member, done + work)

    def _place(self, member: K, done: float) -> None:
        self._places[member] = place = done, next(self._arrivals)
        heapq.heappush(self._heap, (place, member))
        if len(self._heap) > 2 * len(self._places) + 16:
            self._heap = sorted((place, member) for member, place in self._places.items())

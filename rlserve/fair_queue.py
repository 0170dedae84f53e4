"""The fair queue, which says whose turn it is in the dispatcher, in the engine and at a reward."""

import heapq
import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import Generic, TypeVar

from cachetools import LRUCache

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class FairQueue(Generic[K]):
    """Start-time fair queueing: the member that has been charged the least work goes first.

    A member that joins gets no credit for its absence. Among equals, the one that has waited longest goes first.
    """

    def __init__(self, remember: int = 0) -> None:
        """The last `remember` members to leave keep their charges if they join again."""
        self._places: dict[K, tuple[float, int]] = {}  # the work charged, and a serial number that breaks ties
        self._heap: list[tuple[tuple[float, int], K]] = []  # also holds places that are out of date
        self._left: LRUCache[K, float] | None = LRUCache(remember) if remember else None
        self._start = 0.0  # the work that a newcomer counts as having had
        self._serials = itertools.count()

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[K]:
        """The members, in the order of their turns."""
        return iter(sorted(self._places, key=self._places.__getitem__))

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
        # The start stays behind the members, so a newcomer goes next. Yet it moves, so newcomers can't starve them.
        self._start = max(self._start, self._places[self.first()][0]) + work / (len(self._places) + 1)
        self._place(member, self._places[member][0] + work)

    def end_turn(self, member: K) -> None:
        """Puts a member behind its equals. Members that are never charged thus take turns in a circle."""
        self._place(member, self._places[member][0])

    def limit_credit(self, work: float) -> None:
        """Leaves no member more than `work` behind the one that has been charged most."""
        least = max(self._places.values())[0] - work
        for member in [member for member in self if self._places[member][0] < least]:
            self._place(member, least)

    def interleave(self, items: Mapping[K, Iterator[T]]) -> Iterator[T]:
        """These members' items, each from the member whose turn it is. Charge for an item before taking the next."""
        heap = sorted((self._places[member], member) for member in items)
        while heap:
            _, member = heapq.heappop(heap)
            if (item := next(items[member], None)) is not None:
                yield item
                heapq.heappush(heap, (self._places[member], member))

    def _place(self, member: K, work: float) -> None:
        self._places[member] = place = work, next(self._serials)
        heapq.heappush(self._heap, (place, member))
        if len(self._heap) > 2 * len(self._places) + 16:
            self._heap = sorted((place, member) for member, place in self._places.items())

"""Whose rows come first: the order among callers, among a caller's kinds of work, and among its requests."""

import heapq
import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from rlserve.engine.jobs import Job
from rlserve.engine.rows import Row
from rlserve.weights.replacing import WeightsKey

_MOST_CREDIT = 1.0  # in passes: a caller that has asked for little can't save up more


class LaneKey(NamedTuple):
    weights: WeightsKey
    batch: Hashable
    kind: type[Row]

    def shares_passes_with(self, other: "LaneKey") -> bool:
        return self.weights == other.weights and self.batch == other.batch


class Lane:
    """One caller's rows of one kind that could all share a pass.

    Places go in turn to its oldest job and to its smallest, so neither a large nor a small one waits for the other.
    Jobs of one size run in order, which keeps a group's samples together and few rows started.
    """

    def __init__(self) -> None:
        self.jobs: OrderedDict[Job, OrderedDict[Row, None]] = OrderedDict()
        self._by_size: dict[int, OrderedDict[Job, None]] = {}
        self.small_first = True  # it alternates, or one order would get every pass of a single row

    def add(self, row: Row) -> None:
        self.jobs.setdefault(row.job, OrderedDict())[row] = None
        self._by_size.setdefault(len(row.job.plan), OrderedDict())[row.job] = None

    def drop(self, job: Job) -> None:
        del self.jobs[job]
        del self._by_size[len(job.plan)][job]
        if not self._by_size[len(job.plan)]:
            del self._by_size[len(job.plan)]

    def rows(self) -> Iterator[Row]:
        """The lane mustn't change while this is read."""
        oldest = (row for rows in self.jobs.values() for row in rows)
        smallest = (row for size in sorted(self._by_size) for job in self._by_size[size] for row in self.jobs[job])
        seen: set[Row] = set()
        for order in itertools.cycle((smallest, oldest) if self.small_first else (oldest, smallest)):
            if (row := next((row for row in order if row not in seen), None)) is None:
                return
            seen.add(row)
            yield row


class CallerQueue:
    def __init__(self, served: float) -> None:
        self.served = served  # in passes: one that is shared counts by its rows
        self.lanes: OrderedDict[LaneKey, Lane] = OrderedDict()  # the next to run first

    def next_lane(self, weights: WeightsKey | None) -> LaneKey | None:
        """`weights` None is any."""
        return next((key for key in self.lanes if weights in (None, key.weights)), None)


class Turn:
    """The order of the rows for one pass. Callers lead in turn, and the leader's first row decides the kind of pass.

    Callers whose next lane suits it share the other places, the least served first. Any that are left go free to other
    rows that suit.
    """

    def __init__(self, callers: OrderedDict[str, CallerQueue], weights: WeightsKey | None) -> None:
        lanes = {name: key for name, caller in callers.items() if (key := caller.next_lane(weights))}
        self._callers = callers
        self._leader, self._key = next(iter(lanes.items()))
        self._lanes = {name: key for name, key in lanes.items() if key.shares_passes_with(self._key)}
        self._taken: Counter[str] = Counter()
        self._offered: Counter[str] = Counter()
        self._offered_by: str | None = None
        self._first_ran = {self._leader}  # a leader whose rows can't run has had its turn too
        self.example = next(iter(next(iter(callers[self._leader].lanes[self._key].jobs.values()))))

    def rows(self, size: int) -> Iterator[Row]:
        """For a pass of `size` places. Call `take` for a row that gets one, before asking for the next."""

        def rank(name: str) -> float:
            if name == self._leader and not self._taken:
                return -math.inf
            return self._callers[name].served + self._taken[name] / size

        heap = [
            (rank(name), place, name, self._callers[name].lanes[key].rows())
            for place, (name, key) in enumerate(self._lanes.items())
        ]
        heapq.heapify(heap)
        while heap:
            _, place, name, rows = heapq.heappop(heap)
            if (row := next(rows, None)) is not None:
                self._offered_by = name
                self._offered[name] += 1
                yield row
                heapq.heappush(heap, (rank(name), place, name, rows))
        self._offered_by = None
        for name, caller in self._callers.items():
            for key, lane in caller.lanes.items():
                if key.shares_passes_with(self._key) and key != self._lanes.get(name):
                    yield from lane.rows()

    def take(self) -> None:
        if (name := self._offered_by) is not None:
            self._taken[name] += 1
            if self._offered[name] == 1:
                self._first_ran.add(name)

    def end(self) -> None:
        self._callers.move_to_end(self._leader)
        # A first row that couldn't join, as with another adapter under `compile`, stays first until its caller leads.
        for name in self._first_ran:
            lanes, key = self._callers[name].lanes, self._lanes[name]
            lanes[key].small_first = not lanes[key].small_first
            lanes.move_to_end(key)
        total = self._taken.total()
        for name, count in self._taken.items():
            self._callers[name].served += count / total
        least = max(caller.served for caller in self._callers.values()) - _MOST_CREDIT
        for caller in self._callers.values():
            caller.served = max(caller.served, least)

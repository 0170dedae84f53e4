"""The samples that no replica has had yet, in a fair order: between callers, and then between a caller's requests."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from rlserve.fair_queue import FairQueue
from rlserve.serving.dispatch.shares import QueuedRequest, Share


@dataclass(eq=False)
class Line:
    """What takes turns: one request, or the one-sample requests of a group, which belong on one replica."""

    key: Hashable
    caller: str
    requests: OrderedDict[QueuedRequest, None] = field(default_factory=OrderedDict)

    @property
    def first(self) -> QueuedRequest:
        return next(iter(self.requests))


def _line_key(request: QueuedRequest) -> Hashable:
    plan = request.plan
    if len(plan) > 1:
        return request
    return plan.caller, plan.samples[0].group.inputs.key, request.workload, request.full_weights


class Backlog:
    def __init__(self) -> None:
        self.waiting: Counter[str] = Counter()  # samples, by caller
        self._callers: FairQueue[str] = FairQueue(remember=4096)
        self._turns: dict[str, FairQueue[Line]] = {}  # by caller
        self._lines: dict[Hashable, Line] = {}
        self._aside: dict[Line, None] = {}
        self._passed_over: list[str] = []  # callers

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, request: QueuedRequest) -> None:
        if (key := _line_key(request)) not in self._lines:
            self._lines[key] = Line(key, request.plan.caller)
            self._enter(self._lines[key])
        self._lines[key].requests[request] = None
        request.workload.waiting += request.left
        self.waiting[request.plan.caller] += request.left

    def remove(self, request: QueuedRequest) -> None:
        """For one that has ended."""
        if request.left:
            request.workload.waiting -= request.left
            self._count_off(request.plan.caller, request.left)
            self._drop(self._lines[_line_key(request)], request)

    def next_line(self) -> Line | None:
        return self._turns[self._callers.first()].first() if self._callers else None

    def take(self, line: Line, samples: int) -> list[Share]:
        """One share for each request that the samples come from."""
        work = samples * line.first.workload.work
        self._callers.charge(line.caller, work)
        self._turns[line.caller].charge(line, work)
        self._count_off(line.caller, samples)
        shares = []
        while samples:
            request = line.first
            shares.append(request.take(count := min(samples, request.left)))
            samples -= count
            if not request.left:
                self._drop(line, request)
        return shares

    def set_aside(self, line: Line) -> None:
        """Lets the others pass, until `bring_back`."""
        self._leave(line)
        self._aside[line] = None

    def pass_over(self, caller: str) -> None:
        """Lets the other callers pass, until `bring_back`."""
        self._callers.discard(caller)
        self._passed_over.append(caller)

    def bring_back(self) -> None:
        for caller in self._passed_over:
            if caller in self._turns:
                self._callers.add(caller)
        self._passed_over.clear()
        for line in self._aside:
            self._enter(line)
        self._aside.clear()

    def _count_off(self, caller: str, samples: int) -> None:
        self.waiting[caller] -= samples
        if not self.waiting[caller]:
            del self.waiting[caller]

    def _drop(self, line: Line, request: QueuedRequest) -> None:
        del line.requests[request]
        if not line.requests:
            del self._lines[line.key]
            if line in self._aside:
                del self._aside[line]
            else:
                self._leave(line)

    def _enter(self, line: Line) -> None:
        if line.caller not in self._turns:
            self._turns[line.caller] = FairQueue()
            self._callers.add(line.caller)
        self._turns[line.caller].add(line)

    def _leave(self, line: Line) -> None:
        self._turns[line.caller].discard(line)
        if not self._turns[line.caller]:
            del self._turns[line.caller]
            self._callers.discard(line.caller)

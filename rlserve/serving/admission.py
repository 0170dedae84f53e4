"""The one count of work that the service has accepted and not yet answered."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Iterator

from cachetools import TTLCache

from rlserve.config import ServeConfig
from rlserve.diffusion.plan import Plan
from rlserve.errors import BusyError, TooLargeError
from rlserve.waiting import Signal

_WINDOW = 60  # seconds over which throughput is averaged


class Admission:
    def __init__(self, config: ServeConfig) -> None:
        self._limits = {"samples": config.max_queued_samples, "bytes": config.max_queued_bytes}
        self.queued = {"samples": 0, "bytes": 0}
        self.totals: Counter[str] = Counter(answered=0, failed=0, refused=0)  # in samples
        self._answered: TTLCache[int, int] = TTLCache(_WINDOW + 1, _WINDOW)  # samples, by the second
        self._changed = Signal()

    @contextlib.contextmanager
    def admit(self, plan: Plan) -> Iterator[None]:
        cost = {"samples": len(plan), "bytes": plan.nbytes}
        for unit, limit in self._limits.items():
            if self.queued[unit] + cost[unit] > limit:
                self.totals["refused"] += len(plan)
                if cost[unit] > limit:
                    raise TooLargeError(f"the request has {cost[unit]:,} {unit}; max_queued_{unit} is {limit:,}")
                raise BusyError(f"{self.queued[unit]:,} {unit} are queued; max_queued_{unit} is {limit:,}")
        for unit in cost:
            self.queued[unit] += cost[unit]
        outcome = "failed"
        try:
            yield
            outcome, second = "answered", int(time.monotonic())
            self._answered[second] = self._answered.get(second, 0) + len(plan)
        finally:
            self.totals[outcome] += len(plan)
            for unit in cost:
                self.queued[unit] -= cost[unit]
            self._changed.notify()

    def samples_per_second(self) -> float:
        return sum(self._answered.get(second, 0) for second in list(self._answered)) / _WINDOW

    async def drained(self, timeout: float) -> bool:
        return await self._changed.until(lambda: self.queued["samples"] == 0, timeout)

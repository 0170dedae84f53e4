"""Throughput, the queue and time by phase over a recent stretch of time, in a fixed number of intervals."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rlserve.diffusion.timings import WORK

POINTS = 60
SERVICE_PHASES = ("queue", *WORK)  # only a client sees a reply travel


@dataclass
class _Interval:
    samples: float = 0.0
    requests: int = 0
    seconds: Counter[str] = field(default_factory=Counter)  # by phase, summed over the requests
    queued: int = 0  # summed over the readings
    readings: int = 0


class Timeline:
    """Every time is in seconds since the recording began."""

    def __init__(self, span: float) -> None:
        self._width = span / POINTS
        self._intervals: dict[int, _Interval] = {}

    def answered(self, now: float, samples: int, timings: Mapping[str, float]) -> None:
        """The samples count evenly over the request's time, so that a long rollout is a level and not a spike."""
        last = self._interval(now)
        last.requests += 1
        last.seconds.update(timings)
        began = max(now - sum(timings.values()), 0.0)
        if self._number(began) == self._number(now):
            last.samples += samples
            return
        for number in range(max(self._number(began), self._window(now).start), self._number(now) + 1):
            overlap = min(now, (number + 1) * self._width) - max(began, number * self._width)
            self._intervals.setdefault(number, _Interval()).samples += samples * overlap / (now - began)

    def read_queue(self, now: float, samples: int) -> None:
        interval = self._interval(now)
        interval.queued += samples
        interval.readings += 1

    def points(self, now: float) -> list[dict[str, Any]]:
        """Oldest first. `ago` is the seconds since the interval ended."""
        return [self._point(number, now) for number in self._window(now)]

    def _point(self, number: int, now: float) -> dict[str, Any]:
        interval = self._intervals.get(number) or _Interval()
        end = min(now, (number + 1) * self._width)
        elapsed = max(end - number * self._width, 1.0)  # an interval that has only just begun would give a wild rate
        requests = interval.requests
        return {
            "ago": now - end,
            "samples_per_second": interval.samples / elapsed,
            "queued": interval.queued / interval.readings if interval.readings else None,
            "requests": requests,
            "seconds": {phase: interval.seconds[phase] / requests for phase in SERVICE_PHASES} if requests else None,
        }

    def _number(self, time: float) -> int:
        return int(time // self._width)

    def _window(self, now: float) -> range:
        return range(max(self._number(now) + 1 - POINTS, 0), self._number(now) + 1)

    def _interval(self, now: float) -> _Interval:
        if (number := self._number(now)) not in self._intervals:
            window = self._window(now)
            self._intervals = {key: each for key, each in self._intervals.items() if key in window}
            self._intervals[number] = _Interval()
        return self._intervals[number]

"""How long answered requests took, by phase: histograms since the start, and the mean of the latest."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import accumulate

from rlserve.diffusion.timings import PHASES
from rlserve.protocol.replies import PhaseTimes

# In seconds, from a toy's image to a step of videos.
BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 2500)
TOTAL = "total"  # in the service, so without travel
_RECENT = 100  # requests


class _Histogram:
    def __init__(self) -> None:
        self._counts = [0] * (len(BOUNDS) + 1)
        self._seconds = 0.0
        self._recent: deque[float] = deque(maxlen=_RECENT)

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(BOUNDS, seconds)] += 1
        self._seconds += seconds
        self._recent.append(seconds)

    def status(self) -> PhaseTimes:
        *within, count = accumulate(self._counts)
        return {
            "count": count,
            "seconds": self._seconds,
            "recent_mean": sum(self._recent) / len(self._recent) if self._recent else None,
            "buckets": {f"{bound:g}": number for bound, number in zip(BOUNDS, within, strict=True)},
        }


class RequestTimes:
    def __init__(self) -> None:
        self._histograms = {phase: _Histogram() for phase in (*PHASES, TOTAL)}

    def answered(self, timings: Mapping[str, float]) -> None:
        for phase, seconds in timings.items():
            self._histograms[phase].add(seconds)
        self._histograms[TOTAL].add(sum(timings.values()))

    def travelled(self, travels: Iterable[float]) -> None:
        """What a client says of its earlier requests."""
        for seconds in travels:
            self._histograms["travel"].add(seconds)

    def status(self) -> dict[str, PhaseTimes]:
        return {phase: histogram.status() for phase, histogram in self._histograms.items()}

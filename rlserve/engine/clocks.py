"""What the engine measures: the time that it spends on each job, and how much of the time it has work."""

import contextlib
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from rlserve import devices
from rlserve.engine.jobs import Job

_WINDOW = 10.0


class _Span(NamedTuple):
    phase: str
    shares: list[tuple[dict[str, float], float]]  # each job's timings, and its part of the rows
    start: Any
    end: Any


class WorkClock:
    """The host runs ahead of a GPU, so there it uses events, and reads them only once they have happened."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_gpu = devices.has_streams(device)
        self._lock = threading.Lock()
        self._pending: list[_Span] = []

    def now(self, done: bool = False) -> Any:
        """The moment at which the work that this thread has issued is done. `done` says that it is already."""
        if not self._on_gpu:
            return time.perf_counter()
        event = devices.record_event(self._device, timed=True)
        if done:
            event.synchronize()  # so that it can be read at once
        return event

    def charge(self, phase: str, jobs: Sequence[Job], start: Any, end: Any) -> None:
        """`jobs` has each job once for each of its rows. Any thread may call it."""
        shares = [(job.timings, rows / len(jobs)) for job, rows in Counter(jobs).items()]
        with self._lock:
            self._pending.append(_Span(phase, shares, start, end))
            self._pending = [span for span in self._pending if not self._settle(span)]

    @contextlib.contextmanager
    def measure(self, phase: str, job: Job) -> Iterator[None]:
        start = self.now()
        yield
        self.charge(phase, [job], start, self.now())

    def _settle(self, span: _Span) -> bool:
        """False if the work hasn't ended yet."""
        if self._on_gpu and not (span.start.query() and span.end.query()):
            return False
        seconds = span.start.elapsed_time(span.end) / 1000 if self._on_gpu else span.end - span.start
        for timings, part in span.shares:
            timings[span.phase] += seconds
            if span.phase != "decode":  # that includes waiting for the decoder
                timings["own"] += seconds * part
        return True


class BusyClock:
    """Not thread-safe. Times are on any one clock."""

    def __init__(self) -> None:
        self._since: float | None = None  # None while idle
        self._periods: deque[tuple[float, float]] = deque()

    def note(self, busy: bool, now: float) -> float:
        """Says whether there is work from now on. Gives the busy seconds since the last call."""
        since, self._since = self._since, now if busy else None
        while self._periods and self._periods[0][1] < now - _WINDOW:
            self._periods.popleft()
        if since is None:
            return 0.0
        self._periods.append((since, now))
        return now - since

    def share(self, now: float) -> float:
        """Of the last ten seconds."""
        periods = [*self._periods, *([] if self._since is None else [(self._since, now)])]
        return min(1.0, sum(max(0.0, end - max(start, now - _WINDOW)) for start, end in periods) / _WINDOW)

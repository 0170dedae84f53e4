"""The one count of work that the service has accepted and not yet answered."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterator

from cachetools import TTLCache

from rlserve.config import ServeConfig
from rlserve.diffusion.plan import Plan
from rlserve.errors import QueueFullError, TooLargeError

_WINDOW = 60  # seconds over which throughput is averaged
_LONGEST_WAIT = 30  # OpenAI's client ignores a Retry-After of over a minute


class Admission:
    def __init__(self, config: ServeConfig) -> None:
        self._limits = {"samples": config.max_queued_samples, "bytes": config.max_queued_bytes}
        self.queued = {"samples": 0, "bytes": 0}
        self.totals: Counter[str] = Counter(answered=0, failed=0, refused=0)  # in samples
        self._answered: TTLCache[int, int] = TTLCache(_WINDOW + 1, _WINDOW)  # samples, by the second
        self._pace = 0.0  # seconds that a sample has lately added to the queue
        self._booked = 0.0  # the latest time that a Retry-After has named

    @contextlib.contextmanager
    def admit(self, plan: Plan) -> Iterator[None]:
        samples = len(plan)
        self.require_room_to_sample(samples, plan.nbytes)
        with self.counting(samples=samples, bytes=plan.nbytes):
            began = time.monotonic()
            length = self.queued["samples"]
            outcome = "failed"
            try:
                yield
                outcome = "answered"
                self._note_answer(samples, began, max(length, self.queued["samples"]))
            finally:
                self.totals[outcome] += samples

    def require_room_to_sample(self, samples: int, nbytes: int) -> None:
        """`require_room`, with a refusal counted in `totals`."""
        try:
            self.require_room(samples, nbytes)
        except (TooLargeError, QueueFullError):
            self.totals["refused"] += samples
            raise

    def require_room(self, samples: int, nbytes: int) -> None:
        for unit, cost in {"samples": samples, "bytes": nbytes}.items():
            if self.queued[unit] + cost > (limit := self._limits[unit]):
                if cost > limit:
                    raise TooLargeError(f"the request has {cost:,} {unit}; max_queued_{unit} is {limit:,}")
                error = QueueFullError(f"{self.queued[unit]:,} {unit} are queued; max_queued_{unit} is {limit:,}")
                error.retry_after = self._next_turn(samples)
                raise error

    @contextlib.contextmanager
    def counting(self, **cost: int) -> Iterator[None]:
        """Counts these samples or bytes as queued, whether or not there is room."""
        for unit in cost:
            self.queued[unit] += cost[unit]
        try:
            yield
        finally:
            for unit in cost:
                self.queued[unit] -= cost[unit]
            if not any(self.queued.values()):
                self._booked = 0.0  # the queue is empty: reset the Retry-After schedule

    def _note_answer(self, samples: int, began: float, length: int) -> None:
        now = time.monotonic()
        self._answered[int(now)] = self._answered.get(int(now), 0) + samples
        # Little's law, which idle hours don't distort. One cold start hardly moves the average.
        self._pace += ((now - began) / length - self._pace) * samples / max(length, 16)

    def _next_turn(self, samples: int) -> int:
        """Callers come back no faster than they could be served, so refusing them takes little from the rest."""
        now = time.monotonic()
        wait = min(max(self._booked - now, 0) + samples * self._pace, _LONGEST_WAIT)
        self._booked = now + wait
        return max(1, math.ceil(wait))

    def samples_per_second(self) -> float:
        return sum(self._answered.get(second, 0) for second in list(self._answered)) / _WINDOW

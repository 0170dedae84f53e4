"""Counts the work that the service has accepted and not yet answered, and refuses what would exceed the limits."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from cachetools import LRUCache, TTLCache

from rlserve.config import ServeConfig
from rlserve.diffusion.plan import Plan
from rlserve.errors import AsleepError, QueueFullError, RLServeError, TooLargeError
from rlserve.protocol.replies import Incident

_WINDOW = 60  # seconds over which throughput is averaged
_LONGEST_WAIT = 30  # seconds in a Retry-After. OpenAI's client ignores one of over a minute
_GRACE = 2.0  # seconds that a caller may be later than its Retry-After, and still count as waiting
_RETURN = 0.9  # seconds after a first refusal from which a repeat counts as a retry, and not as the same burst


class Admission:
    def __init__(self, config: ServeConfig) -> None:
        self.limits = {"samples": config.max_queued_samples, "bytes": config.max_queued_bytes}
        self.queued: Counter[str] = Counter(samples=0, bytes=0)
        self.callers: dict[str, Counter[str]] = {}  # `queued` for each caller that has a request admitted
        self.totals: Counter[str] = Counter(answered=0, failed=0, refused=0)  # in samples
        self.last_incidents: dict[str, Incident] = {}  # the last failure and the last refusal
        self._answered: TTLCache[int, int] = TTLCache(_WINDOW + 1, _WINDOW)  # samples, by the second
        self._pace = 0.0  # seconds that a sample has lately added to the queue
        self._booked = 0.0  # the latest time that a Retry-After has named
        self._waitlist = _Waitlist()

    @contextlib.contextmanager
    def admit(self, plan: Plan) -> Iterator[None]:
        """Refuses the plan, or counts it as queued while the block runs and then records its outcome."""
        samples = len(plan)
        self.require_room_to_sample(samples, plan.nbytes, plan.caller)
        with self.admitted(samples, plan.nbytes, plan.caller):
            began = time.monotonic()
            length = self.queued["samples"]
            outcome = "failed"
            try:
                yield
                outcome = "answered"
                self._note_answer(samples, began, max(length, self.queued["samples"]))
            except RLServeError as error:
                outcome = "refused" if isinstance(error, AsleepError) else "failed"
                self.last_incidents[outcome] = {"at": time.time(), "reason": error.message}
                raise
            finally:
                self.totals[outcome] += samples

    def require_room_to_sample(self, samples: int, nbytes: int, caller: str = "") -> None:
        """`require_room`, with a refusal counted in `totals`."""
        try:
            self.require_room(samples, nbytes, caller)
        except (TooLargeError, QueueFullError) as error:
            self.totals["refused"] += samples
            self.last_incidents["refused"] = {"at": time.time(), "reason": error.message}
            raise

    def require_room(self, samples: int, nbytes: int, caller: str = "") -> None:
        """Refuses a request that doesn't fit, or that puts its caller over its equal part while others wait."""
        cost = {"samples": samples, "bytes": nbytes}
        for unit, limit in self.limits.items():
            if cost[unit] > limit:
                raise TooLargeError(f"the request has {cost[unit]:,} {unit}; max_queued_{unit} is {limit:,}")
        now = time.monotonic()
        request = caller, samples
        short = [each for each, until in self._waitlist.short.items() if until > now and each != caller]
        excess = self._excess(caller, cost, short)
        kept = self._waitlist.reservation(now)
        its_turn = kept is not None and kept.request == request
        lack = self._lack(cost, kept.cost if kept and not its_turn else {})
        must_yield = short and not its_turn
        if not (reason := lack or (excess if must_yield else None)):
            return
        error = QueueFullError(reason)
        error.retry_after = 1 if self._waitlist.reserve(request, cost, now) else self._next_turn(samples)
        self._waitlist.refused(request, error.retry_after, now)
        if not excess:
            self._waitlist.left_short(caller, error.retry_after, now)
        raise error

    def _lack(self, cost: dict[str, int], kept: dict[str, int]) -> str | None:
        """Why there is no room, if there isn't."""
        for unit, limit in self.limits.items():
            if self.queued[unit] + kept.get(unit, 0) + cost[unit] > limit:
                also = f", and {kept[unit]:,} are kept for a request that has waited longer" if kept else ""
                return f"{self.queued[unit]:,} {unit} are queued{also}; max_queued_{unit} is {limit:,}"
        return None

    def _excess(self, caller: str, cost: dict[str, int], short: list[str]) -> str | None:
        """Why the request would put its caller over an equal part of the queue. A caller's first one never does."""
        if own := self.callers.get(caller):
            parts = len(self.callers) + any(each not in self.callers for each in short)
            for unit, limit in self.limits.items():
                if own[unit] + cost[unit] > limit / parts:
                    return (
                        f"this caller has {own[unit]:,} {unit} queued while others wait for room; "
                        f"{parts} callers share max_queued_{unit}, which is {limit:,}"
                    )
        return None

    @contextlib.contextmanager
    def admitted(self, samples: int, nbytes: int, caller: str = "") -> Iterator[None]:
        """Counts a request for which `require_room` has passed."""
        self._waitlist.admitted((caller, samples))
        own = self.callers.setdefault(caller, Counter())
        own.update(cost := {"samples": samples, "bytes": nbytes, "requests": 1})
        try:
            with self.counting(samples=samples, bytes=nbytes):
                yield
        finally:
            own.subtract(cost)
            if not own["requests"]:
                del self.callers[caller]

    @contextlib.contextmanager
    def counting(self, **cost: int) -> Iterator[None]:
        """Counts these samples or bytes as queued, whether or not there is room."""
        self.queued.update(cost)
        try:
            yield
        finally:
            self.queued.subtract(cost)
            if not any(self.queued.values()):
                self._booked = 0.0  # the queue is empty: reset the Retry-After schedule

    def _note_answer(self, samples: int, began: float, length: int) -> None:
        now = time.monotonic()
        self._answered[int(now)] = self._answered.get(int(now), 0) + samples
        # By Little's law, pace = time in the queue / its length, which idle time doesn't distort. The moving average is
        # slow enough that one cold start hardly changes it.
        self._pace += ((now - began) / length - self._pace) * samples / max(length, 16)

    def _next_turn(self, samples: int) -> int:
        """Gives a Retry-After that spaces the refused callers out, so they return no faster than they can be served."""
        now = time.monotonic()
        wait = min(max(self._booked - now, 0) + samples * self._pace, _LONGEST_WAIT)
        self._booked = now + wait
        return max(1, math.ceil(wait))

    def samples_per_second(self) -> float:
        return sum(self._answered.get(second, 0) for second in list(self._answered)) / _WINDOW


class _Reservation(NamedTuple):
    request: Hashable
    cost: dict[str, int]
    since: float
    renewed: float


class _Waitlist:
    """Decides which of the refused requests gets the room that comes free at a full queue.

    Room is kept for the one that has waited longest, or smaller ones would always take it first. A refused request
    isn't stored: when it comes back, it is recognised by its caller and its number of samples.
    """

    def __init__(self) -> None:
        self._refused: LRUCache[Hashable, tuple[float, float]] = LRUCache(4096)  # when each wait began, and expires
        self._reservation: _Reservation | None = None
        # Callers that lack their equal part, and until when each counts as waiting. Two are enough to tell any caller
        # whether another one waits.
        self.short: dict[str, float] = {}

    def reservation(self, now: float) -> _Reservation | None:
        """The room that is kept for a refused request. It lapses if that request isn't retried in time."""
        if self._reservation is not None and now > self._reservation.renewed + 1 + _GRACE:
            self._reservation = None
        return self._reservation

    def reserve(self, request: Hashable, cost: dict[str, int], now: float) -> bool:
        """Keeps room for a refused request if it has waited longest. Gives whether it did."""
        since, until = self._refused.get(request, (now, now))
        if until < now or now - since < _RETURN:
            return False
        kept = self.reservation(now)
        if kept is not None and (now - kept.renewed < _RETURN if kept.request == request else kept.since <= since):
            return False
        self._reservation = _Reservation(request, cost, since, now)
        return True

    def refused(self, request: Hashable, retry_after: float, now: float) -> None:
        since, until = self._refused.get(request, (now, now))
        self._refused[request] = (now if until < now else since), max(until, now + retry_after + _GRACE)

    def admitted(self, request: Hashable) -> None:
        self._refused.pop(request, None)
        if self._reservation is not None and self._reservation.request == request:
            self._reservation = None

    def left_short(self, caller: str, retry_after: float, now: float) -> None:
        """Notes a caller that was refused although it had less than its equal part."""
        self.short[caller] = max(self.short.get(caller, -math.inf), now + retry_after + _GRACE)
        if len(self.short) > 2:
            del self.short[min(self.short, key=self.short.__getitem__)]

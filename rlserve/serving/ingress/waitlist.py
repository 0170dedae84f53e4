"""Fairness at a full queue: among the refused, who gets the room that comes free."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from cachetools import LRUCache

_GRACE = 2.0  # seconds that a caller may be later than its Retry-After, and still count as waiting
_RETURN = 0.9  # a refusal this long after the first is a caller that came back, and not one more of a burst


class _Refused(NamedTuple):
    since: float
    expires: float


class _Reservation(NamedTuple):
    request: Hashable
    cost: dict[str, int]
    since: float
    renewed: float


class Waitlist:
    """Room is kept for the request that has waited longest, or smaller ones would always take it first.

    A request is known again by its caller and its number of samples.
    """

    def __init__(self) -> None:
        self._refused: LRUCache[Hashable, _Refused] = LRUCache(4096)
        self._reservation: _Reservation | None = None
        self._short: dict[str, float] = {}  # until when each waits: two of the callers that lack their equal part

    def kept_from(self, request: Hashable, now: float) -> dict[str, int]:
        """The room that this request may not take."""
        kept = self._kept(now)
        return {} if kept is None or kept.request == request else kept.cost

    def has_room_kept(self, request: Hashable, now: float) -> bool:
        return (kept := self._kept(now)) is not None and kept.request == request

    def reserve(self, request: Hashable, cost: dict[str, int], now: float) -> bool:
        """For a request that found no room. Gives whether it is kept for it now, so that it should be back soon."""
        earlier, kept = self._refused.get(request), self._kept(now)
        if earlier is None or earlier.expires < now or now - earlier.since < _RETURN:
            return False
        if kept is not None and (
            now - kept.renewed < _RETURN if kept.request == request else kept.since <= earlier.since
        ):
            return False
        self._reservation = _Reservation(request, cost, earlier.since, now)
        return True

    def refused(self, request: Hashable, retry_after: float, now: float) -> None:
        earlier = self._refused.get(request)
        if earlier is None or earlier.expires < now:
            earlier = _Refused(now, now)
        self._refused[request] = _Refused(earlier.since, max(earlier.expires, now + retry_after + _GRACE))

    def admitted(self, request: Hashable) -> None:
        self._refused.pop(request, None)
        if self._reservation is not None and self._reservation.request == request:
            self._reservation = None

    def left_short(self, caller: str, retry_after: float, now: float) -> None:
        """For a caller that was refused although it had less than its equal part."""
        self._short[caller] = max(self._short.get(caller, -math.inf), now + retry_after + _GRACE)
        if len(self._short) > 2:
            del self._short[min(self._short, key=self._short.__getitem__)]

    def short_callers(self, now: float) -> list[str]:
        return [caller for caller, until in self._short.items() if until > now]

    def _kept(self, now: float) -> _Reservation | None:
        if self._reservation is not None and now > self._reservation.renewed + 1 + _GRACE:
            self._reservation = None
        return self._reservation

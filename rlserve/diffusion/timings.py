"""Where a request's time goes. Its phases never overlap, so they add up to the time that its caller waited."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, TypedDict

from rlserve.errors import InvalidRequestError

WORK = ("encode", "denoise", "decode", "reward")  # what a replica measures for each share, in order
PHASES = ("queue", *WORK, "travel")
TRAVEL_HEADER = "X-Rlserve-Travel"  # the travel of a client's earlier requests, in microseconds
_PRECEDENCE = ("denoise", "encode", "decode", "reward")  # a moment that has several phases counts as the first
_TRAVELS_AT_ONCE = 64


class Usage(TypedDict):
    """How much of its device a replica uses."""

    busy_share: float
    device_bytes: int | None
    device_total_bytes: int | None
    weights: str | None


class TimedShare(NamedTuple):
    replica: str
    seconds: Mapping[str, float]  # by phase
    answered: float  # when its reply reached the ingress


def request_phases(shares: Iterable[TimedShare], began: float, ended: float) -> dict[str, float]:
    """Divides a request's time in the service. `began`, `ended` and each share's `answered` are on one clock.

    Replicas work side by side, so the work is that of the one that worked longest. The rest of the time was queueing.
    """
    by_replica: defaultdict[str, list[TimedShare]] = defaultdict(list)
    for share in shares:
        by_replica[share.replica].append(share)
    works = (_work(own, began, ended) for own in by_replica.values())
    longest = max(works, key=lambda work: sum(work.values()), default=dict.fromkeys(WORK, 0.0))
    return {"queue": max(0.0, ended - began - sum(longest.values())), **longest}


def _work(shares: list[TimedShare], began: float, ended: float) -> dict[str, float]:
    """One replica's seconds by phase. Its shares overlap: they are batched, and one decodes while the next denoises.

    So each share's phases are laid end to end before its answer, and each moment is counted once.
    """
    edges: list[tuple[float, str, int]] = []
    for share in shares:
        end = min(share.answered, ended)
        for phase in reversed(WORK):
            start = max(began, end - share.seconds.get(phase, 0.0))
            if start < end:
                edges += (start, phase, 1), (end, phase, -1)
                end = start
    work = dict.fromkeys(WORK, 0.0)
    running: Counter[str] = Counter()
    for (moment, phase, change), (following, _, _) in pairwise(sorted(edges)):
        running[phase] += change
        if counted := next((each for each in _PRECEDENCE if running[each]), None):
            work[counted] += following - moment
    return work


class UnreportedTravels:
    """Only a client knows how long a request travelled. It tells the service with its next requests."""

    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=4096)

    def add(self, seconds: float) -> None:
        self._seconds.append(seconds)

    def take(self) -> list[float]:
        return [self._seconds.popleft() for _ in range(min(len(self._seconds), _TRAVELS_AT_ONCE))]


def travel_headers(travels: Sequence[float]) -> dict[str, str]:
    return {TRAVEL_HEADER: ",".join(str(round(1e6 * seconds)) for seconds in travels)} if travels else {}


def read_travels(headers: Mapping[str, str]) -> list[float]:
    if (text := headers.get(TRAVEL_HEADER)) is None:
        return []
    numbers = text.split(",")
    if len(numbers) > _TRAVELS_AT_ONCE or not all(re.fullmatch("[0-9]{1,16}", each) for each in numbers):
        raise InvalidRequestError(
            f"{TRAVEL_HEADER} takes up to {_TRAVELS_AT_ONCE} whole numbers of microseconds, with commas between them"
        )
    return [int(each) / 1e6 for each in numbers]

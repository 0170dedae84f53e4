"""Where a request's time goes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import TypedDict

WORK = ("encode", "denoise", "decode", "reward")  # what a replica measures for each share
PHASES = ("queue", *WORK, "travel")


class Usage(TypedDict):
    """How much of its device a replica uses."""

    busy_share: float
    device_bytes: int | None
    device_total_bytes: int | None
    weights: str | None


def request_timings(shares: Iterable[tuple[str, Mapping[str, float]]], seconds: float) -> dict[str, float]:
    """Divides a request's `seconds` in the service, given each share's replica and its work there.

    Replicas work side by side, so the work is that of the one that worked longest. The rest of the time was queueing.
    """
    by_replica: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for replica, work in shares:
        by_replica[replica].update(work)
    longest = max(by_replica.values(), key=Counter.total, default=Counter[str]())
    return {"queue": max(0.0, seconds - longest.total()), **{phase: float(longest[phase]) for phase in WORK}}

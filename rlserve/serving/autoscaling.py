"""Autoscaling that follows the queued work. Serve's controller may import this module, so it must stay light.

The queue is in the ingress, but Serve takes a deployment's metrics only from its own replicas. So each share tells its
worker the demand, the workers report that as a custom metric, and the policy reads it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

METRIC = "demand"
LOOK_BACK = 11.0  # seconds. Serve's replicas report every 10, and it wants a longer window than that


class DemandGauge:
    """A worker's view of the demand: the service's unanswered samples, with a tree counting as one."""

    def __init__(self) -> None:
        self._latest = 0
        self._peak = 0
        self._shares = 0

    @contextlib.contextmanager
    def during_share(self, demand: int) -> Iterator[None]:
        self._latest = demand
        self._peak = max(self._peak, demand)
        self._shares += 1
        try:
            yield
        finally:
            self._shares -= 1

    def read(self) -> dict[str, float]:
        """Gives the peak since the last reading, because a reading may fall between two of a trainer's rollouts."""
        peak, self._peak = self._peak, self._latest if self._shares else 0
        return {METRIC: peak}


def follow_demand(context: Any) -> tuple[int, dict[str, Any]]:
    """As many replicas as the recent demand could have kept busy. Serve applies the delays and the bounds."""
    series = (context.raw_metrics or {}).get(METRIC, {}).values()
    demand = max((point.value for points in series for point in points), default=0)
    wanted = max(int(demand), 1 if context.total_num_requests else 0, context.capacity_adjusted_min_replicas)
    return min(wanted, context.capacity_adjusted_max_replicas), {}

"""Which replica gets the next samples of a line, and how many."""

import math
from collections.abc import Collection
from typing import NamedTuple

from cachetools import LRUCache

from rlserve.serving.dispatch.backlog import Line
from rlserve.serving.dispatch.replicas import ReplicaLoad
from rlserve.serving.dispatch.shares import QueuedRequest, cut, unit_size
from rlserve.serving.dispatch.workloads import MOST_SAMPLES

_OTHER_WEIGHTS = 0.75  # of a window: how much fuller a replica may be that needn't change its full weights
# A group's replica may be this many samples ahead of one that is short of work before the group spills over, and
# its samples wait this many seconds for the next group to even that out. Its replica has work queued meanwhile.
_SLACK = 2
_PATIENCE = 0.1


class Placed(NamedTuple):
    replica: ReplicaLoad
    samples: int


class Postponed(NamedTuple):
    """The line waits for its group's replica, and others may pass it."""

    until: float


def best_replica(request: QueuedRequest, replicas: Collection[ReplicaLoad]) -> ReplicaLoad:
    weights = request.full_weights
    return min(replicas, key=lambda each: each.fill + _OTHER_WEIGHTS * (each.full_weights != weights))


class Placer:
    def __init__(self) -> None:
        self._homes: LRUCache[str, str] = LRUCache(4096)  # where a group's one-sample requests went

    def place(self, line: Line, replicas: list[ReplicaLoad], limit: float, now: float) -> Placed | Postponed | None:
        """None if the line must wait: no replica is less full than `limit`, or only ones that are too slow for it."""
        request = line.first
        workload = request.workload
        able = replicas
        while True:
            if not any(each.fill < limit for each in able):
                return None
            best = best_replica(request, able)
            if not workload.would_finish_last(best.id, len(replicas), unit_size(request.plan)):
                break
            able = [each for each in able if each is not best]
            if not any(workload.relative_speed(each.id) >= 1 for each in able):
                break  # the fast ones aren't to be had
        if len(request.plan) == 1:
            return self._place_group(line, best, able, now)
        usual, portion = workload.share_size(best.id, len(replicas)), workload.portion(best.id, len(replicas))
        # A replica that is past its portion was chosen for its weights or its room. Crumbs would only cost calls.
        return Placed(best, cut(request.plan, request.taken, usual, portion if portion > 0 else usual))

    def _place_group(self, line: Line, best: ReplicaLoad, able: list[ReplicaLoad], now: float) -> Placed | Postponed:
        request = line.first
        group = request.plan.samples[0].group.inputs.key
        rollout = request.plan.sampling.sampler is not None
        home_id = self._homes.get(group)
        home = next((each for each in able if each.id == home_id), None)
        if home is not None and home is not best and home.full_weights == request.full_weights:
            others_have_work = rollout and best.fill >= 0.5 and home.fill < best.fill + 1
            if others_have_work or home.samples <= best.samples + _SLACK:
                best = home
            elif rollout and now < request.arrived + _PATIENCE:
                return Postponed(request.arrived + _PATIENCE)
        self._homes[group] = best.id
        most = MOST_SAMPLES if rollout else request.workload.share_size(best.id, len(able))
        return Placed(
            best, max(1, min(len(line.requests), most, math.ceil(request.workload.portion(best.id, len(able)))))
        )

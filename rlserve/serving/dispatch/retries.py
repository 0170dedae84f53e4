"""Shares that must run again, and which request is to blame when replicas keep dying."""

from collections import OrderedDict
from collections.abc import Iterator

from rlserve.serving.dispatch.placement import best_replica
from rlserve.serving.dispatch.replicas import ReplicaLoad, ShareRun
from rlserve.serving.dispatch.shares import Share

MAX_DEATHS = 3  # replicas that may die under one share before its request is blamed
_FEW = 4  # so many requests can take turns at an empty replica without holding up much
_FULL = 2  # shares that run again may overfill a replica as far as a new caller's may, or those could starve them


class Retries:
    """A request is blamed only for a death that it had a replica to itself for. So suspects run apart."""

    def __init__(self) -> None:
        self._again: OrderedDict[Share, None] = OrderedDict()
        self._suspects: OrderedDict[Share, None] = OrderedDict()
        self._trials: dict[ReplicaLoad, Share] = {}

    def __bool__(self) -> bool:
        return bool(self._again or self._suspects)

    def __iter__(self) -> Iterator[Share]:
        yield from (*self._again, *self._suspects)

    def add(self, share: Share) -> None:
        # Each run may yet be a death, if it is the share itself that makes replicas hang.
        if share not in self._suspects and (not share.runs or share.deaths + len(share.runs) < MAX_DEATHS):
            self._again[share] = None

    def discard(self, share: Share) -> None:
        self._again.pop(share, None)
        self._suspects.pop(share, None)

    def died(self, run: ShareRun) -> bool:
        """Counts the death of the run's replica, and gives whether the run's request is to blame."""
        share, replica = run.share, run.replica
        if not replica.requests_at_death:  # this is the first of its runs to fail
            replica.requests_at_death = len({each.share.request for each in replica.runs})
            replica.crowd = len({each.share.request for each in replica.runs if each.share.deaths})
        share.deaths += 1
        if share.deaths >= MAX_DEATHS and replica.requests_at_death == 1:
            return True
        # A crowd that has met two deaths is most likely unlucky, and gets one more try together.
        if share.deaths >= MAX_DEATHS or (share.deaths == MAX_DEATHS - 1 and replica.crowd <= _FEW):
            self._again.pop(share, None)
            self._suspects[share] = None
        return False

    def trials(self, replicas: list[ReplicaLoad]) -> Iterator[tuple[Share, ReplicaLoad]]:
        """Gives suspects empty replicas. It takes those that it needs out of `replicas`, so that they empty."""
        self._trials = {
            replica: share
            for replica, share in self._trials.items()
            if replica in replicas and any(run.replica is replica for run in share.runs)
        }
        most = max(1, len(replicas) // 2)
        for replica in self._trials:
            replicas.remove(replica)
        suspects = [share for share in self._suspects if not share.runs]
        for share in suspects[: min(max(most - len(self._trials), 0), len(replicas))]:
            replicas.remove(replica := min(replicas, key=lambda each: (bool(each.scoring), each.fill)))
            if not replica.runs:
                del self._suspects[share]
                self._trials[replica] = share
                yield share, replica

    def reruns(self, replicas: list[ReplicaLoad]) -> Iterator[tuple[Share, ReplicaLoad]]:
        for share in list(self._again):
            if not (roomy := [each for each in replicas if each.fill < _FULL]):
                return
            tried = [run.replica for run in share.runs]
            if others := [each for each in roomy if each not in tried]:
                del self._again[share]
                yield share, best_replica(share.request, others)

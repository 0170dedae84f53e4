"""Dispatch: how a request is split into shares, and which replica each is meant for."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import AsyncIterator

from cachetools import LRUCache

from rlserve.diffusion.plan import Plan
from rlserve.waiting import Signal

# A dead replica costs its shares, and an autoscaler counts them, so neither should be large.
_SHARE_SAMPLES = 64
_SHARE_BYTES = 256 << 20
# A group's replica may be this many samples ahead of another before the group spills over, and a share waits this
# many seconds for the next group to even that out. Its replica has work queued meanwhile.
_SLACK = 2
_PATIENCE = 0.1


def split(plan: Plan, replicas: int) -> list[Plan]:
    """Equal runs of samples, a multiple of `replicas` of them. So groups stay whole wherever they divide evenly.

    A tree is never split: replicas may round the steps that its samples share differently.
    """
    replicas = max(replicas, 1)
    largest = max(1, min(_SHARE_SAMPLES, _SHARE_BYTES // max(plan.sample_bytes, 1)))
    unit = math.prod(plan.sampling.branches or ())
    units = len(plan) // unit
    count = min(units, replicas * math.ceil(len(plan) / (largest * replicas)))
    bounds = [unit * (units * i // count) for i in range(count + 1)]
    return [plan[start:end] for start, end in itertools.pairwise(bounds)]


class Loads:
    """Counts the samples that each replica has been sent and hasn't answered."""

    def __init__(self) -> None:
        self._samples: Counter[str | None] = Counter()
        self._homes: LRUCache[str, str] = LRUCache(4096)
        self._changed = Signal()
        self._turns = itertools.count()

    @contextlib.asynccontextmanager
    async def place(self, share: Plan, replicas: list[str], whole: bool) -> AsyncIterator[str | None]:
        """The least loaded replica. A `whole` request goes to where the rest of its group went, if that keeps up."""
        chosen = None
        if replicas:
            group = share.samples[0].group.inputs.key
            home = self._homes.get(group) if whole else None

            def keeps_up() -> bool:
                return self._samples[home] <= _SLACK + min(self._samples[replica] for replica in replicas)

            if home in replicas and await self._changed.until(keeps_up, _PATIENCE if share.sampling.sampler else 0):
                chosen = home
            else:
                turn = next(self._turns) % len(replicas)
                chosen = min(replicas[turn:] + replicas[:turn], key=lambda replica: self._samples[replica])
                self._homes[group] = chosen
        self._samples[chosen] += len(share)
        self._changed.notify()
        try:
            yield chosen
        finally:
            self._samples -= Counter({chosen: len(share)})
            self._changed.notify()

"""The engine's queue: it chooses the rows of each forward pass, and decides when the weights change.

Each caller's rows wait in lanes, one for each kind of pass, and its lanes take turns. Callers take turns to lead a
pass, and the leader's next lane decides its kind. The callers whose next lane is of that kind split its slots equally.
"""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch
from cachetools import LRUCache

from rlserve import devices
from rlserve.config import ServeConfig
from rlserve.diffusion.plan import Plan
from rlserve.engine.executor import FamilyExecutor
from rlserve.engine.jobs import ImageRow, Job, RolloutRow, Row
from rlserve.fair_queue import FairQueue
from rlserve.weights.replacing import WeightsKey

# The most latent values, guidance included, and rows in one forward pass. A CPU slows down once the activations leave
# its cache. A GPU is best used with all that fits, and running out of memory finds that limit.
_CPU_VALUES, _CPU_ROWS = 1 << 16, 16
_GPU_VALUES, _GPU_ROWS = 1 << 22, 64
# Weights that have work stay loaded for ten times as long as a swap takes, within these bounds in seconds.
_STAY_FACTOR = 10
_SHORTEST_STAY, _LONGEST_STAY = 0.25, 60.0
_MOST_CREDIT = 1.0  # the most passes that a caller can save up by using less than its part
_FIRST_WAIT, _LONGEST_WAIT = 16, 1024  # batches that must succeed after a lack of memory before a larger one is tried


class Scheduler:
    def __init__(self, config: ServeConfig, device: torch.device, clock: Callable[[], float] = time.monotonic) -> None:
        self._config = config
        on_gpu = devices.is_accelerator(device)
        self._most_values, self._most_rows = (_GPU_VALUES, _GPU_ROWS) if on_gpu else (_CPU_VALUES, _CPU_ROWS)
        self._clock = clock
        self._lanes: dict[_LaneKey, _Lane] = {}
        self._turns: dict[str, FairQueue[_LaneKey]] = {}  # each caller's lanes
        self._leaders: FairQueue[str] = FairQueue()  # callers, in the order in which they lead
        self._served: FairQueue[str] = FairQueue()  # callers, charged for their parts of the passes
        self._removed: list[Row] | None = None  # rows whose removal waits while the lanes are being read
        self._limits: LRUCache[Hashable, BatchLimit] = LRUCache(1024)
        self._loaded: WeightsKey = ()
        self._stay_until = 0.0  # until then, rows of the loaded weights go before all others
        self._swap_seconds: deque[float] = deque(maxlen=2)  # the last two, since the base may be slower to load

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def add(self, job: Job) -> None:
        if (caller := job.plan.caller) not in self._turns:
            self._turns[caller] = FairQueue()
            self._leaders.add(caller)
            self._served.add(caller)
        kind = ImageRow if job.settings.sampler is None else RolloutRow
        for index in range(len(job.plan)):
            row = kind(job, index)
            if (key := _lane_key(row)) not in self._lanes:
                self._lanes[key] = _Lane()
                self._turns[caller].add(key)
            self._lanes[key].add(row)

    def next_batch(self, executor: FamilyExecutor, prepare: Callable[[Row], bool]) -> list[Row]:
        """The next rows that can share a forward pass. Of rows that share a latent, only one is run."""
        lanes = self._next_lanes()
        example = self._lanes[lanes[0]].oldest
        size = self.limit(example).cap(self.batch_size(example.job.plan))
        removed: list[Row] = []
        self._removed = removed  # `prepare` may finish a row
        try:
            batch = self._fill(lanes, size, lambda rows: _runnable_together(rows, size, executor, prepare))
        finally:
            self._removed = None
        for row in removed:
            self.remove(row)
        if not batch and not removed:  # these rows may be waiting for memory that rows of other weights hold
            self._stay_until = 0.0
        return sorted(batch, key=lambda row: row.job.stack_key)  # each adapter then runs on one slice of the batch

    def next_row(self) -> Row:
        """For an engine that makes one sample at a time, from start to finish."""
        return self._fill(self._next_lanes(), 1, iter)[0]

    def remove(self, row: Row) -> None:
        if self._removed is not None:
            self._removed.append(row)
            return
        rows = self._lanes[key := _lane_key(row)].jobs[row.job]
        del rows[row]
        if not rows:
            self._leave(row.job, key)

    def drop(self, job: Job) -> None:
        for key in list(self._turns.get(job.plan.caller, ())):
            if job in self._lanes[key].jobs:
                self._leave(job, key)

    def weights_changed(self, weights: WeightsKey, seconds: float) -> None:
        self._loaded = weights
        self._swap_seconds.append(seconds)
        stay = _STAY_FACTOR * sum(self._swap_seconds) / len(self._swap_seconds)
        self._stay_until = self._clock() + min(max(stay, _SHORTEST_STAY), _LONGEST_STAY)

    def count_started(self) -> int:
        rows = (row for lane in self._lanes.values() for of_job in lane.jobs.values() for row in of_job)
        return sum(row.started for row in rows) - len(self._removed or ())

    def limit(self, row: Row) -> BatchLimit:
        """What memory allows for rows of this one's batch key."""
        return self._limits.setdefault(row.batch_key, BatchLimit())

    def batch_size(self, plan: Plan) -> int:
        """The most rows of the plan in one forward pass, on all of the replica's ranks together."""
        per_rank = 1 if self._config.deterministic else self._config.max_batch_size
        if not per_rank:
            fit = self._most_values // (plan.passes * plan.sizes.latent_values)
            per_rank = max(1, min(self._most_rows, fit))
        return self._config.parallel.ranks * per_rank

    def _next_lanes(self) -> list[_LaneKey]:
        """The leader's next lane, and after it those of the other callers that can share a pass with it."""
        stays = self._clock() < self._stay_until and any(key.weights == self._loaded for key in self._lanes)
        lanes = [
            key
            for caller in self._leaders
            if (key := next((key for key in self._turns[caller] if not stays or key.weights == self._loaded), None))
        ]
        return [key for key in lanes if key.shares_passes_with(lanes[0])]

    def _fill(self, lanes: list[_LaneKey], size: int, accept: Callable[[Iterator[Row]], Iterator[Row]]) -> list[Row]:
        """Gives up to `size` of the rows that `accept` lets through, and ends the turns that this pass uses."""
        next_lane = {key.caller: self._lanes[key] for key in lanes}
        batch: list[Row] = []
        slots: Counter[str] = Counter()
        for row in itertools.islice(accept(self._candidates(lanes, batch)), size):
            batch.append(row)
            if row in next_lane.get(caller := row.job.plan.caller, ()):
                slots[caller] += 1
                self._served.charge(caller, 1 / size)
        if (used := slots.total()) < size:  # a pass with empty slots still counts as one pass
            for caller, count in slots.items():
                self._served.charge(caller, count / used - count / size)
        self._served.limit_credit(_MOST_CREDIT)

        self._leaders.end_turn(lanes[0].caller)
        for key in lanes:
            # A lane whose first row couldn't join, as with another adapter under `compile`, keeps its turn until its
            # caller leads. The leader's turn ends even if none of its rows could run.
            if key is lanes[0] or next(self._lanes[key].rows()) in batch:
                self._lanes[key].end_turn()
                self._turns[key.caller].end_turn(key)
        return batch

    def _candidates(self, lanes: list[_LaneKey], batch: list[Row]) -> Iterator[Row]:
        """Rows in the order of their claims to a slot. `batch` has those that have got one so far."""
        rows = {key.caller: self._lanes[key].rows() for key in lanes}
        while not batch and (row := next(rows[lanes[0].caller], None)) is not None:
            yield row
        yield from self._served.interleave(rows)
        for caller in self._leaders:  # slots that would stay empty are free for any other lane that suits
            for key in self._turns[caller]:
                if key.shares_passes_with(lanes[0]) and key not in lanes:
                    yield from self._lanes[key].rows()

    def _leave(self, job: Job, key: _LaneKey) -> None:
        del self._lanes[key].jobs[job]
        if not self._lanes[key].jobs:
            del self._lanes[key]
            self._turns[key.caller].discard(key)
        if not self._turns[key.caller]:
            del self._turns[key.caller]
            self._leaders.discard(key.caller)
            self._served.discard(key.caller)


def _runnable_together(
    rows: Iterator[Row], size: int, executor: FamilyExecutor, prepare: Callable[[Row], bool]
) -> Iterator[Row]:
    """Those of the rows that are ready, and can share a forward pass with the ones before them."""
    batch: dict[int, Row] = {}  # by the identity of the latent
    passed_over: set[int] = set()
    refused: set[Job] = set()
    wanted = None
    shapes: set[Hashable] = set()
    has_rollout = False
    for row in rows:
        # Only a started row shows which pass it needs, and it holds memory. So start few rows that then can't join.
        if row.job in refused or (not row.started and len(passed_over) >= size):
            continue
        if row.job.future.done() or not executor.can_mix(row, list(batch.values())):
            refused.add(row.job)
            continue
        if not prepare(row):
            continue
        needs = executor.denoiser_name(row), executor.is_exact(row)
        wanted = wanted or needs
        # Padding changes attention's order of summing, so only plain images may be padded.
        shape, is_rollout = executor.unpadded_shapes(row), isinstance(row, RolloutRow)
        if needs != wanted or ((is_rollout or has_rollout) and shapes - {shape}):
            passed_over.add(id(row.latent))
        elif id(row.latent) not in batch:
            batch[id(row.latent)] = row
            shapes.add(shape)
            has_rollout |= is_rollout
            yield row


class _LaneKey(NamedTuple):
    caller: str
    weights: WeightsKey
    batch: Hashable
    kind: type[Row]

    def shares_passes_with(self, other: _LaneKey) -> bool:
        return self.weights == other.weights and self.batch == other.batch


def _lane_key(row: Row) -> _LaneKey:
    return _LaneKey(row.job.plan.caller, row.job.weights_key, row.batch_key, type(row))


class _Lane:
    """One caller's rows of one kind, which could all share a pass.

    Slots go in turn to its oldest job and to its smallest, so neither a large nor a small one waits for the other.
    Jobs of one size run in order, which keeps a group's samples together and few rows started.
    """

    def __init__(self) -> None:
        self.jobs: OrderedDict[Job, OrderedDict[Row, None]] = OrderedDict()
        self._small_first = True

    def __contains__(self, row: Row) -> bool:
        return row in self.jobs.get(row.job, ())

    @property
    def oldest(self) -> Row:
        return next(iter(next(iter(self.jobs.values()))))

    def add(self, row: Row) -> None:
        self.jobs.setdefault(row.job, OrderedDict())[row] = None

    def end_turn(self) -> None:
        self._small_first = not self._small_first  # otherwise the same order would win every one-row pass

    def rows(self) -> Iterator[Row]:
        """The lane mustn't change while this is read."""
        oldest = (row for rows in self.jobs.values() for row in rows)
        smallest = (row for job in sorted(self.jobs, key=lambda job: len(job.plan)) for row in self.jobs[job])
        seen: set[Row] = set()
        for order in itertools.cycle((smallest, oldest) if self._small_first else (oldest, smallest)):
            if (row := next((row for row in order if row not in seen), None)) is None:
                return
            seen.add(row)
            yield row


class BatchLimit:
    """How large a batch may be after the device has run out of memory.

    The limit halves, and later doubles again, since another process may have held that memory only for a moment.
    Each time that the same size fails again the wait doubles, so a size that never fits wastes few attempts.
    """

    def __init__(self) -> None:
        self._limit = math.inf
        self._failed_size = math.inf  # the latest that failed, until one as large succeeds
        self._wait = _FIRST_WAIT
        self._successes = 0

    def cap(self, size: int) -> int:
        return int(min(size, self._limit))

    def failed(self, size: int) -> None:
        if size >= self._failed_size:
            self._wait = min(2 * self._wait, _LONGEST_WAIT)
        self._failed_size = size
        self._limit = size // 2
        self._successes = 0

    def succeeded(self, size: int) -> None:
        if size >= self._failed_size:
            self._failed_size = math.inf
            self._wait = _FIRST_WAIT
        self._successes += 1
        if self._successes >= self._wait:
            self._limit *= 2.0  # as a float, which ends at infinity instead of growing without bound
            self._successes = 0

"""The engine's queue: it fills each forward pass, and decides when the weights change."""

import heapq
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
from rlserve.engine.executor import StepExecutor
from rlserve.engine.jobs import ImageRow, Job, RolloutRow, Row
from rlserve.weights.replacing import WeightsKey

# MERGED: Which rows run next, and how many at once.


# MERGED: How large a batch may be after the device ran out of memory.
_FIRST_WAIT = 16  # batches that must succeed before a larger one is tried
_LONGEST_WAIT = 1024


class BatchLimit:
    """Halves when memory runs out, and doubles again later: another process may have held that memory for a moment.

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


# MERGED: Whose rows come first: the order among callers, among a caller's kinds of work, and among its requests.
_MOST_CREDIT = 1.0  # in passes: a caller that has asked for little can't save up more


class LaneKey(NamedTuple):
    weights: WeightsKey
    batch: Hashable
    kind: type[Row]

    def shares_passes_with(self, other: "LaneKey") -> bool:
        return self.weights == other.weights and self.batch == other.batch


class Lane:
    """One caller's rows of one kind that could all share a pass.

    Places go in turn to its oldest job and to its smallest, so neither a large nor a small one waits for the other.
    Jobs of one size run in order, which keeps a group's samples together and few rows started.
    """

    def __init__(self) -> None:
        self.jobs: OrderedDict[Job, OrderedDict[Row, None]] = OrderedDict()
        self._by_size: dict[int, OrderedDict[Job, None]] = {}
        self.small_first = True  # it alternates, or one order would get every pass of a single row

    def add(self, row: Row) -> None:
        self.jobs.setdefault(row.job, OrderedDict())[row] = None
        self._by_size.setdefault(len(row.job.plan), OrderedDict())[row.job] = None

    def drop(self, job: Job) -> None:
        del self.jobs[job]
        del self._by_size[len(job.plan)][job]
        if not self._by_size[len(job.plan)]:
            del self._by_size[len(job.plan)]

    def rows(self) -> Iterator[Row]:
        """The lane mustn't change while this is read."""
        oldest = (row for rows in self.jobs.values() for row in rows)
        smallest = (row for size in sorted(self._by_size) for job in self._by_size[size] for row in self.jobs[job])
        seen: set[Row] = set()
        for order in itertools.cycle((smallest, oldest) if self.small_first else (oldest, smallest)):
            if (row := next((row for row in order if row not in seen), None)) is None:
                return
            seen.add(row)
            yield row


class CallerQueue:
    def __init__(self, served: float) -> None:
        self.served = served  # in passes: one that is shared counts by its rows
        self.lanes: OrderedDict[LaneKey, Lane] = OrderedDict()  # the next to run first

    def next_lane(self, weights: WeightsKey | None) -> LaneKey | None:
        """`weights` None is any."""
        return next((key for key in self.lanes if weights in (None, key.weights)), None)


class Turn:
    """The order of the rows for one pass. Callers lead in turn, and the leader's first row decides the kind of pass.

    Callers whose next lane suits it share the other places, the least served first. Any that are left go free to other
    rows that suit.
    """

    def __init__(self, callers: OrderedDict[str, CallerQueue], weights: WeightsKey | None) -> None:
        lanes = {name: key for name, caller in callers.items() if (key := caller.next_lane(weights))}
        self._callers = callers
        self._leader, self._key = next(iter(lanes.items()))
        self._lanes = {name: key for name, key in lanes.items() if key.shares_passes_with(self._key)}
        self._taken: Counter[str] = Counter()
        self._offered: Counter[str] = Counter()
        self._offered_by: str | None = None
        self._first_ran = {self._leader}  # a leader whose rows can't run has had its turn too
        self.example = next(iter(next(iter(callers[self._leader].lanes[self._key].jobs.values()))))

    def rows(self, size: int) -> Iterator[Row]:
        """For a pass of `size` places. Call `take` for a row that gets one, before asking for the next."""

        def rank(name: str) -> float:
            if name == self._leader and not self._taken:
                return -math.inf
            return self._callers[name].served + self._taken[name] / size

        heap = [
            (rank(name), place, name, self._callers[name].lanes[key].rows())
            for place, (name, key) in enumerate(self._lanes.items())
        ]
        heapq.heapify(heap)
        while heap:
            _, place, name, rows = heapq.heappop(heap)
            if (row := next(rows, None)) is not None:
                self._offered_by = name
                self._offered[name] += 1
                yield row
                heapq.heappush(heap, (rank(name), place, name, rows))
        self._offered_by = None
        for name, caller in self._callers.items():
            for key, lane in caller.lanes.items():
                if key.shares_passes_with(self._key) and key != self._lanes.get(name):
                    yield from lane.rows()

    def take(self) -> None:
        if (name := self._offered_by) is not None:
            self._taken[name] += 1
            if self._offered[name] == 1:
                self._first_ran.add(name)

    def end(self) -> None:
        self._callers.move_to_end(self._leader)
        # A first row that couldn't join, as with another adapter under `compile`, stays first until its caller leads.
        for name in self._first_ran:
            lanes, key = self._callers[name].lanes, self._lanes[name]
            lanes[key].small_first = not lanes[key].small_first
            lanes.move_to_end(key)
        total = self._taken.total()
        for name, count in self._taken.items():
            self._callers[name].served += count / total
        least = max(caller.served for caller in self._callers.values()) - _MOST_CREDIT
        for caller in self._callers.values():
            caller.served = max(caller.served, least)


# Latent values in one forward pass, guidance included. A CPU slows down once the activations leave its cache;
# a GPU wants all that fits, and running out of memory finds that limit.
_CPU_VALUES, _CPU_ROWS = 1 << 16, 16
_GPU_VALUES, _GPU_ROWS = 1 << 22, 64
# Weights that have work stay for a slice: ten times as long as a change takes, within these seconds.
_SLICE_FACTOR = 10
_SHORTEST_SLICE, _LONGEST_SLICE = 0.25, 60.0


class Scheduler:
    """Rows wait by caller, and `Turn` orders them. While a slice lasts, only rows of the loaded weights run."""

    def __init__(self, config: ServeConfig, device: torch.device, clock: Callable[[], float] = time.monotonic) -> None:
        self._config = config
        on_gpu = devices.is_accelerator(device)
        self._most_values, self._most_rows = (_GPU_VALUES, _GPU_ROWS) if on_gpu else (_CPU_VALUES, _CPU_ROWS)
        self._clock = clock
        self._callers: OrderedDict[str, CallerQueue] = OrderedDict()
        self._lanes_of: dict[Job, set[LaneKey]] = {}
        self._removed: list[Row] | None = None  # while the lanes are being read
        self._limits: LRUCache[Hashable, BatchLimit] = LRUCache(1024)
        self._loaded: WeightsKey = ()
        self._slice_ends = 0.0
        self._change_seconds: deque[float] = deque(maxlen=2)  # there and back, since the base may be slower to load

    def __bool__(self) -> bool:
        return bool(self._callers)

    def add(self, job: Job) -> None:
        if job.plan.caller not in self._callers:
            served = min((caller.served for caller in self._callers.values()), default=0.0)
            self._callers[job.plan.caller] = CallerQueue(served)
        lanes = self._callers[job.plan.caller].lanes
        kind = ImageRow if job.settings.sampler is None else RolloutRow
        for index in range(len(job.plan)):
            row = kind(job, index)
            if (key := _lane_key(row)) not in lanes:
                lanes[key] = Lane()
            lanes[key].add(row)
            self._lanes_of.setdefault(job, set()).add(key)

    def remove(self, row: Row) -> None:
        if self._removed is not None:
            self._removed.append(row)
            return
        key = _lane_key(row)
        rows = self._callers[row.job.plan.caller].lanes[key].jobs[row.job]
        del rows[row]
        if not rows:
            self._leave(row.job, key)

    def drop(self, job: Job) -> None:
        for key in list(self._lanes_of.get(job, ())):
            self._leave(job, key)

    def weights_changed(self, weights: WeightsKey, seconds: float) -> None:
        self._loaded = weights
        self._change_seconds.append(seconds)
        length = _SLICE_FACTOR * sum(self._change_seconds) / len(self._change_seconds)
        self._slice_ends = self._clock() + min(max(length, _SHORTEST_SLICE), _LONGEST_SLICE)

    def next_row(self) -> Row:
        """For an engine that makes one whole sample at a time."""
        turn = self._turn()
        row = next(turn.rows(1))
        turn.take()
        turn.end()
        return row

    def next_batch(self, runner: StepExecutor, prepare: Callable[[Row], bool]) -> list[Row]:
        """The next rows that can share a forward pass. Of rows that share a latent, only one is run."""
        turn = self._turn()
        size = self.limit(turn.example).cap(self.batch_size(turn.example.job.plan))
        removed: list[Row] = []
        self._removed = removed  # `prepare` may finish a row
        try:
            batch = _fill(turn, size, runner, prepare)
            turn.end()
        finally:
            self._removed = None
        for row in removed:
            self.remove(row)
        if not batch and not removed:  # they may be waiting for memory that rows of other weights hold
            self._slice_ends = 0.0
        return sorted(batch, key=lambda row: row.job.stack_key)  # each adapter runs on one slice

    def count_started(self) -> int:
        return sum(row.started for row in self._rows()) - len(self._removed or ())

    def _rows(self) -> Iterator[Row]:
        lanes = (lane for caller in self._callers.values() for lane in caller.lanes.values())
        return (row for lane in lanes for rows in lane.jobs.values() for row in rows)

    def _turn(self) -> Turn:
        stays = self._clock() < self._slice_ends and any(x.next_lane(self._loaded) for x in self._callers.values())
        return Turn(self._callers, self._loaded if stays else None)

    def _leave(self, job: Job, key: LaneKey) -> None:
        lanes = self._callers[job.plan.caller].lanes
        lanes[key].drop(job)
        self._lanes_of[job].remove(key)
        if not self._lanes_of[job]:
            del self._lanes_of[job]
        if not lanes[key].jobs:
            del lanes[key]
        if not lanes:
            del self._callers[job.plan.caller]

    def limit(self, row: Row) -> BatchLimit:
        """What memory allows for rows of this one's batch key."""
        return self._limits.setdefault(row.batch_key, BatchLimit())

    def batch_size(self, plan: Plan) -> int:
        if self._config.deterministic:
            return 1
        if self._config.max_batch_size:
            return self._config.max_batch_size
        passes = 2 if max(plan.sampling.guidance_scale or 0, plan.sampling.true_cfg_scale or 0) > 1 else 1
        fit = self._most_values // (passes * plan.sizes.latent_values)
        return max(1, min(self._most_rows, fit))


def _lane_key(row: Row) -> LaneKey:
    return LaneKey(row.job.weights_key, row.batch_key, type(row))


def _fill(turn: Turn, size: int, runner: StepExecutor, prepare: Callable[[Row], bool]) -> list[Row]:
    batch: dict[int, Row] = {}
    passed_over: set[int] = set()
    refused: set[Job] = set()
    wanted = None
    shapes: set[Hashable] = set()
    has_rollout = False
    for row in turn.rows(size):
        # What a row needs shows only once it has started, and then it holds memory. So few are started in vain.
        if row.job in refused or (not row.started and len(passed_over) >= size):
            continue
        if row.job.future.done() or not runner.can_mix(row, list(batch.values())):
            refused.add(row.job)
            continue
        if not prepare(row):
            continue
        needs = runner.denoiser_name(row), runner.is_exact(row)
        wanted = wanted or needs
        # Padding changes attention's order of summing, so only plain images may be padded.
        shape, is_rollout = runner.unpadded_shapes(row), isinstance(row, RolloutRow)
        if needs != wanted or ((is_rollout or has_rollout) and shapes - {shape}):
            passed_over.add(id(row.latent))
        elif id(row.latent) not in batch:
            batch[id(row.latent)] = row
            shapes.add(shape)
            has_rollout |= is_rollout
            turn.take()
            if len(batch) == size:
                break
    return list(batch.values())

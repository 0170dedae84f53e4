"""The engine's queue: it fills each forward pass, and decides when the weights change."""

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator

import torch
from cachetools import LRUCache

from rlserve.config import ServeConfig
from rlserve.diffusion.plan import Plan
from rlserve.engine.jobs import Job
from rlserve.engine.rows import ImageRow, RolloutRow, Row
from rlserve.engine.runner import ModelRunner
from rlserve.engine.scheduling.batch_limit import BatchLimit
from rlserve.engine.scheduling.turns import CallerQueue, Lane, LaneKey, Turn
from rlserve.weights.replacing import WeightsKey

# Latent values in one forward pass, guidance included. A CPU slows down once the activations leave its cache;
# a GPU wants all that fits, and running out of memory finds that limit.
_VALUES = {"cpu": 1 << 16, "cuda": 1 << 22}
_MOST_ROWS = {"cpu": 16, "cuda": 64}
# Weights that have work stay for a slice: ten times as long as a change takes, within these seconds.
_SLICE_FACTOR = 10
_SHORTEST_SLICE, _LONGEST_SLICE = 0.25, 60.0


class Scheduler:
    """Rows wait by caller, and `Turn` orders them. While a slice lasts, only rows of the loaded weights run."""

    def __init__(self, config: ServeConfig, device: torch.device, clock: Callable[[], float] = time.monotonic) -> None:
        self._config = config
        self._device = device.type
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

    def next_batch(self, runner: ModelRunner, prepare: Callable[[Row], bool]) -> list[Row]:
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
        fit = _VALUES[self._device] // (passes * plan.sizes.latent_values)
        return max(1, min(_MOST_ROWS[self._device], fit))


def _lane_key(row: Row) -> LaneKey:
    return LaneKey(row.job.weights_key, row.batch_key, type(row))


def _fill(turn: Turn, size: int, runner: ModelRunner, prepare: Callable[[Row], bool]) -> list[Row]:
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

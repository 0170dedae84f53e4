"""The engine's queue: which rows run next, and how many at once."""

from collections.abc import Callable, Hashable

import torch
from cachetools import LRUCache

from rlserve.config import ServeConfig
from rlserve.diffusion.engine.batch_limit import BatchLimit
from rlserve.diffusion.engine.jobs import Job
from rlserve.diffusion.engine.rows import ImageRow, RolloutRow, Row
from rlserve.diffusion.engine.runner import ModelRunner

# Latent values in one forward pass, guidance included. A CPU slows down once the activations leave its cache;
# a GPU wants all that fits, and running out of memory finds that limit.
_VALUES = {"cpu": 1 << 16, "cuda": 1 << 22}
_MOST_ROWS = {"cpu": 16, "cuda": 64}


class Scheduler:
    """One queue for each batch key and kind of row. The queues take turns, so images never wait behind a rollout."""

    def __init__(self, config: ServeConfig, device: torch.device) -> None:
        self._config = config
        self._device = device.type
        self._queues: dict[tuple[Hashable, type], dict[Row, None]] = {}  # queues and rows: next to run first
        self._limits: LRUCache[Hashable, BatchLimit] = LRUCache(1024)

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, job: Job) -> None:
        kind = ImageRow if job.settings.sampler is None else RolloutRow
        for index in range(len(job.plan)):
            row = kind(job, index)
            self._queues.setdefault((row.batch_key, kind), {})[row] = None

    def remove(self, row: Row) -> None:
        key = row.batch_key, type(row)
        del self._queues[key][row]
        if not self._queues[key]:
            del self._queues[key]

    def drop(self, job: Job) -> None:
        if job.future.cancelled() or job.future.exception():
            for row in [row for queue in self._queues.values() for row in queue if row.job is job]:
                self.remove(row)

    def next_rows(self) -> list[Row]:
        """The rows of the queue whose turn it is, then those of the other kind that could fill its batch."""
        turn = next(iter(self._queues))
        self._queues[turn] = self._queues.pop(turn)
        others = [queue for key, queue in self._queues.items() if key[0] == turn[0] and key != turn]
        return [row for queue in (self._queues[turn], *others) for row in queue]

    def next_batch(self, runner: ModelRunner, prepare: Callable[[Row], bool]) -> list[Row]:
        """The oldest rows that can share a forward pass. Of rows that share a latent, only one is run."""
        candidates = self.next_rows()
        size = self.limit(candidates[0]).cap(self._batch_size(candidates[0].job))
        batch: dict[int, Row] = {}
        passed_over: set[int] = set()
        wanted = None
        for row in candidates:
            # What a row needs shows only once it has started, and then it holds memory. So few are started in vain.
            if not row.started and len(passed_over) >= size:
                continue
            if row.job.future.done() or not runner.can_mix(row, list(batch.values())) or not prepare(row):
                continue
            needs = runner.denoiser_name(row), runner.is_exact(row)
            wanted = wanted or needs
            if needs == wanted:
                batch.setdefault(id(row.latent), row)
            else:
                passed_over.add(id(row.latent))
            if len(batch) == size:
                break
        return sorted(batch.values(), key=lambda row: row.job.stack_key)  # each adapter runs on one slice

    def count_started(self) -> int:
        return sum(row.started for queue in self._queues.values() for row in queue)

    def limit(self, row: Row) -> BatchLimit:
        """What memory allows for rows of this one's batch key."""
        return self._limits.setdefault(row.batch_key, BatchLimit())

    def _batch_size(self, job: Job) -> int:
        if self._config.deterministic:
            return 1
        if self._config.max_batch_size:
            return self._config.max_batch_size
        passes = 2 if max(job.settings.guidance_scale or 0, job.settings.true_cfg_scale or 0) > 1 else 1
        fit = _VALUES[self._device] // (passes * job.plan.sizes.latent_values)
        return max(1, min(_MOST_ROWS[self._device], fit))

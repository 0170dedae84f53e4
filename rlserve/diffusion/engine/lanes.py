"""The engine's queue: who goes next, and how many at once."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import torch
from cachetools import LRUCache

from rlserve.config import ServeConfig
from rlserve.diffusion.engine.batch_limit import BatchLimit
from rlserve.diffusion.engine.jobs import Job
from rlserve.diffusion.engine.rows import Row
from rlserve.diffusion.settings import Profile

# Latent values in one forward pass, guidance included. A CPU slows down once the activations leave its cache;
# a GPU wants all that fits, and running out of memory finds that limit.
_VALUES = {"cpu": 1 << 16, "cuda": 1 << 22}
_MOST_ROWS = {"cpu": 16, "cuda": 64}


def _shape(row: Row) -> Hashable:
    """Rows of one shape can share a forward pass, whatever their prompts, steps, samplers and adapters."""
    s = row.job.settings
    return (
        s.height,
        s.width,
        s.guidance_scale,
        s.true_cfg_scale,
        s.max_sequence_length,
        row.sample.group.negative is None,
    )


class Lanes:
    """One lane for each shape and kind of request. Lanes take turns, so images never wait behind a rollout."""

    def __init__(self, config: ServeConfig, profile: Profile, device: torch.device) -> None:
        self._config, self._profile, self._device = config, profile, device.type
        self._lanes: dict[tuple[Hashable, type], dict[Row, None]] = {}  # both in order of turn
        self._limits: LRUCache[Hashable, BatchLimit] = LRUCache(1024)

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def add(self, rows: list[Row]) -> None:
        """The rows of one job."""
        self._lanes.setdefault((_shape(rows[0]), type(rows[0])), {}).update(dict.fromkeys(rows))

    def remove(self, row: Row) -> None:
        key = _shape(row), type(row)
        del self._lanes[key][row]
        if not self._lanes[key]:
            del self._lanes[key]

    def drop(self, job: Job) -> None:
        if job.future.cancelled() or job.future.exception():
            for row in [row for lane in self._lanes.values() for row in lane if row.job is job]:
                self.remove(row)

    def next(self) -> tuple[Iterator[Row], int]:
        """The rows of the lane whose turn it is, then those that could fill its batch; and the batch's size."""
        key = next(iter(self._lanes))
        lane = self._lanes[key] = self._lanes.pop(key)
        rows = list(lane)
        rows += [
            row for (shape, kind), other in self._lanes.items() if shape == key[0] and kind != key[1] for row in other
        ]
        return iter(rows), self.limit(rows[0]).cap(self._batch_size(rows[0]))

    def limit(self, row: Row) -> BatchLimit:
        """What memory allows for rows of this one's shape."""
        return self._limits.setdefault(_shape(row), BatchLimit())

    def _batch_size(self, row: Row) -> int:
        if self._config.deterministic:
            return 1
        if self._config.max_batch_size:
            return self._config.max_batch_size
        s = row.job.settings
        passes = 2 if max(s.guidance_scale or 0, s.true_cfg_scale or 0) > 1 else 1
        values = s.height * s.width * self._profile.values_per_pixel * passes
        return max(1, min(_MOST_ROWS[self._device], int(_VALUES[self._device] / values)))

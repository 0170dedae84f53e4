"""Decodes finished latents and stores them in their jobs. It has its own thread and stream, so denoising goes on."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rlserve import devices
from rlserve.engine.executor import FamilyExecutor
from rlserve.engine.jobs import Job, Row
from rlserve.engine.scheduler import BatchLimit

# The most batches that may wait on the device to be decoded, and the most bytes of recorded latents in them.
_MAX_BACKLOG = 64
_MAX_BACKLOG_BYTES = 512 << 20
# The pixels in one batch. A single image leaves most of a GPU idle; on a CPU, only small images gain.
_CPU_PIXELS, GPU_PIXELS = 256 * 256, 8 * 512 * 512


@dataclass(eq=False)
class Decoder:
    executor: FamilyExecutor
    guard: Callable[[Job], contextlib.AbstractContextManager[None]]  # fails the job if its block raises
    on_sample: Callable[[], None]

    def __post_init__(self) -> None:
        self.denoising = threading.Lock()  # held for each forward pass, so that a decode short of memory can pause them
        self._device = self.executor.device
        self._pixels = GPU_PIXELS if devices.is_accelerator(self._device) else _CPU_PIXELS
        self._limit = BatchLimit()  # in pixels
        self._thread = ThreadPoolExecutor(1, "rlserve-decode")
        self._backlog: deque[tuple[Future[None], int]] = deque()  # each batch with its bytes, oldest first

    @cached_property
    def _stream(self) -> devices.Stream | None:
        return devices.new_stream(self._device) if devices.has_streams(self._device) else None

    def submit(self, rows: list[Row]) -> None:
        """Queues finished rows, and waits while the backlog is full. Call it on the thread that made their latents."""
        for (settings, _), group in itertools.groupby(rows, lambda row: (row.job.settings, row.job.plan.decodes)):
            alike = list(group)
            fit = self._limit.cap(self._pixels) // alike[0].job.plan.sizes.pixels
            size = 1 if settings.deterministic else max(1, fit)
            for start in range(0, len(alike), size):
                ready = None if self._stream is None else devices.record_event(self._device)
                batch = alike[start : start + size]
                nbytes = sum(row.latent.value.nbytes * (1 + len(row.latent.states + row.latent.means)) for row in batch)
                self._wait_for_room(nbytes)
                self._backlog.append((self._thread.submit(self._run, batch, ready), nbytes))

    @property
    def busy(self) -> bool:
        return bool(self._backlog) and not self._backlog[-1][0].done()

    def drain(self) -> None:
        if self._backlog:
            self._backlog[-1][0].result()

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _wait_for_room(self, nbytes: int) -> None:
        """A batch that is larger than the backlog's limit waits until the backlog is empty."""
        waiting = self._backlog
        while waiting and (
            len(waiting) >= _MAX_BACKLOG or nbytes + sum(size for _, size in waiting) > _MAX_BACKLOG_BYTES
        ):
            waiting.popleft()[0].result()

    def _run(self, rows: list[Row], ready: Any) -> None:
        # Only the device can fail here, outside `_store`, and that ends every job.
        with self.guard(rows[0].job), torch.no_grad(), contextlib.ExitStack() as stack:
            if self._stream is not None:
                self._stream.wait_event(ready)
                stack.enter_context(devices.on_stream(self._device, self._stream))
                stack.callback(self._stream.synchronize)  # before the rows' memory goes back to the pool
            self._store([row for row in rows if not row.job.future.done()])
        rows.clear()  # the thread pool holds on to this list until after `drain` has returned

    def _store(self, rows: list[Row]) -> None:
        for row, image in zip(rows, self._decode_together(rows) or [None] * len(rows), strict=True):
            with self.guard(row.job):
                if not row.job.future.done():
                    row.check_finite()
                    if image is None and row.job.plan.decodes:
                        image = self._decode_alone(row)
                    self.on_sample()
                    row.job.store(row.index, image, row.latent)

    def _decode_together(self, rows: list[Row]) -> Sequence[Tensor | None]:
        """Returns [] on failure. The caller then decodes row by row, which needs less memory and finds the bad row."""
        if len(rows) > 1 and rows[0].job.plan.decodes:
            try:
                return list(self._decode(rows))
            except Exception as error:
                if isinstance(error, torch.OutOfMemoryError):
                    self._limit.failed(len(rows) * rows[0].job.plan.sizes.pixels)
        return []

    def _decode_alone(self, row: Row) -> Tensor:
        with contextlib.suppress(torch.OutOfMemoryError):
            return self._decode([row])[0]
        with self.denoising:
            return self._decode([row])[0]

    def _decode(self, rows: list[Row]) -> Tensor:
        images = self.executor.decode(rows)
        self._limit.succeeded(len(rows) * rows[0].job.plan.sizes.pixels)
        return images

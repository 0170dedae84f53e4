"""The denoising loop for a model with a family. Requests join and leave between its steps."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from rlserve.config import ServeConfig
from rlserve.devices import with_library_memory
from rlserve.diffusion.families import Family
from rlserve.diffusion.plan import Plan
from rlserve.diffusion.samplers import Schedule
from rlserve.diffusion.settings import Settings
from rlserve.engine.base import ThreadedEngine
from rlserve.engine.compiled.passes import Passes
from rlserve.engine.decoder import Decoder
from rlserve.engine.rows import Row
from rlserve.engine.runner import ModelRunner, check_scheduler
from rlserve.engine.stability import check_windows
from rlserve.errors import InvalidRequestError

Result = TypeVar("Result")


class StepEngine(ThreadedEngine):
    def __init__(self, family: Family, config: ServeConfig, device: torch.device, dtype: str) -> None:
        super().__init__(family, config, device, dtype)
        check_scheduler(family, self.profile)
        self._decoder = Decoder(family, device, self._guard, self._count_sample)
        # A decode that runs short of memory waits for the whole device, which is an error during a graph's capture.
        self._passes = Passes(self.manager, config, self.counts, may_capture=lambda: not self._decoder.busy)
        self._runner = ModelRunner(family, self.manager, self._passes, config, self.counts)
        self._finished: list[Row] = []  # in this step
        self._too_many_started = 0  # after a start ran out of memory: no row starts until fewer than these have

    @property
    def fallbacks(self) -> tuple[str, ...]:
        return self._passes.fallbacks.reasons

    def batch_size(self, plan: Plan) -> int:
        return self._scheduler.batch_size(plan)

    def stalled_for(self) -> float:
        return min(super().stalled_for(), max(0.0, time.monotonic() - self._passes.excused_until))

    def _step(self) -> None:
        """Picks a batch, predicts and advances it by one step, and hands finished rows to the decoder's thread."""
        if self._too_many_started and self._scheduler.count_started() < self._too_many_started:
            self._too_many_started = 0
        rows = self._scheduler.next_batch(self._runner, self._prepare)
        if len(rows) <= 1 or not self._denoise_together(rows):
            for row in rows:  # one by one, so that an error fails only the request that caused it
                with self._guard(row.job), self._clock.measure("denoise", row.job):
                    self._advance(row, self._predict([row]))
        if self._finished:
            now = self._clock.now()
            for row in self._finished:
                row.job.denoised_at = now
        self._decoder.submit(self._finished)
        self._finished = []

    def _prepare(self, row: Row) -> bool:
        """Brings a row up to its next forward pass. False if it has finished, failed, or must wait."""
        with self._guard(row.job):
            if not row.started and not self._start(row):
                return False
            row.catch_up()
            if not row.done:
                self._load_weights(row.job)  # all rows of a turn have the same
                return True
            self._finish(row)
        return False

    def _start(self, row: Row) -> bool:
        """False if the row must wait for the memory that others hold. A start may encode a whole video."""
        if self._too_many_started:
            return False
        self._load_weights(row.job)
        try:
            with self._clock.measure("encode", row.job):
                self._despite_decode(partial(self._runner.start, row))
        except torch.OutOfMemoryError:
            self._too_many_started = self._scheduler.count_started() + len(self._finished)
            if not self._too_many_started:
                raise
            return False
        self._note_progress()
        return True

    def _denoise_together(self, rows: list[Row]) -> bool:
        """False if the rows must be tried one by one."""
        start = self._clock.now()
        try:
            predictions = self._predict(rows)
        except torch.OutOfMemoryError:
            self._scheduler.limit(rows[0]).failed(len(rows))  # the rows stay queued, for smaller batches
            return True
        except Exception:
            return False
        for row, prediction in zip(rows, predictions.split(1), strict=True):
            with self._guard(row.job):
                self._advance(row, prediction)
        self._clock.charge("denoise", [row.job for row in rows], start, self._clock.now())
        return True

    def _predict(self, rows: list[Row]) -> torch.Tensor:
        return self._despite_decode(partial(self._forward, rows))

    def _despite_decode(self, work: Callable[[], Result]) -> Result:
        """On OOM during a decode, waits for the decode and retries before the batch is shrunk."""
        if self._decoder.busy:
            with contextlib.suppress(torch.OutOfMemoryError):
                return with_library_memory(self.device, work)
            self._decoder.drain()
        return with_library_memory(self.device, work)

    def _forward(self, rows: list[Row]) -> torch.Tensor:
        with self._decoder.denoising:
            predictions = self._runner.predict(rows)
        self._scheduler.limit(rows[0]).succeeded(len(rows))
        self._note_progress()
        return predictions

    def _advance(self, row: Row, prediction: torch.Tensor) -> None:
        row.advance(prediction)
        if row.done:
            self._finish(row)

    def _finish(self, row: Row) -> None:
        self._scheduler.remove(row)
        self._finished.append(row)

    def _schedule(self, plan: Plan, settings: Settings) -> Schedule:
        schedule = self._runner.schedule(settings)
        check_windows(settings, schedule, {sample.group.window for sample in plan.samples})
        for given in {sample.latent.array.shape for sample in plan.samples if sample.latent is not None}:
            if given != (shape := self._runner.latent_shape(settings)):
                raise InvalidRequestError(
                    f"each of latents has the shape {list(given)}; at this size the model's is {list(shape)}", "latents"
                )
        return schedule

    def sleep(self) -> None:
        self._decoder.drain()  # it may still be working for requests that were cancelled
        self._runner.clear_caches()
        self._passes.free_graphs()
        super().sleep()

    def _run(self) -> None:
        with contextlib.closing(self._decoder):
            super()._run()

"""The engine's two threads: one denoises jobs step by step, and decides what an error fails; the other decodes.

The scheduler says which rows run next, and the executor runs them. `StepEngine._step` is the denoising loop.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from rlserve import devices
from rlserve.config import ServeConfig
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.plan import Plan
from rlserve.engine.executor import Executor, FamilyExecutor, log
from rlserve.engine.jobs import Job, OnGroup, Row
from rlserve.engine.scheduler import BatchLimit, Scheduler
from rlserve.errors import RLServeError, SampleError, TooLargeError, UnavailableError
from rlserve.lora.runtime import Scaled, Stack, weights_key
from rlserve.weights.replacing import UnusableWeightsError
from rlserve.weights.value import Weights

Result = TypeVar("Result")
# The most batches that may wait on the device to be decoded, and the most bytes of recorded latents in them.
_MAX_BACKLOG = 64
_MAX_BACKLOG_BYTES = 512 << 20
# The pixels in one batch. A single image leaves most of a GPU idle; on a CPU, only small images gain.
_CPU_PIXELS, GPU_PIXELS = 256 * 256, 8 * 512 * 512


class Engine(ABC):
    """Makes samples for any number of requests at once. Any thread may call it. Its own thread repeats `_step`."""

    def __init__(self, executor: Executor, config: ServeConfig) -> None:
        self.executor = executor
        self.failure: str | None = None  # set once it can't serve again
        # These need neither the engine's thread nor its jobs, so they are the executor's own attributes and methods.
        self.device, self.dtype, self.profile = executor.device, executor.dtype, executor.profile
        self.cache, self.counts = executor.cache, executor.counts
        self.usage, self.wake = executor.usage, executor.wake

        self._scheduler = Scheduler(config.model_copy(update={"max_batch_size": executor.max_batch_size}), self.device)
        self.batch_size = self._scheduler.batch_size
        self._changed = threading.Condition()
        self._jobs: dict[Future[Batch], Job] = {}
        self._arrived: list[Job] = []  # those of the jobs that aren't in the scheduler yet
        self._ended: list[Future[Batch]] = []
        self._ahead: Weights | None = None  # to be loaded once there is no work
        self._clock = WorkClock(self.device)
        self._last_progress = time.monotonic()

    def start(self) -> Engine:
        threading.Thread(target=self._run, name="rlserve-engine", daemon=True).start()
        return self

    def submit(self, plan: Plan, stack: Stack = (), on_group: OnGroup | None = None) -> Future[Batch]:
        """Queues a job for the engine's thread. Cancelling the future stops the job at the next step.

        `on_group` gets each group's images as they finish, on the decoder's thread.
        """
        job = self.executor.new_job(plan, stack, on_group)
        with self._changed, contextlib.ExitStack() as acquired:
            if self.failure:
                raise UnavailableError(self.failure)
            for weights, _ in stack:
                self.cache.put(weights, acquire=True)
                acquired.callback(self.cache.release, weights.digest)
            acquired.pop_all()  # from here on, `_update_jobs` releases the weights when the job ends
            if self.idle:
                self._note_progress()
            job.close_timings = self._close_timings
            self._ahead = None
            self._arrived.append(job)
            self._jobs[job.future] = job
            job.future.add_done_callback(self._on_end)
            self._changed.notify()
        return job.future

    def load_when_idle(self, weights: Weights) -> None:
        """Gives the denoiser full weights ahead of their first job, once running jobs have ended and if none comes."""
        with self._changed:
            if self.idle:
                self._note_progress()
            self._ahead = weights
            self._changed.notify()

    @property
    def fallbacks(self) -> tuple[str, ...]:
        return self.executor.fallbacks

    @property
    def idle(self) -> bool:
        with self._changed:
            return not (self._jobs or self._ahead)

    def stalled_for(self) -> float:
        """The seconds since the last progress, while there was work to do."""
        latest = max(self._last_progress, self.executor.progressed_at)
        return 0.0 if self.idle else max(0.0, time.monotonic() - latest)

    def sleep(self) -> None:
        """Frees the accelerator. The caller has let the engine go idle, and submits nothing until `wake`."""
        self.executor.sleep()

    def close(self, reason: str = "the engine has stopped") -> None:
        with self._changed:
            self.failure = self.failure or reason
            for job in self._jobs.values():
                job.fail(UnavailableError(self.failure))
            self._changed.notify()

    def _run(self) -> None:
        try:
            with torch.no_grad():
                while self._wait_for_rows():
                    if self._scheduler:
                        self._step()
                    else:
                        self._load_ahead()
        except BaseException as error:
            self.close(f"the engine failed: {error!r}")
            raise
        finally:
            self.executor.close()

    @abstractmethod
    def _step(self) -> None:
        """Does the next piece of work on the scheduler's rows."""

    def _wait_for_rows(self) -> bool:
        """Takes in new jobs and drops those that ended, until there is something to do. Returns False once closed."""
        with self._changed:
            while True:
                self._update_jobs()
                if self.failure or self._scheduler or self._ahead:
                    return not self.failure
                self._changed.wait()

    def _update_jobs(self) -> None:
        for job in self._arrived:
            if not job.future.done():
                self._scheduler.add(job)
        self._arrived.clear()
        while self._ended:
            job = self._jobs.pop(self._ended.pop())
            self._scheduler.drop(job)
            digests = [weights.digest for weights, _ in job.stack]
            job.stack = ()  # an error's traceback may keep the job alive, but mustn't keep its weights
            for digest in digests:
                self.cache.release(digest)
        self.executor.note_busy(bool(self._jobs))

    def _on_end(self, future: Future[Batch]) -> None:
        """Runs on whichever thread ended the job, and leaves the clean-up to the engine's thread."""
        with self._changed:
            self._ended.append(future)
            self._changed.notify()

    def _load_weights(self, job: Job) -> None:
        """Swaps in the job's whole tensors, or the base model's, if the denoiser has others. Call it between passes."""
        if not self.executor.holds_weights(job.weights_key):
            self._swap(job.stack)

    def _load_ahead(self) -> None:
        if (weights := self._ahead) and not self.executor.holds_weights(weights_key(stack := (Scaled(weights, 1.0),))):
            with contextlib.suppress(RLServeError):  # the first job that needs these weights meets the same error
                self._swap(stack)
        with self._changed:
            if self._ahead is weights:
                self._ahead = None

    def _swap(self, stack: Stack) -> None:
        if self.failure:
            raise UnavailableError(self.failure)
        try:
            seconds = self.executor.load_weights(stack)
        except UnusableWeightsError as error:
            # Only the job fails. A new replica would meet the same fault, and the next swap repairs this one's weights.
            raise RLServeError(str(error)) from None
        except Exception as error:
            self.close(f"the replica failed to change its weights: {error!r}")
            raise UnavailableError(str(self.failure)) from error
        self._scheduler.weights_changed(weights_key(stack), seconds)
        self.counts["weight_changes"] += 1
        self.counts["weight_change_seconds"] += seconds  # type: ignore[assignment]  # a Counter takes floats too

    @contextlib.contextmanager
    def _guard(self, job: Job) -> Iterator[None]:
        """An error fails only this job. A device error ends the engine, since a process doesn't recover from one."""
        try:
            yield
        except Exception as error:
            self.executor.clean_up()
            failure = self._failure(job, error)
            devices.drop_tracebacks(error)
            job.fail(failure)

    def _failure(self, job: Job, error: Exception) -> RLServeError:
        if isinstance(error, RLServeError):
            return error
        if devices.is_out_of_memory(error):
            size = f"{job.settings.width}x{job.settings.height}"
            return TooLargeError(f"the device ran out of memory on a single {size} sample")
        if not job.future.done():  # logged as text, since a record with the error would keep its frames alive
            log.warning("a request failed:\n%s", "".join(traceback.format_exception(error)))
        if devices.is_device_error(error):
            self.close(f"the device failed: {error}")
        failure = SampleError(f"the model failed on this request: {type(error).__name__}: {error}")
        failure.__cause__ = error
        return failure

    def _note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def _count_sample(self) -> None:
        self.counts["samples"] += 1
        self._note_progress()

    def _close_timings(self, job: Job) -> None:
        """Decode time counts from the job's last step. Earlier decodes ran beside denoising, and delayed nothing."""
        self._clock.charge("decode", [job], job.denoised_at, self._clock.now(done=True))


class StepEngine(Engine):
    """The engine for a model with a family. Requests join and leave between its steps."""

    executor: FamilyExecutor

    def __init__(self, executor: FamilyExecutor, config: ServeConfig) -> None:
        super().__init__(executor, config)
        self._decoder = Decoder(executor, self._guard, self._count_sample)
        self._finished: list[Row] = []  # the rows that finished in this step
        # How many rows had started when a start ran out of memory, or 0. No row starts until there are fewer.
        self._too_many_started = 0

    def sleep(self) -> None:
        self._decoder.drain()  # it may still be working for requests that were cancelled
        super().sleep()

    def _run(self) -> None:
        with contextlib.closing(self._decoder):
            super()._run()

    def _step(self) -> None:
        """Picks a batch, predicts and advances it by one step, and hands finished rows to the decoder's thread."""
        if self._too_many_started and self._scheduler.count_started() < self._too_many_started:
            self._too_many_started = 0
        rows = self._scheduler.next_batch(self.executor, self._prepare)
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
        """Brings a row up to its next forward pass. Returns False if it has finished, has failed, or must wait."""
        with self._guard(row.job):
            if not row.started and not self._start(row):
                return False
            row.catch_up()
            if not row.done:
                self._load_weights(row.job)  # all rows of a batch have the same whole tensors
                return True
            self._finish(row)
        return False

    def _start(self, row: Row) -> bool:
        """Returns False if the row must wait for the memory that others hold. A start may encode an entire video."""
        if self._too_many_started:
            return False
        self._load_weights(row.job)
        try:
            with self._clock.measure("encode", row.job):
                self._retry_after_decode(partial(self.executor.start, row))
        except torch.OutOfMemoryError:
            self._too_many_started = self._scheduler.count_started() + len(self._finished)
            if not self._too_many_started:
                raise
            return False
        self._note_progress()
        return True

    def _denoise_together(self, rows: list[Row]) -> bool:
        """Returns False if the rows must be tried one by one."""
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
        def forward() -> torch.Tensor:
            with self._decoder.denoising:
                # A decode that runs short of memory waits for the device, which is an error during a graph's capture.
                return self.executor.predict(rows, may_capture=lambda: not self._decoder.busy)

        predictions = self._retry_after_decode(forward)
        self._scheduler.limit(rows[0]).succeeded(len(rows))
        self._note_progress()
        return predictions

    def _retry_after_decode(self, work: Callable[[], Result]) -> Result:
        """If `work` runs out of memory beside a decode, waits for the decode to end and tries once more."""
        if self._decoder.busy:
            with contextlib.suppress(torch.OutOfMemoryError):
                return work()
            self._decoder.drain()
        return work()

    def _advance(self, row: Row, prediction: torch.Tensor) -> None:
        row.advance(prediction)
        if row.done:
            self._finish(row)

    def _finish(self, row: Row) -> None:
        self._scheduler.remove(row)
        self._finished.append(row)


class WorkClock:
    """Adds the device's time to jobs' timings.

    The host runs ahead of an accelerator. There a moment is an event, which is read only once it has happened.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._has_events = devices.has_streams(device)
        self._lock = threading.Lock()
        self._pending: list[Callable[[], bool]] = []  # each adds its time and returns True, once its work has ended

    def now(self, done: bool = False) -> Any:
        """The moment at which the work that this thread has issued ends. `done` says that it has ended already."""
        if not self._has_events:
            return time.perf_counter()
        event = devices.record_event(self._device, timed=True)
        if done:
            event.synchronize()  # so that it can be read at once
        return event

    def charge(self, phase: str, jobs: Sequence[Job], start: Any, end: Any) -> None:
        """`jobs` has each job once for each of its rows. Any thread may call it."""
        # The timings of each job, with its fraction of the rows.
        parts = [(job.timings, rows / len(jobs)) for job, rows in Counter(jobs).items()]

        def settle() -> bool:
            if self._has_events and not (start.query() and end.query()):
                return False
            seconds = start.elapsed_time(end) / 1000 if self._has_events else end - start
            for timings, part in parts:
                timings[phase] += seconds
                if phase != "decode":  # that phase includes waiting for the decoder
                    timings["own"] += seconds * part
            return True

        with self._lock:
            self._pending = [each for each in (*self._pending, settle) if not each()]

    @contextlib.contextmanager
    def measure(self, phase: str, job: Job) -> Iterator[None]:
        start = self.now()
        yield
        self.charge(phase, [job], start, self.now())


@dataclass(eq=False)
class Decoder:
    """Decodes finished latents and stores them in their jobs. With its own thread and stream, denoising goes on."""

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
        backlog = self._backlog
        for (settings, _), group in itertools.groupby(rows, lambda row: (row.job.settings, row.job.plan.decodes)):
            alike = list(group)
            fit = self._limit.cap(self._pixels) // alike[0].job.plan.sizes.pixels
            size = 1 if settings.deterministic else max(1, fit)
            for start in range(0, len(alike), size):
                ready = None if self._stream is None else devices.record_event(self._device)
                batch = alike[start : start + size]
                nbytes = sum(row.latent.value.nbytes * (1 + len(row.latent.states + row.latent.means)) for row in batch)
                room = _MAX_BACKLOG_BYTES - nbytes  # a batch larger than the limit waits until the backlog is empty
                while backlog and (len(backlog) >= _MAX_BACKLOG or sum(held for _, held in backlog) > room):
                    backlog.popleft()[0].result()
                backlog.append((self._thread.submit(self._run, batch, ready), nbytes))

    @property
    def busy(self) -> bool:
        return bool(self._backlog) and not self._backlog[-1][0].done()

    def drain(self) -> None:
        if self._backlog:
            self._backlog[-1][0].result()

    def close(self) -> None:
        self._thread.shutdown(wait=False)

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

"""What both kinds of engine share: the thread that takes jobs in and out, the adapters, sleep, and failures."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import torch

from rlserve import devices
from rlserve.config import ServeConfig
from rlserve.devices import is_device_error, is_out_of_memory, with_library_memory
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.defaults import with_defaults
from rlserve.diffusion.families import Family
from rlserve.diffusion.kernels import avoid_cudnn_attention, describe_kernels
from rlserve.diffusion.loading.identity import base_checksum
from rlserve.diffusion.loading.offload import drop_frames, drop_tables, place
from rlserve.diffusion.loading.quantised import couples_samples
from rlserve.diffusion.models import denoiser_weight_files
from rlserve.diffusion.plan import Plan
from rlserve.diffusion.samplers import Schedule
from rlserve.diffusion.settings import Settings
from rlserve.engine import Usage
from rlserve.engine.clocks import BusyClock, WorkClock
from rlserve.engine.failures import drop_tracebacks
from rlserve.engine.jobs import Job, OnGroup
from rlserve.engine.scheduler import Scheduler
from rlserve.errors import RLServeError, SampleError, TooLargeError, UnavailableError
from rlserve.lora import DiffusionLoRAManager
from rlserve.lora.formats import read_adapter
from rlserve.lora.runtime import Stack, whole_parts
from rlserve.weights.replacing import OriginalLostError, Originals
from rlserve.weights.value import Weights

_log = logging.getLogger("ray.serve")


class ThreadedEngine(ABC):
    def __init__(self, family: Any, config: ServeConfig, device: torch.device, dtype: str) -> None:
        self.family = family
        self.device = device
        self.dtype = dtype
        self.profile = with_defaults(family.profile(), config)
        self.manager = _manager(family, config, device)
        self.cache = self.manager.cache
        self.counts: Counter[str] = Counter()
        self.failure: str | None = None

        self._offload = config.offload
        self._compute = config.model_dump(include={"lora_dtype", "autocast", "deterministic"})
        self._compute |= {"dtype": dtype, "threads": torch.get_num_threads(), "constants": self.profile.constants}
        denoisers = family.denoisers if isinstance(family, Family) else family.denoiser
        halves = ("bfloat16", "float16") if dtype == "float32" else ()
        self._stamp = {  # the fields of a batch by which `check_parity` knows this replica
            "base_checksum": base_checksum(denoisers, dtype),
            "rounded_checksums": {each: base_checksum(denoisers, each) for each in halves},
            "kernels": describe_kernels(device),
        }
        avoid_cudnn_attention()
        if config.max_batch_size is None and couples_samples(family.denoiser):
            config = config.model_copy(update={"max_batch_size": 1})
        self._scheduler = Scheduler(config, device)
        self._changed = threading.Condition()
        self._arrived: list[Job] = []  # submitted, and not yet in the scheduler
        self._jobs: dict[Future[Batch], Job] = {}  # those too
        self._ended: list[Future[Batch]] = []
        self._clock = WorkClock(device)
        self._busy = BusyClock()
        self._full_digest: str | None = None  # of the full weights that the denoiser holds
        self.manager.replacer.on_progress = self._note_progress
        self._last_progress = time.monotonic()

    @abstractmethod
    def _step(self) -> None:
        """Does the next piece of work on the scheduler's rows."""

    def _schedule(self, plan: Plan, settings: Settings) -> Schedule:
        """The request's timesteps. It raises if they can't be sampled."""
        return Schedule([])

    def start(self) -> ThreadedEngine:
        threading.Thread(target=self._run, name="rlserve-engine", daemon=True).start()
        return self

    def submit(self, plan: Plan, stack: Stack = (), on_group: OnGroup | None = None) -> Future[Batch]:
        """Starts a request. Cancelling the future stops it at the next step.

        `on_group` gets each group's images as they finish, on the decoder's thread.
        """
        settings = Settings(**vars(plan.sampling), lora_scale=stack[-1].scale if stack else 1.0, **self._compute)
        job = Job(plan, settings, stack, self._schedule(plan, settings), self._stamp, on_group)
        with self._changed, contextlib.ExitStack() as acquired:
            if self.failure:
                raise UnavailableError(self.failure)
            for weights, _ in stack:
                self.cache.put(weights, acquire=True)
                acquired.callback(self.cache.release, weights.digest)
            job.release_weights = acquired.pop_all().close
            if self.idle:
                self._note_progress()
            job.close_timings = self._close_timings
            self._arrived.append(job)
            self._jobs[job.future] = job
            job.future.add_done_callback(self._on_end)
            self._changed.notify()
        return job.future

    def batch_size(self, plan: Plan) -> int:
        return 1

    def preload(self, weights: Weights) -> None:
        """Copies the branches of cached weights to the accelerator ahead of their first request, if there is room."""
        if self.device.type != "cpu":
            with_library_memory(self.device, lambda: self.manager.prepare(weights))

    @property
    def idle(self) -> bool:
        with self._changed:
            return not self._jobs

    @property
    def fallbacks(self) -> tuple[str, ...]:
        return ()

    def usage(self) -> Usage:
        with self._changed:
            share = self._busy.share(time.monotonic())
        used, total = devices.reserved_bytes(self.device), devices.total_bytes(self.device)
        return Usage(busy_share=share, device_bytes=used, device_total_bytes=total, weights=self._full_digest)

    def stalled_for(self) -> float:
        """Seconds since a step last finished, while there was work to do."""
        return 0.0 if self.idle else time.monotonic() - self._last_progress

    def sleep(self) -> None:
        """Frees the accelerator. The caller has let the engine go idle, and submits nothing until `wake`."""
        self.manager.offload()
        place(self.family.pipeline, (), torch.device("cpu"))
        if devices.is_accelerator(self.device):
            drop_frames(self.family.pipeline)
            drop_tables(self.family.pipeline)
            devices.release_memory(self.device)

    def wake(self) -> None:
        place(self.family.pipeline, self._offload, self.device)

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
                    self._step()
        except BaseException as error:
            self.close(f"the engine failed: {error!r}")
            raise

    def _wait_for_rows(self) -> bool:
        """Takes in new jobs and drops those that ended, until there is a row to run. False once closed."""
        with self._changed:
            while True:
                self._update_jobs()
                if self.failure or self._scheduler:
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
            job.release()
        self._add_seconds("busy_seconds", self._busy.note(bool(self._jobs), time.monotonic()))

    def _on_end(self, future: Future[Batch]) -> None:
        with self._changed:
            self._ended.append(future)
            self._changed.notify()

    def _load_weights(self, job: Job) -> None:
        """Gives the denoiser the job's whole tensors, or the base model's. Call it between passes."""
        if job.weights_key == self.manager.replacer.loaded:
            return
        if self.failure:
            raise UnavailableError(self.failure)
        try:
            # Ahead of the clock: it is slow only once, and would make the first slice far too long.
            self.manager.replacer.keep_originals(whole_parts(job.stack))
            began = time.monotonic()
            self._full_digest = None
            self.manager.replace_tensors(job.stack)
        except OriginalLostError as error:
            # A new replica would find the same files, and the next change makes this one whole.
            raise RLServeError(str(error)) from None
        except Exception as error:
            self.close(f"the replica failed to change its weights: {error!r}")
            raise UnavailableError(str(self.failure)) from error
        seconds = time.monotonic() - began
        self._full_digest = next((weights.digest for weights, _ in job.stack if weights.full), None)
        self._scheduler.weights_changed(job.weights_key, seconds)
        self.counts["weight_changes"] += 1
        self._add_seconds("weight_change_seconds", seconds)

    def _close_timings(self, job: Job) -> None:
        """Decoding counts from the job's last step: until then it ran beside denoising, and held nothing up."""
        self._clock.charge("decode", [job], job.denoised_at, self._clock.now(done=True))

    def _add_seconds(self, name: str, seconds: float) -> None:
        self.counts[name] += seconds  # type: ignore[assignment]  # a Counter takes floats too

    def _note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def _count_sample(self) -> None:
        self.counts["samples"] += 1
        self._note_progress()

    @contextlib.contextmanager
    def _guard(self, job: Job) -> Iterator[None]:
        """An error fails only this job. A device error ends the engine, since CUDA doesn't recover."""
        try:
            yield
        except Exception as error:
            drop_frames(self.family.pipeline)
            failure = self._failure(job, error)
            drop_tracebacks(error)
            job.fail(failure)

    def _failure(self, job: Job, error: Exception) -> RLServeError:
        if isinstance(error, RLServeError):
            return error
        if is_out_of_memory(error):
            size = f"{job.settings.width}x{job.settings.height}"
            return TooLargeError(f"the device ran out of memory on a single {size} sample")
        if not job.future.done():  # as text, since a log record would keep the frames
            _log.warning("a request failed:\n%s", "".join(traceback.format_exception(error)))
        if is_device_error(error):
            self.close(f"the device failed: {error}")
        failure = SampleError(f"the model failed on this request: {type(error).__name__}: {error}")
        failure.__cause__ = error
        return failure


def _manager(family: Any, config: ServeConfig, device: torch.device) -> DiffusionLoRAManager:
    manager = DiffusionLoRAManager(
        family.pipeline,
        device,
        max_cached_adapters=config.max_cpu_loras,
        lora_dtype=getattr(torch, config.lora_dtype) if config.lora_dtype else None,
        max_device_bytes=config.max_device_lora_bytes,
        slot_rank=config.max_lora_rank if config.compile else None,
        exact=config.deterministic,
    )
    manager.replacer.originals = Originals(denoiser_weight_files(config.model, config.revision, config.variant))
    if config.lora_backend == "distill":
        adapter = read_adapter(config.lora_path, table=manager.table, max_bytes=config.max_adapter_bytes)
        adapter.check_finite()
        manager.fuse(adapter, config.lora_scale)
    if config.compile:
        manager.compile(options={"emulate_precision_casts": True})  # round where the trainer's eager code does
    return manager

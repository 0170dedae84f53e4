"""The one denoising loop: pick a batch, predict, step. It runs on its own thread, and decoding on another."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from rlserve.config import ServeConfig
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.defaults import with_defaults
from rlserve.diffusion.engine.decoder import Decoder
from rlserve.diffusion.engine.jobs import Job
from rlserve.diffusion.engine.lanes import Lanes
from rlserve.diffusion.engine.reuse import Paths, Prompts
from rlserve.diffusion.engine.rows import ImageRow, RolloutRow, Row
from rlserve.diffusion.engine.stability import check_windows
from rlserve.diffusion.families.base import Family, autocast, upload
from rlserve.diffusion.identity import base_checksum
from rlserve.diffusion.models import load_family
from rlserve.diffusion.plan import Plan
from rlserve.diffusion.samplers import SAMPLERS, Schedule
from rlserve.diffusion.settings import Profile, Settings
from rlserve.errors import ConfigError, InvalidRequestError, RLServeError, SampleError, TooLargeError, UnavailableError
from rlserve.lora import Adapter, DiffusionLoRAManager
from rlserve.lora.formats import read_adapter


class Engine:
    """Generates samples for any number of requests, which join and leave between steps."""

    def __init__(self, config: ServeConfig, device: str | None = None, asleep: bool = False) -> None:
        """Loads `config.model`. If `asleep`, it stays off the accelerator until `wake`."""
        self.config = config
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.dtype = config.dtype or ("bfloat16" if self.device.type == "cuda" else "float32")
        home = torch.device("cpu") if asleep else self.device
        self.family: Any = load_family(config.model, getattr(torch, self.dtype), home, config.revision, config.variant)
        self.profile = with_defaults(self.family.profile(), config)
        _check_scheduler(self.family, self.profile)
        self.manager = _manager(self.family, config, self.device)
        self._base_checksum = base_checksum(self.family.denoiser, self.dtype)
        self.counts: Counter[str] = Counter()
        self.failure: str | None = None  # set once this engine can't serve again

        self._threads = torch.get_num_threads()
        self._prompts = Prompts(self.family, self.manager, config.prompt_cache_bytes, self.counts)
        self._paths = Paths()
        self._lanes = Lanes(config, self.profile, self.device)
        self._schedule = lru_cache(maxsize=64)(self._make_schedule)
        self._changed = threading.Condition()
        self._arrived: list[Job] = []
        self._jobs: list[Job] = []
        self._moved = time.monotonic()
        self._finished: list[Row] = []  # in this step
        self._decoder = Decoder(self.family, self.device, self._guard, self._count_sample)
        self._thread = threading.Thread(target=self._run, name="rlserve-engine", daemon=True)
        self._thread.start()

    def submit(self, plan: Plan, adapter: Adapter | None = None) -> Future[Batch]:
        """Starts a request. Cancelling the future stops it at the next step."""
        config = self.config
        compute: dict[str, Any] = {name: getattr(config, name) for name in ("lora_dtype", "autocast", "deterministic")}
        plan = replace(plan, settings=replace(plan.settings, dtype=self.dtype, threads=self._threads, **compute))
        job = Job(plan, adapter, self._schedule(plan.settings), self._base_checksum)
        check_windows(job.settings, job.schedule, {group.window for group in job.groups.values()})
        with self._changed:
            if self.failure:
                raise UnavailableError(self.failure)
            if adapter is not None:
                self.manager.cache.put(adapter, acquire=True)
            if self.idle:
                self._moved = time.monotonic()
            self._arrived.append(job)
            self._changed.notify()
        job.future.add_done_callback(self._wake)
        return job.future

    @property
    def idle(self) -> bool:
        with self._changed:
            return not (self._jobs or self._arrived)

    def stalled_for(self) -> float:
        """Seconds since a step last finished, while there was work to do."""
        return 0.0 if self.idle else time.monotonic() - self._moved

    def sleep(self) -> None:
        """Frees the accelerator. The caller has let the engine go idle, and submits nothing until `wake`."""
        self._decoder.drain()  # of requests that were cancelled
        self._prompts.cache.clear()
        self._paths.cache.clear()
        self.manager.offload()
        self.family.pipeline.to("cpu", silence_dtype_warnings=True)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def wake(self) -> None:
        self.family.pipeline.to(self.device, silence_dtype_warnings=True)

    def close(self, reason: str = "the engine has stopped") -> None:
        with self._changed:
            self.failure = self.failure or reason
            for job in (*self._jobs, *self._arrived):
                job.fail(UnavailableError(self.failure))
            self._changed.notify()

    def _run(self) -> None:
        try:
            with torch.no_grad():
                while self._admit():
                    self._work(self._pick())
                    self._decoder.submit(self._finished)
                    self._finished = []
        except BaseException as error:
            self.close(f"the engine failed: {error!r}")
            raise
        finally:
            self._decoder.close()

    def _admit(self) -> bool:
        """Drops the jobs that ended, takes in new ones, and waits until there is a row to run."""
        with self._changed:
            while True:
                self._take_arrived()
                self._drop_ended()
                if self.failure or self._lanes:
                    return not self.failure
                self._changed.wait()

    def _take_arrived(self) -> None:
        for job in self._arrived:
            kind = ImageRow if job.settings.sampler is None else RolloutRow
            self._lanes.add([kind(job, index) for index in range(len(job.plan))])
        self._jobs += self._arrived
        self._arrived.clear()

    def _drop_ended(self) -> None:
        for job in [job for job in self._jobs if job.future.done()]:
            self._lanes.drop(job)
            self._jobs.remove(job)
            if job.adapter is not None:
                self.manager.cache.release(job.adapter.digest)

    def _wake(self, _: object) -> None:
        with self._changed:
            self._changed.notify()

    def _pick(self) -> list[Row]:
        """The oldest rows that can share a forward pass, one for each distinct latent."""
        candidates, room = self._lanes.next()
        if not isinstance(self.family, Family):
            return [next(candidates)]
        batch: dict[int, Row] = {}
        for row in candidates:
            if row.job.future.done() or not self._may_join(row, list(batch.values())):
                continue
            with self._guard(row.job):
                if not row.started:
                    self._start(row)
                row.catch_up()
                if row.done:
                    self._finish(row)
                else:
                    batch.setdefault(id(row.path), row)
            if len(batch) == room:
                break
        return sorted(batch.values(), key=lambda row: row.job.lora_key)

    def _may_join(self, row: Row, batch: list[Row]) -> bool:
        if not batch or any(other.job.lora_key == row.job.lora_key for other in batch):
            return True
        adapters = {each.job.adapter.digest: each.job.adapter for each in (row, *batch) if each.job.adapter is not None}
        return self.family.mixes_adapters and self.manager.mixes and self.manager.can_share(adapters.values())

    def _start(self, row: Row) -> None:
        job, group = row.job, row.sample.group
        if group.id not in job.conditioning:
            job.conditioning[group.id] = self._prompts.condition(job, group)
        row.start(self.family, self.device)
        if isinstance(row, RolloutRow):
            self._paths.join(row)
        row.started = True
        self._moved = time.monotonic()

    def _work(self, rows: list[Row]) -> None:
        """One step. If it fails, only the request that is at fault does."""
        if len(rows) > 1:
            try:
                predictions = self._predict(rows)
            except Exception as error:
                if isinstance(error, torch.OutOfMemoryError):
                    self._lanes.limit(rows[0]).failed(len(rows))
                    return
            else:
                for row, prediction in zip(rows, predictions.split(1), strict=True):
                    with self._guard(row.job):
                        self._advance(row, prediction)
                return
        for row in rows:
            with self._guard(row.job):
                if isinstance(self.family, Family):
                    self._advance(row, self._predict([row]))
                else:
                    self._call_pipeline(row)

    def _predict(self, rows: list[Row]) -> torch.Tensor:
        """Out of memory only counts if the decoder held none."""
        if self._decoder.busy:
            with contextlib.suppress(torch.OutOfMemoryError):
                return self._forward(rows)
            self._decoder.drain()
        return self._forward(rows)

    def _forward(self, rows: list[Row]) -> torch.Tensor:
        latents, timesteps = zip(*(row.inputs() for row in rows), strict=True)
        conditioning = [row.job.conditioning[row.sample.group.id] for row in rows]
        settings = rows[0].job.settings
        self.manager.activate([row.job.lora for row in rows])
        with self._decoder.denoising, autocast(self.device, settings):
            times = upload(torch.tensor(timesteps), self.device)
            predictions = self.family.predict(self.family.denoiser, torch.cat(latents), times, conditioning, settings)
        self._lanes.limit(rows[0]).succeeded(len(rows))
        self.counts.update(forward_passes=1, forward_rows=len(rows))
        self._moved = time.monotonic()
        return predictions

    def _advance(self, row: Row, prediction: torch.Tensor) -> None:
        row.advance(prediction)
        if row.done:
            self._finish(row)

    def _finish(self, row: Row) -> None:
        self._lanes.remove(row)
        self._finished.append(row)

    def _count_sample(self) -> None:
        self.counts["samples"] += 1
        self._moved = time.monotonic()

    def _call_pipeline(self, row: Row) -> None:
        """A pipeline without a family runs its own loop, which a hook watches and can stop."""

        def each_step(*_: object) -> None:
            self._moved = time.monotonic()
            if row.job.future.done():
                raise CancelledError

        self._lanes.remove(row)
        self.manager.activate([row.job.lora])
        group, generator = row.sample.group, torch.Generator().manual_seed(row.sample.seed)
        with self.family.denoiser.register_forward_pre_hook(each_step), autocast(self.device, row.job.settings):
            image = self.family.generate(group.prompt, group.negative, row.job.settings, generator)
        self._count_sample()
        row.job.store(row.index, image, torch.empty(1, 0), [], [])

    @contextlib.contextmanager
    def _guard(self, job: Job) -> Iterator[None]:
        """An error ends the job that met it. A device error ends the engine, since CUDA doesn't recover."""
        try:
            yield
        except RLServeError as error:
            job.fail(error)
        except torch.OutOfMemoryError:
            size = f"{job.settings.width}x{job.settings.height}"
            job.fail(TooLargeError(f"the device ran out of memory on a single {size} sample"))
        except Exception as error:
            if isinstance(error, torch.AcceleratorError) or "CUDA error" in str(error):
                self.close(f"the device failed: {error}")
            failure = SampleError(f"the model failed on this request: {type(error).__name__}: {error}")
            failure.__cause__ = error
            job.fail(failure)

    def _make_schedule(self, settings: Settings) -> Schedule:
        if not isinstance(self.family, Family):
            return Schedule([])
        try:
            scheduler = self.family.scheduler(settings)
        except RLServeError:
            raise
        except ValueError as error:  # how a scheduler refuses, as LCM's does more steps than it was distilled with
            message = f"this model's scheduler can't take steps={settings.steps}: {error}"
            raise InvalidRequestError(message, "steps") from error
        if not scheduler.timesteps.isfinite().all():
            raise InvalidRequestError(f"this model's scheduler gives NaN for steps={settings.steps}", "steps")
        if settings.sampler is None:
            return Schedule(scheduler.timesteps.tolist())
        return Schedule.of(scheduler, SAMPLERS[settings.sampler].suits, settings.steps)


def _check_scheduler(family: Any, profile: Profile) -> None:
    """Refuses a scheduler that the pipeline can't call at all, with which every request would fail."""
    if not isinstance(family, Family):
        return
    try:
        with contextlib.suppress(ValueError):  # about these settings, where others may work
            family.scheduler(Settings(profile.family, constants=profile.constants, **profile.defaults))
    except (TypeError, AssertionError) as error:
        name = type(family.pipeline.scheduler).__name__
        raise ConfigError(f"{profile.family} can't run with this model's {name}: {error!r}", "model") from error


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
    if config.lora_backend == "distill":
        adapter = read_adapter(config.lora_path, table=manager.table, max_bytes=config.max_adapter_bytes)
        adapter.check_finite()
        manager.fuse(adapter, config.lora_scale)
    if config.compile:
        manager.compile(options={"emulate_precision_casts": True})  # round where the trainer's eager code does
    return manager

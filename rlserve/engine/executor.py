"""The executor owns a replica's device: the model, its weights, forward passes, and sleep and wake.

The loop, the scheduler and the decoder reach the model only through the public methods of `Executor` and
`FamilyExecutor`. For a replica of several devices, `parallel/leader.py` has subclasses.
"""

import contextlib
import logging
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, TypedDict

import torch
from cachetools import LRUCache
from torch import Tensor

from rlserve import devices
from rlserve.config import ServeConfig
from rlserve.devices import upload, with_library_memory
from rlserve.diffusion.families.base import FROM_IMAGES, Conditioning, Family, autocast, conditioning_shapes
from rlserve.diffusion.loading.identity import base_checksum, describe_kernels
from rlserve.diffusion.loading.offload import drop_frames, drop_tables, place
from rlserve.diffusion.loading.quantised import couples_samples
from rlserve.diffusion.models import denoiser_weight_files
from rlserve.diffusion.plan import Plan, with_defaults
from rlserve.diffusion.samplers import SAMPLERS, Schedule, check_windows
from rlserve.diffusion.settings import Inputs, Profile, Prompt, Settings
from rlserve.engine.compiled import Passes
from rlserve.engine.jobs import Job, OnGroup, RolloutRow, Row, SharedLatent, root_key
from rlserve.errors import ConfigError, InvalidRequestError, RLServeError, SampleError
from rlserve.lora.formats import read_adapter
from rlserve.lora.runtime import LoRARuntime, Stack, whole_parts
from rlserve.weights.replacing import Originals, WeightsKey

_KEPT_LATENT_BYTES = 64 << 20
_ENTRY_BYTES = 4096  # what a cache's entry costs beside its tensors, so that tiny ones can't pile up
_BUSY_WINDOW = 10.0  # seconds
_KEPT_FALLBACKS = 8
log = logging.getLogger("ray.serve")  # the dashboard shows its lines for each replica


class Usage(TypedDict):
    """How much of its device a replica uses."""

    busy_share: float
    device_bytes: int | None
    device_total_bytes: int | None
    weights: str | None


class Executor:
    """What every engine needs, with or without a family. Any thread may call `new_job` and `usage`."""

    def __init__(self, family: Any, config: ServeConfig, device: torch.device, dtype: str) -> None:
        self.family = family
        self.device = device
        self.dtype = dtype
        self.profile = with_defaults(family.profile(), config)
        self.manager = new_manager(family.pipeline, config, device)
        self.manager.replacer.on_progress = self._note_progress
        self.cache = self.manager.cache
        self.counts = Counter(samples=0, forward_passes=0)  # for `status`; other counts appear once they happen
        self.max_batch_size = config.max_batch_size or (1 if couples_samples(family.denoiser) else None)
        self.progressed_at = time.monotonic()  # when a long call last made progress; in the future while it compiles
        self.fallbacks: tuple[str, ...] = ()  # replaced and never changed, so that any thread may read it

        self._config = config
        self._compute = config.model_dump(include={"lora_dtype", "autocast", "deterministic"})
        self._compute |= {"dtype": dtype, "threads": torch.get_num_threads(), "constants": self.profile.constants}
        halves = ("bfloat16", "float16") if dtype == "float32" else ()
        self._stamp = {  # the fields of a batch by which `check_parity` knows this replica
            "base_checksum": self._checksum(dtype),
            "rounded_checksums": {each: self._checksum(each) for each in halves},
            "kernels": describe_kernels(device),
        }
        self._total_bytes = devices.total_bytes(device)
        self._busy = BusyClock()
        self._full_digest: str | None = None  # of the full weights that the denoiser holds
        devices.avoid_cudnn_attention()

    def new_job(self, plan: Plan, stack: Stack, on_group: OnGroup | None) -> Job:
        """Raises if the model can't sample the plan, as when its scheduler refuses the number of steps."""
        settings = Settings(**vars(plan.sampling), lora_scale=stack[-1].scale if stack else 1.0, **self._compute)
        return Job(plan, settings, stack, self._schedule_for(plan, settings), self._stamp, on_group)

    def holds_weights(self, key: WeightsKey) -> bool:
        return key == self.manager.replacer.loaded

    def load_weights(self, stack: Stack) -> float:
        """Gives the denoiser the stack's whole tensors, or the base model's. Returns the seconds that this took."""
        # This isn't timed. It is slow only once, and the scheduler would take that for the time of every swap.
        self.manager.replacer.keep_originals(whole_parts(stack))
        began = time.monotonic()
        self._full_digest = None
        self.manager.replace_tensors(stack)
        self._full_digest = next((weights.digest for weights, _ in stack if weights.full), None)
        return time.monotonic() - began

    def on_fallback(self, reason: str) -> None:
        """Records why the replica runs slower code than its settings ask for, and logs each reason once."""
        if reason not in self.fallbacks:
            log.warning(reason)
            self.fallbacks = (*self.fallbacks, reason)[-_KEPT_FALLBACKS:]

    def note_busy(self, busy: bool) -> None:
        seconds = self._busy.note(busy, time.monotonic())
        self.counts["busy_seconds"] += seconds  # type: ignore[assignment]  # a Counter takes floats too

    def usage(self) -> Usage:
        return Usage(
            busy_share=self._busy.share(time.monotonic()),
            device_bytes=devices.reserved_bytes(self.device),
            device_total_bytes=self._total_bytes,
            weights=self._full_digest,
        )

    def clean_up(self) -> None:
        """Frees what a failed call left on the device."""
        drop_frames(self.family.pipeline)

    def sleep(self) -> None:
        self.manager.offload()
        place(self.family.pipeline, (), devices.HOST)
        if devices.is_accelerator(self.device):
            drop_frames(self.family.pipeline)
            drop_tables(self.family.pipeline)
            devices.release_memory(self.device)

    def wake(self) -> None:
        place(self.family.pipeline, self._config.offload, self.device)

    def close(self) -> None:
        """The engine's thread calls it last."""

    def _checksum(self, dtype: str) -> str:
        return base_checksum(self.family.denoisers if isinstance(self.family, Family) else self.family.denoiser, dtype)

    def _schedule_for(self, plan: Plan, settings: Settings) -> Schedule:
        """The request's timesteps. A pipeline that runs its own loop needs none."""
        return Schedule([])

    def _note_progress(self, excused_seconds: float = 0.0) -> None:
        self.progressed_at = time.monotonic() + excused_seconds


class FamilyExecutor(Executor):
    """Denoises step by step, and caches prompts and shared steps. Any lack of memory raises `OutOfMemoryError`."""

    family: Family

    def __init__(self, family: Family, config: ServeConfig, device: torch.device, dtype: str) -> None:
        super().__init__(family, config, device, dtype)
        check_scheduler(family, self.profile)
        self._passes: Passes | None = None
        if (config.compile or config.deterministic) and config.parallel.ranks == 1:
            self._passes = Passes(self.manager, config, self.counts, self._note_progress, self.on_fallback)
        self._schedule = lru_cache(maxsize=64)(partial(_make_schedule, family))
        self._latent_shape = lru_cache(maxsize=64)(partial(_latent_shape, family))
        self._prompts: LRUCache[Hashable, Conditioning] = LRUCache(config.prompt_cache_bytes, _conditioning_bytes)
        self._prefilled: weakref.WeakValueDictionary[Hashable, _Prefilled] = weakref.WeakValueDictionary()
        self._live_latents: weakref.WeakValueDictionary[Hashable, SharedLatent] = weakref.WeakValueDictionary()
        # This keeps a group's latent alive for those of its samples that arrive later, as requests of their own.
        self._kept_latents: LRUCache[Hashable, SharedLatent] = LRUCache(_KEPT_LATENT_BYTES, _latent_bytes)

    def start(self, row: Row) -> None:
        """Encodes the row's inputs and draws its first latent, unless other rows have done either."""
        with_library_memory(self.device, partial(self._start, row))

    def predict(self, rows: list[Row], may_capture: Callable[[], bool]) -> Tensor:
        """One step's predictions, for rows that the scheduler has batched. `may_capture` can forbid a new graph."""
        predictions = with_library_memory(self.device, partial(self._predict, rows, may_capture))
        self.counts["unguided_rows"] += sum(row.drops_guidance for row in rows)
        return predictions

    def decode(self, rows: list[Row]) -> Tensor:
        """The images or videos of finished rows, which have the same settings. It runs beside `predict`."""
        settings = rows[0].job.settings
        latents = [self.family.complete(row.latent.value, row.conditioning, settings) for row in rows]
        return with_library_memory(self.device, lambda: self.family.decode(torch.cat(latents), settings))

    def denoiser_name(self, row: Row) -> str:
        """Which of the family's denoisers takes a started row's next step."""
        return self.family.denoiser_at(row.timestep, row.job.settings)

    def is_exact(self, row: Row) -> bool:
        """Whether a started row's next step must give the trainer's bits. Only recorded steps are scored again.

        It depends on the row alone, so that a sample doesn't depend on what shares its batch.
        """
        return not self._config.compile or self._config.deterministic or row.records_next_step

    def unpadded_shapes(self, row: Row) -> Hashable:
        """Equal for started rows that can share a pass without any prompt being padded to another's length."""
        return conditioning_shapes(row.conditioning)

    def can_mix(self, row: Row, batch: list[Row]) -> bool:
        """Whether the row's adapters can run in one pass with those of the batch, which has the same whole tensors."""
        if not batch or any(other.job.stack_key == row.job.stack_key for other in batch):
            return True
        members = [weights for each in (row, *batch) for weights, _ in each.job.stack]
        return self.family.mixes_adapters and self.manager.can_mix(members)

    def sleep(self) -> None:
        self._clear_caches()
        if self._passes is not None:
            self._passes.free_graphs()
        super().sleep()

    def _predict(self, rows: list[Row], may_capture: Callable[[], bool]) -> Tensor:
        first, settings = rows[0], rows[0].job.settings
        latents = torch.cat([row.model_input() for row in rows])
        timesteps = upload(torch.tensor([row.timestep for row in rows]), self.device)
        conditioning = [row.conditioning for row in rows]
        self.manager.activate_stacks([row.job.stack for row in rows])
        name = self.denoiser_name(first)
        model = self.family.denoisers[name]
        if self._passes is not None:
            model = self._passes.model(name, model, first.job.stack, self.is_exact(first), latents.numel(), may_capture)
        with autocast(self.device, settings):
            predictions = self.family.predict(model, latents, timesteps, conditioning, settings)
        self.counts.update(forward_passes=1, forward_rows=len(rows))
        return predictions

    def _start(self, row: Row) -> None:
        job, group = row.job, row.sample.group
        if group.id not in job.conditioning:
            job.conditioning[group.id] = self._condition(job, group.inputs)
            sizes = [image.size for image in group.inputs.images]
            job.truncated[group.id] = self.family.truncates(group.inputs.prompt, job.settings, sizes)
        key = group.inputs.key, job.settings, job.stack_key
        prefilled = self._prefilled.get(key) or self._prefilled.setdefault(key, self._prefill(row))
        row.start(self.family, self.device, prefilled)
        if isinstance(row, RolloutRow):
            self._share_latent(row)

    def _condition(self, job: Job, inputs: Inputs) -> Conditioning:
        prompts, encode = (inputs.prompt, inputs.negative_prompt), partial(self._encode, job)
        if not inputs.images:
            return self.family.condition(*prompts, job.settings, encode)

        def with_images() -> Conditioning:
            images = [image.pil() for image in inputs.images]
            return self.family.condition_on_images(*prompts, images, job.settings, encode)

        return self._cached(job, (inputs.key, job.batch_key), with_images)

    def _encode(self, job: Job, prompt: Prompt) -> Conditioning:
        length = job.settings.max_sequence_length
        return self._cached(job, (Inputs(prompt).key, length), partial(self.family.encode, prompt, length))

    def _cached(self, job: Job, inputs: Hashable, encode: Callable[[], Conditioning]) -> Conditioning:
        key = inputs, job.stack_key if job.adapts_text else None
        if (encoded := self._prompts.get(key)) is not None:
            self.counts["prompt_cache_hits"] += 1
            return encoded
        self.counts["prompt_cache_misses"] += 1
        self.manager.activate_stacks([job.stack])
        encoded = encode()
        if broken := [name for name, tensor in encoded.items() if not tensor.isfinite().all()]:
            encoder = "an image encoder" if broken[0].startswith(FROM_IMAGES) else "the text encoder"
            raise SampleError(
                f"{encoder} gave NaN or infinite {broken[0]}; if it overflows in float16, serve the model "
                "with dtype bfloat16 or float32"
            )
        with contextlib.suppress(ValueError):  # it is larger than the cache
            self._prompts[key] = encoded
        return encoded

    def _prefill(self, row: Row) -> "_Prefilled":
        job = row.job
        conditioning = job.conditioning[row.sample.group.id]
        if type(self.family).prefill is Family.prefill:  # it does no work, so no adapter needs to be activated
            return _Prefilled(conditioning)
        self.manager.activate_stacks([job.stack])
        with autocast(self.device, job.settings):
            return _Prefilled(self.family.prefill(self.family.denoiser, conditioning, job.settings))

    def _share_latent(self, row: RolloutRow) -> None:
        """Samples that start from the same noise share a latent, up to and including their first recorded step."""
        job, sample = row.job, row.sample
        key = job.settings, job.stack_key, sample.group.inputs.key, sample.start, sample.group.window[:1]
        # Take the latent of an earlier row of this job, or else one that another job still uses, or else keep our own.
        row.latent = job.meetings.take(root_key(sample), partial(self._live_latents.setdefault, key, row.latent))
        if job.settings.same_noise or sample.start != sample.seed:
            with contextlib.suppress(ValueError):  # it is larger than the cache
                self._kept_latents[key] = row.latent

    def _clear_caches(self) -> None:
        self._prompts.clear()
        self._kept_latents.clear()

    def _schedule_for(self, plan: Plan, settings: Settings) -> Schedule:
        schedule, denoisers = self._schedule(settings), self.family.denoisers
        for timestep in schedule.timesteps:
            if (name := self.family.denoiser_at(timestep, settings)) not in denoisers:
                raise InvalidRequestError(
                    f"timestep {timestep:g} belongs to {name}, which this model lacks; give `sigmas` that stay on the "
                    "other side of its boundary",
                    "steps",
                )
        check_windows(settings, schedule, {sample.group.window for sample in plan.samples})
        for given in {sample.latent.array.shape for sample in plan.samples if sample.latent is not None}:
            if given != (shape := self._latent_shape(settings)):
                raise InvalidRequestError(
                    f"each of latents has the shape {list(given)}; at this size the model's is {list(shape)}", "latents"
                )
        return schedule


class BusyClock:
    """How much of the time the device has had work. The times that it is given are on any one clock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._since: float | None = None  # None while idle
        self._periods: deque[tuple[float, float]] = deque()

    def note(self, busy: bool, now: float) -> float:
        """Notes whether there is work from this moment on. Returns the busy seconds since the last call."""
        with self._lock:
            since, self._since = self._since, now if busy else None
            while self._periods and self._periods[0][1] < now - _BUSY_WINDOW:
                self._periods.popleft()
            if since is None:
                return 0.0
            self._periods.append((since, now))
            return now - since

    def share(self, now: float) -> float:
        """The busy fraction of the last ten seconds."""
        with self._lock:
            periods = [*self._periods, *([] if self._since is None else [(self._since, now)])]
        seconds = sum(max(0.0, end - max(start, now - _BUSY_WINDOW)) for start, end in periods)
        return min(1.0, seconds / _BUSY_WINDOW)


class _Prefilled(Conditioning):
    """A dict that can be referred to weakly, so that it lives only as long as rows use it."""


def check_scheduler(family: Family, profile: Profile) -> None:
    """Refuses a diffusers scheduler that the pipeline can't call at all, with which every request would fail."""
    try:
        with contextlib.suppress(ValueError):  # this refuses only the default settings, and others may work
            family.scheduler(Settings(profile.family, constants=profile.constants, **profile.defaults))
    except (TypeError, AssertionError) as error:
        name = type(family.pipeline.scheduler).__name__
        raise ConfigError(f"{profile.family} can't run with this model's {name}: {error!r}", "model") from error


def _make_schedule(family: Family, settings: Settings) -> Schedule:
    if settings.sigmas is not None:
        scale = family.pipeline.scheduler.config.num_train_timesteps
        return Schedule.of_sigmas(settings.sigmas[: settings.steps], scale, settings.integer_timesteps)
    try:
        scheduler = family.scheduler(settings)
    except RLServeError:
        raise
    except ValueError as error:  # LCM's scheduler, for one, refuses more steps than the model was distilled with
        message = f"this model's scheduler can't take steps={settings.steps}: {error}"
        raise InvalidRequestError(message, "steps") from error
    if not scheduler.timesteps.isfinite().all():
        raise InvalidRequestError(f"this model's scheduler gives NaN for steps={settings.steps}", "steps")
    if settings.sampler is None:
        return Schedule(scheduler.timesteps.tolist())
    return Schedule.of(scheduler, SAMPLERS[settings.sampler].suits, settings.steps)


def _latent_shape(family: Family, settings: Settings) -> tuple[int, ...]:
    return tuple(family.noise(settings, torch.Generator(), torch.float32).shape[1:])


def _conditioning_bytes(conditioning: Conditioning) -> int:
    return _ENTRY_BYTES + sum(tensor.untyped_storage().nbytes() for tensor in conditioning.values())


def _latent_bytes(latent: SharedLatent) -> int:
    return _ENTRY_BYTES + 2 * latent.value.nbytes  # it will also hold the prediction at its first recorded step


def new_manager(pipeline: Any, config: ServeConfig, device: torch.device) -> LoRARuntime:
    manager = LoRARuntime(
        pipeline,
        device,
        dtype=None,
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

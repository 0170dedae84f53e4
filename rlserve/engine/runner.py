"""All that the engine asks of the model itself: schedules, a sample's start, and forward passes."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from functools import lru_cache, partial

import torch

from rlserve.config import ServeConfig
from rlserve.devices import upload
from rlserve.diffusion.families.base import FROM_IMAGES, Conditioning, Family, autocast
from rlserve.diffusion.kernels import conditioning_shapes
from rlserve.diffusion.samplers import SAMPLERS, Schedule
from rlserve.diffusion.settings import Inputs, Profile, Prompt, Settings
from rlserve.engine.compiled.passes import Passes
from rlserve.engine.jobs import Job
from rlserve.engine.reuse import Prefilled, SharedLatents, prompt_cache
from rlserve.engine.rows import RolloutRow, Row
from rlserve.errors import ConfigError, InvalidRequestError, RLServeError, SampleError
from rlserve.lora import DiffusionLoRAManager


class ModelRunner:
    def __init__(
        self, family: Family, manager: DiffusionLoRAManager, passes: Passes, config: ServeConfig, counts: Counter[str]
    ) -> None:
        self._family = family
        self._manager = manager
        self._passes = passes
        self._config = config
        self._counts = counts
        self._prompts = prompt_cache(config.prompt_cache_bytes)
        self._latents = SharedLatents()
        self._prefilled: weakref.WeakValueDictionary[Hashable, Prefilled] = weakref.WeakValueDictionary()
        self.latent_shape = lru_cache(maxsize=64)(self._latent_shape)
        self.schedule = lru_cache(maxsize=64)(self._checked_schedule)

    def start(self, row: Row) -> None:
        """Encodes the row's inputs and draws its first latent, unless other rows have done either."""
        job, group = row.job, row.sample.group
        if group.id not in job.conditioning:
            job.conditioning[group.id] = self._condition(job, group.inputs)
            sizes = [image.size for image in group.inputs.images]
            job.truncated[group.id] = self._family.truncates(group.inputs.prompt, job.settings, sizes)
        key = group.inputs.key, job.settings, job.stack_key
        row.conditioning = self._prefilled.get(key) or self._prefilled.setdefault(key, self._prefill(row))
        row.start(self._family, self._manager.device)
        if isinstance(row, RolloutRow):
            self._latents.join(row)
        row.started = True

    def denoiser_name(self, row: Row) -> str:
        """Which of the family's denoisers takes a started row's next step."""
        return self._family.denoiser_at(row.timestep, row.job.settings)

    def is_exact(self, row: Row) -> bool:
        """Whether a started row's next step must give the trainer's bits. Only recorded steps are scored again.

        It depends on the row alone, so that a sample doesn't depend on what shares its batch.
        """
        return not self._config.compile or self._config.deterministic or row.records_next_step

    def unpadded_shapes(self, row: Row) -> Hashable:
        """Equal for started rows that can share a pass without any prompt being padded to another's length."""
        return conditioning_shapes(row.conditioning)

    def can_mix(self, row: Row, batch: list[Row]) -> bool:
        """Whether the row's adapters can run in one pass with those of the batch, which has the same weights."""
        if not batch or any(other.job.stack_key == row.job.stack_key for other in batch):
            return True
        members = [weights for each in (row, *batch) for weights, _ in each.job.stack]
        return self._family.mixes_adapters and self._manager.mixes and self._manager.can_mix(members)

    def predict(self, rows: list[Row]) -> torch.Tensor:
        """One forward pass, for rows that the scheduler has put together."""
        settings = rows[0].job.settings
        device = self._manager.device
        name = self.denoiser_name(rows[0])
        latents = torch.cat([row.model_input() for row in rows])
        timesteps = upload(torch.tensor([row.timestep for row in rows]), device)
        conditioning = [row.conditioning for row in rows]
        self._manager.activate_stacks([row.job.stack for row in rows])
        denoiser = self._family.denoisers[name]
        model = self._passes.model(name, denoiser, rows[0].job.stack, self.is_exact(rows[0]), latents.numel())
        with autocast(device, settings):
            predictions = self._family.predict(model, latents, timesteps, conditioning, settings)
        self._counts.update(forward_passes=1, forward_rows=len(rows))
        return predictions

    def clear_caches(self) -> None:
        self._prompts.clear()
        self._latents.cache.clear()

    def _condition(self, job: Job, inputs: Inputs) -> Conditioning:
        prompts, encode = (inputs.prompt, inputs.negative_prompt), partial(self._encode, job)
        if not inputs.images:
            return self._family.condition(*prompts, job.settings, encode)

        def with_images() -> Conditioning:
            images = [image.pil() for image in inputs.images]
            return self._family.condition_on_images(*prompts, images, job.settings, encode)

        return self._cached(job, (inputs.key, job.batch_key), with_images)

    def _encode(self, job: Job, prompt: Prompt) -> Conditioning:
        length = job.settings.max_sequence_length
        return self._cached(job, (Inputs(prompt).key, length), partial(self._family.encode, prompt, length))

    def _cached(self, job: Job, inputs: Hashable, encode: Callable[[], Conditioning]) -> Conditioning:
        key = inputs, job.stack_key if job.adapts_text else None
        if (encoded := self._prompts.get(key)) is not None:
            self._counts["prompt_cache_hits"] += 1
            return encoded
        self._counts["prompt_cache_misses"] += 1
        self._manager.activate_stacks([job.stack])
        encoded = encode()
        if broken := [name for name, tensor in encoded.items() if not tensor.isfinite().all()]:
            encoder = "an image encoder" if broken[0].startswith(FROM_IMAGES) else "the text encoder"
            raise SampleError(
                f"{encoder} gave NaN or infinite {broken[0]}; if it overflows in float16, serve the model "
                "with dtype bfloat16 or float32"
            )
        with contextlib.suppress(ValueError):  # larger than the whole cache
            self._prompts[key] = encoded
        return encoded

    def _prefill(self, row: Row) -> Prefilled:
        job = row.job
        conditioning = job.conditioning[row.sample.group.id]
        if type(self._family).prefill is Family.prefill:  # no work, so no adapter needs to be activated
            return Prefilled(conditioning)
        self._manager.activate_stacks([job.stack])
        with autocast(self._manager.device, job.settings):
            return Prefilled(self._family.prefill(self._family.denoiser, conditioning, job.settings))

    def _latent_shape(self, settings: Settings) -> tuple[int, ...]:
        return tuple(self._family.noise(settings, torch.Generator(), torch.float32).shape[1:])

    def _checked_schedule(self, settings: Settings) -> Schedule:
        schedule = self._make_schedule(settings)
        for timestep in schedule.timesteps:
            if (name := self._family.denoiser_at(timestep, settings)) not in self._family.denoisers:
                raise InvalidRequestError(
                    f"timestep {timestep:g} belongs to {name}, which this model lacks; give `sigmas` that stay on the "
                    "other side of its boundary",
                    "steps",
                )
        return schedule

    def _make_schedule(self, settings: Settings) -> Schedule:
        if settings.sigmas is not None:
            scale = self._family.pipeline.scheduler.config.num_train_timesteps
            return Schedule.of_sigmas(settings.sigmas[: settings.steps], scale, settings.integer_timesteps)
        try:
            scheduler = self._family.scheduler(settings)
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


def check_scheduler(family: Family, profile: Profile) -> None:
    """Refuses a scheduler that the pipeline can't call at all, with which every request would fail."""
    try:
        with contextlib.suppress(ValueError):  # about these settings, where others may work
            family.scheduler(Settings(profile.family, constants=profile.constants, **profile.defaults))
    except (TypeError, AssertionError) as error:
        name = type(family.pipeline.scheduler).__name__
        raise ConfigError(f"{profile.family} can't run with this model's {name}: {error!r}", "model") from error

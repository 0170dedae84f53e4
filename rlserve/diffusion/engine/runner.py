"""All that the engine asks of the model itself: schedules, a sample's start, and forward passes."""

import contextlib
from collections import Counter
from functools import lru_cache, partial

import torch

from rlserve.config import ServeConfig
from rlserve.diffusion.engine.jobs import Job
from rlserve.diffusion.engine.reuse import SharedLatents, prompt_cache
from rlserve.diffusion.engine.rows import RolloutRow, Row
from rlserve.diffusion.families.base import Conditioning, Family, autocast, upload
from rlserve.diffusion.samplers import SAMPLERS, Schedule
from rlserve.diffusion.settings import Inputs, Profile, Prompt, Settings
from rlserve.errors import ConfigError, InvalidRequestError, RLServeError, SampleError
from rlserve.lora import DiffusionLoRAManager


class ModelRunner:
    def __init__(
        self, family: Family, manager: DiffusionLoRAManager, config: ServeConfig, counts: Counter[str]
    ) -> None:
        self._family = family
        self._manager = manager
        self._counts = counts
        self._prompts = prompt_cache(config.prompt_cache_bytes)
        self._latents = SharedLatents()
        self.schedule = lru_cache(maxsize=64)(self._make_schedule)

    def start(self, row: Row) -> None:
        """Encodes the row's inputs and draws its first latent, unless other rows have done either."""
        job, group = row.job, row.sample.group
        if group.id not in job.conditioning:
            prompts = group.inputs.prompt, group.inputs.negative_prompt
            job.conditioning[group.id] = self._family.condition(*prompts, job.settings, partial(self._encode, job))
        row.start(self._family, self._manager.device)
        if isinstance(row, RolloutRow):
            self._latents.join(row)
        row.started = True

    def denoiser_name(self, row: Row) -> str:
        """Which of the family's denoisers takes a started row's next step."""
        return self._family.denoiser_at(row.timestep, row.job.settings)

    def can_mix(self, row: Row, batch: list[Row]) -> bool:
        """Whether the row's adapters can run in one pass with those of the batch."""
        if not batch or any(other.job.stack_key == row.job.stack_key for other in batch):
            return True
        adapters = [adapter for each in (row, *batch) for adapter, _ in each.job.stack]
        return self._family.mixes_adapters and self._manager.mixes and self._manager.can_share(adapters)

    def predict(self, rows: list[Row]) -> torch.Tensor:
        """One forward pass, for rows that the scheduler has put together."""
        settings = rows[0].job.settings
        device = self._manager.device
        denoiser = self._family.denoisers[self.denoiser_name(rows[0])]
        latents = torch.cat([row.model_input() for row in rows])
        timesteps = upload(torch.tensor([row.timestep for row in rows]), device)
        conditioning = [row.job.conditioning[row.sample.group.id] for row in rows]
        self._manager.activate_stacks([row.job.stack for row in rows])
        with autocast(device, settings):
            predictions = self._family.predict(denoiser, latents, timesteps, conditioning, settings)
        self._counts.update(forward_passes=1, forward_rows=len(rows))
        return predictions

    def clear_caches(self) -> None:
        self._prompts.clear()
        self._latents.cache.clear()

    def _encode(self, job: Job, prompt: Prompt) -> Conditioning:
        length = job.settings.max_sequence_length
        key = Inputs(prompt).key, length, job.stack_key if job.adapts_text else None
        if (encoded := self._prompts.get(key)) is not None:
            self._counts["prompt_cache_hits"] += 1
            return encoded
        self._counts["prompt_cache_misses"] += 1
        self._manager.activate_stacks([job.stack])
        encoded = self._family.encode(prompt, length)
        if broken := [name for name, tensor in encoded.items() if not tensor.isfinite().all()]:
            raise SampleError(
                f"the text encoder gave NaN or infinite {broken[0]}; if it overflows in float16, serve the model "
                "with dtype bfloat16 or float32"
            )
        with contextlib.suppress(ValueError):  # larger than the whole cache
            self._prompts[key] = encoded
        return encoded

    def _make_schedule(self, settings: Settings) -> Schedule:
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

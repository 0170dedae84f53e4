"""All that the engine asks of the model itself: schedules, a sample's start, and forward passes."""

from __future__ import annotations

import contextlib
from collections import Counter
from functools import lru_cache

import torch

from rlserve.config import ServeConfig
from rlserve.diffusion.engine.reuse import PromptCache, SharedLatents
from rlserve.diffusion.engine.rows import RolloutRow, Row
from rlserve.diffusion.families.base import Family, autocast, upload
from rlserve.diffusion.samplers import SAMPLERS, Schedule
from rlserve.diffusion.settings import Profile, Settings
from rlserve.errors import ConfigError, InvalidRequestError, RLServeError
from rlserve.lora import DiffusionLoRAManager


class ModelRunner:
    def __init__(
        self, family: Family, manager: DiffusionLoRAManager, config: ServeConfig, counts: Counter[str]
    ) -> None:
        self._family = family
        self._manager = manager
        self._counts = counts
        self._prompts = PromptCache(family, manager, config.prompt_cache_bytes, counts)
        self._latents = SharedLatents()
        self.schedule = lru_cache(maxsize=64)(self._make_schedule)

    def start(self, row: Row) -> None:
        """Encodes the row's inputs and draws its first latent, unless other rows have done either."""
        job, group = row.job, row.sample.group
        if group.id not in job.conditioning:
            job.conditioning[group.id] = self._prompts.condition(job, group.inputs)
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
        settings, device = rows[0].job.settings, self._manager.device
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
        self._prompts.cache.clear()
        self._latents.cache.clear()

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

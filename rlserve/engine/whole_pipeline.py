"""The engine for a pipeline without a family: plain images, one at a time, through the pipeline's own loop."""

import copy
from concurrent.futures import CancelledError
from typing import Any

import torch

from rlserve.config import ServeConfig
from rlserve.devices import with_library_memory
from rlserve.diffusion.families.base import autocast
from rlserve.engine.base import ThreadedEngine
from rlserve.errors import ConfigError


class PipelineEngine(ThreadedEngine):
    def __init__(self, family: Any, config: ServeConfig, device: torch.device, dtype: str) -> None:
        if config.deterministic and config.compile:
            raise ConfigError(
                "for a model without a family, compiled kernels round differently: choose deterministic or compile",
                "compile",
            )
        super().__init__(family, config, device, dtype)
        self._unused_scheduler = copy.deepcopy(family.pipeline.scheduler)

    def sleep(self) -> None:
        # The pipeline's loop leaves its timesteps on the device, and a multistep scheduler its last latents.
        vars(self.family.pipeline).update(scheduler=copy.deepcopy(self._unused_scheduler), _current_timestep=None)
        super().sleep()

    def _step(self) -> None:
        row = self._scheduler.next_row()
        self._scheduler.remove(row)
        job, group = row.job, row.sample.group
        denoiser, clock = self.family.denoiser, self._clock
        passes: list[Any] = []  # when the first began, and when the latest ended

        def before_each_pass(*_: object) -> None:
            self._note_progress()
            if job.future.done():
                raise CancelledError
            if not passes:
                passes.append(clock.now())

        def after_each_pass(*_: object) -> None:
            passes[1:] = [clock.now()]

        def generate() -> torch.Tensor:
            return self.family.generate(group.inputs, job.settings, torch.Generator().manual_seed(row.sample.seed))

        with (
            self._guard(job),
            denoiser.register_forward_pre_hook(before_each_pass),
            denoiser.register_forward_hook(after_each_pass),
        ):
            self._load_weights(job)
            self.manager.activate_stacks([job.stack])
            start = clock.now()
            with autocast(self.device, job.settings):
                image = with_library_memory(self.device, generate)
            job.truncated[group.id] = self.family.truncates(group.inputs.prompt, job.settings)
            first, last = passes or (start, clock.now())
            clock.charge("encode", [job], start, first)
            clock.charge("denoise", [job], first, last)
            job.denoised_at = clock.now()
            clock.charge("decode", [job], last, job.denoised_at)
            self._count_sample()
            job.store(row.index, image, torch.empty(1, 0))

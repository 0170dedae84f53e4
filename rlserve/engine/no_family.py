"""The engine and the executor for a pipeline without a family: plain images, one at a time, by its own call."""

import copy
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

import torch

from rlserve.config import ServeConfig
from rlserve.devices import with_library_memory
from rlserve.diffusion.families.base import autocast
from rlserve.diffusion.families.generic import GenericPipeline
from rlserve.engine.executor import Executor
from rlserve.engine.jobs import Row, SharedLatent
from rlserve.engine.loop import Engine
from rlserve.errors import ConfigError


class PipelineEngine(Engine):
    executor: "PipelineExecutor"

    def _step(self) -> None:
        row = self._scheduler.next_row()
        self._scheduler.remove(row)
        job, clock = row.job, self._clock
        passes: list[Any] = []  # when the first began, and when the latest ended

        def before_pass(*_: object) -> None:
            self._note_progress()
            if job.future.done():
                raise CancelledError
            if not passes:
                passes.append(clock.now())

        def after_pass(*_: object) -> None:
            passes[1:] = [clock.now()]

        with self._guard(job):
            self._load_weights(job)
            start = clock.now()
            image = self.executor.generate(row, before_pass, after_pass)
            first, last = passes or (start, clock.now())
            clock.charge("encode", [job], start, first)
            clock.charge("denoise", [job], first, last)
            job.denoised_at = clock.now()
            clock.charge("decode", [job], last, job.denoised_at)
            self._count_sample()
            job.store(row.index, image, SharedLatent(torch.empty(1, 0)))


class PipelineExecutor(Executor):
    family: GenericPipeline

    def __init__(self, family: GenericPipeline, config: ServeConfig, device: torch.device, dtype: str) -> None:
        if config.deterministic and config.compile:
            raise ConfigError(
                "for a model without a family, compiled kernels round differently: choose deterministic or compile",
                "compile",
            )
        super().__init__(family, config, device, dtype)
        self.max_batch_size = 1
        self._unused_scheduler = copy.deepcopy(family.pipeline.scheduler)

    def generate(self, row: Row, before_pass: Callable[..., None], after_pass: Callable[..., None]) -> torch.Tensor:
        """The row's image. The two functions are called around each forward pass of the denoiser."""
        job, group, denoiser = row.job, row.sample.group, self.family.denoiser

        def attempt() -> torch.Tensor:
            return self.family.generate(group.inputs, job.settings, torch.Generator().manual_seed(row.sample.seed))

        with denoiser.register_forward_pre_hook(before_pass), denoiser.register_forward_hook(after_pass):
            self.manager.activate_stacks([job.stack])
            with autocast(self.device, job.settings):
                image = with_library_memory(self.device, attempt)
        job.truncated[group.id] = self.family.truncates(group.inputs.prompt, job.settings)
        return image

    def sleep(self) -> None:
        # The pipeline's loop leaves its timesteps on the device, and a multistep scheduler its last latents.
        vars(self.family.pipeline).update(scheduler=copy.deepcopy(self._unused_scheduler), _current_timestep=None)
        super().sleep()

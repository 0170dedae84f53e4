"""The engine for a pipeline without a family: plain images, one at a time, through the pipeline's own loop."""

from concurrent.futures import CancelledError
from typing import Any

import torch

from rlserve.config import ServeConfig
from rlserve.diffusion.engine.base import ThreadedEngine
from rlserve.diffusion.families.base import autocast
from rlserve.errors import ConfigError


class PipelineEngine(ThreadedEngine):
    def __init__(self, family: Any, config: ServeConfig, device: torch.device, dtype: str) -> None:
        if config.deterministic and config.compile:
            raise ConfigError(
                "for a model without a family, compiled kernels round differently: choose deterministic or compile",
                "compile",
            )
        super().__init__(family, config, device, dtype)

    def _step(self) -> None:
        row = self._scheduler.next_rows()[0]
        self._scheduler.remove(row)
        job = row.job

        def before_each_pass(*_: object) -> None:
            self._note_progress()
            if job.future.done():
                raise CancelledError

        with self._guard(job), self.family.denoiser.register_forward_pre_hook(before_each_pass):
            self.manager.activate_stacks([job.stack])
            generator = torch.Generator().manual_seed(row.sample.seed)
            with autocast(self.device, job.settings):
                image = self.family.generate(row.sample.group.inputs, job.settings, generator)
            self._count_sample()
            job.store(row.index, image, torch.empty(1, 0))

"""One sample on its way through the engine: what it shows the model, and what it does with the prediction."""

import inspect
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rlserve.diffusion.engine.jobs import Job
from rlserve.diffusion.families.base import Family, upload
from rlserve.diffusion.samplers import SAMPLERS
from rlserve.errors import SampleError


@dataclass(eq=False)
class SharedLatent:
    """A latent and how far it has come. Rows that share one share its forward passes."""

    value: Tensor  # [1, ...]
    step: int = 0
    # Set where the rows part: the prediction at the first stochastic step, from which each row draws its own.
    prediction: Tensor | None = None
    # A sum for each step, finite if that step was. Read at the end, so that no step waits for the device.
    sums: list[Tensor] = field(default_factory=list)

    def move(self, latent: Tensor, prediction: Tensor) -> None:
        self.value = latent
        self.step += 1
        self.sums.append(prediction.sum(dtype=torch.float32) + latent.sum(dtype=torch.float32))


class Row(ABC):
    latent: SharedLatent  # once started

    def __init__(self, job: Job, index: int) -> None:
        self.job = job
        self.index = index
        self.sample = job.plan.samples[index]
        self.batch_key = job.batch_key, self.sample.group.inputs.batch_key()  # equal for the rows of a forward pass
        self.started = False
        self.states: list[Tensor] = []
        self.log_probs: list[Tensor] = []
        self.means: list[Tensor] = []

    @abstractmethod
    def start(self, family: Family, device: torch.device) -> None:
        """Draws the initial latent. Only rows in or near a batch hold memory."""

    @property
    def timestep(self) -> float:
        return self.job.schedule.timesteps[self.latent.step]

    def model_input(self) -> Tensor:
        return self.latent.value

    @abstractmethod
    def advance(self, prediction: Tensor) -> None: ...

    def catch_up(self) -> None:  # noqa: B027
        """Takes any step whose forward pass another row has already paid for."""

    @property
    def done(self) -> bool:
        return self.latent.step == len(self.job.schedule.timesteps)

    def check_finite(self) -> None:
        finite = torch.stack(self.latent.sums).isfinite().tolist()
        if not all(finite):
            raise SampleError(
                f"the sample with seed {self.sample.seed} turned NaN or infinite at step {finite.index(False)}"
            )
        if self.log_probs and not torch.stack(self.log_probs).isfinite().all():
            raise SampleError(f"the sample with seed {self.sample.seed} has a log-prob that is NaN or infinite")


class ImageRow(Row):
    """Steps with its own copy of the model's scheduler, as the pipeline would for this one prompt and seed."""

    def start(self, family: Family, device: torch.device) -> None:
        settings, generator = self.job.settings, torch.Generator().manual_seed(self.sample.seed)
        self.scheduler = family.scheduler(settings)
        if type(self.scheduler).__name__.startswith("FlowMatch"):
            # A pipeline has these on the device, where they are rounded to the prediction's dtype before a product.
            self.scheduler.sigmas = upload(self.scheduler.sigmas, device)
        if getattr(self.scheduler, "noise_sampler_seed", 0) is None:
            self.scheduler.noise_sampler_seed = self.sample.seed  # DPMSolverSDE takes no generator
        options: dict[str, Any] = {"generator": generator, **family.step_options}
        taken = inspect.signature(self.scheduler.step).parameters
        self.extra = {name: value for name, value in options.items() if name in taken}
        latent = upload(family.noise(settings, generator, getattr(torch, settings.dtype)), device)
        self.latent = SharedLatent(latent * getattr(self.scheduler, "init_noise_sigma", 1))

    def model_input(self) -> Tensor:
        if hasattr(self.scheduler, "scale_model_input"):
            return self.scheduler.scale_model_input(self.latent.value, self.scheduler.timesteps[self.latent.step])
        return self.latent.value

    def advance(self, prediction: Tensor) -> None:
        timestep = self.scheduler.timesteps[self.latent.step]
        latent = self.scheduler.step(prediction, timestep, self.latent.value, return_dict=False, **self.extra)[0]
        self.latent.move(latent, prediction)


class RolloutRow(Row):
    """Steps with one of our samplers, in fp32, and records the steps of its window."""

    def __init__(self, job: Job, index: int) -> None:
        super().__init__(job, index)
        assert job.settings.sampler is not None
        self.sampler = SAMPLERS[job.settings.sampler]
        self.window = self.sample.group.window

    def start(self, family: Family, device: torch.device) -> None:
        # The sample's generator always spends its first draw on an initial latent, even if it starts from a shared
        # one: so a seed means the same step noise either way, and never repeats another sample's initial latent.
        self.generator = torch.Generator().manual_seed(self.sample.seed)
        latent = family.noise(self.job.settings, self.generator, torch.float32)
        if self.sample.noise_seed != self.sample.seed:
            shared = torch.Generator().manual_seed(self.sample.noise_seed)
            latent = family.noise(self.job.settings, shared, torch.float32)
        self.latent = SharedLatent(upload(latent, device))

    def advance(self, prediction: Tensor) -> None:
        if self.window and self.latent.step == self.window[0]:
            self.latent.prediction = prediction.to(torch.float32, copy=True)
            self.catch_up()
        else:
            self._step(prediction.float())

    def catch_up(self) -> None:
        if (prediction := self.latent.prediction) is not None:
            self.latent = SharedLatent(self.latent.value, self.latent.step, sums=list(self.latent.sums))
            self._step(prediction)

    def _step(self, prediction: Tensor) -> None:
        latent, step = self.latent.value, self.latent.step
        recorded = step in self.window
        level = self.job.settings.noise_level if recorded else 0.0
        gaussian = self.sampler.step(latent, prediction, self.job.schedule, step, level)
        following = gaussian.mean
        if recorded:
            noise = upload(torch.randn(latent.shape, generator=self.generator), latent.device)
            following = gaussian.mean + gaussian.std * noise
            self.states += [following] if step - 1 in self.window else [latent, following]
            self.log_probs.append(self.sampler.log_prob(following, gaussian))
            if self.job.plan.means:
                self.means.append(gaussian.mean)
        self.latent.move(following, prediction)

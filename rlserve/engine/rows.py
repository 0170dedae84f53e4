"""One sample on its way through the engine: what it shows the model, and what it does with the prediction."""

import inspect
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlserve.devices import upload
from rlserve.diffusion.families.base import Conditioning, Family
from rlserve.diffusion.samplers import SAMPLERS
from rlserve.engine.jobs import Job, edge_key
from rlserve.engine.latents import SharedLatent
from rlserve.errors import SampleError


class Row(ABC):
    # Once started:
    latent: SharedLatent
    conditioning: Conditioning  # as `Family.predict` gets it

    def __init__(self, job: Job, index: int) -> None:
        self.job = job
        self.index = index
        self.sample = job.plan.samples[index]
        self.batch_key = job.batch_key, self.sample.group.inputs.batch_key()  # equal for the rows of a forward pass
        self.started = False

    @abstractmethod
    def start(self, family: Family, device: torch.device) -> None:
        """Draws the initial latent. Only rows in or near a batch hold memory."""

    @property
    def timestep(self) -> float:
        return self.job.schedule.timesteps[self.latent.step]

    @property
    def records_next_step(self) -> bool:
        return self.latent.step in self.sample.group.window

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
        if self.latent.log_probs and not torch.stack(self.latent.log_probs).isfinite().all():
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
        self._generator = torch.Generator()
        self._drawn: tuple[int, int] | None = None  # the generator's seed, and its draws since

    def start(self, family: Family, device: torch.device) -> None:
        self._noise = partial(family.noise, self.job.settings, self._generator, torch.float32)
        if self.sample.latent is not None:
            latent = torch.tensor(self.sample.latent.array)[None]
        else:
            self._generator.manual_seed(self.sample.noise_seed)
            latent = self._noise()
            self._drawn = self.sample.noise_seed, 0
        self.latent = SharedLatent(upload(latent, device))

    def advance(self, prediction: Tensor) -> None:
        if self.records_next_step:
            self.latent.prediction = prediction.to(torch.float32, copy=True)
            self.catch_up()
        else:
            latent = self.latent
            gaussian = self.sampler.step(latent.value, prediction.float(), self.job.schedule, latent.step, 0.0)
            latent.move(gaussian.mean, prediction)

    def catch_up(self) -> None:
        while self.latent.prediction is not None:
            depth = len(self.latent.log_probs)
            if self.sample.edge_seeds:
                self.latent = self.job.meetings.take(edge_key(self.sample, depth), self._draw_child)
            else:
                self.latent = self._draw_child()

    def _draw_child(self) -> SharedLatent:
        parent = self.latent
        assert parent.prediction is not None
        level = self.job.settings.noise_level
        gaussian = self.sampler.step(parent.value, parent.prediction, self.job.schedule, parent.step, level)
        following = gaussian.mean + gaussian.std * upload(self._step_noise(len(parent.log_probs)), parent.value.device)
        child = parent.child()
        child.states += (following,) if parent.step - 1 in self.window else (parent.value, following)
        child.log_probs += (self.sampler.log_prob(following, gaussian),)
        if self.job.plan.means:
            child.means += (gaussian.mean,)
        child.move(following, parent.prediction)
        return child

    def _step_noise(self, depth: int) -> Tensor:
        """The noise of a recorded step is its seed's next draw, after an initial latent and those of earlier steps.

        A seed spends that first draw even if its sample starts elsewhere. So it means the same step noise either
        way, and never repeats another sample's initial latent.
        """
        seed = self.sample.edge_seeds[depth] if self.sample.edge_seeds else self.sample.seed
        draw = partial(torch.randn, self.latent.value.shape, generator=self._generator)
        if self._drawn != (seed, depth):
            self._generator.manual_seed(seed)
            self._noise()
            for _ in range(depth):
                draw()
        self._drawn = seed, depth + 1
        return draw()

"""What DiffusionNFT, AWM and DPO share: they add fresh noise to a final latent, and need no recorded steps."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

import rlserve
from rlserve.diffusion.settings import fingerprint
from rlserve.training.algorithms.base import Algorithm, Loss, sample_mean, with_penalty
from rlserve.training.averages import MovingAverage


class Noised(NamedTuple):
    clean: Tensor  # [N, ...]
    noise: Tensor  # [N, ...]
    sigma: Tensor  # [N, 1, ...]: the noise level, from 0 to 1

    @property
    def latents(self) -> Tensor:
        return (1 - self.sigma) * self.clean + self.sigma * self.noise

    def error(self, prediction: Tensor) -> Tensor:
        """[N]: the flow-matching loss, which is the mean squared distance from the true velocity."""
        return sample_mean((prediction - (self.noise - self.clean)).square())


def generator_for(purpose: str, seed: int, j: int) -> torch.Generator:
    """Draws depend on the sample's seed alone, so ranks, micro-batches and restarts don't change them."""
    return torch.Generator().manual_seed(int(fingerprint(purpose, seed, j)[:8], 16))


def add_noise(clean: Tensor, sigmas: Tensor, seeds: Sequence[int], j: int) -> Noised:
    noise = torch.stack([torch.randn(clean.shape[1:], generator=generator_for("noise", seed, j)) for seed in seeds])
    return Noised(clean, noise.to(clean.device), sigmas.to(clean.device).view(-1, *[1] * (clean.ndim - 1)))


class ForwardAlgorithm(Algorithm):
    rollout_options: ClassVar[Mapping[str, Any]] = {"window": []}

    def steps(self, batch: rlserve.Batch) -> Sequence[int]:
        return self.settings.noise_steps or range(batch.settings.steps)

    def noised(self, batch: rlserve.Batch, j: int) -> Noised:
        """The final latents, at the noise level of the j-th denoising step."""
        assert batch.sigmas is not None
        return add_noise(batch.final_latents, batch.sigmas[j].expand(len(batch)), batch.seeds.tolist(), j)

    def predict(self, batch: rlserve.Batch, noised: Noised) -> Tensor:
        assert batch.schedule.sigmas is not None
        scale = batch.schedule.timesteps[0] / batch.schedule.sigmas[0]
        # Wan's timesteps are rounded down, so its first is 999 on a scale of 1,000.
        timesteps = noised.sigma.flatten() * (round(scale, -1) if scale > 100 else scale)
        guidance = self.settings.guidance_scale
        return rlserve.predict(self.model, batch, noised.latents, timesteps, guidance_scale=guidance)

    def predict_frozen(self, average: MovingAverage | None, batch: rlserve.Batch, noised: Noised) -> Tensor:
        """Without gradients, by an average of the trained weights, or by the base model for None."""
        with torch.no_grad(), average.applied() if average else self.reference():
            return self.predict(batch, noised)

    def with_kl(self, loss: Loss, prediction: Tensor, batch: rlserve.Batch, noised: Noised) -> Loss:
        """These papers call the squared distance to the base model's prediction the KL."""
        if not self.settings.kl:
            return loss
        distance = sample_mean((prediction - self.predict_frozen(None, batch, noised)).square())
        return with_penalty(loss, "kl", self.settings.kl, distance)

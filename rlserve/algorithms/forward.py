"""What DiffusionNFT, AWM and DPO share: they add fresh noise to a final latent, and need no recorded steps."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

import rlserve
from rlserve.algorithms.base import WEIGHTED_LOSS_SETTINGS, Algorithm, Loss, sample_mean, with_penalty
from rlserve.diffusion.settings import fingerprint
from rlserve.training.config import TrainConfig
from rlserve.training.weight_copies import MovingAverage


class Noised(NamedTuple):
    clean: Tensor  # [N, ...]: the latents without noise
    noise: Tensor  # [N, ...]: standard normal values
    sigma: Tensor  # [N, 1, ...]: the noise level, from 0 to 1

    @property
    def latents(self) -> Tensor:
        """[N, ...]: the mixture of the two, which the model is given."""
        return (1 - self.sigma) * self.clean + self.sigma * self.noise

    def error(self, prediction: Tensor) -> Tensor:
        """[N]: the flow-matching loss, which is the mean squared distance from the true velocity."""
        return sample_mean((prediction - (self.noise - self.clean)).square())


def generator_for(purpose: str, seed: int, j: int) -> torch.Generator:
    """A generator whose draws depend on these three alone, so ranks, micro-batches and restarts don't change them."""
    return torch.Generator().manual_seed(int(fingerprint(purpose, seed, j)[:8], 16))


def add_noise(clean: Tensor, sigmas: Tensor, seeds: Sequence[int], j: int) -> Noised:
    """The clean latents at a noise level of your choice for each sample. Its seed and `j` decide a sample's noise."""
    noise = torch.stack([torch.randn(clean.shape[1:], generator=generator_for("noise", seed, j)) for seed in seeds])
    return Noised(clean, noise.to(clean.device), sigmas.to(clean.device).view(-1, *[1] * (clean.ndim - 1)))


def _timesteps(batch: rlserve.Batch, noised: Noised) -> Tensor:
    assert batch.schedule.sigmas is not None
    scale = batch.schedule.timesteps[0] / batch.schedule.sigmas[0]
    # Wan's timesteps are rounded down, so its first is 999 on a scale of 1,000.
    return noised.sigma.flatten() * (round(scale, -1) if scale > 100 else scale)


class ForwardAlgorithm(Algorithm):
    reads: ClassVar[tuple[str, ...]] = (*WEIGHTED_LOSS_SETTINGS, "update.noise_steps", "update.guidance_scale")

    @classmethod
    def rollout_options(cls, config: TrainConfig, step: int) -> dict[str, Any]:
        return {"window": []}

    @classmethod
    def check(cls, config: TrainConfig) -> None:
        if config.rollout.same_noise:
            raise ValueError(f"rollout.same_noise: {config.algorithm} adds no noise, so a group would be all one image")
        steps = config.update.noise_steps or ()
        if len(set(steps)) < len(steps) or max(steps, default=0) >= config.rollout.steps:
            raise ValueError(f"update.noise_steps must name distinct steps from 0 to {config.rollout.steps - 1}")

    @classmethod
    def trained_steps(cls, config: TrainConfig) -> Sequence[int]:
        return config.update.noise_steps or range(config.rollout.steps)

    def steps(self, batch: rlserve.Batch) -> Sequence[int]:
        return self.settings.noise_steps or range(batch.settings.steps)

    def noised(self, batch: rlserve.Batch, j: int) -> Noised:
        """The final latents, at the noise level of the j-th denoising step."""
        assert batch.sigmas is not None
        return add_noise(batch.final_latents, batch.sigmas[j].expand(len(batch)), batch.seeds.tolist(), j)

    def timesteps(self, batch: rlserve.Batch, j: int) -> Tensor:
        return _timesteps(batch, self.noised(batch, j))

    def predict(self, batch: rlserve.Batch, noised: Noised) -> Tensor:
        """The trained model's velocity for the noised latents."""
        guidance = self.settings.guidance_scale
        return rlserve.predict(self.model, batch, noised.latents, _timesteps(batch, noised), guidance_scale=guidance)

    def predict_frozen(self, average: MovingAverage | None, batch: rlserve.Batch, noised: Noised) -> Tensor:
        """Predicts without gradients, with the weights of `average`. None stands for the base model."""
        with torch.no_grad(), average.applied() if average else self.reference():
            return self.predict(batch, noised)

    def with_kl(self, loss: Loss, prediction: Tensor, batch: rlserve.Batch, noised: Noised) -> Loss:
        """Adds the squared distance to the base model's prediction, which NFT and AWM call the KL, to a loss."""
        if not self.settings.kl:
            return loss
        distance = sample_mean((prediction - self.predict_frozen(None, batch, noised)).square())
        return with_penalty(loss, "kl", self.settings.kl, distance)

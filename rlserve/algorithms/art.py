"""DiffusionART: at every state of a noiseless rollout, move the velocity towards the group's better final latents."""

import math
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

import rlserve
from rlserve.algorithms.base import Algorithm, Loss, sample_mean
from rlserve.config import Strict
from rlserve.training.config import TrainConfig


class ArtSettings(Strict):
    max_drift: float = Field(default=1e-5, gt=0)
    """A state that has drifted this far from the rollout's velocity has no loss, if the loss would move it further."""


class Art(Algorithm):
    section_name, section_class = "art", ArtSettings
    section: ArtSettings
    reads = ("rollout.window", "rollout.window_schedule", "update.step_fraction")
    update_defaults: ClassVar = {"minibatches": 2}

    @classmethod
    def check(cls, config: TrainConfig) -> None:
        if config.rollout.same_noise:
            raise ValueError("rollout.same_noise: art adds no noise, so a group would be all one image")

    @classmethod
    def rollout_options(cls, config: TrainConfig, step: int) -> dict[str, Any]:
        return {"noise_level": 0.0}

    def prepare(self, batch: rlserve.Batch, advantages: Tensor) -> rlserve.Batch:
        directions = group_directions(batch.final_latents.unflatten(0, advantages.shape), advantages)
        return batch.with_extras(direction=directions.repeat_interleave(advantages.shape[1], dim=0))

    def examples(self, advantages: Tensor, generator: torch.Generator) -> Tensor:
        """The groups take turns, so each minibatch has an equal part of every group."""
        return torch.arange(advantages.numel()).view(advantages.shape).T.reshape(-1, 1)

    def idle(self, advantages: Tensor) -> Tensor:
        return (advantages == 0).all(dim=1, keepdim=True)

    def loss(self, batch: rlserve.Batch, j: int, advantages: Tensor) -> Loss:
        assert batch.sigmas is not None
        latents, following = batch.transition(j)
        t, next_t = batch.sigmas[batch.step_indices[:, j]], batch.sigmas[batch.step_indices[:, j] + 1]
        # A noiseless step is an Euler step, so its two ends give the rollout's velocity without a forward pass.
        old = (following - latents) / (next_t - t).view(-1, *[1] * (latents.ndim - 1))
        prediction = rlserve.predict(self.model, batch, latents, batch.timesteps[:, j])
        return art_loss(prediction, old, batch.extras["direction"], t, t - next_t, self.section.max_drift)


def group_directions(final_latents: Tensor, advantages: Tensor) -> Tensor:
    """[groups, n, ...] to [groups, ...]: the covariance of reward and final latent, scaled to an RMS of 1, or 0."""
    centred = (final_latents - final_latents.mean(dim=1, keepdim=True)).flatten(2)
    covariance = torch.einsum("gn,gnd->gd", advantages, centred)
    return (functional.normalize(covariance) * math.sqrt(centred.shape[2])).view_as(final_latents[:, 0])


def art_loss(prediction: Tensor, old: Tensor, direction: Tensor, t: Tensor, length: Tensor, max_drift: float) -> Loss:
    """`t` is each state's noise level, and `length` how far its step lowers that."""
    residual = old - direction - prediction  # the velocity points away from the final latent, hence the first minus
    moved = prediction.detach() - old
    # The drift is the KL between two of Flow-GRPO's steps at noise level 0.8. The paper has its own form for t = 1.
    a2 = 0.8**2
    scale = torch.where(t >= 1 - 1e-5, length**2, length * (1 + a2 / 2) ** 2 * (1 - t) / t) / (2 * a2)
    drift = scale * sample_mean(moved.square())
    masked = (drift >= max_drift) & (sample_mean(moved * residual) > 0)
    kept = direction.flatten(1).any(dim=1) & ~masked  # a group of equal rewards has no direction
    return Loss(t * sample_mean(residual.square()) * kept, {"drift": drift, "masked_fraction": masked.float()})

"""DiffusionNFT: move from the old adapter's prediction towards good samples, and away from bad ones.

The old adapter does the sampling, and follows the trained one as a moving average.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import Field
from torch import Tensor

import rlserve
from rlserve.algorithms.base import Loss, sample_mean
from rlserve.algorithms.forward import ForwardAlgorithm, Noised
from rlserve.config import Strict


class NftSettings(Strict):
    beta: float = Field(default=1.0, gt=0)
    """How far the positive and negative predictions lie from the old one, in units of the trained one's distance."""
    decay_rate: float = Field(default=0.001, ge=0)
    """The old adapter's decay grows by this with each optimiser step."""
    decay_delay: int = Field(default=0, ge=0)
    """Optimiser steps before the decay starts to grow from 0."""
    max_decay: float = Field(default=0.5, ge=0, lt=1, description="The limit of the old adapter's decay.")


class Nft(ForwardAlgorithm):
    section_name, section_class = "nft", NftSettings
    section: NftSettings
    reads = (*ForwardAlgorithm.reads, "update.kl")
    samples_from_old = True

    def loss(self, batch: rlserve.Batch, j: int, advantages: Tensor) -> Loss:
        noised = self.noised(batch, j)
        old = self.predict_frozen(self.averages["old"], batch, noised)
        prediction = self.predict(batch, noised)
        values = nft_loss(prediction, old, noised, advantages, self.section.beta, self.settings.max_advantage)
        loss = Loss(values, {"old_distance": sample_mean((prediction - old).square())})
        return self.with_kl(loss, prediction, batch, noised)

    def after_update(self, step: int, metrics: Mapping[str, Any]) -> None:
        growing_for = max(step * self.settings.minibatches - self.section.decay_delay, 0)
        self.averages["old"].update(min(growing_for * self.section.decay_rate, self.section.max_decay))


def nft_loss(
    prediction: Tensor, old: Tensor, noised: Noised, advantages: Tensor, beta: float, max_advantage: float
) -> Tensor:
    def distance(velocity: Tensor) -> Tensor:
        error = noised.latents - noised.sigma * velocity - noised.clean
        return sample_mean(error.square()) / sample_mean(error.detach().abs()).clamp(min=1e-5)

    good = 0.5 + advantages / (2 * max_advantage)  # from 0 to 1, since advantages are clipped
    change = beta * (prediction - old)
    return (good * distance(old + change) + (1 - good) * distance(old - change)) * (max_advantage / beta)

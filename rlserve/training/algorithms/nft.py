"""DiffusionNFT: move from the old adapter's prediction towards good samples, and away from bad ones.

The old adapter does the sampling, and follows the trained one as a moving average.
"""

from typing import Any

from torch import Tensor

import rlserve
from rlserve.training.algorithms.base import Loss, sample_mean
from rlserve.training.algorithms.forward import ForwardAlgorithm, Noised
from rlserve.training.averages import MovingAverage
from rlserve.training.config import TrainConfig


class Nft(ForwardAlgorithm):
    def __init__(self, config: TrainConfig, model: Any) -> None:
        super().__init__(config, model)
        assert config.nft is not None
        self.nft = config.nft

    @classmethod
    def keeps_old(cls, config: TrainConfig) -> bool:
        return True

    @property
    def sampling_average(self) -> MovingAverage:
        return self.averages["old"]

    def loss(self, batch: rlserve.Batch, j: int, advantages: Tensor) -> Loss:
        noised = self.noised(batch, j)
        old = self.predict_frozen(self.averages["old"], batch, noised)
        prediction = self.predict(batch, noised)
        values = nft_loss(prediction, old, noised, advantages, self.nft.beta, self.settings.max_advantage)
        loss = Loss(values, {"old_distance": sample_mean((prediction - old).square())})
        return self.with_kl(loss, prediction, batch, noised)

    def after_update(self, step: int) -> None:
        super().after_update(step)
        growing_for = max(step * self.settings.minibatches - self.nft.decay_delay, 0)
        self.averages["old"].update(min(growing_for * self.nft.decay_rate, self.nft.max_decay))


def nft_loss(
    prediction: Tensor, old: Tensor, noised: Noised, advantages: Tensor, beta: float, max_advantage: float
) -> Tensor:
    def distance(velocity: Tensor) -> Tensor:
        error = noised.latents - noised.sigma * velocity - noised.clean
        return sample_mean(error.square()) / sample_mean(error.detach().abs()).clamp(min=1e-5)

    good = 0.5 + advantages / (2 * max_advantage)  # from 0 to 1, since advantages are clipped
    change = beta * (prediction - old)
    return (good * distance(old + change) + (1 - good) * distance(old - change)) * (max_advantage / beta)

"""Advantage Weighted Matching: PPO's loss, with minus the flow-matching error in place of a log-prob."""

from typing import Any

from torch import Tensor

import rlserve
from rlserve.training.algorithms.base import Loss, clipped_loss, sample_mean, with_penalty
from rlserve.training.algorithms.forward import ForwardAlgorithm, Noised
from rlserve.training.config import TrainConfig

_POWER = 0.25  # of the generalised Huber loss
_EPSILON = 1e-10  # keeps a root's gradient finite at 0


class Awm(ForwardAlgorithm):
    def __init__(self, config: TrainConfig, model: Any) -> None:
        super().__init__(config, model)
        assert config.awm is not None
        self.awm = config.awm

    @classmethod
    def keeps_old(cls, config: TrainConfig) -> bool:
        """The weights that sampled. With one optimiser step for each rollout they are the trained ones."""
        return config.update.minibatches > 1

    def loss(self, batch: rlserve.Batch, j: int, advantages: Tensor) -> Loss:
        noised = self.noised(batch, j)
        prediction = self.predict(batch, noised)
        old = self.predict_frozen(self.averages["old"], batch, noised) if "old" in self.averages else prediction
        loss = awm_loss(prediction, old.detach(), noised, advantages, self.awm.weighting, self.settings.clip_range)
        if self.awm.ema_kl:
            distance = sample_mean((prediction - self.predict_frozen(self.averages["ema"], batch, noised)).square())
            loss = with_penalty(loss, "ema_kl", self.awm.ema_kl, distance)
        return self.with_kl(loss, prediction, batch, noised)

    def after_update(self, step: int) -> None:
        super().after_update(step)
        if "old" in self.averages:
            self.averages["old"].update(decay=0)


def awm_loss(
    prediction: Tensor, old: Tensor, noised: Noised, advantages: Tensor, weighting: str, clip_range: float
) -> Loss:
    # In double precision, since the ratio comes from a small difference of two errors.
    log_ratio = _log_prob(prediction.double(), noised, weighting) - _log_prob(old.double(), noised, weighting)
    return clipped_loss(log_ratio.float().exp(), advantages, clip_range)


def _log_prob(prediction: Tensor, noised: Noised, weighting: str) -> Tensor:
    error = noised.error(prediction)
    t = noised.sigma.flatten()
    if weighting == "huber":
        return -t * (error + _EPSILON).sqrt()
    if weighting == "ghuber":
        return -t * (error + _EPSILON) ** _POWER / _POWER
    return -error * t ** {"uniform": 0, "t": 1, "t2": 2}[weighting]

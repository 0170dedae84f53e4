"""Advantage Weighted Matching: PPO's loss, with minus the flow-matching error in place of a log-prob."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field
from torch import Tensor

import rlserve
from rlserve.algorithms.base import Loss, clipped_loss, sample_mean, with_penalty
from rlserve.algorithms.forward import ForwardAlgorithm, Noised
from rlserve.config import Strict
from rlserve.training.config import TrainConfig

_POWER = 0.25  # of the generalised Huber loss
_EPSILON = 1e-10  # keeps a root's gradient finite at 0


class AwmSettings(Strict):
    weighting: Literal["uniform", "t", "t2", "huber", "ghuber"] = "uniform"
    """How the flow-matching error at noise level t becomes a log-prob."""
    ema_kl: float = Field(default=0.0, ge=0)
    """The weight of the squared distance to the EMA's prediction."""


class Awm(ForwardAlgorithm):
    section_name, section_class = "awm", AwmSettings
    section: AwmSettings
    reads = (*ForwardAlgorithm.reads, "update.clip_range", "update.kl")
    # Its ratio has another scale than GRPO's, so it needs another clip range.
    update_defaults: ClassVar = {"clip_range": 1.0}  # as in its published recipe

    @classmethod
    def check(cls, config: TrainConfig) -> None:
        super().check(config)
        if config.algorithm_section.ema_kl and config.ema is None:
            raise ValueError("awm.ema_kl needs an EMA: set ema.decay")
        if config.rollout.staleness:
            raise ValueError("rollout.staleness: awm's ratio needs the weights that sampled, so it can't sample ahead")

    @classmethod
    def keeps_old(cls, config: TrainConfig) -> bool:
        """The ratio needs the weights that sampled. With one minibatch, the trained weights still are those."""
        return config.update.minibatches > 1

    def idle(self, advantages: Tensor) -> Tensor | None:
        return None if self.settings.kl or self.section.ema_kl else advantages == 0

    def loss(self, batch: rlserve.Batch, j: int, advantages: Tensor) -> Loss:
        noised = self.noised(batch, j)
        prediction = self.predict(batch, noised)
        old = self.predict_frozen(self.averages["old"], batch, noised) if "old" in self.averages else prediction
        loss = awm_loss(prediction, old.detach(), noised, advantages, self.section.weighting, self.settings.clip_range)
        if self.section.ema_kl:
            distance = sample_mean((prediction - self.predict_frozen(self.averages["ema"], batch, noised)).square())
            loss = with_penalty(loss, "ema_kl", self.section.ema_kl, distance)
        return self.with_kl(loss, prediction, batch, noised)

    def after_update(self, step: int, metrics: Mapping[str, Any]) -> None:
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

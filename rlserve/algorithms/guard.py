"""GRPO-Guard: GRPO with a ratio that is centred on 1, and spread alike at every step, so that clipping works."""

from typing import Any, ClassVar

from torch import Tensor

import rlserve
from rlserve.algorithms.base import Loss, clipped_loss, sample_mean
from rlserve.algorithms.grpo import Grpo
from rlserve.training.config import TrainConfig
from rlserve.training.score import Scored


class GrpoGuard(Grpo):
    # Its ratio has another scale than GRPO's, so it needs another clip range.
    update_defaults: ClassVar = {"clip_range": 2e-6}  # as in its published recipe
    flow_only = True
    clip_ranges_in_max_gap = 50  # its log-ratio is the gap times the step's noise, which is as low as 0.2
    samplers = ("sde", "dance_sde")  # the correction is for a Gaussian's log-density, which cps doesn't record
    idle = Grpo.idle

    @classmethod
    def rollout_options(cls, config: TrainConfig, step: int) -> dict[str, Any]:
        return {"means": True}

    def policy_loss(self, batch: rlserve.Batch, j: int, scored: Scored, advantages: Tensor) -> Loss:
        assert batch.means is not None
        return guard_loss(scored, batch.log_probs[:, j], batch.means[:, j], advantages, self.settings.clip_range)


def guard_loss(scored: Scored, old_log_prob: Tensor, old_mean: Tensor, advantages: Tensor, clip_range: float) -> Loss:
    std = scored.std.flatten()
    # The log-ratio's expectation is -bias, so a plain ratio lies below 1 and is seldom clipped from above.
    bias = sample_mean((scored.mean - old_mean).square()) / (2 * std**2)
    ratio = (std * (scored.log_prob - old_log_prob + bias)).exp()
    loss = clipped_loss(ratio, advantages, clip_range)
    return Loss(loss.values / -scored.dt.flatten(), loss.statistics)

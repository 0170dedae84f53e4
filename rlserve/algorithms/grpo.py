"""GRPO: make the recorded steps of the samples that beat their group more likely."""

from typing import Any, ClassVar

import torch
from torch import Tensor

import rlserve
from rlserve.algorithms.base import Algorithm, Loss, clipped_loss, sample_mean, with_penalty
from rlserve.training.config import TrainConfig
from rlserve.training.score import Scored


class Grpo(Algorithm):
    reads = (*Algorithm.reads, "update.clip_range", "update.kl")
    flow_only: ClassVar[bool] = False
    clip_ranges_in_max_gap: ClassVar[float] = 10

    def __init__(self, config: TrainConfig, model: Any) -> None:
        super().__init__(config, model)
        # A multiple of the clip range, but never so small that float32's rounding could reach it.
        self.max_gap = max(self.clip_ranges_in_max_gap * self.settings.clip_range, 1e-5)

    @classmethod
    def check(cls, config: TrainConfig) -> None:
        if config.rollout.noise_level == 0:
            raise ValueError(f"rollout.noise_level: at 0 there are no log-probs, which {config.algorithm} trains on")

    def idle(self, advantages: Tensor) -> Tensor | None:
        return None if self.settings.kl else advantages == 0

    def loss(self, batch: rlserve.Batch, j: int, advantages: Tensor) -> Loss:
        if self.settings.kl:
            with torch.no_grad(), self.reference():
                reference = rlserve.score(self.model, batch, j)
        scored = rlserve.score(self.model, batch, j)
        loss = self.policy_loss(batch, j, scored, advantages)
        loss.statistics["log_prob_gap"] = (scored.log_prob - batch.log_probs[:, j]).abs()
        if not self.settings.kl:
            return loss
        # The KL of two Gaussians. For `sde` alone, Flow-GRPO and verl-omni divide by the variance per unit of time,
        # which is std² / -dt. Following them lets their KL weights carry over.
        variance = scored.std**2 / -scored.dt if batch.settings.sampler == "sde" else scored.std**2
        kl = sample_mean((scored.mean - reference.mean).square() / (2 * variance))
        return with_penalty(loss, "kl", self.settings.kl, kl)

    def policy_loss(self, batch: rlserve.Batch, j: int, scored: Scored, advantages: Tensor) -> Loss:
        """The clipped loss without the KL. Override it to change the objective and keep the rest of GRPO."""
        ratio = (scored.log_prob - batch.log_probs[:, j]).exp()
        return clipped_loss(ratio, advantages, self.settings.clip_range)

"""Online Diffusion-DPO: fit each group's best sample better than the reference does, and its worst one less well."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

import rlserve
from rlserve.algorithms.base import Loss
from rlserve.algorithms.forward import ForwardAlgorithm, Noised, add_noise, generator_for
from rlserve.config import Strict
from rlserve.training.config import TrainConfig


class DpoSettings(Strict):
    beta: float = Field(default=100.0, gt=0, description="The factor on the margin between a pair's samples.")
    draws: int = Field(default=1, ge=1)
    """How many noise levels each pair is trained at."""
    logit_mean: float = 0.0
    """A noise level is sigmoid(x), with x normal of this mean and variance 1. Higher is noisier."""
    reference_every: int | None = Field(default=None, ge=1)
    """Training steps after which the reference becomes the trained adapter. By default it is the base model."""


class Dpo(ForwardAlgorithm):
    section_name, section_class = "dpo", DpoSettings
    section: DpoSettings
    reads = ("update.guidance_scale",)
    pairs = True
    idle_statistics: ClassVar = {"tie_fraction": 1.0}

    @classmethod
    def keeps_old(cls, config: TrainConfig) -> bool:
        return bool(config.algorithm_section.reference_every)

    @classmethod
    def needs_reference(cls, config: TrainConfig) -> bool:
        return not cls.keeps_old(config)

    def idle(self, advantages: Tensor) -> Tensor:
        return (advantages == advantages[:, :1]).all(dim=1, keepdim=True)

    def examples(self, advantages: Tensor, generator: torch.Generator) -> Tensor:
        groups, n = advantages.shape
        best_and_worst = torch.stack([advantages.argmax(dim=1), advantages.argmin(dim=1)], dim=1)
        return (best_and_worst + n * torch.arange(groups)[:, None])[torch.randperm(groups, generator=generator)]

    def steps(self, batch: rlserve.Batch) -> Sequence[int]:
        return range(self.section.draws)

    def noised(self, batch: rlserve.Batch, j: int) -> Noised:
        seeds = batch.seeds[::2].repeat_interleave(2).tolist()  # a pair shares its noise and its noise level
        logits = torch.stack([torch.randn((), generator=generator_for("level", seed, j)) for seed in seeds])
        return add_noise(batch.final_latents, (logits + self.section.logit_mean).sigmoid(), seeds, j)

    def loss(self, batch: rlserve.Batch, j: int, advantages: Tensor) -> Loss:
        noised = self.noised(batch, j)
        reference = self.predict_frozen(self.averages.get("old"), batch, noised)
        return dpo_loss(self.predict(batch, noised), reference, noised, advantages, self.section.beta)

    def after_update(self, step: int, metrics: Mapping[str, Any]) -> None:
        if self.section.reference_every and step % self.section.reference_every == 0:
            self.averages["old"].update(decay=0)


def dpo_loss(prediction: Tensor, reference: Tensor, noised: Noised, advantages: Tensor, beta: float) -> Loss:
    """Rows alternate between a group's best and its worst. A group of equal rewards has no preference, and no loss."""
    excess = noised.error(prediction) - noised.error(reference)
    margin = -beta / 2 * (excess[::2] - excess[1::2])
    preferred = (advantages[::2] > advantages[1::2]).float()
    return Loss(-functional.logsigmoid(margin) * preferred, {"margin": margin, "tie_fraction": 1 - preferred})

"""Flow-DPPO (arXiv 2606.11025), as an example of an algorithm in a file of your own.

It is GRPO with another trust region. PPO clips a ratio, which is one noisy draw. The rollout's step and the trained
model's are Gaussians of one variance, so their KL is known exactly, and Flow-DPPO drops a sample's loss by that.

    rlserve train examples/shapes/dppo.yaml
"""

import torch
from pydantic import Field

from rlserve.algorithms import Grpo, Loss, Strict, sample_mean


class DppoSettings(Strict):
    max_kl: float = Field(default=1e-5, gt=0)
    """A step whose KL to the rollout's has reached this has no loss, if the loss would move it further away."""


class FlowDppo(Grpo):
    section_name, section_class = "dppo", DppoSettings
    reads = tuple(name for name in Grpo.reads if name != "update.clip_range")  # it clips nothing
    idle = Grpo.idle  # its loss is 0 where the advantage is, so the update may skip those samples

    @classmethod
    def rollout_options(cls, config, step):
        return {"means": True}  # the KL needs the mean of each step that the service took

    def policy_loss(self, batch, j, scored, advantages):
        """Grpo's `loss` scores step j, calls this, and adds the KL to the base model if `update.kl` is set."""
        ratio = (scored.log_prob - batch.log_probs[:, j]).exp()
        kl = sample_mean((scored.mean - batch.means[:, j]).square() / (2 * scored.std**2))
        masked = (kl >= self.section.max_kl) & (advantages * (ratio - 1) > 0)
        return Loss(torch.where(masked, 0, -advantages * ratio), {"rollout_kl": kl, "masked_fraction": masked})

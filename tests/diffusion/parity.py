"""A trainer's model, and how far what it computes is from a rollout."""

import torch

from rlserve.training.score import score
from tests import toys
from tests.loading import load_denoiser


def trainer(folder, device="cpu", **lora):
    return toys.add_lora(load_denoiser(str(folder), torch.bfloat16).to(device), **{"alpha": 7, **lora})


def assert_no_gap(model, batch):
    """The means show a single flipped bit, which a log-prob may average away."""
    for j in range(batch.log_probs.shape[1]):
        scored = score(model, batch, j)
        assert scored.log_prob.requires_grad
        assert torch.equal(scored.mean.cpu(), batch.means[:, j])
        assert torch.equal(scored.log_prob.cpu(), batch.log_probs[:, j])


def gap(model, batch, size=None):
    """The largest difference between a rollout's log-probs and the trainer's, with gradients on."""
    gaps = []
    for part in batch.split(size or len(batch)):
        for j in range(part.log_probs.shape[1]):
            log_prob = score(model, part, j).log_prob
            assert log_prob.requires_grad
            gaps.append((log_prob.detach().cpu() - part.log_probs[:, j]).abs().max())
    return torch.stack(gaps).max().item()

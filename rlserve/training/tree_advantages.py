"""An advantage for each edge of a tree, from the rewards of the samples below it."""

from typing import Any

import torch
from torch import Tensor

from rlserve.diffusion.batch import Batch
from rlserve.errors import InvalidRequestError


def tree_advantages(batch: Batch, rewards: Any, *, epsilon: float = 1e-4) -> Tensor:
    """fp32 [N, W] from rewards [N]. Samples that took a step together get the same advantage for it.

    An edge's value is the mean reward below it. Its advantage is that less its parent's value, so it holds only what
    this step's noise changed, over the spread of those differences at this step of this tree. An only child has
    nothing to be compared with, and keeps its parent's advantage. So `branches=[n, 1, 1]` gives GRPO's advantages.
    """
    if (nodes := batch.nodes) is None:
        raise InvalidRequestError("this batch is no tree: sample it with branches=", "batch")
    rewards = torch.as_tensor(rewards).detach().to(nodes.device, torch.float64)
    if rewards.shape != (len(batch),) or not rewards.isfinite().all():
        given = list(rewards.shape) if rewards.shape != (len(batch),) else "NaN or infinity"
        raise InvalidRequestError(f"rewards must be {len(batch)} finite numbers, not {given}", "rewards")
    assert batch.settings.branches is not None
    tree = batch.prompt_index
    parents_value = _mean_by(rewards, tree)
    advantage = torch.zeros_like(rewards)
    columns = []
    for edges, children in zip(nodes.T, batch.settings.branches, strict=True):
        if children > 1:
            value = _mean_by(rewards, tree, edges)
            gain = value - parents_value
            advantage = gain / (_mean_by(gain.square(), tree).sqrt() + epsilon)
            parents_value = value
        columns.append(advantage)
    return torch.stack(columns, dim=1).float()


def _mean_by(values: Tensor, *keys: Tensor) -> Tensor:
    """For each sample, the mean over the samples whose keys equal its own."""
    _, members, counts = torch.stack(keys, dim=1).unique(dim=0, return_inverse=True, return_counts=True)
    return (values.new_zeros(len(counts)).index_add(0, members, values) / counts)[members]

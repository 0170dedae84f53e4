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
    return over_their_spread(batch, edge_gains(batch, rewards), epsilon=epsilon).float()


def over_their_spread(batch: Batch, gains: Tensor, scored: Tensor | None = None, epsilon: float = 1e-4) -> Tensor:
    spreads = [_mean_by(column.square(), scored, batch.prompt_index).sqrt() for column in gains.T]
    return gains / (torch.stack(spreads, dim=1) + epsilon)


def edge_gains(batch: Batch, rewards: Any, scored: Tensor | None = None) -> Tensor:
    """double [N, W]: each edge's value less its parent's, or for an only child, its parent's gain.

    Only the samples that are `scored` count, by default all. An edge above none of them has no meaningful gain.
    """
    if (nodes := batch.nodes) is None:
        raise InvalidRequestError("this batch is no tree: sample it with branches=", "batch")
    rewards = torch.as_tensor(rewards, dtype=torch.float64).detach().to(nodes.device)
    if rewards.shape != (len(batch),) or not rewards.isfinite().all():
        given = list(rewards.shape) if rewards.shape != (len(batch),) else "NaN or infinity"
        raise InvalidRequestError(f"rewards must be {len(batch)} finite numbers, not {given}", "rewards")
    assert batch.settings.branches is not None
    tree = batch.prompt_index
    # The mean of equal rewards is off by a rounding error. Their differences from the lowest are exactly 0.
    counted = slice(None) if scored is None else scored
    lowest = rewards.new_zeros(len(batch.prompts))
    rewards = rewards - lowest.scatter_reduce(0, tree[counted], rewards[counted], "amin", include_self=False)[tree]
    parents_value = _mean_by(rewards, scored, tree)
    gain = torch.zeros_like(rewards)
    columns = []
    for edges, children in zip(nodes.T, batch.settings.branches, strict=True):
        if children > 1:
            value = _mean_by(rewards, scored, tree, edges)
            gain = value - parents_value
            parents_value = value
        columns.append(gain)
    return torch.stack(columns, dim=1)


def _mean_by(values: Tensor, scored: Tensor | None, *keys: Tensor) -> Tensor:
    """For each sample, the mean over the scored samples whose keys equal its own, or 0 if there are none."""
    distinct, members = torch.stack(keys, dim=1).unique(dim=0, return_inverse=True)
    weights = torch.ones_like(values) if scored is None else scored.to(values)
    sums, counts = (values.new_zeros(len(distinct)).index_add(0, members, each) for each in (values * weights, weights))
    return (sums / counts.clamp(min=1))[members]

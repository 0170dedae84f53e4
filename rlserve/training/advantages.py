"""From rewards to advantages: for each sample of a group, or for each edge of a tree."""

from typing import Any

import torch
from torch import Tensor

from rlserve.diffusion.batch import Batch
from rlserve.errors import InvalidRequestError
from rlserve.training.sections import UpdateSettings


def tree_advantages(batch: Batch, rewards: Any, *, epsilon: float = 1e-4) -> Tensor:
    """fp32 [N, W] from rewards [N]. Samples that took a step together get the same advantage for it.

    An edge's value is the mean reward below it, and its gain is its value minus its parent's: what this step's noise
    changed. Its advantage is gain / (root mean square of the gains at this step of this tree + epsilon). An only child
    has nothing to be compared with, and keeps its parent's advantage. So `branches=[n, 1, 1]` gives GRPO's advantages.
    """
    if batch.nodes is None:
        raise InvalidRequestError("this batch is no tree: sample it with branches=", "batch")
    rewards = torch.as_tensor(rewards, dtype=torch.float64).detach().to(batch.nodes.device)
    if rewards.shape != (len(batch),) or not rewards.isfinite().all():
        given = list(rewards.shape) if rewards.shape != (len(batch),) else "NaN or infinity"
        raise InvalidRequestError(f"rewards must be {len(batch)} finite numbers, not {given}", "rewards")
    return _in_trees(batch, rewards, torch.ones_like(rewards, dtype=torch.bool), None, epsilon).float()


def compute_advantages(
    scores: Tensor, everyone: Tensor, weights: Tensor, settings: UpdateSettings, trees: Batch | None = None
) -> Tensor:
    """Scores [groups, n, rewards] to advantages [groups, n]. `everyone` holds the scores of all ranks.

    If the groups are the trees of a batch, each recorded step has its own: [groups, n, W].
    An unscored sample has no effect on any other. Its own advantage is 0, or in a tree that of the edges above it.
    """
    totals, all_totals = weighted_sum(scores, weights), weighted_sum(everyone, weights)
    scored, all_scored = ~totals.isnan(), ~all_totals.isnan()

    def normalized(rewards: Tensor, of_all_ranks: Tensor) -> Tensor:
        rewards, of_all_ranks = rewards.double().nan_to_num(), of_all_ranks[all_scored].double()
        std = None
        if settings.advantage_std == "batch":
            std = float(of_all_ranks.std()) if len(of_all_ranks) > 1 else 0.0
        if trees is None:
            return _in_groups(rewards, scored, std)
        return _in_trees(trees, rewards.flatten(), scored.flatten(), std).unflatten(0, rewards.shape)

    if settings.normalize_rewards == "together":
        advantages = normalized(totals, all_totals)
    else:
        each = [normalized(scores[..., k], everyone[..., k]) for k in range(len(weights))]
        advantages = weighted_sum(torch.stack(each, dim=-1), weights)
    return advantages.clamp(-settings.max_advantage, settings.max_advantage).float()


def weighted_sum(scores: Tensor, weights: Tensor) -> Tensor:
    """NaN for an unscored sample. A reward of weight 0 is only logged, so it leaves no sample unscored."""
    return torch.where(weights != 0, scores * weights, 0).sum(dim=-1)


def _in_groups(rewards: Tensor, scored: Tensor, std: float | None) -> Tensor:
    """(reward - the group's mean) / std. If `std` is None, each group's own is used."""
    # The mean of equal rewards is off by a rounding error, which the division by their tiny spread would magnify.
    # Their differences from the group's first scored sample are exactly 0.
    first = rewards.gather(1, scored.int().argmax(dim=1, keepdim=True))
    offsets, count = (rewards - first) * scored, scored.sum(dim=1, keepdim=True)
    centred = (offsets - offsets.sum(dim=1, keepdim=True) / count.clamp(min=1)) * scored
    own_std = (centred.square().sum(dim=1, keepdim=True) / (count - 1).clamp(min=1)).sqrt()
    return centred / ((own_std if std is None else std) + 1e-4)


def _in_trees(batch: Batch, rewards: Tensor, scored: Tensor, std: float | None, epsilon: float = 1e-4) -> Tensor:
    """double [N, W]: each edge's gain / std. If `std` is None, the root mean square at that step of its tree is used.

    Only the samples that are `scored` count. An edge above none of them has no meaningful gain.
    """
    assert batch.nodes is not None and batch.settings.branches is not None
    tree = batch.prompt_index
    # The mean of equal rewards is off by a rounding error. Their differences from the lowest are exactly 0.
    lowest = rewards.new_zeros(len(batch.prompts))
    rewards = rewards - lowest.scatter_reduce(0, tree[scored], rewards[scored], "amin", include_self=False)[tree]
    parents_value = _mean_by(rewards, scored, tree)
    gain = torch.zeros_like(rewards)
    columns = []
    for edges, children in zip(batch.nodes.T, batch.settings.branches, strict=True):
        if children > 1:  # an only child keeps its parent's gain
            value = _mean_by(rewards, scored, tree, edges)
            gain = value - parents_value
            parents_value = value
        spread = _mean_by(gain.square(), scored, tree).sqrt() if std is None else std
        columns.append(gain / (spread + epsilon))
    return torch.stack(columns, dim=1)


def _mean_by(values: Tensor, scored: Tensor, *keys: Tensor) -> Tensor:
    """For each sample, the mean over the scored samples whose keys equal its own, or 0 if there are none."""
    distinct, members = torch.stack(keys, dim=1).unique(dim=0, return_inverse=True)
    weights = scored.to(values)
    sums, counts = (values.new_zeros(len(distinct)).index_add(0, members, each) for each in (values * weights, weights))
    return (sums / counts.clamp(min=1))[members]

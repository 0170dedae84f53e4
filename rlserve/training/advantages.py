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
    return _over_their_spread(batch, _edge_gains(batch, rewards), epsilon=epsilon).float()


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
        return _in_groups(rewards, scored, std) if trees is None else _in_trees(trees, rewards, scored, std)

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


def _in_trees(trees: Batch, rewards: Tensor, scored: Tensor, std: float | None) -> Tensor:
    gains = _edge_gains(trees, rewards.flatten(), scored.flatten())
    advantages = _over_their_spread(trees, gains, scored.flatten()) if std is None else gains / (std + 1e-4)
    return advantages.unflatten(0, rewards.shape)


def _edge_gains(batch: Batch, rewards: Any, scored: Tensor | None = None) -> Tensor:
    """double [N, W]: each edge's value minus its parent's, or for an only child, its parent's gain.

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


def _over_their_spread(batch: Batch, gains: Tensor, scored: Tensor | None = None, epsilon: float = 1e-4) -> Tensor:
    spreads = [_mean_by(column.square(), scored, batch.prompt_index).sqrt() for column in gains.T]
    return gains / (torch.stack(spreads, dim=1) + epsilon)


def _mean_by(values: Tensor, scored: Tensor | None, *keys: Tensor) -> Tensor:
    """For each sample, the mean over the scored samples whose keys equal its own, or 0 if there are none."""
    distinct, members = torch.stack(keys, dim=1).unique(dim=0, return_inverse=True)
    weights = torch.ones_like(values) if scored is None else scored.to(values)
    sums, counts = (values.new_zeros(len(distinct)).index_add(0, members, each) for each in (values * weights, weights))
    return (sums / counts.clamp(min=1))[members]

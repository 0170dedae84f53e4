"""A job's rewards: scored in the trainer or by the service, weighted, and turned into advantages."""

import math
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rlserve
from rlserve.errors import ConfigError, RewardError
from rlserve.rewards import check_rows, load_reward
from rlserve.rewards.identity import reward_digest
from rlserve.training.config import TrainConfig, UpdateSettings
from rlserve.training.rollouts.prompt_rows import PromptRow
from rlserve.training.rollouts.service import JobPolicy
from rlserve.training.tree_advantages import edge_gains, over_their_spread


class RewardedBatch(NamedTuple):
    batch: rlserve.Batch
    scores: Tensor  # double [N, rewards], with NaN where a reward could not score a sample
    reward_seconds: float


class RewardMix:
    def __init__(self, config: TrainConfig, device: torch.device) -> None:
        entries = config.rewards
        self.weights = torch.tensor([entry.weight for entry in entries.values()], dtype=torch.float64)
        self._names = list(entries)
        self._named_by_user = not isinstance(config.reward, str)
        self._served = [name for name, entry in entries.items() if entry.served]
        self._local = {
            name: load_reward(each.spec, device) for name, each in entries.items() if each.spec and not each.served
        }
        self._specs = config.reward_specs
        self._max_unscored = config.max_unscored
        # By name, what tells a reward from a changed one. `check_service` adds those of a running service.
        self.digests = {name: digest for name, spec in config.reward_specs.items() if (digest := reward_digest(spec))}
        # An evaluation may run beside sampling ahead, and a reward takes one call at a time.
        self._lock = threading.Lock()

    def check_local(self, rows: Sequence[PromptRow]) -> None:
        for name, reward in self._local.items():
            check_rows(self._specs[name], [row.prompt for row in rows], [row.metadata for row in rows], reward)

    def check_service(self, client: rlserve.Client, rows: Sequence[PromptRow]) -> None:
        if not self._served:
            return
        offered = {reward["name"]: reward for reward in client.status().get("rewards", ())}
        if missing := [name for name in self._served if name not in offered]:
            has = ", ".join(offered) or "none"
            raise ConfigError(f"reward.{missing[0]} has no spec, and the service's rewards are: {has}", "reward")
        for name in self._served:
            spec = offered[name]["spec"]
            if name not in self._specs and (replicas := offered[name]["replicas"]):
                self.digests[name] = replicas[0].get("digest") or spec
            score = partial(client.reward, name)
            check_rows(spec, [row.prompt for row in rows], [row.metadata for row in rows], score)

    def request(self, options: dict[str, Any], *, images: bool) -> dict[str, Any]:
        """The arguments to sample with. Images and metadata travel only if the other side needs them."""
        if self._served:
            return options | {"rewards": self._served, "allow_unscored": True, "images": images or bool(self._local)}
        return {key: value for key, value in options.items() if key != "metadata"}

    def score(self, batch: rlserve.Batch, options: dict[str, Any]) -> RewardedBatch:
        """`batch` is all or part of the reply to `request(options)`."""
        prompts = [batch.prompts[p] for p in batch.prompt_index.tolist()]
        metadata = [options["metadata"][position] for position in batch.positions.tolist()]
        scores = {name: batch.rewards[name] for name in self._served}
        with self._lock:
            began = time.perf_counter()
            for name, reward in self._local.items():
                assert batch.pixels is not None
                pixels = batch.pixels.clone()  # a reward may change its input
                scores[name] = reward(pixels, prompts, metadata, allow_unscored=True)
            seconds = time.perf_counter() - began
        return RewardedBatch(batch, torch.stack([scores[name].double() for name in self._names], dim=1), seconds)

    def sample(self, policy: JobPolicy, options: dict[str, Any]) -> RewardedBatch:
        """Scores each group while the rest denoise. Its pixels are then dropped, since videos would fill the memory."""
        groups = []
        for group in policy.stream(**self.request(options, images=False)):
            groups.append(self.score(group, options)._replace(batch=replace(group, images=None, videos=None)))
        groups.sort(key=lambda group: int(group.batch.seeds[0]))  # they finish in any order
        batches, scores, seconds = zip(*groups, strict=True)
        # Each group is a request of its own, and they run side by side.
        timings = {phase: fmean(each.timings.get(phase, 0.0) for each in batches) for phase in batches[0].timings}
        return RewardedBatch(replace(rlserve.Batch.concat(batches), timings=timings), torch.cat(scores), sum(seconds))

    def metrics(self, scores: Tensor) -> dict[str, Any]:
        """Of the weighted sum, and of each reward by itself. Too many unscored samples are an error."""
        total = weighted_sum(scores, self.weights)
        total = total[~total.isnan()]
        unscored = len(scores) - len(total)
        if not len(total) or unscored > max(self._max_unscored * len(scores), self._max_unscored > 0):
            failing = (scores.isnan().any(dim=0) & (self.weights != 0)).tolist()
            names = ", ".join(repr(name) for name, fails in zip(self._names, failing, strict=True) if fails)
            raise RewardError(
                f"{unscored} of {len(scores)} samples got no score from {names}, and max_unscored is "
                f"{self._max_unscored}. The reward's log says why. Mend that, or raise max_unscored"
            )
        metrics: dict[str, Any] = {
            "reward": float(total.mean()),
            "reward_std": float(total.std()) if len(total) > 1 else 0.0,
            "unscored": unscored,
        }
        if self._named_by_user:
            means = zip(self._names, scores.nanmean(dim=0).tolist(), strict=True)
            metrics["rewards"] = {name: None if math.isnan(mean) else mean for name, mean in means}
        return metrics


def weighted_sum(scores: Tensor, weights: Tensor) -> Tensor:
    """NaN for an unscored sample. A reward of weight 0 is only logged, so it leaves no sample unscored."""
    return torch.where(weights != 0, scores * weights, 0).sum(dim=-1)


def compute_advantages(
    scores: Tensor, everyone: Tensor, weights: Tensor, settings: UpdateSettings, trees: rlserve.Batch | None = None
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


def _in_groups(rewards: Tensor, scored: Tensor, std: float | None) -> Tensor:
    """Over `std`, or for None over each group's own."""
    # The mean of equal rewards is off by a rounding error, which the division by their tiny spread would magnify.
    # Their differences from the group's first scored sample are exactly 0.
    first = rewards.gather(1, scored.int().argmax(dim=1, keepdim=True))
    offsets, count = (rewards - first) * scored, scored.sum(dim=1, keepdim=True)
    centred = (offsets - offsets.sum(dim=1, keepdim=True) / count.clamp(min=1)) * scored
    own_std = (centred.square().sum(dim=1, keepdim=True) / (count - 1).clamp(min=1)).sqrt()
    return centred / ((own_std if std is None else std) + 1e-4)


def _in_trees(trees: rlserve.Batch, rewards: Tensor, scored: Tensor, std: float | None) -> Tensor:
    gains = edge_gains(trees, rewards.flatten(), scored.flatten())
    advantages = over_their_spread(trees, gains, scored.flatten()) if std is None else gains / (std + 1e-4)
    return advantages.unflatten(0, rewards.shape)

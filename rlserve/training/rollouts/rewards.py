"""A job's rewards: scored in the trainer or by the service, weighted, and turned into advantages."""

import threading
import time
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rlserve
from rlserve.errors import ConfigError
from rlserve.rewards import load_reward
from rlserve.training.config import TrainConfig, UpdateSettings
from rlserve.training.rollouts.service import JobPolicy
from rlserve.training.tree_advantages import edge_gains, tree_advantages


class RewardedBatch(NamedTuple):
    batch: rlserve.Batch
    scores: Tensor  # double [N, rewards]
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
        # An evaluation may run beside sampling ahead, and a reward takes one call at a time.
        self._lock = threading.Lock()

    def check_service(self, client: rlserve.Client) -> None:
        if not self._served:
            return
        offered = [reward["name"] for reward in client.status().get("rewards", ())]
        if missing := [name for name in self._served if name not in offered]:
            has = ", ".join(offered) or "none"
            raise ConfigError(f"reward.{missing[0]} has no spec, and the service's rewards are: {has}", "reward")

    def request(self, options: dict[str, Any], *, images: bool) -> dict[str, Any]:
        """The arguments to sample with. Images and metadata travel only if the other side needs them."""
        if self._served:
            return options | {"rewards": self._served, "images": images or bool(self._local)}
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
                scores[name] = reward(batch.pixels.clone(), prompts, metadata)  # a reward may change its input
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
        """Of the weighted sum, and of each reward by itself."""
        total = (scores * self.weights).sum(dim=-1)
        metrics: dict[str, Any] = {
            "reward": float(total.mean()),
            "reward_std": float(total.std()) if len(total) > 1 else 0.0,
        }
        if self._named_by_user:
            metrics["rewards"] = dict(zip(self._names, scores.mean(dim=0).tolist(), strict=True))
        return metrics


def compute_advantages(
    scores: Tensor, everyone: Tensor, weights: Tensor, settings: UpdateSettings, trees: rlserve.Batch | None = None
) -> Tensor:
    """Scores [groups, n, rewards] to advantages [groups, n]. `everyone` holds the scores of all ranks.

    If the groups are the trees of a batch, each recorded step has its own: [groups, n, W].
    """
    normalized = _normalized if trees is None else partial(_normalized_in_trees, trees)
    if settings.normalize_rewards == "together":
        advantages = normalized((scores * weights).sum(dim=-1), (everyone * weights).sum(dim=-1), settings)
    else:
        each = [normalized(scores[..., k], everyone[..., k], settings) for k in range(len(weights))]
        advantages = (torch.stack(each, dim=-1) * weights).sum(dim=-1)
    return advantages.clamp(-settings.max_advantage, settings.max_advantage).float()


def _normalized(rewards: Tensor, everyone: Tensor, settings: UpdateSettings) -> Tensor:
    # The mean of equal rewards is off by a rounding error, which the division by their tiny spread would magnify.
    # Their differences from the group's first are exactly 0.
    offsets = rewards.double() - rewards[:, :1].double()
    std = offsets.std(dim=1, keepdim=True) if settings.advantage_std == "group" else everyone.double().std()
    return (offsets - offsets.mean(dim=1, keepdim=True)) / (std + 1e-4)


def _normalized_in_trees(trees: rlserve.Batch, rewards: Tensor, everyone: Tensor, settings: UpdateSettings) -> Tensor:
    if settings.advantage_std == "group":
        advantages = tree_advantages(trees, rewards.flatten())
    else:
        advantages = edge_gains(trees, rewards.flatten()) / (everyone.double().std() + 1e-4)
    return advantages.unflatten(0, rewards.shape)

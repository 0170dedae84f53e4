"""The reward on held-out prompts."""

import time
from collections.abc import Iterable
from typing import Any

import torch

from rlserve.training.rollouts.rewards import RewardMix
from rlserve.training.rollouts.service import JobPolicy
from rlserve.training.run.pictures import Sample


def evaluate(
    policy: JobPolicy, requests: Iterable[dict[str, Any]], rewards: RewardMix, shown: int
) -> tuple[dict[str, Any], list[Sample]]:
    """The metrics, and `shown` samples: the first of each of the first prompts, or more of each if there are few."""
    began = time.perf_counter()
    scores: dict[int, torch.Tensor] = {}
    pictures = {}
    for options in requests:
        earlier = len(scores)
        per_prompt = max(shown // len(options["prompts"]), 1)
        for group in policy.stream(**rewards.request(options, images=True)):
            position = earlier + int(group.positions[0])
            scores[position] = rewards.score(group, options).scores
            if position < shown:
                pictures[position] = group[:per_prompt].pil()
    metrics = {
        **rewards.metrics(torch.cat([scores[position] for position in sorted(scores)])),
        "adapter": policy.name,
        "digest": policy.digest,
        "seconds": time.perf_counter() - began,
    }
    return metrics, [picture for position in sorted(pictures) for picture in pictures[position]]

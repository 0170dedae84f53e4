"""The reward on held-out prompts."""

import time
from typing import Any

import torch
from PIL import Image

import rlserve
from rlserve.training.rollouts.rewards import RewardMix


def evaluate(
    policy: rlserve.Policy, options: dict[str, Any], rewards: RewardMix, shown: int
) -> tuple[dict[str, Any], list[Image.Image]]:
    """The metrics, and `shown` images: the first of each of the first prompts, or more of each if there are few."""
    began = time.perf_counter()
    per_prompt = max(shown // len(options["prompts"]), 1)
    scores = {}
    pictures = {}
    for group in policy.stream(**rewards.request(options, images=True)):
        position = int(group.positions[0])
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

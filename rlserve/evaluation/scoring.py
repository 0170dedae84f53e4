"""Where an evaluation's images are scored: by one of the service's rewards, or by a spec on this machine."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

from PIL import Image

from rlserve.client.client import Client
from rlserve.errors import ConfigError, NotFoundError, RewardError
from rlserve.evaluation.folder import Output, Task, as_tensor
from rlserve.protocol.messages import NAME
from rlserve.rewards import check_spec, load_reward

Score = Callable[[list[Output], list[str], list[dict[str, Any]]], list[Any]]
_ALWAYS_LOCAL = "compressibility"  # commands that name it must not change their meaning with the service


def is_served(client: Client, reward: str, prompt: str, metadata: dict[str, Any]) -> bool:
    """Whether `reward` names one of the service's. If it doesn't, it must be a spec.

    Listing the names needs the full key, so it scores a blank image. That also finds a row that the reward can't use.
    """
    if reward == _ALWAYS_LOCAL or not re.fullmatch(NAME, reward):
        check_spec(reward)
        return False
    try:
        with contextlib.suppress(RewardError):  # it may fail on a blank image and still score real ones
            client.reward(reward, [Image.new("RGB", (256, 256), "gray")], [prompt], [metadata])
    except NotFoundError as unknown:
        try:
            check_spec(reward)
        except ConfigError as no_spec:
            raise ConfigError(f"{unknown}. On this machine, {no_spec}", "reward") from None
        return False
    return True


def load_scores(client: Client, task: Task) -> dict[str, Score]:
    """By each reward's label."""

    def load(name: str) -> Score:
        if name in task.served:
            return lambda images, prompts, metadata: client.reward(name, images, prompts, metadata).tolist()
        reward = load_reward(name)
        return lambda images, prompts, metadata: reward(as_tensor(images), prompts, metadata).tolist()

    return {label: load(name) for name, label in task.labels.items()}

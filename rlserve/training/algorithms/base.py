"""What the loop needs from an algorithm: its rollout options, its loss, and the weights to sample from."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

import rlserve
from rlserve.training.averages import MovingAverage, WeightCopy
from rlserve.training.config import TrainConfig


class Loss(NamedTuple):
    values: Tensor  # one for each example
    statistics: dict[str, Tensor]  # likewise, by their names in metrics.jsonl


class Algorithm(ABC):
    rollout_options: ClassVar[Mapping[str, Any]] = {}
    flow_only: ClassVar[bool] = True
    samplers: ClassVar[tuple[str, ...] | None] = None  # those that it works with; None means all
    pairs: ClassVar[bool] = False  # whether an example is one pair for each group, instead of each sample

    def __init__(self, config: TrainConfig, model: Any) -> None:
        self.settings = config.update
        self.model = model
        self.averages = {name: MovingAverage(model) for name in self.average_names(config)}  # checkpoints hold these
        self._ema = config.ema
        # No checkpoint has been loaded yet, so this copies the base model's weights, or an adapter without any effect.
        copied = (config.full or config.lora.under) and self.needs_reference(config)
        self._reference = WeightCopy(model) if copied else None

    @classmethod
    def average_names(cls, config: TrainConfig) -> list[str]:
        return ["ema"] * bool(config.ema) + ["old"] * cls.keeps_old(config)

    @classmethod
    def keeps_old(cls, config: TrainConfig) -> bool:
        """Whether it needs `averages["old"]`."""
        return False

    @classmethod
    def needs_reference(cls, config: TrainConfig) -> bool:
        """Whether it calls `reference`."""
        return config.update.kl > 0

    def reference(self) -> contextlib.AbstractContextManager[None]:
        """Inside it, the model is the base model, with any frozen adapter."""
        return self._reference.applied() if self._reference else self.model.disable_adapter()

    @property
    def sampling_average(self) -> MovingAverage | None:
        """The weights to publish for rollouts. None means the trained ones."""
        return None

    def sampling_weights(self) -> contextlib.AbstractContextManager[None]:
        average = self.sampling_average
        return average.applied() if average else contextlib.nullcontext()

    @property
    def max_gap(self) -> float:
        """The log-prob gap between trainer and service that stops the job. This one is far above any rounding."""
        return 1e-2

    def examples(self, advantages: Tensor) -> Tensor:
        """From advantages [groups, n], the batch's rows in each term of the loss: [examples, 1], or 2 for pairs."""
        return torch.arange(advantages.numel())[:, None]

    @abstractmethod
    def steps(self, batch: rlserve.Batch) -> Sequence[int]:
        """The values of `j` that an example can be trained at."""

    @abstractmethod
    def loss(self, batch: rlserve.Batch, j: int, advantages: Tensor) -> Loss:
        """`batch` and `advantages` hold the rows of some examples, one example after the other."""

    def after_update(self, step: int) -> None:
        """`step` counts the finished training steps, this one included."""
        if self._ema:
            self.averages["ema"].update(self._ema.decay)


def sample_mean(values: Tensor) -> Tensor:
    """[N, ...] to [N]"""
    return values.flatten(1).mean(dim=1)


def clipped_loss(ratio: Tensor, advantages: Tensor, clip_range: float) -> Loss:
    """PPO's loss: once a ratio has left the range in the direction of its advantage, it earns no gradient."""
    clipped = ratio.clamp(1 - clip_range, 1 + clip_range)
    values = -torch.minimum(advantages * ratio, advantages * clipped)
    return Loss(values, {"clip_fraction": ((ratio - 1).abs() > clip_range).float()})


def with_penalty(loss: Loss, name: str, weight: float, penalty: Tensor) -> Loss:
    return Loss(loss.values + weight * penalty, loss.statistics | {name: penalty})

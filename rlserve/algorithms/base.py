"""What an algorithm declares: its settings, its rollout options, its loss, and the weights to sample from."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

import rlserve
from rlserve.config import Strict
from rlserve.errors import ConfigError
from rlserve.training.advantages import compute_advantages, weighted_sum
from rlserve.training.config import TrainConfig
from rlserve.training.weight_copies import MovingAverage, WeightCopy

# Two groups of shared settings, for `Algorithm.reads`.
RECORDING_SETTINGS = (
    *("rollout.window", "rollout.window_schedule", "rollout.branches", "rollout.ending_steps"),
    *("rollout.integer_timesteps", "rollout.sampler", "rollout.noise_level", "rollout.draft"),
)
WEIGHTED_LOSS_SETTINGS = ("update.max_advantage", "update.advantage_std", "update.step_fraction")


class Loss(NamedTuple):
    values: Tensor  # the loss of each example
    statistics: dict[str, Tensor]  # further values for each example, by their names in metrics.jsonl


class StepRewards(NamedTuple):
    """A step's R rewards, in the config's order. NaN stands for a sample that a reward didn't score."""

    scores: Tensor  # [groups, n, R]: the scores of this rank's groups
    everyone: Tensor  # [samples, R]: the scores of all ranks' samples
    weights: Tensor  # [R]: each reward's weight

    @property
    def total(self) -> Tensor:
        """[groups, n]: the weighted sum."""
        return weighted_sum(self.scores, self.weights)


class Algorithm(ABC):
    """A step calls `rollout_options`, `advantages`, `prepare`, `idle`, `examples`, `loss` and `after_update` in turn.

    The class attributes and class methods are read from a config alone, before any model is loaded.
    """

    section_class: ClassVar[type[Strict] | None] = None  # the class of its own settings
    section_name: ClassVar[str] = ""  # the key of those settings in a config
    # Which of the settings that only some algorithms use are used by this one. A config with any other is refused.
    reads: ClassVar[tuple[str, ...]] = (*RECORDING_SETTINGS, *WEIGHTED_LOSS_SETTINGS)
    update_defaults: ClassVar[Mapping[str, Any]] = {}  # in place of the usual defaults of the section `update`
    flow_only: ClassVar[bool] = True  # whether it needs a flow-matching model
    samplers: ClassVar[tuple[str, ...] | None] = None  # the samplers that it works with; None means all
    pairs: ClassVar[bool] = False  # whether a term of the loss is one pair from a group, instead of one sample
    idle_statistics: ClassVar[Mapping[str, float]] = {}  # the statistics of an example that `idle` leaves out
    samples_from_old: ClassVar[bool] = False  # whether rollouts use `averages["old"]` instead of the trained weights
    max_gap = 1e-2  # the log-prob gap between trainer and service that stops the job; far above any rounding

    def __init__(self, config: TrainConfig, model: Any) -> None:
        # For those that don't read the limit, clipping would hide which sample is best, or turn a group's direction.
        unclipped = {} if "update.max_advantage" in self.reads else {"max_advantage": math.inf}
        self.settings = config.update.model_copy(update=unclipped)  # the config's section `update`
        self.section = config.algorithm_section  # its own settings, an instance of `section_class`
        self.model = model  # the denoiser that is trained
        # Checkpoints hold these two, and nothing else of the algorithm. `state` is JSON, and equal on all ranks.
        self.averages = {name: MovingAverage(model) for name in self.average_names(config)}  # copies of the weights
        self.state: dict[str, Any] = {}  # its own values that must survive a restart
        # No checkpoint has been loaded yet, so the trained weights are the base model's, or an adapter with B = 0.
        copied = (config.full or config.lora.under) and self.needs_reference(config)
        self._reference = WeightCopy(model) if copied else None
        self._has_reference = self._reference or not (config.full or config.lora.under)

    @classmethod  # noqa: B027 (few algorithms need it)
    def check(cls, config: TrainConfig) -> None:
        """Raises ValueError for a combination of settings that the algorithm can't train with."""

    @classmethod
    def rollout_options(cls, config: TrainConfig, step: int) -> dict[str, Any]:
        """Sampling settings, `window` or `means` for a step's rollout, in place of the config's. Steps count from 0."""
        return {}

    @classmethod
    def trained_steps(cls, config: TrainConfig) -> Sequence[int]:
        """All denoising steps that the job may train at. By default these are the steps that a window can hold."""
        rollout = config.rollout
        if rollout.window_schedule:
            return rollout.window_schedule.within(rollout.steps)
        return rollout.window or range(rollout.steps - 1)

    @classmethod
    def average_names(cls, config: TrainConfig) -> list[str]:
        """The keys of `averages`."""
        return ["ema"] * bool(config.ema) + ["old"] * cls.keeps_old(config)

    @classmethod
    def keeps_old(cls, config: TrainConfig) -> bool:
        """Whether it needs `averages["old"]`."""
        return cls.samples_from_old

    @classmethod
    def needs_reference(cls, config: TrainConfig) -> bool:
        """Whether it calls `reference`."""
        return config.update.kl > 0

    @property
    def copies(self) -> list[WeightCopy]:
        """Every further copy of the trained weights that it keeps on the device."""
        return [*self.averages.values(), *filter(None, [self._reference])]

    def reference(self) -> contextlib.AbstractContextManager[None]:
        """Inside this context the model computes as the base model does, together with any frozen adapter."""
        if not self._has_reference:
            raise ConfigError("with full or lora.under, `reference` needs a `needs_reference` that returns True")
        return self._reference.applied() if self._reference else self.model.disable_adapter()

    def sampling_weights(self) -> contextlib.AbstractContextManager[None]:
        """Inside this context the model holds the weights to publish for rollouts."""
        return self.averages["old"].applied() if self.samples_from_old else contextlib.nullcontext()

    def advantages(self, batch: rlserve.Batch, rewards: StepRewards) -> Tensor:
        """[groups, n], or for trees [groups, n, W]. By default (reward − group mean) / group deviation, clipped."""
        return compute_advantages(*rewards, self.settings, batch if batch.settings.branches else None)

    def prepare(self, batch: rlserve.Batch, advantages: Tensor) -> rlserve.Batch:
        """Sees this rank's whole groups before the update, and may add what `loss` needs with `with_extras`."""
        return batch

    def examples(self, advantages: Tensor, generator: torch.Generator) -> Tensor:
        """[examples, 1 or 2]: the batch's rows for each term of the loss, in the order that fills the minibatches."""
        return torch.randperm(advantages.numel(), generator=generator)[:, None]

    def idle(self, advantages: Tensor) -> Tensor | None:
        """True for the samples whose loss is 0 whatever the model predicts, which the update then leaves out.

        The result broadcasts to the shape of `advantages`. A subclass may add terms to the loss, so this method counts
        only in the class that defines it.
        """
        return None

    def steps(self, batch: rlserve.Batch) -> Sequence[int]:
        """The values of `j` that an example can be trained at. By default they are the recorded steps."""
        return range(batch.step_indices.shape[1])

    def timesteps(self, batch: rlserve.Batch, j: int) -> Tensor:
        """[N]: the timesteps at which `loss` runs the model. Where a pipeline has two denoisers, they say which."""
        return batch.timesteps[:, j]

    @abstractmethod
    def loss(self, batch: rlserve.Batch, j: int, advantages: Tensor) -> Loss:
        """The loss of a micro-batch at step `j`. If an example is a pair of samples, they are neighbouring rows."""

    def after_update(self, step: int, metrics: Mapping[str, Any]) -> None:  # noqa: B027
        """Runs after each update. `step` counts the finished steps, and all ranks get the same `metrics`."""


def sample_mean(values: Tensor) -> Tensor:
    """The mean over all dimensions but the first: [N, ...] becomes [N]."""
    return values.flatten(1).mean(dim=1)


def clipped_loss(ratio: Tensor, advantages: Tensor, clip_range: float) -> Loss:
    """PPO's loss: once a ratio has left the range in the direction of its advantage, it earns no gradient."""
    clipped = ratio.clamp(1 - clip_range, 1 + clip_range)
    values = -torch.minimum(advantages * ratio, advantages * clipped)
    return Loss(values, {"clip_fraction": ((ratio - 1).abs() > clip_range).float()})


def with_penalty(loss: Loss, name: str, weight: float, penalty: Tensor) -> Loss:
    """The loss with a weighted penalty added, which is also logged under `name`."""
    return Loss(loss.values + weight * penalty, loss.statistics | {name: penalty})

"""The sections of a training config that all algorithms share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Discriminator, Field, StrictBool, StrictInt, Tag, model_validator

from rlserve.config import Strict
from rlserve.diffusion.settings import ImageOptions, RolloutOptions
from rlserve.training.windows import random_window, sliding_window

POLICY = "default"  # PEFT's name for the adapter that a job trains
DenoiserNames = Annotated[tuple[Literal["transformer", "transformer_2"], ...], Field(min_length=1)]


class LoraSettings(Strict):
    rank: int = Field(default=32, ge=1, description="The rank of each adapted layer.")
    alpha: float = Field(default=64, gt=0, description="Each layer's update is scaled by alpha / rank.")
    targets: Annotated[tuple[str, ...], Field(min_length=1)] = ("to_q", "to_k", "to_v", "to_out.0")
    """Layers whose names end in one of these get an adapter. Each entry must match a layer."""
    modules_to_save: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Modules whose names end in one of these have their own weights trained too, as in PEFT."""
    init: Literal["gaussian", "kaiming"] = "gaussian"
    """How LoRA's matrix A is initialised. B starts at zero."""
    denoisers: DenoiserNames | None = None
    """For a model with two denoisers, those that get an adapter. By default both."""
    start_from: Path | None = None
    """An adapter to go on training, in any format that can be published. It brings its own ranks and layers."""
    under: Path | None = None
    """A frozen adapter to train on top of, such as a distillation. The KL is then to the model with it."""

    @model_validator(mode="after")
    def _consistent(self) -> LoraSettings:
        if self.start_from is not None and self.under is not None:
            raise ValueError("give under or start_from, not both")
        if self.start_from is not None and (others := sorted(self.model_fields_set - {"start_from"})):
            raise ValueError(f"the adapter in start_from decides {others[0]}, so leave that out")
        if self.under is not None and self.modules_to_save:
            raise ValueError("give under or modules_to_save, not both")
        return self


class WeightedReward(Strict):
    spec: str | None = Field(default=None, min_length=1)
    """Which reward it is. Without a spec, it is the service's reward of the same name."""
    weight: float = Field(default=1.0, description="Its factor in the sum. At 0, the reward is only logged.")
    per_group: bool = False
    """Each call of the reward gets all the samples of one prompt."""
    replicas: int | None = None
    """Processes that compute the reward. With this or any setting below, it runs in the job's service."""
    gpus: float | None = Field(default=None, description="GPUs for each of the reward's replicas. By default 0.")
    batch_size: int | None = Field(default=None, description="The most images in one call. By default 32.")
    timeout: float | None = Field(default=None, description="Seconds that one call may take. By default 300.")

    @model_validator(mode="after")
    def _consistent(self) -> WeightedReward:
        if self.spec is None and self.deployment:
            raise ValueError(f"{next(iter(self.deployment))} needs a spec beside it")
        return self

    @property
    def deployment(self) -> dict[str, Any]:
        return self.model_dump(exclude={"spec", "weight", "per_group"}, exclude_none=True)

    @property
    def served(self) -> bool:
        return self.spec is None or bool(self.deployment)


def _form(value: Any) -> str:
    return "[mapping]" if isinstance(value, dict | WeightedReward) else "[spec]"


# A discriminator picks one alternative, so that only that one's problem is reported.
_Spec = Annotated[str, Field(min_length=1), Tag("[spec]")]
_Entry = Annotated[_Spec | Annotated[WeightedReward, Tag("[mapping]")], Discriminator(_form)]
Rewards = Annotated[_Spec | Annotated[dict[str, _Entry], Field(min_length=1), Tag("[mapping]")], Discriminator(_form)]


class WindowSchedule(Strict):
    kind: Literal["sliding", "random"] = Field(description="Whether the window slides, or is drawn for each group.")
    size: int = Field(ge=1, description="Denoising steps in a window.")
    start: int = Field(default=0, ge=0, description="The first denoising step that a window may hold.")
    stop: int | None = Field(default=None, ge=1)
    """Windows lie in range(start, stop). By default that leaves out only the last step."""
    every: int = Field(default=25, ge=1)
    """Training steps after which a sliding window moves."""
    stride: int = Field(default=1, ge=1, description="Denoising steps by which a sliding window moves.")

    def within(self, steps: int) -> range:
        return range(self.start, self.stop or steps - 1)


class RolloutSettings(RolloutOptions):
    """It also inherits every sampling setting, and passes those to `rollout` unchanged."""

    groups: int = Field(default=8, ge=1)
    """Prompts in a training step, over all ranks. It must be a multiple of the number of ranks."""
    n: int = Field(default=8, ge=2)
    """Samples for each prompt. With `branches`, their product."""
    steps: int = Field(default=10, ge=2)
    """Denoising steps. With `sigmas`, their number."""
    window: Annotated[tuple[int, ...], Field(min_length=1)] | None = None
    """The steps that are stochastic and trained on. By default all but the last."""
    window_schedule: WindowSchedule | None = Field(default=None, description="A moving window, in place of window.")
    ending_steps: int | None = Field(default=None, ge=1)
    """This many longer steps replace those after the window. Evaluation and the grid take all steps."""
    staleness: int = Field(default=0, ge=0, le=16)
    """How many training steps sampling may run ahead, so that it overlaps with the update."""
    refill: int = Field(default=0, ge=0, le=64)
    """A group whose rewards are all equal is replaced with a new prompt's, up to this many times."""
    negative_prompt: str | None = Field(default=None, description="For the prompts that have none of their own.")

    @model_validator(mode="after")
    def _consistent(self) -> RolloutSettings:
        if self.sigmas is not None:
            self._derive("steps", len(self.sigmas) - (self.sigmas[-1] == 0), "sigmas")
        if self.branches is not None:
            if self.branches[0] < 2 or min(self.branches) < 1:
                raise ValueError("branches: the first must be at least 2, to compare with, and the others at least 1")
            self._derive("n", math.prod(self.branches), "branches")
        if (schedule := self.window_schedule) is not None:
            if self.window is not None:
                raise ValueError("give window or window_schedule, not both")
            if (schedule.stop or 0) > self.steps:
                raise ValueError(f"window_schedule.stop is {schedule.stop}, past the {self.steps} steps")
            if schedule.kind == "random" and {"every", "stride"} & schedule.model_fields_set:
                raise ValueError("window_schedule: every and stride are for a sliding window")
            sliding_window(0, size=schedule.size, within=schedule.within(self.steps))
        if self.draft and self.ending_steps is not None:
            raise ValueError("draft and ending_steps both shorten the steps after the window: give one of them")
        if self.ending_steps is not None and self.ending_steps >= (remaining := self.steps - self.window_end(0)):
            earlier = "window_schedule.stop" if schedule and schedule.kind == "random" else "the window"
            raise ValueError(
                f"ending_steps is {self.ending_steps}, which shortens nothing: the window leaves {max(remaining, 0)} "
                f"of the {self.steps} steps. Lower it, or move {earlier} to earlier steps"
            )
        return self

    def _derive(self, name: str, value: int, source: str) -> None:
        if name in self.model_fields_set and getattr(self, name) != value:
            raise ValueError(f"{name} is {getattr(self, name)}, but {source} make {value}: leave {name} out")
        if value < 2:
            raise ValueError(f"{source} must make at least 2 {name}")
        object.__setattr__(self, name, value)

    def window_at(self, step: int, group_seeds: Sequence[int]) -> Any:
        """The argument `window=` of a training step."""
        if (schedule := self.window_schedule) is None:
            return self.window
        within = schedule.within(self.steps)
        if schedule.kind == "random":
            return [random_window(seed, size=schedule.size, within=within) for seed in group_seeds]
        return sliding_window(step, size=schedule.size, within=within, every=schedule.every, stride=schedule.stride)

    def window_end(self, step: int) -> int:
        """The first denoising step after a training step's window.

        With random windows it is the first after every possible window, since all groups of a batch have one schedule.
        """
        if self.window_schedule and self.window_schedule.kind == "random":
            return self.window_schedule.within(self.steps).stop
        return max(self.window_at(step, ()) or range(self.steps - 1)) + 1

    def image_options(self) -> dict[str, Any]:
        """The arguments that training and the grid have in common."""
        return self.model_dump(include={*ImageOptions.model_fields, "negative_prompt"})


_OrJustKind = BeforeValidator(lambda value: {"kind": value} if isinstance(value, str) else value)
# YAML reads 1e-8 as text, so text that is a number becomes one.
_Option = Annotated[StrictBool | StrictInt | float | tuple[float, ...] | str | None, Field(union_mode="left_to_right")]


class OptimizerSettings(Strict):
    """Any other setting is an argument of the optimiser's class."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, _Option] = Field(init=False)
    kind: str = "adamw"
    """A class of torch.optim, or any other as `module:Class` or `file.py:Class`."""


class ScheduleSettings(Strict):
    kind: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls towards 0 after the warm-up."""
    warmup: int = Field(default=0, ge=0)
    """Training steps over which the learning rate rises linearly."""

    def factor(self, step: int, steps: int) -> float:
        """The share of the learning rate for a step, from 0 to `steps` - 1."""
        if step < self.warmup:
            return (step + 1) / self.warmup
        done = (step - self.warmup) / (steps - self.warmup)
        return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[self.kind]


class UpdateSettings(Strict):
    optimizer: Annotated[OptimizerSettings, _OrJustKind] = OptimizerSettings()
    """The optimiser's kind, or a mapping of its kind and its arguments."""
    schedule: Annotated[ScheduleSettings, _OrJustKind] = ScheduleSettings()
    """The learning rate's schedule: its kind, or a mapping of its kind and its warm-up."""
    learning_rate: float = Field(default=3e-4, gt=0)
    """The optimiser's learning rate. For full weights, the default is 1e-5."""
    weight_decay: float = Field(default=1e-4, ge=0, description="The optimiser's weight decay.")
    max_grad_norm: float = Field(default=1.0, gt=0, description="The gradient is clipped to this norm.")
    clip_range: float = Field(default=1e-4, gt=0)
    """The probability ratio is clipped to 1 plus or minus this. For guard the default is 2e-6, and for awm 1."""
    max_advantage: float = Field(default=5.0, gt=0, description="Advantages are clipped to plus or minus this.")
    advantage_std: Literal["group", "batch"] = "group"
    """Whose standard deviation scales the advantages: each group's, or that of the whole step's rewards."""
    normalize_rewards: Literal["together", "separately"] = "together"
    """Whether advantages come from the rewards' weighted sum, or are the weighted sum of each one's advantages."""
    kl: float = Field(default=0.0, ge=0)
    """The weight of the KL to the base model, on Flow-GRPO's scale."""
    minibatches: int = Field(default=1, ge=1)
    """Optimiser steps for each rollout. For art the default is 2."""
    micro_batch_size: int = Field(default=8, ge=1)
    """Samples in a forward pass."""
    step_fraction: float = Field(default=1.0, gt=0, le=1)
    """The share of the window's steps, or of `noise_steps`, that is trained on, drawn anew for each micro-batch."""
    noise_steps: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(min_length=1)] | None = None
    """For nft and awm: the denoising steps at whose noise levels they train. By default all."""
    guidance_scale: float | None = Field(default=None, ge=0, le=1000)
    """For nft, awm and dpo: the guidance of the trained prediction. By default the rollout's."""
    compile: bool | None = None
    """Compile the trainer's repeated blocks, without changing its log-probs. By default as service.compile."""
    gradient_checkpointing: bool = Field(default=False, description="Recompute activations to save memory.")


class EmaSettings(Strict):
    decay: float = Field(default=0.9, gt=0, lt=1)
    """After each training step, EMA = decay × EMA + (1 − decay) × trained weights."""
    name: str | None = None
    """The EMA's name on the service. By default the policy's name, followed by -ema."""


class EvaluationSettings(Strict):
    prompts: Path | None = None
    """Held-out prompts, relative to the config file. An unconditional model needs none."""
    reward: Rewards | None = None
    """The held-out prompts' own reward, written like the job's. By default the job's."""
    every: int = Field(default=10, ge=1, description="Training steps between evaluations.")
    n: int = Field(default=1, ge=1)
    """Samples for each prompt."""
    steps: int | None = Field(default=None, ge=1)
    """Denoising steps. By default the rollout's."""


class GridSettings(Strict):
    images: int = Field(default=8, ge=1, le=64, description="How many of the first prompts the grid shows.")
    steps: int | None = Field(default=None, ge=1)
    """Denoising steps. By default the rollout's."""


class CheckpointSettings(Strict):
    every: int = Field(default=10, ge=1, description="Training steps between checkpoints. The last is always saved.")
    keep: int = Field(default=2, ge=1, description="How many of the newest checkpoints stay.")

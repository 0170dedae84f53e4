"""The settings of `rlserve train`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from rlserve.config import ServeConfig, Strict, parse, read_yaml
from rlserve.diffusion.settings import ImageOptions, RolloutOptions
from rlserve.errors import ConfigError
from rlserve.training.windows import sliding_window


class LoraSettings(Strict):
    rank: int = Field(default=32, ge=1)
    alpha: float = Field(default=64, gt=0)
    targets: Annotated[tuple[str, ...], Field(min_length=1)] = ("to_q", "to_k", "to_v", "to_out.0")
    """The endings of the adapted layers' names."""
    init: Literal["gaussian", "kaiming"] = "gaussian"
    """How A starts. B starts at zero."""


class WindowSchedule(Strict):
    kind: Literal["sliding", "random"]
    size: int = Field(ge=1)
    start: int = Field(default=0, ge=0)
    stop: int | None = Field(default=None, ge=1)
    """Windows lie in range(start, stop). By default that leaves out only the last step."""
    every: int = Field(default=25, ge=1)
    """Training steps after which a sliding window moves."""
    stride: int = Field(default=1, ge=1)

    def within(self, steps: int) -> range:
        return range(self.start, self.stop or steps - 1)


class RolloutSettings(RolloutOptions):
    """Beside these it has every sampling setting, which goes to `rollout` as it is."""

    groups: int = Field(default=8, ge=1)
    """Prompts in a training step, over all ranks."""
    n: int = Field(default=8, ge=2)
    """Samples for each prompt."""
    steps: int = Field(default=10, ge=2)
    """Denoising steps."""
    window: Annotated[tuple[int, ...], Field(min_length=1)] | None = None
    """The steps that are stochastic and trained on. By default all but the last."""
    window_schedule: WindowSchedule | None = None
    staleness: int = Field(default=0, ge=0, le=16)
    """How many steps ahead sampling runs, beside the update."""
    negative_prompt: str | None = None

    @model_validator(mode="after")
    def _consistent(self) -> RolloutSettings:
        if (schedule := self.window_schedule) is not None:
            if self.window is not None:
                raise ValueError("give window or window_schedule, not both")
            if (schedule.stop or 0) > self.steps:
                raise ValueError(f"window_schedule.stop is {schedule.stop}, past the {self.steps} steps")
            if schedule.kind == "random" and {"every", "stride"} & schedule.model_fields_set:
                raise ValueError("window_schedule: every and stride are for a sliding window")
            sliding_window(0, size=schedule.size, within=schedule.within(self.steps))
        return self

    def image_options(self) -> dict[str, Any]:
        """The arguments that training and the grid have in common."""
        return self.model_dump(include={*ImageOptions.model_fields, "negative_prompt"})


class UpdateSettings(Strict):
    learning_rate: float = Field(default=3e-4, gt=0)
    weight_decay: float = Field(default=1e-4, ge=0)
    max_grad_norm: float = Field(default=1.0, gt=0)
    clip_range: float = Field(default=1e-4, gt=0)
    max_advantage: float = Field(default=5.0, gt=0)
    advantage_std: Literal["group", "batch"] = "group"
    """Whose standard deviation scales the advantages: each group's, or that of the whole step's rewards."""
    kl: float = Field(default=0.0, ge=0)
    """The weight of the KL to the base model, on Flow-GRPO's scale."""
    minibatches: int = Field(default=1, ge=1)
    """Optimiser steps for each rollout."""
    micro_batch_size: int = Field(default=8, ge=1)
    """Samples in a forward pass."""
    step_fraction: float = Field(default=1.0, gt=0, le=1)
    """The share of the recorded steps that is trained on, drawn anew for each micro-batch."""
    gradient_checkpointing: bool = False


class GridSettings(Strict):
    images: int = Field(default=8, ge=1, le=64)
    steps: int | None = Field(default=None, ge=1)
    """Denoising steps. By default the rollout's."""


class CheckpointSettings(Strict):
    every: int = Field(default=10, ge=1)
    keep: int = Field(default=2, ge=1)


class TrainConfig(Strict):
    refused_with = ConfigError

    model: str = Field(min_length=1)
    """A Hugging Face id or a diffusers folder."""
    revision: str | None = None
    """Its branch, tag or commit. It is resolved once, for the trainer, its service, and every restart of the run."""
    variant: str | None = None
    """Which weights files to load, such as fp16."""
    reward: str = Field(min_length=1)
    """color:CHANNEL, compressibility, classifier:MODEL:LABEL or module:function."""
    steps: int = Field(ge=1)
    """Training steps: one publish, one rollout and one update each."""
    prompts: Path | None = None
    """A text, JSON Lines or CSV file, relative to the config file. An unconditional model needs none."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    dtype: Literal["float32", "bfloat16"] | None = None
    """The base model's, here and in the service. By default bfloat16 on a GPU. The adapter is always float32."""
    name: str = "policy"
    """The adapter's name on the service."""
    service: dict[str, Any] = Field(default_factory=dict)
    """Settings of `rlserve serve`, for the service that the job starts."""
    connect: str | None = Field(default=None, min_length=1)
    """A running service instead: its URL, or its Ray cluster's address, or "auto"."""
    application: str = "rlserve"
    """The name of the running service on that Ray cluster."""
    lora: LoraSettings = LoraSettings()
    rollout: RolloutSettings = RolloutSettings()
    update: UpdateSettings = UpdateSettings()
    grid: GridSettings = GridSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()

    @model_validator(mode="after")
    def _consistent(self) -> TrainConfig:
        if self.connect and self.service:
            raise ValueError("give service, to start one, or connect, to use a running one; not both")
        if self.application != "rlserve" and (self.connect is None or "://" in self.connect):
            raise ValueError("application goes with a Ray address in connect")
        if shared := sorted({"model", "revision", "variant", "dtype"} & set(self.service)):
            raise ValueError(f"service.{shared[0]}: set {shared[0]} at the top, where the trainer shares it")
        self.serve_config()
        return self

    def serve_config(self) -> ServeConfig:
        return parse(ServeConfig, self.model_dump(include={"model", "revision", "variant"}) | self.service, "service")


def load_config(path: str | Path) -> TrainConfig:
    config = parse(TrainConfig, read_yaml(path), str(path))
    if config.prompts is None:
        return config
    return config.model_copy(update={"prompts": Path(path).absolute().parent / config.prompts.expanduser()})

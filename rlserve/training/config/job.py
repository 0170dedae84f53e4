"""A whole training config, and the rules that span its sections."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, PrivateAttr, Tag, model_validator

from rlserve.config import ServeConfig, Strict, parse
from rlserve.errors import ConfigError
from rlserve.training.config.sections import (
    AwmSettings,
    CheckpointSettings,
    DenoiserNames,
    DpoSettings,
    EmaSettings,
    EvaluationSettings,
    GridSettings,
    LoraSettings,
    NftSettings,
    RolloutSettings,
    UpdateSettings,
    WeightedReward,
)

# The settings that only some algorithms use.
_USED_BY = {
    "rollout.window": ("grpo", "guard"),
    "rollout.window_schedule": ("grpo", "guard"),
    "rollout.branches": ("grpo", "guard"),
    "rollout.ending_steps": ("grpo", "guard"),
    "rollout.integer_timesteps": ("grpo", "guard"),
    "rollout.sampler": ("grpo", "guard"),
    "rollout.noise_level": ("grpo", "guard"),
    "update.clip_range": ("grpo", "guard", "awm"),
    "update.kl": ("grpo", "guard", "nft", "awm"),
    "update.max_advantage": ("grpo", "guard", "nft", "awm"),
    "update.advantage_std": ("grpo", "guard", "nft", "awm"),
    "update.step_fraction": ("grpo", "guard", "nft", "awm"),
    "update.noise_steps": ("nft", "awm"),
    "update.guidance_scale": ("nft", "awm", "dpo"),
    "nft": ("nft",),
    "awm": ("awm",),
    "dpo": ("dpo",),
}


def _form(value: Any) -> str:
    return "[mapping]" if isinstance(value, dict | WeightedReward) else "[spec]"


# A discriminator picks one alternative, so that only that one's problem is reported.
_Spec = Annotated[str, Field(min_length=1), Tag("[spec]")]
_Entry = Annotated[_Spec | Annotated[WeightedReward, Tag("[mapping]")], Discriminator(_form)]
_Rewards = Annotated[
    _Spec | Annotated[dict[str, _Entry], Field(min_length=1), Tag("[mapping]")],
    Discriminator(_form),
]
_Full = Annotated[
    Annotated[bool, Tag("[flag]")] | Annotated[DenoiserNames, Tag("[list]")],
    Discriminator(lambda value: "[list]" if isinstance(value, list | tuple) else "[flag]"),
]
_FULL_LEARNING_RATE = 1e-5
_CLIP_RANGES = {"guard": 2e-6, "awm": 1.0}  # from their recipes: their ratios are on other scales than GRPO's


class TrainConfig(Strict):
    refused_with = ConfigError

    model: str = Field(min_length=1)
    """A Hugging Face id or a diffusers folder."""
    revision: str | None = None
    """Its branch, tag or commit. It is resolved once, for the trainer, its service, and every restart of the run."""
    variant: str | None = None
    """Which weights files to load, such as fp16."""
    algorithm: Literal["grpo", "guard", "nft", "awm", "dpo"] = "grpo"
    reward: _Rewards
    """A spec, or several rewards by name."""
    max_unscored: float = Field(default=0.25, ge=0, lt=1)
    """The share of a step's or an evaluation's samples that the rewards may fail to score. More stop the job."""
    allow_changed_reward: bool = False
    """Resume a run although the code or the model of a reward has changed."""
    steps: int = Field(ge=1)
    """Training steps: one publish, one rollout and one update each."""
    prompts: Path | None = None
    """A prompt file, relative to the config file. An unconditional model needs none."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    dtype: Literal["float32", "bfloat16"] | None = None
    """The base model's, here and in the service. By default bfloat16 on a GPU. Updates are made in float32."""
    name: str = "policy"
    """The policy's name on the service."""
    full: _Full = False
    """Train the denoiser's own weights instead of an adapter. Where a model has two, a list chooses among them."""
    durable: bool = True
    """False spares the service writing each step's full weights to its disk. The result is always written."""
    service: dict[str, Any] = Field(default_factory=dict)
    """Settings of `rlserve serve`, for the service that the job starts."""
    connect: str | None = Field(default=None, min_length=1)
    """A running service instead: its URL, or its Ray cluster's address, or "auto"."""
    application: str = "rlserve"
    """The name of the running service on that Ray cluster."""
    sleep: bool | None = None
    """Whether the service sleeps during the update. By default, if the job starts it on the trainer's GPUs."""
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    lora: LoraSettings = LoraSettings()
    rollout: RolloutSettings = RolloutSettings()
    update: UpdateSettings = UpdateSettings()
    nft: NftSettings | None = None
    awm: AwmSettings | None = None
    dpo: DpoSettings | None = None
    ema: EmaSettings | None = None
    evaluation: EvaluationSettings | None = None
    grid: GridSettings = GridSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()

    _written: dict[str, str] = PrivateAttr(default_factory=dict)  # what `load_config` made absolute, as the file has it

    @model_validator(mode="before")
    @classmethod
    def _add_the_algorithms_section(cls, values: Any) -> Any:
        name = values.get("algorithm") if isinstance(values, dict) else None
        return values | {name: {}} if name in ("nft", "awm", "dpo") and values.get(name) is None else values

    @model_validator(mode="before")
    @classmethod
    def _slow_down_full_weights(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("full") and isinstance(update := values.get("update", {}), dict):
            return values | {"update": {"learning_rate": _FULL_LEARNING_RATE} | update}
        return values

    @model_validator(mode="after")
    def _consistent(self) -> TrainConfig:
        self._check_weights()
        self._check_algorithm()
        self._check_rewards()
        self._check_service()
        if self.algorithm in _CLIP_RANGES and not self.sets_clip_range:
            object.__setattr__(self, "update", self._update_with(_CLIP_RANGES[self.algorithm]))
        return self

    @property
    def sets_clip_range(self) -> bool:
        return "clip_range" in self.update.model_fields_set

    def _update_with(self, clip_range: float) -> UpdateSettings:
        """It still counts as unset, so that a resumed run can keep the default that it began with."""
        return UpdateSettings.model_construct(
            self.update.model_fields_set, **dict(self.update) | {"clip_range": clip_range}
        )

    def with_clip_range(self, clip_range: float) -> TrainConfig:
        return self.model_copy(update={"update": self._update_with(clip_range)})

    def _check_weights(self) -> None:
        if self.full and self.lora.model_fields_set:
            raise ValueError(f"lora.{min(self.lora.model_fields_set)}: full weights have no adapter, so leave lora out")
        if not self.full and not self.durable:
            raise ValueError("durable: this setting is for full weights; an adapter is always written")

    def _check_algorithm(self) -> None:
        for setting, users in _USED_BY.items():
            section, _, name = setting.rpartition(".")
            owner = getattr(self, section) if section else self
            if self.algorithm not in users and name in owner.model_fields_set and getattr(owner, name) is not None:
                raise ValueError(f"{setting}: {self.algorithm} doesn't use this setting; it is for {', '.join(users)}")
        if self.rollout.same_noise and self.algorithm not in _USED_BY["rollout.window"]:
            raise ValueError(f"rollout.same_noise: {self.algorithm} adds no noise, so a group would be all one image")
        steps = self.update.noise_steps or ()
        if len(set(steps)) < len(steps) or max(steps, default=0) >= self.rollout.steps:
            raise ValueError(f"update.noise_steps must name distinct steps from 0 to {self.rollout.steps - 1}")
        if self.awm and self.awm.ema_kl and self.ema is None:
            raise ValueError("awm.ema_kl needs an EMA: set ema.decay")
        if self.awm and self.rollout.staleness:
            raise ValueError("rollout.staleness: awm's ratio needs the weights that sampled, so it can't sample ahead")
        if self.ema and self.ema_name == self.name:
            raise ValueError("ema.name must differ from name")

    def _check_rewards(self) -> None:
        if not any(entry.weight for entry in self.rewards.values()):
            raise ValueError("reward: every weight is 0, which leaves nothing to learn")
        if not isinstance(served := self.service.get("rewards", {}), dict):
            raise ValueError("service.rewards must be a mapping from names to rewards")
        for name, entry in self.rewards.items():
            if entry.deployment and self.connect:
                raise ValueError(
                    f"reward.{name}: {next(iter(entry.deployment))} is for a service that the job starts. "
                    "For a running service's reward, give only its name and weight"
                )
            if entry.deployment and name in served:
                raise ValueError(f"reward.{name} is also in service.rewards: give its spec in one place")
            if entry.spec is None and not self.connect and name not in served:
                raise ValueError(f"reward.{name} needs a spec, or an entry of that name in service.rewards")

    def _check_service(self) -> None:
        if self.connect and self.service:
            raise ValueError("give service, to start one, or connect, to use a running one; not both")
        if self.application != "rlserve" and (self.connect is None or "://" in self.connect):
            raise ValueError("application goes with a Ray address in connect")
        if shared := sorted({"model", "revision", "variant", "dtype"} & set(self.service)):
            raise ValueError(f"service.{shared[0]}: set {shared[0]} at the top, where the trainer shares it")
        if self.sleep and self.rollout.staleness:
            raise ValueError("sleep: with rollout.staleness the service samples during the update, so it can't sleep")
        self.serve_config()

    @property
    def rewards(self) -> dict[str, WeightedReward]:
        """`reward` in its longest form."""
        entries = {"reward": self.reward} if isinstance(self.reward, str) else self.reward
        return {name: WeightedReward(spec=each) if isinstance(each, str) else each for name, each in entries.items()}

    @property
    def reward_specs(self) -> dict[str, str]:
        """By name, wherever they are computed. Those of a running service aren't known here."""
        served = {name: each.spec for name, each in self.serve_config().rewards.items()}
        return {name: spec for name, each in self.rewards.items() if (spec := each.spec or served.get(name))}

    @property
    def denoisers(self) -> tuple[str, ...] | None:
        """Those that the job trains, if it has chosen among two."""
        return self.full if isinstance(self.full, tuple) else self.lora.denoisers

    @property
    def trained_steps(self) -> Sequence[int]:
        """The denoising steps at whose noise levels the job may train, at one time or another."""
        rollout = self.rollout
        if self.algorithm not in _USED_BY["rollout.window"]:
            return self.update.noise_steps or range(rollout.steps)
        if rollout.window_schedule:
            return rollout.window_schedule.within(rollout.steps)
        return rollout.window or range(rollout.steps - 1)

    @property
    def ema_name(self) -> str:
        return (self.ema.name if self.ema else None) or f"{self.name}-ema"

    def as_written(self, value: str) -> str:
        """A model or a reward's spec as the config file has it, which stays the same when the file's folder moves."""
        return self._written.get(value, value)

    def service_settings(self) -> dict[str, Any]:
        """`service`, with the rewards that `reward` deploys there."""
        added = {name: {"spec": each.spec, **each.deployment} for name, each in self.rewards.items() if each.deployment}
        return self.service | ({"rewards": self.service.get("rewards", {}) | added} if added else {})

    def serve_config(self) -> ServeConfig:
        shared = self.model_dump(include={"model", "revision", "variant"})
        return parse(ServeConfig, shared | self.service_settings(), "service")

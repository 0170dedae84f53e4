"""The config of `rlserve train`: its top-level settings, the rules that span its sections, and loading it from YAML.

The shared sections are in `sections.py`. An algorithm's own section is in that algorithm's file.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import yaml
from pydantic import Discriminator, Field, PrivateAttr, Tag, create_model, model_validator

from rlserve.config import ServeConfig, Strict, find_path, parse, read_yaml
from rlserve.errors import ConfigError
from rlserve.rewards import absolute_spec
from rlserve.rewards.registry import is_file_path, parse_spec
from rlserve.training.algorithms import ALGORITHMS
from rlserve.training.algorithms.base import Algorithm
from rlserve.training.sections import (
    CheckpointSettings,
    DenoiserNames,
    EmaSettings,
    EvaluationSettings,
    GridSettings,
    LoraSettings,
    RolloutSettings,
    UpdateSettings,
    WeightedReward,
)

_FULL_WEIGHTS_DEFAULTS = {"learning_rate": 1e-5}

# The names of the algorithms, and a field for each one that has a section, come from the table of algorithms.
_SECTIONS = {name: each.section_class for name, each in ALGORITHMS.items() if each.section_class}
if TYPE_CHECKING:
    _AlgorithmName = str
    _AlgorithmSections = Strict
else:
    _AlgorithmName = Literal[tuple(ALGORITHMS)]
    _AlgorithmSections = create_model(
        "_AlgorithmSections", __base__=Strict, **{name: (each | None, None) for name, each in _SECTIONS.items()}
    )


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


class TrainConfig(_AlgorithmSections):
    refused_with = ConfigError

    model: str = Field(min_length=1)
    """A Hugging Face id or a diffusers folder."""
    revision: str | None = None
    """Its branch, tag or commit. It is resolved once, for the trainer, its service, and every restart of the run."""
    variant: str | None = None
    """Which weights files to load, such as fp16."""
    algorithm: _AlgorithmName = "grpo"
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
    """If false, the service doesn't write each step's full weights to its disk. The result is always written."""
    deltas: bool = True
    """If false, each step's full weights are sent whole, and the trainer keeps no copy of them on the host."""
    service: dict[str, Any] = Field(default_factory=dict)
    """Settings of `rlserve serve`, for the service that the job starts."""
    connect: str | None = Field(default=None, min_length=1)
    """A running service instead: its URL, or its Ray cluster's address, or "auto"."""
    application: str = "rlserve"
    """The name of the running service on that Ray cluster."""
    sleep: bool | None = None
    """Whether the service sleeps during the update. By default, if it shares GPUs that can't hold both."""
    ranks: int | None = Field(default=None, ge=1)
    """How many trainer processes the job starts. By default one, or those of torchrun or accelerate."""
    shard: Literal["auto"] | bool = "auto"
    """Whether the ranks split the denoiser, its optimiser state and its averages. By default, if they must to fit."""
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    lora: LoraSettings = LoraSettings()
    rollout: RolloutSettings = RolloutSettings()
    update: UpdateSettings = UpdateSettings()
    ema: EmaSettings | None = None
    evaluation: EvaluationSettings | None = None
    grid: GridSettings = GridSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()

    _written: dict[str, str] = PrivateAttr(default_factory=dict)  # from an absolute path to the file's own spelling

    @model_validator(mode="before")
    @classmethod
    def _add_the_algorithms_section(cls, values: Any) -> Any:
        name = values.get("algorithm") if isinstance(values, dict) else None
        lacks_section = isinstance(name, str) and name in _SECTIONS and values.get(name) is None
        return values | {name: {}} if lacks_section else values

    @model_validator(mode="after")
    def _consistent(self) -> TrainConfig:
        self._check_weights()
        self._check_algorithm()
        self._check_rewards()
        self._check_service()
        defaults = {**self.algorithm_class.update_defaults, **(_FULL_WEIGHTS_DEFAULTS if self.full else {})}
        object.__setattr__(self, "update", self.with_update_defaults(defaults).update)
        return self

    def with_update_defaults(self, defaults: Mapping[str, Any]) -> TrainConfig:
        """A copy with other defaults in `update`. They still count as unset, so a resumed run can replace them."""
        given = self.update.model_fields_set
        values = dict(self.update) | {name: value for name, value in defaults.items() if name not in given}
        return self.model_copy(update={"update": UpdateSettings.model_construct(given, **values)})

    def _check_weights(self) -> None:
        if self.full and self.lora.model_fields_set:
            raise ValueError(f"lora.{min(self.lora.model_fields_set)}: full weights have no adapter, so leave lora out")
        if not self.full and not self.durable:
            raise ValueError("durable: this setting is for full weights; an adapter is always written")
        if not self.full and not self.deltas:
            raise ValueError("deltas: this setting is for full weights; an adapter is always sent whole")

    def _check_algorithm(self) -> None:
        readers: dict[str, list[str]] = {}  # from a setting that only some algorithms read to their names
        for algorithm, each in ALGORITHMS.items():
            for setting in each.reads:
                readers.setdefault(setting, []).append(algorithm)
        for setting, users in (readers | {name: [name] for name in _SECTIONS}).items():
            section, _, name = setting.rpartition(".")
            owner = getattr(self, section) if section else self
            if self.algorithm not in users and name in owner.model_fields_set and getattr(owner, name) is not None:
                raise ValueError(f"{setting}: {self.algorithm} doesn't use this setting; it is for {', '.join(users)}")
        self.algorithm_class.check(self)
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
    def algorithm_class(self) -> type[Algorithm]:
        return ALGORITHMS[self.algorithm]

    @property
    def algorithm_section(self) -> Any:
        """An instance of the algorithm's `section_class`, or None if it has no settings of its own."""
        return getattr(self, self.algorithm) if self.algorithm in _SECTIONS else None

    @property
    def rewards(self) -> dict[str, WeightedReward]:
        """`reward` as a mapping from names to entries, however it was written."""
        entries = {"reward": self.reward} if isinstance(self.reward, str) else self.reward
        return {name: WeightedReward(spec=each) if isinstance(each, str) else each for name, each in entries.items()}

    @property
    def reward_specs(self) -> dict[str, str]:
        """Each reward's spec by name. Those of a running service are left out, since the config doesn't have them."""
        served = {name: each.spec for name, each in self.serve_config().rewards.items()}
        return {name: spec for name, each in self.rewards.items() if (spec := each.spec or served.get(name))}

    @property
    def denoisers(self) -> tuple[str, ...] | None:
        """The denoisers that the job trains, if the config chooses among two. None means all."""
        return self.full if isinstance(self.full, tuple) else self.lora.denoisers

    @property
    def ema_name(self) -> str:
        return (self.ema.name if self.ema else None) or f"{self.name}-ema"

    @property
    def scratch_name(self) -> str:
        """The name under which weights are published only to be evaluated."""
        return f"{self.name}-evaluated"

    @property
    def under_name(self) -> str:
        return f"{self.name}-under"

    def as_written(self, value: str) -> str:
        """A model or a reward's spec as the config file has it, which stays the same when the file's folder moves."""
        return self._written.get(value, value)

    @property
    def replicas_beside_ranks(self) -> int:
        """How many replicas `ranks` puts on its ranks' devices. It is 0 if `service` gives them other places."""
        elsewhere = ("devices", "gpus_per_replica", "worker_resources", "max_replicas")
        if self.ranks is None or self.connect or any(self.service.get(name) for name in elsewhere):
            return 0
        service = self.serve_config()
        return service.replicas if service.replicas * service.parallel.ranks == self.ranks else 0

    def service_settings(self) -> dict[str, Any]:
        """`service`, with the rewards that `reward` deploys there, and by default a replica for the ranks' devices."""
        added = {name: {"spec": each.spec, **each.deployment} for name, each in self.rewards.items() if each.deployment}
        settings = self.service | ({"rewards": self.service.get("rewards", {}) | added} if added else {})
        if self.ranks and not self.connect and not settings.keys() & {"replicas", "max_replicas", "devices"}:
            each = parse(ServeConfig, {"model": self.model} | settings, "service").parallel.ranks
            if self.ranks % each:
                raise ConfigError(
                    f"ranks: {self.ranks} ranks' devices don't divide into replicas of {each}, as service.parallel "
                    f"asks: set ranks={(self.ranks // each + 1) * each}, or set service.replicas",
                    "ranks",
                )
            settings["replicas"] = self.ranks // each
        return settings

    def serve_config(self) -> ServeConfig:
        shared = self.model_dump(include={"model", "revision", "variant"})
        return parse(ServeConfig, shared | self.service_settings(), "service")


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> TrainConfig:
    """Reads a config that means the same in any working directory.

    A `KEY=VALUE` override counts as if the file held it, so its paths are relative to the file too.
    """
    values = read_yaml(path)
    for override in overrides:
        values = _with_value(values, *_parse_override(override))
    folder = Path(path).absolute().parent
    written: dict[str, str] = {}

    def anchor(value: Any, keys: list[str], resolve: Callable[[str, Path], str]) -> Any:
        """A copy of `value` in which the paths at `keys` are absolute. The key "*" matches any key."""
        if keys and isinstance(value, dict):
            return {
                key: anchor(each, keys[1:], resolve) if keys[0] in (key, "*") else each for key, each in value.items()
            }
        if isinstance(value, list):
            return [anchor(each, keys, resolve) for each in value]
        if keys or not isinstance(value, str) or not value:
            return value  # if it is wrong, validation says so
        absolute = resolve(value, folder)
        written[absolute] = value
        return absolute

    for resolve, settings in (
        (_model, ["model"]),
        (_file, ["prompts", "evaluation.prompts", "lora.start_from", "lora.under"]),
        (_service_path, ["service.state_dir", "service.lora_path", "service.lora_dirs"]),
        (_spec, ["reward", "reward.*", "reward.*.spec", "service.rewards.*", "service.rewards.*.spec"]),
    ):
        for setting in settings:
            values = anchor(values, setting.split("."), resolve)
    config = parse(TrainConfig, values, str(path))
    config._written = written
    return config


def _parse_override(override: str) -> tuple[list[str], Any]:
    # Errors don't quote the value, which may be a key or a URL with a password.
    key, equals, text = override.partition("=")
    if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", key):
        raise ConfigError("write each override as KEY=VALUE, such as update.learning_rate=1e-4")
    try:
        return key.split("."), yaml.safe_load(text)
    except yaml.YAMLError:
        raise ConfigError(f"the value of the override {key} isn't YAML: put text in quotes", key) from None


def _with_value(values: dict[str, Any], keys: list[str], value: Any) -> dict[str, Any]:
    first, *rest = keys
    if not rest:
        return values | {first: value}
    section = values.get(first)
    if not isinstance(section, dict | None):
        raise ConfigError(f"can't override {'.'.join(keys)}: {first} is one value, so override all of it", first)
    return values | {first: _with_value(section or {}, rest, value)}


def _file(path: str, folder: Path) -> str:
    return str(folder / Path(path).expanduser())


def _model(model: str, folder: Path) -> str:
    """A name that isn't a folder is left as it is, since it may be a Hugging Face id."""
    return str(find_path(model, folder) or model)


def _service_path(path: str, folder: Path) -> str:
    return str(find_path(path, folder) or _file(path, folder))


def _spec(spec: str, folder: Path) -> str:
    kind, _, argument = spec.partition(":")
    model, colon, label = argument.partition(":")
    if kind == "classifier" and model:
        return f"{kind}:{_model(model, folder)}{colon}{label}"
    if parse_spec(spec, folder)[0] == "custom" and not is_file_path(kind):
        # This refuses a module that is both beside the config and in the working directory.
        find_path(f"{kind.replace('.', '/')}.py", folder)
    return absolute_spec(spec, folder)

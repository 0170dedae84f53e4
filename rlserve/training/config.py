"""The config of `rlserve train`: its top-level settings, the rules that span its sections, and loading it from YAML.

The shared sections are in `sections.py`. An algorithm's own section is in that algorithm's file.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import Discriminator, Field, PrivateAttr, Tag, create_model, model_validator

import rlserve  # the algorithms import this file, so it reaches them as `rlserve.algorithms` when it needs them
from rlserve import user_code
from rlserve.config import ServeConfig, Strict, find_path, parse, read_yaml
from rlserve.errors import ConfigError
from rlserve.rewards import absolute_spec
from rlserve.rewards.registry import parse_spec
from rlserve.training import sections

HELD_OUT = "evaluation."  # before the names of the evaluation's own rewards, where they stand beside the others
_FULL_WEIGHTS_DEFAULTS = {"learning_rate": 1e-5}
_Full = Annotated[
    Annotated[bool, Tag("[flag]")] | Annotated[sections.DenoiserNames, Tag("[list]")],
    Discriminator(lambda value: "[list]" if isinstance(value, list | tuple) else "[flag]"),
]


class TrainConfig(Strict):
    refused_with = ConfigError

    model: str = Field(min_length=1)
    """A Hugging Face id or a diffusers folder."""
    revision: str | None = None
    """The model's branch, tag or commit. It is resolved once, for the trainer, its service and every resume."""
    variant: str | None = None
    """Which weights files to load, such as fp16."""
    algorithm: str = "grpo"
    """grpo, guard, nft, awm, dpo or art; or a class of your own, as `file.py:Class` or `module:Class`."""
    reward: sections.Rewards
    """A reward's spec, such as pickscore or file.py:function; or a mapping from names to several rewards."""
    max_unscored: float = Field(default=0.25, ge=0, lt=1)
    """The share of a step's or an evaluation's samples that the rewards may fail to score. More stop the job."""
    allow_changed_reward: bool = False
    """Resume a run although the code or the model of a reward has changed."""
    steps: int = Field(ge=1)
    """Training steps: one publish, one rollout and one update each."""
    prompts: Path | None = None
    """A prompt file, relative to the config file. An unconditional model needs none."""
    seed: int = Field(default=0, ge=0, lt=2**32, description="Decides the first weights and every sample.")
    dtype: Literal["float32", "bfloat16"] | None = None
    """The base model's dtype in the trainer and the service. By default bfloat16 on a GPU, and else float32."""
    name: str = "policy"
    """The policy's name on the service."""
    full: _Full = False
    """Train the denoiser's own weights instead of an adapter. With two denoisers, a list chooses among them."""
    durable: bool = True
    """If false, the service doesn't write each step's full weights to its disk. The result is always written."""
    deltas: bool = True
    """If false, each step's full weights are sent whole, and the trainer keeps no copy of them on the host."""
    service: dict[str, Any] = Field(default_factory=dict)
    """Settings of `rlserve serve`, for the service that the job starts."""
    connect: str | None = Field(default=None, min_length=1)
    """Use a running service instead of starting one: its URL, or its Ray cluster's address, or "auto"."""
    application: str = "rlserve"
    """The name of the running service on that Ray cluster."""
    sleep: bool | None = None
    """Whether the service sleeps during the update. By default it does if one GPU can't hold it and the trainer."""
    ranks: int | None = Field(default=None, ge=1)
    """How many trainer processes the job starts. By default one, or those of torchrun or accelerate."""
    shard: Literal["auto"] | bool = "auto"
    """Whether the ranks split the denoiser and its training state with FSDP2. auto does if it won't fit whole."""
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Where else metrics are logged."""
    lora: sections.LoraSettings = sections.LoraSettings()
    rollout: sections.RolloutSettings = sections.RolloutSettings()
    update: sections.UpdateSettings = sections.UpdateSettings()
    ema: sections.EmaSettings | None = None
    evaluation: sections.EvaluationSettings | None = None
    grid: sections.GridSettings = sections.GridSettings()
    checkpoint: sections.CheckpointSettings = sections.CheckpointSettings()

    _written: dict[str, str] = PrivateAttr(default_factory=dict)  # from an absolute path to the file's own spelling
    _objects: list[user_code.Given] = PrivateAttr(default_factory=list)  # which some of its specs stand for
    _section: Any = PrivateAttr(default=None)  # the algorithm's settings as given; a user's class may not pickle

    @model_validator(mode="wrap")
    @classmethod
    def _with_the_algorithms_section(cls, values: Any, validate: Callable[[Any], TrainConfig]) -> TrainConfig:
        """Which sections a config may have depends on its algorithm, so that section is no field."""
        if not isinstance(values, dict) or not isinstance(spec := values.get("algorithm", "grpo"), str):
            return validate(values)
        algorithm, values = _find_algorithm(spec), dict(values)
        if (section := values.pop(algorithm.section_name, None)) is None:
            section = {}
        if algorithm.section_class:
            # It is parsed inside a parent, so that an error has the section's name.
            field: dict[str, Any] = {algorithm.section_name: (algorithm.section_class, ...)}
            parse(create_model("Section", __base__=Strict, **field), {algorithm.section_name: section})
        for name, other in rlserve.algorithms.ALGORITHMS.items():
            if values.pop(other.section_name, None) is not None:
                raise ValueError(f"{other.section_name}: {spec} doesn't use this setting; it is for {name}")
        config = validate(values)
        config._section = section
        return config

    @model_validator(mode="after")
    def _consistent(self) -> TrainConfig:
        defaults = {**self.algorithm_class.update_defaults, **(_FULL_WEIGHTS_DEFAULTS if self.full else {})}
        object.__setattr__(self, "update", self.with_update_defaults(defaults).update)
        self._check_weights()
        self._check_algorithm()
        self._check_rewards("reward")
        if self.held_out:
            self.held_out._check_rewards("evaluation.reward")
        self._check_service()
        return self

    def with_update_defaults(self, defaults: Mapping[str, Any]) -> TrainConfig:
        """A copy with other defaults in `update`. They still count as unset, so a resumed run can replace them."""
        given = self.update.model_fields_set
        checked = parse(sections.UpdateSettings, dict(defaults), "the algorithm's update_defaults")
        values = dict(self.update) | {name: getattr(checked, name) for name in defaults.keys() - given}
        return self.model_copy(update={"update": sections.UpdateSettings.model_construct(given, **values)})

    def _check_weights(self) -> None:
        if self.full and self.lora.model_fields_set:
            raise ValueError(f"lora.{min(self.lora.model_fields_set)}: full weights have no adapter, so leave lora out")
        if not self.full and not self.durable:
            raise ValueError("durable: this setting is for full weights; an adapter is always written")
        if not self.full and not self.deltas:
            raise ValueError("deltas: this setting is for full weights; an adapter is always sent whole")

    def _check_algorithm(self) -> None:
        readers: dict[str, list[str]] = {}  # from a setting that only some algorithms read to their names
        for algorithm, each in rlserve.algorithms.ALGORITHMS.items():
            for setting in each.reads:
                readers.setdefault(setting, []).append(algorithm)
        for setting, users in readers.items():
            section, _, name = setting.partition(".")
            owner = getattr(self, section)
            given = name in owner.model_fields_set and all(getattr(owner, name) is not off for off in (None, False))
            if given and setting not in self.algorithm_class.reads:
                own = ", and for a class that lists it in `reads`" if ":" in self.algorithm else ""
                raise ValueError(
                    f"{setting}: {self.algorithm} doesn't use this setting; it is for {', '.join(users)}{own}"
                )
        self.algorithm_class.check(self)
        if self.ema and self.ema_name == self.name:
            raise ValueError("ema.name must differ from name")

    def _check_rewards(self, setting: str) -> None:
        if not any(entry.weight for entry in self.rewards.values()):
            raise ValueError(f"{setting}: every weight is 0, which leaves nothing to learn")
        if not isinstance(served := self.service.get("rewards", {}), dict):
            raise ValueError("service.rewards must be a mapping from names to rewards")
        for name, entry in self.rewards.items():
            if entry.deployment and self.connect:
                raise ValueError(
                    f"{setting}.{name}: {next(iter(entry.deployment))} is for a service that the job starts. "
                    "For a running service's reward, give only its name and weight"
                )
            if entry.deployment and name in served:
                raise ValueError(f"{setting}.{name} is also in service.rewards: give its spec in one place")
            if entry.spec is None and not self.connect and name not in served:
                raise ValueError(f"{setting}.{name} needs a spec, or an entry of that name in service.rewards")
            if entry.per_group and self.evaluation and self.evaluation.n == 1 and not self.held_out:
                raise ValueError(
                    f"{setting}.{name} has per_group, and the evaluation samples each prompt once: raise evaluation.n, "
                    "or give an evaluation.reward that scores single images"
                )

    def _check_service(self) -> None:
        if self.connect and self.service:
            raise ValueError("give service, to start one, or connect, to use a running one; not both")
        if self.application != "rlserve" and (self.connect is None or "://" in self.connect):
            raise ValueError("application goes with a Ray address in connect")
        if shared := sorted({"model", "revision", "variant", "dtype"} & set(self.service)):
            raise ValueError(f"service.{shared[0]}: set {shared[0]} at the top, where the trainer shares it")
        service, has_rank = self.serve_config(), not (self.full or self.lora.start_from)
        if has_rank and service.compile and self.lora.rank > service.max_lora_rank:
            raise ValueError("service.max_lora_rank is below lora.rank: raise it, or leave it out")
        if self.sleep and self.rollout.staleness:
            raise ValueError("sleep: with rollout.staleness the service samples during the update, so it can't sleep")
        if served := [name for name, each in service.rewards.items() if each.spec in user_code.GIVEN]:
            raise ValueError(f"reward.{served[0]}: the service can't run an object, so give it as file.py:name")

    @property
    def algorithm_class(self) -> type[rlserve.algorithms.Algorithm]:
        return _find_algorithm(self.algorithm)

    @property
    def algorithm_section(self) -> Any:
        """An instance of the algorithm's `section_class`, or None if it has no settings of its own."""
        return (kind := self.algorithm_class.section_class) and parse(kind, self._section)

    @property
    def rewards(self) -> dict[str, sections.WeightedReward]:
        """`reward` as a mapping from names to entries, however it was written."""
        entries = {"reward": self.reward} if isinstance(self.reward, str) else self.reward
        return {
            name: sections.WeightedReward(spec=each) if isinstance(each, str) else each
            for name, each in entries.items()
        }

    @property
    def held_out(self) -> TrainConfig | None:
        """If the evaluation has a reward of its own, this config with that as its `reward`."""
        if self.evaluation is None or self.evaluation.reward is None:
            return None
        evaluation = self.evaluation.model_copy(update={"reward": None})
        return self.model_copy(update={"reward": self.evaluation.reward, "evaluation": evaluation})

    @property
    def all_rewards(self) -> dict[str, sections.WeightedReward]:
        """`rewards`, and the evaluation's own as evaluation.NAME."""
        own = self.held_out.rewards if self.held_out else {}
        return self.rewards | {HELD_OUT + name: entry for name, entry in own.items()}

    @property
    def reward_specs(self) -> dict[str, str]:
        """Each reward's spec by name. Those of a running service are left out, since the config doesn't have them."""
        served = {name: each.spec for name, each in self.serve_config().rewards.items()}
        specs = {name: each.spec or served.get(name.removeprefix(HELD_OUT)) for name, each in self.all_rewards.items()}
        return {name: spec for name, spec in specs.items() if spec}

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
        added: dict[str, Any] = {}
        for name, entry in self.all_rewards.items():
            served = {"spec": entry.spec, **entry.deployment} | ({"per_group": True} if entry.per_group else {})
            if entry.deployment and added.setdefault(name := name.removeprefix(HELD_OUT), served) != served:
                raise ConfigError(f"evaluation.reward.{name} differs from reward.{name}: rename one", "evaluation")
        settings = self.service | ({"rewards": self.service.get("rewards", {}) | added} if added else {})
        if settings.get("compile") and self.lora.rank > ServeConfig.model_fields["max_lora_rank"].default:
            settings.setdefault("max_lora_rank", self.lora.rank)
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


def _find_algorithm(spec: str) -> type[rlserve.algorithms.Algorithm]:
    built_in, base = rlserve.algorithms.ALGORITHMS, rlserve.algorithms.Algorithm
    if ":" not in spec and spec not in built_in:
        raise ValueError(f"algorithm: {spec!r} is none of {list(built_in)}, and no class as file.py:Class")
    try:
        found = built_in.get(spec) or user_code.find(spec)
    except Exception as error:  # importing runs the user's code
        raise ValueError(f"algorithm: can't load {spec}: {user_code.failure(error)}") from error
    if not (isinstance(found, type) and issubclass(found, base)) or inspect.isabstract(found):
        raise ValueError(f"algorithm: {spec} must be a subclass of rlserve.algorithms.Algorithm with a method `loss`")
    name, kind = found.section_name, found.section_class
    if (name or kind) and not (name and name not in TrainConfig.model_fields and kind and issubclass(kind, Strict)):
        raise ValueError(
            f"algorithm: for settings of its own, {spec} needs a section_class, which subclasses Strict, and a "
            "section_name that is no other setting's name"
        )
    return found


def load_config(source: str | Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> TrainConfig:
    """Reads a config that means the same in any working directory. A dict's paths start from the current one.

    A `KEY=VALUE` override counts as if the file held it, so its paths are relative to the file too.
    """
    path = "" if isinstance(source, Mapping) else str(source)
    values = dict(source) if isinstance(source, Mapping) else read_yaml(path)
    for override in overrides:
        values = _with_value(values, *_parse_override(override))
    folder = Path(path).parent.absolute()
    written: dict[str, str] = {}
    objects: list[user_code.Given] = []

    def anchor(value: Any, keys: list[str], resolve: Callable[[str, Path], str]) -> Any:
        """A copy of `value` in which the paths at `keys` are absolute. The key "*" matches any key."""
        if keys and isinstance(value, dict):
            return {
                key: anchor(each, keys[1:], resolve) if keys[0] in (key, "*") else each for key, each in value.items()
            }
        if isinstance(value, list):
            return [anchor(each, keys, resolve) for each in value]
        if not keys and callable(value) and resolve in (_code, _spec):
            objects.append(given := user_code.Given(value))
            written[given.spec] = given.name
            return given.spec
        if keys or not isinstance(value, str | Path) or not value:
            return value  # if it is wrong, validation says so
        absolute = resolve(str(value), folder)
        written[absolute] = str(value)
        return absolute

    for resolve, settings in (
        (_model, ["model"]),
        (_code, ["algorithm", "update.optimizer", "update.optimizer.kind"]),
        (_file, ["prompts", "evaluation.prompts", "lora.start_from", "lora.under"]),
        (_service_path, ["service.state_dir", "service.lora_path", "service.lora_dirs"]),
        (_spec, ["reward", "reward.*", "reward.*.spec", "service.rewards.*", "service.rewards.*.spec"]),
        (_spec, ["evaluation.reward", "evaluation.reward.*", "evaluation.reward.*.spec"]),
    ):
        for setting in settings:
            values = anchor(values, setting.split("."), resolve)
    config = parse(TrainConfig, values, path)
    config._written, config._objects = written, objects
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


def _code(spec: str, folder: Path) -> str:
    source, _, name = spec.rpartition(":")
    return f"{_file(source, folder)}:{name}" if user_code.is_file_path(source) else spec


def _spec(spec: str, folder: Path) -> str:
    kind, _, argument = spec.partition(":")
    model, colon, label = argument.partition(":")
    if kind == "classifier" and model:
        return f"{kind}:{_model(model, folder)}{colon}{label}"
    if parse_spec(spec, folder)[0] == "custom" and not user_code.is_file_path(kind):
        # This refuses a module that is both beside the config and in the working directory.
        find_path(f"{kind.replace('.', '/')}.py", folder)
    return absolute_spec(spec, folder)

"""What rlserve needs from verl's configuration, checked once and kept as plain data: the model and the rewards."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, model_validator

from rlserve.config import Parallel, ServeConfig, ServedReward, Strict, parse
from rlserve.errors import ConfigError
from rlserve.prompts import is_chat

OPTIONS = "actor_rollout_ref.rollout.engine_kwargs.rlserve"
SD3 = "StableDiffusion3Pipeline"
QWEN_IMAGE = "QwenImagePipeline"
QWEN_EDIT = "QwenImageEditPlusPipeline"
QWEN_21 = "QwenImage21Pipeline"
WAN = "WanPipeline"
FLUX = "FluxPipeline"
_ARCHITECTURES = SD3, QWEN_IMAGE, QWEN_EDIT, QWEN_21, WAN, FLUX
_ALGORITHMS = {WAN: ["dance_grpo"], FLUX: ["dance_grpo"], QWEN_21: ["flow_grpo", "diffusion_nft"]}  # others: any
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_FROM_VERL = {"model", "replicas", "max_replicas", "devices", "address"}
_WAITING_CALLS = 800  # Ray runs 1,000 calls of a reward worker at once, and verl-omni spreads the calls at random
# `ocr` is among these because it reads `ground_truth`.
_IGNORES_THE_PROMPT = re.compile(r"(ocr|compressibility)$|(color|classifier):|ocr:https?:")


class Options(Strict):
    attach: str | None = Field(default=None, min_length=1)
    """A running service: its URL, or its application's name on the job's Ray cluster. By default one is started."""
    serve: dict[str, Any] = Field(default_factory=dict)
    """Settings of `rlserve serve`, for the service that the job starts."""
    adapter: str = "policy"
    """The name that the trainer publishes under."""
    durable: bool = True
    """Whether full and merged weights are written to the state folder. Adapters always are."""
    deltas: bool = True
    """Whether they are sent as their changes, for which the trainer's ranks together keep one copy on their hosts."""
    window_per: Literal["group", "sample"] = "group"
    """Whether the samples of a prompt share their random window. Under MixGRPO all of a step's samples do."""
    same_noise: bool | None = None
    """Start the samples of a prompt from one initial latent, unless the noise level is 0. Unset: as verl-omni does."""
    validation_reward: str = ""
    """The service's reward that validation uses in place of a reward with `per_group`."""
    timeout: float = Field(default=1800, gt=0)
    """Seconds that a sample or its reward may take, with its time in the queue, and that a group may take to fill."""
    sync_timeout: float = Field(default=300, gt=0)
    """Seconds that each stage of a sync, a sleep or a wake may take."""

    @model_validator(mode="after")
    def _consistent(self) -> Options:
        if self.attach and self.serve:
            raise ValueError("serve configures a service that the job starts, and attach names a running one")
        if taken := sorted(self.serve.keys() & _FROM_VERL):
            raise ValueError(f"serve can't set {', '.join(taken)}: verl's own settings decide that")
        return self


@dataclass(frozen=True)
class VerlJob:
    options: Options
    architecture: str
    algorithm: str
    serve: dict[str, Any]  # for `launch`, without the placement
    own_gpus: int  # 0 unless verl is told to give rollout GPUs of its own
    sleeps: bool
    trains_adapter: bool
    rewards: tuple[str, ...] = ()  # the service's rewards that the job scores with
    row_without_prompt: str | None = None  # a row of the data in which those rewards wouldn't find the prompt, and why
    needed_for_groups: str = ""  # the changes of settings without which a reward can't get whole groups
    scheduler_config: str = "{}"  # the checkpoint's, as JSON, where the trainer's schedule is built on it

    @property
    def shares_gpus(self) -> bool:
        return not (self.options.attach or self.own_gpus)

    def placement(self, devices: Sequence[str]) -> dict[str, Any]:
        """The rest of `serve`. `devices` are the trainer's, if the job shares them."""
        parallel = parse(Parallel, self.serve.get("parallel", {}))
        for on_node in Counter(device.split("/")[0] for device in devices).values():
            _check_divides(parallel, on_node, "trainer.n_gpus_per_node")
        return {"replicas": (self.own_gpus or len(devices)) // parallel.ranks, "devices": devices}


def read_job(rollout: Any, model: Any) -> VerlJob:
    """From `actor_rollout_ref.rollout` and `actor_rollout_ref.model`, the latter as verl's dataclass."""
    options = parse(Options, _plain((rollout.get("engine_kwargs") or {}).get("rlserve") or {}), OPTIONS)
    if (architecture := model.get("architecture")) not in _ARCHITECTURES:
        raise ConfigError(f"rlserve's verl plug-in runs {', '.join(_ARCHITECTURES)}, not {architecture}")
    algorithm = model.get("algorithm")
    if algorithm not in (allowed := _ALGORITHMS.get(architecture, [algorithm])):
        raise ConfigError(
            f"for {architecture}, set actor_rollout_ref.model.algorithm={' or '.join(allowed)}, not {algorithm}"
        )
    if architecture == FLUX:
        sampled, scored = ((each.get("pipeline") or {}).get("guidance_scale") for each in (rollout, model))
        if sampled != scored:
            raise ConfigError(
                f"FLUX.1 would be sampled with guidance_scale {sampled} and scored with {scored}: give "
                "actor_rollout_ref.rollout.pipeline and actor_rollout_ref.model.pipeline the same value"
            )
    if architecture == WAN and (trained := model.get("transformer_subfolder", "transformer")) != "transformer":
        raise ConfigError(
            f"verl-omni exports {trained}'s weights under transformer's names, so they would be applied to the wrong "
            "denoiser: set actor_rollout_ref.model.transformer_subfolder=transformer"
        )
    _check_engine_settings(rollout)

    dtype = _DTYPES.get(rollout.get("dtype"), rollout.get("dtype"))
    folder = model.get("local_path") or model.get("path")
    serve = {
        "model": folder,
        "dtype": dtype,
        "lora_dtype": dtype,  # FSDP's mixed precision casts the adapter too, though it exports the fp32 master weights
        "port": 0,
        "cpus_per_replica": 0,  # verl's placement groups may hold them all
        **options.serve,
    }
    parallel = parse(ServeConfig, serve, f"{OPTIONS}.serve").parallel
    own_gpus = (rollout.get("nnodes") or 0) * (rollout.get("n_gpus_per_node") or 0)
    if own_gpus:
        _check_divides(parallel, rollout.get("n_gpus_per_node"), "actor_rollout_ref.rollout.n_gpus_per_node")
    sleeps = rollout.get("free_cache_engine", True)
    trains_adapter = bool(model.get("lora_rank") or model.get("lora_adapter_path"))
    job = VerlJob(options, architecture, algorithm, serve, own_gpus, sleeps, trains_adapter)
    if architecture in (WAN, FLUX):  # verl-omni has one pipeline for each of these, with a schedule of its own
        return replace(job, scheduler_config=Path(folder, "scheduler/scheduler_config.json").read_text())
    return job


def with_rewards(job: VerlJob, config: Mapping[str, Any]) -> VerlJob:
    """`config` is verl-omni's whole configuration."""
    if not (names := _reward_names(config.get("reward") or {})):
        return job
    job = replace(job, needed_for_groups=_check_late_scoring(job, config) or " ".join(_needed_for_groups(job, config)))
    job = replace(job, rewards=tuple(names), row_without_prompt=next(_rows_without_prompt(config["data"]), None))
    if not job.options.attach:
        served = {name: parse(ServedReward, each) for name, each in (job.serve.get("rewards") or {}).items()}
        specs, groups = {name: each.spec for name, each in served.items()}, [n for n in served if served[n].per_group]
        check_served(job, specs, groups, f"{OPTIONS}.serve.rewards")
    return job


def check_served(job: VerlJob, specs: Mapping[str, str], per_group: Sequence[str], where: str) -> None:
    """`specs` has the service's rewards by name, and `per_group` names those that need whole groups."""
    names = list(filter(None, [*job.rewards, job.options.validation_reward]))
    if missing := [name for name in names if name not in specs]:
        raise ConfigError(f"the job scores with {', '.join(missing)}, and {where} has {', '.join(specs) or 'none'}")
    for name in names:
        if name in per_group and name == job.options.validation_reward:
            raise ConfigError(f"{OPTIONS}.validation_reward must score single samples, and {name} has per_group")
        if name in per_group and job.needed_for_groups:
            raise ConfigError(f"the reward {name} has per_group, so it needs whole groups. {job.needed_for_groups}")
        if job.row_without_prompt and not _IGNORES_THE_PROMPT.match(specs[name]):
            raise ConfigError(
                f"the reward {name} would be given the wrong prompt: {job.row_without_prompt}. "
                "Put each row's prompt in its extra_info.raw_prompt"
            )


def _check_divides(parallel: Parallel, gpus: int, setting: str) -> None:
    if gpus % parallel.ranks:
        raise ConfigError(
            f"a replica's {parallel.ranks} ranks share a node, and {setting} is {gpus}: make that a multiple of "
            f"{parallel.ranks}, or set {OPTIONS}.serve.parallel to {{weights: {gpus}}}"
        )


def _check_engine_settings(rollout: Any) -> None:
    if rollout.get("quantization"):
        raise ConfigError("rlserve doesn't quantize: set actor_rollout_ref.rollout.quantization=null")
    for name in ("ulysses_degree", "ring_degree"):
        if (degree := rollout.get(name) or 1) > 1:
            raise ConfigError(
                f"rlserve has a setting of its own for splitting tokens: set actor_rollout_ref.rollout.{name}=1, and "
                f"{OPTIONS}.serve.parallel to {{sequence: {degree}}}"
            )
    if (rollout.get("checkpoint_engine") or {}).get("backend") == "delta_sharded":
        raise ConfigError(
            "rlserve finds the deltas itself, and doesn't take delta_sharded's format, delta_flush: set "
            "actor_rollout_ref.rollout.checkpoint_engine.backend=rlserve, or naive on shared GPUs"
        )


def _plain(value: Any) -> Any:
    """OmegaConf's containers as dicts and lists."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, Sequence) and not isinstance(value, str) else value


def _needed_for_groups(job: VerlJob, config: Mapping[str, Any]) -> Iterator[str]:
    reward, trainer, n = config["reward"], config["trainer"], config["actor_rollout_ref"]["rollout"]["n"]
    if not _is_ours(reward.get("reward_manager", {}).get("module") or {}) or n < 2:
        yield "Use reward.reward_manager.module.path=pkg://rlserve.integrations.verl.reward and rollout.n of 2 or more."
    if (samples := n * config["data"]["train_batch_size"]) > _WAITING_CALLS * reward["num_workers"]:
        yield f"Raise reward.num_workers: a step has {samples} samples, and {_WAITING_CALLS} can wait in each worker."
    if (trainer["val_before_train"] or trainer["test_freq"] > 0) and not job.options.validation_reward:
        yield f"Validation gives all its samples one seed, so name another reward in {OPTIONS}.validation_reward."


def _check_late_scoring(job: VerlJob, config: Mapping[str, Any]) -> str | None:
    """verl-omni scores each sample as it is made, unless a reward model needs the GPUs. Then this gives the remedy."""
    model = config["reward"].get("reward_model") or {}
    if config["reward"].get("models"):
        cause, remedy = "reward.models", "Remove reward.models"
    elif model.get("enable") and not model.get("enable_resource_pool"):
        cause, remedy = "a reward model on the trainer's GPUs", "Set reward.reward_model.enable_resource_pool=True"
    else:
        return None
    if job.architecture == QWEN_EDIT:
        raise ConfigError(f"with {cause}, verl-omni doesn't pass a sample's input image on to its reward. {remedy}")
    if job.shares_gpus and job.sleeps:
        raise ConfigError(
            f"with {cause}, verl-omni scores while rlserve and its rewards are asleep. {remedy}, set "
            f"actor_rollout_ref.rollout.free_cache_engine=False, or name a running service in {OPTIONS}.attach"
        )
    return f"With {cause}, verl-omni repeats samples to fill the batches that it scores. {remedy}"


def _rows_without_prompt(data: Mapping[str, Any]) -> Iterator[str]:
    """Describes each row that lacks `raw_prompt`, and whose `ground_truth`, which stands in, isn't its prompt."""
    for setting in ("train_files", "val_files"):
        files = data.get(setting) or []
        for file in [files] if isinstance(files, str) else files:
            key = data.get("prompt_key") or "prompt"
            for number, row in enumerate(_read_rows(Path(file).expanduser(), [key, "reward_model", "extra_info"]), 1):
                if (row.get("extra_info") or {}).get("raw_prompt") or (prompt := _prompt_text(row.get(key))) is None:
                    continue
                if str(truth := (row.get("reward_model") or {}).get("ground_truth")).strip() != prompt:
                    yield f"row {number} of {file} asks for {prompt!r:.80}, and its ground_truth is {truth!r:.80}"


def _read_rows(file: Path, columns: list[str]) -> Iterator[dict[str, Any]]:
    """The rows of a local Parquet, JSON or JSON Lines file. verl also takes remote ones, which aren't fetched here."""
    if not file.is_file():
        return
    if file.suffix in (".json", ".jsonl"):
        text = file.read_text(encoding="utf-8").strip()
        yield from json.loads(text) if text.startswith("[") else map(json.loads, filter(str.strip, text.split("\n")))
    elif file.suffix == ".parquet":
        import pyarrow.parquet  # verl needs it too

        with pyarrow.OSFile(str(file)) as opened:
            for rows in pyarrow.parquet.ParquetFile(opened).iter_batches(columns=columns):  # without the images
                yield from rows.to_pylist()


def _prompt_text(chat: Any) -> str | None:
    """What the last message says after the tags that stand for its images."""
    if not is_chat(chat):
        return chat.strip() if isinstance(chat, str) else None
    content = chat[-1]["content"]
    text = content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
    return text.rpartition("<image>")[2].strip()


def _reward_names(settings: Mapping[str, Any]) -> list[str]:
    found = {}  # from the setting that names a reward to its value
    if _is_ours(custom := settings.get("custom_reward_function") or {}):
        found["reward.custom_reward_function.reward_kwargs.reward"] = (custom.get("reward_kwargs") or {}).get("reward")
    # A newer verl-omni copies its `scorers` to `reward_functions`. The user wrote only the first.
    section = "scorers" if settings.get("scorers") else "reward_functions"
    for key, entry in (settings.get(section) or {}).items():
        if not _is_ours(entry):
            continue
        if str(entry.get("required")).lower() != "true":
            raise ConfigError(f"set reward.{section}.{key}.required=True, or verl-omni scores a failure as 0")
        if section == "scorers":
            found[f"reward.scorers.{key}.kwargs.reward"] = (entry.get("kwargs") or {}).get("reward")
        else:
            found[f"reward.reward_functions.{key}.reward"] = entry.get("reward")
    for setting, name in found.items():
        if not name or not isinstance(name, str):
            raise ConfigError(f"set {setting} to the name of one of the service's rewards")
    return [str(name) for name in found.values()]


def _is_ours(function: Mapping[str, Any]) -> bool:
    """verl takes a module's name, with dots or slashes, or a file's path."""
    return (function.get("path") or "").removesuffix(".py").replace("/", ".").endswith(f"{__package__}.reward")

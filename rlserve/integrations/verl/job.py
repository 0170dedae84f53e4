"""What rlserve needs from verl's configuration, checked once and kept as plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, model_validator

from rlserve.config import ServeConfig, Strict, parse
from rlserve.errors import ConfigError

OPTIONS = "actor_rollout_ref.rollout.engine_kwargs.rlserve"
SD3 = "StableDiffusion3Pipeline"
QWEN_IMAGE = "QwenImagePipeline"
QWEN_EDIT = "QwenImageEditPlusPipeline"
QWEN_21 = "QwenImage21Pipeline"
WAN = "WanPipeline"
FLUX = "FluxPipeline"
_ARCHITECTURES = SD3, QWEN_IMAGE, QWEN_EDIT, QWEN_21, WAN, FLUX
_DANCE_ONLY = WAN, FLUX  # verl-omni has one pipeline for each of these, with a schedule of its own
_ALGORITHMS = {WAN: ["dance_grpo"], FLUX: ["dance_grpo"], QWEN_21: ["flow_grpo", "diffusion_nft"]}  # where limited
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_FROM_VERL = {"model", "replicas", "max_replicas", "devices", "address"}


class Options(Strict):
    attach: str | None = Field(default=None, min_length=1)
    """A running service: its URL, or its application's name on the job's Ray cluster. By default one is started."""
    serve: dict[str, Any] = Field(default_factory=dict)
    """Settings of `rlserve serve`, for the service that the job starts."""
    adapter: str = "policy"
    """The name that the trainer publishes under."""
    durable: bool = True
    """Whether full and merged weights are written to the state folder. Adapters always are."""
    window_per: Literal["group", "sample"] = "group"
    """Whether the samples of a prompt share their random window. Under MixGRPO all of a step's samples do."""
    same_noise: bool | None = None
    """Start the samples of a prompt from one initial latent, unless the noise level is 0. Unset: as verl-omni does."""
    timeout: float = Field(default=1800, gt=0)
    """Seconds that a sample or its reward may take, with its time in the queue."""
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
    scheduler_config: str = "{}"  # the checkpoint's, as JSON, where the trainer's schedule is built on it

    @property
    def shares_gpus(self) -> bool:
        return not (self.options.attach or self.own_gpus)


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
        _check_flux_guidance(rollout, model)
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
    parse(ServeConfig, serve, f"{OPTIONS}.serve")
    own_gpus = (rollout.get("nnodes") or 0) * (rollout.get("n_gpus_per_node") or 0)
    sleeps = rollout.get("free_cache_engine", True)
    trains_adapter = bool(model.get("lora_rank") or model.get("lora_adapter_path"))
    job = VerlJob(options, architecture, algorithm, serve, own_gpus, sleeps, trains_adapter)
    if architecture in _DANCE_ONLY:
        return replace(job, scheduler_config=Path(folder, "scheduler/scheduler_config.json").read_text())
    return job


def _check_flux_guidance(rollout: Any, model: Any) -> None:
    sampled, trained = ((each.get("pipeline") or {}).get("guidance_scale") for each in (rollout, model))
    if sampled != trained:
        raise ConfigError(
            f"FLUX.1 would be sampled with guidance_scale {sampled} and scored with {trained}: give "
            "actor_rollout_ref.rollout.pipeline and actor_rollout_ref.model.pipeline the same value"
        )


def _check_engine_settings(rollout: Any) -> None:
    if rollout.get("quantization"):
        raise ConfigError("rlserve doesn't quantize: set actor_rollout_ref.rollout.quantization=null")
    for name in ("ulysses_degree", "ring_degree"):
        if (rollout.get(name) or 1) > 1:
            raise ConfigError(f"each of rlserve's replicas has one GPU: set actor_rollout_ref.rollout.{name}=1")
    if (rollout.get("checkpoint_engine") or {}).get("backend") == "delta_sharded":
        raise ConfigError(
            "rlserve takes whole tensors, and delta_sharded sends only their changes: set "
            "actor_rollout_ref.rollout.checkpoint_engine.backend=rlserve, or naive on shared GPUs"
        )


def _plain(value: Any) -> Any:
    """OmegaConf's containers as dicts and lists."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, Sequence) and not isinstance(value, str) else value

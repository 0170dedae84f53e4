"""The keyword options of the public calls, for editors, type checkers and `help`. Validation doesn't read them.

Most options are declared by the pydantic models that validate them. `scripts/write_keywords.py` copies their types into
the end of this file, and `listed` reads their help. The options that only the Python client has are declared here.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
from PIL.Image import Image
from torch import Tensor
from typing_extensions import TypedDict

from rlserve.config import ServeConfig
from rlserve.diffusion.request import RolloutRequest
from rlserve.protocol.messages import Lora, PublishOptions

F = TypeVar("F", bound=Callable[..., Any])
Integers = Sequence[int] | Tensor | np.ndarray
Floats = Sequence[float] | Tensor | np.ndarray
Prompt = str | Integers | Mapping[str, Integers]  # text, token ids, or token ids for each text encoder
Prompts = Prompt | Sequence[Prompt] | None
_OWN_HELP = {
    "timeout": "Seconds for the whole call. "
    "By default the timeout given to connect, or else the service's request_timeout.",
    "config": "For a state dict or a file: the adapter's LoraConfig, or its dict.",
    "partial": "Accept an adapter whose tensors don't cover its target_modules.",
    "adapter_name": "Which of a model's adapters to publish.",
    "full": "Publish the denoiser's own tensors, and not an adapter.",
    "frozen": "With full: the tensors that may be missing, as names, prefixes and wildcards, or True for any.",
    "deltas": "With full: False sends whole buckets, and keeps no copy of the weights to compare the next ones with.",
}


def listed(keywords: type) -> Callable[[F], F]:
    """Ends a function's docstring with the type and the help of each option in `keywords`."""
    others = {PublishKeywords: PublishOptions.model_fields, LaunchKeywords: ServeConfig.model_fields}
    fields = others.get(keywords, Lora.model_fields | RolloutRequest.model_fields)
    texts = {name: field.description for name, field in fields.items()} | _OWN_HELP
    kinds = keywords.__annotations__.items()
    lines = [f"    {name}: {kind.__forward_arg__}\n        {texts[name]}" for name, kind in kinds]

    def decorate(function: F) -> F:
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Options:", *lines])
        return function

    return decorate


class AnyLoRARequest(Protocol):
    """rlserve's `LoRARequest`, vLLM's or verl's."""

    @property
    def lora_int_id(self) -> int: ...


class _CallKeywords(TypedDict, total=False):
    timeout: float | None


class _SourceKeywords(_CallKeywords, total=False):
    config: Any
    partial: bool
    adapter_name: str | None
    full: bool
    frozen: bool | Collection[str] | None
    deltas: bool | None


# The rest of this file is written by scripts/write_keywords.py. To change it, change the models and run that.


class PublishKeywords(_SourceKeywords, total=False):
    step: int | None
    keep: int | None
    if_version: int | None
    int_id: int | None
    durable: bool


class GenerateKeywords(_CallKeywords, total=False):
    height: int | None
    width: int | None
    steps: int | None
    guidance_scale: float | None
    true_cfg_scale: float | None
    max_sequence_length: int | None
    flow_shift: float | None
    frames: int | None
    guidance_scale_2: float | None
    input_size: Literal["auto", "keep"] | None
    vae_use_tiling: bool | None
    negative_prompt: Prompts
    input_images: Sequence[Sequence[Image | Tensor]] | None
    n: int | None
    seed: int | None
    seeds: Integers | None
    scale: float | None


class RolloutKeywords(GenerateKeywords, total=False):
    sampler: str | None
    noise_level: float | None
    same_noise: bool
    branches: Integers | None
    sigmas: Floats | None
    integer_timesteps: bool
    draft: bool
    window: Integers | Sequence[Integers] | None
    noise_seeds: Integers | None
    latents: Tensor | None
    images: bool
    means: bool
    metadata: dict[str, Any] | Sequence[dict[str, Any]] | None
    rewards: str | Sequence[str] | None
    allow_unscored: bool
    held_out: bool


class _VersionKeywords(TypedDict, total=False):
    version: int | None
    min_version: int | None


class ClientGenerateKeywords(GenerateKeywords, _VersionKeywords, total=False):
    pass


class ClientRolloutKeywords(RolloutKeywords, _VersionKeywords, total=False):
    pass


class LaunchKeywords(TypedDict, total=False):
    revision: str | None
    variant: str | None
    defaults: Mapping[str, Any]
    replicas: int
    max_replicas: int | None
    upscale_delay: float
    downscale_delay: float
    host: str
    port: int
    name: str
    route_prefix: str
    address: str | None
    dashboard: bool
    page_samples: int
    state_dir: str | PathLike[str] | None
    allow_other_model: bool
    dtype: Literal["float32", "bfloat16", "float16"] | None
    lora_dtype: Literal["float32", "bfloat16", "float16"] | None
    autocast: Literal["bfloat16", "float16"] | None
    deterministic: bool
    compile: bool
    max_lora_rank: int
    cuda_graphs: bool
    draft: Mapping[str, int | None]
    offload: str | Sequence[str]
    parallel: Mapping[str, int]
    max_batch_size: int | None
    lora_dirs: Sequence[str | PathLike[str]]
    lora_path: str | PathLike[str] | None
    lora_scale: float
    lora_backend: Literal["peft", "distill"]
    max_cpu_loras: int
    max_device_lora_bytes: int
    prompt_cache_bytes: int
    rewards: Mapping[str, str | Mapping[str, Any]]
    gpus_per_replica: float | None
    cpus_per_replica: float
    threads: int | None
    devices: Sequence[str]
    worker_resources: Mapping[str, float]
    publisher_resources: Mapping[str, float]
    api_key: str | None
    generate_key: str | None
    allow_unauthenticated: bool
    allowed_hosts: Sequence[str]
    max_samples: int
    max_pixels: int
    max_video_pixels: int
    max_input_pixels: int
    max_input_images: int
    max_steps: int
    max_prompt_length: int
    max_trajectory_bytes: int
    max_body_bytes: int
    max_adapter_bytes: int
    max_adapters: int
    max_queued_samples: int
    max_queued_bytes: int
    startup_timeout: float
    request_timeout: float
    stall_timeout: float
    lease_seconds: float

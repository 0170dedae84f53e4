"""Plain data about a model and about how a sample is made. Every process can read it without diffusers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

# Text; token ids; or token ids for each text encoder, such as {"clip": [...], "t5": [...]}.
Prompt = str | list[int] | dict[str, list[int]]


@dataclass(frozen=True)
class Profile:
    """What a model can take, worked out from its configs alone, so that requests are checked before any work."""

    family: str  # the key in the registry of families: the diffusers pipeline's class name
    schedule: Literal["flow", "ddim"] | None  # which samplers suit it; None means plain images only
    # The pipeline's own default for each field of `Settings` that a request may set: always height, width and
    # steps, and whichever of guidance_scale, true_cfg_scale, max_sequence_length and flow_shift it honours.
    defaults: dict[str, Any]
    prompted: bool = True  # False for an unconditional model, whose prompts only label the groups
    negatives: bool = True  # whether it takes a negative prompt
    size_multiple: int = 1
    max_side: int | None = None  # where position embeddings end
    max_steps: int | None = None
    max_sequence_length: int | None = None
    values_per_pixel: float = 0.25  # a latent's values for each pixel of the image
    prompt_bytes: int = 0  # roughly the most that one prompt's conditioning adds to a rollout
    constants: dict[str, Any] = field(default_factory=dict)  # JSON facts that `predict` needs
    rollout_defaults: dict[str, Any] = field(default_factory=dict)  # sampler and noise_level, if the service sets them


@dataclass(frozen=True)
class Settings:
    """The effective settings of a request, with every default filled in. A batch records them."""

    family: str
    height: int
    width: int
    steps: int
    guidance_scale: float | None = None  # None: the family has no such setting
    true_cfg_scale: float | None = None
    max_sequence_length: int | None = None
    flow_shift: float | None = None  # None: the scheduler's own
    sampler: str | None = None  # None: a plain image, stepped by the model's own scheduler
    noise_level: float = 0.0
    same_noise: bool = False
    lora_scale: float = 1.0
    # How the replica computed. `score` and `check_parity` read these.
    dtype: str = "float32"
    lora_dtype: str | None = None  # None: the dtype that the adapter was published in
    autocast: str | None = None
    deterministic: bool = False
    threads: int = 1
    constants: dict[str, Any] = field(default_factory=dict, hash=False)

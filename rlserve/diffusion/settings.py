"""Plain data about a model and about how a sample is made. Every process can read it without diffusers."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Hashable
from dataclasses import MISSING, dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, get_args, get_type_hints

import pydantic
import xxhash

from rlserve.config import MAX_LENGTH, Strict

if TYPE_CHECKING:
    from rlserve.diffusion.attachments import InputImage

# Text; token ids; or token ids for each text encoder, such as {"clip": [...], "t5": [...]}.
Prompt = str | list[int] | dict[str, list[int]]
_COUNT: dict[str, Any] = {"ge": 1, "le": 2**63 - 1}
_Int64 = Annotated[int, pydantic.Field(ge=-(2**63), le=2**63 - 1)]
_FOR_EACH_STEP: dict[str, Any] = {"rollouts_only": True, "max_length": MAX_LENGTH, "fail_fast": True}


def option(
    description: str,
    default: Any = MISSING,
    *,
    rows_may_differ: bool = False,
    rollouts_only: bool = False,
    **bounds: Any,
) -> Any:
    """Declares a setting that a request may give. `bounds` go to `pydantic.Field`.

    `rows_may_differ` lets samples with different values share a forward pass. Set it only if `Family.predict`
    never reads the setting, since that gets the settings of the pass's first row. `rollouts_only` implies it,
    because a family knows nothing of rollouts.
    """
    marks = {"rows_may_differ": rows_may_differ or rollouts_only, "rollouts_only": rollouts_only}
    return field(default=default, metadata={"request": {"description": description, **bounds}, **marks})


@dataclass(frozen=True)
class Sampling:
    """A request's sampling settings, with every default filled in. None means that the model has no such setting.

    This is their one declaration. Requests, HTTP bodies, flags and the training config get theirs from `options`,
    and the client's typed keywords from `scripts/write_keywords.py`.
    """

    family: str
    height: int = option("The height in pixels.", **_COUNT)
    width: int = option("The width in pixels.", **_COUNT)
    steps: int = option("Denoising steps.", rows_may_differ=True, **_COUNT)
    guidance_scale: float | None = option("The strength of guidance.", None, ge=0, le=1000)
    true_cfg_scale: float | None = option(
        "The strength of classifier-free guidance for FLUX.1 and Qwen-Image.", None, ge=0, le=1000
    )
    max_sequence_length: int | None = option("The tokens that a prompt is cut or padded to.", None, **_COUNT)
    flow_shift: float | None = option(
        "Moves the steps towards high noise.", None, rows_may_differ=True, ge=0.01, le=100
    )
    # None for a plain image, which the model's own scheduler steps.
    sampler: str | None = option(
        "sde, cps or dance_sde for a flow model, or else ddim.", None, rollouts_only=True, strict=True, max_length=4096
    )
    noise_level: float = option("The noise of a recorded step. At 0 it has no log-prob.", 0.0, rollouts_only=True, ge=0)
    same_noise: bool = option("Start a prompt's samples from one latent.", False, rollouts_only=True)
    frames: int | None = option("The frames of a video.", None, **_COUNT)
    guidance_scale_2: float | None = option(
        "The guidance of a second denoiser, which takes the low-noise steps. By default guidance_scale.",
        None,
        ge=0,
        le=1000,
    )
    input_size: Literal["auto", "keep"] | None = option(
        "auto resizes input images as the pipeline would; keep leaves them at their size.", None
    )
    branches: tuple[int, ...] | None = option(
        "Makes a tree: at each recorded step, every node has this many children.", None, **_FOR_EACH_STEP
    )
    sigmas: tuple[float, ...] | None = option(
        "A flow model's noise level at each step, used as given: no shift is applied.", None, **_FOR_EACH_STEP
    )
    integer_timesteps: bool = option(
        "With sigmas: round down the timesteps that the denoiser gets, for a trainer that does.",
        False,
        rollouts_only=True,
    )
    vae_use_tiling: bool | None = option(
        "Run Wan's VAE in tiles, which takes less memory and changes the pixels.", None
    )
    draft: bool = option(
        "Take cheaper steps after the window, as the service is set up to. Recorded steps stay the same.",
        False,
        rollouts_only=True,
    )

    def __post_init__(self) -> None:
        for each in fields(self):  # JSON gives lists, which can't be hashed
            if isinstance(value := getattr(self, each.name), list):
                object.__setattr__(self, each.name, tuple(value))

    def batch_key(self) -> Hashable:
        """Samples may share a forward pass only if this is equal."""
        return tuple(getattr(self, each.name) for each in fields(self) if not each.metadata.get("rows_may_differ"))


@dataclass(frozen=True)
class Settings(Sampling):
    """The sampling settings, and how the replica computed. A family reads them, and a batch records them."""

    lora_scale: float = 1.0
    dtype: str = "float32"
    lora_dtype: str | None = None  # None: the dtype that the adapter was published in
    autocast: str | None = None
    deterministic: bool = False
    threads: int = 1
    constants: dict[str, Any] = field(default_factory=dict, hash=False)


def options(*, rollouts: bool = False, without: Collection[str] = ()) -> Any:
    """A pydantic base class with the settings of `Sampling` that a caller may give. None asks for the default."""
    types = get_type_hints(Sampling)
    declared: dict[str, Any] = {}
    for each in fields(Sampling):
        if "request" in each.metadata and each.name not in without and (rollouts or not each.metadata["rollouts_only"]):
            declared[each.name] = _request_field(types[each.name], each.default, **each.metadata["request"])
    return pydantic.create_model("Options", __base__=Strict, **declared)


def _request_field(kind: Any, default: Any, description: str, **bounds: Any) -> tuple[Any, Any]:
    if kind is bool:
        return bool, pydantic.Field(default, description=description)
    if bounds.get("fail_fast"):  # a sequence, which a caller may hold as a tensor or an array
        as_list = pydantic.BeforeValidator(lambda value: value.tolist() if hasattr(value, "tolist") else value)
        entries: Any = tuple[_Int64, ...] if kind == tuple[int, ...] | None else get_args(kind)[0]
        # The least length comes last, or pydantic would also call a tuple with a wrong first entry too short.
        sequence: Any = Annotated[entries, pydantic.Field(**bounds), as_list, pydantic.Field(min_length=1)]
        return sequence | None, pydantic.Field(None, description=description)
    return kind | None, pydantic.Field(None, description=description, **bounds)


ImageOptions = options()
RolloutOptions = options(rollouts=True)


def fingerprint(*values: Any) -> str:
    """A hash of the values as JSON. Bytes count as JSON already, so that a long prompt can be encoded just once."""
    parts = (each if isinstance(each, bytes) else json.dumps(each, sort_keys=True).encode() for each in values)
    return xxhash.xxh3_128_hexdigest(b"[%b]" % b", ".join(parts))


@dataclass(frozen=True)
class Inputs:
    """All that a sample is conditioned on. Groups, caches and routing tell inputs apart by `key` alone."""

    prompt: Prompt
    negative: Inputs | None = None  # what guidance steers away from; prompts may share one, and so its key
    images: tuple[InputImage, ...] = ()

    @cached_property
    def key(self) -> str:
        return fingerprint(self.prompt, self.negative and self.negative.key, *(image.key for image in self.images))

    @property
    def negative_prompt(self) -> Prompt | None:
        return None if self.negative is None else self.negative.prompt

    def batch_key(self) -> Hashable:
        """Equal where the conditioning has the same tensors, which rows of one forward pass need."""
        return self.negative is None, tuple(image.size for image in self.images)


class Sizes(NamedTuple):
    """How large one sample is."""

    output: tuple[int, ...]  # the shape of its uint8 pixels: [3, H, W], or [T, 3, H, W] for a video
    latent_values: int

    @property
    def pixels(self) -> int:
        return math.prod(self.output) // 3


@dataclass(frozen=True)
class Profile:
    """What a model can take, worked out from its configs alone, so that requests are checked before any work."""

    family: str  # the key in the registry of families: the diffusers pipeline's class name
    schedule: Literal["flow", "ddim"] | None  # which samplers suit it; None means plain images only
    # The pipeline's own default for each field of `Sampling` that a request may set: always height, width and
    # steps, and whichever others it honours. With `frames` it makes videos.
    defaults: dict[str, Any]
    prompted: bool = True  # False for an unconditional model, whose prompts only label the groups
    negatives: bool = True  # whether it takes a negative prompt
    size_multiple: int = 1
    max_side: int | None = None  # the longest side that the position embeddings cover
    max_steps: int | None = None
    max_sequence_length: int | None = None
    values_per_pixel: float = 0.25  # a latent's values for each pixel of the image, or of one latent frame
    prompt_bytes: int = 0  # roughly the most that one prompt's conditioning adds to a rollout
    constants: dict[str, Any] = field(default_factory=dict)  # JSON facts that `predict` needs
    rollout_defaults: dict[str, Any] = field(default_factory=dict)  # sampler and noise_level, if the service sets them
    frame_multiple: int = 1  # a video has one frame more than a multiple of this, and a latent frame for each
    min_input_images: int = 0  # for each prompt
    max_input_images: int = 0
    # False if an input image changes the latent's shape. Then all prompts of a request have images, or none has, and
    # `input_size` is None without them.
    mixes_inputs: bool = True
    ignores_guidance: bool = False  # a distilled checkpoint, whose pipeline takes a `guidance_scale` and drops it

    def sizes(self, sampling: Sampling) -> Sizes:
        latent_values = math.ceil(sampling.height * sampling.width * self.values_per_pixel)
        if sampling.frames is None:
            return Sizes((3, sampling.height, sampling.width), latent_values)
        latent_frames = (sampling.frames - 1) // self.frame_multiple + 1
        return Sizes((sampling.frames, 3, sampling.height, sampling.width), latent_frames * latent_values)

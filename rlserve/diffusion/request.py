"""What a caller may ask for. The Python client and the HTTP routes validate with these same models."""

import json
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    StrictInt,
    Tag,
    WithJsonSchema,
    field_validator,
)
from pydantic_core import PydanticKnownError

from rlserve.config import MAX_LENGTH
from rlserve.diffusion.attachments import InputImages, Latents
from rlserve.diffusion.settings import ImageOptions, RolloutOptions

# These bounds hold for any service, and keep validation cheap. `make_plan` applies a service's own, lower limits.
MAX_SEED = 2**63 - 1
MAX_TEXT = 4096  # of any other string: a name, a digest or a path
_MAX_ENCODERS = 16
_MAX_METADATA = 1 << 16  # characters of JSON for one prompt


def _plain(value: Any, depth: int = 3) -> Any:
    """Ranges, tuples, tensors and arrays as lists and numbers. Validation refuses whatever lies below `depth`."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if depth == 0 or not isinstance(value, list | tuple | range | dict):
        return value
    if len(value[: MAX_LENGTH + 1] if isinstance(value, range) else value) > MAX_LENGTH:
        raise PydanticKnownError("too_long", {"field_type": "List", "max_length": MAX_LENGTH, "actual_length": None})
    if isinstance(value, dict):
        return {key: _plain(item, depth - 1) for key, item in value.items()}
    if set(map(type, value)) <= {int, float, bool, str, type(None)}:  # ids come in millions: no call for each
        return value if isinstance(value, list) else list(value)
    return [_plain(item, depth - 1) for item in value]


def _one_or_many(value: Any) -> Any:
    value = _plain(value)
    many = isinstance(value, list) and not (value and isinstance(value[0], int))
    return value if many or value is None else [value]


def _prompt_form(value: Any) -> str | None:
    if isinstance(value, dict):
        fits = len(value) <= _MAX_ENCODERS and all(isinstance(ids, list) for ids in value.values())
        return "[ids by encoder]" if fits else None
    if isinstance(value, list):
        return "[ids]"
    return "[text]" if isinstance(value, str) else None


def _window_form(value: Any) -> str:
    return "[each]" if isinstance(value, list) and value and isinstance(value[0], list) else "[shared]"


def _json_object(value: Any) -> Any:
    """A copy as JSON would carry it, so that metadata is the same over Ray as over HTTP."""
    if not isinstance(value, dict):
        raise ValueError(f"each prompt's metadata is a dict, not a {type(value).__name__}")
    try:
        text = json.dumps(value, allow_nan=False, default=lambda array: array.tolist())
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"must be JSON, without NaN or objects of other classes ({error})") from None
    if len(text) > _MAX_METADATA:
        raise ValueError(f"is {len(text):,} characters of JSON; the limit for one prompt is {_MAX_METADATA:,}")
    return json.loads(text)


# Without fail_fast, pydantic builds an error for every bad entry: hundreds of bytes for each byte of the request.
_LIST = Field(max_length=MAX_LENGTH, fail_fast=True)
_FILLED_LIST = Field(min_length=1, max_length=MAX_LENGTH, fail_fast=True)

# A length makes pydantic encode the string, which also refuses a lone surrogate. That would crash the tokenizer.
Text = Annotated[str, Field(strict=True, max_length=MAX_TEXT)]
PromptText = Annotated[str, Field(strict=True, max_length=MAX_LENGTH)]
Int64 = Annotated[int, Field(ge=-MAX_SEED, le=MAX_SEED)]
Count = Annotated[int, Field(ge=1, le=MAX_SEED)]
Seed = Annotated[int, Field(ge=0, le=MAX_SEED)]
Seeds = Annotated[list[Seed], _FILLED_LIST, BeforeValidator(_plain)]
TokenIds = Annotated[list[Annotated[StrictInt, Field(ge=0, lt=2**31)]], _FILLED_LIST]
# The call into Python lets other threads run between windows. pydantic would hold the GIL through all of them.
Steps = Annotated[list[Int64], _LIST, AfterValidator(lambda steps: steps)]

# A discriminator picks one alternative, so only that one's problem is reported. `explain` omits tags in brackets.
PromptField = Annotated[
    Annotated[PromptText, Tag("[text]")]
    | Annotated[TokenIds, Tag("[ids]")]
    | Annotated[dict[Text, TokenIds], Field(max_length=_MAX_ENCODERS), Tag("[ids by encoder]")],
    Discriminator(
        _prompt_form,
        custom_error_type="prompt_type",
        custom_error_message="a prompt is text, a list of token ids, or a dict with such a list for each text encoder",
    ),
]
Prompts = Annotated[list[PromptField], _FILLED_LIST, BeforeValidator(_one_or_many)]
Window = Annotated[
    Annotated[Steps, Tag("[shared]")] | Annotated[list[Steps], _LIST, Tag("[each]")],
    Discriminator(_window_form),
    BeforeValidator(_plain),
]
JsonObject = Annotated[Any, BeforeValidator(_json_object), WithJsonSchema({"type": "object", "maxProperties": 256})]
Metadata = Annotated[list[JsonObject], _FILLED_LIST, BeforeValidator(lambda x: [x] if isinstance(x, dict) else x)]
RewardNames = Annotated[
    list[Text], Field(max_length=64, fail_fast=True), BeforeValidator(lambda x: [x] if isinstance(x, str) else x)
]


class ImageRequest(ImageOptions):
    # The client's further arguments, which `explain` may suggest for a misspelt name.
    given_beside: ClassVar[tuple[str, ...]] = ("lora", "version", "min_version", "scale", "timeout")

    prompts: Prompts | None = None
    """One prompt or several, as text or token ids. For an unconditional model they only label the groups."""
    negative_prompt: Prompts | None = None
    """One for all prompts, or one for each."""
    input_images: InputImages | None = None
    """For each prompt, the images to edit or to start a video from. One list serves all prompts."""
    n: Count | None = None
    """Samples for each prompt."""
    seed: Seed | None = None
    """Random if absent."""
    seeds: Seeds | None = None
    """Each sample's seed outright, grouped by prompt."""


class RolloutRequest(ImageRequest, RolloutOptions):
    window: Window | None = None
    """The steps that are stochastic and recorded, or such a list for each prompt. By default all but the last."""
    noise_seeds: Seeds | None = None
    """The seed of each sample's initial latent outright, or one for each prompt."""
    latents: Latents | None = None
    """The initial latents outright: one for each sample, one for each prompt, or one for all."""
    images: bool = True
    """False leaves them out of the reply, and skips decoding unless a reward needs them."""
    means: bool = False
    """Record each recorded step's mean too."""
    metadata: Metadata | None = None
    """A JSON object for each prompt. It goes to the rewards, and comes back in the batch."""
    rewards: RewardNames | None = None
    """Names of the service's rewards, which score every sample."""
    allow_unscored: bool = False
    """An image that a reward declines to score gets NaN. Otherwise it fails the request."""
    held_out: bool = False
    """These samples evaluate the policy and don't train it. The live page plots their rewards separately."""

    @field_validator("noise_level")
    @classmethod
    def _not_vanishing(cls, level: float | None) -> float | None:
        if level and level < 1e-6:
            raise ValueError("must be 0 or at least 1e-6: less is lost in fp32")
        return level

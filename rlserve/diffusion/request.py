"""What a caller may ask for. The Python client and the HTTP routes validate with these same models."""

from __future__ import annotations

from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt, ValidationError, field_validator

from rlserve.config import Strict
from rlserve.errors import InvalidRequestError, explain

MAX_SEED = 2**63 - 1


def _plain(value: Any) -> Any:
    """Ranges, tuples, tensors and arrays as lists and numbers. Never the caller's own objects."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, range) and len(value) > 1 << 20:
        raise ValueError(f"{value} is too long")
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, dict) else value


def _encodable(text: str) -> str:
    text.encode()  # a lone surrogate would crash the tokenizer; this raises a ValueError
    return text


Text = Annotated[str, Field(strict=True), AfterValidator(_encodable)]
Seed = Annotated[int, Field(ge=0, le=MAX_SEED)]
TokenIds = Annotated[list[Annotated[StrictInt, Field(ge=0, lt=2**31)]], Field(min_length=1)]
PromptField = Text | TokenIds | dict[Text, TokenIds]


def _one_or_many(value: Any) -> Any:
    value = _plain(value)
    many = isinstance(value, list) and not (value and isinstance(value[0], int))
    return value if many or value is None else [value]


Prompts = Annotated[list[PromptField], Field(min_length=1), BeforeValidator(_one_or_many)]
Seeds = Annotated[list[Seed], Field(min_length=1), BeforeValidator(_plain)]


class ImageRequest(Strict):
    prompts: Prompts | None = None
    """One prompt or several, as text or token ids. For an unconditional model they only label the groups."""
    negative_prompt: Prompts | None = None
    """One for all prompts, or one for each."""
    n: int | None = Field(default=None, ge=1)
    """Samples for each prompt."""
    seed: Seed | None = None
    """Random if absent."""
    seeds: Seeds | None = None
    """Each sample's seed outright, grouped by prompt."""
    steps: int | None = Field(default=None, ge=1)
    height: int | None = Field(default=None, ge=1)
    width: int | None = Field(default=None, ge=1)
    guidance_scale: float | None = Field(default=None, ge=0, le=1000)
    true_cfg_scale: float | None = Field(default=None, ge=0, le=1000)
    max_sequence_length: int | None = Field(default=None, ge=1)
    flow_shift: float | None = Field(default=None, ge=0.01, le=100)


class RolloutRequest(ImageRequest):
    sampler: Text | None = None
    """sde, cps or dance_sde for flow models, ddim for the others."""
    noise_level: float | None = Field(default=None, ge=0)
    window: Annotated[list[int] | list[list[int]] | None, BeforeValidator(_plain)] = None
    """The steps that are stochastic and recorded, or such a list for each prompt. By default all but the last."""
    same_noise: bool = False
    """Start the samples of a prompt from one initial latent."""
    noise_seeds: Seeds | None = None
    """The seed of each sample's initial latent outright, or one for each prompt."""
    images: bool = True
    """False skips decoding."""

    @field_validator("noise_level")
    @classmethod
    def _not_vanishing(cls, level: float | None) -> float | None:
        if level and level < 1e-6:
            raise ValueError("must be 0 or at least 1e-6: less is lost in fp32")
        return level


Model = TypeVar("Model", bound=Strict)


def validated(kind: type[Model], /, **values: Any) -> Model:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InvalidRequestError(*explain(error.errors())) from None

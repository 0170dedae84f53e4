"""What OpenAI's and vLLM-Omni's clients send for an image. A field is honoured, changes nothing, or is refused."""

from typing import Any, Literal

from pydantic import AliasChoices, ConfigDict, Field, field_validator, model_validator

from rlserve.config import Strict, parse
from rlserve.diffusion.request import MAX_SEED, Count, ImageRequest, PromptText, Text
from rlserve.diffusion.settings import options
from rlserve.errors import InvalidRequestError
from rlserve.protocol.messages import Lora

_EXAMPLE: Any = {"prompt": "a red fox", "seed": 0, "num_inference_steps": 8, "lora": {"name": "policy"}}
_Options: Any = options(without=("height", "width", "steps"))  # those are size and num_inference_steps here
_SAME_NAME = {"n", "negative_prompt", *_Options.model_fields}


class ExtraParams(Strict):
    """Those of vLLM-Omni's settings for single models that have a meaning here."""

    flow_shift: float | None = None
    max_sequence_length: Count | None = None


class ImageBody(_Options):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    prompt: PromptText
    """An unconditional model ignores it."""
    model: Text | None = None
    """The base model's id, or an adapter's name."""
    lora: Lora | None = Lora()
    """null is the base model. If absent, the start-up adapter where there is one."""
    n: int | None = Field(default=None, ge=1, le=10)
    size: Text | None = None
    """WIDTHxHEIGHT, or auto for the model's own."""
    seed: int | None = Field(default=None, ge=-MAX_SEED - 1, le=MAX_SEED)
    """Image i uses seed + i. Random if absent."""
    negative_prompt: PromptText | None = None
    num_inference_steps: int | None = Field(default=None, ge=1, le=200)
    extra_params: ExtraParams | None = None
    response_format: Literal["b64_json", "file"] | None = None
    """file gives the image itself, or a zip of several."""
    output_format: Literal["png", "jpeg", "jpg", "webp"] | None = None
    output_compression: int | None = Field(default=None, ge=0, le=100)
    """The quality of a JPEG or WebP; by default 100. A PNG stays lossless, and lower is smaller and slower."""

    # These change no image.
    user: Text | None = None
    safety_identifier: Text | None = None
    moderation: Literal["auto", "low"] | None = None
    return_stage_metrics: bool | None = None
    vae_use_slicing: bool | None = None

    # These would, so only the value that asks for nothing is taken.
    generator_device: Literal["cpu"] | None = None
    quality: Literal["auto", "standard"] | None = None
    background: Literal["auto", "opaque"] | None = None
    vae_use_tiling: Literal[False] | None = None
    stream: Literal[False] | None = None
    partial_images: Literal[0] | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_unset(cls, body: Any) -> Any:
        """Clients send null for the fields of models that aren't served here, such as `style` and `layers`."""
        if not isinstance(body, dict):
            return body
        return {key: value for key, value in body.items() if value is not None or key in cls.model_fields}

    @field_validator("lora", mode="before")
    @classmethod
    def _one_spelling(cls, lora: Any) -> Any:
        """vLLM-Omni takes several spellings of a field at once. Here they must agree."""
        if not isinstance(lora, dict):
            return lora
        given = {key: value for key, value in lora.items() if value is not None}
        for field in Lora.model_fields.values():
            if isinstance(field.validation_alias, AliasChoices):
                used = [each for each in field.validation_alias.choices if isinstance(each, str) and each in given]
                for other in used[1:]:
                    if given.pop(other) != given[used[0]]:
                        raise ValueError(f"{used[0]} and {other} are the same field, and differ")
        return given

    @field_validator("output_format", "size", mode="before")
    @classmethod
    def _lower_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    def request(self) -> ImageRequest:
        values = self.model_dump(include=_SAME_NAME, exclude_none=True)
        for key, value in (self.extra_params or ExtraParams()).model_dump(exclude_none=True).items():
            if values.setdefault(key, value) != value:
                raise InvalidRequestError(f"{key} is given twice: {values[key]} and {value}", "extra_params")
        if self.size not in (None, "", "auto"):
            try:
                values["width"], values["height"] = map(int, str(self.size).split("x"))
            except ValueError:
                raise InvalidRequestError("size must be WIDTHxHEIGHT, such as 512x512, or auto", "size") from None
        if self.seed is not None:
            # Torch's CPU generator reads the low 32 bits, so this is the image that a negative seed gives there.
            values["seed"] = self.seed % 2**32 if self.seed < 0 else self.seed
        return parse(ImageRequest, {"prompts": [self.prompt], "steps": self.num_inference_steps, **values})

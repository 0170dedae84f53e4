"""What OpenAI's and vLLM-Omni's clients send for an image. A field is honoured, changes nothing, or is refused."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from rlserve.config import MAX_LENGTH, Strict, parse
from rlserve.diffusion.pictures import File
from rlserve.diffusion.request import MAX_SEED, Count, ImageRequest, PromptText, Text
from rlserve.diffusion.settings import options
from rlserve.errors import InvalidRequestError
from rlserve.protocol.messages import Lora, LoraField
from rlserve.serving.http.forms import FormBody
from rlserve.serving.http.input_images import Base64File, UploadedFiles

_EXAMPLE: Any = {"prompt": "a red fox", "seed": 0, "num_inference_steps": 8, "lora": {"name": "policy"}}
_Options: Any = options(without=("height", "width", "steps"))  # those are size and num_inference_steps here
_SAME_NAME = {"n", "negative_prompt", *_Options.model_fields}
THEIR_NAMES = {"prompts": "prompt", "steps": "num_inference_steps", "width": "size", "height": "size"}
_LIST = Field(max_length=MAX_LENGTH, fail_fast=True)


def _no_mask(value: Any) -> None:
    if value is not None:
        raise ValueError("no model here takes a mask: leave it out, and say in the prompt what to change")


Off = Annotated[Literal[False], BeforeValidator(lambda value: False if value in ("false", "False", "0") else value)]
NoMask = Annotated[None, BeforeValidator(_no_mask)]


class ExtraParams(Strict):
    """Those of vLLM-Omni's settings for single models that have a meaning here."""

    flow_shift: float | None = None
    max_sequence_length: Count | None = None


class ImageReference(Strict):
    image_url: Base64File
    """A data: URL. The service fetches no other."""


class PromptBody(_Options):
    """The fields that images and videos have in common."""

    prompt: PromptText
    """An unconditional model ignores it."""
    model: Text | None = None
    """The base model's id, or an adapter's name."""
    lora: LoraField = Lora()
    """A list is a stack, and null the base model. If absent, the start-up adapter where there is one."""
    size: Text | None = None
    """WIDTHxHEIGHT, or auto for what the pipeline would choose."""
    seed: int | None = Field(default=None, ge=-MAX_SEED - 1, le=MAX_SEED)
    """Image i uses seed + i. Random if absent."""
    negative_prompt: PromptText | None = None
    num_inference_steps: int | None = Field(default=None, ge=1, le=200)
    extra_params: ExtraParams | None = None
    user: Text | None = None
    """It changes nothing."""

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
        if isinstance(lora, list):
            return [cls._one_spelling(each) if isinstance(each, dict) else each for each in lora]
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

    @field_validator("output_format", "size", mode="before", check_fields=False)
    @classmethod
    def _lower_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    def files(self) -> list[File]:
        """The input images."""
        return []

    def request(self) -> ImageRequest:
        """Without the input images."""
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
        try:
            return parse(ImageRequest, {"prompts": [self.prompt], "steps": self.num_inference_steps, **values})
        except InvalidRequestError as error:
            error.param = THEIR_NAMES.get(error.param or "", error.param)
            raise


class ImageBody(PromptBody):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    n: int | None = Field(default=None, ge=1, le=10)
    response_format: Literal["b64_json", "file"] | None = None
    """file gives the image itself, or a zip of several."""
    output_format: Literal["png", "jpeg", "jpg", "webp"] | None = None
    output_compression: int | None = Field(default=None, ge=0, le=100)
    """The quality of a JPEG or WebP; by default 100. A PNG stays lossless, and lower is smaller and slower."""

    # These change no image.
    safety_identifier: Text | None = None
    moderation: Literal["auto", "low"] | None = None
    return_stage_metrics: bool | None = None
    vae_use_slicing: bool | None = None

    # These would, so only the value that asks for nothing is taken.
    generator_device: Literal["cpu"] | None = None
    quality: Literal["auto", "standard"] | None = None
    background: Literal["auto", "opaque"] | None = None
    vae_use_tiling: Off | None = None
    stream: Off | None = None
    partial_images: int | None = Field(default=None, ge=0, le=0)


class EditBody(ImageBody, FormBody):
    list_fields: ClassVar[tuple[str, ...]] = ("image", "url")
    object_fields: ClassVar[tuple[str, ...]] = ("lora", "extra_params")
    long_fields: ClassVar[tuple[str, ...]] = ("image", "url", "images", "mask")

    image: UploadedFiles | None = None
    """PNG, JPEG or WebP files. Also spelt image[]."""
    url: Annotated[list[Base64File], _LIST] | None = None
    """Further images as data: URLs. The service fetches no other URL."""
    images: Annotated[list[ImageReference], _LIST] | None = None
    """The same, as OpenAI's client sends them in a JSON body."""
    mask: NoMask = None
    mask_image: NoMask = None
    store: Off | None = None

    def files(self) -> list[File]:
        return [*(self.image or ()), *(self.url or ()), *(each.image_url for each in self.images or ())]

"""What every sampling route does to hand its request to the gateway.

Input images come as files. They are counted, measured and admitted first, and only then decoded.
"""

import asyncio
import uuid
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from fastapi import Request
from pydantic import ConfigDict, Field, PlainValidator, WithJsonSchema

from rlserve.config import MAX_LENGTH, Strict
from rlserve.diffusion.attachments import InputImage, image_name, one_list_a_prompt, shared
from rlserve.diffusion.pictures import File, check_pixels, count_pixels, decode, naming
from rlserve.diffusion.plan import count_samples
from rlserve.diffusion.request import ImageRequest, Int64, RolloutRequest, per_prompt
from rlserve.errors import ForbiddenError, InvalidRequestError, TooLargeError
from rlserve.protocol.credentials import read_travels
from rlserve.protocol.messages import Lora, LoraField, LoraStack, SampleReply, read_stack
from rlserve.serving.gateway import Gateway
from rlserve.serving.http.guard import caller_of
from rlserve.waiting import countdown, within

_MAX_FILE = 2**31
_FILE_OR_NUMBER = [{"type": "string", "maxLength": _MAX_FILE}, {"type": "integer", "minimum": 0, "maximum": MAX_LENGTH}]
_FOR_ONE_PROMPT = {"type": "array", "maxItems": MAX_LENGTH, "items": {"anyOf": _FILE_OR_NUMBER}}


def _file(value: Any) -> File:
    if not isinstance(value, File):
        raise ValueError("must be a file, or a data: URL")
    return value


Base64File = Annotated[str, Field(strict=True, max_length=_MAX_FILE)]
_Uploaded = Annotated[File, PlainValidator(_file), WithJsonSchema({"type": "string", "format": "binary"})]
UploadedFiles = Annotated[list[_Uploaded], Field(max_length=MAX_LENGTH, fail_fast=True)]
# `sample_from_files` checks the entries, once it knows that they are few.
FilesByPrompt = Annotated[
    list[list[Any]],
    PlainValidator(one_list_a_prompt),
    WithJsonSchema({"type": "array", "maxItems": MAX_LENGTH, "items": _FOR_ONE_PROMPT}),
]


class _SampleFields(Strict):
    long_fields: ClassVar[tuple[str, ...]] = ("input_images", "latents")

    input_images: FilesByPrompt | None = None
    """For each prompt, a list of PNG, JPEG or WebP files in base64. A number repeats the file of that place, from 0."""
    lora: LoraField = Lora()
    """A name, an object, or a list of those to stack; null for the base model. By default any start-up adapter."""
    version: Int64 | None = Field(default=None, description="Exactly this version of the adapter.")
    min_version: Int64 | None = Field(default=None, description="Fail rather than use an older version.")
    scale: float | None = Field(default=None, description="Multiplies the adapter's own strength.")
    timeout: float | None = Field(default=None, gt=0, le=1e9)
    """Seconds. By default the service's request_timeout."""


class RolloutBody(_SampleFields, RolloutRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompts": ["a red fox"], "n": 8, "seed": 0, "steps": 10, "window": [0, 1]}]}
    )


class ImageBatchBody(_SampleFields, ImageRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompts": ["a red fox", "a blue jay"], "seed": 0}]})


async def sample_body(
    gateway: Gateway, body: RolloutBody | ImageBatchBody, http: Request, key: str | None = None
) -> SampleReply:
    stack = read_stack(body.lora, version=body.version, min_version=body.min_version, scale=body.scale)
    return await sample_from_files(gateway, body, body.input_images, "input_images", stack, http, key, body.timeout)


async def sample_from_files(
    gateway: Gateway,
    request: ImageRequest,
    files: Sequence[Sequence[Any]] | None,
    field: str,
    stack: LoraStack,
    http: Request,
    key: str | None = None,
    timeout: float | None = None,
) -> SampleReply:
    """Calls `Gateway.sample` with `files` as the input images. `field` is the body's name for them."""
    if any(member.local_path is not None for member in stack) and not http.scope["may_manage"]:
        raise ForbiddenError("this key may only generate, and a local_path publishes", "lora")
    caller = caller_of(http)
    travels = read_travels(http.headers)
    if files is not None:
        seconds = timeout or gateway.config.request_timeout
        left = countdown(seconds)
        per_prompt(files, request.prompts or [""], field)
        samples = count_samples(request, gateway.config)
        profile = gateway.model_info.profile
        if (count := max(map(len, files))) > profile.max_input_images:
            most = f"at most {profile.max_input_images}" if profile.max_input_images else "none"
            raise InvalidRequestError(f"{field}: a prompt has {count} images, and {profile.family} takes {most}", field)
        images = await within(seconds, f"{field} to be decoded", decode_inputs(gateway, files, field, samples, caller))
        request = request.model_copy(update={"input_images": images})
        timeout = left()
    return await gateway.sample(request, stack, key or uuid.uuid4().hex, timeout, caller, travels, fetch=True)


async def decode_inputs(
    gateway: Gateway, files: Sequence[Sequence[Any]], field: str, samples: int, caller: str
) -> list[list[InputImage]]:
    limits = gateway.config
    if (count := max(map(len, files))) > (limit := limits.max_input_images):
        raise TooLargeError(f"{field}: a prompt has {count} images; max_input_images is {limit}", field)

    resolved, names = await asyncio.to_thread(_resolve, files, field)
    nbytes = 3 * await asyncio.to_thread(_pixels, names, field, limits.max_input_pixels)
    if nbytes > (limit := limits.max_trajectory_bytes):
        raise TooLargeError(f"{field}: the images take {nbytes:,} bytes; max_trajectory_bytes is {limit:,}", field)
    gateway.admission.require_room_to_sample(samples, nbytes, caller)
    images = []
    with gateway.admission.counting(bytes=nbytes):
        for file, name in names.items():  # one at a time, so that a deadline or a caller who leaves stops it
            with naming(name, field):
                images.append(await asyncio.to_thread(_input_image, file))
    by_file = dict(zip(names, shared(images), strict=True))
    return [[by_file[file] for file in row] for row in resolved]


def _resolve(files: Sequence[Sequence[Any]], field: str) -> tuple[list[list[File]], dict[File, str]]:
    """Replaces each number by the file that it repeats. Also gives what errors should call each distinct file."""
    sent: list[File] = []
    names: dict[File, str] = {}
    resolved: list[list[File]] = [[] for _ in files]
    for prompt, row in enumerate(files):
        for index, entry in enumerate(row):
            name = f"{field}: {image_name(index, prompt, len(files))}"
            if isinstance(entry, File):
                sent.append(entry)
                names.setdefault(entry, name)
                resolved[prompt].append(entry)
            elif type(entry) is int and 0 <= entry < len(sent):
                resolved[prompt].append(sent[entry])
            else:
                expected = f"a file in base64, or the number, from 0, of one of the {len(sent)} files before it"
                raise InvalidRequestError(f"{name} must be {expected}", field)
    return resolved, names


def _pixels(names: dict[File, str], field: str, limit: int) -> int:
    total = 0
    for file, name in names.items():
        with naming(name, field):
            check_pixels(pixels := count_pixels(file), limit, "max_input_pixels")
        total += pixels
    return total


def _input_image(file: File) -> InputImage:
    return InputImage(decode(file))

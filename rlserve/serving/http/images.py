"""The routes that follow OpenAI's API, with vLLM-Omni's additions."""

import asyncio
import base64
import io
import time
import uuid
import zipfile
from pathlib import PurePath
from typing import Any, Literal

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from PIL import Image
from pydantic import ConfigDict, Field

from rlserve.config import Strict
from rlserve.diffusion import packing
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.request import ImageRequest, Text, validated
from rlserve.errors import ForbiddenError, InvalidRequestError
from rlserve.serving.gateway import Gateway
from rlserve.serving.messages import Lora


class ImageBody(Strict):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "a red fox", "size": "512x512", "lora": {"name": "policy"}}]}
    )

    prompt: Text
    model: Text | None = None
    """The base model's id, or an adapter's name."""
    n: int | None = Field(default=None, ge=1, le=10)
    size: Text | None = Field(default=None, pattern=r"^([0-9]{1,9}x[0-9]{1,9}|auto)$")
    """WIDTHxHEIGHT. By default the model's own."""
    response_format: Literal["b64_json", "file"] | None = None
    output_format: Literal["png", "jpeg", "jpg", "webp"] | None = None
    output_compression: int | None = Field(default=None, ge=0, le=100)
    user: Text | None = None
    negative_prompt: Text | None = None
    num_inference_steps: int | None = Field(default=None, ge=1, le=200)
    guidance_scale: float | None = None
    true_cfg_scale: float | None = None
    max_sequence_length: int | None = None
    flow_shift: float | None = None
    seed: int | None = None
    """Image i uses seed + i."""
    generator_device: Literal["cpu"] | None = None
    lora: Lora | None = Lora()
    """null is the base model. If absent, the start-up adapter where there is one."""


def image_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()
    base = gateway.config.model

    @router.post("/v1/images/generations")
    async def generate(body: ImageBody, http: Request) -> Response:
        """Images as the diffusers pipeline makes them, with the adapter version that made them."""
        lora = body.lora
        if body.model not in (None, base, PurePath(base).name):
            if lora is not None and lora.name not in (None, body.model):
                raise InvalidRequestError(f"model names the adapter {body.model!r} and lora {lora.name!r}", "model")
            lora = (lora or Lora()).model_copy(update={"name": body.model})
        if lora and lora.local_path is not None and not http.scope["may_manage"]:
            raise ForbiddenError("this key may only generate, and a local_path publishes", "lora")
        width, height = (None, None) if body.size in (None, "auto") else map(int, str(body.size).split("x"))
        same = {"n", "seed", "negative_prompt", "guidance_scale", "true_cfg_scale", "max_sequence_length", "flow_shift"}
        request = validated(
            ImageRequest,
            prompts=[body.prompt],
            steps=body.num_inference_steps,
            width=width,
            height=height,
            **body.model_dump(include=same),
        )
        pieces = await gateway.sample(request, lora, uuid.uuid4().hex, fetch=True)
        return await asyncio.to_thread(lambda: _reply(packing.unpack(pieces), body))

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        """The base model and every adapter."""
        rows = [{"id": base, "created": 0, "parent": None}]
        for each in (await gateway.status())["adapters"]:
            rows.append({"id": each["name"], "created": int(each["published_at"]), "parent": base})
        return {"object": "list", "data": [{"object": "model", "owned_by": "rlserve", **row} for row in rows]}

    return router


def _reply(batch: Batch, body: ImageBody) -> Response:
    kind = "jpeg" if body.output_format == "jpg" else body.output_format or "png"
    files = [_encode(image, kind, body.output_compression) for image in batch.pil()]
    if body.response_format == "file":
        if len(files) == 1:
            return Response(files[0], media_type=f"image/{kind}")
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as zipped:
            for i, data in enumerate(files):
                zipped.writestr(f"image_{i}.{kind}", data)
        return Response(archive.getvalue(), media_type="application/zip")
    pairs = zip(files, batch.seeds.tolist(), strict=True)
    return JSONResponse(
        {
            "created": int(time.time()),
            "data": [{"b64_json": base64.b64encode(data).decode(), "seed": seed} for data, seed in pairs],
            "output_format": kind,
            "size": f"{batch.settings.width}x{batch.settings.height}",
            "lora": batch.name and {"name": batch.name, "version": batch.version, "digest": batch.digest},
        }
    )


def _encode(image: Image.Image, kind: str, compression: int | None) -> bytes:
    image.save(file := io.BytesIO(), kind, quality=100 if compression is None else compression, compress_level=1)
    return file.getvalue()

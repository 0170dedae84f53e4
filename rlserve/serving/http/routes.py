"""The HTTP application, and rlserve's own routes: rollouts, rewards, adapters and the service's state.

OpenAI's and vLLM-Omni's routes are in `openai`, and those that take weights are in `weights`.
"""

import asyncio
import json
import time
import weakref
from collections import deque
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Depends, FastAPI, Header, Path, Query, Request
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from fastapi.security import HTTPBearer
from pydantic import ConfigDict, Discriminator, Field, Tag
from starlette.types import Receive, Scope, Send

from rlserve.config import MAX_LENGTH, MiB, Strict, parse
from rlserve.diffusion.batch import METADATA_KEY, Batch
from rlserve.diffusion.pictures import count_pixels, decode
from rlserve.diffusion.request import MAX_TEXT, Int64, Text
from rlserve.errors import ConflictError, InvalidRequestError, RLServeError
from rlserve.protocol import replies
from rlserve.protocol.credentials import RETRY_HEADER
from rlserve.protocol.messages import Lora, PublishOptions, check_name, pack
from rlserve.protocol.reward_inputs import ImageSize, ImageStack, RewardRequest, is_video, map_frames, read_one, stacks
from rlserve.serving import metrics, rpc
from rlserve.serving.gateway import Gateway, allowed_path
from rlserve.serving.http import guard, sampling
from rlserve.serving.http.bodies import CheckedRoute
from rlserve.serving.http.guard import ANY_KEY, NO_KEY, Keys, caller_of
from rlserve.serving.http.openai import add_openai_routes
from rlserve.serving.http.weights import Key, Name, add_bucket_routes, add_file_routes, reporting_refusal
from rlserve.serving.page.routes import add_page
from rlserve.weights.tensor_file import file_header
from rlserve.weights.value import dtype_name, lay_out, layout_bytes

RetryKey = Annotated[str | None, Header(alias=RETRY_HEADER, pattern="^[0-9a-f]{32}$", include_in_schema=False)]
Timeout = Annotated[float | None, Query(gt=0, le=1e9, description="Seconds. By default the service's request_timeout.")]
RewardName = Annotated[
    str, Path(description="One of the service's rewards.", max_length=MAX_TEXT, examples=["pickscore"])
]
Frames = Annotated[list[sampling.Base64File], Field(min_length=1, max_length=MAX_LENGTH, fail_fast=True)]
ImageOrVideo = Annotated[
    Annotated[sampling.Base64File, Tag("[image]")] | Annotated[Frames, Tag("[video]")],
    Discriminator(lambda value: "[video]" if isinstance(value, list) else "[image]"),
]
_HEALTH: dict[int | str, Any] = {200: {"model": replies.Health}, 503: {"model": replies.Health}}
_SAFETENSORS: dict[int | str, Any] = {200: {"content": {"application/octet-stream": {}}, "description": "The batch"}}
_CHUNK = 4 * MiB  # of a batch's file
_AHEAD = 4  # chunks that may wait for Serve to take them
_PATIENCE = 0.25  # the longest wait for that, since Serve holds its last chunks until the next one comes


class RewardBody(RewardRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"images": ["iVBORw0KGgo…"], "prompts": ["a red fox"]}]})
    long_fields: ClassVar[tuple[str, ...]] = ("images", "metadata", "input_images")

    images: list[ImageOrVideo] = Field(min_length=1, max_length=MAX_LENGTH, fail_fast=True)
    """PNG, JPEG or WebP files in base64, or for a video a list of them. Their sizes may differ."""
    input_images: sampling.FilesByPrompt | None = None
    """For each image, the files that it was made from. A number repeats the file of that place, from 0."""
    timeout: float | None = Field(default=None, gt=0, le=1e9)
    """Seconds. By default the service's request_timeout."""


class LoadBody(Strict):
    lora_name: Text = Field(examples=["style"], description="The name to publish it under.")
    lora_path: Text = Field(examples=["/adapters/style"], description="A path under one of lora_dirs.")
    load_inplace: bool = False
    """Replace an adapter of that name."""


class UnloadBody(Strict):
    lora_name: Text = Field(examples=["style"], description="The name to remove.")
    lora_int_id: Int64 | None = Field(default=None, description="Accepted, with no effect.")


def build_routes(gateway: Gateway, keys: Keys, info: replies.ServiceInfo) -> FastAPI:
    app = FastAPI(
        title="rlserve",
        summary="Rollouts and images from the newest version of an adapter, or of full weights.",
        responses={key: {"model": replies.ErrorReply, "description": "An error"} for key in ("4XX", "5XX")},
        redirect_slashes=False,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    guard.install(app, keys, gateway.config, gateway.admission)
    by_tag = {tag: APIRouter(route_class=CheckedRoute) for tag in ("sampling", "rewards", "adapters", "service")}
    add_openai_routes(by_tag["sampling"], gateway)
    _add_sampling_routes(by_tag["sampling"], gateway)
    _add_reward_route(by_tag["rewards"], gateway)
    add_file_routes(by_tag["adapters"], gateway)
    add_bucket_routes(by_tag["adapters"], gateway)
    _add_adapter_routes(by_tag["adapters"], gateway)
    _add_service_routes(by_tag["service"], gateway, info)
    keyed = [Depends(HTTPBearer(auto_error=False))] if keys.full else []  # only for the OpenAPI page
    for tag, routes in by_tag.items():
        app.include_router(routes, tags=[tag], dependencies=keyed)
    add_page(app, gateway)

    @app.get("/health", tags=["service"], dependencies=NO_KEY, responses=_HEALTH)
    async def health() -> Response:
        """200 while any replica can serve, once woken or started by the autoscaler. It needs no key."""
        try:
            state = await gateway.status(timeout=5)
        except RLServeError:
            return JSONResponse({"status": "the publisher doesn't answer"}, 503)
        able = any(replica["state"] in ("ready", "asleep") for replica in state["replicas"])
        if able or gateway.config.replicas == 0:
            return JSONResponse({"status": "ok", "mode": state["mode"]})
        return JSONResponse({"status": "no replica can serve"}, 503)

    return app


def _add_sampling_routes(routes: APIRouter, gateway: Gateway) -> None:
    async def sample(body: sampling.RolloutBody | sampling.ImageBatchBody, key: str | None, http: Request) -> Response:
        reply = await sampling.sample_body(gateway, body, http, key)
        nbytes = sum(raw.size for piece in reply.pieces for *_, raw in piece.buffers.values())
        with gateway.admission.counting(bytes=nbytes):  # until the guard counts the reply itself
            return await asyncio.to_thread(lambda: BatchFile(reply.batch()))

    @routes.post("/v1/rollouts", dependencies=ANY_KEY, response_class=Response, responses=_SAFETENSORS)
    async def rollout(body: sampling.RolloutBody, http: Request, key: RetryKey = None) -> Response:
        """Samples with latents and log-probs, as a safetensors file that `rlserve.Batch.load` opens."""
        return await sample(body, key, http)

    @routes.post("/v1/images/batches", dependencies=ANY_KEY, response_class=Response, responses=_SAFETENSORS)
    async def image_batch(body: sampling.ImageBatchBody, http: Request, key: RetryKey = None) -> Response:
        """Plain images or videos for many prompts, as uint8 tensors in the same format as a rollout."""
        return await sample(body, key, http)


def _add_reward_route(routes: APIRouter, gateway: Gateway) -> None:
    @routes.post("/v1/rewards/{name}", dependencies=ANY_KEY)
    async def reward(name: RewardName, body: RewardBody, http: Request) -> replies.Scores:
        """One score for each image or video, from one of the service's rewards."""

        async def load() -> list[ImageStack]:
            images = [await asyncio.to_thread(read_one, each, index, decode) for index, each in enumerate(body.images)]
            stacked = await asyncio.to_thread(lambda: list(stacks(images, gateway.config.rewards[name].per_group)))
            return [each._replace(data=await rpc.put(each.data)) for each in stacked]

        gateway.check_reward(name, body, len(body.images))
        sizes = await asyncio.to_thread(lambda: [_size(each, index) for index, each in enumerate(body.images)])
        files, caller = body.input_images, caller_of(http)
        inputs = files and await sampling.decode_inputs(gateway, files, "input_images", len(sizes), caller)
        request = body.model_copy(update={"input_images": inputs})
        return await gateway.score(name, request, sizes, load, body.timeout, caller)


def _size(image: str | list[str], index: int) -> ImageSize:
    pixels = map_frames(image, index, count_pixels)
    return ImageSize(max(pixels), len(pixels) if is_video(image) else None)


def _add_adapter_routes(routes: APIRouter, gateway: Gateway) -> None:
    @routes.get("/v1/adapters")
    async def list_adapters() -> replies.Adapters:
        """The newest version of every name."""
        return {"data": (await gateway.status())["adapters"]}

    @routes.get("/v1/adapters/{name}", dependencies=ANY_KEY)
    async def get_adapter(name: Name, version: Int64 | None = None) -> replies.AdapterStatus:
        """One version of a name; by default the newest."""
        return await gateway.ask(lambda publisher: publisher.adapter(name, version))

    @routes.delete("/v1/adapters/{name}")
    async def remove(name: Name) -> replies.Removed:
        """Removes a name. Running requests finish, and its version numbers are never used again."""
        await gateway.remove(name)
        return {"name": name, "deleted": True}

    @routes.put("/v1/adapters/{name}/pin")
    async def pin(name: Name) -> replies.Pinned:
        """Keeps the name's newest version in every replica's cache."""
        await gateway.change(lambda publisher: publisher.pin(name, True))
        return {"name": name, "pinned": True}

    @routes.delete("/v1/adapters/{name}/pin")
    async def unpin(name: Name) -> replies.Pinned:
        """Lets replicas evict the name again."""
        await gateway.change(lambda publisher: publisher.pin(name, False))
        return {"name": name, "pinned": False}

    @routes.put("/v1/adapters/{name}/holds/{key}", dependencies=ANY_KEY)
    async def hold(name: Name, key: Key, version: Int64, digest: Text | None = None) -> replies.Held:
        """Keeps a version available while newer ones are published. Repeat it within `seconds`."""
        lora = parse(Lora, {"name": name, "version": version, "digest": digest})
        await gateway.ask(lambda publisher: publisher.hold(key, lora))
        return {"seconds": gateway.config.lease_seconds}

    @routes.delete("/v1/adapters/{name}/holds/{key}", dependencies=ANY_KEY)
    async def release(name: Name, key: Key) -> replies.Released:
        """Ends a hold."""
        await gateway.ask(lambda publisher: publisher.release(key))
        return {"name": name, "released": True}

    @routes.post("/v1/load_lora_adapter")
    async def load_lora_adapter(body: LoadBody) -> replies.AdapterStatus:
        """vLLM's route: publishes the adapter at a path under one of the service's `lora_dirs`."""
        name = check_name(body.lora_name)
        path = allowed_path(body.lora_path, gateway.config.lora_dirs)
        async with reporting_refusal(gateway, name):
            adapter = await gateway.read(path)
        try:
            return await gateway.publish(name, adapter, PublishOptions(if_version=None if body.load_inplace else 0))
        except ConflictError:
            message = f"{name} is loaded already; set load_inplace to replace it"
            raise InvalidRequestError(message, "lora_name") from None

    @routes.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter(body: UnloadBody) -> replies.Removed:
        """vLLM's route: removes a name."""
        return await remove(body.lora_name)


def _add_service_routes(routes: APIRouter, gateway: Gateway, info: replies.ServiceInfo) -> None:
    @routes.post("/v1/sleep")
    async def sleep(timeout: Timeout = None) -> replies.InMode:
        """Finishes the admitted work and frees the accelerators. Publishing still works; sampling is refused."""
        await gateway.sleep(timeout)
        return {"mode": "asleep"}

    @routes.post("/v1/wake")
    async def wake(timeout: Timeout = None) -> replies.InMode:
        """Undoes `sleep`."""
        await gateway.wake(timeout)
        return {"mode": "awake"}

    @routes.get("/v1/replicas")
    async def replicas() -> replies.Replicas:
        """The live workers, and the versions that each has cached."""
        return {"data": (await gateway.status())["replicas"]}

    @routes.get("/v1/status")
    async def status() -> replies.Status:
        """Replicas, adapters, queue and counters in one reply."""
        return await gateway.status()

    @routes.get("/v1/service", dependencies=ANY_KEY)
    async def service() -> replies.ServiceInfo:
        """What the model takes, its defaults, and the layers that an adapter may target."""
        return info

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def read_metrics() -> Response:
        """The `rlserve_` series in Prometheus' text format."""
        return Response(metrics.exposition(await gateway.status(timeout=5)), media_type="text/plain; version=0.0.4")


class BatchFile(Response):
    """A batch as a safetensors file, read from its tensors chunk by chunk.

    The safetensors library would make two copies of the batch, and Serve three more.
    """

    media_type = "application/octet-stream"

    def __init__(self, batch: Batch) -> None:
        about, buffers = pack(batch)
        layout = lay_out((name, dtype_name(dtype), shape) for name, (dtype, shape, _) in buffers.items())
        head = file_header(layout, {METADATA_KEY: json.dumps(about)})
        self._parts = [memoryview(head), *(buffers[name][2].data for name, _ in layout)]
        super().__init__(headers={"Content-Length": str(len(head) + layout_bytes(layout))})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        chunk = bytearray()
        untaken: deque[weakref.ref[set[None]]] = deque(maxlen=_AHEAD)
        while self._parts:  # a tensor is freed once it is sent
            part = self._parts.pop(0)
            for start in range(0, len(part), _CHUNK):
                chunk += part[start : start + _CHUNK]
                if len(chunk) >= _CHUNK:
                    untaken.append(await _send_chunk(send, bytes(chunk)))
                    chunk.clear()
                    deadline = time.monotonic() + _PATIENCE
                    await asyncio.sleep(0)
                    while len(untaken) == _AHEAD and untaken[0]() is not None and time.monotonic() < deadline:
                        await asyncio.sleep(0.002)
        await send({"type": "http.response.body", "body": bytes(chunk)})


async def _send_chunk(send: Send, chunk: bytes) -> weakref.ref[set[None]]:
    """Sends a chunk, and returns a weak reference that dies when Serve has taken it.

    Serve's `send` never waits, and Serve copies all that has piled up in one go, so the sender must hold back.
    """
    marker: set[None] = set()  # a set takes a weak reference, and pickles as plain data
    await send({"type": "http.response.body", "body": chunk, "more_body": True, "rlserve.marker": marker})
    return weakref.ref(marker)

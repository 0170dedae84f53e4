"""The routes for trainers and operators. OpenAI's are in `images` and `videos`, and publishing in `weights`."""

import asyncio
import uuid
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Depends, FastAPI, Header, Query, Request
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from fastapi.security import HTTPBearer
from pydantic import ConfigDict, Field

from rlserve.config import Strict, parse
from rlserve.diffusion.request import ImageRequest, Int64, RolloutRequest, Text
from rlserve.errors import ConflictError, InvalidRequestError, RLServeError
from rlserve.protocol import replies
from rlserve.protocol.credentials import RETRY_HEADER
from rlserve.protocol.messages import Lora, LoraField, PublishOptions, check_name, read_stack
from rlserve.serving import metrics, paths
from rlserve.serving.access import Keys
from rlserve.serving.gateway import Gateway
from rlserve.serving.http import guard
from rlserve.serving.http.checked_route import CheckedRoute
from rlserve.serving.http.guard import ANY_KEY, NO_KEY
from rlserve.serving.http.images import image_routes
from rlserve.serving.http.input_images import FilesByPrompt, sample_from_files
from rlserve.serving.http.readers import BatchFile, CountUnread
from rlserve.serving.http.rewards import reward_routes
from rlserve.serving.http.videos import video_routes
from rlserve.serving.http.weights import Key, Name, bucket_routes, commit_routes, file_routes, reporting_refusal
from rlserve.serving.page.routes import add_page

RetryKey = Annotated[str | None, Header(alias=RETRY_HEADER, pattern="^[0-9a-f]{32}$", include_in_schema=False)]
Timeout = Annotated[float | None, Query(gt=0, le=1e9, description="Seconds. By default the service's request_timeout.")]
_HEALTH: dict[int | str, Any] = {200: {"model": replies.Health}, 503: {"model": replies.Health}}
_SAFETENSORS: dict[int | str, Any] = {200: {"content": {"application/octet-stream": {}}, "description": "The batch"}}


class SampleFields(Strict):
    long_fields: ClassVar[tuple[str, ...]] = ("input_images", "latents")

    input_images: FilesByPrompt | None = None
    """For each prompt, a list of PNG, JPEG or WebP files in base64. A number repeats the file of that place, from 0."""
    lora: LoraField = Lora()
    """A name, an object, or a list of those to stack; null for the base model. By default any start-up adapter."""
    version: Int64 | None = None
    min_version: Int64 | None = None
    scale: float | None = None
    timeout: float | None = Field(default=None, gt=0, le=1e9)
    """Seconds. By default the service's request_timeout."""


class RolloutBody(SampleFields, RolloutRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompts": ["a red fox"], "n": 8, "seed": 0, "steps": 10, "window": [0, 1]}]}
    )


class ImageBatchBody(SampleFields, ImageRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompts": ["a red fox", "a blue jay"], "seed": 0}]})


class LoadBody(Strict):
    lora_name: Text = Field(examples=["style"])
    lora_path: Text = Field(examples=["/adapters/style"])
    load_inplace: bool = False
    """Replace an adapter of that name."""


class UnloadBody(Strict):
    lora_name: Text = Field(examples=["style"])
    lora_int_id: Int64 | None = None


def build_routes(gateway: Gateway, keys: Keys, info: replies.ServiceInfo) -> FastAPI:
    app = FastAPI(
        title="rlserve",
        summary="Rollouts and images from the newest version of an adapter, or of full weights.",
        responses={key: {"model": replies.ErrorReply, "description": "An error"} for key in ("4XX", "5XX")},
        redirect_slashes=False,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_middleware(CountUnread, admission=gateway.admission, timeout=gateway.config.request_timeout)
    guard.install(app, keys, gateway.config)
    keyed = [Depends(HTTPBearer(auto_error=False))] if keys.full else []  # only for the OpenAPI page
    app.include_router(image_routes(gateway), tags=["sampling"], dependencies=keyed)
    app.include_router(video_routes(gateway), tags=["sampling"], dependencies=keyed)
    app.include_router(_sampling_routes(gateway), tags=["sampling"], dependencies=keyed)
    app.include_router(reward_routes(gateway), tags=["rewards"], dependencies=keyed)
    for routes in (file_routes, bucket_routes, commit_routes, _adapter_routes):
        app.include_router(routes(gateway), tags=["adapters"], dependencies=keyed)
    app.include_router(_service_routes(gateway, info), tags=["service"], dependencies=keyed)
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


def _sampling_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter(route_class=CheckedRoute)

    async def sample(body: RolloutBody | ImageBatchBody, key: str | None, http: Request) -> Response:
        stack = read_stack(body.lora, version=body.version, min_version=body.min_version, scale=body.scale)
        key = key or uuid.uuid4().hex
        reply = await sample_from_files(
            gateway, body, body.input_images, "input_images", stack, http, key, body.timeout
        )
        nbytes = sum(raw.size for piece in reply.pieces for *_, raw in piece.buffers.values())
        with gateway.admission.counting(bytes=nbytes):  # until `CountUnread` takes over
            return await asyncio.to_thread(lambda: BatchFile(reply.batch()))

    @routes.post("/v1/rollouts", dependencies=ANY_KEY, response_class=Response, responses=_SAFETENSORS)
    async def rollout(body: RolloutBody, http: Request, key: RetryKey = None) -> Response:
        """Samples with latents and log-probs, as a safetensors file that `rlserve.Batch.load` opens."""
        return await sample(body, key, http)

    @routes.post("/v1/images/batches", dependencies=ANY_KEY, response_class=Response, responses=_SAFETENSORS)
    async def image_batch(body: ImageBatchBody, http: Request, key: RetryKey = None) -> Response:
        """Plain images or videos for many prompts, as uint8 tensors in the same format as a rollout."""
        return await sample(body, key, http)

    return routes


def _adapter_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter(route_class=CheckedRoute)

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
        path = paths.allowed(body.lora_path, gateway.config.lora_dirs)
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

    return routes


def _service_routes(gateway: Gateway, info: replies.ServiceInfo) -> APIRouter:
    routes = APIRouter(route_class=CheckedRoute)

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

    return routes

"""The JSON replies, as the OpenAPI page shows them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from rlserve.protocol.messages import Mode

_DIGEST = "5f1c0a7be2d94c6380aa41d7c39e6b12"


class Reply(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


def gives(reply: type[Reply], *files: str) -> dict[str, Any]:
    """A route's arguments. They only describe: no reply is filtered, or spends time on validation."""
    content: dict[str, Any] = {kind: {} for kind in files}
    return {"response_model": None, "responses": {200: {"model": reply, "content": content, "description": "Done"}}}


class ErrorDetail(Reply):
    message: str = Field(examples=["policy is at version 3, below min_version 4"])
    type: Literal["invalid_request_error", "server_error"]
    param: str | None = Field(examples=["min_version"])
    """The field at fault, where there is one."""
    code: str = Field(examples=["version_conflict"])


class ErrorReply(Reply):
    error: ErrorDetail


class Named(Reply):
    name: str = Field(examples=["policy"])


class Stamp(Named):
    version: int = Field(examples=[3])
    digest: str = Field(examples=[_DIGEST])


class Picture(Reply):
    b64_json: str
    seed: int


class Images(Reply):
    created: int
    data: list[Picture]
    output_format: Literal["png", "jpeg", "webp"]
    size: str = Field(examples=["512x512"])
    lora: Stamp | None
    """The version that made the images; null for the base model."""


class Model(Reply):
    id: str = Field(examples=["policy"])
    object: Literal["model"]
    created: int
    owned_by: str = Field(examples=["rlserve"])
    parent: str | None
    """For an adapter, the base model."""


class Models(Reply):
    object: Literal["list"]
    data: list[Model]


class Adapter(Stamp):
    step: int | None
    """The trainer's label."""
    unchanged: bool
    """Whether the weights equal those of the version before."""
    layers: int
    nbytes: int
    published_at: float
    int_id: int
    """vLLM's number for it."""
    versions: list[int] = Field(examples=[[2, 3]])
    """The versions that the name keeps."""
    pinned: bool
    path: str
    """Its PEFT folder, on the publisher's host."""
    error: str | None
    """Why its files can't be used, if they are damaged."""


class Published(Adapter):
    notes: list[str]
    """What was assumed while reading it."""


class Adapters(Reply):
    data: list[Adapter]


class Removed(Named):
    deleted: Literal[True]


class Pinned(Named):
    pinned: bool


class Held(Reply):
    seconds: float = Field(examples=[60])
    """How long the hold lasts."""


class Released(Named):
    released: Literal[True]


class InMode(Reply):
    mode: Mode


class Health(Reply):
    status: str = Field(examples=["ok"])
    mode: Mode | None = None


class Replica(Reply):
    id: str
    rank: int | None
    """From 0. A replacement takes it over."""
    node: str
    pid: int
    state: Literal["starting", "ready", "asleep", "failed"]
    adapters: list[Stamp]
    """The versions in its cache."""
    lag: int
    """Publishes that it hasn't acted on yet."""
    device: str | None = Field(default=None, examples=["cuda"])
    dtype: str | None = Field(default=None, examples=["bfloat16"])
    counts: dict[str, int] = Field(default={}, examples=[{"samples": 64, "forward_passes": 80}])
    adapter_bytes: int = 0
    downloaded_bytes: int | None = None
    """While it starts, how much of a Hub model its node holds."""
    error: str | None = None


class Replicas(Reply):
    data: list[Replica]


class Status(InMode):
    name: str = Field(examples=["rlserve"])
    model: str
    revision: str | None
    """The commit of a Hub model."""
    variant: str | None
    model_error: str | None
    """Why the last replica to start was refused, if it had another model."""
    min_replicas: int
    replicas: list[Replica]
    adapters: list[Adapter]
    leases: int
    """Requests and holds that keep a version alive."""
    queued: dict[str, int] = Field(examples=[{"samples": 16, "bytes": 12582912}])
    samples: dict[str, int] = Field(examples=[{"answered": 640, "failed": 0, "refused": 0}])
    samples_per_second: float
    """Over the last minute."""
    publishes: dict[str, int] = Field(examples=[{"published": 3, "unchanged": 0, "refused": 0, "bytes": 112800000}])
    sync_seconds: dict[str, float] = Field(examples=[{"validate": 0.03, "store": 0.05, "confirm": 0.06}])
    """Summed over all publishes."""


class Service(Reply):
    name: str = Field(examples=["rlserve"])
    model: str
    url: str
    session: str
    """Differs between any two Ray clusters."""
    profile: dict[str, Any]
    """The model's family, defaults and limits."""
    table: Any
    """The layers that an adapter may target, with their shapes."""
    lease_seconds: float
    request_timeout: float
    max_adapter_bytes: int

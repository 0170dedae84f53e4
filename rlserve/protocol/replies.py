"""The JSON replies. They are plain dicts, which mypy checks and the OpenAPI page describes."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, with_config
from typing_extensions import NotRequired, TypedDict

from rlserve.errors import ConfigError

PROTOCOL = 2  # raise it with any change that a client and a service must both have
Mode = Literal["awake", "draining", "asleep"]
ReplicaState = Literal["starting", "ready", "asleep", "failed"]
WORK = ("encode", "denoise", "decode", "reward")  # the phases that a replica measures for each share, in order
PHASES = ("queue", *WORK, "travel")  # they never overlap, so they add up to the time that a caller waited


@with_config(ConfigDict(use_attribute_docstrings=True))
class _Described(TypedDict):
    """The docstrings of a subclass's own fields become their descriptions."""


class ErrorDetail(_Described):
    message: Annotated[str, Field(examples=["policy is at version 3, below min_version 4"])]
    type: Literal["invalid_request_error", "server_error"]
    param: Annotated[str | None, Field(examples=["min_version"])]
    """The field at fault, where there is one."""
    code: Annotated[str, Field(examples=["version_conflict"])]
    outcome_unknown: NotRequired[Literal[True]]
    """The change that was asked for may have been made. Repeating the call is safe."""


class ErrorReply(_Described):
    error: ErrorDetail


class Named(_Described):
    name: Annotated[str, Field(examples=["policy"])]


class Stamp(Named):
    version: Annotated[int, Field(examples=[3])]
    digest: Annotated[str, Field(examples=["5f1c0a7be2d94c6380aa41d7c39e6b12"])]


class StackMember(Stamp):
    scale: float
    step: int | None
    full: bool
    """Whether it is full weights."""


class Picture(_Described):
    b64_json: str
    seed: int


class Images(_Described):
    created: int
    data: list[Picture]
    output_format: Literal["png", "jpeg", "webp"]
    size: Annotated[str, Field(examples=["512x512"])]
    lora: Stamp | None
    """The version that made the images; null for the base model."""
    adapters: list[StackMember]
    """Every member of the stack, in order; `lora` is the last."""


class Model(_Described):
    id: Annotated[str, Field(examples=["policy"])]
    object: Literal["model"]
    created: int
    owned_by: Literal["rlserve"]
    parent: str | None
    """For an adapter, the base model."""


class Models(_Described):
    object: Literal["list"]
    data: list[Model]


class PastPublish(_Described):
    version: int
    step: int | None
    unchanged: bool
    published_at: float


class AdapterStatus(Stamp):
    step: int | None
    """The trainer's label."""
    unchanged: bool
    """Whether the weights equal those of the version before."""
    layers: int
    nbytes: int
    sent_bytes: int | None
    """The bytes that its publish sent to the service."""
    changed: float | None
    """For full weights, the share of their values that differ from those that the same client published last."""
    published_at: float
    int_id: int
    """vLLM's number for it."""
    versions: Annotated[list[int], Field(examples=[[2, 3]])]
    """The versions that the name keeps."""
    pinned: bool
    path: str
    """Its folder on the publisher's host, which PEFT or diffusers opens. Empty if it has deltas or isn't `durable`."""
    full: bool
    """Whether it is full weights."""
    whole_tensors: int
    """How many of the base model's tensors it replaces."""
    durable: bool
    """Whether it survives a restart of the publisher."""
    error: str | None
    """Why its files can't be used, if they are damaged."""
    notes: NotRequired[list[str]]
    """In the reply to a publish: what was assumed while reading it."""
    history: NotRequired[list[PastPublish]]
    """In the status: the name's last 64 publishes, oldest first."""


class Adapters(_Described):
    data: list[AdapterStatus]


class Removed(Named):
    deleted: Literal[True]


class Pinned(Named):
    pinned: bool


class Held(_Described):
    seconds: Annotated[float, Field(examples=[60])]
    """How long the hold lasts."""


class Released(Named):
    released: Literal[True]


class InMode(_Described):
    mode: Mode


class Health(_Described):
    status: Annotated[str, Field(examples=["ok"])]
    mode: NotRequired[Mode]


class RankDetails(_Described):
    """One of a replica's processes, under `parallel`."""

    pid: int
    device_bytes: int | None
    device_total_bytes: int | None


class ReplicaDetails(_Described):
    """What a replica says about itself. For a worker, most of it is absent until its model is loaded."""

    node: str
    pid: int
    rank: Annotated[int | None, Field(description="From 0. A replacement takes it over.")]
    downloaded_bytes: NotRequired[Annotated[int, Field(description="While it starts: its node's part of a Hub model.")]]
    device: NotRequired[Annotated[str, Field(examples=["cuda"])]]
    dtype: NotRequired[Annotated[str, Field(examples=["bfloat16"])]]
    counts: NotRequired[Annotated[dict[str, int | float], Field(examples=[{"samples": 64, "forward_passes": 80}])]]
    adapter_bytes: NotRequired[int]
    fallbacks: NotRequired[Annotated[list[str], Field(description="Why it runs without compiled code or CUDA graphs.")]]
    error: NotRequired[str | None]
    busy_share: NotRequired[Annotated[float, Field(description="Of the last ten seconds, from 0 to 1.")]]
    device_bytes: NotRequired[Annotated[int | None, Field(description="In use on its GPU; null on a CPU.")]]
    device_total_bytes: NotRequired[int | None]
    parallel: NotRequired[Annotated[dict[str, int], Field(examples=[{"weights": 2}])]]
    further_ranks: NotRequired[Annotated[list[RankDetails], Field(description="The rest describes the first.")]]
    weights: NotRequired[Annotated[str | None, Field(description="The digest of the full weights on its device.")]]
    silent_seconds: NotRequired[Annotated[float, Field(description="Since its last report, if the next is late.")]]
    call_seconds: NotRequired[Annotated[float, Field(description="How long a reward's running call has taken, or 0.")]]
    digest: NotRequired[Annotated[str | None, Field(description="Of a reward's code or model folder, as loaded.")]]
    last_error: NotRequired[Annotated[str | None, Field(description="Why a reward's latest call failed, if it did.")]]


class Incident(_Described):
    at: float
    """In seconds since 1970."""
    reason: str


class ReplicaHealth(_Described):
    """Of the workers, or of one reward's replicas."""

    min_replicas: int
    replicas_lost: NotRequired[int]
    """Those that died, stopped answering or were replaced after a failure, since the publisher started."""
    last_loss: NotRequired[Incident | None]
    start_error: NotRequired[str | None]
    """Why new replicas fail to start, for as long as they do."""


class ReplicaStatus(ReplicaDetails):
    id: str
    state: ReplicaState
    adapters: list[Stamp]
    """The versions in its cache."""
    lag: int
    """Publishes that it hasn't acted on yet."""


class Replicas(_Described):
    data: list[ReplicaStatus]


class RewardReplicaStatus(ReplicaDetails):
    id: str
    state: ReplicaState


class RewardStatus(ReplicaHealth):
    name: Annotated[str, Field(examples=["pickscore"])]
    spec: str
    """Without a URL's user, password and query."""
    replicas: list[RewardReplicaStatus]
    """Their `counts` are `images`, `calls`, `failures`, `unscored` and `seconds`."""


class Scores(_Described):
    name: Annotated[str, Field(examples=["pickscore"])]
    rewards: Annotated[list[float], Field(examples=[[0.84]])]
    """One for each image, in order."""
    outputs: NotRequired[Annotated[list[dict[str, float]], Field(examples=[[{"pickscore/raw": 21.8}]])]]
    """For each image, its named outputs under NAME/KEY. It is left out if there are none."""


class PhaseTimes(_Described):
    count: int
    """Requests that were timed."""
    seconds: float
    """Their sum."""
    recent_mean: float | None
    """Of the last 100."""
    buckets: Annotated[dict[str, int], Field(examples=[{"0.5": 3, "1": 40}])]
    """How many took at most so many seconds."""


class CallerStatus(_Described):
    name: Annotated[str, Field(examples=["trainer"])]
    samples: int
    """Admitted and not yet answered."""
    waiting: int
    """Of those, the ones that no replica has yet."""


class IngressStatus(_Described):
    """The part of the status that only the ingress knows."""

    name: Annotated[str, Field(examples=["rlserve"])]
    queued: Annotated[dict[str, int], Field(examples=[{"samples": 16, "bytes": 12582912}])]
    samples: Annotated[dict[str, int], Field(examples=[{"answered": 640, "failed": 0, "refused": 0}])]
    samples_per_second: Annotated[float, Field(description="Over the last minute.")]
    timings: dict[str, PhaseTimes]
    """By phase, and as `total` the time in the service, which is all but `travel`."""
    callers: list[CallerStatus]
    """Those that have work in the service."""
    queue_limits: Annotated[dict[str, int], Field(examples=[{"samples": 4096, "bytes": 1073741824}])]
    last_incidents: dict[str, Incident]
    """The last request that `failed`, and the last that was `refused`."""


class Status(IngressStatus, InMode, ReplicaHealth):
    model: str
    revision: str | None
    """The commit of a Hub model."""
    variant: str | None
    weights_digest: NotRequired[str | None]
    """Of the tensors in the model's files. None until the first replica has read them."""
    fused_adapter: NotRequired[bool]
    """Whether `lora_backend: distill` has merged an adapter into those weights."""
    lora_dtype: NotRequired[str | None]
    autocast: NotRequired[str | None]
    draft: dict[str, int | None]
    """The service's setting, which says how much a draft skips."""
    model_error: str | None
    """Why the last replica to start was refused, if it had another model."""
    notices: NotRequired[list[str]]
    """What an operator should know now, in sentences: lost replicas, failed starts, failing rewards and refusals."""
    replicas: list[ReplicaStatus]
    adapters: list[AdapterStatus]
    rewards: list[RewardStatus]
    leases: int
    """Requests and holds that keep a version alive."""
    bucket_bytes: int
    """What full weights and other whole tensors take of a host's object store."""
    publishes: Annotated[dict[str, int], Field(examples=[{"published": 3, "unchanged": 0, "refused": 0}])]
    sync_seconds: Annotated[dict[str, float], Field(examples=[{"validate": 0.03, "store": 0.05, "confirm": 0.06}])]
    """Summed over all publishes."""


class ServiceInfo(_Described):
    protocol: int
    """rlserve's own client connects only if it has the same number."""
    name: Annotated[str, Field(examples=["rlserve"])]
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
    max_body_bytes: int
    max_pixels: int
    max_input_pixels: int
    group_rewards: list[str]
    """The rewards with `per_group`. A request to one of them holds one whole group."""


def check_protocol(info: ServiceInfo) -> ServiceInfo:
    if (theirs := info.get("protocol", 0)) != PROTOCOL:  # the first releases have no number
        older = "service" if theirs < PROTOCOL else "client"
        raise ConfigError(
            f"the service at {info['url']} speaks protocol {theirs}, and this client protocol {PROTOCOL}: "
            f"upgrade rlserve for the {older}, so that both run the same release"
        )
    return info

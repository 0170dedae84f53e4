"""What the client, the ingress, the publisher and the workers say to each other.

The commands import this before they know whether they need torch, so only the functions that open tensors import it.
"""

from __future__ import annotations

import pickle
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
from pydantic import AliasChoices, Field, PlainValidator, TypeAdapter, ValidationError, model_validator

from rlserve.config import Strict, parse
from rlserve.diffusion.request import Text
from rlserve.diffusion.settings import Profile
from rlserve.errors import ConflictError, GoneError, InvalidRequestError
from rlserve.protocol.replies import Mode, ReplicaDetails, ReplicaState

if TYPE_CHECKING:
    import torch

    from rlserve.diffusion.batch import Batch
    from rlserve.lora.table import LayerTable
    from rlserve.weights.value import Bucket, BucketSpec, Weights, WholeTensors

NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"  # safe in a path, a URL, a log line and a metric label
INT64 = 2**63 - 1
SENDER_HEADER = "X-Rlserve-Sender"  # carries a `Sender` as JSON
MAX_STACK = 8
MAX_PREVIEW_PROMPT = 2000  # characters


def check_name(name: str) -> str:
    if not (isinstance(name, str) and re.fullmatch(NAME, name)):
        raise InvalidRequestError(
            f"{name!r:.150} can't name an adapter: use up to 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit",
            "name",
        )
    return name


def read_label(label: str, param: str) -> tuple[str, int | None]:
    """NAME or NAME@VERSION."""
    if not (found := re.fullmatch(rf"({NAME})(?:@([0-9]{{1,18}}))?", label)):
        raise InvalidRequestError(f"{param} takes NAME or NAME@VERSION, not {label!r:.150}", param)
    return found[1], None if found[2] is None else int(found[2])


class PublishOptions(Strict):
    step: int | None = Field(default=None, ge=-INT64, le=INT64)
    """The trainer's label. It may go backwards, but a rank that is merely late doesn't replace a later step."""
    keep: int | None = Field(default=None, ge=1, le=1024)
    """How many versions the name holds from now on. At first, 1."""
    if_version: int | None = Field(default=None, ge=0, le=INT64)
    """Publish only if this is the newest version; 0 if there must be none."""
    int_id: int | None = Field(default=None, ge=1, le=INT64)
    """vLLM's number for the adapter."""
    durable: bool = True
    """False keeps full weights in memory only: they are gone once the publisher restarts."""


class Sender(Strict):
    """What rlserve's client says about itself with each publish."""

    id: str = Field(max_length=64)
    serial: int = Field(ge=0, le=INT64)
    """Counts this client's publishes, so that one that it gave up on can't overtake a later one."""
    previous_step: int | None = Field(ge=-INT64, le=INT64)
    """The step that it last published under this name."""
    running_for: float = Field(ge=0)
    """Seconds since its process started. The ranks of a job start together, however late each connects."""
    uploaded_bytes: int = Field(default=0, ge=0, le=INT64)
    """What it has sent ahead of this publish, as buckets and deltas. Of a sharded model, all ranks' bytes."""
    changed: float | None = Field(default=None, ge=0, le=1)
    """The share of full weights' values that differ from those that it last published."""

    @classmethod
    def from_header(cls, text: str | None) -> Sender | None:
        try:
            return None if text is None else cls.model_validate_json(text)
        except ValidationError:
            raise InvalidRequestError(f"{SENDER_HEADER} is for rlserve's own client: leave it out") from None

    def means_to_go_back(self, step: int, started_after_newest: bool) -> bool:
        """A rollback goes below the sender's own last step, and a resumed job starts after the newest publish."""
        if self.previous_step is not None:
            return step < self.previous_step
        return started_after_newest


@dataclass(frozen=True)
class Version:
    name: str
    digest: str
    layers: int
    nbytes: int
    step: int | None = None
    int_id: int | None = None
    source: str | None = None  # the path, if a request's `local_path` loaded it
    version: int = 0
    replaced: int = 0  # the version that was newest before it
    unchanged: bool = False
    published_at: float = 0.0
    whole_tensors: int = 0  # how many of the base model's it replaces
    full: bool = False
    durable: bool = True  # whether the state folder has its weights
    as_deltas: bool = False  # whether its folder has deltas in place of some shards
    sent_bytes: int | None = None
    changed: float | None = None  # as its `Sender` says

    def require(self, *, min_version: int | None = None, digest: str | None = None, int_id: int | None = None) -> None:
        """Refuses a request whose conditions this version doesn't meet."""
        if self.version < (min_version or 0):
            raise ConflictError(
                f"{self.name} is at version {self.version}, below min_version {min_version}", "min_version"
            )
        if digest not in (None, self.digest):
            raise GoneError(f"version {self.version} of {self.name} has another digest than {digest:.64}", "digest")
        if int_id and self.int_id and int_id != self.int_id:
            raise ConflictError(f"{self.name} has the int_id {self.int_id}, not {int_id}", "int_id")


class Lora(Strict):
    """Which adapter a request wants. vLLM-Omni's spellings work too."""

    name: Text | None = Field(default=None, validation_alias=AliasChoices("name", "lora_name", "adapter"))
    version: int | None = Field(default=None, ge=1, le=INT64)
    """Exactly this version of the adapter. By default the newest."""
    min_version: int | None = Field(default=None, ge=0, le=INT64)
    """Fail rather than sample from a version older than this."""
    digest: Text | None = None
    """Fail unless the version has this digest."""
    scale: float | None = Field(default=None, validation_alias=AliasChoices("scale", "lora_scale"), ge=-1e6, le=1e6)
    """Multiplies the adapter's own strength."""
    local_path: Text | None = Field(
        default=None, validation_alias=AliasChoices("local_path", "path", "lora_path", "lora_local_path")
    )
    """Load it from this path under one of the service's `lora_dirs`."""
    int_id: int | None = Field(default=None, validation_alias=AliasChoices("int_id", "lora_int_id"), ge=1, le=INT64)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


_MEMBERS = TypeAdapter(Annotated[list[Lora], Field(max_length=MAX_STACK)])


def _one_or_several(value: Any) -> Lora | list[Lora] | None:
    if isinstance(value, list):
        return _MEMBERS.validate_python(value)
    return None if value is None else Lora.model_validate(value)


# A body's `lora`. A plain union would report each mistake once for each of its forms.
LoraField = Annotated[
    Lora | list[Lora] | None,
    PlainValidator(
        _one_or_several, json_schema_input_type=Lora | Annotated[list[Lora], Field(max_length=MAX_STACK)] | None
    ),
]
LoraStack = tuple[Lora, ...]  # what a request asks for, in order; () is the base model


def read_stack(lora: Any, **beside: Any) -> LoraStack:
    """A request's `lora` in any of its forms, with the arguments that may stand beside a single one."""
    members = lora if isinstance(lora, list | tuple) else [lora]
    given = {name: value for name, value in beside.items() if value is not None}
    if len(members) <= 1:
        if members and members[0] is not None:
            return (_read_member(members[0], given),)
        if given:
            raise InvalidRequestError(f"{', '.join(given)} can't apply to the base model; name a lora", "lora")
        return ()
    if name := next(iter(given), None):
        raise InvalidRequestError(
            f'{name} is ambiguous beside a list: give it with its member, as {{"name": ..., "{name}": ...}}', name
        )
    if len(members) > MAX_STACK:
        raise InvalidRequestError(f"lora lists {len(members)} adapters; a stack has at most {MAX_STACK}", "lora")
    stack = tuple(Lora() if each is None else _read_member(each, {}) for each in members)
    for place, member in enumerate(stack):
        if member.name is None and member.local_path is None:
            raise InvalidRequestError(f"lora[{place}] needs a name or a local_path", "lora")
    return stack


def _read_member(lora: Any, beside: dict[str, Any]) -> Lora:
    if not isinstance(lora, Lora | str | dict):
        raise InvalidRequestError(
            f"lora is a {type(lora).__name__}; give a name, a Policy, a LoRARequest or a list of them", "lora"
        )
    own = parse(Lora, lora).model_dump(exclude_none=True)
    if clash := [name for name in beside if own.get(name, beside[name]) != beside[name]]:
        raise InvalidRequestError(f"{clash[0]} is given twice: {own[clash[0]]} and {beside[clash[0]]}", clash[0])
    return parse(Lora, own | beside)


class Address(NamedTuple):
    """Where a service is: over HTTP, and on its Ray cluster."""

    url: str
    name: str
    session: str


class DenoiserFiles(NamedTuple):
    name: str  # in the pipeline
    subfolder: str  # in the checkpoint
    config: bytes


@dataclass(frozen=True)
class ModelInfo:
    """What the model is, read once from its configs so that only the workers need diffusers."""

    profile: Profile
    table: LayerTable
    denoisers: tuple[DenoiserFiles, ...] = ()


# A trainer's layers are the same at every step, so their pickles are cached.
_dumps = lru_cache(8)(pickle.dumps)
_loads = lru_cache(8)(pickle.loads)


class PackedWeights(NamedTuple):
    """Weights in the object store. Ray reads a NumPy array there without a copy."""

    branches: tuple[bytes, np.ndarray] | None  # their pickled layers, and their buffer
    whole: WholeTensors | None  # without their buffers: each bucket is an object of its own

    @classmethod
    def of(cls, weights: Weights) -> PackedWeights:
        branches = (_dumps(weights.layers), weights.branches.buffer.numpy()) if weights.branches else None
        return cls(branches, weights.whole and weights.whole.without_buffers())

    def open(self, digest: str | None = None, buckets: Mapping[str, Bucket] | None = None) -> Weights:
        """A view, which keeps the object in the store while it lives."""
        from rlserve.weights.value import Branches, Weights

        branches = Branches(_loads(self.branches[0]), borrow(self.branches[1])) if self.branches else None
        held = {spec.digest: buckets[spec.digest] for spec in self.whole.specs} if self.whole and buckets else {}
        return Weights(branches, self.whole and replace(self.whole, held=held)).with_digest(digest)


class PackedBucket(NamedTuple):
    """A bucket in the object store."""

    spec: BucketSpec
    base: str | None  # the digest of the bucket that `data` is a delta against
    data: Any  # an array of bytes, or a reference to one


def open_buckets(packed: Iterable[PackedBucket], held: Mapping[str, Bucket]) -> dict[str, Bucket]:
    """Views of the buckets, by digest, with those that are `held` already. Each comes after its base."""
    from rlserve.weights.value import Bucket

    buckets = dict(held)
    for spec, base, data in packed:
        buckets[spec.digest] = Bucket(spec, borrow(data), buckets[base] if base else None)
    return buckets


VersionStack = tuple[tuple[Version, float], ...]  # what a request runs, each with its scale; () is the base model


class Packed(NamedTuple):
    """A batch in the object store. Its tensors are NumPy arrays of bytes, which Ray reads without a copy."""

    header: dict[str, Any]
    buffers: dict[str, tuple[torch.dtype, tuple[int, ...], np.ndarray]]


def pack(batch: Batch) -> Packed:
    import torch

    from rlserve.diffusion.batch import flatten

    def raw(tensor: torch.Tensor) -> np.ndarray:
        return tensor.reshape(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)

    header, tensors = flatten(batch)
    return Packed(header, {name: (each.dtype, tuple(each.shape), raw(each)) for name, each in tensors.items()})


def unpack(pieces: Sequence[Packed]) -> Batch:
    """The pieces as one batch, copied once into memory of its own."""
    import torch

    from rlserve.diffusion.batch import Batch, unflatten

    views = []
    for header, buffers in pieces:
        tensors = {
            name: borrow(raw).view(dtype).reshape(shape) if raw.size else torch.empty(shape, dtype=dtype)
            for name, (dtype, shape, raw) in buffers.items()
        }
        views.append(unflatten(header, tensors))
    return Batch.concat(views).map_conditioning(torch.clone)


def borrow(array: np.ndarray) -> torch.Tensor:
    """A tensor over bytes that nobody will write to, such as the object store's."""
    import torch

    if not array.flags.writeable:
        # torch warns about every read-only array, and no filter for that is safe across threads.
        writable = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=writable, owner=array))
    return torch.from_numpy(array)


class Preview(NamedTuple):
    """One sample as the live page shows it."""

    file: bytes
    media_type: str
    prompt: str
    group: str  # its id
    seed: int
    noise_seed: int
    rewards: dict[str, float]


class ShareSummary(NamedTuple):
    """What the ingress learns of a finished share."""

    replica: str
    seconds: dict[str, float]  # by phase
    rewards: dict[str, list[float]]  # for each sample
    previews: tuple[Preview, ...] = ()


class ShareReply(NamedTuple):
    piece: Any  # a `Packed`, or a reference to it
    summary: ShareSummary
    batch_size: int = 0  # the most of such samples that the replica puts in one forward pass
    own_seconds: float = 0.0  # its part of the replica's time, where it shared forward passes with others


class ProbeReply(NamedTuple):
    replica: str
    computing: bool  # whether its engine has work


class SampleReply(NamedTuple):
    pieces: list[Any]  # the batch in order, each as `ShareReply.piece`
    timings: dict[str, float]

    def batch(self) -> Batch:
        """Call it after the references among the pieces have been fetched."""
        return replace(unpack(self.pieces), timings=self.timings)


class Admitted(NamedTuple):
    version: Version | None  # None for the base model
    ready: bool = True  # False if the request must `take_turn` before it is dispatched


class Cursor(NamedTuple):
    """A place in the publisher's sequence of changes."""

    publisher: str  # new whenever the publisher restarts
    changes: int


class WorkerReport(NamedTuple):
    """The state of a worker or of a reward's replica, sent with each long poll."""

    id: str
    state: ReplicaState
    cursor: Cursor | None  # the last `DesiredState` that it has acted on
    digests: list[str]
    details: ReplicaDetails


class DesiredState(NamedTuple):
    """All that a worker should hold. Each one is complete, so a worker that misses one loses nothing."""

    cursor: Cursor
    mode: Mode
    live: set[str]  # the digests still in use; a worker may free any other
    pinned: dict[str, str]  # each pinned name's newest digest
    wanted: list[tuple[Version, Any]]  # the versions that this worker lacks, each with its object reference or None

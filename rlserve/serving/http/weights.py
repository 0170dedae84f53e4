"""The routes that take weights, and those that give them back.

Anyone may publish safetensors files. rlserve's own client instead uploads whole tensors bucket by bucket, and then
publishes those. The publisher trusts a whole bucket, so each is checked here. It proves changes itself.
"""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal

import torch
from fastapi import APIRouter, Depends, File, Form, Header, Path, Query, Request, UploadFile
from fastapi.responses import Response
from pydantic import ConfigDict

from rlserve.config import MiB, parse
from rlserve.diffusion.request import MAX_TEXT, Int64, Text
from rlserve.errors import AdapterError, InvalidRequestError, RLServeError, TooLargeError, listing
from rlserve.lora.formats import MAX_CONFIG_BYTES, read_upload
from rlserve.protocol import messages, replies
from rlserve.protocol.api import PublisherApi
from rlserve.protocol.uploads import DIGEST, LENGTH_BYTES, read_buckets
from rlserve.serving import rpc
from rlserve.serving.gateway import Gateway
from rlserve.serving.http.bodies import MAX_FIELDS, MAX_FILES, FormBody, read_object
from rlserve.serving.http.guard import Rules
from rlserve.serving.uploads import put_bucket, uploaded_buckets
from rlserve.weights import packing
from rlserve.weights.keys import component
from rlserve.weights.packing import Frozen, least_bytes, pack_full
from rlserve.weights.sources import uploaded_tensors
from rlserve.weights.tensor_table import TensorTable
from rlserve.weights.value import Bucket, BucketSpec, Changes, Weights, WholeTensors, host_buffer

Name = Annotated[str, Path(description="The adapter's name.", max_length=MAX_TEXT, examples=["policy"])]
Key = Annotated[str, Path(pattern="^[0-9a-f]{32}$", description="Random, and the holder's own.", examples=["0f" * 16])]
SenderHeader = Annotated[str | None, Header(alias=messages.SENDER_HEADER, max_length=512, include_in_schema=False)]
_PIECE: dict[int | str, Any] = {200: {"content": {"application/octet-stream": {}}, "description": "The piece"}}
_FROZEN = "Full weights: tensors that may be missing, as names, prefixes or wildcards with commas; true for any."
_DURABLE = "Full weights: false keeps them in memory only."
_DENOISER = "Full weights, for a model with two denoisers: whose these are."
Number = Annotated[int, Query(ge=1, le=messages.INT64, description="Hold the version while you read its files.")]
FilePath = Annotated[str, Query(max_length=256, description="As the list of files has it.")]
Offset = Annotated[int, Query(ge=0, lt=2**60, description="The first byte to read.")]
Digest = Annotated[str, Path(pattern=DIGEST)]
Size = Annotated[int, Query(ge=0, le=messages.INT64)]
_WIDEST = 8  # bytes of a value


class RepublishBody(messages.PublishOptions, FormBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"source": "policy@3"}]})

    source: Text
    """NAME@VERSION, which must be kept or held; or NAME for its newest version."""
    digest: Text | None = None
    """Fail unless the source has this digest."""


def add_file_routes(routes: APIRouter, gateway: Gateway) -> None:
    table = gateway.model_info.table
    most = gateway.config.max_adapter_bytes
    in_float32 = 4 * sum(_value_counts(table.tensors))
    largest = max(most, in_float32)
    reason = f"max_adapter_bytes is {most:,}, and full weights have {in_float32:,} in float32"
    # The files' headers and a config count for little.
    rules = Rules(body_limit=(largest + largest // 16 + MiB, reason))

    @routes.post("/v1/adapters/{name}", dependencies=[Depends(rules)])
    async def publish(
        name: Name,
        weights: Annotated[list[UploadFile], File(max_length=MAX_FILES, description="Full weights may have several.")],
        config: Annotated[UploadFile | None, File(description="An adapter's adapter_config.json.")] = None,
        step: Annotated[Int64 | None, Form(description="The trainer's label.")] = None,
        keep: Annotated[Int64 | None, Form(description="How many versions the name holds from now on.")] = None,
        if_version: Annotated[Int64 | None, Form(description="Only if this is the newest; 0 for none.")] = None,
        int_id: Annotated[Int64 | None, Form(description="vLLM's number for the adapter.")] = None,
        partial: Annotated[bool, Form(description="Accept tensors that don't cover target_modules.")] = False,
        full: Annotated[bool, Form(description="The files hold the denoiser's own tensors.")] = False,
        frozen: Annotated[list[Text] | None, Form(max_length=MAX_FIELDS, description=_FROZEN)] = None,
        durable: Annotated[bool, Form(description=_DURABLE)] = True,
        denoiser: Annotated[Literal["transformer", "transformer_2"] | None, Form(description=_DENOISER)] = None,
        sender: SenderHeader = None,
    ) -> replies.AdapterStatus:
        """Publishes safetensors `weights` as the newest version: an adapter with its `config`, or full weights."""
        messages.check_name(name)
        given = {"step": step, "keep": keep, "if_version": if_version, "int_id": int_id, "durable": durable}
        options = parse(messages.PublishOptions, given)
        by = messages.Sender.from_header(sender)
        may_be_missing = _read_frozen(frozen or [])
        if full:
            _refuse("is for an adapter, not for full=true", config=config, partial=partial)
            return await _publish_full(gateway, name, weights, may_be_missing, denoiser, options, by)
        _refuse("is for full weights: send full=true too", frozen=may_be_missing, denoiser=denoiser)
        if len(weights) > 1:
            raise InvalidRequestError("weights is given twice: only with full=true may there be several", "weights")
        text = None if config is None else await config.read(MAX_CONFIG_BYTES + 1)
        async with reporting_refusal(gateway, name):
            adapter = await asyncio.to_thread(
                read_upload, weights[0].file, text, table=table, partial=partial, max_bytes=most
            )
        record = await gateway.publish(name, adapter, options, by)
        return record | {"notes": [*adapter.notes, *record.get("notes", ())]}

    @routes.post("/v1/adapters/{name}/republish")
    async def republish(name: Name, body: RepublishBody, sender: SenderHeader = None) -> replies.AdapterStatus:
        """Publishes a version that the service still has as the newest of this name: a rollback, or a copy."""
        messages.check_name(name)
        its_name, version = messages.read_label(body.source, "source")
        source = parse(messages.Lora, {"name": its_name, "version": version, "digest": body.digest})
        options = messages.PublishOptions(**body.model_dump(include=set(messages.PublishOptions.model_fields)))
        by = messages.Sender.from_header(sender)
        timeout = gateway.config.request_timeout
        return await gateway.change(lambda publisher: publisher.republish(name, source, options, by), timeout)

    @routes.get("/v1/adapters/{name}/files")
    async def list_files(name: Name, version: Number) -> dict[str, int]:
        """The files of a version's folder: their sizes, by path."""
        return await gateway.ask(lambda publisher: publisher.version_files(name, version))

    @routes.get("/v1/adapters/{name}/file", response_class=Response, responses=_PIECE)
    async def read_file(name: Name, version: Number, path: FilePath, offset: Offset) -> Any:
        """Up to 16 MiB of one file, from `offset` on. Past its end the reply is empty."""
        piece = await gateway.ask(lambda publisher: publisher.read_version_file(name, version, path, offset))
        return Response(piece, media_type="application/octet-stream")


def add_bucket_routes(routes: APIRouter, gateway: Gateway) -> None:
    table = gateway.model_info.table
    most = gateway.config.max_adapter_bytes
    longest = _longest_description(table.tensors)
    largest = max(packing.BUCKET_BYTES, _WIDEST * max(_value_counts(table.tensors), default=0))
    reason = f"a bucket of this model has at most {largest:,} bytes"
    bucket_rules = Rules(body_limit=(largest + longest, reason))
    # A rank's parts of several buckets come together, and a run's head may be larger than its few values.
    all_changes = _WIDEST * sum(_value_counts(table.tensors)) + longest
    changes_rules = Rules(body_limit=(all_changes + longest, "changes can't be larger than the model"))
    publish_rules = Rules(body_limit=(most + most // 16 + MiB + longest, f"max_adapter_bytes is {most:,}"))

    @routes.put("/v1/uploads/{key}", include_in_schema=False)
    async def begin_upload(key: Key, nbytes: Size) -> dict[str, bool]:
        await gateway.ask(lambda publisher: publisher.begin_upload(key, nbytes))
        return {}

    @routes.post("/v1/uploads/{key}/renew", include_in_schema=False)
    async def renew_upload(key: Key) -> dict[str, bool]:
        await gateway.ask(lambda publisher: publisher.renew_upload(key))
        return {}

    @routes.post("/v1/uploads/{key}/claims/{digest}", include_in_schema=False)
    async def claim_bucket(key: Key, digest: Digest, nbytes: Size) -> dict[str, bool]:
        if nbytes > largest:  # it would make the publisher let go of other versions
            raise TooLargeError(reason)
        return {"needed": await gateway.ask(lambda publisher: publisher.claim_bucket(key, digest, nbytes))}

    @routes.post("/v1/uploads/{key}/buckets", dependencies=[Depends(bucket_rules)], include_in_schema=False)
    async def add_bucket(key: Key, http: Request) -> dict[str, bool]:
        (spec, *others), buffer = await asyncio.to_thread(_read_body, await http.body(), table.tensors)
        if others or spec.nbytes > largest:
            raise TooLargeError(f"a body holds one bucket, of at most {largest:,} bytes")
        bucket = await asyncio.to_thread(_verified, spec, buffer)
        await gateway.ask(lambda publisher: put_bucket(publisher, key, bucket))
        return {}

    @routes.post("/v1/uploads/{key}/changes", dependencies=[Depends(changes_rules)], include_in_schema=False)
    async def add_changes(
        key: Key,
        nbytes: Size,
        team: Annotated[str, Query(max_length=32)],
        ranks: Annotated[int, Query(ge=1, le=messages.INT64)],
        http: Request,
    ) -> dict[str, bool]:
        bases, runs = await asyncio.to_thread(_read_body, await http.body(), table.tensors, nbytes)
        changes = Changes(tuple(bases), runs.numpy(), team, ranks)
        await gateway.ask(lambda publisher: put_bucket(publisher, key, changes), gateway.config.request_timeout)
        return {}

    @routes.get("/v1/uploads/{key}/changes", include_in_schema=False)
    async def built_buckets(key: Key) -> dict[str, str]:
        return await gateway.ask(lambda publisher: publisher.built_buckets(key))

    @routes.delete("/v1/uploads/{key}", include_in_schema=False)
    async def end_upload(key: Key) -> dict[str, bool]:
        await gateway.ask(lambda publisher: publisher.end_upload(key))
        return {}

    @routes.post("/v1/adapters/{name}/buckets", dependencies=[Depends(publish_rules)], include_in_schema=False)
    async def publish_buckets(
        name: Name,
        buckets: UploadFile,
        options: Annotated[str, Form(max_length=512)],
        full: Annotated[bool, Form()] = False,
        weights: UploadFile | None = None,
        config: UploadFile | None = None,
        sender: SenderHeader = None,
    ) -> replies.AdapterStatus:
        """Publishes buckets that were uploaded ahead. `weights` and `config` are an adapter's branches."""
        messages.check_name(name)
        settings = parse(messages.PublishOptions, read_object(options.encode(), gateway.config))
        async with reporting_refusal(gateway, name):
            specs = await asyncio.to_thread(_read_specs, await buckets.read(longest), table.tensors, full)
            if full and (weights or config):
                raise AdapterError("full weights have no branches")
            if not (full or weights):
                raise AdapterError("an adapter needs its branches in weights; for full weights, send full=true")
            branches = None
            if weights:
                text = None if config is None else await config.read(MAX_CONFIG_BYTES + 1)
                own = await asyncio.to_thread(read_upload, weights.file, text, table=table, max_bytes=most)
                if own.whole is not None:
                    raise AdapterError("whole tensors belong in the buckets, not in weights")
                branches = own.branches
        whole = WholeTensors(tuple(specs), full)
        return await gateway.publish(name, Weights(branches, whole), settings, messages.Sender.from_header(sender))


@contextlib.asynccontextmanager
async def reporting_refusal(gateway: Gateway, name: str) -> AsyncIterator[None]:
    """The publisher counts and logs refused publishes, also those whose files never reached it."""
    try:
        yield
    except RLServeError as error:
        reason = error.message
        await gateway.ask(lambda publisher: publisher.refused(name, reason))
        raise


def _refuse(reason: str, **fields: object) -> None:
    if given := [field for field, value in fields.items() if value]:
        raise InvalidRequestError(f"{given[0]} {reason}", given[0])


def _read_frozen(fields: list[str]) -> Frozen:
    words = [word.strip() for field in fields for word in field.split(",") if word.strip()]
    if len(words) == 1 and words[0].lower() in ("true", "false"):
        return words[0].lower() == "true"
    return words


async def _publish_full(
    gateway: Gateway,
    name: str,
    weights: list[UploadFile],
    frozen: Frozen,
    denoiser: str | None,
    options: messages.PublishOptions,
    sender: messages.Sender | None,
) -> replies.AdapterStatus:
    """Reads the uploaded files from disk, a few buckets at a time. If the publisher restarts, it reads them again."""
    table = gateway.model_info.table

    def buckets() -> Iterator[Bucket]:
        for each in weights:
            each.file.seek(0)
        files = [(each.filename or "weights", each.file) for each in weights]
        yield from pack_full(uploaded_tensors(files, table.tensors, denoiser), table.tensors, frozen)

    async def attempt(publisher: PublisherApi) -> replies.AdapterStatus:
        async with contextlib.AsyncExitStack() as stack:
            try:
                upload = uploaded_buckets(publisher, buckets(), least_bytes(table.tensors, frozen))
                specs = await stack.enter_async_context(upload)
            except AdapterError as error:
                await publisher.refused(name, error.message)
                raise
            packed = messages.PackedWeights.of(Weights.of_full(specs))
            return await publisher.publish(name, [await rpc.put(packed)], options, sender)

    return await gateway.change(attempt, gateway.config.request_timeout)


def _value_counts(table: TensorTable) -> list[int]:
    return [math.prod(each.shape) for each in table.tensors.values()]


def _longest_description(table: TensorTable) -> int:
    """The most bytes that a description of buckets needs: all of the model's tensors, each in its own bucket."""
    return 4096 + sum(len(name) + 200 for name in table.tensors)


def _read_specs(text: bytes, table: TensorTable, full: bool = False) -> list[BucketSpec]:
    specs = read_buckets(text)
    tensors = [pair for spec in specs for pair in spec.layout]
    table.check((name, each.shape) for name, each in tensors)
    if twice := [name for name, count in Counter(name for name, _ in tensors).items() if count > 1]:
        raise AdapterError(f"the weights hold {listing(twice)} twice")
    if any(len({component(name) for name, _ in spec.layout}) > 1 for spec in specs):
        raise AdapterError("a bucket holds tensors of two denoisers")
    if full and (other := [name for name, each in tensors if each.dtype != table.tensors[name].dtype]):
        raise AdapterError(f"full weights have the service's dtypes, unlike {listing(other)}")
    return specs


def _read_body(body: bytes, table: TensorTable, nbytes: int | None = None) -> tuple[list[BucketSpec], torch.Tensor]:
    """The buckets that a body's head describes, and the bytes after it: `nbytes`, or else as many as those have."""
    start = LENGTH_BYTES + int.from_bytes(body[:LENGTH_BYTES], "little")
    if start > min(len(body), _longest_description(table)):
        raise AdapterError("the body doesn't begin with the description of a bucket")
    specs = _read_specs(body[LENGTH_BYTES:start], table)
    if extra := len(body) - start - (sum(spec.nbytes for spec in specs) if nbytes is None else nbytes):
        raise AdapterError(f"the body {'goes on after its bucket' if extra > 0 else 'ends before its bucket does'}")
    (buffer := host_buffer(len(body) - start)).numpy()[:] = memoryview(body)[start:]
    return specs, buffer


def _verified(spec: BucketSpec, buffer: torch.Tensor) -> Bucket:
    bucket = Bucket.of(spec.layout, buffer)
    if bucket.spec.digest != spec.digest:
        raise AdapterError("a bucket doesn't have the digest that came with it: it was changed on the way")
    bucket.check_finite()
    return bucket

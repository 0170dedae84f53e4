"""Publishing from safetensors files, publishing a kept version again, and reading a version's files."""

import asyncio
import uuid
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, File, Form, Query, UploadFile
from fastapi.responses import Response
from pydantic import ConfigDict

from rlserve.config import MiB, parse
from rlserve.diffusion.request import Int64, Text
from rlserve.errors import AdapterError, InvalidRequestError
from rlserve.lora import Adapter
from rlserve.lora.formats import MAX_CONFIG_BYTES, read_upload
from rlserve.lora.formats.full import uploaded_tensors
from rlserve.lora.whole.buckets import Bucket, WholeTensors
from rlserve.lora.whole.packing import Frozen, least_bytes, pack_full
from rlserve.protocol import replies
from rlserve.protocol.api import PublisherApi
from rlserve.protocol.messages import Lora, PackedAdapter
from rlserve.protocol.versions import INT64, PublishOptions, Sender, check_name, read_label
from rlserve.serving import rpc
from rlserve.serving.ingress.gateway import Gateway
from rlserve.serving.ingress.http.checked_route import MAX_FIELDS, MAX_FILES, limited_route
from rlserve.serving.ingress.http.forms import FormBody
from rlserve.serving.ingress.http.guard import BodyLimit
from rlserve.serving.ingress.http.weights.common import Name, SenderHeader, reporting_refusal, value_counts
from rlserve.serving.uploads import end_upload
from rlserve.waiting import spawn

_PIECE: dict[int | str, Any] = {200: {"content": {"application/octet-stream": {}}, "description": "The piece"}}
_FROZEN = "Full weights: tensors that may be missing, as names, prefixes or wildcards with commas; true for any."
_DURABLE = "Full weights: false keeps them in memory only."
_DENOISER = "Full weights, for a model with two denoisers: whose these are."
Number = Annotated[int, Query(ge=1, le=INT64, description="Hold it while you read its files.")]
FilePath = Annotated[str, Query(max_length=256, description="As the list of files has it.")]


class RepublishBody(PublishOptions, FormBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"source": "policy@3"}]})

    source: Text
    """NAME@VERSION, which must be kept or held; or NAME for its newest version."""
    digest: Text | None = None
    """Fail unless the source has this digest."""


def file_routes(gateway: Gateway) -> APIRouter:
    table = gateway.model_info.table
    most = gateway.config.max_adapter_bytes
    in_float32 = 4 * sum(value_counts(table.tensors))
    largest = max(most, in_float32)
    reason = f"max_adapter_bytes is {most:,}, and full weights have {in_float32:,} in float32"
    # The files' headers and a config count for little.
    routes = APIRouter(route_class=limited_route(BodyLimit(largest + largest // 16 + MiB, reason)))

    @routes.post("/v1/adapters/{name}")
    async def publish(
        name: Name,
        weights: Annotated[list[UploadFile], File(max_length=MAX_FILES, description="Full weights may have several.")],
        config: UploadFile | None = None,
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
        check_name(name)
        given = {"step": step, "keep": keep, "if_version": if_version, "int_id": int_id, "durable": durable}
        options = parse(PublishOptions, given)
        if full:
            _refuse("is for an adapter, not for full=true", config=config, partial=partial)
            return await _publish_full(
                gateway, name, weights, _read_frozen(frozen or []), denoiser, options, Sender.from_header(sender)
            )
        _refuse("is for full weights: send full=true too", frozen=_read_frozen(frozen or []), denoiser=denoiser)
        if len(weights) > 1:
            raise InvalidRequestError("weights is given twice: only with full=true may there be several", "weights")
        text = None if config is None else await config.read(MAX_CONFIG_BYTES + 1)
        async with reporting_refusal(gateway, name):
            adapter = await asyncio.to_thread(
                read_upload, weights[0].file, text, table=table, partial=partial, max_bytes=most
            )
        record = await gateway.publish(name, adapter, options, Sender.from_header(sender))
        return record | {"notes": [*adapter.notes, *record.get("notes", ())]}

    @routes.post("/v1/adapters/{name}/republish")
    async def republish(name: Name, body: RepublishBody, sender: SenderHeader = None) -> replies.AdapterStatus:
        """Publishes a version that the service still has as the newest of this name: a rollback, or a copy."""
        check_name(name)
        its_name, version = read_label(body.source, "source")
        source = parse(Lora, {"name": its_name, "version": version, "digest": body.digest})
        options = PublishOptions(**body.model_dump(include=set(PublishOptions.model_fields)))
        by = Sender.from_header(sender)
        timeout = gateway.config.request_timeout
        return await gateway.change(lambda publisher: publisher.republish(name, source, options, by), timeout)

    @routes.get("/v1/adapters/{name}/files")
    async def list_files(name: Name, version: Number) -> dict[str, int]:
        """The files of a version's folder: their sizes, by path."""
        return await gateway.ask(lambda publisher: publisher.version_files(name, version))

    @routes.get("/v1/adapters/{name}/file", response_class=Response, responses=_PIECE)
    async def read_file(
        name: Name, version: Number, path: FilePath, offset: Annotated[int, Query(ge=0, lt=2**60)]
    ) -> Any:
        """Up to 16 MiB of one file, from `offset` on. Past its end the reply is empty."""
        piece = await gateway.ask(lambda publisher: publisher.read_version_file(name, version, path, offset))
        return Response(piece, media_type="application/octet-stream")

    return routes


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
    options: PublishOptions,
    sender: Sender | None,
) -> replies.AdapterStatus:
    """The files are on the disk by now. They pass through memory a bucket at a time, and again after a restart."""
    table = gateway.model_info.table

    def buckets() -> Iterator[Bucket]:
        for each in weights:
            each.file.seek(0)
        files = [(each.filename or "weights", each.file) for each in weights]
        yield from pack_full(uploaded_tensors(files, table, denoiser), table.tensors, frozen)

    async def attempt(publisher: PublisherApi) -> replies.AdapterStatus:
        upload, specs, stream = uuid.uuid4().hex, [], buckets()
        try:
            await publisher.begin_upload(upload, least_bytes(table.tensors, frozen))
            while bucket := await asyncio.to_thread(next, stream, None):
                specs.append(spec := bucket.spec)
                if await publisher.claim_bucket(upload, spec.digest, spec.nbytes):
                    await publisher.add_bucket(upload, spec, [await rpc.put(bucket.buffer.numpy())])
        except AdapterError as error:
            await publisher.refused(name, error.message)
            raise
        else:
            packed = PackedAdapter.of(Adapter.of_full_weights(WholeTensors(tuple(specs), full=True)))
            return await publisher.publish(name, [await rpc.put(packed)], options, sender)
        finally:
            spawn(end_upload(publisher, upload))

    return await gateway.change(attempt, gateway.config.request_timeout)

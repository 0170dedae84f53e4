"""How rlserve's own client sends whole tensors. The publisher trusts a bucket, so it is checked here."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from typing import Annotated

import torch
from fastapi import APIRouter, Form, Path, Query, Request, UploadFile

from rlserve.config import MiB, parse
from rlserve.errors import AdapterError, TooLargeError
from rlserve.lora import Adapter
from rlserve.lora.formats import MAX_CONFIG_BYTES, host_buffer, read_upload
from rlserve.lora.keys import component
from rlserve.lora.tensors import listing
from rlserve.lora.whole import packing
from rlserve.lora.whole.buckets import Bucket, BucketSpec, WholeTensors
from rlserve.lora.whole.table import TensorTable
from rlserve.protocol import replies
from rlserve.protocol.buckets import DIGEST, LENGTH_BYTES, read_buckets
from rlserve.protocol.versions import INT64, PublishOptions, Sender, check_name
from rlserve.serving import rpc
from rlserve.serving.ingress.gateway import Gateway
from rlserve.serving.ingress.http.bounded_json import read_object
from rlserve.serving.ingress.http.checked_route import limited_route
from rlserve.serving.ingress.http.guard import BodyLimit
from rlserve.serving.ingress.http.weights.common import Key, Name, SenderHeader, reporting_refusal, value_counts

Digest = Annotated[str, Path(pattern=DIGEST)]
Size = Annotated[int, Query(ge=0, le=INT64)]
_WIDEST = 8  # bytes of a value


def bucket_routes(gateway: Gateway) -> APIRouter:
    table = gateway.model_info.table.tensors
    largest = max(packing.BUCKET_BYTES, _WIDEST * max(value_counts(table), default=0))
    limit = BodyLimit(largest + _longest_description(table), f"a bucket of this model has at most {largest:,} bytes")
    routes = APIRouter(route_class=limited_route(limit), prefix="/v1/uploads/{key}", include_in_schema=False)

    @routes.put("")
    async def begin_upload(key: Key, nbytes: Size) -> dict[str, bool]:
        await gateway.ask(lambda publisher: publisher.begin_upload(key, nbytes))
        return {}

    @routes.post("/renew")
    async def renew_upload(key: Key) -> dict[str, bool]:
        await gateway.ask(lambda publisher: publisher.renew_upload(key))
        return {}

    @routes.post("/claims/{digest}")
    async def claim_bucket(key: Key, digest: Digest, nbytes: Size) -> dict[str, bool]:
        if nbytes > largest:  # it would make the publisher let go of other versions
            raise TooLargeError(limit.reason)
        return {"needed": await gateway.ask(lambda publisher: publisher.claim_bucket(key, digest, nbytes))}

    @routes.post("/buckets")
    async def add_bucket(key: Key, http: Request) -> dict[str, bool]:
        spec, buffer = await _read_bucket(_Body(http.stream()), table, largest)
        data = [await rpc.put(buffer.numpy())]
        await gateway.ask(lambda publisher: publisher.add_bucket(key, spec, data))
        return {}

    @routes.delete("")
    async def end_upload(key: Key) -> dict[str, bool]:
        await gateway.ask(lambda publisher: publisher.end_upload(key))
        return {}

    return routes


def commit_routes(gateway: Gateway) -> APIRouter:
    table = gateway.model_info.table
    most = gateway.config.max_adapter_bytes
    longest = _longest_description(table.tensors)
    limit = BodyLimit(most + most // 16 + MiB + longest, f"max_adapter_bytes is {most:,}")
    routes = APIRouter(route_class=limited_route(limit), include_in_schema=False)

    @routes.post("/v1/adapters/{name}/buckets")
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
        check_name(name)
        settings = parse(PublishOptions, read_object(options.encode(), gateway.config))
        async with reporting_refusal(gateway, name):
            specs = await asyncio.to_thread(_read_specs, await buckets.read(longest), table.tensors, full)
            whole = WholeTensors(tuple(specs), full)
            if full and (weights or config):
                raise AdapterError("full weights have no branches")
            if weights is None:
                adapter = Adapter(torch.empty(0, dtype=torch.uint8), (), whole=whole)
            else:
                text = None if config is None else await config.read(MAX_CONFIG_BYTES + 1)
                own = await asyncio.to_thread(read_upload, weights.file, text, table=table, max_bytes=most)
                if own.whole is not None:
                    raise AdapterError("whole tensors belong in the buckets, not in weights")
                adapter = Adapter(own.buffer, own.manifest, whole=whole)
        return await gateway.publish(name, adapter, settings, Sender.from_header(sender))

    return routes


def _longest_description(table: TensorTable) -> int:
    """That of the whole model, with a bucket for each tensor."""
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


class _Body:
    """A request's body, read into buffers of known sizes."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    async def has_more(self) -> bool:
        while not self._rest:
            if (chunk := await anext(self._chunks, None)) is None:
                return False
            self._rest = memoryview(chunk)
        return True

    async def fill(self, target: memoryview) -> None:
        while target:
            if not await self.has_more():
                raise AdapterError("the body ends before its bucket does")
            size = min(len(target), len(self._rest))
            target[:size] = self._rest[:size]
            target, self._rest = target[size:], self._rest[size:]

    async def read(self, size: int) -> bytes:
        await self.fill(memoryview(data := bytearray(size)))
        return bytes(data)


async def _read_bucket(body: _Body, table: TensorTable, largest: int) -> Bucket:
    length = int.from_bytes(await body.read(LENGTH_BYTES), "little")
    if length > _longest_description(table):
        raise AdapterError("the body doesn't begin with the description of a bucket")
    spec, *others = await asyncio.to_thread(_read_specs, await body.read(length), table)
    if others or spec.nbytes > largest:
        raise TooLargeError(f"a body holds one bucket, of at most {largest:,} bytes")
    buffer = host_buffer(spec.nbytes)
    await body.fill(buffer.numpy().data)
    if await body.has_more():
        raise AdapterError("the body goes on after its bucket")
    return await asyncio.to_thread(_verified, spec, buffer)


def _verified(spec: BucketSpec, buffer: torch.Tensor) -> Bucket:
    bucket = Bucket.of(spec.layout, buffer)
    if bucket.spec.digest != spec.digest:
        raise AdapterError("a bucket doesn't have the digest that came with it: it was changed on the way")
    bucket.check_finite()
    return bucket

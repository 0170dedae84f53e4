"""Uploading buckets through Ray's object store, as the service does with the weights that it reads from files."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Iterator

import xxhash

from rlserve.protocol.api import PublisherApi
from rlserve.protocol.uploads import Upload
from rlserve.serving import rpc
from rlserve.waiting import spawn
from rlserve.weights.value import Bucket, BucketSpec, Changes


@contextlib.asynccontextmanager
async def uploaded_buckets(
    publisher: PublisherApi, buckets: Iterator[Bucket], least_bytes: int
) -> AsyncIterator[list[BucketSpec]]:
    upload = Upload(publisher, functools.partial(put_bucket, publisher), least_bytes)
    try:
        yield await upload.send_all(buckets)
    finally:
        spawn(upload.end())


async def put_bucket(publisher: PublisherApi, upload: str, bucket: Bucket | Changes) -> None:
    """A whole bucket has been claimed already, since the publisher may have it. Changes claim their room here."""
    if isinstance(bucket, Bucket):
        await publisher.add_bucket(upload, bucket.spec, [await rpc.put(bucket.buffer.numpy())])
        return
    state = xxhash.xxh3_128(repr(bucket.bases).encode())
    await asyncio.to_thread(state.update, bucket.runs.data)
    await publisher.claim_bucket(upload, state.hexdigest(), bucket.runs.nbytes)
    await publisher.add_changes(upload, state.hexdigest(), bucket._replace(runs=await rpc.put(bucket.runs)))

"""Uploading buckets through Ray's object store, as the service does with the weights that it reads from files."""

import contextlib
import functools
from collections.abc import AsyncIterator, Iterator

from rlserve.protocol.api import PublisherApi
from rlserve.protocol.uploads import Upload
from rlserve.serving import rpc
from rlserve.waiting import spawn
from rlserve.weights.value import Bucket, BucketSpec, Weights


def uploaded(publisher: PublisherApi, weights: Weights) -> contextlib.AbstractAsyncContextManager[object]:
    """The publisher has the weights' buckets during the block, for the `publish` that names them."""
    if weights.whole is None or not weights.whole.buffers:  # without buffers, their sender has uploaded them
        return contextlib.nullcontext()
    return uploaded_buckets(publisher, weights.whole.buckets(), weights.whole.nbytes)


@contextlib.asynccontextmanager
async def uploaded_buckets(
    publisher: PublisherApi, buckets: Iterator[Bucket], least_bytes: int
) -> AsyncIterator[list[BucketSpec]]:
    upload = Upload(publisher, functools.partial(put_bucket, publisher), least_bytes)
    try:
        yield await upload.send_all(buckets)
    finally:
        spawn(upload.end())


async def put_bucket(publisher: PublisherApi, upload: str, bucket: Bucket) -> None:
    await publisher.add_bucket(upload, bucket.spec, [await rpc.put(bucket.buffer.numpy())])

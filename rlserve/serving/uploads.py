"""Sending the whole tensors of an adapter that the service itself has read from a file."""

import contextlib
import uuid
from collections.abc import AsyncIterator

from rlserve.errors import RLServeError
from rlserve.protocol.api import UploadApi
from rlserve.serving import rpc
from rlserve.waiting import spawn
from rlserve.weights.value import Weights


@contextlib.asynccontextmanager
async def uploaded(publisher: UploadApi, weights: Weights) -> AsyncIterator[None]:
    """The publisher has the weights' buckets while this lasts, for the `publish` that names them."""
    if weights.whole is None or not weights.whole.buffers:  # without buffers, their sender has uploaded them
        yield
        return
    upload = uuid.uuid4().hex
    try:
        await publisher.begin_upload(upload, weights.whole.nbytes)
        for spec, buffer in weights.whole.buckets():
            if await publisher.claim_bucket(upload, spec.digest, spec.nbytes):
                await publisher.add_bucket(upload, spec, [await rpc.put(buffer.numpy())])
        yield
    finally:
        spawn(end_upload(publisher, upload))


async def end_upload(publisher: UploadApi, upload: str) -> None:
    with contextlib.suppress(RLServeError):  # then it expires
        await publisher.end_upload(upload)

"""The transport over Serve handles. Adapters and trajectories go through the object store."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Sequence

import numpy as np
from ray import serve
from ray.serve.exceptions import RayServeException

from rlserve.diffusion.batch import Batch
from rlserve.diffusion.request import ImageRequest
from rlserve.errors import UnavailableError
from rlserve.protocol.api import IngressApi, PublisherApi
from rlserve.protocol.messages import LoraStack, PackedWeights, PublishOptions, Sender
from rlserve.protocol.replies import AdapterStatus, Scores
from rlserve.protocol.reward_inputs import RewardRequest, stacks
from rlserve.serving import rpc
from rlserve.serving.ray_internals import direct
from rlserve.serving.uploads import put_bucket
from rlserve.waiting import all_of
from rlserve.weights.value import Weights


def find_service(name: str, api_key: str | None = None) -> RayTransport:
    try:
        ingress = rpc.stub(IngressApi, direct(serve.get_deployment_handle(rpc.INGRESS, name)))
        publisher = rpc.stub(PublisherApi, direct(serve.get_deployment_handle(rpc.PUBLISHER, name)))
    except (KeyError, RayServeException):
        raise UnavailableError(f"no rlserve application named {name!r} is running on this Ray cluster") from None
    return RayTransport(ingress, publisher, api_key)


class RayTransport:
    def __init__(self, ingress: IngressApi, publisher: PublisherApi, api_key: str | None = None) -> None:
        self.api_key = api_key  # for a forked child, which connects over HTTP
        self._ingress = ingress
        self._publisher = publisher
        # These calls go to the deployments as they are.
        self.info = ingress.info
        self.status = ingress.status
        self.sleep = ingress.sleep
        self.wake = ingress.wake
        self.adapter = publisher.adapter
        self.remove = publisher.remove
        self.pin = publisher.pin
        self.hold = publisher.hold
        self.republish = publisher.republish
        self.begin_upload = publisher.begin_upload
        self.renew_upload = publisher.renew_upload
        self.claim_bucket = publisher.claim_bucket
        self.built_buckets = publisher.built_buckets
        self.end_upload = publisher.end_upload
        self.add_bucket = functools.partial(put_bucket, publisher)
        self.version_files = publisher.version_files
        self.read_version_file = publisher.read_version_file

    async def publish(self, name: str, weights: Weights, options: PublishOptions, sender: Sender) -> AdapterStatus:
        """Goes straight to the publisher's process. The list keeps Ray from replacing the reference with its object."""
        packed = [await rpc.put(PackedWeights.of(weights))]
        return await self._publisher.publish(name, packed, options, sender)

    async def sample(
        self, request: ImageRequest, stack: LoraStack, key: str, timeout: float, caller: str, travels: Sequence[float]
    ) -> Batch:
        """Calls `Gateway.sample` in the ingress, and then reads the large pieces that workers put in the store."""
        reply = await self._ingress.sample(request, stack, key, timeout, caller, travels)
        pieces = await all_of(rpc.get(piece) for piece in reply.pieces)
        return await asyncio.to_thread(reply._replace(pieces=pieces).batch)

    async def reward(
        self, name: str, images: list[np.ndarray], request: RewardRequest, per_group: bool, timeout: float, caller: str
    ) -> Scores:
        stacked = await asyncio.to_thread(lambda: list(stacks(images, per_group)))
        stored = [each._replace(data=await rpc.put(each.data)) for each in stacked]
        return await self._ingress.reward(name, stored, request, timeout, caller)

    async def release(self, key: str, name: str) -> None:
        await self._publisher.release(key)

    async def close(self) -> None:
        """Serve shares its handles among all of this process's clients."""

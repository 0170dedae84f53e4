"""A worker's way from the publisher to its weights, on a bare denoiser."""

import asyncio
import copy
from types import SimpleNamespace

from rlserve.client.connection import wait_for
from rlserve.lora import DiffusionLoRAManager
from rlserve.protocol.api import PublisherApi
from rlserve.serving import rpc
from rlserve.serving.worker import HeldVersions
from tests.diffusion.weights import holds


class Replica:
    def __init__(self, served, base):
        self.model, self.served = copy.deepcopy(base), served
        self.runtime = DiffusionLoRAManager(self.model, max_cached_adapters=4)

        async def start():
            engine, publisher = SimpleNamespace(cache=self.runtime.cache), rpc.stub(PublisherApi, served.handle)
            return HeldVersions(served.config, engine, publisher, asyncio.Event(), 0)

        self.versions = wait_for(start())

    def serves(self, policy, state):
        version = self.served.publisher._versions.find(policy.name, policy.version)
        self.runtime.replacer.load([wait_for(self.versions._weights(version)).whole])
        return holds(self.model, state)

"""A connection through Serve handles. Adapters and trajectories go through the object store."""

from __future__ import annotations

import asyncio
from typing import Any

import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from rlserve.client.over_http import HttpTransport
from rlserve.client.transport import Record
from rlserve.diffusion import packing
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.request import ImageRequest
from rlserve.errors import RLServeError, UnavailableError
from rlserve.lora import Adapter
from rlserve.protocol.messages import Lora, Parcel
from rlserve.serving import rpc
from rlserve.serving.publisher.versions import PublishOptions, Sender
from rlserve.serving.ray_internals import direct
from rlserve.waiting import all_of


def _require_ray() -> None:
    if not ray.is_initialized():  # Ray would start a cluster of its own
        raise RLServeError("this process has left the service's Ray cluster")


class RayTransport:
    def __init__(self, name: str, api_key: str | None = None) -> None:
        self._api_key = api_key
        try:
            self._ingress = direct(serve.get_deployment_handle(rpc.INGRESS, name))
            self._publisher = direct(serve.get_deployment_handle(rpc.PUBLISHER, name))
        except (KeyError, RayServeException):
            raise UnavailableError(f"no rlserve application named {name!r} is running on this Ray cluster") from None

    def for_child(self, url: str) -> HttpTransport:
        """Ray doesn't survive a fork."""
        return HttpTransport(url, self._api_key)

    @staticmethod
    async def _call(handle: Any, method: str, *args: Any) -> Any:
        _require_ray()
        return await rpc.call(handle, method, *args)

    async def info(self) -> Record:
        return dict(await self._call(self._ingress, "info"))

    async def status(self) -> Record:
        return dict(await self._call(self._ingress, "status"))

    async def publish(self, name: str, adapter: Adapter, options: PublishOptions, sender: Sender) -> Record:
        _require_ray()
        parcel = [await rpc.put(Parcel.of(adapter))]
        return dict(await self._call(self._publisher, "publish", name, parcel, options, sender))

    async def sample(self, request: ImageRequest, lora: Lora | None, key: str, timeout: float) -> Batch:
        pieces = await self._call(self._ingress, "sample", request, lora, key, timeout)
        return await asyncio.to_thread(packing.unpack, await all_of(rpc.get(piece) for piece in pieces))

    async def adapter(self, name: str, version: int | None) -> Record:
        return dict(await self._call(self._publisher, "adapter", name, version))

    async def remove(self, name: str) -> None:
        await self._call(self._publisher, "remove", name)

    async def pin(self, name: str, pinned: bool) -> None:
        await self._call(self._publisher, "pin", name, pinned)

    async def hold(self, key: str, lora: Lora) -> None:
        await self._call(self._publisher, "hold", key, lora)

    async def release(self, key: str, name: str) -> None:
        await self._call(self._publisher, "release", key)

    async def sleep(self, timeout: float) -> None:
        await self._call(self._ingress, "sleep", timeout)

    async def wake(self, timeout: float) -> None:
        await self._call(self._ingress, "wake", timeout)

    async def close(self) -> None:
        """Serve shares its handles among all of this process's clients."""

"""What `publish` returns: one version of an adapter, to sample from."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import uuid
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from rlserve.client.arguments import read_request
from rlserve.client.loop import blocking, can_wait, submit, wait_for
from rlserve.client.retrying import RetryingTransport, transport_to
from rlserve.config import parse
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.groups import by_group, repeat_numbers
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.errors import RLServeError
from rlserve.protocol.messages import Address, Lora
from rlserve.protocol.replies import AdapterStatus

log = logging.getLogger("rlserve")
_STREAM_SAMPLES = 256  # being sampled, or finished and not yet taken


@dataclass(frozen=True)
class Policy:
    """Tied to its version and digest: it never samples from another. It pickles as an address, without any key."""

    name: str
    version: int
    digest: str
    step: int | None
    unchanged: bool
    _address: Address = field(repr=False, compare=False)
    _transport: RetryingTransport | None = field(default=None, repr=False, compare=False)

    @classmethod
    def _of(cls, record: AdapterStatus, transport: RetryingTransport) -> Policy:
        stamp = record["name"], record["version"], record["digest"]
        address = Address(transport.info["url"], transport.info["name"], transport.info["session"])
        return cls(*stamp, record["step"], record["unchanged"], address, transport)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_transport": None}

    async def _connected(self) -> RetryingTransport:
        return self._transport or await transport_to(self._address)

    def _lora(self, scale: float | None = None) -> Lora:
        return parse(Lora, {"name": self.name, "version": self.version, "digest": self.digest, "scale": scale})

    async def rollout_async(
        self, prompts: Any = None, *, scale: float | None = None, timeout: float | None = None, **options: Any
    ) -> Batch:
        """Samples with latents and log-probs. `options` are those of `Client.rollout`."""
        transport = await self._connected()
        request = await read_request(RolloutRequest, prompts, options, transport.info)
        return await transport.sample(request, (self._lora(scale),), timeout)

    rollout = blocking(rollout_async)

    async def generate_async(
        self, prompts: Any = None, *, scale: float | None = None, timeout: float | None = None, **options: Any
    ) -> list[Any]:
        """Plain samples, as `Client.generate` gives them. Sample i uses `seed + i`."""
        transport = await self._connected()
        request = await read_request(ImageRequest, prompts, options, transport.info)
        return await asyncio.to_thread((await transport.sample(request, (self._lora(scale),), timeout)).pil)

    generate = blocking(generate_async)

    async def stream_async(
        self, prompts: Any = None, *, scale: float | None = None, timeout: float | None = None, **options: Any
    ) -> AsyncGenerator[Batch, None]:
        """The samples that `rollout` would give, one prompt's group at a time, as they finish.

        The rest keep denoising while the caller works on one. `timeout` is for each group, and includes its wait
        behind the others. Without it, a group gets the usual timeout once more for each that may be ahead of it.
        """
        transport = await self._connected()
        requests = by_group(await read_request(RolloutRequest, prompts, options, transport.info))
        repeats = repeat_numbers(requests)
        lora = self._lora(scale)
        width = max(2, _STREAM_SAMPLES // len(requests[0].seeds or [0]))

        async def sample(position: int) -> Batch:
            ahead = min(position, width - 1)
            seconds = min(transport.seconds(None) * (1 + ahead), 1e9) if timeout is None else timeout
            group = await transport.sample(requests[position], (lora,), seconds)
            return _placed(group, position, repeats[position])

        waiting = list(reversed(range(len(requests))))
        running: list[asyncio.Future[Batch]] = []
        async with self.hold(timeout=timeout):
            try:
                while waiting or running:
                    while waiting and len(running) < width:
                        running.append(asyncio.wrap_future(submit(sample(waiting.pop()))))
                    await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                    running.remove(finished := next(each for each in running if each.done()))
                    yield finished.result()
            finally:
                for each in running:
                    if not each.cancel():
                        each.exception()  # one failure has been raised; asyncio needn't report the others

    def stream(self, prompts: Any = None, **options: Any) -> Iterator[Batch]:
        """The blocking twin of `stream_async`."""
        groups = self.stream_async(prompts, **options)

        async def following() -> Batch | None:
            return await anext(groups, None)

        async def stop() -> None:
            with contextlib.suppress(RuntimeError):  # interrupted inside the generator, which that has ended
                await groups.aclose()

        try:
            while (batch := wait_for(following())) is not None:
                yield batch
        finally:
            if can_wait():  # otherwise this is the garbage collector, and the loop closes `groups` by itself
                wait_for(stop())

    def hold(self, *, timeout: float | None = None) -> Hold:
        """`with` or `async with` this, the version stays available while newer ones are published."""
        return Hold(self, timeout)


def _placed(group: Batch, position: int, repeat: int) -> Batch:
    """A group as the whole request would give it. The service saw it alone, as the first prompt of a request."""
    content = group.group_ids[0].rpartition("-")[0]
    return replace(group, positions=torch.full_like(group.positions, position), group_ids=[f"{content}-{repeat}"])


class Hold:
    def __init__(self, policy: Policy, timeout: float | None) -> None:
        self._policy = policy
        self._timeout = timeout
        self._key = uuid.uuid4().hex
        self._renewing: Future[None] | None = None
        self._process = os.getpid()

    async def __aenter__(self) -> Policy:
        transport = await self._policy._connected()
        await self._take(transport, self._timeout)
        self._renewing = submit(self._renew(transport))
        return self._policy

    async def __aexit__(self, *_: object) -> None:
        if os.getpid() != self._process:  # a forked child must not end its parent's hold
            return
        if self._renewing is not None:
            self._renewing.cancel()
        transport = await self._policy._connected()
        with contextlib.suppress(RLServeError):  # then it expires
            await transport.call("the hold to end", lambda: transport.inner.release(self._key, self._policy.name), 5)

    def __enter__(self) -> Policy:
        return wait_for(self.__aenter__())

    def __exit__(self, *_: object) -> None:
        wait_for(self.__aexit__())

    async def _take(self, transport: RetryingTransport, timeout: float | None) -> None:
        await transport.call("a hold", lambda: transport.inner.hold(self._key, self._policy._lora()), timeout)

    async def _renew(self, transport: RetryingTransport) -> None:
        term = transport.info["lease_seconds"]
        while not transport.closed:
            await asyncio.sleep(term / 4)
            try:
                await self._take(transport, term / 2)
            except RLServeError as error:
                log.warning("couldn't renew the hold on %s v%d: %s", self._policy.name, self._policy.version, error)

"""What `publish` returns: one version of an adapter, to sample from."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import uuid
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from rlserve.client.checks import check_record
from rlserve.client.loop import blocking, submit, wait_for
from rlserve.client.retrying import RetryingTransport, transport_to
from rlserve.client.sampling.arguments import read_request
from rlserve.client.sampling.streams import blocking_stream, stream_groups
from rlserve.config import parse
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.errors import GoneError, RLServeError
from rlserve.protocol.messages import Address, Lora
from rlserve.protocol.replies import AdapterStatus
from rlserve.protocol.versions import check_name

log = logging.getLogger("rlserve")
_HOLD_RETRIES = 5  # a trainer may replace the newest version between our look-up and our hold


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
    full: bool = field(default=False, repr=False, compare=False)  # whether it is full weights

    @classmethod
    def _of(cls, record: AdapterStatus, transport: RetryingTransport) -> Policy:
        stamp = record["name"], record["version"], record["digest"]
        address = Address(transport.info["url"], transport.info["name"], transport.info["session"])
        return cls(*stamp, record["step"], record["unchanged"], address, transport, record.get("full", False))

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
        request = await read_request(RolloutRequest, prompts, options, transport.info)
        groups = stream_groups(transport, request, (self._lora(scale),), timeout)
        async with self.hold(timeout=timeout), contextlib.aclosing(groups):
            async for group in groups:
                yield group

    def stream(self, prompts: Any = None, **options: Any) -> Iterator[Batch]:
        """The blocking twin of `stream_async`."""
        return blocking_stream(self.stream_async(prompts, **options))

    def hold(self, *, timeout: float | None = None) -> Hold:
        """`with` or `async with` this, the version stays available while newer ones are published."""
        return Hold(self, timeout)


async def hold_version(
    transport: RetryingTransport,
    name: str,
    version: int | None,
    holds: contextlib.AsyncExitStack,
    left: Callable[[], float],
) -> Policy:
    """One version, by default the newest, which stays available until `holds` closes."""

    async def attempt() -> Policy:
        policy = await find_version(transport, name, version, left())
        return await holds.enter_async_context(policy.hold(timeout=left()))

    for _ in range(_HOLD_RETRIES if version is None else 0):
        with contextlib.suppress(GoneError):
            return await attempt()
    return await attempt()


async def find_version(transport: RetryingTransport, name: str, version: int | None, timeout: float | None) -> Policy:
    seconds = await transport.after_publishes(check_name(name), timeout)
    record = await transport.call(f"the version of {name}", lambda: transport.inner.adapter(name, version), seconds)
    check_record(record, name=name, **({} if version is None else {"version": version}))
    return Policy._of(record, transport)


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

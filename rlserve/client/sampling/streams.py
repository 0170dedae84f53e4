"""A rollout as a stream: a request for each prompt's group, given back as they finish."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator
from dataclasses import replace

import torch

from rlserve.client.loop import can_wait, submit, wait_for
from rlserve.client.retrying import RetryingTransport
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.groups import by_group, repeat_numbers
from rlserve.diffusion.request import RolloutRequest
from rlserve.protocol.messages import LoraStack

_STREAM_SAMPLES = 256  # being sampled, or finished and not yet taken


async def stream_groups(
    transport: RetryingTransport, request: RolloutRequest, stack: LoraStack, timeout: float | None
) -> AsyncGenerator[Batch, None]:
    """The caller holds the versions that `stack` names."""
    requests = by_group(request)
    repeats = repeat_numbers(requests)
    width = max(2, _STREAM_SAMPLES // len(requests[0].seeds or [0]))

    async def sample(position: int) -> Batch:
        ahead = min(position, width - 1)
        seconds = min(transport.seconds(None) * (1 + ahead), 1e9) if timeout is None else timeout
        group = await transport.sample(requests[position], stack, seconds)
        return _placed(group, position, repeats[position])

    waiting = list(reversed(range(len(requests))))
    running: list[asyncio.Future[Batch]] = []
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


def blocking_stream(groups: AsyncGenerator[Batch, None]) -> Iterator[Batch]:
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


def _placed(group: Batch, position: int, repeat: int) -> Batch:
    """A group as the whole request would give it. The service saw it alone, as the first prompt of a request."""
    content = group.group_ids[0].rpartition("-")[0]
    return replace(group, positions=torch.full_like(group.positions, position), group_ids=[f"{content}-{repeat}"])

"""How the trainer's ranks publish, whichever way verl handed them the tensors. Rank 0 sends; the others only gather."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Any

from torch import Tensor
from verl.utils.device import get_torch_device
from verl.workers.rollout.utils import ensure_async_iterator

import rlserve
from rlserve.errors import AdapterError, ConflictError
from rlserve.integrations.verl.export import unrounded
from rlserve.integrations.verl.job import OPTIONS
from rlserve.integrations.verl.server import PublishTarget, ask_server, connect

Stream = AsyncIterator[tuple[str, Tensor]]

_connect = functools.lru_cache(maxsize=1)(connect)
_PARTIAL_ADVICE = " If the adapter is meant to be partial"
_FROZEN_ADVICE = " If they keep the checkpoint's values"


@contextlib.asynccontextmanager
async def drained(weights: Any) -> AsyncIterator[Stream]:
    """verl's stream, which is run to its end whatever the block does: the other ranks wait in its collectives."""
    stream = ensure_async_iterator(weights if hasattr(weights, "__aiter__") else unrounded(weights))
    try:
        yield stream
    finally:
        async for _ in stream:
            get_torch_device().synchronize()  # or a rank queues the gathering of the whole model at once


async def publish(stream: Stream, peft_config: Any, step: int | None) -> None:
    """Without a `peft_config`, verl's stream is the whole denoiser: fully trained, or with its adapter merged."""
    target: PublishTarget = await ask_server("target")
    client = await asyncio.to_thread(_connect, target.service, target.timeout, target.caller)
    try:
        if peft_config is None:
            policy = await _publish_full(client, target, stream, step)
        else:
            policy = await _publish_adapter(client, target, stream, peft_config, step)
    except ConflictError as error:
        raise ConflictError(f"{error}. Is another job using that name? Give each its own {OPTIONS}.adapter") from None
    await ask_server("synced", policy.version, step)


async def _publish_full(
    client: rlserve.Client, target: PublishTarget, stream: Stream, step: int | None
) -> rlserve.Policy:
    frozen = (
        ["transformer_2"] if client._table.tensors.has_second_denoiser else False
    )  # verl-omni trains only the first
    try:
        return await client.publish_async(
            target.adapter,
            stream,
            full=True,
            frozen=frozen,
            durable=target.durable,
            step=step,
            if_version=target.version,
        )
    except AdapterError as error:
        raise _advised(error, _FROZEN_ADVICE, "verl's export must hold the whole denoiser") from None


async def _publish_adapter(
    client: rlserve.Client, target: PublishTarget, stream: Stream, peft_config: Any, step: int | None
) -> rlserve.Policy:
    tensors = {}
    async for name, tensor in stream:
        if "lora_" not in name and not _trains_base(peft_config):  # at once, before a whole model is copied
            raise AdapterError(f"verl sent {name} with an adapter whose config trains only its low-rank layers")
        tensors[name] = tensor.detach().to("cpu", copy=True)  # the source may reuse its buffer
    if not tensors:
        raise AdapterError("verl exported no LoRA tensors, as it does with peft 0.21 and later: install peft<0.21")
    # Of two denoisers, verl-omni trains the first. Its keys alone wouldn't say so.
    source: Any = {"transformer": tensors} if client._table.has_second_denoiser else tensors
    try:
        return await client.publish_async(
            target.adapter, source, config=peft_config, step=step, if_version=target.version
        )
    except AdapterError as error:
        advice = (
            "verl trains them but left them out of its export, as it does with layers outside the "
            "transformer blocks: list layers inside the blocks in actor_rollout_ref.model.target_modules"
        )
        raise _advised(error, _PARTIAL_ADVICE, advice) from None


def _trains_base(config: Any) -> bool:
    """Whether a LoraConfig, or its fields as a dict, trains whole tensors beside the branches."""
    fields = config if isinstance(config, dict) else vars(config)
    return bool(fields.get("modules_to_save")) or fields.get("bias", "none") != "none"


def _advised(error: AdapterError, clients_advice: str, advice: str) -> AdapterError:
    """The client's advice names arguments that a verl job can't pass."""
    cause, found, _ = str(error).partition(clients_advice)
    return AdapterError(f"{cause} {advice}") if found else error

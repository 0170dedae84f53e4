"""How a trainer rank publishes, whichever way verl handed it the tensors."""

import asyncio
import functools
from typing import Any

from torch import Tensor
from verl.workers.rollout.utils import ensure_async_iterator

from rlserve.errors import AdapterError, ConflictError
from rlserve.integrations.verl.job import OPTIONS, weights_refused
from rlserve.integrations.verl.server import PublishTarget, ask_server, connect

_connect = functools.lru_cache(maxsize=1)(connect)
_PARTIAL_ADVICE = " If the adapter is meant to be partial"


async def collect(weights: Any, keep: bool) -> dict[str, Tensor]:
    """Every rank must run through its weights, since producing one may be a collective."""
    tensors = {}
    async for name, tensor in ensure_async_iterator(weights):
        if "lora_" not in name:  # at once, before a whole model is copied
            raise weights_refused(f"base or merged weights such as {name}")
        if keep:
            tensors[name] = tensor.detach().to("cpu", copy=True)  # the source may reuse its buffer
    return tensors


async def publish(tensors: dict[str, Tensor], peft_config: Any, step: int | None) -> None:
    if not tensors:
        raise AdapterError("verl exported no LoRA tensors, as it does with peft 0.21 and later: install peft<0.21")
    target: PublishTarget = await ask_server("target")
    client = await asyncio.to_thread(_connect, target.service, target.timeout)
    try:
        policy = await client.publish_async(
            target.adapter, tensors, config=peft_config, step=step, if_version=target.version
        )
    except ConflictError as error:
        raise ConflictError(f"{error}. Is another job using that name? Give each its own {OPTIONS}.adapter") from None
    except AdapterError as error:
        cause, partial, _ = str(error).partition(_PARTIAL_ADVICE)
        if not partial:
            raise
        raise AdapterError(
            f"{cause} verl trains them but left them out of its export, as it does with layers outside the "
            "transformer blocks: list layers inside the blocks in actor_rollout_ref.model.target_modules"
        ) from None
    await ask_server("synced", policy.version, step)

"""How the trainer's ranks publish, whichever way verl handed them the tensors.

verl gathers every tensor on every rank. Rank 0 sends an adapter, and each rank its own part of full weights. This also
corrects two ways in which verl-omni's export differs from the model that it trains: rounding and merging.
"""

import asyncio
import functools
import logging
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from verl.utils.device import get_torch_device
from verl.workers.rollout.utils import ensure_async_iterator

from rlserve import devices
from rlserve.errors import AdapterError, ConflictError
from rlserve.integrations.verl.job import OPTIONS
from rlserve.integrations.verl.server import PublishTarget, ask_server, connect
from rlserve.weights.sharding import divided
from rlserve.weights.sources import named_tensors

_connect = functools.lru_cache(maxsize=1)(connect)
# The client's advice on missing tensors names arguments that a verl job can't pass, so this replaces it.
_ADVICE = {
    "frozen": "verl's export must hold the whole denoiser",
    "partial": "verl trains them but left them out of its export, as it does with layers outside the transformer "
    "blocks: list layers inside the blocks in actor_rollout_ref.model.target_modules",
}
_ENGINE_MODULE = "verl_omni.workers.engine.fsdp.diffusers_impl"


async def publish(weights: Any, leads: bool, peft_config: Any, step: int | None) -> None:
    """Every rank calls it. Without a `peft_config`, the weights are the whole denoiser, perhaps after a merge."""
    is_lazy = not hasattr(weights, "__aiter__")
    pairs = _unrounded(weights) if is_lazy else weights
    in_parts = is_lazy and peft_config is None and dist.is_initialized() and dist.get_world_size() > 1
    try:
        if leads or in_parts:
            version = await _send(pairs, in_parts, peft_config, step)
            if leads:
                await ask_server("synced", version, step)
    finally:  # the stream is run to its end whatever has happened, since the other ranks wait in its collectives
        async for _ in ensure_async_iterator(pairs):
            get_torch_device().synchronize()  # otherwise this rank would queue the gathers of the whole model at once


async def _send(pairs: Any, in_parts: bool, peft_config: Any, step: int | None) -> int:
    target: PublishTarget = await ask_server("target")
    client = await asyncio.to_thread(_connect, target.service, target.timeout, target.caller)
    table = client._table.tensors
    source: Any = ensure_async_iterator(pairs)
    options: dict[str, Any] = {"step": step, "if_version": target.version}
    # If the model has two denoisers, verl-omni trains only the first, and its keys don't say which one that is.
    if peft_config is None:
        frozen = ["transformer_2"] if table.has_second_denoiser else False
        options |= {"full": True, "frozen": frozen, "durable": target.durable, "deltas": target.deltas}
    else:
        tensors = await _adapter_tensors(source, peft_config)
        source = {"transformer": tensors} if client._table.has_second_denoiser else tensors
        options["config"] = peft_config
    try:
        if in_parts:  # verl's default group has gloo for the CPU's tensors
            parts = divided(named_tensors(pairs, table, target.timeout), dist.group.WORLD, devices.HOST)
            return client.publish(target.adapter, parts, **options).version
        return (await client.publish_async(target.adapter, source, **options)).version
    except AdapterError as error:
        if error.param not in _ADVICE:
            raise
        problem, _, _clients_advice = error.message.rpartition(". ")
        raise AdapterError(f"{problem}. {_ADVICE[error.param]}") from None
    except ConflictError as error:
        raise ConflictError(f"{error}. Is another job using that name? Give each its own {OPTIONS}.adapter") from None


def skip_unsupported_merge(model_config: Any) -> None:
    """Turns `lora.merge` off in this rank, if its verl-omni takes the setting but can't merge a diffusion model.

    It would send separate GPUs the base weights without the adapter, at every step. A rank reads the setting just
    after it has made its rollout object, from the same config.
    """
    engine = getattr(sys.modules.get(_ENGINE_MODULE), "DiffusersFSDPEngine", None)
    lora = model_config.get("lora") or {}
    if lora.get("merge") and engine is not None and not hasattr(engine, "_merged_lora_per_tensor_param"):
        lora["merge"] = False
        logging.getLogger("rlserve").warning("this verl-omni ignores lora.merge, so its adapter is synced unmerged")


async def _adapter_tensors(stream: AsyncIterator[tuple[str, Tensor]], peft_config: Any) -> dict[str, Tensor]:
    fields = peft_config if isinstance(peft_config, dict) else vars(peft_config)  # of a LoraConfig
    trains_whole = fields.get("modules_to_save") or fields.get("bias", "none") != "none"
    tensors = {}
    async for name, tensor in stream:
        if "lora_" not in name and not trains_whole:  # at once, before a whole model is copied
            raise AdapterError(f"verl sent {name} with an adapter whose config trains only its low-rank layers")
        tensors[name] = tensor.detach().to("cpu", copy=True)  # the source may reuse its buffer
    if not tensors:
        raise AdapterError("verl exported no LoRA tensors, as it does with peft 0.21 and later: install peft<0.21")
    return tensors


class _SkipExportCast(TorchFunctionMode):
    """Leaves out exactly `tensor.to(torch.bfloat16, non_blocking=True)`, on this thread."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.to and kwargs == {"non_blocking": True} and len(args) == 2 and args[1] is torch.bfloat16:
            return args[0]
        return func(*args, **(kwargs or {}))


def _unrounded(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """verl's stream in the trainer's own dtypes.

    It rounds each gathered tensor to bf16, and has no setting for that. But it is lazy, so the rounding happens
    while the tensor is asked for here.
    """
    pairs = iter(weights)
    while True:
        with _SkipExportCast():
            pair = next(pairs, None)
        if pair is None:
            return
        yield pair

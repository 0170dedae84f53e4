"""Two places where verl-omni's export isn't the model that it trains."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ENGINE_MODULE = "verl_omni.workers.engine.fsdp.diffusers_impl"


class _SkipExportCast(TorchFunctionMode):
    """Leaves out exactly `tensor.to(torch.bfloat16, non_blocking=True)`, on this thread."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.to and kwargs == {"non_blocking": True} and len(args) == 2 and args[1] is torch.bfloat16:
            return args[0]
        return func(*args, **(kwargs or {}))


def unrounded(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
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

"""The trainer's repeated blocks under torch.compile, with a forward pass that keeps the eager bits.

They use the backend of the replicas' recorded steps. The backward pass may round differently, which no log-prob shows.
"""

import logging
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from rlserve import devices
from rlserve.engine.compiled import check_compiler
from rlserve.engine.compiled.graphs import same_bits, shape_of
from rlserve.errors import summary
from rlserve.lora.blocks import GRAPHS_PER_BLOCK, repeated_blocks

log = logging.getLogger("rlserve")


class ExactBlocks:
    """Each block runs compiled for a shape of input once it has given the eager bits for that shape."""

    def __init__(self, denoisers: list[nn.Module], optimizer: torch.optim.Optimizer, device: torch.device) -> None:
        from rlserve.engine.compiled.inductor import exact_backend  # it takes seconds to import

        check_compiler(device.type)
        self.exact: dict[Hashable, bool] = {}
        self._warned = False
        # Otherwise a newer and more general graph would take over shapes that were proved, or checkpointed, on another.
        torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
        for block in (block for denoiser in denoisers for block in repeated_blocks(denoiser)):
            block.forward = self._forward(block, torch.compile(block.forward, backend=exact_backend))

        def prove_again(*_: object) -> None:  # a new adapter's B is zero, which hides any fault in its branch
            self.exact = {key: exact for key, exact in self.exact.items() if not exact}
            once.remove()

        once = optimizer.register_step_post_hook(prove_again)

    def _forward(self, block: nn.Module, compiled: Callable[..., Any]) -> Callable[..., Any]:
        eager, inner = block.forward, list(block.modules())[1:]

        def forward(*args: Any, **kwargs: Any) -> Any:
            # The hooks of `check_parity` would be compiled in. With FSDP's, a proof would need all ranks.
            if any(module._forward_pre_hooks or module._forward_hooks for module in inner):
                return eager(*args, **kwargs)
            key = eager, torch.is_grad_enabled(), shape_of((args, kwargs))
            with torch._dynamo.config.patch(recompile_limit=GRAPHS_PER_BLOCK):
                if key not in self.exact:
                    self.exact[key] = self._prove(eager, compiled, args, kwargs)
                return (compiled if self.exact[key] else eager)(*args, **kwargs)

        return forward

    def _prove(self, eager: Callable[..., Any], compiled: Callable[..., Any], args: Any, kwargs: Any) -> bool:
        # Gradient checkpointing counts the tensors that a block saves, and mustn't see those of these trials.
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            expected = eager(*args, **kwargs)
            try:
                with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
                    if same_bits(compiled(*args, **kwargs), expected):
                        return True
                reason = "they gave other bits than eager ones"
            except Exception as error:
                if devices.is_out_of_memory(error) or devices.is_device_error(error):
                    raise
                reason = f"compiling failed with {summary(error)}"
        if not self._warned:
            log.warning("some of the trainer's blocks run uncompiled, since %s", reason)
        self._warned = True
        return False

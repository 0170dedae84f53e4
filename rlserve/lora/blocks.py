"""A denoiser's repeated blocks under torch.compile.

In their graphs, each layer's adapter branch is one operation that the compiler can't see into, and that runs the
eager code. So no adapter causes a recompilation, products have the adapter's own rank as PEFT's do, and a layer
without an adapter costs no device time.
"""

import itertools
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlserve.errors import ConfigError
from rlserve.lora.branch import ModelSites, Site, Update, autocast_dtype
from rlserve.weights.keys import DENOISER_PREFIXES

# torch's limit of 8 is too low: it needs a graph for each variant, kind of block, and shape that it can't generalise.
GRAPHS_PER_BLOCK = 64
_DEFAULT = "default"
_numbers = itertools.count()
_branches: "weakref.WeakValueDictionary[int, OpaqueBranch]" = weakref.WeakValueDictionary()


class OpaqueBranch:
    """One layer's hook. Its number is a tensor, so that all blocks of a kind can share one graph."""

    def __init__(self, update: Update) -> None:
        self.update = update
        self._untraced = torch.compiler.disable(update)
        with torch.inference_mode(False):  # an inference tensor would fail the compiler's guards outside that mode
            self._number = torch.tensor(next(_numbers), device="cpu")
        _branches[int(self._number)] = self

    def run(self, x: Tensor, y: Tensor) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self.update(x, y)
        elif y.requires_grad:  # the operation has no derivative
            self._untraced(x, y)
        else:
            # Autocast is compiled into a graph's operations, and is off while the graph runs.
            torch.ops.rlserve.add_branch(x, y, self._number, autocast_dtype(x))


def _add_branch(x: Tensor, y: Tensor, number: Tensor, autocast: torch.dtype | None) -> None:
    update = _branches[int(number)].update
    if autocast is None:
        update(x, y)
    else:
        with torch.autocast(x.device.type, autocast, cache_enabled=False):
            update(x, y)


# The tag keeps it out of Inductor's own CUDA graphs, which would go on replaying an earlier adapter.
torch.library.define(
    "rlserve::add_branch",
    "(Tensor x, Tensor(a!) y, Tensor number, ScalarType? autocast) -> ()",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe),
)
torch.library.impl("rlserve::add_branch", "default", _add_branch)
torch.library.register_fake("rlserve::add_branch", lambda x, y, number, autocast: None)


class CompiledBlocks:
    """Runs the blocks in one of several variants, each with its own options for `torch.compile`, or eagerly."""

    def __init__(
        self, sites: ModelSites, update: Callable[[Site, Tensor, Tensor], None], options: Mapping[str, Any]
    ) -> None:
        denoisers = [sites.roots[prefix] for prefix in DENOISER_PREFIXES if prefix in sites.roots]
        blocks = [block for denoiser in denoisers for block in repeated_blocks(denoiser)]
        inside = {module for block in blocks for module in block.modules()}
        everywhere = (placement.site for layer in sites.layers.values() for placement in layer.placements)
        self.sites = {site for site in everywhere if site.module in inside}
        self.variant: str | None = _DEFAULT  # None is eager
        self.batch_varies = False  # if so, the first compilation is for any batch size, which saves a second one
        self._eager = [block.forward for block in blocks]
        self._compiled: dict[str, list[Callable[..., Any]]] = {}
        self.add_variant(_DEFAULT, options)
        for site in self.sites:
            site.attach(OpaqueBranch(partial(update, site)).run)
        for index, block in enumerate(blocks):
            block.forward = partial(self._forward, index)

    def add_variant(self, name: str, options: Mapping[str, Any]) -> None:
        """Nothing is compiled before it runs."""
        self._compiled[name] = [torch.compile(forward, **options) for forward in self._eager]

    def _forward(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        if self.variant is None:
            return self._eager[index](*args, **kwargs)
        if self.batch_varies:
            tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each.ndim > 1]
            for tensor in tensors:
                if len(tensor) == len(tensors[0]):
                    torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with torch._dynamo.config.patch(recompile_limit=GRAPHS_PER_BLOCK):
            return self._compiled[self.variant][index](*args, **kwargs)


def repeated_blocks(denoiser: nn.Module) -> list[nn.Module]:
    # SD3 declares its block only as the unit that mustn't be split between devices. FSDP renames its class.
    kinds = getattr(denoiser, "_repeated_blocks", None) or getattr(denoiser, "_no_split_modules", None) or ()
    blocks = [module for module in denoiser.modules() if type(module).__name__.removeprefix("FSDP") in kinds]
    if not blocks:
        raise ConfigError(f"{type(denoiser).__name__} declares no repeated blocks to compile", "compile")
    return blocks

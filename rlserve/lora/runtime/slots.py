"""Adapters under torch.compile: every layer of a compiled block has tensors of fixed shape, which a swap refills."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlserve.errors import AdapterError, ConfigError
from rlserve.lora.runtime.branch import Branch
from rlserve.lora.runtime.sites import ALL, ModelLayout, Site

# One graph per kind of block, batch of one or more, and adapter dtype: torch's own limit of 8 is soon reached.
_GRAPHS_PER_BLOCK = 64


class Slot:
    """One layer's branch as tensors only: a Python number or a branch in the code would be compiled in."""

    def __init__(self, site: Site, rank: int) -> None:
        self.site = site
        self.rank = rank
        self.tensors: tuple[Tensor, Tensor, Tensor, Tensor] | None = None
        self._empty = True

    def allocate(self, dtype: torch.dtype, device: torch.device) -> None:
        out, inputs, *kernel = self.site.shape
        a = torch.zeros(self.rank, inputs, *kernel, dtype=dtype, device=device)
        b = torch.zeros(out, self.rank, *(1 for _ in kernel), dtype=dtype, device=device)
        strength, shift = (torch.zeros(out, dtype=torch.float32, device=device) for _ in range(2))
        self.tensors = (a, b, strength, shift)
        self._empty = True

    def load(self, branches: Sequence[Branch]) -> None:
        assert self.tensors is not None
        if not self._empty:
            for tensor in self.tensors:
                tensor.zero_()
        self._empty = not branches
        a, b, strength, shift = self.tensors
        if sum(len(branch.b) for branch in branches) > len(b):
            raise AdapterError("a compiled model can't take an adapter that sits on both a packed layer and its parts")
        start = 0
        for branch in branches:  # the parts of a packed layer make B block-diagonal
            ranks = slice(start, start + len(branch.a))
            columns = branch.columns or ALL
            a[ranks].copy_(branch.a)
            b[columns, ranks].copy_(branch.b)
            if branch.magnitude is None:
                strength[columns].fill_(branch.scale)
            else:
                strength[columns].copy_(branch.gain() * branch.scale)
                shift[columns].copy_(branch.gain() - 1)
            start = ranks.stop

    def update(self, x: Tensor, y: Tensor) -> None:
        if self.tensors is None:
            return
        site = self.site
        a, b, strength, shift = self.tensors
        delta = site.up(site.down(x.to(a.dtype), a), b)
        base = y if site.bias is None else y - site.per_channel(site.bias)
        # The compiler makes one pass of this, so DoRA's term costs other adapters next to nothing.
        y.add_(site.per_channel(shift) * base + (site.per_channel(strength) * delta).to(delta.dtype))


class Slots:
    """Compiles a denoiser's repeated blocks, with a slot on every layer in them."""

    def __init__(self, layout: ModelLayout, rank: int, options: Mapping[str, Any]) -> None:
        blocks = _repeated_blocks(layout.roots[""])
        inside = {module for block in blocks for module in block.modules()}
        parts: dict[Site, int] = {}
        for layer in layout.layers.values():
            for placement in layer.placements:
                if placement.site.module in inside:
                    parts[placement.site] = parts.get(placement.site, 0) + (placement.columns is not None)
        self.slots = {site: Slot(site, rank * max(count, 1)) for site, count in parts.items()}
        self._allocated_as: tuple[torch.dtype, torch.device] | None = None
        for site, slot in self.slots.items():
            site.attach(slot.update)
        if "recompile_limit" in inspect.signature(torch.compile).parameters:
            options = {"recompile_limit": _GRAPHS_PER_BLOCK, **options}
        for block in blocks:
            block.compile(**options)

    def load(self, branches: Mapping[Site, list[Branch]], dtype: torch.dtype, device: torch.device) -> None:
        """Fill the slots. They take the adapter's dtype; for the base model they keep theirs, or start in `dtype`."""
        dtypes = {branch.a.dtype for site, some in branches.items() if site in self.slots for branch in some}
        if dtypes:
            dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        elif self._allocated_as is not None:
            dtype = self._allocated_as[0]
        # Tensors made in inference mode fail the compiler's guards on ordinary ones, and the other way round.
        with torch.inference_mode(False), torch.no_grad():
            if self._allocated_as != (dtype, device):
                self.free()
                for slot in self.slots.values():
                    slot.allocate(dtype, device)
                self._allocated_as = dtype, device
            for site, slot in self.slots.items():
                slot.load(branches.get(site, ()))

    def free(self) -> None:
        self._allocated_as = None
        for slot in self.slots.values():
            slot.tensors = None


def _repeated_blocks(denoiser: nn.Module) -> list[nn.Module]:
    # SD3 declares its block only as the unit that mustn't be split between devices.
    kinds = getattr(denoiser, "_repeated_blocks", None) or getattr(denoiser, "_no_split_modules", None) or ()
    blocks = [module for module in denoiser.modules() if type(module).__name__ in kinds]
    if not blocks:
        raise ConfigError(f"{type(denoiser).__name__} declares no repeated blocks to compile", "compile")
    return blocks

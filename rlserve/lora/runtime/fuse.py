"""Merging an adapter into the base weights. Right for a distillation's large update; bf16 would lose a policy's."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from rlserve.lora.runtime.branch import Branch, Weights
from rlserve.lora.runtime.sites import ALL

if TYPE_CHECKING:
    from rlserve.lora.adapter import Adapter
    from rlserve.lora.runtime.sites import Layout


@torch.inference_mode()
def fuse(adapter: Adapter, layout: Layout, scale: float) -> None:
    """Computes in fp32, one layer at a time, and rounds once."""
    pairs = [(layer, target) for layer in adapter.manifest for target in layout.layers[layer.name].targets]
    bases = [target.site.weight()[target.columns or ALL] for _, target in pairs]  # may refuse: so before any change
    for (layer, target), base in zip(pairs, bases, strict=True):
        a, b, *magnitude = (adapter.tensor(spec).to(base.device, torch.float32) for spec in layer.tensors)
        branch = Branch(target, Weights(a, b, magnitude[0] if magnitude else None, layer.scale), scale, exact=True)
        merged = torch.addmm(base.flatten(1).float(), branch.b.flatten(1), branch.a.flatten(1), alpha=branch.scale)
        if magnitude:
            merged *= branch.gain()[:, None]
        base.copy_(merged.view(base.shape))

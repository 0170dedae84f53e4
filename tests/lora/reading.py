"""What the tests of the readers share. Expected updates come from PEFT's own layers."""

from __future__ import annotations

import copy
import functools

import torch
from peft.tuners.lokr import LoKrLayer
from peft.tuners.lora import LoraLayer

from rlserve.lora.table import LayerTable
from tests import toys

_pipeline = functools.cache(toys.pipeline)
UNFROZEN = ["proj_out.weight", "transformer_blocks.0.attn.to_q.base_layer.weight"]


def pipeline(kind="sd3"):
    return copy.deepcopy(_pipeline(kind))


def denoiser(kind="sd3"):
    pipe = _pipeline(kind)
    return copy.deepcopy(pipe.unet if hasattr(pipe, "unet") else pipe.transformer)


@functools.cache
def table(kind="sd3"):
    return LayerTable.of(_pipeline(kind))


def updates(adapter):
    return {
        layer.name: layer.scale
        * adapter.branches.tensor(layer.b).flatten(1)
        @ adapter.branches.tensor(layer.a).flatten(1)
        for layer in adapter.layers
    }


def peft_updates(model, prefix=""):
    return {
        prefix + name.removeprefix("base_model.model.").removeprefix("text_model."): layer.get_delta_weight(
            layer.active_adapters[0]
        ).flatten(1)
        for name, layer in model.named_modules()
        if isinstance(layer, LoraLayer)
    }


def lokr_updates(model):
    return {
        name.removeprefix("base_model.model."): layer.get_delta_weight(layer.active_adapters[0])
        for name, layer in model.named_modules()
        if isinstance(layer, LoKrLayer)
    }


def pipeline_updates(pipe):
    found = {}
    for name, module in pipe.components.items():
        if isinstance(module, torch.nn.Module):
            found |= peft_updates(module, f"{name}." if name.startswith("text_encoder") else "")
    return found


def assert_updates(adapter, expected):
    assert expected and all(update.any() for update in expected.values())
    torch.testing.assert_close(updates(adapter), expected, atol=1e-6, rtol=1e-5)


@torch.no_grad()
def predict(kind, model):
    generator = torch.Generator().manual_seed(0)
    latents, text, pooled = (torch.randn(s, generator=generator) for s in [(1, 4, 8, 8), (1, 5, 32), (1, 32)])
    if kind == "unet":
        return model(latents[:, :3], 500).sample
    return model(latents, text, pooled, torch.tensor([500.0])).sample


def trained(model=None, unfrozen=(), **options):
    model = toys.add_lora(denoiser() if model is None else model, **options)
    for name in unfrozen:
        model.base_model.model.get_parameter(name).requires_grad_(True)
    generator = torch.Generator().manual_seed(2)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn(weight.shape, generator=generator)
    return model

"""Denoisers with inputs, and adapters together with the PEFT model that says what they should compute."""

from __future__ import annotations

import copy
from functools import cache
from typing import Any

import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer

from rlserve.lora import Adapter
from rlserve.lora.formats import read_adapter
from tests import toys

MEMBERS = [({"rank": 8, "alpha": 3}, 0.6), ({"use_dora": True, "seed": 1}, 1.0), ({"rank": 2, "seed": 2}, -1.5)]


@cache
def _denoiser(kind: str) -> torch.nn.Module:
    # diffusers' fused SD3 attention leaves out the query and key norms.
    pipe = toys.pipeline(kind, **({"qk_norm": None} if kind == "sd3" else {}))
    return (pipe.unet if kind == "unet" else pipe.transformer).requires_grad_(False)


def denoiser(kind: str = "sd3", dtype: torch.dtype = torch.float32) -> Any:
    return torch.nn.Module.to(copy.deepcopy(_denoiser(kind)), dtype)


def trained(model: torch.nn.Module, scale: float = 1.0, **lora: Any) -> tuple[Adapter, Any]:
    """An adapter for `model`, and a copy of the model on which PEFT runs it at `scale`."""
    reference = toys.add_lora(copy.deepcopy(model), **{"alpha": 7, **lora})
    with torch.no_grad():
        for name, parameter in reference.named_parameters():
            if "magnitude" in name:
                parameter.mul_(torch.linspace(0.8, 1.3, parameter.numel()).view_as(parameter).to(parameter.device))
    adapter = read_adapter(reference)
    for module in reference.modules():
        if isinstance(module, LoraLayer):
            module.scale_layer(scale)
    return adapter, reference


def inputs(model: Any, rows: int = 2) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(1)
    parameter = next(model.parameters())

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(rows, *shape, generator=generator).to(parameter)

    timestep = torch.linspace(100, 900, rows).to(parameter.device)
    if "joint_attention_dim" not in model.config:
        return {"sample": noise(3, 8, 8), "timestep": timestep}
    return {
        "hidden_states": noise(4, 8, 8),
        "encoder_hidden_states": noise(5, 32),
        "pooled_projections": noise(32),
        "timestep": timestep,
    }


def run(model: Any, rows: int = 2, grad: bool = False) -> torch.Tensor:
    with torch.enable_grad() if grad else torch.inference_mode():
        return model(**inputs(model, rows)).sample.detach()


def assert_close(actual: torch.Tensor, expected: torch.Tensor) -> None:
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


def stacked(model, members=MEMBERS):
    """A stack, and `model` with the same adapters active in PEFT."""
    stack, names = [], [f"member{i}" for i in range(len(members))]
    alone = [toys.add_lora(copy.deepcopy(model), **lora) for lora, _ in members]
    for name, each, (_, scale) in zip(names, alone, members, strict=True):
        stack.append((read_adapter(each), scale))
        config = copy.deepcopy(each.peft_config["default"])
        if name == names[0]:
            model = type(each)(model, config, name)
        else:
            model.add_adapter(name, config)
            model.base_model._cast_adapter_dtype(name)  # to float32, like the first
        set_peft_model_state_dict(model, get_peft_model_state_dict(each), name)
        for layer in model.modules():
            if hasattr(layer, "lora_B"):
                layer.set_scale(name, scale)
    model.base_model.set_adapter(names)
    return stack, model.eval()

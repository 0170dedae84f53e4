"""A model whose base weights are trained too is refused by name, and one that was merely never frozen is not."""

from __future__ import annotations

import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model

from rlserve.errors import AdapterError
from rlserve.lora.formats import read_adapter
from tests import toys
from tests.lora.applied import inputs
from tests.lora.reading import denoiser


def step(model, optimizer):
    model(**inputs(model)).sample.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def adapter_parameters(model):
    return [weight for name, weight in model.named_parameters() if "lora_" in name]


@pytest.mark.parametrize("name", ["proj_out.weight", "transformer_blocks.0.attn.to_q.base_layer.bias"])
def test_an_unfrozen_weight_is_refused_on_the_first_read(name):
    model = toys.add_lora(denoiser())
    model.base_model.model.get_parameter(name).requires_grad_(True).data.add_(0.01)
    with pytest.raises(AdapterError, match=f"frozen: {name.replace('.base_layer', '')}\\. .*target_modules"):
        read_adapter(model)


@pytest.mark.parametrize("inject", [False, True])
def test_a_model_that_was_never_frozen_publishes_at_every_step(inject):
    config = LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False)
    model = inject_adapter_in_model(config, denoiser()) if inject else toys.add_lora(denoiser())
    model.requires_grad_(True)
    optimizer, digests = torch.optim.AdamW(adapter_parameters(model)), set()
    for _ in range(3):
        step(model, optimizer)  # which leaves gradients on the base weights
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        digests.add(read_adapter(model).digest)
    digests.add(read_adapter(model.to(torch.bfloat16)).digest)
    assert len(digests) == 4


def test_an_optimiser_over_every_weight_is_refused_on_the_first_read():
    model = toys.add_lora(denoiser()).requires_grad_(True)
    step(model, optimizer := torch.optim.AdamW(model.parameters()))
    with pytest.raises(AdapterError, match=r"optimiser: pos_embed\.proj\.weight"):
        read_adapter(model)
    assert optimizer.state


def test_a_change_between_reads_is_refused_from_then_on():
    model = toys.add_lora(denoiser()).requires_grad_(True)
    read_adapter(model)
    model.proj_out.weight.data.add_(1e-4)
    for _ in range(2):
        with pytest.raises(AdapterError, match=r"first read: proj_out\.weight\. "):
            read_adapter(model)


def test_only_the_weights_that_the_service_runs_count():
    pipe = toys.pipeline("sd3")  # whose text encoders were never frozen
    pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=["to_q"]))
    trainer = torch.nn.ModuleDict({"transformer": pipe.transformer, "critic": torch.nn.Linear(2, 1)})
    digest = read_adapter(pipe).digest
    assert read_adapter(trainer).digest == digest
    trainer.critic.weight.data.add_(1)
    assert read_adapter(trainer).digest == digest
    pipe.text_encoder.text_projection.weight.data.add_(1)
    with pytest.raises(AdapterError, match=r"text_encoder\.text_projection\.weight"):
        read_adapter(pipe)


def test_another_adapter_is_no_base_weight():
    model = toys.add_lora(denoiser())
    digest = read_adapter(model).digest
    model.add_adapter("other", LoraConfig(r=2, target_modules=["to_k"], modules_to_save=["proj_out"]))
    model.set_adapter("other")
    assert read_adapter(model, adapter_name="default").digest == digest


def test_zero_3_shards_get_advice_that_names_the_gather():
    model = toys.add_lora(denoiser())
    digest = read_adapter(model).digest
    whole = {weight: weight.data for weight in model.parameters()}
    for weight in whole:  # as DeepSpeed leaves a partitioned parameter
        weight.data = torch.empty(0)
    with pytest.raises(AdapterError, match=r"ZeRO-3.*deepspeed\.zero\.GatheredParameters.*'lora_' in n"):
        read_adapter(model)
    for weight in adapter_parameters(model):
        weight.data = whole[weight]
    assert read_adapter(model).digest == digest

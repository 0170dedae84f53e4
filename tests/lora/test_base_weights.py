"""An adapter carries the base tensors that are trained beside it, but none of a model that was merely never frozen."""

from __future__ import annotations

import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model

from rlserve.errors import AdapterError
from rlserve.lora.formats import read_adapter
from tests import toys
from tests.lora.applied import inputs
from tests.lora.reading import denoiser, table


def step(model, optimizer):
    model(**inputs(model)).sample.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def adapter_parameters(model):
    return [weight for name, weight in model.named_parameters() if "lora_" in name]


def carried(model, **keywords):
    whole = read_adapter(model, **keywords).whole
    return dict(whole.tensors()) if whole else {}


def assert_carried(model, *names):
    expected = {name.replace(".base_layer", ""): model.base_model.model.get_parameter(name).data for name in names}
    torch.testing.assert_close(carried(model), expected, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["proj_out.weight", "transformer_blocks.0.attn.to_q.base_layer.bias"])
def test_an_unfrozen_weight_is_carried_from_the_first_read_on(name):
    model = toys.add_lora(denoiser())
    model.base_model.model.get_parameter(name).requires_grad_(True).data.add_(0.01)
    assert_carried(model, name)
    assert_carried(model.requires_grad_(False), name)
    assert_carried(copy.deepcopy(model), name)
    assert read_adapter({"transformer": model.base_model.model}).digest == read_adapter(model).digest


@pytest.mark.slow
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
        assert not carried(model)
    digests.add(read_adapter(model.to(torch.bfloat16)).digest)
    assert len(digests) == 4


def test_an_optimiser_over_every_weight_is_refused_on_the_first_read():
    model = toys.add_lora(denoiser()).requires_grad_(True)
    step(model, optimizer := torch.optim.AdamW(model.parameters()))
    with pytest.raises(AdapterError, match=r"pos_embed\.proj\.weight.*full=True"):
        read_adapter(model)
    del optimizer
    with pytest.raises(AdapterError, match="full=True"):
        read_adapter(model.requires_grad_(False))


def test_an_optimiser_over_a_few_weights_of_a_model_that_was_never_frozen():
    model = toys.add_lora(denoiser()).requires_grad_(True)
    step(model, optimizer := torch.optim.AdamW([*adapter_parameters(model), model.proj_out.weight]))
    assert_carried(model, "proj_out.weight")
    del optimizer
    assert_carried(model, "proj_out.weight")


def test_a_trained_weight_with_a_merged_adapter_would_get_it_twice():
    model = toys.add_lora(denoiser())
    model.transformer_blocks[0].attn.to_q.base_layer.weight.requires_grad_(True)
    model.merge_adapter()
    with pytest.raises(AdapterError, match=r"0\.attn\.to_q\.weight is trained and has an adapter merged"):
        read_adapter(model)


@pytest.mark.slow
@pytest.mark.parametrize("freeze", [False, True])
def test_a_change_between_reads_is_carried_from_then_on(freeze):
    model = toys.add_lora(denoiser()).requires_grad_(True)
    assert_carried(model)
    before = model.proj_out.weight.data.clone()
    model.proj_out.weight.data.add_(1e-4)
    assert_carried(model.requires_grad_(not freeze), "proj_out.weight")
    model.proj_out.weight.data.copy_(before)
    assert_carried(model, "proj_out.weight")


@pytest.mark.slow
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


def test_an_adapter_on_a_module_that_the_service_doesnt_run_is_refused():
    critic = toys.add_lora(torch.nn.Sequential(torch.nn.Linear(2, 1)), targets=["0"])
    trainer = torch.nn.ModuleDict({"transformer": toys.add_lora(denoiser()), "critic": critic})
    with pytest.raises(AdapterError, match=r"critic\..* is no linear"):
        read_adapter(trainer, table=table())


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

"""Alpha and targets, wherever and however a trainer wrote them down."""

from __future__ import annotations

import dataclasses
import json

import diffusers
import pytest
import torch
from peft import LoKrConfig, LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file

from rlserve.errors import AdapterError
from rlserve.lora import DiffusionLoRAManager, LoRARequest
from rlserve.lora.formats import adapter_files, options, read_adapter
from tests import toys
from tests.lora.reading import assert_updates, denoiser, peft_updates, table

PARAMS = {"lora_rank": 2, "lora_alpha": 4, "target_modules": toys.ATTENTION}
WEIGHTS = "pytorch_lora_weights.safetensors"


@pytest.fixture(scope="module")
def model():
    return toys.add_lora(denoiser(), rank=2, alpha=4).base_model.model


@pytest.fixture
def folder(model, tmp_path):
    diffusers.StableDiffusion3Pipeline.save_lora_weights(tmp_path, get_peft_model_state_dict(model))
    return tmp_path


def scales(path):
    return {layer.scale for layer in read_adapter(path, table=table()).layers}


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("lora_config.json", {"step": 40, "lora_params": PARAMS}),
        ("lora_config.json", {"lora_params": PARAMS}),
        ("lora_config.json", {"step": 40, "lora_params": {"transformer": PARAMS}}),
        ("lora_config.json", {"rank": 2, "alpha": 4}),
        ("adapter_config.json", {"r": 2, "lora_alpha": 4}),
    ],
)
def test_alpha_in_a_file_beside_the_weights(model, folder, name, config):
    (folder / name).write_text(json.dumps(config))
    save_file({"step": torch.ones(1)}, folder / "optimizer.safetensors")
    for path in (folder, folder / WEIGHTS, folder / name):
        assert_updates(read_adapter(path, table=table()), peft_updates(model))
        assert adapter_files(path) == (folder / WEIGHTS, folder / name)
    assert scales(folder) == {2} and not read_adapter(folder).notes


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"lora_params": {"lora_rank": 2}}, "no alpha"),
        ({"lora_params": {"lora_rank": 2, "scaling": 2}}, "doesn't know: scaling"),
        ({"lora_params": PARAMS | {"lora_rank": 4}}, "has rank 2"),
        ({"lora_params": PARAMS | {"alpha": 8}}, "alpha is 8, but its lora_alpha is 4"),
        ({"lora_params": [2, 4]}, "JSON object"),
    ],
)
def test_a_side_file_that_leaves_the_scale_in_doubt_is_refused(folder, config, message):
    (folder / "lora_config.json").write_text(json.dumps(config))
    with pytest.raises(AdapterError, match=message):
        read_adapter(folder)


def test_a_config_beside_several_files_is_not_passed_over(folder):
    (folder / "lora_config.json").write_text(json.dumps({"lora_params": PARAMS}))
    (folder / "ema.safetensors").write_bytes((folder / WEIGHTS).rename(folder / "last.safetensors").read_bytes())
    with pytest.raises(AdapterError, match=r"lora_config\.json may be its config"):
        read_adapter(folder / "ema.safetensors")


def test_the_manager_notices_a_new_side_file(folder):
    manager, request = DiffusionLoRAManager(denoiser()), LoRARequest("a", 1, str(folder / WEIGHTS))
    assert manager.add_adapter(request) and not manager.add_adapter(request)
    (folder / "lora_config.json").write_text(json.dumps({"lora_params": PARAMS}))
    assert manager.add_adapter(request)


def test_alpha_in_a_trainers_metadata(tmp_path):
    def saved(metadata, down="lora_down", up="lora_up", **more):
        layer = "lora_transformer_transformer_blocks_0_attn_to_q"
        state = {f"{layer}.{down}.weight": torch.ones(2, 32), f"{layer}.{up}.weight": torch.ones(32, 2)}
        save_file(state | {f"{layer}.{key}": value for key, value in more.items()}, tmp_path / WEIGHTS, metadata)
        return tmp_path

    kohya = {"ss_network_dim": "2", "ss_network_alpha": "1.0"}
    with pytest.raises(AdapterError, match=r'may or may not be in the weights.*"lora_alpha": 1'):
        scales(saved(kohya))
    assert read_adapter(saved(kohya), config={"lora_alpha": 1}, table=table()).layers[0].scale == 0.5
    assert scales(saved(kohya, alpha=torch.tensor(6.0))) == {3}
    assert scales(saved(kohya | {"ss_network_alpha": "None"})) == {1}
    assert scales(saved({"lora_alpha": "8"}, "lora_A", "lora_B")) == {4}
    assert scales(converted := saved(kohya, "lora_A", "lora_B")) == {1}
    assert "ss_network_alpha 1" in read_adapter(converted, table=table()).notes[0]
    with pytest.raises(AdapterError, match="no alpha tensors"):
        scales(saved(kohya | {"ss_network_args": '{"conv_alpha": "2"}'}))


def test_an_unknown_option_is_refused_if_it_is_set(model, folder, monkeypatch):
    def with_option(value):
        (folder / "adapter_config.json").write_text(json.dumps({"lora_alpha": 4, "use_future": value}))
        return folder

    assert scales(with_option(None)) == scales(with_option(False)) == {2}
    with pytest.raises(AdapterError, match=r"doesn't know: use_future.*take them out"):
        scales(with_option(True))
    monkeypatch.setattr(model.peft_config["default"], "use_future", 16, raising=False)
    with pytest.raises(AdapterError, match="doesn't know: use_future"):
        read_adapter(model)
    monkeypatch.setattr(LoraConfig, "use_future", 16, raising=False)  # the default in a newer PEFT
    assert_updates(read_adapter(model), peft_updates(model))


@pytest.mark.parametrize("kind", [LoraConfig, LoKrConfig])
def test_every_option_of_peft_is_applied_refused_or_known_to_have_no_effect(kind):
    known = {*options.LoraOptions.model_fields, *options._REFUSED, *options._CHECKED, *options._WITHOUT_EFFECT}
    assert {field.name for field in dataclasses.fields(kind)} - known - options._SYNONYMS.keys() == set()


def compiled(model):
    return torch.compile(model, backend="eager")


def compiled_blocks(model):
    model.transformer_blocks = torch.nn.ModuleList(map(compiled, model.transformer_blocks))
    return model


@pytest.mark.parametrize(
    ("wrap", "targets", "pattern"),
    [
        (compiled, r"_orig_mod\.transformer_blocks\.\d+\.attn\.to_[qv]", r"_orig_mod\..*1\.attn\.to_v"),
        (compiled_blocks, r".*\._orig_mod\.attn\.to_[qv]", r"_orig_mod\.attn\.to_[v]"),
        (compiled_blocks, ["_orig_mod.attn.to_q", "1._orig_mod.attn.to_v"], "_orig_mod.attn.to_v"),
        (lambda model: torch.nn.ModuleDict({"transformer": model}), r"transformer\..*to_[qv]", r"transformer\..*to_v"),
    ],
)
def test_a_saved_config_may_spell_wrappers(wrap, targets, pattern, tmp_path):
    config = LoraConfig(r=2, lora_alpha=4, target_modules=targets, alpha_pattern={pattern: 7}, init_lora_weights=False)
    model = get_peft_model(wrap(denoiser()), config)
    model.save_pretrained(tmp_path)
    expected = {
        name.replace("_orig_mod.", "").removeprefix("transformer."): update
        for name, update in peft_updates(model).items()
    }
    assert_updates(read_adapter(tmp_path, table=table()), expected)
    assert scales(tmp_path) == {2, 3.5}
    if isinstance(targets, str):  # and with keys that were cleaned before saving
        state = {key.replace("_orig_mod.", ""): tensor for key, tensor in get_peft_model_state_dict(model).items()}
        cleaned = read_adapter(state, config={"lora_alpha": 4, "target_modules": targets}, table=table())
        assert {layer.name for layer in cleaned.layers} == expected.keys()

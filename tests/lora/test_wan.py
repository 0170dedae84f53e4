"""Adapters for Wan's two denoisers, and its single files, held to PEFT's layers and to diffusers' loader."""

import copy
import functools

import pytest
import torch
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from rlserve.cli import main
from rlserve.errors import AdapterError
from rlserve.lora.formats import export_adapter, peft_files, read_adapter, read_upload, write_peft
from rlserve.lora.keys import parse_key
from rlserve.lora.table import LayerTable
from tests import toys
from tests.lora.reading import assert_updates, peft_updates, table

A14B, WITH_CLIP = "wan-a14b", "wan-i2v"
BOTH = FIRST, SECOND = "transformer", "transformer_2"
# Layers in common and apart, with ranks and scales that would show if one's config were applied to the other.
SETTINGS = {
    FIRST: {"targets": ["to_q", "to_k"], "rank_pattern": {"attn1.to_q": 3}},
    SECOND: {"targets": ["to_q", "to_v"], "rank": 2, "alpha": 5, "alpha_pattern": {"attn2.to_v": 1}, "seed": 1},
}
_built = functools.cache(toys.pipeline)


def fresh(kind=A14B):
    return copy.deepcopy(_built(kind))


def trained(*names):
    pipe = fresh()
    return pipe, {name: toys.add_lora(getattr(pipe, name), **SETTINGS[name]) for name in names}


def updates_of(pipe):
    return peft_updates(pipe.transformer) | peft_updates(pipe.transformer_2, "transformer_2.")


@pytest.mark.parametrize("names", [[FIRST], [SECOND], BOTH], ids=" and ".join)
def test_every_way_to_name_the_denoisers_gives_one_adapter(names, tmp_path):
    pipe, models = trained(*names)
    adapter = read_adapter(models, table=table(A14B))
    assert_updates(adapter, updates_of(pipe))
    states = {name: get_peft_model_state_dict(model) for name, model in models.items()}
    configs = {name: model.peft_config["default"] for name, model in models.items()}
    prefixed = {f"{name}.{key}": value for name in names for key, value in states[name].items()}
    flat_config = {f"{name}.{key}": value for name in names for key, value in vars(configs[name]).items()}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    write_peft(adapter, tmp_path / "ours")
    for source, config in [
        (pipe, None),
        ({FIRST: pipe.transformer, SECOND: pipe.transformer_2}, None),
        (torch.nn.ModuleDict(models), None),
        (states, configs),
        (prefixed, flat_config),
        ({name: tmp_path / name for name in names}, None),
        (tmp_path / "ours", None),
    ]:
        assert read_adapter(source, config=config, table=table(A14B)).digest == adapter.digest
    assert read_adapter(tmp_path / "ours").digest == adapter.digest
    assert read_upload(*peft_files(adapter), table=table(A14B)).digest == adapter.digest


_WRAPPING = st.lists(st.sampled_from(["module.", "base_model.model.", "_orig_mod.", "_fsdp_wrapped_module."])).map(
    "".join
)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(_WRAPPING, st.sampled_from(BOTH), _WRAPPING)
def test_no_wrapper_moves_a_layer_to_the_other_denoiser(outside, name, inside):
    layer = parse_key(f"{outside}{name}.{inside}blocks.0.attn1.to_q.lora_A.weight").layer
    assert layer == {FIRST: "blocks.0.attn1.to_q", SECOND: "transformer_2.blocks.0.attn1.to_q"}[name]


@pytest.mark.filterwarnings("ignore:Unexpected keyword arguments")
def test_peft_opens_the_first_denoisers_part_of_a_folder(tmp_path):
    pipe, models = trained(*BOTH)
    write_peft(read_adapter(models), tmp_path)
    loaded = PeftModel.from_pretrained(fresh().transformer, tmp_path)
    torch.testing.assert_close(peft_updates(loaded), peft_updates(pipe.transformer))


def test_a_source_that_names_no_denoiser_or_the_other_is_refused(tmp_path):
    _, models = trained(SECOND)
    model = models[SECOND]
    model.save_pretrained(tmp_path)
    for source, config in [(model, None), (get_peft_model_state_dict(model), model.peft_config), (tmp_path, None)]:
        with pytest.raises(AdapterError, match=r"two denoisers, and this .* doesn't say which"):
            read_adapter(source, config=config, table=table(A14B))
    with pytest.raises(AdapterError, match="given for transformer says that it is for transformer_2"):
        read_adapter({FIRST: read_adapter(models)}, table=table(A14B))
    with pytest.raises(AdapterError, match="without transformer2"):
        read_adapter({FIRST: model, "transformer2": model})
    with pytest.raises(AdapterError, match=r"transformer_2\.blocks\.0\.attn1\.to_q is no linear"):
        read_adapter(models, table=LayerTable.of(fresh().transformer))


def test_diffusers_own_file_is_the_first_denoisers_with_a_note_unless_given_for_the_second(tmp_path):
    pipe, models = trained(SECOND)
    state = {k.removeprefix("base_model.model."): v for k, v in get_peft_model_state_dict(models[SECOND]).items()}
    config = models[SECOND].peft_config["default"].to_dict()
    pipe.save_lora_weights(tmp_path, state, transformer_lora_adapter_metadata=config)
    as_first, as_second = (read_adapter(source, table=table(A14B)) for source in (tmp_path, {SECOND: tmp_path}))
    assert_updates(as_first, peft_updates(pipe.transformer_2))
    assert_updates(as_second, updates_of(pipe))
    assert "bound to transformer" in as_first.notes[0] and not as_second.notes


@pytest.mark.filterwarnings("ignore:The following .*_pattern keys")
@pytest.mark.parametrize("format", ["diffusers", "comfyui"])
def test_an_adapter_on_both_is_exported_as_a_file_for_each(format, tmp_path):
    pipe, models = trained(*BOTH)
    adapter, loaded = read_adapter(models), fresh()
    with pytest.raises(AdapterError, match="--denoiser transformer_2"):
        export_adapter(adapter, table(A14B), tmp_path / "one.safetensors", format)
    paths = {name: tmp_path / f"{name}.safetensors" for name in BOTH}
    for name, path in paths.items():
        export_adapter(adapter, table(A14B), path, format, denoiser=name)
        loaded.load_lora_weights(path, load_into_transformer_2=name == SECOND)  # it reads ComfyUI's keys too
        assert read_adapter(path, table=table(A14B)).digest == read_adapter({name: models[name]}).digest
    torch.testing.assert_close(updates_of(loaded), updates_of(pipe))
    assert read_adapter(paths, table=table(A14B)).digest == adapter.digest


@pytest.mark.slow
def test_the_commands_follow(tmp_path, capsys):
    _, models = trained(SECOND)
    model = ["--model", str(toys.save(A14B, tmp_path / "model"))]
    write_peft(read_adapter(models), tmp_path / "ours")
    models[SECOND].save_pretrained(tmp_path / "unnamed")
    export = ["export", str(tmp_path / "ours"), str(tmp_path / "out.safetensors"), *model]
    assert main(export) == 0 and "load_into_transformer_2=True" in capsys.readouterr().out
    assert main([*export, "--denoiser", FIRST]) == 1 and "no layers in transformer" in capsys.readouterr().err
    assert main(["check", str(tmp_path / "out.safetensors"), *model]) == 0
    assert "transformer_2.blocks.*.attn2.to_v" in capsys.readouterr().out
    assert main(["check", str(tmp_path / "unnamed"), *model]) == 1 and "two denoisers" in capsys.readouterr().out


IN_A_BLOCK = [f"{kind}_attn.{part}" for kind in ("self", "cross") for part in "qkvo"]
IN_A_BLOCK += ["cross_attn.k_img", "cross_attn.v_img", "ffn.0", "ffn.2"]
OUTSIDE = ["text_embedding.0", "text_embedding.2", "time_embedding.0", "time_embedding.2", "time_projection.1"]
OUTSIDE += ["img_emb.proj.1", "img_emb.proj.3", "head.head"]


def original_file(key, ends, alpha, outside=()):
    """Tensors for the layers that diffusers' checkpoint converter says the original names stand for."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name in [*(f"blocks.0.{name}" for name in IN_A_BLOCK), *outside]:
        [converted] = convert_wan_transformer_to_diffusers({f"{name}.weight": torch.zeros(1)})
        rows, columns = table(WITH_CLIP).layers[converted.removesuffix(".weight")]
        for end, shape in zip(ends, [(2, columns), (rows, 2)], strict=True):
            tensors[f"{key(name)}.{end}.weight"] = torch.randn(shape, generator=generator)
        if alpha:
            tensors[f"{key(name)}.alpha"] = torch.tensor(alpha)
    return tensors


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(("diffusion_model.{}".format, ("lora_A", "lora_B"), None, OUTSIDE), id="diffusion-pipe"),
        pytest.param(("diffusion_model.{}".format, ("lora_down", "lora_up"), 3.0), id="comfyui"),
        pytest.param((lambda name: f"lora_unet_{name.replace('.', '_')}", ("lora_down", "lora_up"), 0.5), id="musubi"),
    ],
)
def test_single_files_mean_what_they_do_to_diffusers(layout, tmp_path):
    save_file(original_file(*layout), path := tmp_path / "wan.safetensors")
    pipe = fresh(WITH_CLIP)
    pipe.load_lora_weights(path)
    adapter = read_adapter(path, table=table(WITH_CLIP))
    assert_updates(adapter, peft_updates(pipe.transformer))
    export_adapter(adapter, table(WITH_CLIP), out := tmp_path / "out.safetensors", "comfyui")
    assert "diffusion_model.blocks.0.cross_attn.k_img.lora_up.weight" in load_file(out)


def test_an_original_file_binds_to_the_denoiser_that_it_is_given_for(tmp_path):
    tensors = original_file("diffusion_model.{}".format, ("lora_down", "lora_up"), 3.0)
    save_file({key: value for key, value in tensors.items() if "_img" not in key}, path := tmp_path / "low.safetensors")
    pipe = fresh()
    pipe.load_lora_weights(path, load_into_transformer_2=True)
    assert_updates(read_adapter({SECOND: path}, table=table(A14B)), updates_of(pipe))
    with pytest.raises(AdapterError, match="two denoisers"):
        read_adapter(path, table=table(A14B))


def test_a_distilled_files_changed_biases_are_refused_by_name():
    tensors = original_file("diffusion_model.{}".format, ("lora_down", "lora_up"), 3.0)
    with pytest.raises(AdapterError, match=r"full-weight differences.*blocks\.0\.ffn\.0\.diff_b"):
        read_adapter(tensors | {"diffusion_model.blocks.0.ffn.0.diff_b": torch.ones(32)}, table=table(WITH_CLIP))


def test_image_layers_that_diffusers_would_zero_are_not_exported(tmp_path):
    adapter = read_adapter(toys.add_lora(fresh(WITH_CLIP).transformer, targets=["to_k", "add_k_proj"]))
    with pytest.raises(AdapterError, match=r"would zero blocks\.0\.attn2\.add_k_proj"):
        export_adapter(adapter, table(WITH_CLIP), tmp_path / "out.safetensors")

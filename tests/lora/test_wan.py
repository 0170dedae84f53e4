"""Adapters for Wan's two denoisers, and its single files, held to PEFT's layers and to diffusers' loader."""

import copy
import functools

import pytest
import torch
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from rlserve.cli import main
from rlserve.errors import AdapterError
from rlserve.lora import DiffusionLoRAManager
from rlserve.lora.formats import export_adapter, peft_files, read_adapter, write_peft
from rlserve.lora.table import LayerTable
from rlserve.weights.keys import parse_key
from tests import toys
from tests.lora.reading import assert_updates, peft_updates, table
from tests.lora.uploads import read_upload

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


@pytest.mark.slow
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


def saved_by_diffusers(folder):
    """The low-noise denoiser's adapter, which diffusers saves under `transformer.`."""
    pipe, models = trained(SECOND)
    state = {k.removeprefix("base_model.model."): v for k, v in get_peft_model_state_dict(models[SECOND]).items()}
    config = models[SECOND].peft_config["default"].to_dict()
    pipe.save_lora_weights(folder, state, transformer_lora_adapter_metadata=config)
    return pipe, folder / "pytorch_lora_weights.safetensors", config


def test_diffusers_own_file_is_refused_until_its_denoiser_is_named(tmp_path):
    pipe, path, config = saved_by_diffusers(tmp_path)
    write_peft(without_table := read_adapter(path), tmp_path / "converted")
    for read in (
        lambda: read_adapter(without_table, table=table(A14B)),
        lambda: export_adapter(without_table, table(A14B), tmp_path / "converted/out.safetensors"),
        lambda: read_adapter(tmp_path / "converted", table=table(A14B)),
        lambda: read_adapter(tmp_path, table=table(A14B)),
        lambda: read_upload(path.read_bytes(), None, table=table(A14B)),
        lambda: read_adapter(load_file(path), config=config, table=table(A14B)),
    ):
        with pytest.raises(AdapterError, match=r'doesn.t say which.*"transformer_2": \.\.\.'):
            read()
    assert_updates(read_adapter({FIRST: tmp_path}, table=table(A14B)), peft_updates(pipe.transformer_2))
    for source in (tmp_path, without_table):
        assert_updates(read_adapter({SECOND: source}, table=table(A14B)), updates_of(pipe))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The following .*_pattern keys", "ignore:Already found a")
def test_each_denoiser_may_have_its_own_name_for_the_adapter(tmp_path):
    pipe, models = trained(*BOTH)
    adapter, loaded = read_adapter(models), fresh()
    for denoiser, name in [(FIRST, "high"), (SECOND, "low"), (SECOND, "other")]:
        export_adapter(adapter, table(A14B), path := tmp_path / f"{name}.safetensors", denoiser=denoiser)
        loaded.load_lora_weights(path, name, load_into_transformer_2=denoiser == SECOND)
    loaded.set_adapters(["high", "low"], [1.0, 0.5])
    expected = peft_updates(pipe.transformer)
    expected |= {name: update / 2 for name, update in peft_updates(pipe.transformer_2, "transformer_2.").items()}
    for source in (loaded, {FIRST: loaded.transformer, SECOND: loaded.transformer_2}):
        assert_updates(read_adapter(source, table=table(A14B)), expected)
    assert_updates(read_adapter(loaded, adapter_name="high", table=table(A14B)), peft_updates(pipe.transformer))
    loaded.set_adapters(["high", "low", "other"])
    with pytest.raises(AdapterError, match="3 of the adapters high, low, other are active"):
        read_adapter(loaded)


def test_each_denoisers_adapter_brings_its_own_saved_modules():
    def read(*names):
        pipe, models = fresh(), {}
        for denoiser, name in zip(BOTH, names, strict=True):
            config = LoraConfig(target_modules=["to_q"], modules_to_save=["proj_out"], init_lora_weights=False)
            torch.manual_seed(0)
            models[denoiser] = get_peft_model(getattr(pipe, denoiser), config, name)
            getattr(pipe, denoiser).proj_out.modules_to_save[name].bias.data.fill_(len(denoiser))
        return read_adapter(models, table=table(A14B))

    adapter = read("high", "low")
    assert dict(adapter.whole.tensors())["transformer_2.proj_out.bias"].eq(len(SECOND)).all()
    assert adapter.digest == read("same", "same").digest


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
    pipe, path, _ = saved_by_diffusers(tmp_path / "diffusers")
    export[1] = str(path)
    assert main(export) == 1 and "--denoiser transformer_2" in capsys.readouterr().err
    assert main([*export, "--denoiser", SECOND]) == 0
    assert_updates(read_adapter(tmp_path / "out.safetensors", table=table(A14B)), updates_of(pipe))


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


@pytest.mark.slow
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


def distilled_file(alpha):
    """As lightx2v's: a `diff_b` beside each branch, and differences for norms, modulations and the output layer."""
    outside = [name for name in OUTSIDE if name != "head.head"]
    tensors = original_file("diffusion_model.{}".format, ("lora_down", "lora_up"), None, outside)
    tensors = {key: tensor / 4 for key, tensor in tensors.items()}
    generator = torch.Generator().manual_seed(1)
    shapes = {key.replace("lora_up.weight", "diff_b"): up.shape[:1] for key, up in tensors.items() if "lora_up" in key}
    others = {"head.head.diff": (16, 24), "head.head.diff_b": (16,), "patch_embedding.diff_b": (24,)}
    others |= {"blocks.0.norm3.diff": (24,), "blocks.0.self_attn.norm_q.diff": (24,), "blocks.0.diff_m": (1, 6, 24)}
    shapes |= {f"diffusion_model.{name}": shape for name, shape in others.items()}
    tensors |= {key: torch.randn(shape, generator=generator) / 4 for key, shape in shapes.items()}
    if alpha:
        tensors |= {f"diffusion_model.blocks.0.{name}.alpha": torch.tensor(alpha) for name in IN_A_BLOCK}
    return tensors


@torch.no_grad()
def predict(pipe):
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 12, 1, 4, 4), (1, 512, 32), (1, 5, 8)]
    latents, text, image = (torch.randn(shape, generator=generator) for shape in shapes)
    return pipe.transformer(latents, torch.tensor([500]), text, image).sample


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [None, 3.0])
def test_a_distilled_file_computes_what_it_does_in_diffusers(alpha, tmp_path):
    save_file(distilled_file(alpha), path := tmp_path / "lightx2v.safetensors")
    theirs, ours, exported = (fresh(WITH_CLIP) for _ in range(3))
    theirs.load_lora_weights(path, "fast")
    adapter = read_adapter(path, table=table(WITH_CLIP))
    assert any("left out, as diffusers does" in note for note in adapter.notes)
    export_adapter(adapter, table(WITH_CLIP), out := tmp_path / "out.safetensors")
    exported.load_lora_weights(out)
    assert read_adapter(out, table=table(WITH_CLIP)).digest == adapter.digest
    torch.testing.assert_close(predict(exported), predict(theirs))
    manager = DiffusionLoRAManager(ours)
    for scale, each in [(1.0, read_adapter(theirs, table=table(WITH_CLIP))), (1.0, adapter), (0.5, adapter)]:
        theirs.set_adapters("fast", scale)
        manager.activate([(each, scale)])
        torch.testing.assert_close(predict(ours), predict(theirs))


@pytest.mark.parametrize("key", ["blocks.0.ffn.0.diff", "text_embedding.0.diff_b"])
def test_a_difference_that_no_branch_can_hold_is_refused_by_name(key):
    tensors = original_file("diffusion_model.{}".format, ("lora_down", "lora_up"), 3.0)
    with pytest.raises(AdapterError, match=f"full-weight differences diffusion_model.{key}"):
        read_adapter(tensors | {f"diffusion_model.{key}": torch.ones(32)}, table=table(WITH_CLIP))


def test_a_config_may_have_the_original_names_as_in_diffusion_pipes_folder(tmp_path):
    tensors = original_file("diffusion_model.{}".format, ("lora_A", "lora_B"), None)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    targets = ["q", "k", "v", "o", "k_img", "v_img", "ffn.0", "ffn.2"]
    LoraConfig(r=2, lora_alpha=2, target_modules=targets).save_pretrained(tmp_path)
    pipe = fresh(WITH_CLIP)
    pipe.load_lora_weights(tmp_path)
    expected = peft_updates(pipe.transformer)
    assert_updates(read_adapter(tmp_path, table=table(WITH_CLIP)), expected)
    config = LoraConfig(r=2, lora_alpha=2, target_modules=targets, alpha_pattern={"self_attn.q": 6})
    expected["blocks.0.attn1.to_q"] *= 3
    assert_updates(read_adapter(tensors, config=config, table=table(WITH_CLIP)), expected)
    lacking = {key: tensor for key, tensor in tensors.items() if "cross_attn.o" not in key}
    with pytest.raises(AdapterError, match=r"have no tensors: blocks\.0\.attn2\.to_out"):
        read_adapter(lacking, config=config, table=table(WITH_CLIP))


def test_image_layers_that_diffusers_would_zero_are_not_exported(tmp_path):
    adapter = read_adapter(toys.add_lora(fresh(WITH_CLIP).transformer, targets=["to_k", "add_k_proj"]))
    with pytest.raises(AdapterError, match=r"would zero blocks\.0\.attn2\.add_k_proj"):
        export_adapter(adapter, table(WITH_CLIP), tmp_path / "out.safetensors")

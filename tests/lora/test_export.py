"""Exported files, held to what diffusers makes of them and to the keys and arithmetic of ComfyUI."""

import copy
import functools

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, inject_adapter_in_model
from safetensors.torch import load_file

from rlserve.cli import main
from rlserve.errors import AdapterError, ConfigError
from rlserve.lora import formats
from rlserve.lora.formats import export_adapter, read_adapter, write_peft
from rlserve.lora.table import LayerTable, adaptable_layers
from tests import toys
from tests.diffusion.zoo import MORE_FAMILIES
from tests.lora.reading import pipeline_updates

pytestmark = pytest.mark.filterwarnings("ignore:The following .*_pattern keys")  # one set of patterns serves all models

# The text encoders that each pipeline's `load_lora_weights` loads, and those that ComfyUI has keys for.
DIFFUSERS_ENCODERS = {
    "sd3": ["text_encoder", "text_encoder_2"],
    "flux": ["text_encoder"],
    "qwen": [],
    "zimage": [],
    "sd15": ["text_encoder"],
    "sdxl": ["text_encoder", "text_encoder_2"],
    "chroma": ["text_encoder"],
}
COMFYUI_ENCODERS = {kind: names for kind, names in DIFFUSERS_ENCODERS.items() if kind != "chroma"} | {
    "sd3": ["text_encoder", "text_encoder_2", "text_encoder_3"],
    "flux": ["text_encoder", "text_encoder_2"],
}
PATTERNS = {
    "rank_pattern": {"to_k": 3, "^proj_out": 6, "conv1": 2, "k_proj": 3, "fc2": 7, "wo": 2},
    "alpha_pattern": {"to_v": 1.5, "^proj_out": 5, "conv2": 3, "v_proj": 2.5, "fc2": 1},
}
_built = functools.cache(toys.pipeline)


def fresh(kind):
    return copy.deepcopy(_built(kind))


def trained(kind, encoders=(), targets=None, pipe=None, **options):
    """A pipeline with PEFT's layers, r 4 and alpha 8: by default on every linear layer and convolution."""
    pipe = pipe or fresh(kind)
    torch.manual_seed(0)
    for name in ["unet" if hasattr(pipe, "unet") else "transformer", *encoders]:
        model = getattr(pipe, name)
        layers = set(adaptable_layers(model).values())
        everything = "|".join(path for path, layer in model.named_modules() if layer in layers)
        config = LoraConfig(r=4, lora_alpha=8, target_modules=(targets or {}).get(name, everything), **options)
        inject_adapter_in_model(config, model).eval()
        for key, parameter in model.named_parameters():
            if ".lora_B." in key or "magnitude" in key:
                parameter.data += 0.03 * torch.randn(parameter.shape)
    return pipe


@functools.cache
def trained_sd3():
    """Shared, so a test that changes its pipeline calls `trained`."""
    return trained("sd3")


def slow_unless(kinds, *default):
    return [kind if kind in default else pytest.param(kind, marks=pytest.mark.slow) for kind in kinds]


def exported(pipe, folder, format="diffusers"):
    table = LayerTable.of(pipe)
    adapter = read_adapter(pipe, table=table)
    export_adapter(adapter, table, path := folder / "out.safetensors", format)
    assert read_adapter(path, table=table).digest == adapter.digest
    return path


def image(pipe):
    options = {"num_inference_steps": 2, "generator": torch.Generator().manual_seed(0), "output_type": "np"}
    if not hasattr(pipe, "unet"):
        options["max_sequence_length"] = 16
    return (255 * pipe("a cat", height=16, width=16, **options).images).round()


@functools.cache
def base_image(kind):
    return image(_built(kind))


def assert_loads_as_trained(kind, pipe, path):
    loaded = fresh(kind)
    loaded.load_lora_weights(path)
    expected = image(pipe)
    assert np.abs(expected - base_image(kind)).max() > 5
    assert np.abs(image(loaded) - expected).max() <= 1
    torch.testing.assert_close(pipeline_updates(loaded), pipeline_updates(pipe))


@pytest.mark.slow
@pytest.mark.parametrize("kind", slow_unless(DIFFUSERS_ENCODERS, "sd3", "qwen", "sd15"))  # FLUX and SDXL: the next test
@pytest.mark.parametrize(
    "options",
    [
        pytest.param(PATTERNS | {"use_rslora": True}, id="patterns-rslora"),
        pytest.param(PATTERNS, id="patterns", marks=pytest.mark.slow),
        pytest.param({"use_dora": True}, id="dora", marks=pytest.mark.slow),
    ],
)
def test_diffusers_gives_the_trained_image(kind, options, tmp_path):
    pipe = trained(kind, DIFFUSERS_ENCODERS[kind], **options)
    assert_loads_as_trained(kind, pipe, exported(pipe, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "targets", "options"),
    [
        ("flux", {"transformer": "proj_out", "text_encoder": ["fc1"]}, {}),  # not the blocks' proj_out; no attention
        (
            "sdxl",
            {"unet": ["to_q", "conv1"], "text_encoder": ["q_proj"], "text_encoder_2": ["fc2"]},
            {"use_dora": True},
        ),
    ],
)
def test_diffusers_adapts_just_the_trained_layers(kind, targets, options, tmp_path):
    pipe = trained(kind, DIFFUSERS_ENCODERS[kind], targets, **options)
    assert_loads_as_trained(kind, pipe, exported(pipe, tmp_path))


@pytest.mark.parametrize("kind", MORE_FAMILIES)
def test_diffusers_loads_the_trained_updates_of_video_and_editing_models(kind, tmp_path):
    pipe, loaded = trained(kind, pipe=toys.pipeline(kind), **PATTERNS), toys.pipeline(kind)
    loaded.load_lora_weights(exported(pipe, tmp_path))
    assert pipeline_updates(pipe)
    torch.testing.assert_close(pipeline_updates(loaded), pipeline_updates(pipe))


# By pipeline, keys in the forms that `model_lora_keys_unet` and `model_lora_keys_clip` of ComfyUI's lora.py look up.
COMFYUI_KEYS = {
    "sd15": {
        "up_blocks.0.attentions.0.transformer_blocks.0.attn2.to_out.0": (
            "lora_unet_up_blocks_0_attentions_0_transformer_blocks_0_attn2_to_out_0"
        ),
        "down_blocks.0.resnets.0.conv1": "lora_unet_down_blocks_0_resnets_0_conv1",
        "text_encoder.encoder.layers.1.mlp.fc2": "lora_te_text_model_encoder_layers_1_mlp_fc2",
    },
    "sdxl": {
        "add_embedding.linear_1": "lora_unet_add_embedding_linear_1",
        "text_encoder.encoder.layers.0.self_attn.k_proj": "lora_te1_text_model_encoder_layers_0_self_attn_k_proj",
        "text_encoder_2.encoder.layers.0.self_attn.v_proj": "lora_te2_text_model_encoder_layers_0_self_attn_v_proj",
        "text_encoder_2.text_projection": "lora_te2_text_projection",
    },
    "sd3": {
        "transformer_blocks.0.attn.to_k": "transformer.transformer_blocks.0.attn.to_k",
        "pos_embed.proj": "transformer.pos_embed.proj",
        "text_encoder.text_projection": "text_encoders.clip_l.transformer.text_projection",
        "text_encoder_2.encoder.layers.0.mlp.fc1": (
            "text_encoders.clip_g.transformer.text_model.encoder.layers.0.mlp.fc1"
        ),
        "text_encoder_3.encoder.block.0.layer.0.SelfAttention.q": (
            "text_encoders.t5xxl.transformer.encoder.block.0.layer.0.SelfAttention.q"
        ),
    },
    "flux": {
        "proj_out": "transformer.proj_out",
        "single_transformer_blocks.0.proj_out": "transformer.single_transformer_blocks.0.proj_out",
        "text_encoder.encoder.layers.0.mlp.fc1": "text_encoders.clip_l.transformer.text_model.encoder.layers.0.mlp.fc1",
        "text_encoder_2.encoder.block.0.layer.1.DenseReluDense.wo": (
            "text_encoders.t5xxl.transformer.encoder.block.0.layer.1.DenseReluDense.wo"
        ),
    },
    "qwen": {"transformer_blocks.1.attn.to_v": "diffusion_model.transformer_blocks.1.attn.to_v"},
    "zimage": {
        "layers.0.attention.to_k": "diffusion_model.layers.0.attention.to_k",
        "all_final_layer.2-1.linear": "diffusion_model.all_final_layer.2-1.linear",
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", slow_unless(COMFYUI_KEYS, "sd3", "sd15", "qwen"))  # one for each style of key
def test_comfyui_finds_its_keys_and_the_trained_strength(kind, tmp_path):
    pipe = trained(kind, COMFYUI_ENCODERS[kind], use_rslora=True, **PATTERNS)
    tensors = load_file(exported(pipe, tmp_path, "comfyui"))
    updates = pipeline_updates(pipe)
    assert len(tensors) == 3 * len(updates) == 3 * sum(key.endswith(".alpha") for key in tensors)
    for layer, key in COMFYUI_KEYS[kind].items():
        up, down = tensors[f"{key}.lora_up.weight"], tensors[f"{key}.lora_down.weight"]
        strength = tensors[f"{key}.alpha"].item() / len(down)
        torch.testing.assert_close(strength * up.flatten(1) @ down.flatten(1), updates[layer])


@pytest.mark.slow
@pytest.mark.parametrize("format", ["diffusers", "comfyui"])
def test_tensors_keep_their_dtypes(format, tmp_path):
    pipe = trained("sd3", ["text_encoder"], {"transformer": ["to_q"], "text_encoder": ["q_proj"]})
    pipe.transformer.to(torch.bfloat16)
    assert {torch.bfloat16, torch.float32} <= {t.dtype for t in load_file(exported(pipe, tmp_path, format)).values()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "encoders", "options", "format", "message"),
    [
        ("sd3", ["text_encoder_3"], {}, "diffusers", "leave out the adapter's layers in text_encoder_3"),
        pytest.param(
            "flux",
            ["text_encoder_2"],
            {},
            "diffusers",
            "leave out the adapter's layers in text_encoder_2",
            marks=pytest.mark.slow,
        ),
        ("qwen", ["text_encoder"], {}, "diffusers", "loads only transformer, .* in text_encoder"),
        pytest.param(
            "zimage",
            ["text_encoder"],
            {},
            "diffusers",
            "loads only transformer, .* in text_encoder",
            marks=pytest.mark.slow,
        ),
        ("unet", [], {}, "diffusers", r"no load_lora_weights for DDPMPipeline.*from_pretrained\(pipe.unet"),
        ("zimage", ["text_encoder"], {}, "comfyui", "ComfyUI would load text_encoder.layers.0"),
        ("sd3", [], {"use_dora": True}, "comfyui", "DoRA"),
        ("sd3", [], {"lora_bias": True}, "comfyui", "lora_bias"),
        ("unet", [], {}, "comfyui", "not for DDPMPipeline"),
        pytest.param("chroma", [], {}, "comfyui", "not for ChromaPipeline", marks=pytest.mark.slow),
    ],
)
def test_what_the_tool_would_not_apply_is_refused(kind, encoders, options, format, message, tmp_path):
    with pytest.raises(AdapterError, match=message):
        exported(trained(kind, encoders, **options), tmp_path, format)
    assert list(tmp_path.iterdir()) == []


def test_a_unet_layer_that_comfyui_has_no_name_for_is_refused(tmp_path):
    pipe = trained("sd15", targets={"unet": ["to_q", "cond_proj"]}, pipe=toys.pipeline("sd15", time_cond_proj_dim=8))
    with pytest.raises(AdapterError, match=r"would load time_embedding.cond_proj$"):
        exported(pipe, tmp_path, "comfyui")


def test_an_unconditional_unet_opens_the_peft_folder_as_the_refusal_says(tmp_path):
    pipe = trained("unet", **PATTERNS)
    write_peft(read_adapter(pipe), tmp_path)
    loaded = fresh("unet")
    PeftModel.from_pretrained(loaded.unet, tmp_path)
    torch.testing.assert_close(pipeline_updates(loaded), pipeline_updates(pipe))


@pytest.mark.slow
def test_bad_arguments_are_refused_and_an_earlier_file_stays(tmp_path):
    pipe = trained("sd3")
    path = exported(pipe, tmp_path)
    before = path.read_bytes()
    adapter, table = read_adapter(pipe), LayerTable.of(pipe)
    with pytest.raises(ConfigError, match="diffusers or comfyui, not 'kohya'"):
        export_adapter(adapter, table, path, "kohya")
    with pytest.raises(ConfigError, match="whole pipeline"):
        export_adapter(adapter, LayerTable.of(pipe.transformer), path)
    with pytest.raises(ConfigError, match="can't write"):
        export_adapter(adapter, table, path / "inside.safetensors")
    with pytest.raises(AdapterError, match="don't fit the model"):
        export_adapter(adapter, LayerTable.of(_built("flux")), path)
    pipe.transformer.proj_out.lora_B["default"].weight.data[0, 0] = float("nan")
    with pytest.raises(AdapterError, match="NaN"):
        export_adapter(read_adapter(pipe), table, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


@pytest.mark.slow
def test_the_command_turns_a_folder_of_ours_into_the_trained_image(sd3, tmp_path, capsys):
    pipe = trained_sd3()
    write_peft(adapter := read_adapter(pipe), tmp_path / "folder")
    comfyui, out = tmp_path / "folder/comfyui.safetensors", tmp_path / "new/out.safetensors"
    assert main(["export", str(tmp_path / "folder"), str(comfyui), "--model", str(sd3), "--format", "comfyui"]) == 0
    assert main(["export", str(comfyui), str(out), "--model", str(sd3)]) == 0
    assert capsys.readouterr().out.count(adapter.digest) == 2
    assert read_adapter(tmp_path / "folder").digest == adapter.digest
    assert_loads_as_trained("sd3", pipe, out)


def test_diffusers_fails_on_a_folder_whose_adapter_it_would_load_in_part(tmp_path):
    pipe = trained("sd3", ["text_encoder_3"], {"transformer": ["to_q"], "text_encoder_3": ["q"]})
    write_peft(adapter := read_adapter(pipe), tmp_path)
    [reason] = formats.add_diffusers_files(adapter, LayerTable.of(pipe), tmp_path).values()
    assert "text_encoder_3" in reason and read_adapter(tmp_path).digest == adapter.digest
    with pytest.raises(ValueError, match="Invalid LoRA checkpoint"):
        fresh("sd3").load_lora_weights(tmp_path)


@pytest.mark.parametrize(
    ("weights", "source", "out", "message"),
    [
        pytest.param("adapter_model", "a", "a/adapter_model.safetensors", "is being read", marks=pytest.mark.slow),
        ("adapter_model", "a", "link/../a/adapter_model.safetensors", "is being read"),
        pytest.param("adapter_model", "a", "a", "ends in .safetensors", marks=pytest.mark.slow),
        ("adapter_model", "a", "a/adapter_config.json", "ends in .safetensors"),
        ("mine", "link/mine.safetensors", "a/mine.safetensors", "is being read"),
        ("mine", "a/mine.safetensors", "link/other.safetensors", "another folder"),
    ],
)
def test_the_command_never_changes_its_source(weights, source, out, message, sd3, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_peft(read_adapter(trained_sd3()), folder := tmp_path / "a")
    (folder / "adapter_model.safetensors").rename(folder / f"{weights}.safetensors")
    (tmp_path / "link").symlink_to(folder)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert main(["export", source, out, "--model", str(sd3)]) == 1
    assert message in capsys.readouterr().err
    assert {file: file.read_bytes() for file in folder.iterdir()} == before

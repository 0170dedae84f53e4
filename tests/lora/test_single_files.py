"""Files as people download them, against diffusers' load_lora_weights."""

from __future__ import annotations

import pytest
import torch
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file

from rlserve.errors import AdapterError
from rlserve.lora.formats import peft_files, read_adapter
from rlserve.lora.table import LayerTable
from tests import toys
from tests.lora.reading import assert_updates, pipeline_updates, table
from tests.lora.uploads import read_upload

CLIP = "text_model_encoder_layers_1"
SGM_BLOCK = "lora_unet_output_blocks_1_1_transformer_blocks_0"


def tensors(layers, down=".lora_down.weight", up=".lora_up.weight", alpha=True):
    """Random branches for `{name: weight shape}`, with ranks and, unless one is given, alphas that differ."""
    generator, state = torch.Generator().manual_seed(0), {}
    for index, (name, (rows, *columns)) in enumerate(layers.items()):
        rank = 2 + index % 3
        state[name + down] = 0.2 * torch.randn(rank, *columns, generator=generator)
        state[name + up] = 0.2 * torch.randn(rows, rank, *[1] * len(columns[1:]), generator=generator)
        if alpha:
            state[f"{name}.alpha"] = torch.tensor(1.0 + index % 5 if alpha is True else alpha)
    return state


def own(kind, prefix, *endings, flat=False):
    """The denoiser's layers with those endings, under diffusers' own names."""
    return {
        prefix + (name.replace(".", "_") if flat else name): shape
        for name, shape in table(kind).layers.items()
        if name.endswith(endings) and not name.startswith("text_encoder")
    }


def flux(double="lora_unet_double_blocks_0_", joint="_"):
    shapes = {"img_attn.qkv": (96, 32), "txt_attn.qkv": (96, 32), "img_attn.proj": (32, 32), "img_mlp.0": (128, 32)}
    return {double + name.replace(".", joint): shape for name, shape in (shapes | {"txt_mod.lin": (192, 32)}).items()}


PEFT_PARTS = {"down": ".lora_A.weight", "up": ".lora_B.weight"}
FILES = {
    "sd3 diffusers without metadata": lambda: tensors(own("sd3", "transformer.", "to_q"), **PEFT_PARTS, alpha=False),
    "sd15 kohya": lambda: tensors(
        own("sd15", "lora_unet_", "to_q", "to_out.0", "net.2", "proj_in", "conv1", flat=True)
        | {f"lora_te_{CLIP}_self_attn_{name}_proj": (16, 16) for name in ("q", "k", "v", "out")}
        | {f"lora_te_{CLIP}_mlp_fc1": (32, 16)},
        alpha=5.0,
    ),
    "sd15 diffusers before peft": lambda: tensors(
        {name.replace(".to_", ".processor.to_"): s for name, s in own("sd15", "unet.", "to_q", "to_v").items()},
        "_lora.down.weight",
        "_lora.up.weight",
        alpha=False,
    ),
    "sdxl kohya with the original names": lambda: tensors(
        {
            f"{SGM_BLOCK}_attn1_to_q": (16, 16),
            f"{SGM_BLOCK}_attn2_to_k": (16, 32),
            f"{SGM_BLOCK}_attn2_to_out_0": (16, 16),
            f"{SGM_BLOCK}_ff_net_0_proj": (128, 16),
            "lora_unet_middle_block_1_proj_in": (16, 16),
            "lora_unet_input_blocks_1_0_in_layers_2": (16, 16, 3, 3),
            "lora_unet_input_blocks_3_0_emb_layers_1": (16, 64),
            "lora_unet_input_blocks_2_0_op": (16, 16, 3, 3),
            f"lora_te1_{CLIP}_self_attn_out_proj": (16, 16),
            f"lora_te2_{CLIP}_mlp_fc2": (16, 32),
        },
        alpha=5.0,
    ),
    "flux kohya": lambda: tensors(flux() | {"lora_unet_single_blocks_0_linear2": (32, 160)}),
    "flux comfyui": lambda: tensors(flux("diffusion_model.double_blocks.0.", ".")),
    "flux onetrainer": lambda: tensors(own("flux", "lora_transformer_", "to_q", "add_k_proj", flat=True)),
    "flux xlabs": lambda: tensors(
        {f"double_blocks.0.processor.{n}_lora{i}": (r, 32) for n, r in [("qkv", 96), ("proj", 32)] for i in (1, 2)},
        ".down.weight",
        ".up.weight",
        alpha=False,
    ),
    "flux xlabs single blocks": lambda: tensors(
        {"single_blocks.0.processor.qkv_lora": (96, 32), "single_blocks.0.processor.proj_lora": (32, 160)},
        ".down.weight",
        ".up.weight",
        alpha=False,
    ),
    "flux with an output layer that others end like": lambda: tensors(
        {"transformer.proj_out": (16, 32)}, **PEFT_PARTS, alpha=False
    ),
    "flux with alphas beside diffusers' names": lambda: tensors(
        own("flux", "transformer.", "to_q", "to_v"), **PEFT_PARTS
    ),
    "sd15 before peft without processors": lambda: tensors(
        {name.removesuffix(".0"): shape for name, shape in own("sd15", "unet.", "to_q", "to_out.0").items()},
        "_lora.down.weight",
        "_lora.up.weight",
        alpha=False,
    ),
    "qwen with the alpha of a pruned layer": lambda: (
        tensors(own("qwen", "", "to_q")) | {"transformer_blocks.0.attn.to_k.alpha": torch.tensor(2.0)}
    ),
    "zimage with dots in its names": lambda: {
        key if key.endswith(".alpha") else key.replace(".to_", ".to."): tensor
        for key, tensor in tensors(
            own("zimage", "diffusion_model.", "to_q", "to_v"), ".lora.down.weight", ".lora.up.weight"
        ).items()
    },
    "qwen lightning": lambda: tensors(own("qwen", "", "to_q", "to_add_out", "img_mlp.net.2")),
    "qwen comfyui": lambda: tensors(own("qwen", "diffusion_model.", "to_k", "img_mod.1"), **PEFT_PARTS, alpha=False),
    "qwen kohya": lambda: tensors(own("qwen", "lora_unet_", "add_q_proj", "to_out.0", "txt_mlp.net.2", flat=True)),
    "zimage comfyui": lambda: tensors(own("zimage", "diffusion_model.", "to_q", "w1"), **PEFT_PARTS),
    "zimage kohya with fused attention": lambda: tensors(
        {"lora_unet_layers_0_attention_qkv": (96, 32), "lora_unet_noise_refiner_0_attention_out": (32, 32)}
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_a_file_means_what_it_means_to_diffusers(name, tmp_path):
    kind, path = name.split()[0], tmp_path / "download.safetensors"
    save_file(state := FILES[name](), path)
    pipe = toys.pipeline(kind)
    pipe.load_lora_weights(path.parent, weight_name=path.name)
    adapter = read_adapter(path, table=table(kind))
    assert_updates(adapter, pipeline_updates(pipe))
    assert_updates(read_adapter(pipe, table=table(kind)), pipeline_updates(pipe))
    has_alpha = any(key.endswith(".alpha") for key in state)
    assert adapter.notes == (() if has_alpha else ("no alpha in the file: scale 1 by convention",))
    assert read_upload(path.read_bytes(), None, table=table(kind)).digest == adapter.digest
    assert read_upload(*peft_files(adapter), table=table(kind)).digest == adapter.digest
    if has_alpha:
        assert read_adapter(state, table=table(kind)).digest == adapter.digest


@pytest.mark.slow
def test_diffusers_metadata_gives_each_component_its_options(tmp_path):
    source = toys.pipeline("sd3")
    parts = {}
    for name, options in {
        "transformer": {"target_modules": ["to_q", "to_v"], "use_rslora": True, "alpha_pattern": {"to_v": 3}},
        "text_encoder_2": {"target_modules": ["q_proj"]},
    }.items():
        config = LoraConfig(r=2, lora_alpha=len(name), init_lora_weights=False, **options)
        getattr(source, name).add_adapter(config)
        parts[f"{name}_lora_layers"] = get_peft_model_state_dict(getattr(source, name))
        parts[f"{name}_lora_adapter_metadata"] = config.to_dict()
    source.save_lora_weights(tmp_path, **parts)
    pipe = toys.pipeline("sd3")
    pipe.load_lora_weights(tmp_path)
    adapter = read_adapter(tmp_path, table=table())
    assert_updates(adapter, pipeline_updates(pipe))
    assert (adapter.format, adapter.notes, adapter.digest) == ("diffusers", (), read_adapter(source).digest)
    source.transformer.save_lora_adapter(tmp_path / "bare")
    assert read_adapter(tmp_path / "bare", table=table()).digest == read_adapter(source.transformer).digest


def test_flux_at_its_real_width_splits_and_reorders_rows(tmp_path):
    widths = {"attn.to_q": 3072, "attn.to_k": 3072, "attn.to_v": 3072, "proj_mlp": 12288}
    layers = {f"single_transformer_blocks.0.{name}": (rows, 8) for name, rows in widths.items()}
    layers |= {"norm_out.linear": (16, 8), "x_embedder": (8, 8), "context_embedder": (8, 8)}
    single, final = "lora_unet_single_blocks_0_linear1", "lora_unet_final_layer_adaLN_modulation_1"
    save_file(state := tensors({single: (21504, 8), final: (16, 8)}), tmp_path / "flux.safetensors")
    fused = 0.5 * state[f"{single}.lora_up.weight"] @ state[f"{single}.lora_down.weight"]
    shift, scale = (2 / 3 * state[f"{final}.lora_up.weight"] @ state[f"{final}.lora_down.weight"]).chunk(2)
    expected = dict(zip(layers, [*fused.split(list(widths.values())), torch.cat([scale, shift])], strict=False))
    assert_updates(read_adapter(tmp_path, table=LayerTable(layers)), expected)


def test_each_layer_of_a_converted_unet_keeps_its_own_alpha():
    # diffusers gives such attention layers the file's commonest alpha, so the format's own rule is the reference.
    state = tensors({f"{SGM_BLOCK}_attn1_to_{name}": (16, 16) for name in "kqv"})
    assert [layer.scale for layer in read_adapter(state, table=table("sdxl")).layers] == [1 / 2, 2 / 3, 3 / 4]


def test_kohya_names_give_the_digest_of_peft_names():
    kohya = tensors(own("sd3", "lora_transformer_", "to_q", flat=True))
    peft = tensors(own("sd3", "base_model.model.", "to_q"), **PEFT_PARTS)
    assert read_adapter(kohya, table=table()).digest == read_adapter(peft).digest
    with pytest.raises(AdapterError, match="table="):
        read_adapter(kohya)


def test_a_linear_branch_fits_a_one_by_one_convolution():
    state = tensors({"lora_unet_mid_block_attentions_0_proj_in": (16, 16)})
    assert read_adapter(state, table=table("sd15")).layers[0].a.shape == (2, 16, 1, 1)


@pytest.mark.parametrize(
    "extra", ["lora_unet_double_blocks_0_img_attn_qvk", "lora_unet_double_blocks_40_img_attn_qkv", "lora_te1_nothing"]
)
def test_a_layer_that_a_converter_passes_over_is_refused(extra):
    with pytest.raises(AdapterError, match=extra):
        read_adapter(tensors(flux() | {extra: (96, 32)}), table=table("flux"))


def test_what_comfyui_extracts_loads_if_only_zeros_are_left_out(tmp_path):
    clip = "text_encoders.clip_l.transformer.text_model."
    layers = flux("diffusion_model.double_blocks.0.", ".")
    state = tensors(layers | {f"{clip}embeddings.position_embedding": (77, 16)}, alpha=False)
    zeros = [f"{clip}embeddings.position_embedding.lora_up.weight"]
    zeros += [f"diffusion_model.double_blocks.0.img_attn.{end}" for end in ("qkv.diff_b", "norm.key_norm.diff")]
    state |= {key: torch.zeros_like(state.get(key, torch.empty(16))) for key in zeros}
    save_file(state, path := tmp_path / "extracted.safetensors")
    pipe = toys.pipeline("flux")
    pipe.load_lora_weights(tmp_path, weight_name=path.name)
    adapter = read_adapter(path, table=table("flux"))
    assert_updates(adapter, pipeline_updates(pipe))
    assert "all zeros" in adapter.notes[0]
    assert read_adapter(state, config={"lora_alpha": 1}, table=table("flux")).nbytes == adapter.nbytes
    for key in zeros:  # diffusers drops these whatever they hold
        save_file(state | {key: state[key] + 1}, path)
        with pytest.raises(AdapterError, match=key.removeprefix("diffusion_model.").removesuffix(".lora_up.weight")):
            read_adapter(path, table=table("flux"))


@pytest.mark.slow
def test_norms_that_a_file_replaced_in_a_pipeline_are_carried():
    state = tensors(own("flux", "transformer.", "to_q"), **PEFT_PARTS, alpha=False)
    state["transformer.transformer_blocks.0.attn.norm_q.weight"] = torch.full((16,), 2.0)
    pipe = toys.pipeline("flux")
    pipe.load_lora_weights(state)
    for source, config in (state, {"lora_alpha": 1}), (pipe, None):
        ((name, tensor),) = read_adapter(source, config=config, table=table("flux")).whole.tensors()
        assert name == "transformer_blocks.0.attn.norm_q.weight" and tensor.eq(2).all()

"""The real denoisers' layers, from the meta device, and their names in the models' original code."""

from __future__ import annotations

import functools
import re

import diffusers
import torch

from rlserve.lora.table import LayerTable

SDXL = {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
SD35_MEDIUM = {
    "num_layers": 24,
    "num_attention_heads": 24,
    "caption_projection_dim": 1536,
    "qk_norm": "rms_norm",
    "dual_attention_layers": tuple(range(13)),
    "pos_embed_max_size": 8,  # no layer depends on it
}
DENOISERS = {
    "sd15": ("UNet2DConditionModel", {"cross_attention_dim": 768}),
    "sdxl": ("UNet2DConditionModel", SDXL),
    "sd3": ("SD3Transformer2DModel", SD35_MEDIUM),
    "flux": ("FluxTransformer2DModel", {"guidance_embeds": True}),
    "qwen": ("QwenImageTransformer2DModel", {}),
    "zimage": ("ZImageTransformer2DModel", {}),
    "flux2": ("Flux2Transformer2DModel", {"num_layers": 3, "num_single_layers": 11}),
    "wan": ("WanTransformer3DModel", {"num_layers": 11, "image_dim": 1280, "added_kv_proj_dim": 5120}),
}


@functools.cache
def architecture(kind):
    """The denoiser's config and its table."""
    name, config = DENOISERS[kind]
    with torch.device("meta"):
        model = getattr(diffusers, name)(**config)
    return model.config, LayerTable.of(model)


def _unet_blocks(layers):
    def position(match, offset=0):
        return f"{3 * int(match[1]) + int(match[3]) + offset}.{int(match[2] == 'attentions')}"

    def upsampler(match):
        has_attention = f"up_blocks.{match[1]}.attentions.0.proj_in" in layers
        return f"output_blocks.{3 * int(match[1]) + 2}.{1 + has_attention}"

    return {
        r"down_blocks\.(\d)\.(resnets|attentions)\.(\d)": lambda match: f"input_blocks.{position(match, 1)}",
        r"up_blocks\.(\d)\.(resnets|attentions)\.(\d)": lambda match: f"output_blocks.{position(match)}",
        r"down_blocks\.(\d)\.downsamplers\.0\.conv": lambda match: f"input_blocks.{3 * int(match[1]) + 3}.0.op",
        r"up_blocks\.(\d)\.upsamplers\.0": upsampler,
    }


UNET = {
    "mid_block.resnets.0": "middle_block.0",
    "mid_block.attentions.0": "middle_block.1",
    "mid_block.resnets.1": "middle_block.2",
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
    "conv_in": "input_blocks.0.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
}
FINAL_LAYER = {"^proj_out": "final_layer.linear", "norm_out.linear": "final_layer.adaLN_modulation.1"}
SD3 = FINAL_LAYER | {
    "transformer_blocks": "joint_blocks",
    r"(attn2?)\.to_[qkv]": r"x_block.\1.qkv",
    r"(attn2?)\.to_out.0": r"x_block.\1.proj",
    "attn.add_._proj": "context_block.attn.qkv",
    "attn.to_add_out": "context_block.attn.proj",
    r"ff\.": "x_block.mlp.",
    "ff_context": "context_block.mlp",
    "net.0.proj": "fc1",
    "net.2": "fc2",
    "norm1.linear": "x_block.adaLN_modulation.1",
    "norm1_context.linear": "context_block.adaLN_modulation.1",
    "pos_embed": "x_embedder",
    "time_text_embed.timestep_embedder": "t_embedder.mlp",
    "time_text_embed.text_embedder": "y_embedder.mlp",
    "linear_1": "0",
    "linear_2": "2",
}
FLUX = FINAL_LAYER | {
    r"single_transformer_blocks\.(\d+)\.(attn.to_.|proj_mlp)": r"single_blocks.\1.linear1",
    r"single_transformer_blocks\.(\d+)\.proj_out": r"single_blocks.\1.linear2",
    r"single_transformer_blocks\.(\d+)\.norm.linear": r"single_blocks.\1.modulation.lin",
    "transformer_blocks": "double_blocks",
    "attn.to_[qkv]": "img_attn.qkv",
    "attn.to_out.0": "img_attn.proj",
    "attn.add_._proj": "txt_attn.qkv",
    "attn.to_add_out": "txt_attn.proj",
    r"ff\.net.(\d)(.proj)?": r"img_mlp.\1",
    r"ff_context.net.(\d)(.proj)?": r"txt_mlp.\1",
    "norm1.linear": "img_mod.lin",
    "norm1_context.linear": "txt_mod.lin",
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    "time_text_embed.timestep_embedder": "time_in",
    "time_text_embed.text_embedder": "vector_in",
    "time_text_embed.guidance_embedder": "guidance_in",
    "linear_1": "in_layer",
    "linear_2": "out_layer",
}
FLUX2 = {
    r"single_transformer_blocks\.(\d+)\.attn.to_qkv_mlp_proj": r"single_blocks.\1.linear1",
    r"single_transformer_blocks\.(\d+)\.attn.to_out": r"single_blocks.\1.linear2",
    r"ff\.linear": "img_mlp.linear",
    "ff_context": "txt_mlp",
    "linear_in": "0",
    "linear_out": "2",
    r"(stream_modulation\w*)\.linear": r"\1.lin",
    "time_guidance_embed": "time_text_embed",
} | FLUX
WAN = {
    "attn1": "self_attn",
    "attn2": "cross_attn",
    r"to_([qkvo])(ut\.0)?": r"\1",
    r"add_(.)_proj": r"\1_img",
    r"ffn.net.(\d)(.proj)?": r"ffn.\1",
    r"condition_embedder.(text|time)_embedder": r"\1_embedding",
    "linear_1": "0",
    "linear_2": "2",
    "condition_embedder.time_proj": "time_projection.1",
    "condition_embedder.image_embedder.ff.net.0.proj": "img_emb.proj.1",
    "condition_embedder.image_embedder.ff.net.2": "img_emb.proj.3",
    "^proj_out": "head.head",
}
Z_IMAGE = {"to_[qkv]": "qkv", "to_out.0": "out"}


@functools.cache
def original_layers(kind):
    """Weight shapes by original name. Where several layers have one name, it is their fused projection."""
    layers = architecture(kind)[1].layers
    rules = {"sd3": SD3, "flux": FLUX, "flux2": FLUX2, "wan": WAN, "zimage": Z_IMAGE}.get(kind)
    rules = rules or _unet_blocks(layers) | UNET
    shapes = {}
    for name, (rows, *columns) in layers.items():
        original = name
        for pattern, replacement in rules.items():
            original = re.sub(pattern, replacement, original)
        shapes[original] = (rows + shapes.get(original, (0,))[0], *columns)
    return shapes

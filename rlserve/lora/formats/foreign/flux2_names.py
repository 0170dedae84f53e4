"""FLUX.2's layers under Black Forest Labs' names, as ai-toolkit, kohya and ComfyUI save them.

diffusers has three converters for these, each of which knows other layers.
"""

import re

import torch

MARK = "single_stream_modulation.linear"  # a layer that tells FLUX.2 from other models
# Some files have diffusers' names, but for a fused projection, or with "tran" cut off along with a prefix.
_BLOCK = re.compile(r"(double|single|transformer|sformer)_blocks_(\d+)_(.+)")
_IMAGE, _TEXT = ("attn.to_q", "attn.to_k", "attn.to_v"), ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")
_IN_A_DOUBLE_BLOCK = {
    "img_attn_qkv": _IMAGE,
    "txt_attn_qkv": _TEXT,
    "attn_to_qkv": _IMAGE,
    "attn_to_added_qkv": _TEXT,
    "img_attn_proj": ("attn.to_out.0",),
    "txt_attn_proj": ("attn.to_add_out",),
    "img_mlp_0": ("ff.linear_in",),
    "img_mlp_2": ("ff.linear_out",),
    "txt_mlp_0": ("ff_context.linear_in",),
    "txt_mlp_2": ("ff_context.linear_out",),
}
_IN_A_SINGLE_BLOCK = {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}
_OUTSIDE_BLOCKS = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_in_in_layer": "time_guidance_embed.timestep_embedder.linear_1",
    "time_in_out_layer": "time_guidance_embed.timestep_embedder.linear_2",
    "guidance_in_in_layer": "time_guidance_embed.guidance_embedder.linear_1",
    "guidance_in_out_layer": "time_guidance_embed.guidance_embedder.linear_2",
    "double_stream_modulation_img_lin": "double_stream_modulation_img.linear",
    "double_stream_modulation_txt_lin": "double_stream_modulation_txt.linear",
    "single_stream_modulation_lin": MARK,
    "final_layer_linear": "proj_out",
    "final_layer_adaLN_modulation_1": "norm_out.linear",
}


def convert(flat_name: str, b: torch.Tensor) -> dict[str, torch.Tensor]:
    """The rows of B that go to each of diffusers' layers. KeyError for an unknown name."""
    if (match := _BLOCK.fullmatch(flat_name)) is None:
        names = [_OUTSIDE_BLOCKS[flat_name]]
    elif match[1] == "single":
        names = [f"single_transformer_blocks.{match[2]}.{_IN_A_SINGLE_BLOCK[match[3]]}"]
    else:
        names = [f"transformer_blocks.{match[2]}.{name}" for name in _IN_A_DOUBLE_BLOCK.get(match[3], (match[3],))]
    if names == ["norm_out.linear"]:  # the original's rows are shift then scale, and diffusers' scale then shift
        b = b.roll(len(b) // 2, 0)
    return {f"{name}.lora_B.weight": rows for name, rows in zip(names, b.chunk(len(names)), strict=True)}

"""SD3's layers under Stability's names, as kohya and ComfyUI save them. diffusers has no LoRA converter for these."""

import re
from collections.abc import Container

import torch

_BLOCK = re.compile(r"joint_blocks_(\d+)_(.+)")
_IN_A_BLOCK = {
    "x_block_attn_qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
    "x_block_attn_proj": ("attn.to_out.0",),
    "x_block_attn2_qkv": ("attn2.to_q", "attn2.to_k", "attn2.to_v"),
    "x_block_attn2_proj": ("attn2.to_out.0",),
    "x_block_mlp_fc1": ("ff.net.0.proj",),
    "x_block_mlp_fc2": ("ff.net.2",),
    "x_block_adaLN_modulation_1": ("norm1.linear",),
    "context_block_attn_qkv": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
    "context_block_attn_proj": ("attn.to_add_out",),
    "context_block_mlp_fc1": ("ff_context.net.0.proj",),
    "context_block_mlp_fc2": ("ff_context.net.2",),
    "context_block_adaLN_modulation_1": ("norm1_context.linear",),
}
_OUTSIDE_BLOCKS = {
    "x_embedder_proj": "pos_embed.proj",
    "t_embedder_mlp_0": "time_text_embed.timestep_embedder.linear_1",
    "t_embedder_mlp_2": "time_text_embed.timestep_embedder.linear_2",
    "y_embedder_mlp_0": "time_text_embed.text_embedder.linear_1",
    "y_embedder_mlp_2": "time_text_embed.text_embedder.linear_2",
    "final_layer_linear": "proj_out",
    "final_layer_adaLN_modulation_1": "norm_out.linear",
}


def convert(flat_name: str, b: torch.Tensor, layers: Container[str]) -> dict[str, torch.Tensor]:
    """The rows of B that go to each of diffusers' layers, as its converters answer. KeyError for an unknown name."""
    if match := _BLOCK.fullmatch(flat_name):
        block = f"transformer_blocks.{match[1]}."
        names = [block + name for name in _IN_A_BLOCK[match[2]]]
        # The last block's text stream ends at its attention, and is modulated as the final layer is.
        swapped = names == [block + "norm1_context.linear"] and block + "ff_context.net.2" not in layers
    else:
        names = [_OUTSIDE_BLOCKS[flat_name]]
        swapped = names == ["norm_out.linear"]
    if swapped:  # Stability's rows are shift then scale, and diffusers' scale then shift
        b = b.roll(len(b) // 2, 0)
    return {f"{name}.lora_B.weight": rows for name, rows in zip(names, b.chunk(len(names)), strict=True)}

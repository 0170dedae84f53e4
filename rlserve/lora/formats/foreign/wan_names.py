"""Wan's layers under its authors' names, as ComfyUI, musubi-tuner and DiffSynth save them.

diffusers' converters want whole files, with every layer of every block, so they can't be asked about one name.
"""

import re

# The original name for each of diffusers'.
_IN_A_BLOCK = {
    "attn1.to_q": "self_attn.q",
    "attn1.to_k": "self_attn.k",
    "attn1.to_v": "self_attn.v",
    "attn1.to_out.0": "self_attn.o",
    "attn2.to_q": "cross_attn.q",
    "attn2.to_k": "cross_attn.k",
    "attn2.to_v": "cross_attn.v",
    "attn2.to_out.0": "cross_attn.o",
    "attn2.add_k_proj": "cross_attn.k_img",
    "attn2.add_v_proj": "cross_attn.v_img",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
}
_OUTSIDE_BLOCKS = {
    "patch_embedding": "patch_embedding",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "condition_embedder.image_embedder.ff.net.0.proj": "img_emb.proj.1",
    "condition_embedder.image_embedder.ff.net.2": "img_emb.proj.3",
    "proj_out": "head.head",
}
MARK = "condition_embedder.time_proj"  # a layer that tells Wan from other models


def original(path: str) -> str | None:
    """The original name of the layer at this path in diffusers' transformer."""
    if (match := re.fullmatch(r"(blocks\.\d+\.)(.+)", path)) and match[2] in _IN_A_BLOCK:
        return match[1] + _IN_A_BLOCK[match[2]]
    return _OUTSIDE_BLOCKS.get(path)

"""Wan. As in the real models, sides are multiples of 16 (32 for 5B), and frames one more than a multiple of 4."""

from functools import partial

import diffusers
import transformers

from tests import toys
from tests.toys.case import Case, call_pipeline, picture

CLIP_TOKENS = 5


def _vae(**config):
    statistics = {"latents_mean": [0.1, -0.2, 0.3, 0.0], "latents_std": [1.5, 2.0, 0.8, 1.1]}
    vae = diffusers.AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, **statistics, **config)
    vae.decoder.conv_out.weight.data *= 2  # or its frames are nearly grey
    vae.quant_conv.weight.data *= 8  # or an input image hardly shows
    for name, parameter in vae.named_parameters():
        if name.endswith("bias"):
            parameter.data *= 0.2  # in so narrow a network they drown its input
    return vae


def _transformer(config):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 32, "freq_dim": 16, "ffn_dim": 32}
    sizes |= {"in_channels": 4, "out_channels": 4, "num_layers": 1, "rope_max_seq_len": 128}
    transformer = diffusers.WanTransformer3DModel(**sizes | config)
    for name, parameter in transformer.named_parameters():
        if name.endswith(("attn2.norm_q.weight", "attn2.to_v.weight", "linear_1.weight", "pos_embed")):
            parameter.data = parameter.data * 3 + name.endswith("pos_embed") * 0.5  # so that the prompt shows
    return transformer


def _parts(config, denoisers=("transformer",), expanded=False):
    encoder = transformers.UMT5Config(
        vocab_size=toys.VOCABULARY, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    patched = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "is_residual": True, "scale_factor_spatial": 16}
    return {
        "vae": _vae(**patched if expanded else {}),
        "text_encoder": transformers.UMT5EncoderModel(encoder),
        "tokenizer": toys._tokenizer("$A <eos>", 512),
        "scheduler": diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        "boundary_ratio": 0.8 if "transformer_2" in denoisers else None,
        "expand_timesteps": expanded,
    } | {name: _transformer(config) for name in denoisers}


def _from_text(config, **kind):
    return diffusers.WanPipeline(**_parts(config, **kind))


def _from_image(config, clip_images=0, **kind):
    own, clip = {} if kind.get("expanded") else {"in_channels": 4 + 4 + 4}, {}
    if clip_images:
        own |= {"image_dim": 8, "added_kv_proj_dim": 24}
        own |= {"pos_embed_seq_len": 2 * CLIP_TOKENS} if clip_images == 2 else {}
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
        clip = {
            "image_encoder": transformers.CLIPVisionModel(
                transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
            ),
            "image_processor": transformers.CLIPImageProcessor(size=8, crop_size=8),
        }
    return diffusers.WanImageToVideoPipeline(**_parts(own | config, **kind), **clip)


def _call(pipe, *, input_images=None, **arguments):
    if input_images is not None:
        [[first, *last]] = input_images
        arguments |= {"image": first, "last_image": last[0] if last else None}
    return call_pipeline(pipe, **arguments)


def _case(build, images=0, side=32, in_ci=True, **kind):
    options = {"height": side, "width": side, "frames": 5}
    others = {"height": side + 32, "width": side + 32}
    if images:
        options["input_images"] = [[picture(seed, 24, 40) for seed in range(images)]]
        others["input_size"] = None  # an image that is kept must have the video's size, so it gives the same video
    if kind.get("clip_images"):
        options["max_sequence_length"] = others["max_sequence_length"] = None  # it is always 512
    return Case(
        partial(build, **kind),
        options,
        others=others,
        call=_call,
        token_ids=lambda pipe, text: pipe.tokenizer(text.strip()).input_ids,
        text_layers=r".*\.(q|v)",
        in_ci=in_ci,
    )


BOTH = "transformer", "transformer_2"
CASES = {
    "wan": _case(_from_text, in_ci=False),
    "wan-a14b": _case(_from_text, denoisers=BOTH),
    "wan-5b": _case(_from_text, side=64, expanded=True, in_ci=False),
    "wan-i2v": _case(_from_image, images=1, clip_images=1),
    "wan-first-last": _case(_from_image, images=2, clip_images=2, in_ci=False),
    "wan-i2v-a14b": _case(_from_image, images=2, denoisers=BOTH, in_ci=False),
    "wan-i2v-5b": _case(_from_image, images=1, side=64, expanded=True),
}

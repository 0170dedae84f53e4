"""The models that both generate and edit: FLUX.2, FLUX.2 Klein and Qwen-Image 2.1."""

import math
from dataclasses import replace

import diffusers
import pytest
import torch
import transformers
from PIL import Image

from tests import toys
from tests.toys.case import Case, call_pipeline, picture

VISION_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]


def _deep_language_model(layers):
    """FLUX.2 reads fixed layers, so the toy needs as many."""
    narrow = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    return toys._language_model() | narrow | {"num_hidden_layers": layers, "head_dim": 8}


def _flux2_parts(config):
    config = toys._flux_transformer() | {"joint_attention_dim": 48, "axes_dims_rope": (4, 4, 4, 4)} | config
    vae = diffusers.AutoencoderKLFlux2(
        block_out_channels=(8,) * 3,
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        layers_per_block=1,
        latent_channels=4,
        norm_num_groups=2,
        mid_block_add_attention=False,
    )
    vae.bn.running_mean.normal_(std=0.3)
    vae.bn.running_var.uniform_(0.1, 0.6)
    vae.quant_conv.weight.data *= 4
    transformer = toys._sharpen(diffusers.Flux2Transformer2DModel(**config))
    for name, parameter in transformer.named_parameters():
        if name.endswith(("norm_k.weight", "to_v.weight")):
            parameter.data *= 3  # or the many tokens of a reference image average out
    return {
        "vae": vae,
        "transformer": transformer,
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
    }


def _flux2(overrides):
    pytest.importorskip("torchvision")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    encoder = transformers.Mistral3Config(text_config=_deep_language_model(31), vision_config=vision)
    processor = transformers.PixtralProcessor(
        transformers.PixtralImageProcessor(),
        toys._tokenizer("$A", 2048),
        # Without the system message, which would fill the toy's few tokens.
        chat_template="<bos>{{ messages[-1].content[0].text }}<eos>",
    )
    return diffusers.Flux2Pipeline(
        text_encoder=transformers.Mistral3ForConditionalGeneration(encoder),
        tokenizer=processor,
        **_flux2_parts(overrides),
    )


def _klein(overrides):
    tokenizer = toys._tokenizer("$A", 2048)
    tokenizer.chat_template = "<bos>{{ messages[0].content }}<eos>{% if enable_thinking is false %}!{% endif %}"
    return diffusers.Flux2KleinPipeline(
        text_encoder=transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**_deep_language_model(28))),
        tokenizer=tokenizer,
        **_flux2_parts({"guidance_embeds": False} | overrides),
    )


def _klein_ids(pipe, text):
    messages = [{"role": "user", "content": text}]
    return pipe.tokenizer(pipe.tokenizer.apply_chat_template(messages, tokenize=False, enable_thinking=False)).input_ids


def qwen21_transformer(**overrides):
    config = {
        "in_channels": 8,
        "out_channels": 8,
        "num_layers": 2,
        "attention_head_dim": 16,
        "num_attention_heads": 2,
        "context_in_dim": 32,
        "axes_dims_rope": (4, 6, 6),
    }
    transformer = toys._sharpen(diffusers.QwenImage21Transformer2DModel(**config | overrides))
    transformer.modulation[1].weight.data *= 8  # or its gates are nearly shut
    transformer.txt_in.out_layer.weight.data *= 2
    return transformer


def _qwen21(overrides):
    pytest.importorskip("torchvision")
    tokenizer = toys._tokenizer("$A", 16384)
    tokenizer.add_tokens([*VISION_TOKENS, "<|im_start|>", "<|im_end|>"])
    image, video, start, end = tokenizer.convert_tokens_to_ids(VISION_TOKENS)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
    encoder = transformers.Qwen3VLConfig(
        text_config=toys._language_model() | {"head_dim": 16, "rope_parameters": rope, "vocab_size": len(tokenizer)},
        vision_config=vision | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 64**2, "longest_edge": 4096**2}),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(),
        chat_template="<|im_start|>system\n{{ messages[0].content[0].text }}<|im_end|>\n\n",
    )
    vae = diffusers.AutoencoderKLQwenImage21(
        base_dim=4,
        decoder_base_dim=4,
        z_dim=8,
        dim_mult=[1] * 5,
        num_res_blocks=1,
        latents_mean=torch.linspace(-0.3, 0.3, 8).tolist(),
        latents_std=torch.linspace(0.5, 1.2, 8).tolist(),
    )
    vae.decoder.conv_out.weight.data[:3] *= 2  # the colours, which its alpha of about a half fades
    return diffusers.QwenImage21Pipeline(
        vae=vae,
        text_encoder=transformers.Qwen3VLForConditionalGeneration(encoder),
        processor=processor,
        transformer=qwen21_transformer(**overrides),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02
        ),
    )


def _call_qwen21(pipe, **arguments):
    if arguments.get("input_size") == "keep":  # the pipeline leaves alone images that have this area
        arguments["output_resolution"] = math.sqrt(math.prod(arguments["input_images"][0][0].size))
    image = call_pipeline(pipe, **arguments)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _qwen21_ids(pipe, text):
    return pipe.processor.tokenizer(pipe.prompt_template_t2i.format(text)).input_ids


_FLUX2 = Case(_flux2, others={"input_size": None}, extras=True)  # test_flux2.py has input_size
_KLEIN = Case(_klein, others={"input_size": None}, token_ids=_klein_ids)
_REFERENCES = {"input_images": [[picture(0, 64, 75), picture(1, 70, 64)]]}
_QWEN21 = Case(
    _qwen21,
    options={"height": 32, "width": 32, "max_sequence_length": None},
    guided={"true_cfg_scale": 3.0, "negative_prompt": "blurred"},
    unguided={},
    others={"height": 64, "width": 64, "input_size": None},  # test_qwen_image_21.py has input_size
    call=_call_qwen21,
    extras=True,
)
_INPUTS = {"input_images": [[picture(0, 64, 96), picture(1, 96, 64)]], "input_size": "keep"}

CASES = {
    "flux2": replace(_FLUX2, in_ci=False),
    "flux2_images": replace(_FLUX2, options=_REFERENCES),
    "klein": _KLEIN,
    "klein_images": replace(_KLEIN, options=_REFERENCES, in_ci=False),
    "qwen21": replace(_QWEN21, token_ids=_qwen21_ids, in_ci=False),
    "qwen21_images": replace(_QWEN21, options=_QWEN21.options | _INPUTS),
}

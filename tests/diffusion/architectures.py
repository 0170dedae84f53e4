"""Real models' architectures, as folders of configs with no weights."""

import json

import diffusers
import torch
import transformers


def _clip(width, layers, projected=True):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "projection_dim": width}
    config = transformers.CLIPTextConfig(num_hidden_layers=layers, num_attention_heads=width // 64, **sizes)
    return (transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel)(config)


def _t5_xxl():
    sizes = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
    config = transformers.T5Config(feed_forward_proj="gated-gelu", tie_word_embeddings=False, **sizes)
    return transformers.T5EncoderModel(config)


def _vae(channels):
    return diffusers.AutoencoderKL(
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
        latent_channels=channels,
        shift_factor=0.1 if channels == 16 else None,
    )


def _sd3(depth, **config):
    sizes = {"num_layers": depth, "num_attention_heads": depth, "caption_projection_dim": 64 * depth}
    return "StableDiffusion3Pipeline", {
        "transformer": diffusers.SD3Transformer2DModel(qk_norm="rms_norm", **sizes, **config),
        "text_encoder": _clip(768, 12),
        "text_encoder_2": _clip(1280, 32),
        "text_encoder_3": _t5_xxl(),
        "vae": _vae(16),
    }


def _flux(pipeline="FluxPipeline"):
    return pipeline, {
        "transformer": diffusers.FluxTransformer2DModel(guidance_embeds=True),
        "text_encoder": _clip(768, 12, projected=False),
        "text_encoder_2": _t5_xxl(),
        "vae": _vae(16),
    }


def _qwen_image():
    text = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
    text |= {"num_attention_heads": 28, "num_key_value_heads": 4}
    vision = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    return "QwenImagePipeline", {
        "transformer": diffusers.QwenImageTransformer2DModel(),
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(config),
        "vae": diffusers.AutoencoderKLQwenImage(),
    }


def _wan():
    text = {"vocab_size": 256384, "d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
    return "WanPipeline", {
        "transformer": diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30),
        "text_encoder": transformers.UMT5EncoderModel(transformers.UMT5Config(**text)),
        "vae": diffusers.AutoencoderKLWan(),
    }


def _wan_a14b():
    pipeline, parts = _wan()
    return pipeline, parts | {name: diffusers.WanTransformer3DModel() for name in ("transformer", "transformer_2")}


def _sd15():
    vision = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
    config = transformers.CLIPConfig(vision_config=vision | {"patch_size": 14}, projection_dim=768)
    return "StableDiffusionPipeline", {
        "unet": diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
        "text_encoder": _clip(768, 12, projected=False),
        "vae": _vae(4),
        "safety_checker": diffusers.pipelines.stable_diffusion.StableDiffusionSafetyChecker(config),
    }


BUILDERS = {
    "stabilityai/stable-diffusion-3.5-medium": lambda: _sd3(
        24, pos_embed_max_size=384, dual_attention_layers=tuple(range(13))
    ),
    "stabilityai/stable-diffusion-3.5-large": lambda: _sd3(38, pos_embed_max_size=192),
    "black-forest-labs/FLUX.1-dev": _flux,
    "black-forest-labs/FLUX.1-Kontext-dev": lambda: _flux("FluxKontextPipeline"),
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": _wan,
    "Wan-AI/Wan2.2-T2V-A14B-Diffusers": _wan_a14b,
    "Qwen/Qwen-Image": _qwen_image,
    "stable-diffusion-v1-5/stable-diffusion-v1-5": _sd15,
}


def save(model, folder):
    with torch.device("meta"):
        pipeline, parts = BUILDERS[model]()
    flow = "transformer" in parts
    parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler() if flow else diffusers.DDIMScheduler()
    index = {"_class_name": pipeline} | ({"boundary_ratio": 0.875} if "transformer_2" in parts else {})
    for name, part in parts.items():
        library = "stable_diffusion" if name == "safety_checker" else type(part).__module__.partition(".")[0]
        index[name] = [library, type(part).__name__]
        save_config = part.save_config if library == "diffusers" else part.config.save_pretrained
        save_config(folder / name)
    (folder / "model_index.json").write_text(json.dumps(index))
    return str(folder)

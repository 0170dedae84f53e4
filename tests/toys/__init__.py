"""Small, seeded, random-weight builds of the real diffusers classes. Nothing is downloaded."""

from __future__ import annotations

import hashlib
import importlib
import pkgutil
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
SPECIAL = ["<pad>", "<bos>", "<eos>"]
PAD, BOS, EOS = 256, 257, 258
VOCABULARY = 259


@cache
def cases() -> dict[str, Any]:
    """The kinds that this package's modules add, beside `BUILDERS`. See case.py."""
    modules = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
    return {kind: case for module in modules for kind, case in getattr(module, "CASES", {}).items()}


def pipeline(kind: str, **denoiser_config: Any) -> Any:
    """The same weights on every call. The global random state is left alone."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        pipe = (BUILDERS.get(kind) or cases()[kind].build)(denoiser_config)
    for component in pipe.components.values():
        if isinstance(component, torch.nn.Module):
            component.eval()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def save(kind: str, folder: str | Path, **denoiser_config: Any) -> Path:
    """Each toy is built once in a process. The folder gets a copy, which a test may change."""
    original = Path(_originals().name, hashlib.sha256(repr((kind, denoiser_config)).encode()).hexdigest())
    if not (original / "model_index.json").exists():  # it is written last
        pipeline(kind, **denoiser_config).save_pretrained(original)
    return Path(shutil.copytree(original, folder, dirs_exist_ok=True))


@cache
def _originals() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="rlserve-toys-")  # removed at exit


def add_lora(
    model: torch.nn.Module,
    *,
    rank: int = 4,
    alpha: float = 8,
    targets: list[str] | str | None = None,
    seed: int = 0,
    **lora_config: Any,
) -> PeftModel:
    """Wraps `model` in place. B isn't zero, so an adapter that isn't applied shows."""
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets or ATTENTION, **lora_config)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        wrapped = get_peft_model(model, config)
        for name, parameter in wrapped.named_parameters():
            if ".lora_B." in name:
                parameter.copy_(0.2 * torch.randn(parameter.shape))
    return wrapped.eval()


def _tokenizer(template: str, max_length: int, pad: str = "<pad>") -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet + SPECIAL)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(template, special_tokens=[("<bos>", BOS), ("<eos>", EOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, model_max_length=max_length, pad_token=pad, bos_token="<bos>", eos_token="<eos>"
    )


def _clip_tokenizer(pad: str = "<eos>") -> Any:
    return _tokenizer("<bos> $A <eos>", 77, pad)


def _clip(width: int, projected: bool = True) -> Any:
    config = transformers.CLIPTextConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        projection_dim=width,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        pad_token_id=PAD,
        bos_token_id=BOS,
        eos_token_id=EOS,
    )
    model = (transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel)(config)
    for name, parameter in model.named_parameters():
        # At their initial size, the positions and the last token drown the words.
        if name.endswith(("token_embedding.weight", "v_proj.weight", "out_proj.weight")):
            torch.nn.init.normal_(parameter, std=1.0 if "embedding" in name else 0.5)
    return model


def _t5() -> Any:
    config = transformers.T5Config(vocab_size=VOCABULARY, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config)


def _vae(**config: Any) -> Any:
    return diffusers.AutoencoderKL(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=2,
        mid_block_add_attention=False,
        sample_size=32,
        **config,
    )


def _sd3(overrides: dict[str, Any]) -> Any:
    config = {
        "sample_size": 16,
        "patch_size": 2,
        "in_channels": 4,
        "out_channels": 4,
        "num_layers": 2,
        "attention_head_dim": 8,
        "num_attention_heads": 4,
        "joint_attention_dim": 32,
        "pooled_projection_dim": 32,
        "pos_embed_max_size": 32,
        "qk_norm": "rms_norm",
    } | overrides
    config.setdefault("caption_projection_dim", config["attention_head_dim"] * config["num_attention_heads"])
    return diffusers.StableDiffusion3Pipeline(
        vae=_vae(scaling_factor=1.5, shift_factor=0.06, latent_channels=config["in_channels"]),
        text_encoder=_clip(16),
        text_encoder_2=_clip(16),
        text_encoder_3=_t5(),
        tokenizer=_clip_tokenizer(),
        tokenizer_2=_clip_tokenizer("<pad>"),  # as in the real model, the two pad differently
        tokenizer_3=_tokenizer("$A <eos>", 512),
        transformer=diffusers.SD3Transformer2DModel(**config),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )


def _unet(overrides: dict[str, Any]) -> Any:
    config = {
        "sample_size": 16,
        "block_out_channels": (16, 16),
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        "layers_per_block": 1,
        "norm_num_groups": 4,
    } | overrides
    # A random network predicts no noise, so under the usual betas every pixel would end at a limit.
    scheduler = diffusers.DDPMScheduler(beta_start=1e-5, beta_end=1e-3)
    return diffusers.DDPMPipeline(diffusers.UNet2DModel(**config), scheduler)


def _sharpen(transformer: Any) -> Any:
    """Random attention is an even average, in which neither a word nor an adapter on it shows."""
    for name, parameter in transformer.named_parameters():
        if name.endswith(("norm_q.weight", "norm_added_k.weight", "to_out.0.weight", "add_v_proj.weight")):
            parameter.data *= 3
    return transformer


def _flux_transformer() -> dict[str, Any]:
    return {
        "in_channels": 16,
        "num_layers": 1,
        "num_single_layers": 1,
        "attention_head_dim": 16,
        "num_attention_heads": 2,
        "joint_attention_dim": 32,
        "axes_dims_rope": (4, 6, 6),
    }


def _flux(overrides: dict[str, Any]) -> Any:
    config = _flux_transformer() | {"pooled_projection_dim": 16, "guidance_embeds": True} | overrides
    return diffusers.FluxPipeline(
        vae=_vae(scaling_factor=0.36, shift_factor=0.12),
        text_encoder=_clip(16, projected=False),
        text_encoder_2=_t5(),
        tokenizer=_clip_tokenizer(),
        tokenizer_2=_tokenizer("$A <eos>", 512),
        transformer=_sharpen(diffusers.FluxTransformer2DModel(**config)),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
    )


def _chroma(overrides: dict[str, Any]) -> Any:
    """A pipeline without a family."""
    config = _flux_transformer() | {"approximator_hidden_dim": 16, "approximator_layers": 1} | overrides
    return diffusers.ChromaPipeline(
        vae=_vae(scaling_factor=0.36, shift_factor=0.12),
        text_encoder=_t5(),
        tokenizer=_tokenizer("$A <eos>", 512),
        transformer=diffusers.ChromaTransformer2DModel(**config),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )


def _language_model() -> dict[str, Any]:
    return {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "initializer_range": 0.2,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }


def _qwen(overrides: dict[str, Any]) -> Any:
    config = {
        "in_channels": 16,
        "out_channels": 4,
        "num_layers": 2,
        "attention_head_dim": 16,
        "num_attention_heads": 2,
        "joint_attention_dim": 32,
        "axes_dims_rope": (4, 6, 6),
    } | overrides
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    encoder = transformers.Qwen2_5_VLConfig(
        text_config=_language_model() | {"rope_parameters": rope, "vocab_size": VOCABULARY + 2},
        vision_config={"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32},
    )
    vae = diffusers.AutoencoderKLQwenImage(
        base_dim=8,
        z_dim=4,
        dim_mult=[1, 1],
        num_res_blocks=1,
        temperal_downsample=[False],
        latents_mean=[0.1, -0.2, 0.3, 0.0],
        latents_std=[1.5, 2.0, 0.8, 1.1],
    )
    vae.decoder.conv_out.weight.data *= 3  # or its images are nearly grey
    return diffusers.QwenImagePipeline(
        vae=vae,
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(encoder),
        tokenizer=_qwen_tokenizer(),
        transformer=_sharpen(diffusers.QwenImageTransformer2DModel(**config)),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02
        ),
    )


def _qwen_tokenizer() -> Any:
    """As with the real one, the pipeline's template has 34 tokens before the prompt and few after it."""
    tokenizer = _tokenizer("$A", 2048)
    before = (
        "mage by detailing the color, shape, size, texture, quantity, text, spatial relationships of the objects "
        "and background:<|im_end|>\n<|im_start|>user\n"
    )
    tokenizer.add_tokens([before, "<|im_end|>\n<|im_start|>assistant\n"])
    return tokenizer


def _zimage(overrides: dict[str, Any]) -> Any:
    config = {
        "in_channels": 4,
        "dim": 32,
        "n_layers": 1,
        "n_refiner_layers": 1,
        "n_heads": 2,
        "n_kv_heads": 2,
        "cap_feat_dim": 32,
        "axes_dims": [4, 6, 6],
        "axes_lens": [1024, 256, 256],
    } | overrides
    tokenizer = _tokenizer("$A", 2048)
    tokenizer.chat_template = "{% for message in messages %}<bos>{{ message.content }}<eos>{% endfor %}"
    return diffusers.ZImagePipeline(
        vae=_vae(scaling_factor=0.36, shift_factor=0.12),
        text_encoder=transformers.Qwen3Model(transformers.Qwen3Config(head_dim=16, **_language_model())),
        tokenizer=tokenizer,
        transformer=diffusers.ZImageTransformer2DModel(**config),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )


def _conditional_unet(config: dict[str, Any]) -> Any:
    shape = {
        "sample_size": 16,
        "block_out_channels": (16, 16),
        "down_block_types": ("DownBlock2D", "DownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "layers_per_block": 1,
        "attention_head_dim": 2,
        "norm_num_groups": 4,
    }
    unet = diffusers.UNet2DConditionModel(**shape | config)
    for name, parameter in unet.named_parameters():
        if name.endswith(("attn2.to_k.weight", "attn2.to_v.weight")):
            parameter.data *= 3  # so that the prompt shows
    return unet


def _betas() -> dict[str, Any]:
    return {"beta_start": 0.0002, "beta_end": 0.003, "beta_schedule": "scaled_linear", "steps_offset": 1}


def _sd15(overrides: dict[str, Any]) -> Any:
    return diffusers.StableDiffusionPipeline(
        vae=_vae(),
        text_encoder=_clip(16, projected=False),
        tokenizer=_clip_tokenizer(),
        unet=_conditional_unet({"cross_attention_dim": 16} | overrides),
        scheduler=diffusers.PNDMScheduler(skip_prk_steps=True, set_alpha_to_one=False, **_betas()),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def _sdxl(overrides: dict[str, Any]) -> Any:
    config = {
        "cross_attention_dim": 32,
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 4,
        "projection_class_embeddings_input_dim": 6 * 4 + 16,
    } | overrides
    return diffusers.StableDiffusionXLPipeline(
        vae=_vae(scaling_factor=0.13),
        text_encoder=_clip(16, projected=False),
        text_encoder_2=_clip(16),
        tokenizer=_clip_tokenizer(),
        tokenizer_2=_clip_tokenizer("<pad>"),
        unet=_conditional_unet(config),
        scheduler=diffusers.EulerDiscreteScheduler(timestep_spacing="leading", **_betas()),
    )


BUILDERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "sd3": _sd3,
    "unet": _unet,
    "flux": _flux,
    "qwen": _qwen,
    "zimage": _zimage,
    "sd15": _sd15,
    "sdxl": _sdxl,
    "chroma": _chroma,
}

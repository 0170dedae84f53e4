"""Small, seeded, random-weight builds of the real diffusers classes. Nothing is downloaded."""

from __future__ import annotations

from collections.abc import Callable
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


def pipeline(kind: str, **denoiser_config: Any) -> Any:
    """The same weights on every call. The global random state is left alone."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        pipe = BUILDERS[kind](denoiser_config)
    for component in pipe.components.values():
        if isinstance(component, torch.nn.Module):
            component.eval()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def save(kind: str, folder: str | Path, **denoiser_config: Any) -> Path:
    pipeline(kind, **denoiser_config).save_pretrained(folder)
    return Path(folder)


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


BUILDERS: dict[str, Callable[[dict[str, Any]], Any]] = {"sd3": _sd3, "unet": _unet}

"""Random-weight SD3s of the sizes that the benchmarks use."""

import diffusers
import torch
from peft import LoraConfig, get_peft_model

from tests import toys

ATTENTION = [*toys.ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]
SMALL = {"num_layers": 6, "num_attention_heads": 4, "attention_head_dim": 64, "in_channels": 16, "out_channels": 16}
SMALL |= {"sample_size": 32}
MEDIUM = SMALL | {"num_layers": 24, "num_attention_heads": 24, "sample_size": 64, "pos_embed_max_size": 96}
MEDIUM |= {"dual_attention_layers": tuple(range(13))}
SHARE = 0.5 if torch.cuda.is_available() else 0  # of one GPU, for each of two replicas


def medium(device):
    """SD3.5-medium's transformer and VAE in bf16. Its text encoders have their real widths, and next to no depth."""

    def widened(encoder, **sizes):
        return type(encoder)(type(encoder.config)(**encoder.config.to_dict() | sizes)).eval()

    with torch.device(device):
        parts = toys.pipeline("sd3", **MEDIUM, joint_attention_dim=4096, pooled_projection_dim=2048).components
        for name, width in (("text_encoder", 768), ("text_encoder_2", 1280)):
            parts[name] = widened(parts[name], hidden_size=width, projection_dim=width)
        parts["text_encoder_3"] = widened(parts["text_encoder_3"], d_model=4096)
        parts["vae"] = diffusers.AutoencoderKL(
            block_out_channels=(128, 256, 512, 512),
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            layers_per_block=2,
            latent_channels=16,
            scaling_factor=1.5305,
            shift_factor=0.0609,
        ).eval()
    parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    pipe = diffusers.StableDiffusion3Pipeline(**parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(device, torch.bfloat16)


def with_lora(transformer, rank=32, fp32=False, targets=None):
    """On the joint attention, as Flow-GRPO has it. In the model's own dtype, unless `fp32`, which is PEFT's default."""
    torch.manual_seed(0)
    targets = targets or [f"attn.{name}" for name in ATTENTION]
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
    model = get_peft_model(transformer, config, autocast_adapter_dtype=fp32)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.5 / rank)
    return model.eval()


def nudge(model):
    """What an optimiser step means to a sync: other bytes."""
    with torch.no_grad():
        next(parameter for name, parameter in model.named_parameters() if "lora_B" in name).normal_(std=0.01)

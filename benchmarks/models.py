"""Random-weight SD3s of the sizes that the benchmarks use."""

import torch
from peft import LoraConfig, get_peft_model

from tests import toys

ATTENTION = [*toys.ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]
SMALL = {"num_layers": 6, "num_attention_heads": 4, "attention_head_dim": 64, "in_channels": 16, "out_channels": 16}
SMALL |= {"sample_size": 32}
MEDIUM = SMALL | {"num_layers": 24, "num_attention_heads": 24, "sample_size": 64, "pos_embed_max_size": 96}
MEDIUM |= {"dual_attention_layers": tuple(range(13))}


def with_lora(transformer, rank=32):
    """On the joint attention, as Flow-GRPO has it, in the model's own dtype."""
    torch.manual_seed(0)
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=[f"attn.{name}" for name in ATTENTION])
    model = get_peft_model(transformer, config, autocast_adapter_dtype=False)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.5 / rank)
    return model.eval()


def nudge(model):
    """What an optimiser step means to a sync: other bytes."""
    with torch.no_grad():
        next(parameter for name, parameter in model.named_parameters() if "lora_B" in name).normal_(std=0.01)

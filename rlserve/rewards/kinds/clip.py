"""`clip:MODEL`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, CLIPModel

# The top-level name is a placeholder that asks for torchvision, although the processors have PIL twins.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from rlserve.diffusion.models import loading_quietly
from rlserve.errors import ConfigError
from rlserve.rewards.inputs import Metadata, require_text, to_pil
from rlserve.rewards.pretrained import load_network


def load(argument: str, device: torch.device | str) -> ClipScore:
    return ClipScore(argument, processor=argument, divisor=30, device=device)


class ClipScore:
    """CLIP's logit for an image and its own prompt, over Flow-GRPO's `divisor`, which brings a good match near 1."""

    def __init__(self, model: str, processor: str, divisor: float, device: torch.device | str) -> None:
        network = load_network(CLIPModel, model, "whole CLIP model", dtype=torch.float32)
        with loading_quietly(processor):
            self.processor = AutoImageProcessor.from_pretrained(processor)
            self.tokenizer = AutoTokenizer.from_pretrained(processor)
        # Without its files, transformers makes a tokenizer that reads every word as unknown.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_tokens):
            raise ConfigError(f"{processor} has no tokenizer: save it beside the model", "reward")
        self.network = network.to(device).eval()
        self.divisor = divisor

    def to(self, device: torch.device | str) -> None:
        self.network.to(device)

    def __call__(self, images: Tensor, prompts: list[Any], metadata: Metadata) -> Tensor:
        require_text(prompts)
        device = self.network.device
        length = self.network.config.text_config.max_position_embeddings
        distinct = list(dict.fromkeys(prompts))  # a group's images share one prompt
        text = self.tokenizer(distinct, padding=True, truncation=True, max_length=length, return_tensors="pt")
        pixels = self.processor(images=to_pil(images), return_tensors="pt")["pixel_values"]
        logits = self.network(
            input_ids=text["input_ids"].to(device),
            attention_mask=text["attention_mask"].to(device),
            pixel_values=pixels.to(device),
        ).logits_per_image  # [images, distinct prompts]
        return logits[list(range(len(prompts))), [distinct.index(prompt) for prompt in prompts]] / self.divisor

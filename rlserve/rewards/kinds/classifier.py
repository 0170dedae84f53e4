"""`classifier:MODEL:LABEL`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForImageClassification

# The top-level name is a placeholder that asks for torchvision, although the processors have PIL twins.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from rlserve.diffusion.models import loading_quietly
from rlserve.errors import ConfigError
from rlserve.rewards.inputs import Metadata, to_pil
from rlserve.rewards.pretrained import load_network


def load(argument: str, device: torch.device | str) -> Classifier:
    model, _, label = argument.partition(":")
    return Classifier(model, label, device)


class Classifier:
    """The probability that a Hugging Face image classifier gives to one label, named or numbered."""

    def __init__(self, model: str, label: str, device: torch.device | str) -> None:
        with loading_quietly(model):
            self.processor = AutoImageProcessor.from_pretrained(model)
        network = load_network(AutoModelForImageClassification, model, "trained image classifier")
        self.network = network.to(device).eval()
        self.index = _label_index(label, network.config.id2label, model)

    def to(self, device: torch.device | str) -> None:
        self.network.to(device)

    def __call__(self, images: Tensor, prompts: list[Any], metadata: Metadata) -> Tensor:
        inputs = self.processor(images=to_pil(images), return_tensors="pt")
        logits = self.network(**inputs.to(self.network.device, self.network.dtype)).logits.float()
        independent = logits.shape[1] == 1 or self.network.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(dim=1))[:, self.index]


def _label_index(label: str, names: dict[int, str], model: str) -> int:
    wanted = label.strip().casefold()
    found = [i for i, name in names.items() if name.casefold() == wanted]
    # ImageNet's labels are lists of synonyms: "tabby, tabby cat".
    found = found or [i for i, name in names.items() if wanted in name.casefold().split(", ")]
    found = found or [i for i in names if str(i) == wanted]
    if len(found) == 1:
        return found[0]
    near = found or [i for i, name in names.items() if wanted in name.casefold()] or list(names)
    some = "; ".join(f"{i} = {names[i]}" for i in near[:8])
    raise ConfigError(f"{model} has {len(found) or 'no'} labels {label!r}. Give a name or a number: {some}", "reward")

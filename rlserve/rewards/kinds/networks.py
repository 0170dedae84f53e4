"""The rewards that run a transformers network: `clip:MODEL`, `pickscore` and `classifier:MODEL:LABEL`."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForImageClassification, AutoTokenizer, TokenizersBackend

# transformers' top-level name is a placeholder that asks for torchvision, although the processors also work with PIL.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from rlserve.diffusion.models import loading_quietly
from rlserve.errors import ConfigError
from rlserve.rewards.kinds import Metadata, require_text, to_pil
from rlserve.rewards.registry import parse_spec

_PICKSCORE_MODEL = "yuvalkirstain/PickScore_v1"
_PICKSCORE_PROCESSOR = "laion/CLIP-ViT-H-14-laion2B-s32B-b79K"
_PICKSCORE_VALUES = 986_109_441  # it is CLIP ViT-H/14


def network_bytes(spec: str) -> int:
    """The size in float32 of the network that a spec loads, from its config alone. It is 0 for any other reward."""
    kind, argument = parse_spec(spec, Path.cwd())
    if kind not in ("clip", "pickscore", "classifier"):
        return 0
    if not argument:
        return torch.float32.itemsize * _PICKSCORE_VALUES
    model = argument.partition(":")[0] if kind == "classifier" else argument
    auto: Any = AutoModelForImageClassification if kind == "classifier" else AutoModel
    with loading_quietly(model), torch.device("meta"):
        return torch.float32.itemsize * int(auto.from_config(AutoConfig.from_pretrained(model)).num_parameters())


class ClipScore(nn.Module):
    """CLIP's or SigLIP's logit for an image and its own prompt, divided by Flow-GRPO's `divisor`."""

    divisor = 30

    def __init__(self, model: str, device: torch.device | str, processor: str = "") -> None:
        super().__init__()
        processor = processor or model
        with loading_quietly(model):
            self.kind = AutoConfig.from_pretrained(model, trust_remote_code=False).model_type
        if self.kind not in ("clip", "siglip"):
            raise ConfigError(f"{model} has the model_type {self.kind}, and this reward takes clip or siglip", "reward")
        network = _load_network(AutoModel, model, "whole CLIP or SigLIP model", dtype=torch.float32)
        with loading_quietly(processor):
            self.processor = AutoImageProcessor.from_pretrained(processor)
            try:
                self.tokenizer = AutoTokenizer.from_pretrained(processor)
            except ImportError:  # SigLIP's own class needs SentencePiece, but its tokenizer.json doesn't
                self.tokenizer = TokenizersBackend.from_pretrained(processor)
        # Without its files, transformers makes a tokenizer that reads every word as unknown.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_tokens):
            raise ConfigError(f"{processor} has no tokenizer: save it beside the model", "reward")
        self.network = network.to(device).eval()

    def forward(self, images: Tensor, prompts: list[Any], metadata: Metadata) -> Tensor:
        require_text(prompts)
        device = self.network.device
        length = self.network.config.text_config.max_position_embeddings
        distinct = list(dict.fromkeys(prompts))  # a group's images share one prompt
        # SigLIP reads the last position, and was trained on lower-case prompts padded to full length, with no mask.
        siglip = self.kind == "siglip"
        texts, padding = ([prompt.lower() for prompt in distinct], "max_length") if siglip else (distinct, "longest")
        text = self.tokenizer(texts, padding=padding, truncation=True, max_length=length, return_tensors="pt")
        pixels = self.processor(images=to_pil(images), return_tensors="pt")["pixel_values"]
        logits = self.network(
            input_ids=text["input_ids"].to(device),
            attention_mask=None if siglip else text["attention_mask"].to(device),
            pixel_values=pixels.to(device),
        ).logits_per_image  # [images, distinct prompts]
        return logits[list(range(len(prompts))), [distinct.index(prompt) for prompt in prompts]] / self.divisor


class PickScore(ClipScore):
    """A CLIP model that was tuned on people's preferences."""

    divisor = 26

    def __init__(self, model: str, device: torch.device | str) -> None:
        super().__init__(model or _PICKSCORE_MODEL, device, model or _PICKSCORE_PROCESSOR)


class Classifier(nn.Module):
    """The probability that a Hugging Face image classifier gives to one label, named or numbered."""

    def __init__(self, argument: str, device: torch.device | str) -> None:
        super().__init__()
        model, _, label = argument.partition(":")
        with loading_quietly(model):
            self.processor = AutoImageProcessor.from_pretrained(model)
        network = _load_network(AutoModelForImageClassification, model, "trained image classifier")
        self.network = network.to(device).eval()
        self.index = _label_index(label, network.config.id2label, model)

    def forward(self, images: Tensor, prompts: list[Any], metadata: Metadata) -> Tensor:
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


def _load_network(cls: Any, model: str, what: str, **options: Any) -> Any:
    """Loads every tensor from safetensors, and calls no host but the Hub. `what` names the kind of model in errors."""
    # Without this, transformers asks a public service to convert a repository that has only pickled weights.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    with loading_quietly(model):
        try:
            network, report = cls.from_pretrained(model, use_safetensors=True, output_loading_info=True, **options)
        except OSError as error:
            if "model.safetensors" not in str(error) or "file named" not in str(error):
                raise
            raise ConfigError(
                f"{model} has no safetensors weights, and pickled ones can run code. If you trust it, load it with "
                "transformers, write it and its processor to a folder with save_pretrained, and name that folder",
                "reward",
            ) from None
    if missing := sorted(report["missing_keys"]):  # transformers fills these with random numbers
        raise ConfigError(f"{model} is no {what}: it lacks {missing[:3]}", "reward")
    # Such as a float8 folder's weight_scale. A layer that goes entirely unused, like a backbone's pooler, does no harm.
    used = network.state_dict()
    unused = sorted(key for key in report["unexpected_keys"] if f"{key.rpartition('.')[0]}.weight" in used)
    if unused:
        raise ConfigError(f"{model} stores tensors that its layers would ignore: {unused[:3]}", "reward")
    return network

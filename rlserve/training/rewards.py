"""Rewards, named by a string. Each maps uint8 images [N, 3, H, W] and their N prompts to N numbers."""

import functools
import importlib
import inspect
import io
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from rlserve.errors import ConfigError

Reward = Callable[[Tensor, list[Any]], Tensor]

CHANNELS = ("red", "green", "blue")
_CHOICES = "color:red (or green, blue), compressibility, classifier:MODEL:LABEL or module:function"


def load_reward(spec: str, device: torch.device | str = "cpu") -> Reward:
    """The reward gives finite values on the CPU, or raises. `device` is where a classifier runs."""
    kind, _, argument = spec.partition(":")
    function: Callable[..., Any]
    if spec == "compressibility":
        function = compressibility
    elif kind == "color" and argument in CHANNELS:
        function = functools.partial(color, channel=CHANNELS.index(argument))
    elif kind == "classifier" and all(parts := argument.partition(":")):
        function = Classifier(parts[0], parts[2], device)
    elif kind and argument and kind not in ("color", "classifier", "compressibility"):
        function = _imported(kind, argument)
    else:
        raise ConfigError(f"{spec!r} is no reward: use {_CHOICES}", "reward")
    return functools.partial(_checked, spec, function)


def color(images: Tensor, prompts: list[Any], channel: int) -> Tensor:
    """One channel's mean minus the mean of the other two, from -1 to 1."""
    means = images.float().mean(dim=(2, 3)) / 255
    return means[:, channel] - (means.sum(dim=1) - means[:, channel]) / 2


def compressibility(images: Tensor, prompts: list[Any]) -> Tensor:
    """Minus the size in kB as a JPEG of quality 95, as in DDPO."""
    sizes = []
    for picture in _pictures(images):
        picture.save(file := io.BytesIO(), "JPEG", quality=95)
        sizes.append(file.tell())
    return torch.tensor(sizes) / -1000


class Classifier:
    """The probability that a Hugging Face image classifier gives to one label, named or numbered."""

    def __init__(self, model: str, label: str, device: torch.device | str) -> None:
        from transformers import AutoModelForImageClassification

        # The top-level name is a placeholder that asks for torchvision, although the processors have PIL twins.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        from rlserve.diffusion.models import loading_quietly

        with loading_quietly(model):
            self.processor = AutoImageProcessor.from_pretrained(model)
            network, report = AutoModelForImageClassification.from_pretrained(
                model, use_safetensors=True, output_loading_info=True
            )
        if missing := sorted(report["missing_keys"]):  # a bare backbone would get a random head
            raise ConfigError(f"{model} is no trained image classifier: it lacks {missing[:3]}", "reward")
        self.network = network.to(device).eval()
        self.index = _label_index(label, network.config.id2label, model)

    def __call__(self, images: Tensor, prompts: list[Any]) -> Tensor:
        inputs = self.processor(images=_pictures(images), return_tensors="pt")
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


def _imported(module: str, name: str) -> Callable[..., Any]:
    # An installed command, unlike `python -m`, doesn't look in the current directory. It goes last, so that a stray
    # file there can't stand in for a library.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    try:
        function: Any = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except Exception as error:  # importing runs the user's code
        raise ConfigError(f"can't load the reward {module}:{name}: {type(error).__name__}: {error}", "reward") from None
    try:
        inspect.signature(function).bind("images", "prompts")
    except (TypeError, ValueError):
        raise ConfigError(f"the reward {module}:{name} must be a function of (images, prompts)", "reward") from None
    return function


def _checked(spec: str, function: Callable[..., Any], images: Tensor, prompts: list[Any]) -> Tensor:
    with torch.no_grad():
        result = function(images, prompts)
    expected = f"the reward {spec} must give one number for each of {len(images)} images"
    # Python's and NumPy's numbers stay double: advantages would magnify the error of rounding them.
    single = isinstance(result, Tensor) and result.is_floating_point() and result.dtype != torch.float64
    try:
        values = torch.as_tensor(result, dtype=torch.float32 if single else torch.float64, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError):
        raise ConfigError(f"{expected}, not a {type(result).__name__}", "reward") from None
    if values.shape not in ((len(images),), (len(images), 1)):
        raise ConfigError(f"{expected}, not the shape {list(values.shape)}", "reward")
    if not values.isfinite().all():
        raise ConfigError(f"the reward {spec} gave NaN or infinity", "reward")
    return values.reshape(-1)


def _pictures(images: Tensor) -> list[Image.Image]:
    return [Image.fromarray(pixels) for pixels in images.permute(0, 2, 3, 1).cpu().contiguous().numpy()]

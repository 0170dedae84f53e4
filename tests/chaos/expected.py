"""The weights that chaos publishes, and what diffusers with PEFT makes of any stack of them."""

import functools
import threading

import torch
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict

import rlserve
from tests import toys
from tests.service import Reference

OPTIONS = {"steps": 2, "max_sequence_length": 8}
# How many different weights each name goes through. `full` and `orphan` are full weights.
VARIANTS = {"chaos": 7, "style": 1, "full": 6, "orphan": 1}


@functools.cache
def lora(name, variant):
    """Large enough to travel through the object store."""
    return Reference(variant + (100 if name == "style" else 0), rank=256 + variant, alpha=300).model


@functools.cache
def full_weights(name, variant):
    """The variants have some tensors in common, and so some buckets. Most differ from the one before in few values."""
    if variant % 6:
        generator = torch.Generator().manual_seed(variant)
        weights = dict(full_weights(name, variant - 1))
        for key in list(weights)[len(weights) // 4 :]:
            changes = torch.rand(weights[key].shape, generator=generator) < (1 if variant == 3 else 0.04)
            weights[key] = weights[key] + changes * 0.1 * torch.randn(weights[key].shape, generator=generator)
        return weights
    weights = toys.pipeline("sd3").transformer.state_dict()
    generator = torch.Generator().manual_seed(variant + (100 if name == "orphan" else 0))
    for key in list(weights)[len(weights) // 4 :]:
        weights[key] = weights[key] + 0.05 * torch.randn(weights[key].shape, generator=generator)
    return weights


class Expected:
    """A `stack` here is a tuple of (name, variant)."""

    def __init__(self):
        self._lock = threading.Lock()
        self._reference = functools.cache(self._build)
        self._image = functools.cache(lambda stack, *args: self._reference(stack).image(*args, **OPTIONS))

    def _build(self, stack):
        reference = Reference()
        model = reference.pipeline.transformer
        adapters = []
        for name, variant in stack:  # full weights come first
            if name in ("full", "orphan"):
                model.load_state_dict(full_weights(name, variant))
            else:
                model.add_adapter(LoraConfig(r=256 + variant, lora_alpha=300, target_modules=toys.ATTENTION), name)
                set_peft_model_state_dict(model, _without_prefix(lora(name, variant)), name)
                adapters.append(name)
        if adapters:
            model.set_adapter(adapters)
        return reference

    def image(self, stack, prompt, seed):
        with self._lock:
            return self._image(stack, prompt, seed)

    def log_probs(self, stack, batch):
        with self._lock, torch.no_grad():
            return rlserve.score(self._reference(stack).pipeline.transformer, batch, 0).log_prob


def _without_prefix(model):
    return {key.removeprefix("base_model.model."): value for key, value in get_peft_model_state_dict(model).items()}

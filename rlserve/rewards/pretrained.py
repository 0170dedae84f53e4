"""Loads a reward's network with transformers: whole, from safetensors, and with no call to anything but the Hub."""

import os
from typing import Any

from rlserve.diffusion.models import loading_quietly
from rlserve.errors import ConfigError


def load_network(cls: Any, model: str, what: str, **options: Any) -> Any:
    """`what` names the kind of model, for errors."""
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
    # Such as a float8 folder's weight_scale. A whole layer that goes unused, like a backbone's pooler, does no harm.
    used = network.state_dict()
    unused = sorted(key for key in report["unexpected_keys"] if f"{key.rpartition('.')[0]}.weight" in used)
    if unused:
        raise ConfigError(f"{model} stores tensors that its layers would ignore: {unused[:3]}", "reward")
    return network

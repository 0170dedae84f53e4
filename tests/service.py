"""Helpers for tests of a running service. Expected images come from diffusers with PEFT."""

import base64
import io
import socket
import time

import numpy as np
import torch
from PIL import Image

from tests import toys

QUICK = {"steps": 3, "max_sequence_length": 16}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)
    return result


class Reference:
    """The toy SD3 pipeline, with a PEFT adapter unless `seed` is None."""

    def __init__(self, seed=None, **lora):
        self.pipeline = toys.pipeline("sd3")
        self.model = None if seed is None else toys.add_lora(self.pipeline.transformer, seed=seed, **lora)

    def image(self, prompt, seed, steps=3, max_sequence_length=16, scale=1.0, **options):
        return self.pipeline(
            prompt,
            num_inference_steps=steps,
            max_sequence_length=max_sequence_length,
            generator=torch.Generator().manual_seed(seed),
            joint_attention_kwargs={"scale": scale},
            **options,
        ).images[0]


def difference(one, other):
    """The largest difference of two images, in grey levels."""
    return int(np.abs(np.asarray(one, dtype=int) - np.asarray(other, dtype=int)).max())


def decoded(item):
    return Image.open(io.BytesIO(base64.b64decode(item["b64_json"])))

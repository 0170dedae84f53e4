"""How a toy joins the conformance suite: a module of this package has `CASES = {kind: Case(...)}`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image


def picture(seed, height=16, width=16):
    """An input image."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def call_pipeline(pipe, *, input_images=None, input_size=None, frames=None, **arguments):
    """One PIL image, or a list of frames. It gets a request's options, with `num_inference_steps` and `generator`."""
    if input_images is not None:
        [images] = input_images
        arguments["image"] = images[0] if len(images) == 1 else images
    if frames is not None:
        return pipe(num_frames=frames, output_type="pil", **arguments).frames[0]
    return pipe(**arguments).images[0]


@dataclass(frozen=True)
class Case:
    build: Callable[[dict[str, Any]], Any]  # the pipeline, given changes to its denoiser's config
    # A small request, beside steps=3, height=16, width=16 and max_sequence_length=48, which it may replace. None
    # leaves one out. Input images are one list for all prompts: `"input_images": [[picture(0)]]`.
    options: dict[str, Any] = field(default_factory=dict)
    guided: dict[str, Any] = field(default_factory=lambda: {"guidance_scale": 3.0})
    unguided: dict[str, Any] = field(default_factory=lambda: {"guidance_scale": 1.0})
    # A second valid value for settings, where the suite's own (such as 24 for a side) won't do. None: the model takes
    # the setting, but it changes nothing in this small request.
    others: dict[str, Any] = field(default_factory=dict)
    call: Callable[..., Any] = call_pipeline
    # (pipeline, text) to token ids as verl-omni sends them. None if the family takes text only.
    token_ids: Callable[[Any, str], Any] | None = None
    text_layers: str = r"(?!.*visual).*\.(q_proj|v_proj)"  # of the text encoder, for an adapter
    extras: bool = False  # needs torchvision
    in_ci: bool = True  # False for a near copy of another kind

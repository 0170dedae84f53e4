"""What each argument of a request should do to the result, and how to tell what it did."""

import numpy as np
import torch

from rlserve.errors import RLServeError
from rlserve.serving.http.openai import ImageBody
from tests.toys.case import picture

CHANGES, REFUSED = "changes", "refused"
SAMPLING = {
    "prompts": ("zebra", CHANGES),
    "negative_prompt": ("blur", CHANGES),
    "n": (1, CHANGES),
    "seed": (5, CHANGES),
    "seeds": ([7, 8], CHANGES),
    "steps": (3, CHANGES),
    "height": (16, CHANGES),
    "width": (16, CHANGES),
    "guidance_scale": (30, CHANGES),
    "true_cfg_scale": (3, REFUSED),  # SD3 has none
    "max_sequence_length": (2, CHANGES),
    "flow_shift": (100, CHANGES),  # two steps barely feel a small one
    # test_edits.py and test_video_route.py have models that take these five.
    "input_images": ([[picture(0)]], REFUSED),
    "input_size": ("keep", REFUSED),
    "frames": (5, REFUSED),
    "guidance_scale_2": (3, REFUSED),
    "vae_use_tiling": (True, REFUSED),
    "branches": ([2], CHANGES),
    "sigmas": ([0.9, 0.5], CHANGES),
    "integer_timesteps": (True, REFUSED),  # without sigmas
    "draft": (True, REFUSED),  # the window leaves one step; test_drafts.py has longer rollouts
    "latents": (torch.linspace(-2, 2, 4 * 16 * 16).view(1, 4, 16, 16), CHANGES),
    "sampler": ("cps", CHANGES),
    "noise_level": (0.2, CHANGES),
    "window": ([], CHANGES),
    "same_noise": (True, CHANGES),
    "noise_seeds": ([7, 8], CHANGES),
    "images": (False, CHANGES),
    "means": (True, CHANGES),
    "metadata": ([{"count": 2}], CHANGES),
    "rewards": (["absent"], REFUSED),  # this service has none; test_served_rewards.py has one that does
}
IMAGE_BODY = {
    **{name: SAMPLING[name] for name in SAMPLING.keys() & ImageBody.model_fields},
    "prompt": SAMPLING["prompts"],
    "num_inference_steps": SAMPLING["steps"],
    "size": ("16x32", CHANGES),
    "lora": (None, CHANGES),
    "model": ("absent", REFUSED),
    "extra_params": ({"flow_shift": 100}, CHANGES),
    "response_format": ("file", CHANGES),
    "output_format": ("jpeg", CHANGES),
    "generator_device": ("cuda", REFUSED),
    "quality": ("hd", REFUSED),
    "background": ("transparent", REFUSED),
    "stream": (True, REFUSED),
    "partial_images": (1, REFUSED),
}
BY_DESIGN = {
    "allow_unscored": "it only lifts a failure, which needs a reward that declines an image",
    "held_out": "it only chooses a curve on the live page",
    "user": "labels the caller for OpenAI",
    "safety_identifier": "labels the caller for OpenAI",
    "moderation": "there is no filter to relax",
    "return_stage_metrics": "a request has no stages to report on",
    "vae_use_slicing": "it only saves memory",
    "lora_int_id": "unloading goes by the name, as in vLLM",
    "partial": "it only lifts a refusal, which these whole adapters don't meet",
}


def same(one, other):
    """Equal but for rounding, which can move a pixel by one grey level."""
    if isinstance(one, list):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        tolerance = 1 if one.dtype == np.uint8 else 1e-3
        return one.shape == other.shape and np.allclose(one, other, rtol=0, atol=tolerance)
    return type(one) is type(other) and one == other


def outcome(field, usual, attempt):
    try:
        return "ignored" if same(attempt(), usual) else CHANGES
    except RLServeError as error:
        about_it = error.param == field or field in error.message
        return REFUSED if about_it and error.status in (400, 404, 409, 410) else repr(error)

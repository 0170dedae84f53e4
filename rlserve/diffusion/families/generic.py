"""Plain images from a text-to-image pipeline that has no family, through the pipeline's own call."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlserve.diffusion.families import common
from rlserve.diffusion.families.base import Family
from rlserve.diffusion.settings import Inputs, Profile, Settings
from rlserve.errors import InvalidRequestError, SampleError

NEEDED = {"prompt", "height", "width", "num_inference_steps", "generator", "output_type"}
# Arguments that only a pipeline for video, or one that starts from an image, has.
OTHER_TASKS = {
    "num_frames",
    "frames",
    "video_length",
    "control_video",
    "strength",
    "mask_image",
    "control_image",
    "controlnet_conditioning_scale",
    "gligen_phrases",
}
# `image=None` doesn't tell whether a pipeline can do without one: Qwen-Image-Edit can't. These can.
IMAGE_IS_OPTIONAL = {
    "BriaFibo2Pipeline",
    "BriaFiboEditPipeline",
    "DreamLiteMobilePipeline",
    "DreamLitePipeline",
    "Flux2KleinKVPipeline",
    "GlmImagePipeline",
    "JoyImageEditPipeline",
    "JoyImageEditPlusPipeline",
    "ZImageOmniPipeline",
}
OTHER_OUTPUTS = {"StableDiffusionLDM3DPipeline"}  # they return no `images`
OPTIONAL = ("guidance_scale", "true_cfg_scale", "max_sequence_length")


class GenericPipeline:
    """Takes a family's place. It has a profile and makes images, but can't take single steps."""

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline

    @staticmethod
    def suits(pipeline_class: Any) -> bool:
        """Whether the pipeline makes an image from a prompt alone."""
        _, *parameters = inspect.signature(pipeline_class.__call__).parameters.values()
        names = {each.name for each in parameters}
        required = {
            each.name for each in parameters if each.default is each.empty and each.kind == each.POSITIONAL_OR_KEYWORD
        }
        if names & {"image", "images"} and pipeline_class.__name__ not in IMAGE_IS_OPTIONAL:
            return False
        return required <= NEEDED <= names and not names & OTHER_TASKS and pipeline_class.__name__ not in OTHER_OUTPUTS

    denoiser: Any = Family.denoiser
    truncates: Any = Family.truncates

    def profile(self) -> Profile:
        pipe = self.pipeline
        factor = getattr(pipe, "vae_scale_factor", 1)
        # A pipeline whose signature has no size works it out in its body, nearly always in this way.
        sample_size = getattr(pipe, "default_sample_size", None) or self.denoiser.config.get("sample_size")
        size = common.sides(sample_size, factor) if sample_size else common.sides(1024)
        if hasattr(pipe, "get_default_resolution"):  # PRX, whose sample size is in pixels
            size = common.sides(pipe.get_default_resolution())
        return Profile(
            family=type(pipe).__name__,
            schedule=None,
            defaults={"steps": 50} | size | common.call_defaults(pipe, "height", "width", *OPTIONAL),
            negatives="negative_prompt" in inspect.signature(pipe.__call__).parameters,
            size_multiple=factor,
        )

    def generate(self, inputs: Inputs, settings: Settings, generator: torch.Generator) -> Tensor:
        """One image, as uint8 [3, H, W]."""
        name = type(self.pipeline).__name__
        prompt, negative = inputs.prompt, inputs.negative_prompt
        if not isinstance(prompt, str) or not isinstance(negative, str | None):
            raise InvalidRequestError(f"{name} takes prompts as text: token ids need a family.", "prompts")
        if negative is None and (settings.true_cfg_scale or 0) > 1:
            negative = ""  # or the pipeline would not guide
        options = {key: getattr(settings, key) for key in OPTIONAL} | {"negative_prompt": negative}
        try:
            output = self.pipeline(
                prompt=prompt,
                height=settings.height,
                width=settings.width,
                num_inference_steps=settings.steps,
                generator=generator,
                output_type="np",
                **{key: value for key, value in options.items() if value is not None},
            )
        except ValueError as error:  # how a pipeline's `check_inputs` refuses
            raise InvalidRequestError(f"{name} refused the request: {error}") from error
        image = torch.from_numpy(np.asarray(output.images[0], dtype=np.float32)).permute(2, 0, 1)
        if image.shape[1:] != (settings.height, settings.width):
            raise InvalidRequestError(
                f"{name} can't make {settings.width}x{settings.height}: it made {image.shape[2]}x{image.shape[1]}.",
                "size",
            )
        if not image.isfinite().all():
            raise SampleError(f"{name} made an image that holds NaN.")
        return (image * 255).round().to(torch.uint8).contiguous()

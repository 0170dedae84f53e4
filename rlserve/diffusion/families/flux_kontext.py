"""FLUX.1 Kontext: FLUX.1 with one input image, or with none.

Its pipeline scales the output to `max_area` even when given a size. Here the size asked for is the size made.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from rlserve.diffusion.families import common, image_tokens
from rlserve.diffusion.families.base import Conditioning, Encode
from rlserve.diffusion.families.flux import Flux
from rlserve.diffusion.settings import Profile, Prompt, Sampling, Settings
from rlserve.errors import InvalidRequestError


class FluxKontext(Flux):
    def profile(self) -> Profile:
        profile = super().profile()
        # The pipeline's default output is a square of its `max_area`, whatever the input image.
        defaults = profile.defaults | {"height": 1024, "width": 1024, "input_size": "auto"}
        return replace(profile, defaults=defaults, max_input_images=1)

    @staticmethod
    def size_for(images: Sequence[tuple[int, int]], sampling: Sampling, profile: Profile) -> tuple[int, int]:
        [(height, width)] = images
        if sampling.input_size == "keep":
            image_tokens.check_kept(height, width, profile.size_multiple)
        elif min(height, width) < profile.size_multiple:  # the pipeline rounds down before it takes the aspect ratio
            raise InvalidRequestError(
                f"an input image is {width}x{height}; its sides must be at least {profile.size_multiple}",
                "input_images",
            )
        return sampling.height, sampling.width

    def condition_on_images(
        self, prompt: Prompt, negative: Prompt | None, images: Sequence[Image], settings: Settings, encode: Encode
    ) -> Conditioning:
        pipe, [image] = self.pipeline, images
        height, width = pipe.image_processor.get_default_height_width(image)
        if settings.input_size == "auto":
            height, width = _trained_size(width / height)
        pixels = pipe.image_processor.preprocess(image, height, width).to(pipe.vae.device, pipe.vae.dtype)
        latents = pipe._encode_vae_image(pixels, generator=None)
        return self.condition(prompt, negative, settings, encode) | image_tokens.as_conditioning(latents)

    def noise(self, settings: Settings, generator: torch.Generator, dtype: torch.dtype) -> Tensor:
        return image_tokens.output_noise(self.pipeline, settings, generator, dtype)

    def scheduler(self, settings: Settings) -> Any:
        return common.shifted_by_size(self.pipeline.scheduler, settings, sigmas=common.even_sigmas(settings))


def _trained_size(ratio: float) -> tuple[int, int]:
    """The height and width that the model was trained on whose width / height is nearest to `ratio`."""
    from diffusers.pipelines.flux import pipeline_flux_kontext  # here, since the ingress imports this module

    sizes = pipeline_flux_kontext.PREFERRED_KONTEXT_RESOLUTIONS
    _, width, height = min((abs(ratio - width / height), width, height) for width, height in sizes)
    return height, width

"""FLUX.1 and Kontext. `guidance_scale` is an input of the distilled model; real guidance is `true_cfg_scale`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from rlserve.diffusion.families import common, image_tokens
from rlserve.diffusion.families.base import Conditioning, Encode, Family, Forward, Rows, as_negative
from rlserve.diffusion.families.image_tokens import position_ids
from rlserve.diffusion.families.tokens import with_prompt
from rlserve.diffusion.settings import Profile, Prompt, Sampling, Settings


class Flux(Family):
    guided_above = None
    guidance_layout = "two_passes"

    def profile(self) -> Profile:
        pipe, config = self.pipeline, self.denoiser.config
        patch = pipe.vae_scale_factor * 2
        embedded = ["guidance_scale"] if config.guidance_embeds else []  # schnell ignores it
        defaults = common.sides(pipe.default_sample_size, pipe.vae_scale_factor)
        defaults |= common.call_defaults(pipe, "true_cfg_scale", "max_sequence_length", *embedded)
        values = config.in_channels / patch**2
        return common.flow_profile(pipe, defaults, patch, max_sequence_length=512, values_per_pixel=values)

    def encode(self, prompt: Prompt, max_sequence_length: int | None) -> Conditioning:
        pipe, text = with_prompt(self.pipeline, prompt, tokenizer="clip", tokenizer_2="t5")
        embeds, pooled, _ = pipe.encode_prompt(text, max_sequence_length=max_sequence_length)
        return {"prompt_embeds": embeds[0], "pooled_prompt_embeds": pooled[0]}

    def condition(self, prompt: Prompt, negative: Prompt | None, settings: Settings, encode: Encode) -> Conditioning:
        if (settings.true_cfg_scale or 0) <= 1:
            return dict(encode(prompt))
        return encode(prompt) | as_negative(encode("" if negative is None else negative))

    def noise(self, settings: Settings, generator: torch.Generator, dtype: torch.dtype) -> Tensor:
        rows, columns = common.patch_grid(settings)
        shape = 1, self.denoiser.config.in_channels // 4, 2 * rows, 2 * columns
        return image_tokens.pack(torch.randn(shape, generator=generator, dtype=dtype)).contiguous()

    def scheduler(self, settings: Settings) -> Any:
        if self.pipeline.scheduler.config.get("use_flow_sigmas"):
            return common.shifted_by_size(self.pipeline.scheduler, settings, num_inference_steps=settings.steps)
        return common.shifted_by_size(self.pipeline.scheduler, settings)

    @staticmethod
    def make_forward(model: Any, x: Tensor, timesteps: Tensor, conditioning: Rows, settings: Settings) -> Forward:
        call, grids = image_tokens.bind(model, x, timesteps, conditioning, settings)  # x is [B, tokens, channels]
        image_ids = torch.cat([position_ids(index, grid, x.device) for index, grid in enumerate(grids)]).to(x)
        guidance = None
        if settings.guidance_scale is not None:
            guidance = x.new_full([len(x)], settings.guidance_scale, dtype=torch.float32)

        def forward(rows: Rows) -> Tensor:
            embeds = common.stack(rows, "prompt_embeds", x)
            return call(
                guidance=guidance,
                encoder_hidden_states=embeds,
                pooled_projections=common.stack(rows, "pooled_prompt_embeds", x),
                txt_ids=x.new_zeros(embeds.shape[1], 3),
                img_ids=image_ids,
            )

        return forward

    @staticmethod
    def combine(positive: Tensor, negative: Tensor, timesteps: Tensor, settings: Settings) -> Tensor:
        assert settings.true_cfg_scale is not None
        return negative + settings.true_cfg_scale * (positive - negative)

    def decode(self, latents: Tensor, settings: Settings) -> Tensor:
        pipe = self.pipeline
        latents = pipe._unpack_latents(latents, settings.height, settings.width, pipe.vae_scale_factor)
        return common.to_uint8(common.vae_decode(pipe.vae, latents))


class FluxKontext(Flux):
    """FLUX.1 with one input image, or with none.

    Its pipeline scales the output to `max_area` even when given a size. Here the size asked for is the size made.
    """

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
            raise image_tokens.wrong_size(height, width, f"its sides must be at least {profile.size_multiple}")
        return sampling.height, sampling.width

    def condition_on_images(
        self, prompt: Prompt, negative: Prompt | None, images: Sequence[Image], settings: Settings, encode: Encode
    ) -> Conditioning:
        from diffusers.pipelines.flux import pipeline_flux_kontext  # here, since the ingress imports this module

        pipe, [image] = self.pipeline, images
        height, width = pipe.image_processor.get_default_height_width(image)
        if settings.input_size == "auto":  # of the sizes that the model was trained on, the nearest in aspect ratio
            ratio, trained = width / height, pipeline_flux_kontext.PREFERRED_KONTEXT_RESOLUTIONS
            _, width, height = min((abs(ratio - w / h), w, h) for w, h in trained)
        pixels = pipe.image_processor.preprocess(image, height, width).to(pipe.vae.device, pipe.vae.dtype)
        latents = pipe._encode_vae_image(pixels, generator=None)
        return self.condition(prompt, negative, settings, encode) | image_tokens.as_conditioning(latents)

    def scheduler(self, settings: Settings) -> Any:
        return common.shifted_by_size(self.pipeline.scheduler, settings)

"""Stable Diffusion 1.5 and 2, with epsilon or v prediction, and Stable Diffusion XL."""

from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from rlserve.devices import upload
from rlserve.diffusion.families import common
from rlserve.diffusion.families.base import Conditioning, Encode, Family, Forward, Rows, as_negative
from rlserve.diffusion.families.tokens import with_prompt
from rlserve.diffusion.settings import Profile, Prompt, Settings


class SD(Family):
    step_options = MappingProxyType({"eta": 0.0})  # the pipeline's default, where TCD's own is 0.3

    def profile(self) -> Profile:
        pipe, config = self.pipeline, self.denoiser.config
        return Profile(
            family=type(pipe).__name__,
            schedule=common.ddim_schedule(pipe.scheduler),
            defaults=common.sides(config.sample_size, pipe.vae_scale_factor)
            | common.call_defaults(pipe, "guidance_scale"),
            negatives=config.time_cond_proj_dim is None,
            size_multiple=max(8, pipe.vae_scale_factor),
            max_steps=common.max_steps(pipe.scheduler),
            values_per_pixel=config.in_channels / pipe.vae_scale_factor**2,
        )

    def encode(self, prompt: Prompt, max_sequence_length: int | None) -> Conditioning:
        pipe, text = with_prompt(self.pipeline, prompt, tokenizer="clip")
        return {"prompt_embeds": pipe.encode_prompt(text, pipe.text_encoder.device, 1, False)[0][0]}

    def condition(self, prompt: Prompt, negative: Prompt | None, settings: Settings, encode: Encode) -> Conditioning:
        width = self.denoiser.config.time_cond_proj_dim
        if width is None:
            return super().condition(prompt, negative, settings, encode)
        # A UNet distilled by LCM takes the guidance scale as an input.
        scale = torch.tensor([(settings.guidance_scale or 0) - 1])
        return encode(prompt) | {"timestep_cond": self.pipeline.get_guidance_scale_embedding(scale, width)[0]}

    @staticmethod
    def make_forward(model: Any, x: Tensor, timesteps: Tensor, conditioning: Rows, settings: Settings) -> Forward:
        return partial(_call_unet, model, x, timesteps)

    def decode(self, latents: Tensor, settings: Settings) -> Tensor:
        pipe, vae = self.pipeline, self.pipeline.vae
        pixels = vae.decode(latents.to(vae.device, vae.dtype) / vae.config.scaling_factor, return_dict=False)[0]
        images = common.to_uint8(pixels)
        # Plain images only. A reward must see what was sampled: black is the best image there is for
        # compressibility, so a checked rollout would teach the policy to trip the checker.
        if settings.sampler is None and pipe.safety_checker is not None:
            _, flagged = pipe.run_safety_checker(pixels, vae.device, vae.dtype)
            images[torch.tensor(flagged)] = 0
        return images


class SDXL(SD):
    """It has a second text encoder, and takes the image's size as an input."""

    def __init__(self, pipeline: Any) -> None:
        super().__init__(pipeline)
        if pipeline.vae.dtype == torch.float16 and pipeline.vae.config.force_upcast:
            torch.nn.Module.float(pipeline.vae)  # it overflows in fp16; the pipeline casts it for each image

    def encode(self, prompt: Prompt, max_sequence_length: int | None) -> Conditioning:
        pipe, text = with_prompt(self.pipeline, prompt, tokenizer="clip", tokenizer_2="clip_2")
        embeds, _, pooled, _ = pipe.encode_prompt(text, do_classifier_free_guidance=False)
        return {"prompt_embeds": embeds[0], "pooled_prompt_embeds": pooled[0]}

    def condition(self, prompt: Prompt, negative: Prompt | None, settings: Settings, encode: Encode) -> Conditioning:
        conditioning = super().condition(prompt, negative, settings, encode)
        # No negative prompt means zeros, which "" doesn't encode to.
        zeros = negative is None and self.pipeline.config.force_zeros_for_empty_prompt
        if zeros and "negative_prompt_embeds" in conditioning:
            conditioning |= as_negative({key: torch.zeros_like(value) for key, value in encode(prompt).items()})
        return conditioning

    def scheduler(self, settings: Settings) -> Any:
        return common.from_first_step(super().scheduler(settings))

    @staticmethod
    def make_forward(model: Any, x: Tensor, timesteps: Tensor, conditioning: Rows, settings: Settings) -> Forward:
        size = [settings.height, settings.width]
        time_ids = upload(torch.tensor([*size, 0, 0, *size]), x.device)  # original size, crop corner, target size

        def forward(rows: Rows) -> Tensor:
            added = {
                "text_embeds": common.stack(rows, "pooled_prompt_embeds", x),
                "time_ids": time_ids.to(x).repeat(len(x), 1),
            }
            return _call_unet(model, x, timesteps, rows, added_cond_kwargs=added)

        return forward

    def decode(self, latents: Tensor, settings: Settings) -> Tensor:
        vae, config = self.pipeline.vae, self.pipeline.vae.config
        latents = latents.to(vae.device, vae.dtype)
        if config.get("latents_mean") is None or config.get("latents_std") is None:
            latents = latents / config.scaling_factor
        else:
            mean, std = latents.new_tensor([config.latents_mean, config.latents_std])[..., None, None]
            latents = latents * std / config.scaling_factor + mean
        pixels = vae.decode(latents, return_dict=False)[0]
        if settings.sampler is None and self.pipeline.watermark is not None:
            pixels = self.pipeline.watermark.apply_watermark(common.finite(pixels))  # it would hide NaN
        return common.to_uint8(pixels)


def _call_unet(model: Any, x: Tensor, t: Tensor, rows: Rows, **inputs: Any) -> Tensor:
    if "timestep_cond" in rows[0]:
        inputs["timestep_cond"] = common.stack(rows, "timestep_cond", x)
    return model(x, t, encoder_hidden_states=common.stack(rows, "prompt_embeds", x), return_dict=False, **inputs)[0]

"""Stable Diffusion XL: Stable Diffusion with a second text encoder, and the image's size as an input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlserve.devices import upload
from rlserve.diffusion.families import common
from rlserve.diffusion.families.base import Conditioning, Encode, as_negative
from rlserve.diffusion.families.sd import SD, call_unet
from rlserve.diffusion.families.tokens import with_prompt
from rlserve.diffusion.settings import Prompt, Settings


class SDXL(SD):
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
    def predict(
        model: Any, latents: Tensor, timesteps: Tensor, conditioning: Sequence[Conditioning], settings: Settings
    ) -> Tensor:
        size = [settings.height, settings.width]
        time_ids = upload(torch.tensor([*size, 0, 0, *size]), latents.device)  # original size, crop corner, target size

        def forward(x: Tensor, t: Tensor, rows: Sequence[Conditioning]) -> Tensor:
            added = {
                "text_embeds": common.stack(rows, "pooled_prompt_embeds", x),
                "time_ids": time_ids.to(x).repeat(len(x), 1),
            }
            return call_unet(model, x, t, rows, added_cond_kwargs=added)

        return common.guided(forward, latents, timesteps, conditioning, settings)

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

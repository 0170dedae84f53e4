"""FLUX.1. `guidance_scale` is an input of the distilled model; real guidance is `true_cfg_scale`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlserve.diffusion.families import common, image_tokens
from rlserve.diffusion.families.base import Conditioning, Encode, Family, as_negative
from rlserve.diffusion.families.image_tokens import position_ids
from rlserve.diffusion.families.tokens import with_prompt
from rlserve.diffusion.settings import Profile, Prompt, Settings


class Flux(Family):
    guided_above = None

    def profile(self) -> Profile:
        pipe, config = self.pipeline, self.denoiser.config
        patch = pipe.vae_scale_factor * 2
        embedded = ["guidance_scale"] if config.guidance_embeds else []  # schnell ignores it
        return Profile(
            family=type(pipe).__name__,
            schedule=common.flow_schedule(pipe.scheduler),
            defaults=common.sides(pipe.default_sample_size, pipe.vae_scale_factor)
            | common.call_defaults(pipe, "true_cfg_scale", "max_sequence_length", *embedded)
            | common.shift_default(pipe.scheduler),
            size_multiple=patch,
            max_sequence_length=512,
            values_per_pixel=config.in_channels / patch**2,
            constants={"patch": patch},
        )

    def encode(self, prompt: Prompt, max_sequence_length: int | None) -> Conditioning:
        pipe, text = with_prompt(self.pipeline, prompt, tokenizer="clip", tokenizer_2="t5")
        embeds, pooled, _ = pipe.encode_prompt(text, max_sequence_length=max_sequence_length)
        return {"prompt_embeds": embeds[0], "pooled_prompt_embeds": pooled[0]}

    def condition(self, prompt: Prompt, negative: Prompt | None, settings: Settings, encode: Encode) -> Conditioning:
        if (settings.true_cfg_scale or 0) <= 1:
            return dict(encode(prompt))
        return encode(prompt) | as_negative(encode("" if negative is None else negative))

    def noise(self, settings: Settings, generator: torch.Generator, dtype: torch.dtype) -> Tensor:
        channels = self.denoiser.config.in_channels // 4
        return common.prepare_latents(self.pipeline, channels, settings, generator, dtype)[0]

    def scheduler(self, settings: Settings) -> Any:
        if self.pipeline.scheduler.config.get("use_flow_sigmas"):
            return common.shifted_by_size(self.pipeline.scheduler, settings, num_inference_steps=settings.steps)
        return common.shifted_by_size(self.pipeline.scheduler, settings, sigmas=common.even_sigmas(settings))

    @staticmethod
    def predict(
        model: Any, latents: Tensor, timesteps: Tensor, conditioning: Sequence[Conditioning], settings: Settings
    ) -> Tensor:
        x = common.as_input(latents, settings)  # packed: [B, tokens, channels]
        t = timesteps.to(x) / 1000  # rounded to the model's dtype before the division, as in the pipeline
        tokens, grids = image_tokens.append(x, conditioning, settings)
        image_ids = torch.cat([position_ids(index, grid, x.device) for index, grid in enumerate(grids)]).to(x)
        guidance = None
        if settings.guidance_scale is not None:
            guidance = x.new_full([len(x)], settings.guidance_scale, dtype=torch.float32)

        def forward(rows: Sequence[Conditioning]) -> Tensor:
            embeds = common.stack(rows, "prompt_embeds", x)
            return model(
                hidden_states=tokens,
                timestep=t,
                guidance=guidance,
                encoder_hidden_states=embeds,
                pooled_projections=common.stack(rows, "pooled_prompt_embeds", x),
                txt_ids=x.new_zeros(embeds.shape[1], 3),
                img_ids=image_ids,
                return_dict=False,
            )[0][:, : x.shape[1]]

        return common.true_guided(forward, conditioning, settings)[0]

    def decode(self, latents: Tensor, settings: Settings) -> Tensor:
        pipe = self.pipeline
        latents = pipe._unpack_latents(latents, settings.height, settings.width, pipe.vae_scale_factor)
        return common.to_uint8(common.vae_decode(pipe.vae, latents))

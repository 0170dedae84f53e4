"""Stable Diffusion 3 and 3.5."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rlserve.diffusion.families import common
from rlserve.diffusion.families.base import Conditioning, Family, Forward, Rows
from rlserve.diffusion.families.tokens import exceeds, with_prompt
from rlserve.diffusion.settings import Profile, Prompt, Sampling, Settings


class SD3(Family):
    def profile(self) -> Profile:
        pipe, config = self.pipeline, self.denoiser.config
        patch = pipe.vae_scale_factor * config.patch_size
        size = common.sides(pipe.default_sample_size, pipe.vae_scale_factor)
        return common.flow_profile(
            pipe,
            size | common.call_defaults(pipe, "guidance_scale", "max_sequence_length"),
            patch,
            max_side=config.pos_embed_max_size and config.pos_embed_max_size * patch,
            max_sequence_length=512,
            values_per_pixel=config.in_channels / pipe.vae_scale_factor**2,
        )

    def encode(self, prompt: Prompt, max_sequence_length: int | None) -> Conditioning:
        pipe, text = with_prompt(self.pipeline, prompt, tokenizer="clip", tokenizer_2="clip_2", tokenizer_3="t5")
        # T5's padding isn't masked, so it is part of the prompt. Without T5 it is zeros of the same length.
        embeds, _, pooled, _ = pipe.encode_prompt(
            text, None, None, do_classifier_free_guidance=False, max_sequence_length=max_sequence_length
        )
        return {"prompt_embeds": embeds[0], "pooled_prompt_embeds": pooled[0]}

    def truncates(self, prompt: Prompt, sampling: Sampling, images: Sequence[tuple[int, int]] = ()) -> bool:
        has_t5 = self.pipeline.tokenizer_3 is not None
        return exceeds(self.pipeline, prompt, sampling.max_sequence_length if has_t5 else None)

    def scheduler(self, settings: Settings) -> Any:
        scheduler = common.flow_scheduler(self.pipeline.scheduler, settings)
        if scheduler.config.get("use_dynamic_shifting"):
            rows, columns = common.patch_grid(settings)
            scheduler.set_timesteps(settings.steps, mu=common.resolution_shift(scheduler, rows * columns, 1.16))
        else:
            scheduler.set_timesteps(settings.steps)
        return common.unscaled(scheduler, settings)

    @staticmethod
    def make_forward(model: Any, x: Tensor, timesteps: Tensor, conditioning: Rows, settings: Settings) -> Forward:
        return lambda rows: model(
            hidden_states=x,
            timestep=timesteps,
            encoder_hidden_states=common.stack(rows, "prompt_embeds", x),
            pooled_projections=common.stack(rows, "pooled_prompt_embeds", x),
            return_dict=False,
        )[0]

    def decode(self, latents: Tensor, settings: Settings) -> Tensor:
        return common.to_uint8(common.vae_decode(self.pipeline.vae, latents))

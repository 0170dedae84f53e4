"""Qwen-Image. It has FLUX.1's packed latents and `true_cfg_scale`, with prompts of any length and a video VAE."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlserve.diffusion.families import common, image_tokens
from rlserve.diffusion.families.base import Conditioning, Forward, Rows
from rlserve.diffusion.families.flux import Flux
from rlserve.diffusion.families.tokens import with_prompt
from rlserve.diffusion.settings import Profile, Prompt, Settings
from rlserve.errors import ConfigError, InvalidRequestError


class QwenImage(Flux):
    def profile(self) -> Profile:
        if self.denoiser.config.guidance_embeds:
            raise ConfigError("diffusers has no guidance embedding for Qwen-Image, which this model needs.", "model")
        return replace(super().profile(), max_sequence_length=self.pipeline.tokenizer_max_length)

    def encode(self, prompt: Prompt, max_sequence_length: int | None) -> Conditioning:
        pipe, text = self._with_prompt(prompt)
        return embeddings_of(pipe.encode_prompt(text, max_sequence_length=max_sequence_length)[0][0])

    def _with_prompt(self, prompt: Prompt) -> tuple[Any, str]:
        pipe, text = with_prompt(self.pipeline, prompt, tokenizer="text")
        dropped = pipe.prompt_template_encode_start_idx
        if not isinstance(prompt, str) and len(pipe.tokenizer.ids) <= dropped:
            raise InvalidRequestError(
                f"Token ids for Qwen-Image must include its chat template, whose first {dropped} tokens are dropped.",
                "prompts",
            )
        return pipe, text

    def scheduler(self, settings: Settings) -> Any:
        return common.shifted_by_size(self.pipeline.scheduler, settings)

    @staticmethod
    def make_forward(model: Any, x: Tensor, timesteps: Tensor, conditioning: Rows, settings: Settings) -> Forward:
        call, grids = image_tokens.bind(model, x, timesteps, conditioning, settings)

        def forward(rows: Rows) -> Tensor:
            embeds = [row["prompt_embeds"] for row in rows]
            mask = None  # as for one prompt in the pipeline: even a mask of ones changes the attention kernel
            if len({len(one) for one in embeds}) > 1:
                mask = pad_sequence([row["prompt_embeds_mask"] for row in rows], batch_first=True).to(x.device)
            return call(
                encoder_hidden_states=pad_sequence(embeds, batch_first=True).to(x),
                encoder_hidden_states_mask=mask,
                img_shapes=[[(1, *grid) for grid in grids]] * len(x),
            )

        return forward

    @staticmethod
    def combine(positive: Tensor, negative: Tensor, timesteps: Tensor, settings: Settings) -> Tensor:
        """Each token of the guided prediction is scaled back to the norm that it has without guidance."""
        guided = Flux.combine(positive, negative, timesteps, settings)
        return guided * (positive.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True))

    def decode(self, latents: Tensor, settings: Settings) -> Tensor:
        pipe, vae = self.pipeline, self.pipeline.vae
        latents = pipe._unpack_latents(latents, settings.height, settings.width, pipe.vae_scale_factor)
        video = vae.decode(common.unnormalised(vae, latents), return_dict=False)[0]  # of one frame: [B, 3, 1, H, W]
        return common.to_uint8(video[:, :, 0])


def embeddings_of(embeds: Tensor) -> Conditioning:
    return {"prompt_embeds": embeds, "prompt_embeds_mask": embeds.new_ones(len(embeds), dtype=torch.long)}

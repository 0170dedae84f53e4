"""Z-Image. Its time runs from noise to image, and guidance is on above 0, not above 1."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlserve.diffusion.families import common
from rlserve.diffusion.families.base import Family, Forward, Rows
from rlserve.diffusion.families.tokens import in_chat
from rlserve.diffusion.settings import Profile, Prompt, Sampling, Settings

TEXT_MULTIPLE = 32  # the transformer pads a prompt to this


class ZImage(Family):
    mixes_adapters = False  # its embedders see the tokens of all samples in one flat list
    guided_above = 0.0
    guidance_layout = "positive_first"

    def profile(self) -> Profile:
        pipe, config = self.pipeline, self.denoiser.config
        patch = pipe.vae_scale_factor * 2
        text_positions, *image_positions = config.axes_lens
        return common.flow_profile(
            pipe,
            common.sides(1024) | common.call_defaults(pipe, "guidance_scale", "max_sequence_length"),
            patch,
            max_side=min(image_positions) * patch,
            # The text starts at position 1, and the image takes the position after it.
            max_sequence_length=(text_positions - 2) // TEXT_MULTIPLE * TEXT_MULTIPLE,
            values_per_pixel=config.in_channels / pipe.vae_scale_factor**2,
        )

    def truncates(self, prompt: Prompt, sampling: Sampling, images: Sequence[tuple[int, int]] = ()) -> bool:
        return super().truncates(in_chat(self.pipeline.tokenizer, prompt, thinking=True), sampling)

    def noise(self, settings: Settings, generator: torch.Generator, dtype: torch.dtype) -> Tensor:
        return super().noise(settings, generator, torch.float32)  # whatever the model's dtype

    def scheduler(self, settings: Settings) -> Any:
        sigmas = torch.linspace(1.0, 1 / settings.steps, settings.steps).tolist()
        return common.shifted_by_size(self.pipeline.scheduler, settings, sigmas=sigmas)

    @staticmethod
    def make_forward(model: Any, x: Tensor, timesteps: Tensor, conditioning: Rows, settings: Settings) -> Forward:
        videos, t = list(x.unsqueeze(2)), (1000 - timesteps) / 1000  # it takes a list of [C, frames, H, W]

        def forward(rows: Rows) -> Tensor:
            outputs = model(videos, t, [row["prompt_embeds"].to(x) for row in rows], return_dict=False)[0]
            return -torch.stack(outputs).squeeze(2).float()

        return forward

    @staticmethod
    def combine(positive: Tensor, negative: Tensor, timesteps: Tensor, settings: Settings) -> Tensor:
        assert settings.guidance_scale is not None
        return positive + settings.guidance_scale * (positive - negative)

    def decode(self, latents: Tensor, settings: Settings) -> Tensor:
        return common.to_uint8(common.vae_decode(self.pipeline.vae, latents))

"""A UNet on pixels, with no prompt and no VAE: DDPM and DDIM checkpoints."""

from typing import Any

from torch import Tensor

from rlserve.diffusion.families import common
from rlserve.diffusion.families.base import Conditioning, Family, Forward, Rows
from rlserve.diffusion.settings import Profile, Prompt, Settings
from rlserve.errors import ConfigError


class Unconditional(Family):
    def profile(self) -> Profile:
        pipe, config = self.pipeline, self.denoiser.config
        if config.in_channels not in (1, 3) or self.denoiser.class_embedding is not None:
            raise ConfigError("An unconditional UNet must make grey or RGB images, and take no class label.", "model")
        learns_variance = config.out_channels != config.in_channels
        return Profile(
            family=type(pipe).__name__,
            schedule=None if learns_variance else common.ddim_schedule(pipe.scheduler),
            defaults=common.sides(config.sample_size) | common.call_defaults(pipe),
            prompted=False,
            negatives=False,
            size_multiple=2 ** (len(config.block_out_channels) - 1),
            max_steps=common.max_steps(pipe.scheduler),
            values_per_pixel=config.in_channels,
        )

    def encode(self, prompt: Prompt, max_sequence_length: int | None) -> Conditioning:
        return {}

    def scheduler(self, settings: Settings) -> Any:
        return common.unscaled(super().scheduler(settings), settings)

    @staticmethod
    def make_forward(model: Any, x: Tensor, timesteps: Tensor, conditioning: Rows, settings: Settings) -> Forward:
        return lambda rows: model(x, timesteps, return_dict=False)[0]

    def decode(self, latents: Tensor, settings: Settings) -> Tensor:
        return common.to_uint8(latents.expand(-1, 3, -1, -1))

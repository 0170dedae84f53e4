"""Wan 2.1 and 2.2 from text. A14B has a denoiser for each side of a boundary, and 5B a timestep for each token."""

import copy
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rlserve.diffusion.families import common
from rlserve.diffusion.families.base import ONLY_DENOISER, Conditioning, Family
from rlserve.diffusion.families.tokens import with_prompt
from rlserve.diffusion.settings import Profile, Prompt, Settings
from rlserve.errors import ConfigError


class Wan(Family):
    needs: ClassVar[Mapping[str, str]] = {"ftfy": "video"}  # it cleans prompts, so their tokens depend on it
    float32_parts: ClassVar[tuple[str, ...]] = ("vae",)  # as diffusers advises

    @property
    def denoiser(self) -> Any:
        return self.pipeline.transformer_2 if self.pipeline.transformer is None else self.pipeline.transformer

    @property
    def denoisers(self) -> dict[str, Any]:
        if self.pipeline.config.boundary_ratio is None:
            return super().denoisers
        both = {"transformer": self.pipeline.transformer, "transformer_2": self.pipeline.transformer_2}
        return {name: model for name, model in both.items() if model is not None}

    @staticmethod
    def denoiser_at(timestep: float, settings: Settings) -> str:
        if (boundary := settings.constants["boundary"]) is None:
            return ONLY_DENOISER
        return "transformer" if timestep >= boundary else "transformer_2"

    def profile(self) -> Profile:
        pipe, scheduler, boundary = self.pipeline, self.pipeline.scheduler, self._boundary()
        defaults = common.call_defaults(pipe, "height", "width", "num_frames", "guidance_scale", "max_sequence_length")
        defaults["frames"] = defaults.pop("num_frames")
        multistep = _is_multistep(scheduler)
        defaults |= {"flow_shift": float(scheduler.config.flow_shift)} if multistep else common.shift_default(scheduler)
        patch = pipe.vae_scale_factor_spatial * math.lcm(*self.denoiser.config.patch_size[1:])
        return Profile(
            family=type(pipe).__name__,
            schedule="flow" if multistep else common.flow_schedule(scheduler),
            defaults=defaults if boundary is None else defaults | {"guidance_scale_2": None},
            size_multiple=math.lcm(patch, 16),  # the pipeline asks for 16, whatever its VAE
            max_side=self.denoiser.config.rope_max_seq_len * patch,
            values_per_pixel=pipe.vae.config.z_dim / pipe.vae_scale_factor_spatial**2,
            constants={
                "boundary": boundary,
                "boundary_ratio": pipe.config.boundary_ratio,
                "token_timesteps": pipe.config.expand_timesteps,
                "fps": 24 if pipe.config.expand_timesteps else 16,  # as the models were trained
            },
            frame_multiple=pipe.vae_scale_factor_temporal,
        )

    def _boundary(self) -> float | None:
        """The lowest timestep that `transformer` takes."""
        pipe, ratio = self.pipeline, self.pipeline.config.boundary_ratio
        if ratio is None:
            if pipe.transformer_2 is not None:
                raise ConfigError("This model has a transformer_2 but no boundary_ratio, so it would not run.", "model")
            return None
        boundary = float(np.float32(ratio * pipe.scheduler.config.num_train_timesteps))  # compared in fp32
        # A ratio of 1 means transformer_2 alone. A rollout starts at that very timestep, and UniPC just below it.
        return boundary + 1 if ratio == 1 and pipe.transformer is None else boundary

    def encode(self, prompt: Prompt, max_sequence_length: int | None) -> Conditioning:
        pipe, text = with_prompt(self.pipeline, prompt, tokenizer="text")
        embeds, _ = pipe.encode_prompt(text, do_classifier_free_guidance=False, max_sequence_length=max_sequence_length)
        return {"prompt_embeds": embeds[0]}

    def noise(self, settings: Settings, generator: torch.Generator, dtype: torch.dtype) -> Tensor:
        assert settings.frames is not None
        pipe, scale = self.pipeline, self.pipeline.vae_scale_factor_spatial
        frames = (settings.frames - 1) // pipe.vae_scale_factor_temporal + 1
        shape = 1, pipe.vae.config.z_dim, frames, settings.height // scale, settings.width // scale
        return torch.randn(shape, generator=generator, dtype=torch.float32)  # whatever the model's dtype

    def scheduler(self, settings: Settings) -> Any:
        from diffusers import FlowMatchEulerDiscreteScheduler  # here, since the ingress imports families

        own = self.pipeline.scheduler
        if not _is_multistep(own):
            scheduler = common.flow_scheduler(own, settings)
        elif settings.sampler is None:
            scheduler = type(own).from_config(own.config, flow_shift=settings.flow_shift)
        else:  # a step with a log-prob can depend on no earlier prediction
            scheduler = FlowMatchEulerDiscreteScheduler(own.config.num_train_timesteps, shift=settings.flow_shift)
        scheduler.set_timesteps(settings.steps)
        return common.unscaled(common.from_first_step(scheduler), settings)

    @staticmethod
    def predict(
        model: Any, latents: Tensor, timesteps: Tensor, conditioning: Sequence[Conditioning], settings: Settings
    ) -> Tensor:
        return guided(model, common.as_input(latents, settings), timesteps, conditioning, settings)

    def decode(self, latents: Tensor, settings: Settings) -> Tensor:
        vae = self.tiled_vae()
        pixels = vae.decode(common.unnormalised(vae, latents), return_dict=False)[0]
        return common.to_uint8(pixels).transpose(1, 2).contiguous()

    def tiled_vae(self) -> Any:
        """The VAE for one call. It keeps past frames on the module, so threads may share only its weights."""
        vae = copy.copy(self.pipeline.vae)
        vae.enable_tiling()
        return vae


def _is_multistep(scheduler: Any) -> bool:
    """Whether it is UniPC, or another such solver, set up for a flow model."""
    return "flow_shift" in inspect.signature(type(scheduler)).parameters and scheduler.config.use_flow_sigmas


def guided(
    model: Any,
    x: Tensor,  # [B, C, F, H, W]
    timesteps: Tensor,
    rows: Sequence[Conditioning],
    settings: Settings,
    clean_frames: int = 0,
    **inputs: Tensor,
) -> Tensor:
    """Classifier-free guidance in two passes. With a timestep for each token, that of the `clean_frames` is 0."""
    t = timesteps = timesteps.to(x.device, torch.float32)
    if settings.constants["token_timesteps"]:
        noisy = torch.ones_like(x[:1, 0, :, ::2, ::2], dtype=torch.float32)
        noisy[:, :clean_frames] = 0
        t = timesteps[:, None] * noisy.flatten(1)

    def forward(key: str) -> Tensor:
        text = common.stack(rows, key, x)
        return model(hidden_states=x, timestep=t, encoder_hidden_states=text, return_dict=False, **inputs)[0]

    positive = forward("prompt_embeds")
    if "negative_prompt_embeds" not in rows[0]:
        return positive
    negative = forward("negative_prompt_embeds")
    assert settings.guidance_scale is not None
    scale = torch.full_like(timesteps, settings.guidance_scale)
    if settings.guidance_scale_2 is not None:
        scale = scale.masked_fill(timesteps < settings.constants["boundary"], settings.guidance_scale_2)
    return negative + (scale.view(-1, 1, 1, 1, 1) * (positive - negative)).to(negative.dtype)

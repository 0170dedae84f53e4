"""Wan 2.1 and 2.2, from text or from a first frame, and with some models a last one.

The A14B model has one denoiser for each side of a boundary timestep. The 5B model takes a timestep for each token.

Most models get input images as further channels of every frame, and 2.1 also as CLIP's tokens. The 5B model gets its
image in the place of the first latent frame. That frame is never sampled, so it is no part of a sample's latent.
`settings.input_size` is None for a video from text alone.
"""

import copy
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from rlserve.diffusion.families import common
from rlserve.diffusion.families.base import ONLY_DENOISER, Conditioning, Encode, Family, Forward, Rows
from rlserve.diffusion.settings import Profile, Prompt, Sampling, Settings
from rlserve.errors import ConfigError, InvalidRequestError

TEXT_BESIDE_CLIP = 512  # the transformer takes this many tokens from the end as the text, and the rest as the image


class Wan(Family):
    needs: ClassVar[Mapping[str, str]] = {"ftfy": "video"}  # it cleans prompts, so their tokens depend on it
    guidance_layout = "two_passes"
    float32_parts: ClassVar[tuple[str, ...]] = ("vae", "image_encoder")  # as diffusers advises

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
        if not multistep:
            defaults |= common.shift_default(scheduler)
        elif not any(scheduler.config.get(f"use_{name}_sigmas") for name in ("karras", "exponential", "beta")):
            defaults["flow_shift"] = float(scheduler.config.flow_shift)  # with those spacings it has no effect
        defaults |= {"vae_use_tiling": False}
        least, most = self._image_counts()
        if most:
            defaults["input_size"] = "auto"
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
                "clip": self.denoiser.config.image_dim is not None,
            },
            frame_multiple=pipe.vae_scale_factor_temporal,
            min_input_images=least,
            max_input_images=most,
            mixes_inputs=least > 0 or most == 0,
        )

    def _image_counts(self) -> tuple[int, int]:
        """The least and the most input images. 5B's checkpoint names WanPipeline, though it was trained on both."""
        config, needs_one = self.denoiser.config, hasattr(self.pipeline, "encode_image")
        if self.pipeline.config.expand_timesteps:
            return int(needs_one), 1
        if not needs_one:
            return 0, 0
        if config.image_dim is None:
            return 1, 2
        # A model for first and last frames has position embeddings for the tokens of exactly two.
        return (1, 1) if config.pos_embed_seq_len is None else (2, 2)

    def _boundary(self) -> float | None:
        """The lowest timestep that `transformer` takes."""
        pipe, ratio = self.pipeline, self.pipeline.config.boundary_ratio
        if ratio is None:
            if pipe.transformer_2 is not None:
                raise ConfigError("This model has a transformer_2 but no boundary_ratio, so it would not run.", "model")
            return None
        boundary = float(np.float32(ratio * pipe.scheduler.config.num_train_timesteps))  # compared in fp32
        # A ratio of 1 means transformer_2 alone. UniPC starts just below that timestep, but given sigmas may not.
        return boundary + 1 if ratio == 1 and pipe.transformer is None else boundary

    def truncates(self, prompt: Prompt, sampling: Sampling, images: Sequence[tuple[int, int]] = ()) -> bool:
        from diffusers.pipelines.wan.pipeline_wan import prompt_clean  # here, since the ingress imports families

        return super().truncates(prompt_clean(prompt) if isinstance(prompt, str) else prompt, sampling)

    @staticmethod
    def size_for(images: Sequence[tuple[int, int]], sampling: Sampling, profile: Profile) -> tuple[int, int]:
        if sampling.frames == 1 and (len(images) == 2 or profile.constants["token_timesteps"]):
            raise InvalidRequestError(
                f"frames is 1, which leaves nothing to make beside the input; use {1 + profile.frame_multiple} or more",
                "frames",
            )
        if profile.constants["clip"] and sampling.max_sequence_length != TEXT_BESIDE_CLIP:
            raise InvalidRequestError(
                f"max_sequence_length is {sampling.max_sequence_length}; this model tells text from image tokens by "
                f"their number, so it must be {TEXT_BESIDE_CLIP}",
                "max_sequence_length",
            )
        return images[0] if sampling.input_size == "keep" else (sampling.height, sampling.width)

    def condition_on_images(
        self, prompt: Prompt, negative: Prompt | None, images: Sequence[Image], settings: Settings, encode: Encode
    ) -> Conditioning:
        from diffusers import WanImageToVideoPipeline  # here, since the ingress imports families

        size = {"height": settings.height, "width": settings.width}
        for image in images:
            if settings.input_size == "keep" and image.size != (settings.width, settings.height):
                raise InvalidRequestError(
                    f"an input image is {image.width}x{image.height}, but it is a frame of a {settings.width}x"
                    f"{settings.height} video; give images of that size, or input_size='auto' to resize them",
                    "input_size",
                )
        pipe = copy.copy(self.pipeline)
        vars(pipe)["vae"] = self._vae(settings)  # setattr would rewrite the pipeline's config
        first, *last = (pipe.video_processor.preprocess(image, **size) for image in images)
        _, latents, *_ = WanImageToVideoPipeline.prepare_latents(
            pipe,
            first,
            batch_size=1,
            num_frames=settings.frames,
            dtype=torch.float32,
            device=pipe.vae.device,
            latents=torch.empty(0),  # so that it draws no noise
            last_image=last[0] if last else None,
            **size,
        )
        conditioning = self.condition(prompt, negative, settings, encode) | {"image_latents": latents[0]}
        if settings.constants["clip"]:
            conditioning["image_embeds"] = pipe.encode_image(list(images), pipe.vae.device)  # [images, tokens, width]
        return conditioning

    def noise(self, settings: Settings, generator: torch.Generator, dtype: torch.dtype) -> Tensor:
        assert settings.frames is not None
        pipe, scale = self.pipeline, self.pipeline.vae_scale_factor_spatial
        frames = (settings.frames - 1) // pipe.vae_scale_factor_temporal + 1
        shape = 1, pipe.vae.config.z_dim, frames, settings.height // scale, settings.width // scale
        noise = torch.randn(shape, generator=generator, dtype=torch.float32)  # whatever the model's dtype
        return noise[:, :, 1:].contiguous() if _first_frame_is_given(settings) else noise

    def scheduler(self, settings: Settings) -> Any:
        own = self.pipeline.scheduler
        if not _is_multistep(own):
            scheduler = common.flow_scheduler(own, settings)
        else:
            scheduler = type(own).from_config(own.config, flow_shift=settings.flow_shift or own.config.flow_shift)
        scheduler.set_timesteps(settings.steps)
        if settings.sampler is not None and scheduler.sigmas[-1] == scheduler.sigmas[-2]:
            scheduler.sigmas[-1] = 0  # some solvers stand still in their last step, which a sampler can't
        return common.unscaled(common.from_first_step(scheduler), settings)

    @staticmethod
    def make_forward(model: Any, x: Tensor, timesteps: Tensor, conditioning: Rows, settings: Settings) -> Forward:
        inputs: dict[str, Any] = {"timestep": timesteps.float(), "return_dict": False}
        given_frames = int(_first_frame_is_given(settings))
        if settings.input_size is not None:
            given = common.stack(conditioning, "image_latents", x)
            x = torch.cat([given, x], dim=2) if given_frames else torch.cat([x, given], dim=1)  # x is [B, C, F, H, W]
            if settings.constants["clip"]:
                inputs["encoder_hidden_states_image"] = common.stack(conditioning, "image_embeds", x).flatten(0, 1)
        if settings.constants["token_timesteps"]:
            noisy = torch.ones_like(x[:1, 0, :, ::2, ::2], dtype=torch.float32)
            noisy[:, :given_frames] = 0
            inputs["timestep"] = inputs["timestep"][:, None] * noisy.flatten(1)

        def forward(rows: Rows) -> Tensor:
            output = model(hidden_states=x, encoder_hidden_states=common.stack(rows, "prompt_embeds", x), **inputs)[0]
            return output[:, :, 1:].contiguous() if given_frames else output

        return forward

    @staticmethod
    def combine(positive: Tensor, negative: Tensor, timesteps: Tensor, settings: Settings) -> Tensor:
        """Each row is guided at the scale of the denoiser that its timestep belongs to."""
        assert settings.guidance_scale is not None
        timesteps = timesteps.float()
        scale = torch.full_like(timesteps, settings.guidance_scale)
        if settings.guidance_scale_2 is not None:
            scale = scale.masked_fill(timesteps < settings.constants["boundary"], settings.guidance_scale_2)
        return negative + (scale.view(-1, 1, 1, 1, 1) * (positive - negative)).to(negative.dtype)

    @staticmethod
    def complete(latent: Tensor, conditioning: Conditioning, settings: Settings) -> Tensor:
        if not _first_frame_is_given(settings):
            return latent
        return torch.cat([conditioning["image_latents"][None].to(latent.device), latent], dim=2)

    def decode(self, latents: Tensor, settings: Settings) -> Tensor:
        vae = self._vae(settings)
        pixels = vae.decode(common.unnormalised(vae, latents), return_dict=False)[0]
        return common.to_uint8(pixels).transpose(1, 2).contiguous()

    def _vae(self, settings: Settings) -> Any:
        """The VAE for one call. It keeps past frames on the module, so threads may share only its weights."""
        vae = copy.copy(self.pipeline.vae)
        if settings.vae_use_tiling:
            vae.enable_tiling()
        return vae


def _first_frame_is_given(settings: Settings) -> bool:
    return settings.input_size is not None and settings.constants["token_timesteps"]


def _is_multistep(scheduler: Any) -> bool:
    """Whether it is UniPC, or another such solver, set up for a flow model."""
    return "flow_shift" in inspect.signature(type(scheduler)).parameters and scheduler.config.use_flow_sigmas

"""Wan from a first frame, and with some models a last one.

Most models get the images as further channels of every frame, and 2.1 also as CLIP's tokens. The 5B model gets its
image in the place of the first latent frame. That frame is never sampled, so it is no part of a sample's latent.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from rlserve.diffusion.families import common
from rlserve.diffusion.families.base import Conditioning, Encode
from rlserve.diffusion.families.wan import Wan, guided
from rlserve.diffusion.settings import Profile, Prompt, Sampling, Settings
from rlserve.errors import InvalidRequestError

TEXT_BESIDE_CLIP = 512  # the transformer takes this many tokens from the end as the text, and the rest as the image


class WanFromImage(Wan):
    float32_parts = ("vae", "image_encoder")

    def profile(self) -> Profile:
        profile, config = super().profile(), self.denoiser.config
        clip = config.image_dim is not None
        if clip:  # a model for first and last frames has position embeddings for the tokens of exactly two
            least = most = 1 if config.pos_embed_seq_len is None else 2
        else:
            least, most = 1, 1 if self.pipeline.config.expand_timesteps else 2
        return replace(
            profile,
            defaults=profile.defaults | {"input_size": "auto"},
            constants=profile.constants | {"clip": clip},
            min_input_images=least,
            max_input_images=most,
        )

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
        size = {"height": settings.height, "width": settings.width}
        for image in images:
            if settings.input_size == "keep" and image.size != (settings.width, settings.height):
                raise InvalidRequestError(
                    f"an input image is {image.width}x{image.height}, but it is a frame of a {settings.width}x"
                    f"{settings.height} video; give images of that size, or input_size='auto' to resize them",
                    "input_size",
                )
        pipe = copy.copy(self.pipeline)
        vars(pipe)["vae"] = self.tiled_vae()  # setattr would rewrite the pipeline's config
        first, *last = (pipe.video_processor.preprocess(image, **size) for image in images)
        _, latents, *_ = pipe.prepare_latents(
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
        noise = super().noise(settings, generator, dtype)
        return noise[:, :, 1:].contiguous() if settings.constants["token_timesteps"] else noise

    @staticmethod
    def predict(
        model: Any, latents: Tensor, timesteps: Tensor, conditioning: Sequence[Conditioning], settings: Settings
    ) -> Tensor:
        x = common.as_input(latents, settings)
        given = common.stack(conditioning, "image_latents", x)
        inputs: dict[str, Any] = {}
        if settings.constants["clip"]:
            inputs["encoder_hidden_states_image"] = common.stack(conditioning, "image_embeds", x).flatten(0, 1)
        if not settings.constants["token_timesteps"]:
            return guided(model, torch.cat([x, given], dim=1), timesteps, conditioning, settings, **inputs)
        x = torch.cat([given, x], dim=2)
        return guided(model, x, timesteps, conditioning, settings, clean_frames=1, **inputs)[:, :, 1:].contiguous()

    @staticmethod
    def complete(latent: Tensor, conditioning: Conditioning, settings: Settings) -> Tensor:
        if not settings.constants["token_timesteps"]:
            return latent
        return torch.cat([conditioning["image_latents"][None].to(latent.device), latent], dim=2)

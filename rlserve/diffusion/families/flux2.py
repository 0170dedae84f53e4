"""FLUX.2 and FLUX.2 Klein, from text alone or with reference images, whose tokens follow those of the output."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from PIL.Image import Image
from torch import Tensor

from rlserve.diffusion.families import common, image_tokens
from rlserve.diffusion.families.base import Conditioning, Encode, Family, Forward, Rows
from rlserve.diffusion.families.image_tokens import position_ids
from rlserve.diffusion.families.tokens import in_chat, with_prompt
from rlserve.diffusion.settings import Profile, Prompt, Sampling, Settings
from rlserve.errors import InvalidRequestError

# The pipeline's rules for a reference image.
MAX_AREA = 1024 * 1024
MIN_SIDE = 64
MAX_ASPECT_RATIO = 8


class Flux2(Family):
    """`guidance_scale` is an input of the model."""

    guided_above: ClassVar[float | None] = None
    guidance_layout = "two_passes"
    needs: ClassVar = {"torchvision": "edit"}  # its tokenizer is a PixtralProcessor

    def profile(self) -> Profile:
        pipe = self.pipeline
        patch = pipe.vae_scale_factor * 2
        embedded = self.guided_above is None
        unguided = not self.denoiser.config.guidance_embeds if embedded else pipe.config.is_distilled
        defaults = common.sides(pipe.default_sample_size, pipe.vae_scale_factor)
        defaults |= common.call_defaults(pipe, "guidance_scale", "max_sequence_length")
        return common.flow_profile(
            pipe,
            defaults | ({"guidance_scale": 1.0} if unguided else {}) | {"input_size": "auto"},
            patch,
            negatives=False,
            values_per_pixel=self.denoiser.config.in_channels / patch**2,
            constants={"embedded_guidance": embedded},
            max_input_images=10,
            ignores_guidance=unguided,
        )

    def encode(self, prompt: Prompt, max_sequence_length: int | None) -> Conditioning:
        if not isinstance(prompt, str):
            raise InvalidRequestError("FLUX.2 takes prompts as text, not token ids.", "prompts")
        return {"prompt_embeds": self.pipeline.encode_prompt(prompt, max_sequence_length=max_sequence_length)[0][0]}

    def truncates(self, prompt: Prompt, sampling: Sampling, images: Sequence[tuple[int, int]] = ()) -> bool:
        from diffusers.pipelines.flux2.pipeline_flux2 import format_input  # the ingress has no diffusers

        assert isinstance(prompt, str) and sampling.max_sequence_length is not None
        messages = format_input([prompt], self.pipeline.system_message)
        [ids] = self.pipeline.tokenizer.apply_chat_template(messages, tokenize=True, return_dict=True)["input_ids"]
        return len(ids) > sampling.max_sequence_length

    def condition_on_images(
        self, prompt: Prompt, negative: Prompt | None, images: Sequence[Image], settings: Settings, encode: Encode
    ) -> Conditioning:
        latents = (self._encode_image(image, settings) for image in images)
        return self.condition(prompt, negative, settings, encode) | image_tokens.as_conditioning(latents)

    def _encode_image(self, image: Image, settings: Settings) -> Tensor:
        pipe = self.pipeline
        height, width = _reference_size(image.height, image.width, settings, settings.constants["patch"])
        if settings.input_size == "auto":
            image = pipe.image_processor._resize_if_exceeds_area(image, MAX_AREA)
        pixels = pipe.image_processor.preprocess(image, height=height, width=width, resize_mode="crop")
        patches = pipe._encode_vae_image(pixels.to(pipe.vae.device, pipe.vae.dtype), generator=None)
        return pipe._unpatchify_latents(patches)[0]

    @staticmethod
    def size_for(images: Sequence[tuple[int, int]], sampling: Sampling, profile: Profile) -> tuple[int, int]:
        sizes = [_reference_size(*image, sampling, profile.size_multiple) for image in images]  # checks each size
        return sizes[0]

    def noise(self, settings: Settings, generator: torch.Generator, dtype: torch.dtype) -> Tensor:
        channels = self.denoiser.config.in_channels // 4
        return common.prepare_latents(self.pipeline, channels, settings, generator, dtype)[0].contiguous()

    def scheduler(self, settings: Settings) -> Any:
        from diffusers.pipelines.flux2.pipeline_flux2 import compute_empirical_mu  # the ingress has no diffusers

        mu = compute_empirical_mu(math.prod(common.patch_grid(settings)), settings.steps)
        if self.pipeline.scheduler.config.get("use_flow_sigmas"):
            return common.shifted_by_size(self.pipeline.scheduler, settings, mu, num_inference_steps=settings.steps)
        return common.shifted_by_size(self.pipeline.scheduler, settings, mu)

    @staticmethod
    def make_forward(model: Any, x: Tensor, timesteps: Tensor, conditioning: Rows, settings: Settings) -> Forward:
        call, grids = image_tokens.bind(model, x, timesteps, conditioning, settings)  # x is [B, tokens, channels]
        # The axes are a time, the row, the column and the place in the text.
        image_ids = torch.cat([position_ids(10 * index, (*grid, 1), x.device) for index, grid in enumerate(grids)])
        guidance = None
        if settings.constants["embedded_guidance"]:
            assert settings.guidance_scale is not None
            guidance = x.new_full([len(x)], settings.guidance_scale, dtype=torch.float32)

        def forward(rows: Rows) -> Tensor:
            embeds = common.stack(rows, "prompt_embeds", x)
            text_ids = position_ids(0, (1, 1, embeds.shape[1]), x.device)
            return call(guidance=guidance, encoder_hidden_states=embeds, txt_ids=text_ids, img_ids=image_ids)

        return forward

    def decode(self, latents: Tensor, settings: Settings) -> Tensor:
        pipe, vae = self.pipeline, self.pipeline.vae
        patches = latents.to(vae.device, vae.dtype).transpose(1, 2).unflatten(2, common.patch_grid(settings))
        mean = vae.bn.running_mean.view(-1, 1, 1).to(patches)
        std = (vae.bn.running_var.view(-1, 1, 1) + vae.config.batch_norm_eps).sqrt().to(patches)
        return common.to_uint8(vae.decode(pipe._unpatchify_latents(patches * std + mean), return_dict=False)[0])


class Flux2Klein(Flux2):
    """`guidance_scale` is real guidance, against the empty prompt. A distilled checkpoint takes none."""

    guided_above = 1.0
    needs: ClassVar = {}

    def encode(self, prompt: Prompt, max_sequence_length: int | None) -> Conditioning:
        pipe, text = with_prompt(self.pipeline, prompt, tokenizer="text")
        return {"prompt_embeds": pipe.encode_prompt(text, max_sequence_length=max_sequence_length)[0][0]}

    def truncates(self, prompt: Prompt, sampling: Sampling, images: Sequence[tuple[int, int]] = ()) -> bool:
        return Family.truncates(self, in_chat(self.pipeline.tokenizer, prompt, thinking=False), sampling)


def _reference_size(height: int, width: int, sampling: Sampling, patch: int) -> tuple[int, int]:
    """The size at which the model sees an input image: shrunk to MAX_AREA, then cropped to a multiple of `patch`."""
    if min(height, width) < MIN_SIDE or max(height, width) > MAX_ASPECT_RATIO * min(height, width):
        rule = f"FLUX.2 takes sides of at least {MIN_SIDE}, and one at most {MAX_ASPECT_RATIO} times the other"
        raise image_tokens.wrong_size(height, width, rule)
    if sampling.input_size == "keep":
        image_tokens.check_kept(height, width, patch)
        return height, width
    scale = min(1.0, math.sqrt(MAX_AREA / (height * width)))
    return int(height * scale) // patch * patch, int(width * scale) // patch * patch

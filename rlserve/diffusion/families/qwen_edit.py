"""Qwen-Image-Edit and Edit-Plus. An input image goes through the VAE, and through the text encoder with the prompt."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from PIL.Image import Image
from torch import Tensor

from rlserve.diffusion.families import image_tokens
from rlserve.diffusion.families.base import Conditioning, Encode
from rlserve.diffusion.families.image_tokens import resized
from rlserve.diffusion.families.qwen_image import QwenImage, embeddings_of
from rlserve.diffusion.families.tokens import exceeds
from rlserve.diffusion.settings import Profile, Prompt, Sampling, Settings
from rlserve.errors import InvalidRequestError

_MAX_ASPECT_RATIO = 200  # of Qwen2.5-VL's image processor
_POSITIONS = 4096  # in the transformer's rotary table. The prompt's positions start at half the longest image side


class QwenEdit(QwenImage):
    # `mixes_adapters` holds with `zero_cond_t` too: its layers of modulation get the samples twice, as [t; 0].
    needs: ClassVar[Mapping[str, str]] = {"torchvision": "edit"}
    most_images: ClassVar[int] = 1
    # The areas that "auto" resizes an input image to.
    vae_area: ClassVar[int] = 1024 * 1024
    text_encoder_area: ClassVar[int] = 1024 * 1024
    image_label: ClassVar[str] = ""  # what the pipeline puts before the prompt for each image, beyond its template

    def profile(self) -> Profile:
        profile = super().profile()
        # The pipelines never cut a prompt, and an image alone may take more tokens than their default length.
        defaults = profile.defaults | {"input_size": "auto", "max_sequence_length": None}
        tokens = self.text_encoder_area // 28**2 + 512  # one image's, and a long prompt's
        return replace(
            profile,
            defaults=defaults,
            max_sequence_length=None,
            prompt_bytes=4 * tokens * self.denoiser.config.joint_attention_dim,
            min_input_images=1,
            max_input_images=self.most_images,
        )

    @classmethod
    def size_for(cls, images: Sequence[tuple[int, int]], sampling: Sampling, profile: Profile) -> tuple[int, int]:
        """The size at which the VAE gets the last image."""
        for height, width in images:
            if sampling.input_size == "keep":
                image_tokens.check_kept(height, width, profile.size_multiple)
            for size in (height, width), resized(height, width, cls.text_encoder_area, sampling):
                if max(size) > _MAX_ASPECT_RATIO * min(size) or not min(size):
                    raise InvalidRequestError(
                        f"an input image is {width}x{height}, too narrow for the text encoder: before and after "
                        f"resizing, a side may be at most {_MAX_ASPECT_RATIO} times the other",
                        "input_images",
                    )
        return resized(*images[-1], cls.vae_area, sampling)

    def condition_on_images(
        self, prompt: Prompt, negative: Prompt | None, images: Sequence[Image], settings: Settings, encode: Encode
    ) -> Conditioning:
        latents = [self._latents(image, settings) for image in images]
        sides = [side // 2 for each in latents for side in each.shape[1:]]  # in tokens
        room = _POSITIONS - max(*sides, max(settings.height, settings.width) // settings.constants["patch"]) // 2
        conditioning = self.condition(prompt, negative, settings, lambda text: self._read(text, images, settings, room))
        return conditioning | image_tokens.as_conditioning(latents)

    def truncates(self, prompt: Prompt, sampling: Sampling, images: Sequence[tuple[int, int]] = ()) -> bool:
        if (limit := sampling.max_sequence_length) is None:
            return False
        if isinstance(prompt, str):  # the template has one placeholder for all the tokens of an image
            sizes = [resized(*image, self.text_encoder_area, sampling) for image in images]
            limit -= sum(_token_counts(self.pipeline.processor, sizes)) - len(images)
            prompt = "".join(self.image_label.format(i + 1) for i in range(len(images))) + prompt
        return limit <= 0 or exceeds(self.pipeline, prompt, limit)

    def _latents(self, image: Image, settings: Settings) -> Tensor:
        """[C, H, W]. It is safe beside a decode: the VAE's cache of earlier frames is never read for a single one."""
        pipe = self.pipeline
        pixels = pipe.image_processor.preprocess(image, *resized(image.height, image.width, self.vae_area, settings))
        video = pixels.unsqueeze(2).to(pipe.vae.device, pipe.vae.dtype)
        return pipe._encode_vae_image(video, generator=None)[0, :, 0]

    def _read(self, prompt: Prompt, images: Sequence[Image], settings: Settings, room: int) -> Conditioning:
        """The prompt and its images through the text encoder."""
        pipe, text = self._with_prompt(prompt)
        processor = pipe.processor
        if not isinstance(prompt, str):  # its placeholders were counted on the images as they were sent
            vars(pipe)["processor"] = _given_ids(processor, pipe.tokenizer.ids, images)
        elif processor.image_token in prompt:
            raise InvalidRequestError(f"a prompt can't hold {processor.image_token}, which marks an image", "prompts")
        else:
            sizes = [resized(image.height, image.width, self.text_encoder_area, settings) for image in images]
            images = [pipe.image_processor.resize(image, *size) for image, size in zip(images, sizes, strict=True)]
        length = settings.max_sequence_length
        taken = 0 if length is None else sum(_token_counts(processor, (each.size[::-1] for each in images)))
        if length is not None and length <= taken:
            raise InvalidRequestError(
                f"max_sequence_length is {length}, but the input images take the first {taken} tokens, so the whole "
                "prompt would be cut off; raise it, or leave it out",
                "max_sequence_length",
            )
        embeds = pipe.encode_prompt(text, image=list(images))[0][0, :length]
        if len(embeds) > room:
            raise InvalidRequestError(
                f"a prompt and its images take {len(embeds)} tokens, and the model has room for {room}", "prompts"
            )
        return embeddings_of(embeds)


class QwenEditPlus(QwenEdit):
    most_images = 16  # the pipeline sets no limit; about 20 would use up the prompt's positions
    text_encoder_area = 384 * 384
    image_label = "Picture {}: <|vision_start|><|image_pad|><|vision_end|>"


def _token_counts(processor: Any, sizes: Iterable[tuple[int, int]]) -> list[int]:
    """How many of the prompt's tokens an image of each height and width takes."""
    patches = [processor.image_processor.get_number_of_image_patches(*size, {}) for size in sizes]
    return [count // processor.image_processor.merge_size**2 for count in patches]


def _given_ids(processor: Any, ids: list[int], images: Sequence[Image]) -> Callable[..., Any]:
    """A processor that answers any text with `ids`, which hold a placeholder for each token of each image."""
    runs = [len(list(run)) for token, run in itertools.groupby(ids) if token == processor.image_token_id]
    if runs != (needed := _token_counts(processor, (each.size[::-1] for each in images))):
        raise InvalidRequestError(
            f"the token ids have runs of {runs} image placeholders ({processor.image_token}), but the input images "
            f"take {needed}; make the ids with the model's processor, from the images as they are sent",
            "prompts",
        )
    inputs = processor.image_processor(images=list(images), return_tensors="pt")
    inputs.update(input_ids=torch.tensor([ids]), attention_mask=torch.ones(1, len(ids), dtype=torch.long))
    return lambda **_: inputs

"""Qwen-Image 2.1, from text alone or with input images. Its VAE is RGBA, and its transformer has a prefix cache.

The prompt and the input images come before the output's tokens and never attend to them. So their keys and values,
the prefix, are the same for every latent and timestep, and change only with the weights.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from PIL.Image import Image
from torch import Tensor

from rlserve.diffusion.families import common, image_tokens
from rlserve.diffusion.families.base import Conditioning, Encode, Forward, Rows, as_negative, negatives
from rlserve.diffusion.families.flux import Flux
from rlserve.diffusion.families.tokens import check_ids
from rlserve.diffusion.settings import Profile, Prompt, Sampling, Settings
from rlserve.errors import ConfigError, InvalidRequestError

RESOLUTION = 1024  # an input image is resized to the area of this square
SIZE_MULTIPLE = 32
MAX_ASPECT_RATIO = 200  # of the text encoder's image processor
POSITIONS = 8192  # in the transformer's rotary table. Past them it silently reads those of negative positions
TOKENS_PER_SLOT = 4  # an image position of the text encoder stands for 2x2 latent tokens


class QwenImage21(Flux):
    mixes_adapters = False  # each prompt has a call of its own, and the modulation has one more row than the batch
    needs: ClassVar = {"torchvision": "edit"}

    def profile(self) -> Profile:
        pipe, config = self.pipeline, self.denoiser.config
        defaults = common.sides(RESOLUTION) | common.call_defaults(pipe, "true_cfg_scale")
        if sigmas := pipe.config.get("sample_sigmas"):
            defaults["steps"] = len(sigmas)
        return common.flow_profile(
            pipe,
            defaults | {"input_size": "auto"},
            pipe.vae_scale_factor,
            size_multiple=SIZE_MULTIPLE,
            max_side=2048 * pipe.vae_scale_factor,
            values_per_pixel=config.in_channels / pipe.vae_scale_factor**2,
            constants={"channels": config.in_channels, "cache": config.causal_condition},
            max_input_images=10,
        )

    def encode(self, prompt: Prompt, max_sequence_length: int | None) -> Conditioning:
        return self._encode(prompt, [])

    def _encode(self, prompt: Prompt, images: list[Image]) -> Conditioning:
        pipe = copy.copy(self.pipeline)
        if isinstance(prompt, str):
            for token in (pipe.processor.image_token, pipe.processor.video_token):
                if token in prompt:
                    message = f"a prompt can't hold {token}, which stands for an input's pixels"
                    raise InvalidRequestError(message, "prompts")
            # The processor would enlarge a small image, whose slots then wouldn't match its latents.
            vars(pipe)["processor"] = partial(pipe.processor, do_resize=False)
        else:
            vars(pipe)["processor"], prompt = _given_ids(pipe, prompt, images), ""
        embeds, _, slots = pipe.encode_prompt(prompt, image=images or None)
        positions = int((~slots).sum()) + sum(max(image.size) // pipe.vae_scale_factor for image in images)
        if positions >= POSITIONS:
            message = f"a prompt takes {positions} positions; Qwen-Image 2.1 has room for {POSITIONS - 1}"
            raise InvalidRequestError(message, "prompts")
        return {"prompt_embeds": embeds[0], "vision_slots": slots[0]}

    def truncates(self, prompt: Prompt, sampling: Sampling, images: Sequence[tuple[int, int]] = ()) -> bool:
        return False  # a prompt that is too long is refused, and never cut

    def condition_on_images(
        self, prompt: Prompt, negative: Prompt | None, images: Sequence[Image], settings: Settings, encode: Encode
    ) -> Conditioning:
        pipe, vae = self.pipeline, self.pipeline.vae
        resized = [
            pipe.image_processor.resize(image.convert("RGBA"), *_input_size(image.height, image.width, settings))
            for image in images
        ]
        conditioning = self.condition(prompt, negative, settings, partial(self._encode, images=resized))
        videos = (pipe.image_processor.preprocess(image).unsqueeze(2).to(vae.device, vae.dtype) for image in resized)
        return conditioning | image_tokens.as_conditioning(
            pipe._encode_vae_image(each, None)[0, :, 0] for each in videos
        )

    @staticmethod
    def size_for(images: Sequence[tuple[int, int]], sampling: Sampling, profile: Profile) -> tuple[int, int]:
        sizes = [_input_size(*image, sampling) for image in images]  # this also checks each image's size
        return sizes[-1]

    @staticmethod
    def prefill(model: Any, conditioning: Conditioning, settings: Settings) -> Conditioning:
        if not settings.constants["cache"]:
            return conditioning
        prefixes = {"prefix": _compute_prefix(model, conditioning, settings)}
        if "negative_prompt_embeds" in conditioning:
            [negative] = negatives([conditioning])
            prefixes |= as_negative({"prefix": _compute_prefix(model, negative, settings)})
        return conditioning | prefixes

    def noise(self, settings: Settings, generator: torch.Generator, dtype: torch.dtype) -> Tensor:
        shape = 1, settings.constants["channels"], settings.height, settings.width
        return self.pipeline.prepare_latents(None, *shape, dtype, torch.device("cpu"), generator)[0].contiguous()

    def scheduler(self, settings: Settings) -> Any:
        if not (sigmas := self.pipeline.config.get("sample_sigmas")):
            return common.shifted_by_size(self.pipeline.scheduler, settings)
        if len(sigmas) != settings.steps:  # the pipeline would ignore `steps`
            raise InvalidRequestError(
                f"steps is {settings.steps}, but this checkpoint's sample_sigmas make {len(sigmas)} steps; "
                "a rollout may give sigmas of its own",
                "steps",
            )
        return common.shifted_by_size(self.pipeline.scheduler, settings, sigmas=sigmas)

    @staticmethod
    def make_forward(model: Any, x: Tensor, timesteps: Tensor, conditioning: Rows, settings: Settings) -> Forward:
        t = timesteps.to(x) / 1000  # rounded to the model's dtype before the division, as in the pipeline
        return partial(_forward, model, x, t, settings=settings)

    def decode(self, latents: Tensor, settings: Settings) -> Tensor:
        """What the RGBA image shows on white."""
        pipe, vae = self.pipeline, self.pipeline.vae
        latents = pipe._unpack_latents(latents, settings.height, settings.width, pipe.vae_scale_factor)
        latents = latents.to(vae.device, vae.dtype)  # a video of one frame: [B, C, 1, H, W]
        mean = latents.new_tensor(vae.config.latents_mean).view(-1, 1, 1, 1)
        std = latents.new_tensor(vae.config.latents_std).view(-1, 1, 1, 1)
        rgba = common.to_uint8(vae.decode(latents * std + mean, return_dict=False)[0][:, :, 0]).float()
        return (255 - (255 - rgba[:, :3]) * rgba[:, 3:] / 255).round().to(torch.uint8)


def _given_ids(pipe: Any, ids: Prompt, images: list[Image]) -> Callable[..., Any]:
    """A processor that answers any text with these token ids."""
    from transformers import BatchFeature  # here, since the ingress imports families

    if images or not isinstance(ids, list):
        raise InvalidRequestError("Qwen-Image 2.1 takes token ids as one list, and only without images.", "prompts")
    check_ids(ids, "text", len(pipe.processor.tokenizer))
    if len(ids) <= pipe._drop_idx or {pipe.processor.image_token_id, pipe.processor.video_token_id}.intersection(ids):
        raise InvalidRequestError(
            f"Token ids for Qwen-Image 2.1 must include its chat template, whose first {pipe._drop_idx} tokens are "
            "dropped, and no image or video placeholder.",
            "prompts",
        )
    row = torch.tensor([ids])
    inputs = {"input_ids": row, "attention_mask": torch.ones_like(row), "mm_token_type_ids": torch.zeros_like(row)}
    return lambda **_: BatchFeature(inputs)


def _input_size(height: int, width: int, sampling: Sampling) -> tuple[int, int]:
    """The size at which both the text encoder and the VAE see an input image."""
    if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
        raise image_tokens.wrong_size(height, width, f"one side may be at most {MAX_ASPECT_RATIO} times the other")
    if sampling.input_size == "keep":
        image_tokens.check_kept(height, width, SIZE_MULTIPLE)
    return image_tokens.resized(height, width, RESOLUTION**2, sampling)


class _LayerCache:
    """What one block writes its keys and values to, or reads them from. Each is [B, tokens, heads, head size]."""

    pair: tuple[Tensor, ...] = ()
    stored_with_gradients = False

    def store(self, keys: Tensor, values: Tensor) -> None:
        self.pair = keys, values
        self.stored_with_gradients = torch.is_grad_enabled()

    def get(self) -> tuple[Tensor, ...]:
        return self.pair


class _PrefixCache:
    """The transformer's `kv_cache`. It is a class of its own, because DDP and FSDP copy a list or a dict."""

    def __init__(self) -> None:
        self.layers: defaultdict[int, _LayerCache] = defaultdict(_LayerCache)

    def get_layer(self, index: int) -> _LayerCache:
        return self.layers[index]


def _compute_prefix(model: Any, row: Conditioning, settings: Settings) -> Tensor:
    """One prompt's prefix: [layers, 2, tokens, heads, head size]."""
    cache = _PrefixCache()
    # The model wants an output image too, so it gets the smallest one.
    x = common.as_input(row["prompt_embeds"].new_zeros(1, TOKENS_PER_SLOT, settings.constants["channels"]), settings)
    output = _call(model, x, x.new_zeros(1), row, (2, 2), kv_cache=cache, kv_cache_mode="extract")
    layers = cache.layers.values()
    if output.requires_grad and not all(layer.stored_with_gradients for layer in layers):
        raise ConfigError(
            "reentrant checkpointing would lose the gradients of Qwen-Image 2.1's prefix cache: "
            "checkpoint with use_reentrant=False, as `enable_gradient_checkpointing()` does"
        )
    prefix = torch.cat([tensor for layer in layers for tensor in layer.pair]).unflatten(0, (-1, 2))
    # This adds zero. FSDP gathers a block's weights for the backward pass only when that reaches the block's output.
    return prefix + output[:, :0].sum().to(prefix.dtype) if output.requires_grad else prefix


def _forward(model: Any, x: Tensor, t: Tensor, rows: Rows, settings: Settings) -> Tensor:
    """The prediction for latents [B, tokens, channels], by one call of the model for each prompt.

    Prompts can't be padded into one call: the output's position follows the prompt's length, and the model takes
    every row's positions from the first.
    """
    by_prompt: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        by_prompt[tuple(map(id, row.values()))].append(index)  # a group's rows hold the very same tensors
    outputs: dict[int, Tensor] = {}
    for indices in by_prompt.values():
        row = rows[indices[0]]
        cache = _PrefixCache()
        for layer, pair in enumerate(row.get("prefix", ())):  # all rows of the call read this one prompt's prefix
            cache.get_layer(layer).store(*(tensor.expand(len(indices), -1, -1, -1) for tensor in pair))
        cached = {"kv_cache": cache, "kv_cache_mode": "cached"} if "prefix" in row else {}
        output = _call(model, x[indices], t[indices], row, common.patch_grid(settings), **cached)
        outputs.update(zip(indices, output, strict=True))
    return torch.stack([outputs[index] for index in range(len(rows))])


def _call(model: Any, x: Tensor, t: Tensor, row: Conditioning, grid: tuple[int, int], **cache: Any) -> Tensor:
    """The model's output for the latents `x`, which all have the conditioning `row`."""
    size, tokens, _ = x.shape
    images = [each.to(x) for each in image_tokens.latents_in(row)]
    slots = row["vision_slots"].to(x.device)
    return model(
        hidden_states=torch.cat([*(image.flatten(1).T.expand(size, -1, -1) for image in images), x], dim=1),
        timestep=t,
        encoder_hidden_states=row["prompt_embeds"].to(x).repeat(size, 1, 1),
        img_shapes=[[*((1, *image.shape[1:]) for image in images), (1, *grid)]] * size,
        img_mask=torch.cat([slots, slots.new_ones(tokens // TOKENS_PER_SLOT)]).expand(size, -1),
        return_dict=False,
        **cache,
    )[0][:, -tokens:]

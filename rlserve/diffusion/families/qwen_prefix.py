"""Qwen-Image 2.1's transformer, called with its prefix cache.

The prompt and the input images come before the output's tokens and never attend to them. So their keys and values,
the prefix, are the same for every latent and timestep, and change only with the weights.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlserve.diffusion.families import common, image_tokens
from rlserve.diffusion.families.base import Conditioning
from rlserve.diffusion.settings import Settings
from rlserve.errors import ConfigError

TOKENS_PER_SLOT = 4  # an image position of the text encoder stands for 2x2 latent tokens


class _LayerCache:
    """What one block writes its keys and values to, or reads them from. Each is [B, tokens, heads, head size]."""

    def __init__(self) -> None:
        self.pair: tuple[Tensor, ...] = ()
        self.stored_with_gradients = False

    def store(self, keys: Tensor, values: Tensor) -> None:
        self.pair = keys, values
        self.stored_with_gradients = torch.is_grad_enabled()

    def get(self) -> tuple[Tensor, ...]:
        return self.pair


class _PrefixCache:
    """The transformer's `kv_cache`. It is no list or dict, which DDP and FSDP would pass on as a copy."""

    def __init__(self) -> None:
        self.layers: defaultdict[int, _LayerCache] = defaultdict(_LayerCache)

    def get_layer(self, index: int) -> _LayerCache:
        return self.layers[index]


def compute(model: Any, row: Conditioning, settings: Settings) -> Tensor:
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


def forward(model: Any, x: Tensor, t: Tensor, rows: Sequence[Conditioning], settings: Settings) -> Tensor:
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
        cached = (
            {"kv_cache": _filled(row["prefix"], len(indices)), "kv_cache_mode": "cached"} if "prefix" in row else {}
        )
        output = _call(model, x[indices], t[indices], row, common.patch_grid(settings), **cached)
        outputs.update(zip(indices, output, strict=True))
    return torch.stack([outputs[index] for index in range(len(rows))])


def _filled(prefix: Tensor, batch_size: int) -> _PrefixCache:
    cache = _PrefixCache()
    for index, pair in enumerate(prefix):
        cache.get_layer(index).store(*(tensor.expand(batch_size, -1, -1, -1) for tensor in pair))
    return cache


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

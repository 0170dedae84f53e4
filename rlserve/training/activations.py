"""The peak bytes of a forward pass, a decode and a backward pass, from running them at real size on the meta device.

This runs the family's own `predict` and `decode`, and adds up the tensors that are alive at once. The workspaces that
kernels allocate for themselves aren't seen.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rlserve.diffusion.families import image_tokens
from rlserve.diffusion.families.base import Conditioning, Family
from rlserve.diffusion.models import CLIP_TOKENS, text_width
from rlserve.diffusion.settings import Settings
from rlserve.engine.compiled.graphs import tensors_in

META = torch.device("meta")
_USUAL_TOKENS = 512  # for a model that never cuts a prompt
_RESIZED_SIDE = 1024  # with `input_size: auto`, an edit model reads an input image at about the area of this square
_CLIP_IMAGE_TOKENS = 257


class Sample:
    """One sample's inputs on the meta device, with the longest prompt that the settings allow."""

    def __init__(self, family: Family, settings: Settings, images: Sequence[tuple[int, int]]) -> None:
        """`family` holds a meta pipeline, and `images` are the heights and widths of the input images."""
        self._family = family
        self._settings = settings
        self._latent = family.noise(settings, torch.Generator(), torch.float32).to(META)
        self._conditioning = family.condition("", "", settings, lambda _: self._blank_prompt(len(images)))
        if images:
            self._conditioning |= self._blank_video(len(images)) if settings.frames else self._blank_images(images)

    def forward_bytes(self, denoiser: nn.Module, rows: int) -> int:
        with torch.no_grad(), _FusedAttention(), _Meter() as meter:
            self._predict(denoiser, rows)
        return meter.peak

    def decode_bytes(self, rows: int) -> int:
        with torch.no_grad(), _FusedAttention(), _Meter() as meter:
            latent = self._family.complete(self._latent, self._conditioning, self._settings)
            self._family.decode(torch.cat([latent] * rows), self._settings)
        return meter.peak

    def backward_bytes(self, denoiser: Any, rows: int, recomputes: bool, frozen_pass: bool, reduces_calls: bool) -> int:
        """One micro-batch, without the gradients that it leaves. A `frozen_pass` is a reference's, beside the graph.

        Where guidance calls the model twice, autograd holds the gradients of one call until it has the other's,
        unless the trainer `reduces_calls` one by one, as it does with sharded full weights.
        """
        if recomputes:
            denoiser.enable_gradient_checkpointing()
        else:
            denoiser.disable_gradient_checkpointing()
        shared = _weights_without_gradients(denoiser)

        def model(*args: Any, **kwargs: Any) -> Any:
            weights = _weights_without_gradients(denoiser) if reduces_calls else shared
            return torch.func.functional_call(denoiser, weights, args, kwargs)

        with torch.enable_grad(), _FusedAttention(), _Meter() as meter:
            loss = self._predict(model, rows).float().square().mean()
            if frozen_pass:
                with torch.no_grad():
                    self._predict(denoiser, rows)
            # `loss.backward()` would switch `_FusedAttention` off, and checkpointed blocks run again in there.
            torch.autograd.backward(torch.autograd.graph.get_gradient_edge(loss), torch.ones_like(loss))
        return meter.peak

    def _predict(self, denoiser: Any, rows: int) -> Tensor:
        family, settings = self._family, self._settings
        conditioning = family.prefill(denoiser, self._conditioning, settings)
        latents, timesteps = torch.cat([self._latent] * rows), self._empty(rows, dtype=torch.float32)
        return family.predict(denoiser, latents, timesteps, [conditioning] * rows, settings)

    def _blank_prompt(self, images: int) -> Conditioning:
        family, config = self._family, self._family.denoiser.config
        if not (width := text_width(config)):
            return {}
        if (tokens := self._settings.max_sequence_length) is None:
            seen_by_encoder = images * getattr(family, "text_encoder_area", 0) // 28**2
            tokens = CLIP_TOKENS if "cross_attention_dim" in config else _USUAL_TOKENS + seen_by_encoder
        elif "caption_projection_dim" in config:  # SD3 puts CLIP's tokens before T5's
            tokens += CLIP_TOKENS
        pooled = config.get("pooled_projection_dim") or 0
        if config.get("addition_embed_type") == "text_time":  # SDXL joins it to six embedded sizes
            pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        return {"prompt_embeds": self._empty(tokens, width), "pooled_prompt_embeds": self._empty(pooled)}

    def _blank_images(self, images: Sequence[tuple[int, int]]) -> Conditioning:
        patch, channels = self._settings.constants["patch"], self._latent.shape[-1] // 4
        if self._settings.input_size != "keep":
            images = [(_RESIZED_SIDE, _RESIZED_SIDE)] * len(images)
        return image_tokens.as_conditioning(self._empty(channels, h // patch * 2, w // patch * 2) for h, w in images)

    def _blank_video(self, images: int) -> Conditioning:
        config = self._family.denoiser.config
        _, channels, frames, *sides = self._latent.shape
        first_frame = self._settings.constants["token_timesteps"]  # or else further channels of every frame
        shape = (channels, 1) if first_frame else (config.in_channels - channels, frames)
        tokens = config.pos_embed_seq_len // images if config.pos_embed_seq_len else _CLIP_IMAGE_TOKENS
        return {
            "image_latents": self._empty(*shape, *sides),
            "image_embeds": self._empty(images, tokens, config.image_dim or 0),
        }

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or getattr(torch, self._settings.dtype), device=META)


def _weights_without_gradients(denoiser: nn.Module) -> dict[str, Tensor]:
    """Stand-ins for the trained weights, each of which drops its gradient as soon as that is complete."""
    weights = {name: each.detach() for name, each in denoiser.named_parameters() if each.requires_grad}
    for weight in weights.values():
        weight.requires_grad_().register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))
    return weights


class _FusedAttention(TorchFunctionMode):
    """On the meta device torch would compute the whole matrix of attention weights, which a GPU's kernels never do."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_attention if func is functional.scaled_dot_product_attention else func)(*args, **kwargs or {})


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value)[0]


class _Meter(TorchDispatchMode):
    """Counts the bytes of the storages that operations make, for as long as each lives."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._alive = 0
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta and args[0].dtype == torch.bool:
            return True  # a check, such as that the pixels are finite
        self._known.update(_meta_storages(args))
        result = func(*args, **kwargs or {})
        for storage in _meta_storages(result):
            if storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes: int) -> None:
        self._alive += nbytes
        self.peak = max(self.peak, self._alive)


def _meta_storages(value: Any) -> Iterator[torch.UntypedStorage]:
    return (each.untyped_storage() for each in tensors_in(value) if each.is_meta)

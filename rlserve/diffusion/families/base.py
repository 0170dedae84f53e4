"""What the engine and the trainer need from a model family. A family owns no loop and knows nothing of RL."""

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
from PIL.Image import Image
from torch import Tensor

from rlserve.diffusion.families.tokens import exceeds, with_prompt
from rlserve.diffusion.settings import Profile, Prompt, Sampling, Settings

# One prompt's tensors, without a batch dimension or padding that its pipeline wouldn't give it alone.
Conditioning = dict[str, Tensor]
Rows = Sequence[Conditioning]  # one for each row of a forward pass, all with the same keys
Forward = Callable[[Rows], Tensor]  # one call of the denoiser, on latents that are fixed already
Encode = Callable[[Prompt], Conditioning]  # `Family.encode` behind the engine's cache
# The key prefix of tensors that come from input images. Their shapes are equal in all rows of one call of `predict`.
FROM_IMAGES = "image_"
ONLY_DENOISER = "denoiser"


class Family(ABC):
    # Whether every adapted layer's input has the samples along its first dimension, once or tiled as
    # [negative; positive]. Only then can samples of different adapters share a batch.
    mixes_adapters: ClassVar[bool] = True
    # The `guidance_scale` past which `condition` adds the negative prompt. None if that scale is an input of the model.
    guided_above: ClassVar[float | None] = 1.0
    # How guidance runs the denoiser: once on a doubled batch, with one of the two halves first, or once for each half.
    guidance_layout: ClassVar[Literal["negative_first", "positive_first", "two_passes"]] = "negative_first"
    # The pipeline's class, if diffusers doesn't export it.
    pipeline_class: ClassVar[Any] = None
    # Packages that it needs beyond rlserve's own, each with the extra that installs it. A replica checks at start-up.
    needs: ClassVar[Mapping[str, str]] = {}
    # Networks that are loaded in float32 whatever the model's dtype, by the pipeline's names for them.
    float32_parts: ClassVar[tuple[str, ...]] = ()
    # What the pipeline passes to `scheduler.step` beside the generator, if that scheduler takes it.
    step_options: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline  # the diffusers pipeline

    @property
    def denoiser(self) -> Any:
        """The network that denoises, or the first of two."""
        for name in ("transformer", "transformer_2"):
            if (transformer := getattr(self.pipeline, name, None)) is not None:
                return transformer
        return self.pipeline.unet

    @property
    def denoisers(self) -> dict[str, Any]:
        """Every network that denoises, by the names that `denoiser_at` gives."""
        return {ONLY_DENOISER: self.denoiser}

    @staticmethod
    def denoiser_at(timestep: float, settings: Settings) -> str:
        """Which denoiser `predict` gets at this timestep. Where there are several, its name in the pipeline."""
        return ONLY_DENOISER

    @abstractmethod
    def profile(self) -> Profile:
        """Reads configs only: the pipeline's weights may be on the meta device."""

    def encode(self, prompt: Prompt, max_sequence_length: int | None) -> Conditioning:
        """One prompt through the text encoders. The engine caches the result by these two arguments.

        The default suits one text encoder whose `encode_prompt` gives the embeddings and the negative ones.
        """
        pipe, text = with_prompt(self.pipeline, prompt, tokenizer="text")
        embeds, _ = pipe.encode_prompt(text, do_classifier_free_guidance=False, max_sequence_length=max_sequence_length)
        return {"prompt_embeds": embeds[0]}

    def truncates(self, prompt: Prompt, sampling: Sampling, images: Sequence[tuple[int, int]] = ()) -> bool:
        """Whether the end of a prompt is cut off, beside input images of these sizes. It reads only tokenizers."""
        return exceeds(self.pipeline, prompt, sampling.max_sequence_length)

    def condition(self, prompt: Prompt, negative: Prompt | None, settings: Settings, encode: Encode) -> Conditioning:
        """All that `predict` needs for one prompt. Guidance is on if the result has `negative_prompt_embeds`."""
        conditioning = dict(encode(prompt))
        if self.guided_above is not None and (settings.guidance_scale or 0) > self.guided_above:
            conditioning |= as_negative(encode("" if negative is None else negative))
        return conditioning

    def condition_on_images(
        self, prompt: Prompt, negative: Prompt | None, images: Sequence[Image], settings: Settings, encode: Encode
    ) -> Conditioning:
        """`condition` for a prompt with input images, which are RGB. The engine caches the whole result."""
        raise NotImplementedError(f"{type(self).__name__}'s profile takes input images, but it can't encode them")

    @staticmethod
    def size_for(images: Sequence[tuple[int, int]], sampling: Sampling, profile: Profile) -> tuple[int, int]:
        """The output's default height and width, given those of a prompt's input images.

        It runs without the model, before any work, so it is also where images of an impossible size are refused.
        """
        return sampling.height, sampling.width

    @staticmethod
    def prefill(model: Any, conditioning: Conditioning, settings: Settings) -> Conditioning:
        """One prompt's conditioning as `predict` gets it, with the denoiser's work that no latent or step changes.

        The engine runs it once for a group, with its adapter active. The trainer runs it too, with gradients.
        """
        return conditioning

    @staticmethod
    def complete(latent: Tensor, conditioning: Conditioning, settings: Settings) -> Tensor:
        """One finished latent [1, ...] as `decode` gets it: with the parts that were given, and so never sampled."""
        return latent

    def noise(self, settings: Settings, generator: torch.Generator, dtype: torch.dtype) -> Tensor:
        """One initial latent [1, ...] of unit variance on the CPU, drawn as the pipeline draws it.

        It has `dtype`, unless the pipeline keeps its latents in another one. It isn't multiplied by
        `init_noise_sigma`, as some pipelines' `prepare_latents` would do.
        """
        scale = getattr(self.pipeline, "vae_scale_factor", 1)
        shape = 1, self.denoiser.config.in_channels, settings.height // scale, settings.width // scale
        return torch.randn(shape, generator=generator, dtype=dtype)

    def scheduler(self, settings: Settings) -> Any:
        """A new copy of the model's own scheduler, with its timesteps set on the CPU as the pipeline sets them."""
        scheduler = copy.deepcopy(self.pipeline.scheduler)
        scheduler.set_timesteps(settings.steps)
        return scheduler

    @classmethod
    def predict(cls, model: Any, latents: Tensor, timesteps: Tensor, conditioning: Rows, settings: Settings) -> Tensor:
        """The guided prediction that the pipeline hands its scheduler, for [B, ...] latents and [B] timesteps.

        The engine and the trainer both call this, and the latents may be fp32 when the model is `settings.dtype`.
        A family gives `make_forward`, or overrides this if its guidance is of another kind.
        """
        x, t = latents.to(getattr(torch, settings.dtype)), timesteps.to(latents.device)
        if "negative_prompt_embeds" not in conditioning[0]:
            return cls.make_forward(model, x, t, conditioning, settings)(conditioning)

        def doubled(rows: Rows) -> Sequence[Tensor]:
            return cls.make_forward(model, torch.cat([x, x]), t.repeat(2), rows, settings)(rows).chunk(2)

        if cls.guidance_layout == "negative_first":
            negative, positive = doubled([*negatives(conditioning), *conditioning])
        elif cls.guidance_layout == "positive_first":
            positive, negative = doubled([*conditioning, *negatives(conditioning)])
        else:
            forward = cls.make_forward(model, x, t, conditioning, settings)
            positive, negative = forward(conditioning), forward(negatives(conditioning))
        return cls.combine(positive, negative, t, settings)

    @staticmethod
    def make_forward(model: Any, x: Tensor, timesteps: Tensor, conditioning: Rows, settings: Settings) -> Forward:
        """A function that runs the denoiser on the latents `x`, given the rows' prompts or their negative ones.

        What both passes of guidance share is computed once, outside that function. The trainer runs it too, with
        gradients, so it does nothing with `model` but call it.
        """
        raise NotImplementedError("a family needs either make_forward or predict")

    @staticmethod
    def combine(positive: Tensor, negative: Tensor, timesteps: Tensor, settings: Settings) -> Tensor:
        """The guided prediction, from those for the prompt and for the negative prompt."""
        assert settings.guidance_scale is not None
        return negative + settings.guidance_scale * (positive - negative)

    @abstractmethod
    def decode(self, latents: Tensor, settings: Settings) -> Tensor:
        """uint8 [B, 3, H, W], or [B, T, 3, H, W] for videos. Runs on a thread of its own, beside `predict`."""


def as_negative(conditioning: Conditioning) -> Conditioning:
    return {f"negative_{key}": value for key, value in conditioning.items()}


def unguided(conditioning: Conditioning) -> Conditioning:
    """Without the negative prompt's tensors, so that `predict` leaves out the unconditional pass."""
    return {key: value for key, value in conditioning.items() if not key.startswith("negative_")}


def negatives(rows: Rows) -> list[Conditioning]:
    """Each row with its negative tensors in place of the positive ones, where it has them."""
    return [{key: row.get(f"negative_{key}", value) for key, value in row.items()} for row in rows]


def conditioning_shapes(conditioning: Conditioning, prefix: str = "") -> Hashable:
    """Equal for samples that can share a forward pass without padding, judging by the keys that start with `prefix`.

    Padding is masked, but attention then sums in another order, or takes another kernel. In bf16 a sample's log-prob
    would depend on the longest prompt beside it, by more than a usual clip range.
    """
    return tuple((key, value.shape) for key, value in sorted(conditioning.items()) if key.startswith(prefix))


def autocast(device: torch.device, settings: Settings) -> contextlib.AbstractContextManager[Any]:
    """The context that `predict` runs in, for the service and the trainer alike."""
    if settings.autocast is None:
        return contextlib.nullcontext()
    return torch.autocast(device.type, getattr(torch, settings.autocast), cache_enabled=False)

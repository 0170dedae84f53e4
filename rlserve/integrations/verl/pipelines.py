"""One of verl's `generate` calls as the arguments of `rollout`, and the batch as its reply.

verl-omni has a rollout pipeline for each model, with its own parameters and reply. A class here stands in for each.
"""

import functools
import json
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pixel_unshuffle

from rlserve.diffusion import pictures
from rlserve.diffusion.attachments import InputImage
from rlserve.diffusion.batch import Batch
from rlserve.diffusion.families.common import patch_grid
from rlserve.diffusion.settings import Profile, fingerprint
from rlserve.errors import InvalidRequestError
from rlserve.integrations.verl import replies
from rlserve.integrations.verl.job import FLUX, QWEN_21, QWEN_EDIT, QWEN_IMAGE, SD3, WAN, VerlJob
from rlserve.integrations.verl.replies import VerlOutput
from rlserve.integrations.verl.sampling import Params, draw_window, eligible_steps, is_set, read_params

_FLUX_GUIDANCE = 3.5


class Call(NamedTuple):
    """The inputs of `generate` that some model takes."""

    prompt_ids: Any = None
    negative_prompt_ids: Any = None
    extra_prompt_ids: Any = None
    negative_extra_prompt_ids: Any = None
    image_data: Any = None


class OmniPipeline(ABC):
    params_class: ClassVar[type[Params]] = Params
    takes_images: ClassVar[bool] = False
    shares_noise: ClassVar[bool] = False  # whether verl-omni starts a prompt's samples from one latent
    rounds_size: ClassVar[bool] = True  # whether it rounds a side down to one that the model takes

    def __init__(self, job: VerlJob, profile: Profile) -> None:
        self.job = job
        self.profile = profile

    def read_params(self, values: Mapping[str, Any]) -> Params:
        return read_params(values, self.params_class)

    def arguments(self, params: Params, **inputs: Any) -> dict[str, Any]:
        given = {name: value for name, value in inputs.items() if is_set(value)}
        for name in given:  # videos, audio, masks
            if name not in Call._fields or (name == "image_data" and not self.takes_images):
                raise InvalidRequestError(f"{name} was given; rlserve takes none for {self.job.architecture}", name)
        own = self.own_arguments(params, Call(**given))
        group = fingerprint(own["prompts"][0], params.global_steps, params.sde_window_seed)
        arguments = {
            "height": self._side(params.height),
            "width": self._side(params.width),
            "steps": params.num_inference_steps,
            "max_sequence_length": params.max_sequence_length,
            "sampler": params.sde_type,
            "noise_level": params.noise_level,
            "window": list(draw_window(self.job, params, group)),
            "seeds": None if params.seed is None else [params.seed],
            "images": self._wants_pixels(params),
        }
        if self._same_noise(params):
            arguments["noise_seeds"] = [int(group[:8], 16)]
        return arguments | own

    @abstractmethod
    def own_arguments(self, params: Any, call: Call) -> dict[str, Any]:
        """The prompts, the guidance, and whatever else is particular to the model. `params` is a `params_class`."""

    def reply(self, batch: Batch, params: Any) -> VerlOutput:
        return replies.reply(batch, params, self.job.algorithm)

    def _wants_pixels(self, params: Params) -> bool:
        kind = "video" if self.job.architecture == WAN else "image"
        preview, latent = replies.artifact_names(kind)
        requested = params.requested_outputs or []
        if unknown := set(requested) - {preview, latent}:
            raise InvalidRequestError(
                f"requested_outputs has {min(unknown)!r}, and this model gives {preview} and {latent}",
                "requested_outputs",
            )
        return params.output_type != "latent" or preview in requested

    def _side(self, asked: int) -> int:
        multiple = self.profile.size_multiple
        return asked // multiple * multiple if self.rounds_size and asked >= multiple else asked

    def _same_noise(self, params: Params) -> bool:
        if self.job.options.same_noise is None:
            return self.shares_noise
        # At level 0, as in validation, a group would be one image.
        return self.job.options.same_noise and params.noise_level > 0


class OmniSD3(OmniPipeline):
    rounds_size = False

    def own_arguments(self, params: Params, call: Call) -> dict[str, Any]:
        if not call.extra_prompt_ids or (call.negative_prompt_ids is not None and not call.negative_extra_prompt_ids):
            raise _needs_extra_tokenizers("SD3", "tokenizer_3")
        return _prompts(call.extra_prompt_ids, call.negative_extra_prompt_ids) | _guidance(params, "guidance_scale")


class OmniQwenImage(OmniPipeline):
    def own_arguments(self, params: Params, call: Call) -> dict[str, Any]:
        prompts = _prompts_for_one_encoder("Qwen-Image", call, "true_cfg_scale", params.true_cfg_scale)
        return prompts | _guidance(params, "true_cfg_scale")


class OmniQwen21(OmniQwenImage):
    """Qwen-Image 2.1, from text alone."""

    def own_arguments(self, params: Params, call: Call) -> dict[str, Any]:
        return super().own_arguments(params, call) | {"max_sequence_length": None}  # this model never cuts a prompt

    def reply(self, batch: Batch, params: Params) -> VerlOutput:
        output = super().reply(batch, params)
        fields = output.extra_fields
        slots = {name: fields.pop(name) for name in list(fields) if name.endswith("vision_slots")}
        if self.job.algorithm == "diffusion_nft":  # its trainer also edits, so it needs these fields, left empty
            fields |= {name.replace("vision_slots", "prompt_token_tags"): tags for name, tags in slots.items()}
            fields["target_image_shape"] = torch.tensor([1, *patch_grid(batch.settings)])
            fields["condition_image_shapes"] = torch.zeros(4, 3, dtype=torch.long)  # it has room for four
            fields["condition_image_rows"] = torch.empty(0, batch.final_latents.shape[-1])
            fields["condition_image_row_count"] = torch.tensor([0])
        return output


class OmniQwenEdit(OmniQwenImage):
    """Qwen-Image-Edit-Plus. Its token ids already hold a placeholder for each of the image's patches."""

    takes_images = True

    def own_arguments(self, params: Params, call: Call) -> dict[str, Any]:
        if (count := len(call.image_data or ())) != 1:
            raise InvalidRequestError(
                f"image_data has {count} images; verl-omni trains Qwen-Image-Edit on one for each prompt", "image_data"
            )
        with pictures.naming("the input image", "image_data"):
            image = InputImage(pictures.as_array(call.image_data[0]))
        height, width = image.size
        # The trainer stacks the images' tokens, and gives all the rows of a pass one grid of positions.
        if _resized(width / height) != _resized(params.width / params.height):
            raise InvalidRequestError(
                f"image_data has an image of {width}x{height}; verl-omni's trainer needs the aspect "
                f"ratio of the output, {params.width}x{params.height}. Pad or crop the data set's images to that",
                "image_data",
            )
        return super().own_arguments(params, call) | {"input_images": [[image]]}

    def reply(self, batch: Batch, params: Params) -> VerlOutput:
        output = super().reply(batch, params)
        patches = pixel_unshuffle(output.extra_fields.pop("image_latents_0"), 2)  # [channels, rows, columns]
        output.extra_fields["condition_image_latents"] = patches.flatten(1).T.contiguous()
        output.extra_fields["img_shapes"] = [(1, *patch_grid(batch.settings)), (1, *patches.shape[1:])]
        return output


class FluxParams(Params):
    shift: float = Field(default=3.0, gt=0)
    timestep_fraction: float = Field(default=0.6, gt=0, le=1)
    sde_type: str = "dance_sde"


class OmniFlux(OmniPipeline):
    """FLUX.1 under DanceGRPO: every step is stochastic, and the trainer gets a random subset of them.

    verl-omni decodes the clean latent that the last step predicts, which is where that step leads without noise.
    """

    params_class = FluxParams
    shares_noise = True

    def own_arguments(self, params: FluxParams, call: Call) -> dict[str, Any]:
        if not call.extra_prompt_ids:
            raise _needs_extra_tokenizers("FLUX.1", "tokenizer_2")
        if params.sde_window_size is not None:
            raise InvalidRequestError(
                "verl-omni trains FLUX.1 on a random subset of all steps: set sde_window_size=null", "sde_window_size"
            )
        if (params.true_cfg_scale or 1) > 1:
            raise InvalidRequestError(
                "verl-omni's trainer gives FLUX.1 no negative prompt: leave true_cfg_scale at 1", "true_cfg_scale"
            )
        scale = params.guidance_scale
        if scale is None and "guidance_scale" in self.profile.defaults:  # schnell has none
            if params.noise_level:
                raise InvalidRequestError(
                    f"with guidance_scale unset, FLUX.1 would be sampled at {_FLUX_GUIDANCE} and verl-omni's "
                    "trainer would score it at 1: set actor_rollout_ref.rollout.pipeline.guidance_scale",
                    "guidance_scale",
                )
            scale = _FLUX_GUIDANCE
        sigmas, _ = _dance_schedule(
            self.job.scheduler_config, params.num_inference_steps, params.shift, shifts_again=False
        )
        return _prompts(call.extra_prompt_ids, None) | {"guidance_scale": scale, "sigmas": sigmas}

    def reply(self, batch: Batch, params: FluxParams) -> VerlOutput:
        output = super().reply(batch, params)
        fields = output.extra_fields
        grid = 1, *patch_grid(batch.settings)
        fields["image_ids"] = torch.cartesian_prod(*map(torch.arange, grid)).to(fields["prompt_embeds"])
        fields["text_ids"] = fields["prompt_embeds"].new_zeros(len(fields["prompt_embeds"]), 3)
        if recorded := batch.step_indices.shape[1]:
            count = max(1, int(recorded * params.timestep_fraction))
            chosen = random.Random(int(batch.seeds[0])).sample(range(recorded), count)
            fields["all_latents"] = batch.latents[0, chosen]
            fields["all_next_latents"] = batch.next_latents[0, chosen]
            fields["all_timesteps"] = batch.timesteps[0, chosen]
            if output.log_probs is not None:
                output.log_probs = output.log_probs[chosen]
        return output


class WanParams(Params):
    num_frames: int = Field(default=81, ge=1)
    frame_rate: float = Field(default=24.0, gt=0)  # the reply only declares it
    guidance_scale: float = 5.0
    guidance_scale_2: float | None = None
    shift: float = Field(default=5.0, gt=0)
    noise_level: float = Field(default=1.2, ge=0)
    sde_type: str = "dance_sde"


class OmniWan(OmniPipeline):
    """Wan from text, under DanceGRPO."""

    params_class = WanParams
    shares_noise = True

    def own_arguments(self, params: WanParams, call: Call) -> dict[str, Any]:
        sigmas, timesteps = self._schedule(params)
        if params.noise_level:
            self._check_trainable(params, timesteps)
        stride = self.profile.frame_multiple
        return _prompts_for_one_encoder("Wan", call, "guidance_scale", params.guidance_scale) | {
            "frames": params.num_frames // stride * stride + 1,
            "guidance_scale": params.guidance_scale,
            "guidance_scale_2": params.guidance_scale_2,
            "sigmas": sigmas,
            "integer_timesteps": True,  # the trainer truncates them before it calls the denoiser
        }

    def reply(self, batch: Batch, params: WanParams) -> VerlOutput:
        output = super().reply(batch, params)
        if "all_timesteps" in output.extra_fields:  # the trainer looks up a step's sigma by its exact timestep
            output.extra_fields["all_timesteps"] = self._schedule(params)[1][batch.step_indices[0]]
        return output

    def _schedule(self, params: WanParams) -> tuple[list[float], Tensor]:
        return _dance_schedule(self.job.scheduler_config, params.num_inference_steps, params.shift)

    def _check_trainable(self, params: WanParams, timesteps: Tensor) -> None:
        """Checks every window that could be drawn, so that a wrong job fails at its first sample."""
        if max(params.guidance_scale, 1) != max(params.true_cfg_scale or 1, 1):
            raise InvalidRequestError(
                f"Wan would be sampled with guidance_scale {params.guidance_scale:g}, and verl-omni's trainer would "
                f"score it with true_cfg_scale {params.true_cfg_scale or 1:g}: give both the same value",
                "true_cfg_scale",
            )
        if (boundary := self.profile.constants["boundary"]) is None:
            return
        first_denoisers = int((timesteps.floor() >= boundary).sum())
        if eligible_steps(params).stop > first_denoisers:
            raise InvalidRequestError(
                f"transformer_2 takes this model's steps from {first_denoisers} on, and verl-omni's trainer would "
                f"score them with transformer: set sde_window_size, and keep sde_window_range within "
                f"[0, {first_denoisers}]",
                "sde_window_range",
            )


_PIPELINES: dict[str, type[OmniPipeline]] = {
    SD3: OmniSD3,
    QWEN_IMAGE: OmniQwenImage,
    QWEN_EDIT: OmniQwenEdit,
    QWEN_21: OmniQwen21,
    WAN: OmniWan,
    FLUX: OmniFlux,
}


def pipeline_for(job: VerlJob, profile: Profile) -> OmniPipeline:
    """`profile` is that of the service's model."""
    return _PIPELINES[job.architecture](job, profile)


def _prompts(prompt: Any, negative: Any) -> dict[str, Any]:
    return {"prompts": [prompt], "negative_prompt": None if negative is None else [negative]}


def _guidance(params: Params, own: str) -> dict[str, float]:
    """In verl an unset scale means no guidance, not the pipeline's default.

    The scale that isn't the model's `own` is passed on only if it is above 1, so that the service refuses it.
    """
    scales = {name: getattr(params, name) or 1.0 for name in ("guidance_scale", "true_cfg_scale")}
    return {name: scale for name, scale in scales.items() if name == own or scale > 1}


def _prompts_for_one_encoder(model: str, call: Call, scale_name: str, scale: float | None) -> dict[str, Any]:
    if call.extra_prompt_ids:
        raise InvalidRequestError(f"{model} has one text encoder: unset extra_tokenizers", "extra_prompt_ids")
    if call.negative_prompt_ids is None and (scale or 0) > 1:
        raise InvalidRequestError(f"{scale_name} above 1 needs a negative_prompt in the data set", scale_name)
    return _prompts(call.prompt_ids, call.negative_prompt_ids)


def _needs_extra_tokenizers(model: str, t5_folder: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{model} needs token ids for each text encoder: set actor_rollout_ref.model.extra_tokenizers="
        f"{{clip: {{path: tokenizer, max_length: 77}}, t5: {{path: {t5_folder}, max_length: 256}}}}",
        "extra_prompt_ids",
    )


def _resized(aspect_ratio: float) -> tuple[int, int]:
    """The sides, in units of 32 pixels, that the pipeline gives an input image: their product is about 1024²."""
    return round(32 * math.sqrt(aspect_ratio)), round(32 / math.sqrt(aspect_ratio))


@functools.lru_cache(maxsize=16)
def _dance_schedule(
    config: str, steps: int, shift: float, shifts_again: bool = True
) -> tuple[list[float], torch.Tensor]:
    """The sigmas and timesteps of verl-omni's DanceGRPO pipelines, which aren't the scheduler's own.

    They are an even grid from 1 to 0, shifted, and then set on a scheduler with this config. With `shifts_again`, that
    scheduler applies its own `shift` on top. A UniPC config has none. The trainer finds a step by comparing timesteps
    for equality, so this must round as it does, in fp32.
    """
    from diffusers import FlowMatchEulerDiscreteScheduler  # here, since it takes seconds

    even = torch.tensor(np.linspace(1, 0, steps + 1)[:-1], dtype=torch.float32)
    changes = {} if shifts_again else {"shift": 1.0, "use_dynamic_shifting": False}
    scheduler = FlowMatchEulerDiscreteScheduler.from_config(json.loads(config), **changes)
    scheduler.set_timesteps(sigmas=(shift * even / (1 + (shift - 1) * even)).numpy())
    return scheduler.sigmas[:-1].tolist(), scheduler.timesteps

"""One of verl's `generate` calls as the arguments of `rollout`, and the batch as its reply."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from rlserve.diffusion.batch import Batch
from rlserve.diffusion.settings import Profile, fingerprint
from rlserve.errors import InvalidRequestError
from rlserve.integrations.verl import replies, sampling
from rlserve.integrations.verl.job import WAN, VerlJob
from rlserve.integrations.verl.sampling import Params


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
        return sampling.read_params(values, self.params_class)

    def arguments(self, params: Params, **inputs: Any) -> dict[str, Any]:
        given = {name: value for name, value in inputs.items() if sampling.is_set(value)}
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
            "window": list(sampling.draw_window(self.job, params, group)),
            "seeds": None if params.seed is None else [params.seed],
            "images": self._wants_pixels(params),
        }
        if self._same_noise(params):
            arguments["noise_seeds"] = [int(group[:8], 16)]
        return arguments | own

    @abstractmethod
    def own_arguments(self, params: Any, call: Call) -> dict[str, Any]:
        """The prompts, the guidance, and whatever else is particular to the model. `params` is a `params_class`."""

    def reply(self, batch: Batch, params: Any) -> replies.VerlOutput:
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


def prompts(prompt: Any, negative: Any) -> dict[str, Any]:
    return {"prompts": [prompt], "negative_prompt": None if negative is None else [negative]}


def guidance(params: Params, own: str) -> dict[str, float]:
    """In verl an unset scale means no guidance, not the pipeline's default.

    The scale that isn't the model's `own` is passed on only if it is above 1, so that the service refuses it.
    """
    scales = {name: getattr(params, name) or 1.0 for name in ("guidance_scale", "true_cfg_scale")}
    return {name: scale for name, scale in scales.items() if name == own or scale > 1}


def prompts_for_one_encoder(model: str, call: Call, scale_name: str, scale: float | None) -> dict[str, Any]:
    if call.extra_prompt_ids:
        raise InvalidRequestError(f"{model} has one text encoder: unset extra_tokenizers", "extra_prompt_ids")
    if call.negative_prompt_ids is None and (scale or 0) > 1:
        raise InvalidRequestError(f"{scale_name} above 1 needs a negative_prompt in the data set", scale_name)
    return prompts(call.prompt_ids, call.negative_prompt_ids)


def needs_extra_tokenizers(model: str, t5_folder: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{model} needs token ids for each text encoder: set actor_rollout_ref.model.extra_tokenizers="
        f"{{clip: {{path: tokenizer, max_length: 77}}, t5: {{path: {t5_folder}, max_length: 256}}}}",
        "extra_prompt_ids",
    )

"""Wan from text, under DanceGRPO."""

from typing import Any

from pydantic import Field
from torch import Tensor

from rlserve.diffusion.batch import Batch
from rlserve.errors import InvalidRequestError
from rlserve.integrations.verl.pipelines import dance
from rlserve.integrations.verl.pipelines.base import Call, OmniPipeline, prompts_for_one_encoder
from rlserve.integrations.verl.replies import VerlOutput
from rlserve.integrations.verl.sampling import Params, eligible_steps


class WanParams(Params):
    num_frames: int = Field(default=81, ge=1)
    frame_rate: float = Field(default=24.0, gt=0)  # the reply only declares it
    guidance_scale: float = 5.0
    guidance_scale_2: float | None = None
    shift: float = Field(default=5.0, gt=0)
    noise_level: float = Field(default=1.2, ge=0)
    sde_type: str = "dance_sde"


class OmniWan(OmniPipeline):
    params_class = WanParams
    shares_noise = True

    def own_arguments(self, params: WanParams, call: Call) -> dict[str, Any]:
        sigmas, timesteps = self._schedule(params)
        if params.noise_level:
            _check_guidance(params)
            self._check_denoiser(params, timesteps)
        stride = self.profile.frame_multiple
        return prompts_for_one_encoder("Wan", call, "guidance_scale", params.guidance_scale) | {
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
        return dance.schedule(self.job.scheduler_config, params.num_inference_steps, params.shift)

    def _check_denoiser(self, params: WanParams, timesteps: Tensor) -> None:
        """Whichever window is drawn, so that a job fails at its first sample."""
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


def _check_guidance(params: WanParams) -> None:
    if max(params.guidance_scale, 1) != max(params.true_cfg_scale or 1, 1):
        raise InvalidRequestError(
            f"Wan would be sampled with guidance_scale {params.guidance_scale:g}, and verl-omni's trainer would score "
            f"it with true_cfg_scale {params.true_cfg_scale or 1:g}: give both the same value",
            "true_cfg_scale",
        )

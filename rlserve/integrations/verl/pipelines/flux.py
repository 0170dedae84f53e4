"""FLUX.1 under DanceGRPO: every step is stochastic, and the trainer gets a random subset of them."""

import random
from typing import Any

import torch
from pydantic import Field

from rlserve.diffusion.batch import Batch
from rlserve.diffusion.families.common import patch_grid
from rlserve.errors import InvalidRequestError
from rlserve.integrations.verl.pipelines import dance
from rlserve.integrations.verl.pipelines.base import Call, OmniPipeline, needs_extra_tokenizers, prompts
from rlserve.integrations.verl.replies import VerlOutput
from rlserve.integrations.verl.sampling import Params

_DEFAULT_GUIDANCE = 3.5


class FluxParams(Params):
    shift: float = Field(default=3.0, gt=0)
    timestep_fraction: float = Field(default=0.6, gt=0, le=1)
    sde_type: str = "dance_sde"


class OmniFlux(OmniPipeline):
    """verl-omni decodes the clean latent that the last step predicts, which is where that step leads without noise."""

    params_class = FluxParams
    shares_noise = True

    def own_arguments(self, params: FluxParams, call: Call) -> dict[str, Any]:
        if not call.extra_prompt_ids:
            raise needs_extra_tokenizers("FLUX.1", "tokenizer_2")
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
                    f"with guidance_scale unset, FLUX.1 would be sampled at {_DEFAULT_GUIDANCE} and verl-omni's "
                    "trainer would score it at 1: set actor_rollout_ref.rollout.pipeline.guidance_scale",
                    "guidance_scale",
                )
            scale = _DEFAULT_GUIDANCE
        sigmas, _ = dance.schedule(
            self.job.scheduler_config, params.num_inference_steps, params.shift, shifts_again=False
        )
        return prompts(call.extra_prompt_ids, None) | {"guidance_scale": scale, "sigmas": sigmas}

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

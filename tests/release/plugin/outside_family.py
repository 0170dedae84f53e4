"""Another package's model family, written from docs/models.md of release 0.1.0 with `sd3.py` as its start."""

import diffusers
import torch

from rlserve.diffusion.families import Family, common
from rlserve.diffusion.families.tokens import with_prompt
from rlserve.diffusion.settings import Profile


class OutsidePipeline(diffusers.StableDiffusion3Pipeline):
    """diffusers doesn't export it, so only this family can serve it."""


class Outside(Family):
    pipeline_class = OutsidePipeline
    mixes_adapters = False

    def profile(self):
        pipe, config = self.pipeline, self.denoiser.config
        patch = pipe.vae_scale_factor * config.patch_size
        return Profile(
            family=type(pipe).__name__,
            schedule=common.flow_schedule(pipe.scheduler),
            defaults=common.sides(pipe.default_sample_size, pipe.vae_scale_factor)
            | common.call_defaults(pipe, "guidance_scale", "max_sequence_length")
            | common.shift_default(pipe.scheduler),
            prompted=True,
            negatives=True,
            size_multiple=patch,
            max_side=config.pos_embed_max_size * patch,
            max_steps=common.max_steps(pipe.scheduler),
            max_sequence_length=512,
            values_per_pixel=config.in_channels / pipe.vae_scale_factor**2,
            constants={"patch": patch, "channels": config.in_channels},
        )

    def encode(self, prompt, max_sequence_length):
        pipe, text = with_prompt(self.pipeline, prompt, tokenizer="clip", tokenizer_2="clip_2", tokenizer_3="t5")
        embeds, _, pooled, _ = pipe.encode_prompt(
            text, None, None, do_classifier_free_guidance=False, max_sequence_length=max_sequence_length
        )
        return {"prompt_embeds": embeds[0], "pooled_prompt_embeds": pooled[0]}

    def condition(self, prompt, negative, settings, encode):
        conditioning = super().condition(prompt, negative, settings, encode)
        assert ("negative_prompt_embeds" in conditioning) == (settings.guidance_scale > 1)
        return conditioning

    def noise(self, settings, generator, dtype):
        channels, cpu = settings.constants["channels"], torch.device("cpu")
        return self.pipeline.prepare_latents(1, channels, settings.height, settings.width, dtype, cpu, generator)

    def scheduler(self, settings):
        scheduler = common.flow_scheduler(self.pipeline.scheduler, settings)
        scheduler.set_timesteps(settings.steps)
        return scheduler

    @staticmethod
    def predict(model, latents, timesteps, conditioning, settings):
        rows, columns = common.patch_grid(settings)
        assert latents.shape[1:] == (settings.constants["channels"], 2 * rows, 2 * columns)

        def forward(x, t, prompts):
            return model(
                hidden_states=x,
                timestep=t,
                encoder_hidden_states=common.stack(prompts, "prompt_embeds", x),
                pooled_projections=common.stack(prompts, "pooled_prompt_embeds", x),
                return_dict=False,
            )[0]

        return common.guided(forward, latents, timesteps, conditioning, settings)

    def decode(self, latents, settings):
        return common.to_uint8(common.vae_decode(self.pipeline.vae, latents))

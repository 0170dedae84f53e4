"""What diffusers and PEFT give for the stored model. Nothing here uses rlserve."""

import math
from pathlib import Path

import numpy as np
import torch
from diffusers import StableDiffusion3Pipeline
from peft import PeftModel

STORED = Path(__file__).parent / "stored"
QUICK = {"steps": 3, "max_sequence_length": 8, "guidance_scale": 2.0}


def difference(one, other):
    """The largest difference of two images, in grey levels."""
    return int(np.abs(np.asarray(one, dtype=int) - np.asarray(other, dtype=int)).max())


class Reference:
    """`adapter` is a name in stored/adapters, a PEFT folder, or None for the base model."""

    def __init__(self, adapter=None):
        self.pipeline = StableDiffusion3Pipeline.from_pretrained(STORED / "model")
        self.pipeline.set_progress_bar_config(disable=True)
        self.model = self.pipeline.transformer
        if adapter is not None:
            self.model = PeftModel.from_pretrained(self.model, STORED / "adapters" / adapter, is_trainable=True).eval()

    def image(self, prompt, seed, steps, scale=1.0, **options):
        generator = torch.Generator().manual_seed(seed)
        return self.pipeline(
            prompt, num_inference_steps=steps, generator=generator, joint_attention_kwargs={"scale": scale}, **options
        ).images[0]

    @torch.no_grad()
    def log_probs(self, prompt, latents, next_latents, step_indices, *, steps, guidance_scale, **encoding):
        """Of one sample's recorded steps, under Flow-GRPO's SDE at the noise level 0.7."""
        positive, negative, pooled, negative_pooled = self.pipeline.encode_prompt(prompt, None, None, **encoding)
        scheduler = self.pipeline.scheduler
        scheduler.set_timesteps(steps)
        values = []
        for x, following, i in zip(latents, next_latents, step_indices.tolist(), strict=True):
            unguided, guided = self.model(
                hidden_states=torch.stack([x, x]),
                timestep=scheduler.timesteps[i].expand(2),
                encoder_hidden_states=torch.cat([negative, positive]),
                pooled_projections=torch.cat([negative_pooled, pooled]),
            ).sample
            velocity = unguided + guidance_scale * (guided - unguided)
            sigma, after = scheduler.sigmas[i : i + 2].tolist()
            diffusion = 0.7**2 * sigma / (1 - (after if i == 0 else sigma))
            mean = x + (velocity + diffusion / (2 * sigma) * (x + (1 - sigma) * velocity)) * (after - sigma)
            values.append(torch.distributions.Normal(mean, math.sqrt(diffusion * (sigma - after))).log_prob(following))
        return torch.stack(values).flatten(1).mean(dim=1)

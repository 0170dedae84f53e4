"""A plain GRPO loop on diffusers and PEFT, which does Flow-Factory's work where that isn't installed."""

import math

import diffusers
import torch
from peft import LoraConfig, get_peft_model

from benchmarks.measure import timed
from benchmarks.step import recipe as common
from rlserve.rewards.kinds.pixels import color


class PlainLoop:
    def __init__(self, recipe, prompts):
        self.recipe, self.dtype = recipe, getattr(torch, recipe.dtype)
        self.pipe = diffusers.StableDiffusion3Pipeline.from_pretrained(recipe.model, dtype=self.dtype).to(recipe.device)
        lora = LoraConfig(
            r=common.RANK, lora_alpha=common.ALPHA, target_modules=common.TARGETS, init_lora_weights="gaussian"
        )
        self.model = get_peft_model(self.pipe.transformer, lora, autocast_adapter_dtype=False)
        self.weights = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, common.LEARNING_RATE, weight_decay=common.WEIGHT_DECAY)
        with torch.no_grad():
            self.text, _, self.pooled, _ = self.pipe.encode_prompt(
                ["", *prompts], None, None, do_classifier_free_guidance=False, max_sequence_length=common.T5_TOKENS
            )
        self.pipe.scheduler.set_timesteps(common.STEPS, recipe.device)
        self.sigmas = self.pipe.scheduler.sigmas.tolist()
        self.transitions, self.rewards = [], []  # of each micro-batch

    def gaussian(self, x, prompts, i):
        """The mean and the standard deviation of the latents after step `i`. `prompts` are rows of `self.text`."""
        rows = torch.cat([torch.zeros_like(prompts), prompts])
        free, led = self.model(
            hidden_states=torch.cat([x, x]).to(self.dtype),
            encoder_hidden_states=self.text[rows],
            pooled_projections=self.pooled[rows],
            timestep=self.pipe.scheduler.timesteps[i].expand(len(rows)),
        ).sample.chunk(2)
        v = (free + common.GUIDANCE * (led - free)).float()
        sigma, dt = self.sigmas[i], self.sigmas[i + 1] - self.sigmas[i]
        g = common.NOISE * math.sqrt(sigma / (1 - sigma)) if i in common.WINDOW else 0
        return x * (1 + g * g * dt / (2 * sigma)) + v * (1 + g * g * (1 - sigma) / (2 * sigma)) * dt, g * math.sqrt(-dt)

    @torch.no_grad()
    def sample(self, step):
        config, vae, device = self.pipe.transformer.config, self.pipe.vae, self.recipe.device
        self.transitions, self.rewards = [], []
        groups = 1 + common.GROUPS * step + torch.arange(common.GROUPS, device=device)
        for prompts in groups.repeat_interleave(common.N).split(self.recipe.micro_batch):
            x = torch.randn(len(prompts), config.in_channels, config.sample_size, config.sample_size, device=device)
            self.transitions.append([])
            for i in range(common.STEPS):
                mean, std = self.gaussian(x, prompts, i)
                following = mean + std * torch.randn_like(mean) if std else mean
                if std:
                    self.transitions[-1].append((x, prompts, i, following, log_prob(following, mean, std)))
                x = following
            pixels = vae.decode((x / vae.config.scaling_factor + vae.config.shift_factor).to(self.dtype)).sample
            self.rewards.append(color((pixels.float() / 2 + 0.5).clamp(0, 1) * 255, [], 0))

    def update(self):
        rewards = torch.cat(self.rewards).view(common.GROUPS, common.N)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
        advantages = advantages.flatten().clamp(-common.MAX_ADVANTAGE, common.MAX_ADVANTAGE)
        for transitions, advantage in zip(self.transitions, advantages.split(self.recipe.micro_batch), strict=True):
            for x, prompts, i, following, sampled in transitions:
                ratio = (log_prob(following, *self.gaussian(x, prompts, i)) - sampled).exp()
                clipped = ratio.clamp(1 - common.CLIP_RANGE, 1 + common.CLIP_RANGE)
                loss = torch.maximum(-advantage * ratio, -advantage * clipped)
                (loss.sum() / (len(advantages) * len(transitions))).backward()
        torch.nn.utils.clip_grad_norm_(self.weights, common.MAX_GRAD_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()


def log_prob(x, mean, std):
    return torch.distributions.Normal(mean, std, validate_args=False).log_prob(x).mean((1, 2, 3))


def train(recipe, folder, finished):
    loop = PlainLoop(recipe, recipe.write_prompts(folder / "prompts.txt"))
    for step in range(recipe.steps):
        finished(sampling_seconds=timed(lambda step=step: loop.sample(step)), update_seconds=timed(loop.update))

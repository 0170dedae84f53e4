"""Rollouts on two replicas, against the trainer sampling for itself as Flow-GRPO does."""

import asyncio
import math
from functools import partial

import torch

import rlserve
from benchmarks import models
from benchmarks.measure import agree, compare, in_turns, timed
from tests import toys

N, STEPS, GUIDANCE, NOISE = 8, 10, 4.5, 0.7
TOKENS = 256 if torch.cuda.is_available() else 16
OPTIONS = {"steps": STEPS, "guidance_scale": GUIDANCE, "noise_level": NOISE, "max_sequence_length": TOKENS}
CASES = {
    "shared noise, window on steps 2 and 3": (True, [2, 3], "≥ 1.6"),
    "separate noise, every step recorded": (False, list(range(STEPS)), "≥ 1.25"),
}


def work(number, shared, salt=0):
    """New prompts and seeds in every round and for every contender, so that no cache carries over."""
    first = 1000 * number + 100 * salt
    seeds = list(range(first, first + 2 * N))
    noise_seeds = [seeds[i - i % N] if shared else seeds[i] for i in range(2 * N)]
    return {"prompts": [f"a fox {first}", f"a jay {first}"], "seeds": seeds, "noise_seeds": noise_seeds}


@torch.no_grad()
def own_sampling(pipe, prompts, seeds, noise_seeds, window):
    """diffusers with PEFT: each prompt encoded once, a group as one batch, all cores."""
    config, device, dtype = pipe.transformer.config, pipe.device, pipe.transformer.dtype
    shape = (1, config.in_channels, config.sample_size, config.sample_size)
    pipe.scheduler.set_timesteps(STEPS, device)
    sigmas, images, log_probs = pipe.scheduler.sigmas.tolist(), [], []
    encoded = pipe.encode_prompt(
        ["", *prompts], None, None, do_classifier_free_guidance=False, max_sequence_length=TOKENS
    )
    for p in range(len(prompts)):
        text, pooled = (each[[0, p + 1]].repeat_interleave(N, dim=0) for each in encoded[::2])
        generators = [torch.Generator().manual_seed(seed) for seed in seeds[p * N : (p + 1) * N]]

        def draw(generators=generators):
            return torch.cat([torch.randn(shape, generator=each) for each in generators]).to(device)

        x, logs = draw(), []
        if noise_seeds != seeds:
            x = x[:1].expand_as(x)
        for i, t in enumerate(pipe.scheduler.timesteps):
            free, led = pipe.transformer(torch.cat([x, x]).to(dtype), text, pooled, t.expand(2 * N)).sample.chunk(2)
            v, sigma, dt = (free + GUIDANCE * (led - free)).float(), sigmas[i], sigmas[i + 1] - sigmas[i]
            g = NOISE * math.sqrt(sigma / (1 - sigmas[max(i, 1)])) if i in window else 0
            x = mean = x * (1 + g * g * dt / (2 * sigma)) + v * (1 + g * g * (1 - sigma) / (2 * sigma)) * dt
            if g:
                x = mean + g * math.sqrt(-dt) * draw()
                logs.append(torch.distributions.Normal(mean, g * math.sqrt(-dt)).log_prob(x).mean((1, 2, 3)))
        pixels = pipe.vae.decode((x / pipe.vae.config.scaling_factor + pipe.vae.config.shift_factor).to(dtype)).sample
        images.append(((pixels.float() / 2 + 0.5).clamp(0, 1) * 255).round().to(torch.uint8))
        log_probs.append(torch.stack(logs, dim=1))
    return torch.cat(images).cpu(), torch.cat(log_probs).cpu()


def against_own_sampling(pipe, rollouts, rounds, levels=1, more=None):
    """`rollouts` are ours, by name."""
    for title, (shared, window, target) in CASES.items():
        results = {}

        def turn(name, sample, number, shared=shared, window=window, results=results):
            return timed(lambda: results.update({(name, number): sample(**work(number, shared), window=window)}))

        samplers = {"trainer": partial(own_sampling, pipe)} | {k: partial(v, **OPTIONS) for k, v in rollouts.items()}
        contenders = {name: partial(turn, name, sample) for name, sample in samplers.items()}
        if more:
            contenders["16 requests"] = lambda number, s=shared, w=window: timed(lambda: more(work(number, s, 1), w))
        seconds = in_turns(contenders, rounds)
        print(f" {title}")
        for name in rollouts:
            for number in range(1 + rounds):
                ours, (images, log_probs) = results[name, number], results["trainer", number]
                agree("the images", (ours.images.int() - images.int()).abs().max().item(), levels)
                agree("the log-probs", (ours.log_probs - log_probs).abs().max().item(), 1e-5)
            compare(seconds, "trainer", name, target)
        if more:
            compare(seconds, "16 requests", "rlserve", "≤ 1.05")


def run(folder, args):
    pipe = toys.pipeline("sd3", **models.SMALL)
    pipe.save_pretrained(folder)
    with rlserve.launch(folder, replicas=2, port=0, gpus_per_replica=0) as client:
        policy = client.publish("policy", models.with_lora(pipe.transformer))

        async def one_by_one(work, window):
            rows = zip(
                [each for each in work["prompts"] for _ in range(N)], work["seeds"], work["noise_seeds"], strict=True
            )
            calls = (policy.rollout_async(p, seeds=[s], noise_seeds=[z], window=window, **OPTIONS) for p, s, z in rows)
            await asyncio.gather(*calls)

        against_own_sampling(
            pipe, {"rlserve": policy.rollout}, args.rounds, more=lambda *given: asyncio.run(one_by_one(*given))
        )

"""Rollouts on two replicas, against the trainer sampling for itself as Flow-GRPO does."""

import asyncio
import copy
import math
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import rlserve
from benchmarks import models
from benchmarks.measure import agree, compare, in_turns, print_share, timed
from tests import toys

N, STEPS, GUIDANCE, NOISE = 8, 10, 4.5, 0.7
TOKENS = 256 if torch.cuda.is_available() else 16
OPTIONS = {"steps": STEPS, "guidance_scale": GUIDANCE, "noise_level": NOISE, "max_sequence_length": TOKENS}


class Case(NamedTuple):
    title: str
    shared: bool
    window: tuple[int, ...]

    @property
    def rows(self):
        """That rlserve runs for two groups. The trainer runs 2 * N * STEPS."""
        common = self.window[0] + 1 if self.shared else 0
        return 2 * (common + N * (STEPS - common))


SHARED = Case("shared noise, window on steps 2 and 3", True, (2, 3))
SEPARATE = Case("separate noise, window on steps 2 and 3", False, (2, 3))
RECORDED = Case("separate noise, every step recorded", False, tuple(range(STEPS)))


def latent_side(pipe):
    return min(pipe.transformer.config.sample_size, 64)


def options(pipe):
    return OPTIONS | dict.fromkeys(("height", "width"), latent_side(pipe) * pipe.vae_scale_factor)


def work(number, shared, salt=0):
    """New prompts and seeds in every round and for every contender, so that no cache carries over."""
    first = 1000 * number + 100 * salt
    seeds = list(range(first, first + 2 * N))
    noise_seeds = [seeds[i - i % N] if shared else seeds[i] for i in range(2 * N)]
    return {"prompts": [f"a fox {first}", f"a jay {first}"], "seeds": seeds, "noise_seeds": noise_seeds}


@torch.no_grad()
def own_sampling(pipe, transformer, prompts, seeds, noise_seeds, window):
    """diffusers with PEFT: each prompt encoded once, a group as one batch, all cores."""
    config, device, dtype = pipe.transformer.config, pipe.device, pipe.transformer.dtype
    shape = (1, config.in_channels, latent_side(pipe), latent_side(pipe))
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
            free, led = transformer(torch.cat([x, x]).to(dtype), text, pooled, t.expand(2 * N)).sample.chunk(2)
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


def compiled_trainer(pipe):
    """Its own sampling with its blocks compiled, as diffusers advises."""
    transformer = copy.deepcopy(pipe.transformer)
    for block in transformer.transformer_blocks:
        block.compile()
    # rlserve's graphs for the same class of block count against the same limit.
    return torch._dynamo.config.patch(recompile_limit=64)(partial(own_sampling, pipe, transformer))


@torch.no_grad()
def count_flops(pipe):
    """In the products of one guided row of the transformer, and of one decode."""
    text, _, pooled, _ = pipe.encode_prompt(
        "", None, None, do_classifier_free_guidance=False, max_sequence_length=TOKENS
    )
    x = text.new_zeros(1, pipe.transformer.config.in_channels, latent_side(pipe), latent_side(pipe))
    with sdpa_kernel(SDPBackend.MATH):  # the counter doesn't know every fused kernel
        with FlopCounterMode(display=False) as row:
            pipe.transformer(x, text, pooled, x.new_ones(1))
        with FlopCounterMode(display=False) as decode:
            pipe.vae.decode(x)
    return 2 * row.get_total_flops(), decode.get_total_flops()


def against_own_sampling(pipe, case, rollouts, targets, rounds, levels=1, trainers=None, more=None):
    """`rollouts` are ours, and `trainers` further baselines, by name. With `levels` None, images agree on average."""
    results = {}

    def turn(name, sample, number):
        return timed(lambda: results.update({(name, number): sample(**work(number, case.shared), window=case.window)}))

    baselines = {"trainer": partial(own_sampling, pipe, pipe.transformer)} | (trainers or {})
    samplers = baselines | {name: partial(rollout, **options(pipe)) for name, rollout in rollouts.items()}
    contenders = {name: partial(turn, name, sample) for name, sample in samplers.items()}
    if more:
        contenders["16 requests"] = lambda number: timed(lambda: more(work(number, case.shared, 1), case.window))
    seconds = in_turns(contenders, rounds)
    print(f" {case.title}")
    for name in rollouts:
        for number in range(1 + rounds):
            ours, (images, log_probs) = results[name, number], results["trainer", number]
            difference = (ours.images.float() - images.float()).abs()
            agree("the images", (difference.max() if levels else difference.mean()).item(), levels or 8)
            agree("the log-probs", (ours.log_probs - log_probs).abs().max().item(), 1e-5)
        for baseline in baselines:
            compare(seconds, baseline, name, targets.get(name, "") if baseline == "trainer" else "")
    for name in trainers or ():
        compare(seconds, "trainer", name)
    if more:
        compare(seconds, "16 requests", "rlserve", "≤ 1.05")
    row, decode = count_flops(pipe)
    flops = {name: row * (case.rows if name in rollouts else 2 * N * STEPS) + decode * 2 * N for name in samplers}
    print_share(seconds, flops, pipe.device, pipe.transformer.dtype)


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

        def requests(*given):
            asyncio.run(one_by_one(*given))

        for case, target in ((SHARED, "≥ 1.6"), (RECORDED, "≥ 1.25")):
            against_own_sampling(
                pipe, case, {"rlserve": policy.rollout}, {"rlserve": target}, args.rounds, more=requests
            )

"""The engine and the manager without Ray. On a GPU, at SD3.5-medium's real size in bf16."""

import copy
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import rlserve
from benchmarks import models
from benchmarks.measure import compare, in_turns, timed
from benchmarks.rollout import OPTIONS, against_own_sampling
from benchmarks.sync import diffusers_swap
from rlserve.lora.formats import read_adapter
from tests import toys
from tests.local import Local


@torch.no_grad()
def print_gaps(model, rollouts):
    print(" the largest log-prob gap, scored 1, 8 and 16 samples at a time")
    batches = {}
    for name, rollout in rollouts.items():
        batch = batches[name] = rollout(["a fox", "a jay"], n=8, seed=0, window=[0, 8], images=False, **OPTIONS)
        gaps = (rlserve.check_parity(model, batch, batch_size=size).gap for size in (1, 8, 16))
        print(f"  {name}:", ", ".join(f"{gap:.1e}" for gap in gaps))
    with sdpa_kernel(SDPBackend.MATH):
        gap = rlserve.check_parity(model, batches["deterministic"][:4]).gap
    print(f"  deterministic, with another attention kernel in the trainer: {gap:.1e}")


def run(folder, args):
    gpu = torch.cuda.is_available()
    device, pipe = ("cuda", models.medium("cuda")) if gpu else ("cpu", toys.pipeline("sd3", **models.SMALL))
    pipe.save_pretrained(folder)
    bare = copy.deepcopy(pipe.transformer)
    model = models.with_lora(pipe.transformer)
    adapter = read_adapter(model)
    with (
        Local(folder, device) as plain,
        Local(folder, device, compile=True, max_lora_rank=32) as compiled,
        Local(folder, device, deterministic=True) as exact,
    ):
        engines = {"rlserve": plain, "compiled": compiled, "deterministic": exact}
        rollouts = {name: partial(engine.rollout, lora=adapter) for name, engine in engines.items()}
        # In bf16 the rounding of another batch shape grows over ten steps, so images only agree roughly.
        against_own_sampling(pipe, rollouts, args.rounds, 32 if gpu else 1)
        print_gaps(model, rollouts)

        def swap(manager=plain.engine.manager):
            fresh = read_adapter(model, table=manager.table)
            fresh.check_finite()
            [old] = manager.cache.digests()
            manager.cache.put(fresh)
            manager.activate([(fresh, 1.0)])
            manager.cache.discard(old)

        contenders = {"diffusers": diffusers_swap(bare, model), "rlserve": lambda _: models.nudge(model) or timed(swap)}
        print(" swapping the adapter in one process")
        compare(in_turns(contenders, args.rounds, warm_up=3), "diffusers", "rlserve")

"""The engine and the manager without Ray. On a GPU, at SD3.5-medium's real size in bf16."""

import copy

import torch

from benchmarks import models
from benchmarks.measure import compare, in_turns, timed
from benchmarks.rollout import against_own_sampling
from benchmarks.sync import diffusers_swap
from rlserve.lora.formats import read_adapter
from tests import toys
from tests.local import Local


def run(folder, args):
    gpu = torch.cuda.is_available()
    device, pipe = ("cuda", models.medium("cuda")) if gpu else ("cpu", toys.pipeline("sd3", **models.SMALL))
    pipe.save_pretrained(folder)
    bare = copy.deepcopy(pipe.to(device).transformer)
    model = models.with_lora(pipe.transformer)
    with Local(folder, device) as local:
        manager, adapter = local.engine.manager, read_adapter(model)
        # In bf16 the rounding of another batch shape grows over ten steps, so images only agree roughly.
        against_own_sampling(pipe, lambda **given: local.rollout(lora=adapter, **given), args.rounds, 32 if gpu else 1)

        def swap():
            fresh = read_adapter(model, table=manager.table)
            fresh.check_finite()
            manager.cache.put(fresh)
            manager.activate([(fresh, 1.0)])

        contenders = {"diffusers": diffusers_swap(bare, model), "rlserve": lambda _: models.nudge(model) or timed(swap)}
        print(" swapping the adapter in one process")
        compare(in_turns(contenders, args.rounds), "diffusers", "rlserve")

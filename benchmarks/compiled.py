"""`rollout` with `compile`, beside a compiled trainer; its gap in bf16; and a tree against a flat group. On a CPU."""

import torch

import rlserve
from benchmarks import models
from benchmarks.engine import engine, print_gaps, tree_against_flat
from benchmarks.rollout import SHARED, against_own_sampling, compiled_trainer, options
from tests import toys
from tests.loading import load_denoiser


def run(folder, args):
    pipe = toys.pipeline("sd3", **models.SMALL)
    pipe.save_pretrained(folder)
    model = models.with_lora(pipe.transformer)
    settings = {"replicas": 2, "port": 0, "gpus_per_replica": 0}
    with (
        rlserve.launch(folder, **settings) as plain,
        rlserve.launch(folder, name="compiled", route_prefix="/compiled", compile=True, **settings) as compiled,
    ):
        clients = {"rlserve": plain, "compile": compiled}
        rollouts = {name: client.publish("policy", model).rollout for name, client in clients.items()}
        trainers = {"compiled trainer": compiled_trainer(pipe)}
        against_own_sampling(pipe, SHARED, rollouts, {"compile": "≥ 2"}, args.rounds, trainers=trainers)
        # Each replica takes one group, two samples at a time.
        print_gaps(model, rollouts["compile"](["a", "b"], n=2, seed=0, window=[0, 8], **options(pipe)), (2, 1, 4))
        for replica in compiled.status()["replicas"]:
            for reason in replica["fallbacks"]:
                print(f" FALLBACK: {reason}")

    with engine(folder, "cpu") as local:
        tree_against_flat(local, args.rounds, lora=model, **options(pipe))

    # Few CPUs have instructions for bf16, so this rollout is small.
    half = models.with_lora(load_denoiser(str(folder), torch.bfloat16), fp32=True)
    small = options(pipe) | {"steps": 2} | dict.fromkeys(("height", "width"), 16 * pipe.vae_scale_factor)
    with engine(folder, "cpu", dtype="bfloat16", compile=True) as local:
        print_gaps(half, local.rollout("a", lora=half, n=4, seed=0, window=[0, 1], images=False, **small), (4, 1))

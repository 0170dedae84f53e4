"""A publish of 382 tensors and 37.6 MB in bf16, until it is validated, stored and confirmed by two replicas.

SD3.5-medium's attention has that at width 1536 and rank 32. Four copies of that model need more memory than a
laptop has, so on a CPU it has its 24 blocks at a quarter of the width and four times the rank: the same bytes.
"""

import contextlib
import copy
import importlib.util
import subprocess
import sys
import time

import torch
from peft import get_peft_model_state_dict

import rlserve
from benchmarks import models
from benchmarks.measure import agree, compare, in_turns, timed
from rlserve.client.connection import submit
from tests import toys
from tests.service import QUICK, difference

SIZE = {"num_layers": 24, "num_attention_heads": 6, "attention_head_dim": 64}
RANK = 32 if torch.cuda.is_available() else 128


def diffusers_swap(transformer, model):
    def swap(weights):
        if getattr(transformer, "peft_config", None):
            transformer.delete_adapters("policy")
        transformer.load_lora_adapter(weights, prefix=None, adapter_name="policy")

    def turn(_):
        weights = {key.removeprefix("base_model.model."): t for key, t in get_peft_model_state_dict(model).items()}
        return timed(lambda: swap(weights))

    return turn


@contextlib.contextmanager
def omni_swap(python, folder, model):
    """vLLM-Omni pins other versions than ours, so it takes its turns in a process of its own."""
    if python is None and importlib.util.find_spec("vllm_omni") is None:
        yield {}
        return
    model.save_pretrained(folder / "adapter")
    command = [python or sys.executable, "-m", "benchmarks.omni", str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def turn(_):
            print(file=child.stdin, flush=True)
            return next(float(line.split()[1]) for line in child.stdout if line.startswith("seconds "))

        yield {"vLLM-Omni": turn}


@contextlib.contextmanager
def busy(client):
    """Both replicas in the middle of a request that outlasts the measurement."""
    request = submit(client.rollout_async("a", lora=None, n=16, window=[], **QUICK | {"steps": 1000}))
    time.sleep(1)
    yield
    agree("the requests that ended during the publishes", request.done(), 0)
    request.cancel()


def run(folder, args):
    pipe = models.medium("cuda") if models.SHARE else toys.pipeline("sd3", **SIZE).to(dtype=torch.bfloat16)
    pipe.save_pretrained(folder)
    bare, large = copy.deepcopy(pipe.transformer), models.with_lora(copy.deepcopy(pipe.transformer), 10 * RANK)
    model = models.with_lora(pipe.transformer, RANK)
    tensors = get_peft_model_state_dict(model)
    source = torch.ones(sum(each.nbytes for each in tensors.values()), dtype=torch.uint8, device=pipe.device)
    target = torch.ones_like(source, device="cpu")
    print(f" {len(tensors)} tensors, {source.nbytes / 1e6:.1f} MB")
    settings = {"replicas": 2, "port": 0, "dtype": "bfloat16", "state_dir": folder / "state", "deterministic": True}
    settings["gpus_per_replica"] = models.SHARE
    with rlserve.launch(folder, **settings) as client, omni_swap(args.omni_python, folder, model) as omni:

        def publish(model=model):
            models.nudge(model)
            return timed(lambda: client.publish("policy", model))

        def without_waiting(_):
            models.nudge(model)
            futures = []
            seconds = timed(lambda: futures.append(client.publish("policy", model, wait=False)))
            futures[0].result()
            return seconds

        contenders = {"diffusers": diffusers_swap(bare, model), **omni, "rlserve": lambda _: publish()}
        contenders |= {"not waiting": without_waiting, "one copy": lambda _: timed(lambda: target.copy_(source))}
        seconds = in_turns(contenders, 3 * args.rounds, warm_up=4, pause=0.4)
        compare(seconds, "diffusers", "rlserve", "≥ 10")
        for name in omni:
            compare(seconds, name, "rlserve", "≥ 2.5")
        compare(seconds, "not waiting", "one copy", "≤ 4")
        phases, count = (status := client.status())["sync_seconds"], status["publishes"]["published"]
        print("  in the publisher, mean ms:", {phase: round(1000 * each / count, 1) for phase, each in phases.items()})

        [ours] = client.publish("policy", model).generate("a", seed=0, **QUICK)
        generator = torch.Generator().manual_seed(0)
        expected = pipe("a", num_inference_steps=3, max_sequence_length=16, generator=generator).images[0]
        agree("the images", difference(ours, expected), 1)

        def while_busy(_):
            with busy(client):
                return publish()

        seconds = in_turns({"busy": while_busy, "idle": lambda _: publish()}, args.rounds, pause=0.6)
        compare(seconds, "busy", "idle", "never waits for a request")
        sizes = {"ten times the size": lambda _: publish(large), "usual": lambda _: publish()}
        compare(in_turns(sizes, args.rounds, warm_up=2, pause=1.5), "ten times the size", "usual", "≤ 11")

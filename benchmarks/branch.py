"""A forward pass with a rank-32 adapter, on blocks as wide as SD3.5-medium's."""

import copy

import torch

from benchmarks import models
from benchmarks.measure import agree, compare, in_turns, timed
from rlserve.lora import DiffusionLoRAManager
from rlserve.lora.formats import read_adapter
from tests import toys

# The model's dtype, whether the adapter is fp32, and autocast.
CASES = {
    "fp32": (torch.float32, True, False),
    "bf16": (torch.bfloat16, False, False),
    "an fp32 adapter on a bf16 model": (torch.bfloat16, True, False),
    "the same under autocast": (torch.bfloat16, True, True),
}


@torch.no_grad()
def run(folder, args):
    gpu = torch.cuda.is_available()
    size = models.MEDIUM if gpu else models.MEDIUM | {"num_layers": 2, "dual_attention_layers": ()}
    device, rows, side, tokens = ("cuda", 16, 64, 333) if gpu else ("cpu", 2, 32, 77)
    with torch.device(device):
        built = toys.pipeline("sd3", **size).transformer
    for title in list(CASES)[1:] if gpu else ["fp32", "bf16"]:
        dtype, fp32, autocast = CASES[title]
        ours = copy.deepcopy(built).to(device, dtype)
        peft = models.with_lora(copy.deepcopy(ours), fp32=fp32)
        manager = DiffusionLoRAManager(ours)
        manager.cache.put(adapter := read_adapter(peft), acquire=True)
        shapes = [(rows, 16, side, side), (rows, tokens, 32), (rows, 32), (rows,)]
        inputs = [torch.rand(shape, device=device, dtype=dtype) for shape in shapes]

        def managed(lora, manager=manager, ours=ours, inputs=inputs):
            manager.activate([lora])
            return ours(*inputs).sample

        contenders = {
            "base": lambda _, managed=managed: timed(lambda: managed(None)),
            "rlserve": lambda _, managed=managed, adapter=adapter: timed(lambda: managed((adapter, 1.0))),
            "PEFT": lambda _, peft=peft, inputs=inputs: timed(lambda: peft(*inputs)),
        }
        with torch.autocast(device, torch.bfloat16, enabled=autocast, cache_enabled=False):
            difference = (managed((adapter, 1.0)) - peft(*inputs).sample).abs().max().item()
            agree("the predictions", difference, 1e-4 if dtype == torch.float32 else 0)
            seconds = in_turns(contenders, (2 if gpu else 4) * args.rounds, warm_up=2)
        print(f" {title}")
        compare(seconds, "rlserve", "base", "≤ 1.05, and below PEFT's")
        compare(seconds, "PEFT", "base")

"""What a step's rows would cost on SD3.5-medium at 512×512. It is counted on the meta device, for any hardware."""

from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import models
from benchmarks.step.recipe import RANK, TARGETS, blank_inputs


class Costs(NamedTuple):
    """The FLOPs in matrix products, attention and convolutions."""

    forward_row: int
    backward_row: int
    image: int

    def of(self, step):
        return step.forward_rows * self.forward_row + step.backward_rows * self.backward_row + step.images * self.image


def real_size_costs():
    pipe = models.medium("meta")
    with torch.device("meta"):
        model = models.with_lora(pipe.transformer, RANK, targets=TARGETS)
    inputs = blank_inputs(pipe.transformer)
    with sdpa_kernel(SDPBackend.MATH):  # the counter doesn't know every fused kernel
        with FlopCounterMode(display=False) as forward:
            prediction = model(*inputs).sample
        with FlopCounterMode(display=False) as backward:
            prediction.sum().backward()
        with FlopCounterMode(display=False) as decode, torch.no_grad():
            pipe.vae.decode(inputs[0])
    return Costs(*(each.get_total_flops() for each in (forward, backward, decode)))

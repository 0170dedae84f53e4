"""The model and the recipe that every trainer gets."""

from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import models
from benchmarks.measure import timed
from tests import toys

GROUPS, N, STEPS, WINDOW, GUIDANCE, NOISE = 2, 8, 10, [2, 3], 4.5, 0.7
RANK, ALPHA, TARGETS = 32, 64, [f"attn.{name}" for name in models.ATTENTION]
LEARNING_RATE, WEIGHT_DECAY, CLIP_RANGE, MAX_ADVANTAGE, MAX_GRAD_NORM = 3e-4, 1e-4, 1e-4, 5.0, 1.0
T5_TOKENS = 256  # Flow-Factory's SD3 has no setting for this
TEXT_TOKENS = 77 + T5_TOKENS
TOY = {"num_layers": 2, "num_attention_heads": 1, "sample_size": 8}
ON_A_CPU = models.SMALL | {"num_layers": 2}  # with 333 text tokens, six blocks would take minutes for each round
WITHOUT_FAST_BF16 = ON_A_CPU | {"num_attention_heads": 1}


class Recipe(NamedTuple):
    """What depends on the machine and on the flags."""

    model: Path
    device: str
    dtype: str
    side: int  # of an image, in pixels
    micro_batch: int
    steps: int  # training steps, of which the last is never reached, since a trainer may save its weights there

    def write_prompts(self, file):
        """Each trainer and each step get new ones, so that nothing in a replica's caches carries over."""
        prompts = [f"fox {number} of {file.parent.name}" for number in range(GROUPS * self.steps)]
        file.write_text("\n".join(prompts) + "\n")
        return prompts


def make_recipe(folder, args):
    """Saves the model in `folder`, and says which one it is."""
    gpu = torch.cuda.is_available()
    dtype = args.dtype or ("bfloat16" if gpu else "float32")
    if gpu and not args.toy:
        pipe = models.medium("cuda")
    else:
        size = TOY if args.toy else ON_A_CPU
        if dtype == "bfloat16" and not args.toy and (slowdown := bf16_slowdown()) > 2:
            print(f" a forward pass takes {slowdown:.1f} times as long in bfloat16 here, so both get a smaller model")
            size = WITHOUT_FAST_BF16
        pipe = toys.pipeline("sd3", **size)
    pipe.save_pretrained(folder)
    config = pipe.transformer.config
    width = config.num_attention_heads * config.attention_head_dim
    print(f" an SD3 of {config.num_layers} blocks of width {width}, with random weights, in {dtype}", flush=True)
    # A GPU holds the weights of all trainers and replicas, beside one trainer's activations.
    micro_batch = N if not gpu else 4 if dtype == "bfloat16" else 1
    side = config.sample_size * pipe.vae_scale_factor
    return Recipe(folder, "cuda" if gpu else "cpu", dtype, side, micro_batch, args.rounds + 2)


def blank_inputs(transformer):
    """One row for the transformer."""
    config = transformer.config
    shapes = [
        (config.in_channels, config.sample_size, config.sample_size),
        (TEXT_TOKENS, config.joint_attention_dim),
        (config.pooled_projection_dim,),
        (),
    ]
    return [torch.ones(1, *shape, device=transformer.device, dtype=transformer.dtype) for shape in shapes]


@torch.no_grad()
def bf16_slowdown():
    """On a CPU without bfloat16 instructions, torch emulates them."""
    transformer = toys.pipeline("sd3", **ON_A_CPU).transformer

    def seconds(dtype):
        inputs = blank_inputs(torch.nn.Module.to(transformer, dtype))
        return min(timed(lambda: transformer(*inputs)) for _ in range(3))

    return seconds(torch.bfloat16) / seconds(torch.float32)

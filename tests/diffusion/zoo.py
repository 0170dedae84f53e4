"""What the conformance tests share: each family's options, and diffusers with PEFT as the reference."""

import diffusers
import numpy as np
import pytest
import torch

from tests import toys
from tests.local import Local

FLOW, DDIM = ["sd3", "flux", "qwen", "zimage"], ["unet", "sd15", "sdxl"]
FAMILIES = FLOW + DDIM
PROMPTED = [kind for kind in FAMILIES if kind != "unet"]
SAMPLERS = {kind: ["sde", "cps", "dance_sde"] if kind in FLOW else ["ddim"] for kind in FAMILIES}
PROMPTS = ["a cat", "two ships, far from land, under a purple sky"]
STEPS = 3

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def options(kind, guided=True, **changes):
    """A small request, with guidance on or off in the way that this family takes it."""
    chosen = {"steps": STEPS, "height": 16, "width": 16}
    if kind in (*FLOW, "chroma"):
        chosen["max_sequence_length"] = 48
    if kind in ("flux", "qwen"):
        chosen |= {"true_cfg_scale": 3.0, "negative_prompt": "blurred"} if guided else {}
    elif kind != "unet":
        chosen["guidance_scale"] = 3.0 if guided else 0.0
    return chosen | changes


def load(folder, dtype=torch.float32, device="cpu"):
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype).to(device)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def denoiser(pipe):
    return getattr(pipe, "transformer", None) or pipe.unet


def reference(pipe, prompts, seed, steps, **chosen):
    """uint8 [N, 3, H, W], from one call of the pipeline for each prompt."""
    images = []
    for i, prompt in enumerate(prompts):
        arguments = chosen | {"prompt": prompt}
        if "text_encoder" not in pipe.components:  # it takes its size from the config
            pipe.unet.register_to_config(sample_size=(chosen["height"], chosen["width"]))
            arguments = {}
        generator = torch.Generator().manual_seed(seed + i)
        images.append(np.array(pipe(num_inference_steps=steps, generator=generator, **arguments).images[0]))
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


def levels(first, second):
    """The largest difference between images, in grey levels."""
    assert first.shape == second.shape
    return (first.int() - second.int()).abs().max().item()


class Zoo:
    """Saves each toy and starts each engine once."""

    def __init__(self, root):
        self.root, self.engines = root, {}

    def folder(self, kind):
        return self.root / kind if (self.root / kind).exists() else toys.save(kind, self.root / kind)

    def engine(self, kind, device="cpu", **settings):
        key = kind, device, *sorted(settings.items())
        if key not in self.engines:
            self.engines[key] = Local(self.folder(kind), device, **{"dtype": "float32", "max_batch_size": 8} | settings)
        return self.engines[key]

    def close(self):
        for local in self.engines.values():
            local.engine.close()

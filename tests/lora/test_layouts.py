"""Every layout that diffusers' LoRA loaders take, on every layer of the real architectures.

The expected updates come from each pipeline's `lora_state_dict`. Where that has no converter, or loses or misplaces a
layer, they come from diffusers' converter of whole checkpoints, which moves a weight as it should move its update.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils
from diffusers.utils import convert_unet_state_dict_to_peft
from safetensors.torch import save_file

from rlserve.lora.formats import read_adapter
from tests.lora.architectures import architecture, original_layers

RANK = 2
PIPELINES = {
    "sd15": "StableDiffusionPipeline",
    "sdxl": "StableDiffusionXLPipeline",
    "sd3": "StableDiffusion3Pipeline",
    "flux": "FluxPipeline",
    "qwen": "QwenImagePipeline",
    "zimage": "ZImagePipeline",
}
PEFT = (".lora_A.weight", ".lora_B.weight")
NAMED = (".lora_A.default.weight", ".lora_B.default.weight")
KOHYA = (".lora_down.weight", ".lora_up.weight")
DOTS = (".lora.down.weight", ".lora.up.weight")


class Layout(NamedTuple):
    """A prefix that ends in an underscore has underscores for dots after it, as kohya writes them."""

    prefix: str
    endings: tuple[str, str]
    alpha: bool = False
    original: bool = False
    only: str = ""  # an expression that the layers' names contain
    renames: tuple[tuple[str, str], ...] = ()
    by_checkpoint: bool = False


BEFORE_PEFT = Layout(
    "unet.",
    ("_lora.down.weight", "_lora.up.weight"),
    only=r"\.to_",
    renames=((r"\.(to_\w+)(\.0)?$", r".processor.\1"),),
)
XLABS = Layout(
    "",
    (".down.weight", ".up.weight"),
    original=True,
    only=r"_attn\.|linear2",
    renames=(
        (r"img_attn\.(\w+)", r"processor.\1_lora1"),
        (r"txt_attn\.(\w+)", r"processor.\1_lora2"),
        ("linear2", "processor.proj_lora"),
    ),
)
XLABS_SINGLE = XLABS._replace(
    original=False, only=r"single.*to_q", renames=((r"_transformer(.*)attn.to_q", r"\1processor.qkv_lora"),)
)
LAYOUTS = {
    "sd15 diffusers": Layout("unet.", PEFT),
    "sd15 diffusers, down and up": Layout("unet.", DOTS),
    "sd15 diffusers before PEFT": BEFORE_PEFT,
    "sd15 kohya": Layout("lora_unet_", KOHYA, alpha=True),
    # diffusers' loader misplaces the first upsampler, and fails on a file that has both block 1 and block 10.
    "sd15 kohya, original": Layout("lora_unet_", KOHYA, True, True, only=r"^(?!output_blocks.2.1.conv|\w+\.1\d)"),
    "sd15 kohya, original, every layer": Layout("lora_unet_", KOHYA, True, True, by_checkpoint=True),
    "sd15 ComfyUI": Layout("diffusion_model.", KOHYA, True, True, by_checkpoint=True),
    "sdxl diffusers": Layout("unet.", PEFT),
    "sdxl diffusers before PEFT": BEFORE_PEFT,
    "sdxl kohya": Layout("lora_unet_", KOHYA, alpha=True, only="_block"),
    "sdxl kohya, original": Layout("lora_unet_", KOHYA, True, True),
    "sdxl ComfyUI": Layout("diffusion_model.", KOHYA, True, True, by_checkpoint=True),
    "sd3 diffusers": Layout("transformer.", PEFT),
    "sd3 kohya, original": Layout("lora_unet_", KOHYA, True, True, by_checkpoint=True),
    "sd3 ComfyUI": Layout("diffusion_model.", PEFT, original=True, by_checkpoint=True),
    "flux diffusers": Layout("transformer.", PEFT),
    "flux diffusers with alphas": Layout("transformer.", PEFT, alpha=True),
    "flux diffusers with kohya's endings": Layout("transformer.", KOHYA),
    "flux OneTrainer": Layout("lora_transformer_", KOHYA, alpha=True, only=r"attn\.|embed|^proj_out|norm_out"),
    "flux kohya, original": Layout("lora_unet_", KOHYA, True, True, only="_blocks"),
    "flux kohya, original, with embedders": Layout("lora_unet_", KOHYA, True, True, by_checkpoint=True),
    "flux ComfyUI": Layout("diffusion_model.", KOHYA, original=True, only="_blocks"),
    "flux XLabs": XLABS,
    "flux XLabs, single blocks": XLABS_SINGLE,
    "flux fal": Layout("base_model.model.", PEFT, original=True, only="_blocks|final_layer.linear"),
    "flux Black Forest Labs": Layout("", PEFT, original=True, by_checkpoint=True),
    "qwen diffusers": Layout("transformer.", PEFT),
    "qwen Lightning": Layout("", KOHYA, alpha=True),
    "qwen ComfyUI": Layout("diffusion_model.", PEFT, alpha=True),
    "qwen kohya": Layout("lora_unet_", KOHYA, alpha=True),
    "qwen DiffSynth": Layout("", NAMED),
    "zimage diffusers": Layout("transformer.", PEFT),
    "zimage ComfyUI": Layout("diffusion_model.", PEFT, alpha=True),
    "zimage ComfyUI, down and up": Layout("diffusion_model.", KOHYA, alpha=True),
    "zimage kohya": Layout("lora_unet_", KOHYA, alpha=True),
    "zimage kohya, original": Layout("lora_unet_", KOHYA, True, True),
    "zimage DiffSynth": Layout("", NAMED),
}
QUICK = {"sd15 kohya, original, every layer", "sd3 kohya, original"}


def integers(*shape, generator):
    """Small whole numbers, so that every product is exact and the comparison needs no tolerance."""
    return torch.randint(-4, 5, shape, generator=generator, dtype=torch.float32)


@functools.cache
def probe(columns):
    return integers(columns, 1, generator=torch.Generator().manual_seed(columns))


def applied(a, b, scale):
    """The update times a fixed vector, since the updates themselves are as large as the model."""
    a = a.flatten(1)
    return scale * b.flatten(1) @ (a @ probe(a.shape[1]))


def build(kind, layout):
    """A file's tensors, and what each of its branches does."""
    generator, state, effects = torch.Generator().manual_seed(0), {}, {}
    layers = original_layers(kind) if layout.original else architecture(kind)[1].layers
    for name, (rows, *columns) in layers.items():
        if not re.search(layout.only, name):
            continue
        stem = name.replace(".", "_") if layout.prefix.endswith("_") else name
        for pattern, replacement in layout.renames:
            stem = re.sub(pattern, replacement, stem)
        a = integers(RANK, *columns, generator=generator)
        b = integers(rows * (3 if layout is XLABS_SINGLE else 1), RANK, *[1] * len(columns[1:]), generator=generator)
        state |= {layout.prefix + stem + ending: factor for ending, factor in zip(layout.endings, (a, b), strict=True)}
        if layout.alpha:
            state[f"{layout.prefix}{stem}.alpha"] = torch.tensor(3.0)
        effects[name] = applied(a, b, 3 / RANK if layout.alpha else 1)
    return state, effects


def by_loader(kind, state):
    load = getattr(diffusers, PIPELINES[kind]).lora_state_dict
    if kind in ("sd15", "sdxl"):
        converted, alphas = load(dict(state), unet_config=architecture(kind)[0])
    elif kind == "flux":
        converted, alphas = load(dict(state), return_alphas=True)
    else:
        converted, alphas = load(dict(state)), None
    (alpha,) = {float(alpha) for alpha in alphas.values()} if alphas else {RANK}
    converted = convert_unet_state_dict_to_peft(converted)
    return {
        key.removesuffix(PEFT[0]).partition(".")[2]: applied(a, converted[key.replace(*PEFT)], alpha / RANK)
        for key, a in converted.items()
        if key.endswith(PEFT[0])
    }


class Checkpoint(dict):
    """Norms, which no LoRA touches, are there when a converter asks for them."""

    def pop(self, key):
        return super().pop(key, torch.zeros(2))


def by_checkpoint(kind, effects):
    config, table = architecture(kind)
    weights = {f"{name}.{part}": effect for name, effect in effects.items() for part in ("weight", "bias")}
    if kind in ("sd15", "sdxl"):
        prefixed = {f"model.diffusion_model.{key}": weight for key, weight in weights.items()}
        converted = single_file_utils.convert_ldm_unet_checkpoint(prefixed, config)
    else:
        converted = getattr(single_file_utils, f"convert_{kind}_transformer_checkpoint_to_diffusers")(
            Checkpoint(weights)
        )
    return {name: converted[f"{name}.weight"] for name in table.layers}


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in LAYOUTS])
def test_every_layer_gets_the_update_that_diffusers_gives_it(name, tmp_path):
    kind, layout = name.split()[0], LAYOUTS[name]
    state, effects = build(kind, layout)
    save_file(state, path := tmp_path / "download.safetensors")
    adapter = read_adapter(path, table=architecture(kind)[1])
    path.unlink()
    found = {
        layer.name: applied(adapter.tensor(layer.a), adapter.tensor(layer.b), layer.scale) for layer in adapter.manifest
    }
    expected = by_checkpoint(kind, effects) if layout.by_checkpoint else by_loader(kind, state)
    assert found.keys() == expected.keys() and len(found) >= len(effects) > 30
    assert [name for name in found if not torch.equal(found[name], expected[name])] == []

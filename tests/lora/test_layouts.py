"""Every layout that diffusers' LoRA loaders take, on every layer of the real architectures.

The expected updates come from each pipeline's `lora_state_dict`. Where that has no converter, or loses or misplaces a
layer, they come from diffusers' converter of whole checkpoints, which moves a weight as it should move its update.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from typing import NamedTuple
from unittest import mock

import diffusers
import pytest
import torch
from diffusers.loaders import lora_conversion_utils, lora_pipeline, single_file_utils
from diffusers.utils import convert_unet_state_dict_to_peft
from safetensors.torch import save_file

from rlserve.diffusion.families import BUILT_IN
from rlserve.errors import AdapterError
from rlserve.lora.formats import read_adapter
from tests.lora.architectures import architecture, original_layers
from tests.lora.reading import assert_updates, lokr_updates, pipeline, table

RANK = 2
PIPELINES = {
    "sd15": "StableDiffusionPipeline",
    "sdxl": "StableDiffusionXLPipeline",
    "sd3": "StableDiffusion3Pipeline",
    "flux": "FluxPipeline",
    "qwen": "QwenImagePipeline",
    "zimage": "ZImagePipeline",
    "flux2": "Flux2Pipeline",
    "wan": "WanPipeline",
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
    "flux2 diffusers": Layout("transformer.", PEFT),
    # diffusers' loader doesn't swap the final modulation's shift and scale, as its converter of checkpoints does.
    "flux2 ai-toolkit": Layout("diffusion_model.", PEFT, original=True, only="^(?!.*adaLN)"),
    "flux2 ai-toolkit, every layer": Layout("diffusion_model.", PEFT, original=True, by_checkpoint=True),
    "flux2 ai-toolkit, diffusers' names": Layout("diffusion_model.", PEFT, only="_blocks"),
    "flux2 with names cut short": Layout("diffusion_model.", PEFT, only="_blocks", renames=(("^tran", ""),)),
    "flux2 fal": Layout("base_model.model.", PEFT, original=True, only="^(?!.*adaLN)"),
    "flux2 kohya": Layout("lora_unet_", KOHYA, True, True, only="_blocks|^(img|txt|time)_in|final_layer.linear"),
    "flux2 kohya, every layer": Layout("lora_unet_", KOHYA, True, True, by_checkpoint=True),
    "flux2 ComfyUI": Layout("diffusion_model.", KOHYA, True, True, by_checkpoint=True),
    "wan diffusers": Layout("transformer.", PEFT),
    "wan diffusion-pipe": Layout("diffusion_model.", PEFT, original=True, only="^(?!patch)"),
    "wan ComfyUI": Layout("diffusion_model.", KOHYA, True, True, only="^blocks"),
    "wan musubi-tuner": Layout("lora_unet_", KOHYA, True, True, only="^blocks"),
}
QUICK = {"sd15 kohya, original, every layer", "sd3 kohya, original", "flux2 ai-toolkit"}
# Keys of LoKr files for the toys: a prefix, and the rows and columns of each layer.
_FLUX2_ORIGINAL = {"double_blocks.0.img_attn.qkv": (96, 32), "double_blocks.0.txt_attn.proj": (32, 32)}
LOKR = {
    "klein ai-toolkit LoKr": ("diffusion_model.", _FLUX2_ORIGINAL | {"single_blocks.0.linear1": (288, 32)}),
    "klein LyCORIS LoKr": ("lycoris_", {"transformer_blocks_0_attn_to_out_0": (32, 32)}),
    "klein LoKr with diffusers' names": ("", {"single_transformer_blocks.0.attn.to_out": (32, 128)}),
    "zimage ai-toolkit LoKr": ("diffusion_model.", {"layers.0.attention.to_q": (32, 32)}),
}
CONTROL = "flux Control LoRA"
# A case above for each converter in the loaders of our families. That case checks that diffusers did call it.
CONVERTERS = {
    "_convert_non_diffusers_lora_to_diffusers": "sd15 kohya",
    "_maybe_map_sgm_blocks_to_diffusers": "sdxl kohya, original",
    "_convert_kohya_flux_lora_to_diffusers": "flux kohya, original",
    "_convert_xlabs_flux_lora_to_diffusers": "flux XLabs",
    "_convert_fal_kontext_lora_to_diffusers": "flux fal",
    "_convert_bfl_flux_control_lora_to_diffusers": CONTROL,
    "_convert_non_diffusers_qwen_lora_to_diffusers": "qwen kohya",
    "_convert_non_diffusers_z_image_lora_to_diffusers": "zimage kohya, original",
    "_convert_non_diffusers_flux2_lora_to_diffusers": "flux2 ai-toolkit",
    "_convert_kohya_flux2_lora_to_diffusers": "flux2 kohya",
    "_convert_non_diffusers_flux2_lokr_to_diffusers": "klein ai-toolkit LoKr",
    "_convert_lycoris_flux2_lokr_to_diffusers": "klein LyCORIS LoKr",
    "_convert_non_diffusers_lokr_to_diffusers": "zimage ai-toolkit LoKr",
    "_convert_non_diffusers_wan_lora_to_diffusers": "wan diffusion-pipe",
    "_convert_musubi_wan_lora_to_diffusers": "wan musubi-tuner",
}


def test_every_converter_in_our_families_loaders_has_a_case():
    classes = {cls for name in BUILT_IN for cls in getattr(diffusers, name).__mro__}
    methods = [each for cls in classes if cls.__module__ == lora_pipeline.__name__ for each in vars(cls).values()]
    functions = [inspect.unwrap(getattr(each, "__func__", each)) for each in methods]
    used = {name for each in functions if inspect.isfunction(each) for name in each.__code__.co_names}
    converters = inspect.getmembers(lora_conversion_utils, inspect.isfunction)
    assert used & {name for name, each in converters if each.__module__ == lora_conversion_utils.__name__} == set(
        CONVERTERS
    )
    assert set(CONVERTERS.values()) <= {*LAYOUTS, *LOKR, CONTROL}


@contextlib.contextmanager
def reaching_its_converter(case):
    with contextlib.ExitStack() as stack:
        spies = [
            stack.enter_context(mock.patch.object(lora_pipeline, name, wraps=getattr(lora_pipeline, name)))
            for name, own in CONVERTERS.items()
            if own == case
        ]
        yield
    assert all(spy.called for spy in spies)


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
    config, known = architecture(kind)
    weights = {f"{name}.{part}": effect for name, effect in effects.items() for part in ("weight", "bias")}
    if kind in ("sd15", "sdxl"):
        prefixed = {f"model.diffusion_model.{key}": weight for key, weight in weights.items()}
        converted = single_file_utils.convert_ldm_unet_checkpoint(prefixed, config)
    else:
        converted = getattr(single_file_utils, f"convert_{kind}_transformer_checkpoint_to_diffusers")(
            Checkpoint(weights)
        )
    return {name: converted[f"{name}.weight"] for name in known.layers}


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in LAYOUTS])
def test_every_layer_gets_the_update_that_diffusers_gives_it(name, tmp_path):
    kind, layout = name.split()[0], LAYOUTS[name]
    state, effects = build(kind, layout)
    save_file(state, path := tmp_path / "download.safetensors")
    adapter = read_adapter(path, table=architecture(kind)[1])
    path.unlink()
    found = {
        layer.name: applied(adapter.branches.tensor(layer.a), adapter.branches.tensor(layer.b), layer.scale)
        for layer in adapter.layers
    }
    with reaching_its_converter(name):
        expected = by_checkpoint(kind, effects) if layout.by_checkpoint else by_loader(kind, state)
    assert found.keys() == expected.keys() and len(found) >= len(effects) > 30
    assert [name for name in found if not torch.equal(found[name], expected[name])] == []


@pytest.mark.parametrize("name", LOKR)
def test_lokr_gets_the_update_that_diffusers_gives_it(name, tmp_path):
    kind, (prefix, layers) = name.split()[0], LOKR[name]
    generator, state = torch.Generator().manual_seed(0), {}
    for layer, (rows, columns) in layers.items():
        shapes = {"lokr_w1": (4, 4), "lokr_w2_a": (rows // 4, RANK), "lokr_w2_b": (RANK, columns // 4)}
        state |= {f"{prefix}{layer}.{part}": integers(*shape, generator=generator) for part, shape in shapes.items()}
        state[f"{prefix}{layer}.alpha"] = torch.tensor(3.0)
    save_file(state, path := tmp_path / "download.safetensors")
    pipe = pipeline(kind)
    with reaching_its_converter(name):
        pipe.load_lora_weights(path)
    expected = lokr_updates(pipe.transformer)
    for fused in [layer for layer in expected if layer.endswith("to_qkv")]:
        expected |= zip((fused.removesuffix("qkv") + part for part in "qkv"), expected.pop(fused).chunk(3), strict=True)
    assert_updates(read_adapter(path, table=table(kind)), expected)


def test_a_control_lora_which_widens_the_model_is_refused_by_name():
    state = {"img_in.lora_A.weight": torch.ones(RANK, 32), "img_in.lora_B.weight": torch.ones(32, RANK)}
    state |= {"img_in.alpha": torch.tensor(2.0), "double_blocks.0.img_attn.norm.query_norm.scale": torch.ones(16)}
    with reaching_its_converter(CONTROL), contextlib.suppress(KeyError):  # it wants every layer of the real model
        diffusers.FluxPipeline.lora_state_dict(dict(state))
    with pytest.raises(AdapterError, match="FLUX Control LoRA"):
        read_adapter(state, table=table("flux"))

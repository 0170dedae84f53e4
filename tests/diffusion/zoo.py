"""What the conformance tests share: each family's options, and diffusers with PEFT as the reference."""

import diffusers
import numpy as np
import pytest
import torch

from rlserve.config import ServeConfig
from rlserve.diffusion.families import family_class, registry
from rlserve.diffusion.models import check_parallel
from rlserve.errors import ConfigError
from tests import toys
from tests.loading import load_family
from tests.local import Local
from tests.spread import Ranks, Spread
from tests.toys.case import call_pipeline

FLOW, DDIM = ["sd3", "flux", "qwen", "zimage"], ["unet", "sd15", "sdxl"]
FAMILIES = FLOW + DDIM
PROMPTED = [kind for kind in FAMILIES if kind != "unet"]
SAMPLERS = {kind: ["sde", "cps", "dance_sde"] if kind in FLOW else ["ddim"] for kind in FAMILIES}
PROMPTS = ["a cat", "two ships, far from land, under a purple sky"]
STEPS = 3

# Video and editing. They are all flow models.
CASES = toys.cases()
SAMPLERS |= {kind: ["sde", "cps", "dance_sde"] for kind in CASES}


def _marked(kind):
    case = CASES[kind]
    marks = [pytest.mark.slow, *[pytest.mark.extras] * case.extras, *[pytest.mark.not_in_ci] * (not case.in_ci)]
    return pytest.param(kind, marks=marks, id=kind)


MORE_FAMILIES = [_marked(kind) for kind in CASES]

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def options(kind, guided=True, **changes):
    """A small request, with guidance on or off in the way that this family takes it."""
    chosen = {"steps": STEPS, "height": 16, "width": 16}
    if case := CASES.get(kind):
        chosen |= {"max_sequence_length": 48} | case.options | (case.guided if guided else case.unguided)
        return {name: value for name, value in chosen.items() if value is not None} | changes
    if kind in (*FLOW, "chroma"):
        chosen["max_sequence_length"] = 48
    if kind in ("flux", "qwen"):
        chosen |= {"true_cfg_scale": 3.0, "negative_prompt": "blurred"} if guided else {}
    elif kind != "unet":
        chosen["guidance_scale"] = 3.0 if guided else 0.0
    return chosen | changes


def other(kind, name):
    """A valid value of a setting that `options` doesn't use."""
    usual = {"height": 24, "width": 24, "steps": 5, "max_sequence_length": 8, "frames": 9, "input_size": "keep"}
    usual |= {"noise_level": 0.6, "sampler": "cps", "same_noise": True, "draft": True}
    usual |= {"branches": (2,), "sigmas": (0.9, 0.5, 0.2), "integer_timesteps": True, "vae_use_tiling": True}
    return (usual | (CASES[kind].others if kind in CASES else {})).get(name, 2.25)


def load(folder, dtype=torch.float32, device="cpu"):
    name = diffusers.DiffusionPipeline.load_config(folder)["_class_name"]
    dtypes = {"default": dtype} | dict.fromkeys(
        family_class(name).float32_parts if name in registry() else (), torch.float32
    )
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtypes).to(device)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def denoiser(pipe):
    return getattr(pipe, "transformer", None) or pipe.unet


def adapt(pipe, device=None, **settings):
    """Puts an adapter on the pipeline's denoiser. Gives what a trainer holds: the model, or a dict of two."""
    if pipe.config.get("boundary_ratio") is None:
        return adapt_denoisers(denoiser(pipe), device, **settings)
    both = {name: getattr(pipe, name) for name in ("transformer", "transformer_2")}
    return adapt_denoisers({name: model for name, model in both.items() if model is not None}, device, **settings)


def adapt_denoisers(model, device=None, seed=0, **settings):
    if isinstance(model, dict):
        return {name: adapt_denoisers(model[name], device, seed + 10 * i, **settings) for i, name in enumerate(model)}
    return toys.add_lora(model.to(device) if device else model, seed=seed, **settings)


def parts(model):
    return list(model.values()) if isinstance(model, dict) else [model]


def trained(model):
    return [p for part in parts(model) for p in part.parameters() if p.requires_grad]


def reference(pipe, prompts, seed, steps, kind=None, **chosen):
    """uint8 [N, 3, H, W] or [N, T, 3, H, W], from one call of the pipeline for each prompt."""
    images = []
    for i, prompt in enumerate(prompts):
        arguments = chosen | {"prompt": prompt}
        if "text_encoder" not in pipe.components:  # it takes its size from the config
            pipe.unet.register_to_config(sample_size=(chosen["height"], chosen["width"]))
            arguments = {}
        generator = torch.Generator().manual_seed(seed + i)
        call = CASES[kind].call if kind in CASES else call_pipeline
        images.append(np.array(call(pipe, num_inference_steps=steps, generator=generator, **arguments)))
    return torch.from_numpy(np.stack(images)).movedim(-1, -3)


def token_ids(kind, pipe, text):
    """As verl-omni sends them: unpadded, with special tokens and the chat template."""
    if kind in CASES:
        return CASES[kind].token_ids(pipe, text)
    if kind == "qwen":
        text = pipe.prompt_template_encode.format(text)
    elif kind == "zimage":
        text = pipe.tokenizer.apply_chat_template([{"role": "user", "content": text}], tokenize=False)
    ids = pipe.tokenizer(text).input_ids
    t5 = {"sd3": "tokenizer_3", "flux": "tokenizer_2"}.get(kind)
    return {"clip": ids, "t5": getattr(pipe, t5)(text).input_ids} if t5 else ids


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


class SpreadZoo(Zoo):
    """Its engines have two ranks, and the second is another process."""

    def __init__(self, root, split):
        super().__init__(root)
        self.parallel, self.ranks = {split: 2}, Ranks(2)

    def engine(self, kind, device="cpu", **settings):
        settings = {"dtype": "float32", "max_batch_size": 4, "parallel": self.parallel} | settings
        try:
            check_parallel(ServeConfig(model=str(self.folder(kind)), **settings))
        except ConfigError as error:
            pytest.skip(str(error))
        if device != "cpu":
            pytest.skip("each rank would need a GPU of its own")
        return Spread(self.ranks, self.folder(kind), **settings)

    def close(self):
        self.ranks.close()


def nbytes(tensors):
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def loaded_bytes(model, dtype):
    parts = load_family(str(model), dtype, "cpu").pipeline.components
    networks = {name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)}
    return {name: nbytes([*network.parameters(), *network.buffers()]) for name, network in networks.items()}

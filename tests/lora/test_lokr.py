"""LoKr, from a file, a pipeline or PEFT, gives the update that PEFT's own layers compute."""

from __future__ import annotations

import pytest
import torch
from peft import LoKrConfig, get_peft_model
from safetensors.torch import save_file

from rlserve.errors import AdapterError, TooLargeError
from rlserve.lora.formats import peft_files, read_adapter
from tests import toys
from tests.lora.reading import assert_updates, denoiser, lokr_updates, table
from tests.lora.uploads import read_upload

LAYER = "diffusion_model.layers.0.attention.to_q"
SHAPES = {
    "whole": {"lokr_w1": (4, 4), "lokr_w2": (8, 8)},
    "decomposed": {"lokr_w1": (4, 4), "lokr_w2_a": (8, 2), "lokr_w2_b": (2, 8)},
}


def factors(shapes):
    generator = torch.Generator().manual_seed(0)
    state = {f"{LAYER}.{part}": 0.3 * torch.randn(shape, generator=generator) for part, shape in shapes.items()}
    return state | {f"{LAYER}.alpha": torch.tensor(3.0)}


@pytest.mark.parametrize("form", SHAPES)
def test_a_z_image_file_means_what_it_means_to_diffusers(form, tmp_path):
    save_file(state := factors(SHAPES[form]), path := tmp_path / "lokr.safetensors")
    pipe = toys.pipeline("zimage")
    pipe.load_lora_weights(tmp_path, weight_name=path.name)
    for source in (path, state, pipe):
        adapter = read_adapter(source, table=table("zimage"))
        assert_updates(adapter, lokr_updates(pipe.transformer))
        assert read_upload(*peft_files(adapter), table=table("zimage")).digest == adapter.digest


@pytest.mark.parametrize("options", [{"r": 1, "decompose_both": True}, {"r": 2}, {"r": 16, "decompose_factor": 2}])
def test_peft_scales_by_its_config(options, tmp_path):
    targets = ["to_q", "net.0.proj", "net.2"]
    config = LoKrConfig(alpha=3, alpha_pattern={"to_q": 5}, target_modules=targets, init_weights=False, **options)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = get_peft_model(denoiser(), config)
    model.save_pretrained(tmp_path)
    for source in (model, tmp_path):
        assert_updates(read_adapter(source, table=table()), lokr_updates(model))
    (tmp_path / "adapter_config.json").unlink()
    with pytest.raises(AdapterError, match="no alpha"):
        read_adapter(tmp_path)


def test_what_lokr_would_grow_to_is_checked_first():
    with pytest.raises(TooLargeError, match=r"LoKr adapter takes 8000000000000 bytes.*max_adapter_bytes"):
        read_adapter(factors({"lokr_w1": (1000, 1000), "lokr_w2": (1000, 1000)}))


@pytest.mark.parametrize(
    "shapes",
    [
        {"lokr_w1": (4, 4)},
        {"lokr_w1": (4, 4), "lokr_w2": (8, 8, 3, 3)},
        {"lokr_w1": (4, 4), "lokr_w2_a": (8, 2), "lokr_w2_b": (3, 8)},
        SHAPES["whole"] | SHAPES["decomposed"],
        SHAPES["whole"] | {"dora_scale": (32, 1)},
    ],
)
def test_factors_that_make_no_update_are_refused(shapes):
    with pytest.raises(AdapterError, match=f"{LAYER}.*LoKr"):
        read_adapter(factors(shapes))

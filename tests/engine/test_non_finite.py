"""NaN or infinity, wherever it arises, is an error and never a sample."""

from types import SimpleNamespace

import pytest
import torch

from rlserve.diffusion.request import ImageRequest
from rlserve.diffusion.samplers import Sampler
from rlserve.errors import SampleError
from tests import toys
from tests.diffusion.zoo import PROMPTED, options
from tests.local import Local


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind == "sd3" else pytest.mark.slow) for kind in (*PROMPTED, "chroma")]
)
def test_a_float16_vae_that_overflows(kind, tmp_path):
    pipe = toys.pipeline(kind)
    pipe.vae.register_to_config(force_upcast=False)
    for parameter in pipe.vae.decoder.conv_in.parameters():
        parameter.data.fill_(60_000)  # within float16's range, as its sums aren't
    pipe.save_pretrained(tmp_path)
    with Local(tmp_path, dtype="float16") as local:
        case = options(kind, False, steps=2)
        with pytest.raises(SampleError, match="NaN"):
            local.images("a", **case)
        if kind != "chroma":
            with pytest.raises(SampleError, match=r"decoding in torch\.float16"):
                local.rollout("a", **case)
            assert local.rollout("a", images=False, **case).final_latents.isfinite().all()


def test_a_watermark_doesnt_hide_nan(tmp_path):
    with Local(toys.save("sdxl", tmp_path)) as local:
        pipe = local.family.pipeline
        pipe.watermark = SimpleNamespace(apply_watermark=lambda pixels: pixels.to(torch.uint8).float())
        pipe.vae.decoder.conv_out.bias.data[0] = torch.nan
        with pytest.raises(SampleError, match="NaN"):
            local.images("a", **options("sdxl"))


@pytest.mark.slow
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_bad_pixel_fails_its_own_request_alone(sd3, value):
    with Local(sd3) as local:
        local.engine._decoder._pixels = 2 * 16 * 16
        calls = []

        def spoil(module, inputs, pixels):
            calls.append(len(pixels))
            if len(calls) <= 2:  # both together, and then the first by itself
                pixels[0, 1, 2, 3] = value

        local.family.pipeline.vae.decoder.register_forward_hook(spoil)
        with local.together():
            bad, good = (local.submit(ImageRequest, "a", seed=seed, **options("sd3")) for seed in (1, 2))
        with pytest.raises(SampleError, match="NaN or infinite pixels"):
            bad.result(60)
        assert good.result(60).images.any() and calls == [2, 1, 1]


def test_a_text_encoder_that_gives_nan_is_named(sd3):
    with Local(sd3) as local:
        local.family.pipeline.text_encoder.text_projection.weight.data[0] = torch.nan
        with pytest.raises(SampleError, match="text encoder gave NaN or infinite pooled_prompt_embeds"):
            local.images("a", **options("sd3"))


def test_a_log_prob_that_overflows(sd3, monkeypatch):
    monkeypatch.setattr(Sampler, "log_prob", lambda *_: torch.tensor(-torch.inf))
    with Local(sd3) as local, pytest.raises(SampleError, match="seed 7 has a log-prob"):
        local.rollout("a", seeds=[7], **options("sd3"))

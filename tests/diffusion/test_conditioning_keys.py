"""Trainers read `batch.conditioning` by the keys in the docs, so those must not change."""

import re

import pytest

from rlserve.diffusion.families import BUILT_IN
from tests import toys
from tests.checkout import ROOT
from tests.diffusion.zoo import CASES, options
from tests.local import Local
from tests.toys.published import PUBLISHED

SECTION = (ROOT / "docs/reference/models.md").read_text().partition("## Conditioning")[2].partition("\n## ")[0]
ROWS = [line.split("|")[1:-1] for line in SECTION.splitlines() if line.startswith("| `")]
NAMES = [[re.findall(r"`(\w+)`", cell) for cell in row] for row in ROWS]
KEYS = {name: (text, images) for names, text, images in NAMES for name in names if name.endswith("Pipeline")}
DIMENSIONS = {key.strip("` "): shape.count(",") + 1 for key, shape, _ in ROWS if "[" in shape}


def pipelines():
    for name, published in PUBLISHED.items():
        kind = "wan-i2v-5b" if name == "WanPipeline" else published[0].kind  # the family's only toy with that key
        marks = [pytest.mark.slow] * (kind != "sd3") + [pytest.mark.extras] * (kind in CASES and CASES[kind].extras)
        yield pytest.param(name, kind, marks=marks, id=name)


def test_the_guide_has_every_family():
    assert KEYS.keys() == BUILT_IN.keys()


@pytest.mark.parametrize(("name", "kind"), [*pipelines()])
def test_a_batch_has_the_guides_keys(name, kind, zoo):
    text, images = KEYS[name]
    for guided in (False, True):
        case = options(kind, guided, steps=2, window=[], images=False)
        [found] = zoo.engine(kind).rollout("a fox", **case).conditioning
        further = [f"image_latents_{i}" for i in range(1, len(case.get("input_images", [[]])[0]))]
        negatives = [f"negative_{key}" for key in text if guided and name != "Flux2Pipeline"]
        assert found.keys() == {*text, *images, *further, *negatives}
        assert {key: found[key].ndim for key in text + images} == {key: DIMENSIONS[key] for key in text + images}


@pytest.mark.slow
def test_a_distilled_unet_has_its_guidance_scale_and_no_negative_keys(tmp_path):
    with Local(toys.save("sd15", tmp_path, time_cond_proj_dim=8)) as local:
        [found] = local.rollout("a fox", **options("sd15", window=[], images=False)).conditioning
    expected = {key: DIMENSIONS[key] for key in ("prompt_embeds", "timestep_cond")}
    assert {key: each.ndim for key, each in found.items()} == expected

"""Every family on a GPU: with a graph, across a sleep, and against a trainer on the same device."""

import pytest
import torch

from tests import toys
from tests.diffusion import zoo
from tests.diffusion.parity import assert_no_gap
from tests.gpu.driving import settle, trainer
from tests.local import Local

pytestmark = pytest.mark.cuda
WITHOUT_GRAPHS = ("qwen-edit-plus", "qwen21", "qwen21_images")  # their denoisers wait for the device


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*zoo.FAMILIES, *zoo.MORE_FAMILIES])
def test_a_family_is_exact_with_a_graph_and_makes_images_after_a_sleep(kind, tmp_path):
    model = trainer(toys.save(kind, tmp_path))
    prompt, case = "" if kind == "unet" else "a cat", zoo.options(kind, seed=0)
    with Local(tmp_path, "cuda", deterministic=True) as local:
        assert_no_gap(model, local.rollout(prompt, lora=model, **case | {"steps": 5, "window": [0, 3], "means": True}))
        if kind in WITHOUT_GRAPHS:
            assert local.engine.fallbacks and all("without a CUDA graph" in each for each in local.engine.fallbacks)
        else:
            assert local.engine.counts["graph_replays"] and local.engine.fallbacks == ()
        case |= {"steps": 2}
        before = local.images(prompt, lora=model, **case)
        settle(local)
        local.engine.sleep()
        local.engine.wake()
        assert torch.equal(local.images(prompt, lora=model, **case), before)

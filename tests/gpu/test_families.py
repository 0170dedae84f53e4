"""Every family on a GPU: with a graph, across a sleep, and against a trainer on the same device."""

import pytest
import torch

from rlserve.diffusion.models import load_denoisers
from tests import toys
from tests.diffusion import zoo
from tests.engine.test_compiled import assert_no_gap
from tests.local import Local
from tests.service import eventually

pytestmark = pytest.mark.cuda
WITHOUT_GRAPHS = ("qwen-edit-plus", "qwen21", "qwen21_images")  # their denoisers wait for the device


def settle(local):
    decoder = getattr(local.engine, "_decoder", None)  # a model without a family has none
    eventually(lambda: local.engine.idle and not (decoder and decoder.busy))


def trainer(folder, **lora):
    models = load_denoisers(str(folder), torch.bfloat16)
    return zoo.adapt_denoisers(models if len(models) > 1 else next(iter(models.values())), "cuda", **lora)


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

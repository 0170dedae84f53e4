"""What only a GPU can show: waiting for the device, and running out of its memory."""

import warnings
from pathlib import Path

import pytest
import torch

import rlserve
from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.errors import TooLargeError
from tests import toys
from tests.diffusion.zoo import denoiser, levels, options
from tests.loading import load_denoiser
from tests.local import Local
from tests.service import QUICK, Reference, eventually
from tests.tiers import some_in_ci

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("request_kind", [RolloutRequest, ImageRequest])
@pytest.mark.parametrize("kind", some_in_ci(["sd3", "flux", "qwen", "zimage", "unet", "sd15", "sdxl"], "sd3", "sd15"))
def test_no_step_waits_for_the_device(kind, request_kind, tmp_path):
    loras = [toys.add_lora(denoiser(toys.pipeline(kind)), seed=seed) for seed in (1, 2)]
    with Local(toys.save(kind, tmp_path), "cuda") as local, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        predict, modes = local.family.predict, iter(["default", "default", "warn", "warn", "warn"])

        def watched(*args):  # from after the prompts are encoded until before the first sample is decoded
            torch.cuda.set_sync_debug_mode(next(modes, "default"))
            return predict(*args)

        local.family.predict = watched
        with local.together():
            futures = [local.submit(request_kind, "a", lora, n=2, **options(kind, steps=8)) for lora in loras]
        assert [len(future.result(120)) for future in futures] == [2, 2]
    waits = {Path(each.filename).name for each in caught if "called a synchronizing" in str(each.message)}
    # diffusers' own stochastic schedulers, here DDPM's, wait for the copy of their noise.
    assert waits == ({"torch_utils.py"} if (kind, request_kind) == ("unet", ImageRequest) else set())


@pytest.mark.cuda(real="its model is too large for a CPU")
def test_the_batch_shrinks_to_what_fits(tmp_path):
    size = {"num_attention_heads": 16, "attention_head_dim": 64}
    case = QUICK | {"height": 128, "width": 128, "seed": 0}
    with Local(toys.save("sd3", tmp_path, **size), "cuda", dtype="float32", max_batch_size=64) as local:

        def limit(room):
            eventually(lambda: local.engine.idle)
            torch.cuda.empty_cache()
            total = torch.cuda.get_device_properties().total_memory
            torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total)

        expected = local.images("a", n=64, **case)
        assert local.engine.counts["forward_passes"] == 3
        try:
            limit(1 << 30)
            assert levels(local.images("a", n=64, **case), expected) <= 1
            assert local.engine.counts["forward_passes"] >= 3 + 3 * 4
            limit(0)
            with pytest.raises(TooLargeError, match="out of memory"):
                local.images("a", **case)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert levels(local.images("a", **case), expected[:1]) <= 1


def test_sleep_frees_the_gpu_and_wake_restores_it(sd3):
    with Local(sd3, "cuda", dtype="float32") as local:
        model = Reference(0).model
        before = local.rollout("a", lora=model, n=2, seed=0, **QUICK)
        eventually(lambda: local.engine.idle)
        awake = torch.cuda.memory_allocated()
        local.engine.sleep()
        weights = sum(each.nbytes for each in local.family.denoiser.parameters())
        assert torch.cuda.memory_allocated() <= awake - weights
        local.engine.wake()
        assert torch.equal(local.rollout("a", lora=model, n=2, seed=0, **QUICK).log_probs, before.log_probs)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_mixed_precision_trainer_is_matched_exactly(sd3, dtype):
    model = toys.add_lora(load_denoiser(str(sd3), getattr(torch, dtype)).cuda(), alpha=3, targets="all-linear")
    with Local(sd3, "cuda", dtype=dtype, autocast="bfloat16", deterministic=True) as local:
        report = rlserve.check_parity(model, local.rollout("a", lora=model, n=2, seed=0, **QUICK))
    assert report and report.gap == 0

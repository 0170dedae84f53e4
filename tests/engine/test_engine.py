import subprocess
import sys
import threading

import pytest
import torch
from torch._dynamo.utils import counters

from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.errors import InvalidRequestError, SampleError, TooLargeError, UnavailableError
from tests import toys
from tests.diffusion.zoo import DEVICES
from tests.local import Local, watch
from tests.service import QUICK, Reference, difference, eventually

SHARED = QUICK | {"steps": 6, "window": [2, 3]}


@pytest.mark.slow
def test_a_group_computes_its_common_steps_and_prompts_once_even_as_separate_requests(local):
    sizes = watch(local)
    group = local.rollout("a", n=4, seed=1, same_noise=True, **SHARED)
    assert sum(sizes) == 3 + 4 * 3
    assert len({tuple(image.flatten().tolist()) for image in group.images}) == 4
    local.engine.sleep()  # forgets all that it has cached
    local.engine.wake()
    sizes.clear()
    for i, seed in enumerate(group.seeds.tolist()):
        alone = local.rollout("a", seeds=[seed], noise_seeds=group.noise_seeds[:1], same_noise=True, **SHARED)
        torch.testing.assert_close(alone.next_latents[0], group.next_latents[i], atol=1e-4, rtol=0)
    assert sum(sizes) == 3 + 4 * 3
    assert local.engine.counts["prompt_cache_misses"] == 4  # the prompt and the negative one, before and after


@pytest.mark.slow
@pytest.mark.parametrize(
    "other",
    [
        {"prompts": "b"},
        {"negative_prompt": "b"},
        {"guidance_scale": 2},
        {"scale": 0.5},
        {"lora": None},
        {"window": [1, 3]},
    ],
)
def test_nothing_is_shared_that_differs(local, sd3, other):
    options = SHARED | {"prompts": "a", "seeds": [1], "noise_seeds": [2], "lora": Reference(0).model}
    first, warm = local.rollout(**options), local.rollout(**options | other)
    with Local(sd3) as fresh:
        assert torch.equal(warm.final_latents, fresh.rollout(**options | other).final_latents)
    assert not torch.equal(warm.final_latents, first.final_latents)


@pytest.mark.slow
def test_adapters_and_kinds_of_request_share_a_forward_pass(local):
    sizes, references = watch(local), [Reference(), Reference(1), Reference(2, rank=2, targets=["proj_out"])]
    with local.together():
        futures = [local.submit(ImageRequest, "a", each.model, seed=5, **QUICK) for each in references]
        rollout = local.submit(RolloutRequest, "b", references[1].model, **QUICK)
    for reference, future in zip(references, futures, strict=True):
        assert difference(future.result(60).pil()[0], reference.image("a", 5)) <= 1
    assert len(rollout.result(60)) == 1
    assert sizes == [4, 4, 4]


def test_an_image_doesnt_wait_behind_a_rollout_and_a_cancelled_one_stops(local):
    sizes = watch(local)
    with local.together():
        rollout = local.submit(RolloutRequest, "a", Reference(0).model, n=400, **QUICK | {"steps": 50})
        image = local.submit(ImageRequest, "b", height=16, **QUICK)
        image.add_done_callback(lambda _: rollout.cancel())
    image.result(60)
    eventually(lambda: local.engine.idle)
    assert len(sizes) < 500  # of 5,000
    local.manager.cache.discard(*local.manager.cache.digests())
    assert local.manager.cache.digests() == []  # so it is no longer in use


def test_a_sample_that_turns_nan_names_the_step_and_spares_its_neighbours(local):
    def poison(prediction, number):
        if number == 2:
            prediction[0] = float("nan")
        return prediction

    watch(local, poison)
    with local.together():
        bad, good = (local.submit(ImageRequest, "a", seed=seed, **QUICK) for seed in (1, 2))
    with pytest.raises(SampleError, match="seed 1 turned NaN or infinite at step 1"):
        bad.result(60)
    assert difference(good.result(60).pil()[0], Reference().image("a", 2)) <= 1


@pytest.mark.slow
def test_the_batch_backs_off_when_memory_runs_out(local):
    fits = 1

    def limited(prediction, _):
        if len(prediction) > fits:
            raise torch.OutOfMemoryError
        return prediction

    sizes = watch(local, limited)
    images = local.submit(ImageRequest, "a", n=4, seed=0, **QUICK).result(60).pil()
    assert sizes == [4, 2] + [1] * 12
    assert difference(images[3], Reference().image("a", 3)) <= 1
    fits = 0
    with pytest.raises(TooLargeError, match="out of memory"):
        local.images("a", **QUICK)


def test_a_row_that_has_no_memory_to_start_waits_for_others_to_finish(local):
    condition, refused = local.family.condition, []

    def limited(prompt, *rest):
        if prompt == "huge" or local.engine._scheduler.count_started() >= 2:
            refused.append(prompt)
            raise torch.OutOfMemoryError
        return condition(prompt, *rest)

    local.family.condition = limited
    images = local.submit(ImageRequest, ["a", "b", "c", "d"], seed=0, **QUICK).result(60).pil()
    assert refused == ["c"] and difference(images[3], Reference().image("d", 3)) <= 1
    with pytest.raises(TooLargeError, match="out of memory"):
        local.images("huge", **QUICK)


@pytest.mark.slow
def test_the_batch_grows_back_after_memory_was_short_once(local):
    def short_once(prediction, number):
        if number == 1:
            raise torch.OutOfMemoryError
        return prediction

    sizes = watch(local, short_once)
    local.images("a", n=4, **QUICK | {"steps": 12})
    local.images("a", n=4, **QUICK)
    assert sizes[:2] == [4, 2] and sizes[-3:] == [4, 4, 4]


@pytest.mark.slow
def test_decoding_grows_back_after_memory_was_short_once(local):
    local.engine._decoder._pixels = 4 * 32 * 32
    sizes, decode = [], local.family.decode

    def short_once(latents, settings):
        sizes.append(len(latents))
        if len(sizes) == 1:
            raise torch.OutOfMemoryError
        return decode(latents, settings)

    local.family.decode = short_once
    for _ in range(8):
        local.images("a", n=4, **QUICK | {"steps": 1})
    assert sizes[:7] == [4, 1, 1, 1, 1, 2, 2] and sizes[-1] == 4


def test_a_failed_device_ends_the_engine_and_other_errors_only_the_request(local):
    errors = [ValueError("odd input"), RuntimeError("CUDA error: an illegal memory access")]

    def failing(*_):
        raise errors.pop(0)

    watch(local, failing)
    with pytest.raises(SampleError, match="odd input"):
        local.images("a", **QUICK)
    assert local.engine.failure is None
    for _ in range(2):
        with pytest.raises(UnavailableError, match="the device failed"):
            local.images("a", **QUICK)


@pytest.mark.slow
def test_decoding_doesnt_stall_denoising(local):
    sizes, decode, release = watch(local), local.family.decode, threading.Event()
    local.family.decode = lambda *args: release.wait(60) and decode(*args)
    future = local.submit(ImageRequest, "a", n=12, **QUICK)
    eventually(lambda: sum(sizes) == 36)
    release.set()
    assert len(future.result(60)) == 12


@pytest.mark.slow
@pytest.mark.parametrize("fits", [3, 1])
def test_samples_that_end_together_are_decoded_together_if_they_fit(local, fits):
    local.engine._decoder._pixels = 3 * 32 * 32
    sizes, decode = [], local.family.decode

    def limited(latents, settings):
        sizes.append(len(latents))
        if len(latents) > fits:
            raise torch.OutOfMemoryError
        return decode(latents, settings)

    local.family.decode = limited
    with local.together():
        futures = [local.submit(ImageRequest, "a", seed=seed, **QUICK) for seed in range(4)]
    for seed, future in enumerate(futures):
        assert difference(future.result(60).pil()[0], Reference().image("a", seed)) <= 1
    assert sizes == ([3, 1] if fits == 3 else [3, 1, 1, 1, 1])


@pytest.mark.slow
@pytest.mark.parametrize("first", ["decode", "predict"])
def test_denoising_and_decoding_take_turns_if_memory_holds_only_one(local, first):
    """`first` has the memory until the other has once failed to get it."""
    memory, taken, refused = threading.Lock(), threading.Event(), threading.Event()
    family, calls = local.family, {"decode": 0, "predict": 0}

    def limited(name, work):
        def run(*args):
            calls[name] += 1
            clash = calls[name] == {"decode": 1, "predict": 4}[name]  # the first image, and the next request's step
            assert not clash or name == first or taken.wait(60)
            if not memory.acquire(blocking=False):
                refused.set()
                raise torch.OutOfMemoryError
            try:
                assert not clash or name != first or taken.set() or refused.wait(60)
                return work(*args)
            finally:
                memory.release()

        return run

    family.decode, family.predict = limited("decode", family.decode), limited("predict", family.predict)
    with local.together():
        futures = [local.submit(ImageRequest, "a", seed=0, **QUICK | {"steps": steps}) for steps in (3, 4)]
    for steps, future in zip((3, 4), futures, strict=True):
        assert difference(future.result(90).pil()[0], Reference().image("a", 0, steps)) <= 1
    assert refused.is_set()


@pytest.mark.slow
def test_sleep_waits_for_the_decode_of_a_cancelled_request(local):
    decode, began, release, order = local.family.decode, threading.Event(), threading.Event(), []

    def held(*args):
        began.set()
        release.wait(60)
        order.append("decoded")
        return decode(*args)

    local.family.decode = held
    future = local.submit(ImageRequest, "a", **QUICK)
    assert began.wait(60) and future.cancel()
    eventually(lambda: local.engine.idle)
    threading.Timer(0.3, release.set).start()
    local.engine.sleep()
    assert order == ["decoded"]


def test_a_step_without_variance_is_refused_before_any_work(local):
    sizes = watch(local)
    with pytest.raises(InvalidRequestError, match=r"no variance at step 2; steps \[0, 1\]"):
        local.rollout("a", sampler="cps", window=[2], **QUICK)
    assert not sizes


def test_a_distilled_adapter_is_fused_and_a_policy_goes_on_top(sd3, tmp_path):
    distilled = Reference(1)
    distilled.model.save_pretrained(tmp_path)
    both = Reference()
    both.pipeline.transformer = distilled.model.merge_and_unload()
    with Local(sd3, lora_path=tmp_path, lora_backend="distill") as local:
        assert difference(local.images("a", seed=0, **QUICK)[0].permute(1, 2, 0), both.image("a", 0)) <= 1
        policy = toys.add_lora(both.pipeline.transformer, seed=2)
        ours = local.images("a", lora=policy, seed=0, **QUICK)[0].permute(1, 2, 0)
        assert difference(ours, both.image("a", 0)) <= 1


def test_importing_rlserve_loads_nothing_heavy():
    code = "import sys, rlserve; sys.exit(bool({'torch', 'ray', 'vllm', 'verl'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.not_in_ci
def test_a_compiled_engine_swaps_adapters_without_compiling_again(sd3, device):
    references = [Reference(1, rank=8), Reference(), Reference(2, rank=3, alpha=7, targets="all-linear")]
    with Local(sd3, device, dtype="float32", compile=True, max_lora_rank=8) as local:
        for number, reference in enumerate(references):
            graphs = counters["stats"]["unique_graphs"]
            [image] = local.submit(ImageRequest, "a", reference.model, seed=5, **QUICK).result(500).pil()
            assert (counters["stats"]["unique_graphs"] > graphs) == (number == 0)
            assert difference(image, reference.image("a", 5)) <= 1

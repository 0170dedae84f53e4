"""The engine on a GPU, when graphs are dropped, captures fail, requests fail and memory runs out."""

import gc

import pytest
import torch

from rlserve.engine.compiled import graphs
from rlserve.engine.compiled.graphs import CapturedCall, CudaRecorder, UncapturableError
from rlserve.errors import SampleError, TooLargeError, UnavailableError
from tests.diffusion.parity import assert_no_gap
from tests.diffusion.zoo import Zoo, levels, options
from tests.gpu.driving import settle, trainer
from tests.local import Local

pytestmark = pytest.mark.cuda  # those that ask for `gpu` run only on the simulated one
CASE = options("sd3", guided=False, steps=4, window=[3], means=True, images=False, seed=0, max_sequence_length=8)
CUBLAS = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    return Zoo(tmp_path_factory.mktemp("zoo"))


def replays(local, prompt="a", **changes):
    before = local.engine.counts["graph_replays"]
    batch = local.rollout(prompt, **CASE | changes)
    settle(local)
    return local.engine.counts["graph_replays"] - before, batch


@pytest.mark.slow
def test_a_graph_outlives_one_whose_adapter_slot_was_dropped(small):
    model = trainer(small)
    with Local(small, "cuda", deterministic=True) as local:
        first = {scale: replays(local, lora=model, scale=scale)[1] for scale in (0.6, 0.7, 0.8, 1.0, 0.9)}
        count, again = replays(local, lora=model, scale=1.0)
        assert len(local.engine.executor._passes._graphs._graphs) == 4 and count == 4
        assert torch.equal(again.means, first[1.0].means)
        assert_no_gap(model, again)


@pytest.mark.slow
def test_a_graph_outlives_one_that_made_room_for_another_prompt_length(zoo, monkeypatch):
    monkeypatch.setattr(graphs, "_KEPT", 2)
    case = {"guidance_scale": None, "max_sequence_length": 48}
    with Local(zoo.folder("qwen"), "cuda", deterministic=True) as local:
        first = [replays(local, "a" * length, **case)[1] for length in (1, 2, 3)]
        count, again = replays(local, "aa", **case)
        assert count == 4 and torch.equal(again.means, first[1].means)


@torch.library.custom_op("rlserve_tests::outliers", mutates_args=())
def outliers(x: torch.Tensor) -> torch.Tensor:
    """As in bitsandbytes' 8-bit product, the host looks at the values."""
    return x.clone() if (x.abs() >= 6).any() else x + 0


@pytest.mark.slow
def test_a_pass_that_waits_inside_a_librarys_operation_is_never_captured(gpu, small):
    model = trainer(small)
    with Local(small, "cuda", deterministic=True) as local:
        local.family.denoiser.proj_out.register_forward_hook(lambda *call: outliers(call[2]))
        for width in (16, 24):
            count, batch = replays(local, lora=model, width=width)
            assert_no_gap(model, batch)
            assert (count, gpu.captures) == (0, 0)
        [reason] = local.engine.fallbacks
        assert "makes the host wait inside a library's operation" in reason
    assert gpu.take_faults() == {"a host sync in the denoising loop"}
    assert torch.cuda.get_sync_debug_mode() == 0


@pytest.mark.slow
@pytest.mark.extras
def test_bitsandbytes_8_bit_product_is_found_to_wait(gpu):
    import bitsandbytes  # noqa: F401

    x = torch.ones(2, 8, dtype=torch.float16, device="cuda")

    def run(arguments):
        return torch.ops.bitsandbytes.int8_vectorwise_quant(*arguments[0], 6.0)[0]

    with pytest.raises(UncapturableError, match="inside a library's operation"):
        CapturedCall(CudaRecorder(x.device), x.device, run, run, ((x,), {}))
    assert gpu.captures == 0


@pytest.mark.slow
def test_after_a_capture_fails_no_other_is_tried_and_its_pool_is_freed(gpu, small):
    model = trainer(small)
    with Local(small, "cuda", deterministic=True) as local:
        assert replays(local, lora=model)[0] == 1
        # No check beforehand sees a library that waits through CUDA's own interface.
        layer = local.family.denoiser.proj_out
        with layer.register_forward_hook(lambda *_: torch.cuda.synchronize()):
            for width in (24, 32):
                assert_no_gap(model, replays(local, lora=model, width=width)[1])
        assert gpu.captures == 2 and not gpu.open_pools and not gpu.pools
        assert replays(local, lora=model)[0] == 4
        [reason] = local.engine.fallbacks
        assert "no more CUDA graphs are captured" in reason
        assert gpu.take_faults() == {"a host sync in the denoising loop"}
        local.engine.sleep()


def last_layer(local, part):
    family = local.family
    return family.denoiser.proj_out if part == "denoiser" else family.pipeline.vae.decoder.conv_out


def failing(layer, kind, message, times=1000):
    left = iter(range(times))

    def fail(*_):
        if next(left, None) is not None:
            raise kind(message)

    return layer.register_forward_pre_hook(fail)


@pytest.fixture
def no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.slow
@pytest.mark.usefixtures("gpu", "no_garbage_collection")
@pytest.mark.parametrize(
    ("kind", "part"),
    [
        ("sd3", "denoiser"),
        ("qwen", "vae"),
        pytest.param("wan", "vae", marks=pytest.mark.slow),
        pytest.param("chroma", "denoiser", marks=pytest.mark.slow),  # it has no family
    ],
)
def test_a_failed_request_leaves_nothing_on_the_device(zoo, kind, part):
    case, kept = options(kind, steps=2, seed=0), []
    with Local(zoo.folder(kind), "cuda") as local:
        local.images("a", **case)
        settle(local)
        usual = torch.cuda.memory_allocated()
        for error, reported in (KeyError, SampleError), (SampleError,) * 2, (torch.OutOfMemoryError, TooLargeError):
            with failing(last_layer(local, part), error, "planted"), pytest.raises(reported) as caught:
                local.images("a", **case)
            kept.append(caught.value)  # as a caller or a log may
            settle(local)
            assert torch.cuda.memory_allocated() == usual, error
        local.engine.sleep()
        assert torch.cuda.memory_allocated() == 0


@pytest.mark.slow
@pytest.mark.parametrize("part", ["vae", "denoiser"])
def test_a_library_that_lacks_memory_does_not_end_the_engine(small, part, monkeypatch):
    messages = [
        (RuntimeError, CUBLAS),
        (RuntimeError, "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        (torch.AcceleratorError, "CUDA error: out of memory"),
    ]
    emptied = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    case = options("sd3", guided=False, steps=1, seed=0)
    with Local(small, "cuda") as local:
        layer, expected = last_layer(local, part), local.images("a", **case)
        for error, message in messages:
            settle(local)
            emptied.clear()
            with failing(layer, error, message, times=1):
                assert torch.equal(local.images("a", **case), expected)
            assert emptied  # the library can't have what torch has cached
        with failing(layer, RuntimeError, CUBLAS), pytest.raises(TooLargeError, match="out of memory"):
            local.images("a", **case)
        assert torch.equal(local.images("a", **case), expected)
        failing(layer, torch.AcceleratorError, "CUDA error: an illegal memory access was encountered")
        with pytest.raises(UnavailableError, match="the device failed"):
            local.images("a", **case)


@pytest.mark.slow
def test_batches_shrink_to_the_memory_that_there_is(gpu, small):
    case = options("sd3", steps=2, height=32, width=32, n=8, seed=0)
    with Local(small, "cuda", dtype="float32") as local:
        local.images("a", **case | {"n": 1})
        settle(local)
        needed, before = gpu.memory.peak - gpu.memory.used, local.engine.counts["forward_passes"]
        expected = local.images("a", **case)
        settle(local)
        assert local.engine.counts["forward_passes"] == before + 2
        gpu.memory.limit = gpu.memory.used + 2 * needed
        assert gpu.memory.peak > gpu.memory.limit
        assert levels(local.images("a", **case), expected) <= 1
        settle(local)
        gpu.memory.limit = gpu.memory.used
        with pytest.raises(TooLargeError, match="out of memory"):
            local.images("a", **case)

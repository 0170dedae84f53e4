"""CUDA graphs. On a CPU, a recorder that repeats torch's operations on the same memory stands in for CUDA's."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from rlserve.engine import compiled
from rlserve.engine.compiled.graphs import CapturedCall, UncapturableError, same_bits, shape_of
from tests.diffusion.parity import assert_no_gap, trainer
from tests.diffusion.zoo import DEVICES
from tests.engine.tape import CASE, CPU, TapeRecorder
from tests.gpu.device import device as simulated
from tests.local import Local
from tests.service import eventually


def replays(local, model, **changes):
    """How many of a rollout's five passes were replayed. All of them must have the trainer's bits."""
    eventually(lambda: local.engine.idle and not local.engine._decoder.busy)
    before = local.engine.counts["graph_replays"]
    assert_no_gap(model, local.rollout("a", lora=model, **CASE | changes))
    return local.engine.counts["graph_replays"] - before


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "lora", [{}, pytest.param({"use_dora": True}, marks=pytest.mark.not_in_ci)], ids=["lora", "dora"]
)
def test_a_graph_survives_swaps_and_comes_back_after_sleep(sd3, recorder, device, lora):
    first, second, third = (trainer(sd3, device, seed=seed, **lora) for seed in range(3))
    with Local(sd3, device, dtype="bfloat16", deterministic=True) as local:
        assert replays(local, first) == 2  # after a direct pass, the capture and its check
        assert replays(local, second) == 4  # the first swap is checked too
        assert replays(local, third) == 5
        assert replays(local, trainer(sd3, device, rank=2)) == 2
        assert replays(local, first) == 5
        local.engine.sleep()
        local.engine.wake()
        assert replays(local, second) == 3
        assert local.engine.fallbacks == ()


@pytest.mark.slow
def test_an_adapter_whose_slot_was_dropped_is_captured_again(sd3, recorder):
    model = trainer(sd3)
    with Local(sd3, dtype="bfloat16", deterministic=True) as local:
        replays(local, model)
        for scale in (2, 3, 4, 5):
            local.rollout("a", lora=model, scale=scale, **CASE | {"steps": 2, "window": []})
        gc.collect()
        assert replays(local, trainer(sd3, seed=1)) == 3
        assert len(local.engine.executor._passes._graphs._graphs) == 4


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_graph_that_differs_is_never_used(sd3, recorder, device):
    """Python code that changes between passes is what a graph misses."""
    model, calls = trainer(sd3, device), []
    with Local(sd3, device, dtype="bfloat16", deterministic=True) as local:
        with local.family.denoiser.proj_out.register_forward_hook(lambda *x: calls.append(0) or x[2] + len(calls)):
            local.rollout("a", lora=model, **CASE)
        assert local.engine.counts["graph_replays"] == 0 and replays(local, model) == 0
        assert "a replay differed" in local.engine.fallbacks[0] and local.engine.counts["graph_fallbacks"] == 7


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_model_that_waits_for_the_device_runs_without_a_graph(sd3, recorder, device):
    with Local(sd3, device, dtype="bfloat16", deterministic=True) as local:
        local.family.denoiser.proj_out.register_forward_hook(lambda *x: [x[2].sum().item()].clear())
        assert replays(local, trainer(sd3, device)) == 0
        [reason] = local.engine.fallbacks
        assert "without a CUDA graph" in reason and "_local_scalar_dense" in reason and recorder.captures == 0
    simulated.take_faults()  # the wait is this test's own


@pytest.mark.slow
def test_nothing_is_captured_during_a_decode_or_for_a_large_pass(sd3, recorder, monkeypatch):
    with Local(sd3, deterministic=True) as local:
        with monkeypatch.context() as patch:
            patch.setattr(type(local.engine._decoder), "busy", True)
            local.rollout("a", **CASE)
        with monkeypatch.context() as patch:
            patch.setattr(compiled, "_GRAPH_VALUES", 1)
            local.rollout("b", **CASE)
        assert recorder.captures == 0
        eventually(lambda: not local.engine._decoder.busy)
        local.rollout("c", **CASE)
        assert recorder.captures == 1


@pytest.mark.slow
def test_a_capture_copies_its_inputs_and_results_and_keeps_what_it_reads():
    cache = {"table": torch.arange(3.0)}
    table = StorageWeakRef(cache["table"].untyped_storage())

    def run(arguments):
        return (arguments[0][0][1] * cache["table"] + arguments[1]["shift"],)

    class Forgetful:  # a real graph holds addresses, and no tensors
        def record(self, work):
            return lambda: None, work()

    def arguments(value):
        return ([None, torch.full([3], value)],), {"shift": torch.tensor(value)}

    call = CapturedCall(TapeRecorder(), CPU, run, run, arguments(0.0))
    assert [each.tolist() for [each] in (call(arguments(1.0)), call(arguments(2.0)))] == [[1, 2, 3], [2, 4, 6]]
    call = CapturedCall(Forgetful(), CPU, run, run, arguments(0.0))
    cache.clear()
    gc.collect()
    assert not table.expired()
    del call
    gc.collect()
    assert table.expired()
    with pytest.raises(UncapturableError, match="is given a Forgetful"):
        CapturedCall(TapeRecorder(), CPU, run, run, ((Forgetful(),), {}))


def test_shapes_tell_apart_all_but_the_values_of_tensors():
    x = torch.zeros(2, 2)
    different = [x, x.t(), x.double(), x[:1], [x], (x,), {"a": x}, {"b": x}, [x, 1], [x, 1.0], [x, 2], [x, None]]
    assert len(set(map(shape_of, different))) == len(different)
    assert shape_of({"a": [x, 1]}) == shape_of({"a": [x + 1, 1]})
    assert same_bits([x], (x.t(),)) and not same_bits(x, -x) and not same_bits(x, x.int())


@pytest.mark.cuda
@pytest.mark.slow
def test_compiled_blocks_run_in_a_graph(sd3):
    with Local(sd3, "cuda", deterministic=True, compile=True) as local:
        assert [replays(local, trainer(sd3, "cuda", seed=seed)) for seed in range(3)] == [1, 4, 5]
        assert local.engine.fallbacks == ()


@pytest.mark.cuda
def test_sleep_frees_the_graphs_memory(sd3):
    with Local(sd3, "cuda", deterministic=True) as local:
        held = []
        for _ in range(3):
            for _ in range(2):
                local.rollout("a", **CASE)
                eventually(lambda: local.engine.idle)
            local.engine.sleep()
            held.append(torch.cuda.memory_reserved())
            local.engine.wake()
        assert local.engine.counts["graph_replays"] and held[2] <= held[1]

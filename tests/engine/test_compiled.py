"""With `compile`, recorded steps have the trainer's bits: by compiled code that is proven, or else by eager code."""

import threading
import time

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn import functional

from rlserve.diffusion.request import ImageRequest, RolloutRequest
from rlserve.engine.compiled import EXACT, FAST, check_compiler, inductor, keep_cache_in
from rlserve.errors import ConfigError, SampleError
from rlserve.lora import blocks
from tests import toys
from tests.diffusion.parity import assert_no_gap, trainer
from tests.diffusion.zoo import DDIM, DEVICES, MORE_FAMILIES, PROMPTED, adapt_denoisers, options
from tests.loading import load_denoiser, load_denoisers
from tests.local import Local
from tests.tiers import some_in_ci

CASE = options("sd3", window=[1], images=False, seed=0)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


@pytest.fixture(scope="module")
def one_block(tmp_path_factory):
    return toys.save("sd3", tmp_path_factory.mktemp("one_block"), num_layers=1, dual_attention_layers=())


def compiled(folder, exact, fast=None, **settings):
    """An engine whose variants are these functions of a block's forward, which saves the time to compile."""
    local = Local(folder, **{"dtype": "bfloat16", "compile": True, "max_batch_size": 8} | settings)
    held = local.manager.blocks
    for name, change in ((EXACT, exact), (FAST, fast or unchanged)):
        held._compiled[name] = [change(forward) for forward in held._eager]
    return local


def unchanged(forward):
    return forward


def in_float32(forward):
    """Rounds less often than eager code, as a compiler's fused kernels do."""

    def changed(**inputs):
        gelu = forward.__self__.ff.net[0]
        gelu.gelu = lambda x: functional.gelu(x.float() * 1.004, approximate="tanh").to(x.dtype)
        try:
            return forward(**inputs)
        finally:
            del gelu.gelu

    return changed


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_sd3_is_exact_across_swaps_and_sleep_without_compiling_again(sd3, device):
    loras = [{"rank": 8}, {"rank": 3, "targets": "all-linear", "seed": 1}, {"use_dora": True, "seed": 2}]
    with Local(sd3, device, dtype="bfloat16", compile=True, max_batch_size=4) as local:
        for number, lora in enumerate(loras):
            model, graphs = trainer(sd3, device, **lora), counters["stats"]["unique_graphs"]
            assert_no_gap(model, local.rollout("a", lora=model, n=4, means=True, **CASE | {"window": [0, 1, 2]}))
            assert (counters["stats"]["unique_graphs"] > graphs) == (number == 0)
            local.engine.sleep()
            local.engine.wake()
        assert local.engine.fallbacks == () and local.engine.counts["compile_proofs"] == len(loras)
    assert not counters["graph_break"]
    assert not torch._inductor.config.fallback_by_default and not torch._inductor.config.emulate_precision_casts


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", some_in_ci([*PROMPTED, *MORE_FAMILIES]))
def test_every_family_is_exact_without_a_fallback(kind, device, tmp_path):
    held = load_denoisers(str(toys.save(kind, tmp_path)), torch.bfloat16)
    model = adapt_denoisers(held if "transformer_2" in held else next(iter(held.values())), device, alpha=7)
    window = [0] if kind in DDIM else [0, 1]  # DDIM's last step has no noise
    with Local(tmp_path, device, dtype="bfloat16", compile=True, max_batch_size=2) as local:
        batch = local.rollout("a", lora=model, n=2, means=True, images=False, **options(kind, steps=2, window=window))
        assert local.engine.fallbacks == () and local.engine.counts["compile_proofs"] > 0
    assert_no_gap(model, batch)


@pytest.mark.slow
@pytest.mark.not_in_ci
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings", [{"deterministic": True}, {"autocast": "bfloat16"}, {"dtype": "float32"}], ids=lambda each: str(*each)
)
def test_other_settings_and_batch_sizes_are_exact_too(one_block, device, settings):
    settings = {"dtype": "bfloat16", "compile": True, "max_batch_size": 4} | settings
    model = toys.add_lora(load_denoiser(str(one_block), getattr(torch, settings["dtype"])).to(device), alpha=7)
    with Local(one_block, device, **settings) as local:
        for n in (2, 3, 4):
            assert_no_gap(model, local.rollout("a", lora=model, n=n, means=True, **CASE | {"window": [0, 1, 2]}))
            assert counters["stats"]["unique_graphs"] == 1
        assert local.engine.fallbacks == ()


@pytest.mark.slow
@pytest.mark.not_in_ci
def test_inductors_usual_code_is_caught(one_block, monkeypatch):
    monkeypatch.setattr(inductor, "exact_backend", "inductor")
    model = trainer(one_block)
    with Local(one_block, dtype="bfloat16", compile=True) as local:
        assert_no_gap(model, local.rollout("a", lora=model, n=2, means=True, **CASE))
        assert "other bits" in local.engine.fallbacks[0]


@pytest.mark.slow
def test_reaching_the_limit_of_recompilations_is_reported(one_block, monkeypatch):
    monkeypatch.setattr(inductor, "exact_backend", "eager")
    monkeypatch.setattr(blocks, "GRAPHS_PER_BLOCK", 1)
    model = trainer(one_block)
    with Local(one_block, dtype="bfloat16", compile=True) as local:
        for fallbacks, height in enumerate((16, 24)):
            case = CASE | {"window": [0, 1, 2], "height": height}
            assert_no_gap(model, local.rollout("a", lora=model, means=True, **case))
            assert len(local.engine.fallbacks) == fallbacks
        assert "RecompileLimit" in local.engine.fallbacks[0]


def test_a_path_that_differs_is_never_used_and_that_is_said(one_block):
    model = trainer(one_block)
    with compiled(one_block, in_float32) as local:
        assert_no_gap(model, local.rollout("a", lora=model, n=2, means=True, **CASE | {"window": [0, 1, 2]}))
        [reason] = local.engine.fallbacks
        assert "recorded steps eagerly" in reason and "other bits" in reason
        assert local.engine.counts["compile_fallbacks"] == 3


def test_a_proof_without_an_adapter_or_with_a_zero_one_vouches_for_no_other(one_block):
    def wrong_with_an_adapter(forward):
        def changed(**inputs):
            segments, manager._segments = manager._segments, ()
            try:
                return forward(**inputs)
            finally:
                manager._segments = segments

        return changed

    fresh, trained = trainer(one_block), trainer(one_block)
    for name, parameter in fresh.named_parameters():
        if "lora_B" in name:
            parameter.data.zero_()
    with compiled(one_block, wrong_with_an_adapter) as local:
        manager = local.manager
        for lora in (None, fresh, fresh):
            local.rollout("a", lora=lora, **CASE)
        assert local.engine.fallbacks == () and local.engine.counts["compile_proofs"] == 2
        assert_no_gap(trained, local.rollout("a", lora=trained, means=True, **CASE))
        assert len(local.engine.fallbacks) == 1


def test_each_shape_is_proven_once_and_a_new_version_needs_no_proof(one_block):
    with compiled(one_block, unchanged) as local:
        for seed, n, proofs in ((0, 2, 1), (1, 2, 1), (1, 3, 2)):
            local.rollout("a", lora=trainer(one_block, seed=seed), n=n, **CASE)
            assert local.engine.counts["compile_proofs"] == proofs


@pytest.mark.slow
def test_a_steps_path_depends_on_its_row_alone(one_block):
    model = trainer(one_block)
    requests = [(RolloutRequest, CASE | {"window": [step], "seed": step, "means": True}) for step in range(3)]
    requests.append((ImageRequest, options("sd3", seed=5)))
    with compiled(one_block, unchanged, fast=in_float32) as local, Local(one_block, dtype="bfloat16") as plain:
        alone = [local.submit(kind, "a", model, **case).result(60) for kind, case in requests]
        local.engine.sleep()  # forgets the steps that it has taken
        local.engine.wake()
        with local.together():
            futures = [local.submit(kind, "a", model, **case) for kind, case in requests]
        for one, future in zip(alone[:3], futures[:3], strict=True):
            assert torch.equal(one.next_latents, future.result(60).next_latents)
            assert_no_gap(model, future.result())
        assert torch.equal(alone[3].pixels, futures[3].result(60).pixels)
        assert not torch.equal(alone[2].latents, plain.rollout("a", lora=model, **requests[2][1]).latents)


def test_deterministic_takes_the_exact_path_at_every_step(one_block):
    with (
        compiled(one_block, unchanged, fast=in_float32, deterministic=True) as local,
        Local(one_block, dtype="bfloat16", deterministic=True) as plain,
    ):
        ours, theirs = (each.rollout("a", **CASE | {"window": [2]}) for each in (local, plain))
    assert torch.equal(ours.next_latents, theirs.next_latents)


@pytest.mark.slow
def test_a_failed_compilation_falls_back_but_a_failed_request_does_not(one_block):
    def failing(_):
        def forward(**_):
            raise RuntimeError("Python.h:\nno such file")

        return forward

    with compiled(one_block, unchanged) as local:
        with local.family.denoiser.norm_out.register_forward_hook(lambda *_: 1 / 0), pytest.raises(SampleError):
            local.rollout("a", **CASE)
        assert local.engine.fallbacks == ()
    with compiled(one_block, unchanged, fast=failing) as local:
        assert len(local.rollout("a", **CASE)) == 1
        [reason] = local.engine.fallbacks
        assert "unrecorded" in reason and reason.endswith("failed with RuntimeError: Python.h: no such file")


@pytest.mark.slow
@pytest.mark.parametrize(("startup_timeout", "stalls"), [(600, False), (1e-9, True)])
def test_compiling_is_no_stall_until_startup_timeout(one_block, startup_timeout, stalls):
    entered, release = threading.Event(), threading.Event()

    def slow(forward):
        return lambda **inputs: entered.set() or (release.wait(60) and forward(**inputs))

    with compiled(one_block, slow, startup_timeout=startup_timeout) as local:
        future = local.submit(RolloutRequest, "a", **CASE)
        assert entered.wait(60)
        time.sleep(0.01)
        assert (local.engine.stalled_for() > 0) == stalls
        release.set()
        future.result(60)


def test_a_missing_compiler_is_one_clear_message(one_block, monkeypatch):
    check_compiler("cpu")
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ConfigError, match=r"needs a C\+\+ compiler.*no no-such-compiler: install one"):
        Local(one_block, compile=True)


def test_compiled_code_is_kept_in_the_state_folder_unless_the_user_chose_a_place(tmp_path, monkeypatch):
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    for given, state, expected in (
        (tmp_path / "mine", tmp_path, tmp_path / "mine"),
        (default_cache_dir(), tmp_path / "on another machine", default_cache_dir()),
        (default_cache_dir(), tmp_path, tmp_path / "compiled"),
    ):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(given))
        keep_cache_in(state)
        assert cache_dir() == str(expected)

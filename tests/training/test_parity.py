"""Each way in which a trainer can differ from the service gets its own name."""

import math
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model

import rlserve
from rlserve.errors import InvalidRequestError
from tests import toys
from tests.diffusion import zoo
from tests.loading import load_denoiser, load_denoisers
from tests.local import Local

OPTIONS = {"n": 4, "seed": 0, "steps": 4, "max_sequence_length": 8, "window": [0, 2]}


def trainer(sd3, dtype=torch.float32, **lora):
    return toys.add_lora(load_denoiser(str(sd3), dtype), **lora)


@pytest.fixture(scope="module")
def engine(sd3):
    with Local(sd3) as engine:
        yield engine


@pytest.fixture(scope="module")
def batch(engine, sd3):
    return engine.rollout("a fox", lora=trainer(sd3), **OPTIONS)


def test_the_same_model_agrees_at_every_step(sd3, batch):
    model = trainer(sd3)
    report = rlserve.check_parity(model, batch, batch_size=3)
    assert report and report.cause is None and list(report.gaps) == [0, 2] and report.gap <= 1e-5
    assert "step 2" in str(report)
    assert not any(layer._forward_pre_hooks for layer in model.modules())


def test_another_adapter(sd3, batch):
    report = rlserve.check_parity(trainer(sd3, seed=1), batch)
    assert not report and list(report.causes) == ["adapter"] and report.gap > 1e-5


def test_a_stale_adapter_fails_even_inside_the_tolerance(sd3, batch):
    model = trainer(sd3)
    next(each for each in model.parameters() if each.requires_grad).data += 1e-6
    report = rlserve.check_parity(model, batch)
    assert report.gap <= 1e-5 and report.cause == "adapter"


def test_an_adapter_on_one_side_only(sd3, engine, batch):
    model, base = trainer(sd3), engine.rollout("a fox", **OPTIONS)
    assert "base model" in rlserve.check_parity(model, base).causes["adapter"]
    assert "no LoRA" in rlserve.check_parity(load_denoiser(str(sd3), torch.float32), batch).causes["adapter"]
    with model.disable_adapter():
        assert "disabled" in rlserve.check_parity(model, batch).causes["adapter"]
        assert rlserve.check_parity(model, base)


@pytest.mark.slow
def test_another_dtype(sd3, batch):
    report = rlserve.check_parity(trainer(sd3, torch.bfloat16), batch)
    assert report.cause == "dtype" and report.gap == math.inf and "bfloat16" in str(report)


def test_autocast_around_the_call_or_inside_the_model(sd3, batch):
    model = trainer(sd3)
    with torch.autocast("cpu", torch.bfloat16):
        assert list(rlserve.check_parity(model, batch).causes) == ["autocast"]
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)  # as accelerate prepares a model
    assert list(rlserve.check_parity(model, batch).causes) == ["autocast"]


def test_dropout(sd3, batch):
    assert list(rlserve.check_parity(trainer(sd3, lora_dropout=0.5).train(), batch).causes) == ["dropout"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{}, {"branches": [2, 2]}, {"window": [0]}, {"window": [0], "same_noise": True}], ids=str
)
@pytest.mark.parametrize("batch_size", [1, 3])
def test_the_batch_shape(sd3, engine, batch_size, changes):
    model = trainer(sd3)
    batch = engine.rollout("a fox", lora=model, **OPTIONS | changes)
    # A GPU picks kernels by shape. This stands in for that, since whether a CPU's rounding changes depends on the CPU.
    model.base_model.model.proj_out.register_forward_hook(lambda _, __, out: out * (1 + 0.01 * (len(out) - 8)))
    assert rlserve.check_parity(model, batch, batch_size=batch_size).cause == "batch_shape"


def test_other_base_weights(sd3, batch):
    model = trainer(sd3)
    model.base_model.model.proj_out.weight.data *= 1.1
    assert list(rlserve.check_parity(model, batch).causes) == ["base_weights"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "service"),
    [
        (torch.float32, {"lora_dtype": "bfloat16"}),
        (torch.float32, {"dtype": "bfloat16"}),
        (torch.bfloat16, {}),
        (torch.float16, {}),
    ],
)
def test_another_dtype_neither_hides_other_base_weights_nor_passes_for_them(sd3, engine, ours, service):
    model = trainer(sd3, ours)
    if service:
        with Local(sd3, **service) as other:
            batch = other.rollout("a fox", lora=model, **OPTIONS)
    else:
        batch = engine.rollout("a fox", lora=model, **OPTIONS)
    assert list(rlserve.check_parity(model, batch, tolerance=0).causes) == ["dtype"]
    model.base_model.model.proj_out.weight.data *= 1.1
    assert list(rlserve.check_parity(model, batch).causes) == ["base_weights", "dtype"]


def test_a_misused_adapter_does_not_hide_other_base_weights(sd3, batch):
    model = trainer(sd3)
    model.merge_adapter()
    assert "base_weights" not in rlserve.check_parity(model, batch).causes  # merging explains those
    model = trainer(sd3)
    model.base_model.model.proj_out.weight.data *= 1.1
    with model.disable_adapter():
        assert list(rlserve.check_parity(model, batch).causes) == ["base_weights", "adapter"]


def test_a_library_on_one_side_only_is_named(sd3, batch):
    model = trainer(sd3)
    assert batch.kernels["torch"] == torch.__version__
    theirs = replace(batch, kernels=batch.kernels | {"nvidia-cutlass-dsl": "4.4.2"})
    assert rlserve.check_parity(model, theirs)  # it matters only if there is a gap
    model.base_model.model.proj_out.register_forward_hook(lambda _, __, out: out * 1.1)
    causes = rlserve.check_parity(model, theirs).causes
    assert list(causes) == ["kernels"]
    assert "nvidia-cutlass-dsl is not installed in the trainer and 4.4.2 in the service." in causes["kernels"]


def test_neither_side_may_pick_cudnns_attention_even_in_a_checkpointed_backward_pass(sd3):
    def watch(denoiser):
        attention = denoiser.transformer_blocks[0].attn
        attention.register_forward_pre_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))

    allowed = []
    torch.backends.cuda.enable_cudnn_sdp(True)
    with Local(sd3) as replica:
        watch(replica.engine.executor.family.denoiser)
        batch = replica.rollout("a fox", **OPTIONS)
    assert allowed and not any(allowed)

    allowed.clear()
    torch.backends.cuda.enable_cudnn_sdp(True)
    model = trainer(sd3)
    model.enable_gradient_checkpointing()
    watch(model)
    rlserve.score(model, batch, 0).log_prob.sum().backward()
    assert allowed == [False, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["qwen", "zimage", *(pytest.param(each, marks=pytest.mark.extras) for each in ["qwen-edit-plus", "qwen21"])]
)
def test_no_prompt_is_padded_to_the_length_of_another(kind, tmp_path):
    """In bf16, attention over masked padding rounds differently, by enough to clip a ratio before any training."""
    prompts = ["a cat", "two ships, far from land, under a purple sky", "a red fox in snow"]
    folder = toys.save(kind, tmp_path)
    model = toys.add_lora(load_denoiser(str(folder), torch.bfloat16))
    options = zoo.options(kind, height=32, width=32) | {"n": 2, "seed": 0, "window": [0, 1], "images": False}
    with Local(folder, dtype="bfloat16", max_batch_size=8) as local:
        batch = local.rollout(prompts, lora=model, **options)
        first_alone = local.rollout(prompts[:1], lora=model, **options)
    assert torch.equal(batch.log_probs[:2], first_alone.log_probs)
    for rows in [0, 1], [5, 0, 2, 3, 1, 4]:
        for j in range(2):
            assert torch.equal(rlserve.score(model, batch[rows], j).log_prob, batch.log_probs[rows, j])


def test_an_adapter_with_a_name_of_its_own_on_each_denoiser(tmp_path):
    folder = toys.save("wan-a14b", tmp_path)
    config = LoraConfig(r=2, lora_alpha=4, target_modules=["to_q", "to_v"], init_lora_weights=False)
    named = zip(load_denoisers(str(folder), torch.float32).items(), ["high", "low"], strict=True)
    model = {part: get_peft_model(denoiser, config, name) for (part, denoiser), name in named}
    with Local(folder) as local:
        batch = local.rollout("a fox", lora=model, seed=0, images=False, **zoo.options("wan-a14b"))
    assert rlserve.check_parity(model, batch)
    zoo.trained(model["transformer_2"])[0].data += 1e-3
    assert rlserve.check_parity(model, batch).cause == "adapter"


def test_the_same_weights_under_other_code(sd3, batch):
    model = trainer(sd3)
    model.base_model.model.proj_out.register_forward_hook(lambda _, __, out: out * 1.1)
    assert list(rlserve.check_parity(model, batch).causes) == ["model"]


def test_a_batch_without_recorded_steps_is_refused(sd3, engine):
    with pytest.raises(InvalidRequestError, match="no recorded step"):
        rlserve.check_parity(trainer(sd3), engine.rollout("a fox", **OPTIONS | {"window": []}))

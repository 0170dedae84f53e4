"""The branch computes what PEFT does."""

from __future__ import annotations

import copy

import diffusers
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from rlserve.errors import InvalidRequestError
from rlserve.lora import Adapter, DiffusionLoRAManager
from rlserve.lora.formats import read_adapter
from rlserve.weights.value import Branches
from tests import toys
from tests.lora.applied import assert_close, denoiser, inputs, run, trained

CONVS = ["conv1", "conv2", "conv_shortcut", "conv", "conv_in", "time_emb_proj", "to_q", "to_k", "to_v"]
JOINT = [*toys.ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj"]
KINDS = {
    "attention": ("sd3", {"targets": JOINT}),
    "power-of-two scale": ("sd3", {"alpha": 8}),
    "all-linear": ("sd3", {"targets": "all-linear", "rank": 3, "use_rslora": True}),
    "patterns": ("sd3", {"rank_pattern": {"to_k": 1}, "alpha_pattern": {"to_v": 3}}),
    "dora": ("sd3", {"targets": JOINT, "use_dora": True}),
    "conv": ("unet", {"targets": CONVS, "rank": 3}),
    "conv dora": ("unet", {"targets": CONVS, "use_dora": True}),
}
PRECISIONS = {  # model, adapter, autocast
    "fp32": (torch.float32, torch.float32, False),
    "bf16": (torch.bfloat16, torch.bfloat16, False),
    "fp32 on bf16": (torch.bfloat16, torch.float32, False),
    "fp32 on bf16, autocast": (torch.bfloat16, torch.float32, True),
    "fp32, autocast": (torch.float32, torch.float32, True),
}


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "view" not in func.__name__:
            self.names.append(func.__name__.partition(".")[0])
        return func(*args, **(kwargs or {}))


def ops(model):
    arguments = inputs(model)
    with torch.no_grad(), Ops() as seen:
        model(**arguments)
    return seen.names


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_equals_a_peft_model_that_is_being_trained(kind, precision):
    (family, lora), (model_dtype, adapter_dtype, autocast) = KINDS[kind], PRECISIONS[precision]
    model = denoiser(family, model_dtype)
    _, reference = trained(model, **lora)
    adapter = read_adapter(reference if adapter_dtype == torch.float32 else nn.Module.to(reference, adapter_dtype))
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        base, expected = run(model), run(reference, grad=True)
        assert not torch.equal(base, expected)
        for exact in (True, False):
            manager = DiffusionLoRAManager(model, exact=exact)
            manager.activate([(adapter, 1.0)])
            if exact or precision != "fp32":
                assert torch.equal(run(model), expected)
            else:
                assert_close(run(model), expected)
            manager.activate([None])


@pytest.mark.slow
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    targets=st.sets(st.sampled_from([*JOINT, "to_add_out", "net.2", "proj_out", "linear", "proj"]), min_size=1),
    rank=st.integers(1, 9),
    alpha=st.floats(0.5, 16),
    scale=st.sampled_from([1.0, 0.0, -0.7, 0.3, 2.0]),
    dora=st.booleans(),
)
def test_any_targets_rank_alpha_and_scale(targets, rank, alpha, scale, dora):
    model = denoiser()
    adapter, reference = trained(model, scale, targets=sorted(targets), rank=rank, alpha=alpha, use_dora=dora)
    manager = DiffusionLoRAManager(model, exact=True)
    manager.activate([(adapter, scale)])
    assert torch.equal(run(model), run(reference, grad=True))


def test_exact_wherever_the_buffer_lies_in_memory():
    model = denoiser()
    adapter, reference = trained(model, targets="all-linear")
    shifted = torch.empty(adapter.nbytes + 4, dtype=torch.uint8)[4:].copy_(adapter.branches.buffer)
    DiffusionLoRAManager(model, exact=True).activate([(Adapter(Branches(adapter.layers, shifted)), 1.0)])
    assert torch.equal(run(model, rows=1), run(reference, rows=1, grad=True))


def test_lora_dtype_overrides_the_published_one():
    model = denoiser(dtype=torch.bfloat16)
    adapter, reference = trained(model)
    DiffusionLoRAManager(model, lora_dtype=torch.bfloat16).activate([(adapter, 1.0)])
    assert torch.equal(run(model), run(nn.Module.to(reference, torch.bfloat16)))


def test_convolutions_keep_their_stride_dilation_and_padding():
    torch.manual_seed(0)
    for layer, shape in [
        (nn.Conv1d(3, 5, 3, stride=2, padding=1), (2, 3, 9)),
        (nn.Conv2d(3, 5, (3, 2), padding=2, padding_mode="reflect", dilation=2), (2, 3, 9, 9)),
        (nn.Conv3d(3, 5, 3, stride=(1, 2, 2)), (2, 3, 4, 7, 7)),
    ]:
        model, x = nn.Sequential(layer), torch.randn(shape)
        adapter, _ = trained(model, targets=["0"])
        a, b = (adapter.branches.tensor(spec) for spec in adapter.layers[0].tensors)
        merged = copy.deepcopy(layer)
        merged.weight.data += 7 / 4 * (b.flatten(1) @ a.flatten(1)).view_as(layer.weight)
        DiffusionLoRAManager(model).activate([(adapter, 1.0)])
        assert_close(model(x), merged(x))


def test_text_encoders_match_diffusers(tmp_path):
    source, reference, pipe = (toys.pipeline("sd3") for _ in range(3))
    torch.manual_seed(0)
    layers = {}
    for name, targets in [("transformer", toys.ATTENTION), ("text_encoder_2", ["q_proj", "k_proj", "v_proj", "fc1"])]:
        config = LoraConfig(r=4, lora_alpha=7, target_modules=targets, init_lora_weights=False)
        getattr(source, name).add_adapter(config)
        layers[f"{name}_lora_layers"] = get_peft_model_state_dict(getattr(source, name))
        layers[f"{name}_lora_adapter_metadata"] = config.to_dict()
    source.save_lora_weights(tmp_path, **layers)
    path = tmp_path / "pytorch_lora_weights.safetensors"
    reference.load_lora_weights(tmp_path, weight_name=path.name)
    reference.set_adapters("default_0", 0.6)

    def sample(pipeline):
        generator = torch.Generator().manual_seed(0)
        options = {"num_inference_steps": 2, "max_sequence_length": 8, "output_type": "latent"}
        return pipeline("a cat", generator=generator, **options).images

    DiffusionLoRAManager(pipe, lora_path=path, lora_scale=0.6)
    assert_close(sample(pipe), sample(reference))


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("when", ["before", "after"])
def test_fused_projections_get_the_separate_layers_adapter(when, dora):
    model = denoiser()
    targets = ["to_q", "to_v", "add_q_proj", "add_k_proj", "add_v_proj"]
    adapter, reference = trained(model, targets=targets, use_dora=dora, rank_pattern={"to_v": 2})
    if when == "before":
        model.fuse_qkv_projections()
    manager = DiffusionLoRAManager(model)
    manager.activate([(adapter, 1.0)])
    if when == "after":
        model.fuse_qkv_projections()
        manager.activate([(adapter, 1.0)])
    assert_close(run(model), run(reference))
    model.unfuse_qkv_projections()
    assert_close(run(model), run(reference))


@pytest.mark.slow
@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize(("family", "targets"), [("sd3", "all-linear"), ("unet", CONVS)])
def test_each_sample_of_a_batch_runs_its_own_adapter(family, targets, guided):
    model = denoiser(family)
    first, first_peft = trained(model, targets=targets)
    _, negated_peft = trained(model, -0.5, targets=targets)
    second, second_peft = trained(model, rank=2, seed=1, use_dora=True)
    rows = [(first, 1.0), (first, 1.0), None, (second, 1.0), (first, -0.5)]
    references = [first_peft, first_peft, model, second_peft, negated_peft] * (1 + guided)
    expected = torch.stack([run(reference, len(references))[i] for i, reference in enumerate(references)])

    DiffusionLoRAManager(model).activate(rows)
    assert_close(run(model, len(references)), expected)
    with pytest.raises(InvalidRequestError, match="5 samples"):
        run(model, 3)


def test_layers_that_see_all_samples_tokens_at_once_are_not_mixed():
    model = diffusers.ZImageTransformer2DModel(
        dim=32, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=16, axes_dims=[8, 4, 4]
    )
    attention, everything = trained(model)[0], trained(model, targets="all-linear")[0]
    manager = DiffusionLoRAManager(model, max_cached_adapters=2)
    manager.cache.put(attention)
    assert manager.can_mix(manager.cache.values())
    manager.cache.put(everything)
    assert not manager.can_mix(manager.cache.values())
    assert not manager.can_mix([attention, everything])
    with pytest.raises(InvalidRequestError, match="one adapter and scale"):
        manager.activate([None, (everything, 1.0)])


def test_the_branch_is_lean_and_the_base_model_pays_nothing():
    model = denoiser()
    adapter, _ = trained(model)
    base = ops(model)
    manager = DiffusionLoRAManager(model)
    manager.activate([(adapter, 1.0)])
    adapted = ops(model)
    # Each of the two blocks' four layers takes one down-projection, and one product that adds into the output.
    assert sum(adapted.count(op) - base.count(op) for op in ("mm", "bmm")) == 2 * 4
    assert adapted.count("addmm_") == 2 * 4
    assert len(adapted) - len(base) == 2 * 8

    for rows in ([(adapter, 0.0)], [None]):
        manager.activate(rows)
        assert ops(model) == base
        assert not any(module._forward_hooks for module in model.modules())

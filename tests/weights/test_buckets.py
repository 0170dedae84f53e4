"""Packing named tensors into buckets."""

import random
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlserve.errors import AdapterError
from rlserve.lora.table import LayerTable
from rlserve.weights import packing
from rlserve.weights.packing import copy_checked
from rlserve.weights.sources import named_tensors
from rlserve.weights.tensor_table import TensorTable
from rlserve.weights.value import WholeTensors
from tests import toys


def packed(pairs, table, frozen=False):
    with mock.patch.object(packing, "BUCKET_BYTES", 256):
        return WholeTensors.of(packing.pack_full(pairs, table, frozen), full=True)


@settings(max_examples=30)
@given(st.lists(st.integers(1, 12), min_size=2, max_size=6), st.integers(0, 1000))
def test_any_order_gives_the_same_buckets_with_the_values_that_torch_casts(widths, seed):
    model = torch.nn.Sequential(*(torch.nn.Linear(width, 5) for width in widths))
    table = TensorTable.of({"": model}).cast("bfloat16")
    choice = random.Random(seed)
    shuffled = choice.sample(list(model.state_dict().items()), 2 * len(widths))
    assert packed(shuffled, table).digest == packed(model.state_dict().items(), table).digest
    pairs = shuffled[: choice.randint(1, len(shuffled))]
    whole = packed(pairs, table, frozen=True)
    expected = {name: tensor.bfloat16() for name, tensor in pairs}
    torch.testing.assert_close(dict(whole.tensors()), expected, rtol=0, atol=0)


def test_buckets_with_frozen_tensors_do_not_wait_for_the_streams_end(monkeypatch):
    monkeypatch.setattr(packing, "BUCKET_BYTES", 256)
    model = torch.nn.Sequential(*(torch.nn.Linear(7, 7) for _ in range(10)))
    stream = iter([pair for pair in model.state_dict().items() if pair[0].endswith("weight")])
    next(packing.pack_full(stream, TensorTable.of({"": model}), ["*.bias"]))
    assert len(list(stream)) == 8


@pytest.mark.parametrize(
    ("change", "frozen", "message"),
    [
        ({"0.bias": None}, False, "1 of the denoiser's 4 tensors are missing: 0.bias"),
        ({"0.bias": None}, ["1", "*.weight"], "missing: 0.bias"),
        ({}, ["2"], "frozen names '2', which matches no tensor"),
        ({"0.bias": torch.zeros(3)}, False, r"0.bias is \[3\], but the model's is \[2\]"),
        ({"0.biass": torch.zeros(2)}, False, r"0.biass is no tensor of the denoiser \(nearest: 0.bias\)"),
        ({"module.0.bias": torch.zeros(2)}, False, "0.bias twice"),
        ({"1.bias": torch.tensor([0, torch.nan])}, False, "NaN or infinite values in 1.bias"),
        ({"1.bias": torch.tensor([0, 1e6])}, False, "1.bias would overflow in the service's float16"),
        ({"1.bias": torch.zeros(2, dtype=torch.int8)}, False, "1.bias is int8"),
    ],
)
def test_a_bad_tensor_is_named(change, frozen, message):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    pairs = [(name, tensor) for name, tensor in (model.state_dict() | change).items() if tensor is not None]
    with pytest.raises(AdapterError, match=message):
        packed(pairs, TensorTable.of({"": model}).cast("float16"), frozen)


def test_a_key_that_diffusers_passes_over_is_passed_over():
    model = toys.pipeline("wan-a14b").transformer
    table = LayerTable.from_json(LayerTable.of(model).to_json()).tensors
    weights = model.state_dict()
    older = weights | {"blocks.0.attn2.norm_added_q.weight": torch.ones(4)}
    pairs = named_tensors(older, table, 10)
    assert packed(pairs, table).digest == packed(weights.items(), table).digest


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_copy_is_refused_exactly_when_torch_finds_a_value_that_is_not_finite(dtype):
    """Every pattern of the top ten bits, which hold the sign and most of the exponent, over zeros and over ones."""
    top = torch.arange(-512, 512).repeat_interleave(2) << (8 * dtype.itemsize - 10)
    rest = torch.tensor([0, (1 << 8 * dtype.itemsize - 10) - 1]).repeat(1024)
    values = (top | rest).to(getattr(torch, f"int{8 * dtype.itemsize}")).view(dtype)
    edges = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min, torch.inf, -torch.inf], dtype=dtype)
    for value in torch.cat([values, edges]):
        for source in (value, torch.stack([-torch.ones_like(value), value, torch.ones_like(value)])):
            target = torch.empty_like(source)
            if value.isfinite():
                copy_checked("w", source, target)
                assert torch.equal(target, source)
            else:
                with pytest.raises(AdapterError, match="NaN or infinite values in w"):
                    copy_checked("w", source, target)

"""Finding, applying and proving deltas, on the CPU and on a GPU. Expected values are the tensors themselves."""

import itertools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rlserve.errors import AdapterError
from rlserve.weights import deltas
from rlserve.weights.mirror import Mirror
from rlserve.weights.replacing import TensorReplacer, UnusableWeightsError
from rlserve.weights.tensor_table import TensorTable
from tests.diffusion.weights import as_deltas, holds

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def pair(length, dtype, share, seed):
    generator = torch.Generator().manual_seed(seed)
    old = torch.randn(length, generator=generator).to(dtype)
    new = torch.where(torch.rand(length, generator=generator) < share, -old, old)
    return old, new


def delta(old, new, cuts=()):
    kept, ends = deltas.bits(old.clone()), [0, *sorted(cuts), len(old)]
    found = [
        deltas.compare(7, start, deltas.bits(new)[start:end], kept[start:end])
        for start, end in itertools.pairwise(ends)
        if end > start
    ]
    assert torch.equal(kept, deltas.bits(new.cpu()))
    return deltas.write_runs(run for run, _ in found), sum(count for _, count in found)


@settings(max_examples=40)
@given(st.integers(1, 80_000), st.sampled_from(DTYPES), st.sampled_from([0, 1e-4, 0.02, 0.3, 1]), st.integers(0, 999))
def test_runs_give_the_new_bits_however_the_tensor_is_cut_or_joined(length, dtype, share, seed):
    old, new = pair(length, dtype, share, seed)
    data, count = delta(old, new, random.Random(seed).choices(range(length), k=seed % 4))
    assert count == (old != new).sum()
    [runs] = deltas.read_runs(data).values()
    for each in (runs, [deltas.joined(runs, new)]):
        assert deltas.apply_and_prove([each], built := old.clone())
        assert torch.equal(deltas.bits(built), deltas.bits(new))


def test_a_zero_that_changes_its_sign_has_changed():
    assert delta(torch.zeros(100), -torch.zeros(100))[1] == 100


def test_two_per_cent_of_bfloat16_values_take_a_twenty_fifth_of_the_bytes():
    old, new = pair(1 << 20, torch.bfloat16, 0.02, 0)
    assert delta(old, new)[0].nbytes / old.nbytes == pytest.approx(0.04, abs=0.002)


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.integers(0, 7))
def test_a_flipped_bit_gives_the_right_tensor_or_no_proof(place, bit):
    old, new = pair(5000, torch.bfloat16, 0.02, 0)
    data, _ = delta(old, new, [1234])
    data[place % len(data)] ^= 1 << bit
    try:
        runs = deltas.read_runs(data).get(7, [])
    except AdapterError:
        return
    assert not deltas.apply_and_prove([runs], old) or torch.equal(old, new)


def test_a_delta_proves_nothing_on_another_base_or_with_a_run_missing():
    old, new = pair(5000, torch.bfloat16, 0.02, 0)
    [runs] = deltas.read_runs(delta(old, new, [1234])[0]).values()
    assert not deltas.apply_and_prove([runs], pair(5000, torch.bfloat16, 0.001, 0)[0].roll(1))
    assert not deltas.apply_and_prove([runs[:1]], old.clone()) and not deltas.apply_and_prove([runs[1:]], old.clone())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_replica_applies_a_delta_in_place_and_rebuilds_what_it_cannot_prove(device, monkeypatch):
    def build():
        layers = torch.nn.Linear(300, 300), torch.nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last)
        return torch.nn.Sequential(*layers).to(device, torch.bfloat16)

    made, replacer, copied = list(as_deltas(build(), 4)), TensorReplacer({"": (model := build())}), []
    write = replacer._write
    monkeypatch.setattr(replacer, "_write", lambda name, *rest: copied.append(name) or write(name, *rest))

    def load(index):
        copied.clear()
        replacer.load([made[index][0].whole])
        assert holds(model, made[index][1])
        return list(copied)

    assert [len(load(index)) for index in (1, 2, 0, 2)] == [4, 0, 4, 0]
    model[0].weight.data[5] += 1
    assert load(3) == ["0.weight"]
    load(0)
    [last] = made[3][0].whole.buckets()
    last.runs_of("0.weight")[0].values[-1] ^= 1
    with pytest.raises(UnusableWeightsError, match=r"0\.weight.*damaged"):
        load(3)
    assert replacer.loaded is None
    load(2)


def test_threads_find_the_same_runs(monkeypatch):
    def sent(threads):
        monkeypatch.setattr("rlserve.weights.mirror._THREADS", threads)
        torch.manual_seed(0)
        _, (version, _) = as_deltas(torch.nn.Linear(100, 100), 2)
        return next(version.whole.buckets())

    monkeypatch.setattr("rlserve.weights.mirror._CPU_RUN", 1000)
    assert torch.equal(sent(1).data, (threaded := sent(4)).data) and len(threaded.runs_of("weight")) == 10


@pytest.mark.parametrize(("value", "message"), [(torch.nan, "NaN or infinite values in weight"), (1e6, "overflow")])
def test_a_changed_value_that_is_not_finite_is_refused(value, message):
    table = TensorTable.of({"": (model := torch.nn.Linear(50, 50))}).cast("float16")
    first = Mirror()
    first.specs = [bucket.spec for bucket in first.pack(model.state_dict().items(), table, False)]
    model.weight.data[3, 3] = value
    with pytest.raises(AdapterError, match=message):
        list(Mirror(first).pack(model.state_dict().items(), table, False))

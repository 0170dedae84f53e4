"""What can't be applied as it was trained is refused, by name, and never with another kind of exception."""

from __future__ import annotations

import contextlib
import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import get_peft_model_state_dict
from safetensors.torch import save

from rlserve.errors import AdapterError, TooLargeError
from rlserve.lora.formats import read_adapter
from tests import toys
from tests.lora.reading import denoiser, table
from tests.lora.uploads import read_upload

LAYER = "transformer_blocks.1.attn.to_k"
A, B = (f"base_model.model.{LAYER}.lora_{part}.weight" for part in "AB")
CONFIG = {"r": 4, "lora_alpha": 8, "target_modules": toys.ATTENTION}
quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def state():
    return get_peft_model_state_dict(toys.add_lora(denoiser()))


def upload(weights, config=CONFIG, **keywords):
    return read_upload(weights, json.dumps(config).encode(), table=table(), **keywords)


def renamed(state, old, new):
    return {key.replace(old, new): tensor for key, tensor in state.items()}


def without(state, *keys):
    return {key: tensor for key, tensor in state.items() if key not in keys}


FAULTS = {
    "one key misspelt": (lambda s: without(s, A) | {A.replace("attn", "atn"): s[A]}, r"1\.atn\.to_k.* has no lora_B"),
    "a layer misspelt": (lambda s: renamed(s, "1.attn.to_k", "1.atn.to_k"), f"atn.*nearest: {LAYER}"),
    "an untargeted layer": (lambda s: renamed(s, "1.attn.to_k", "1.attn.add_k_proj"), "target_modules.*add_k_proj"),
    "a suffix misspelt": (lambda s: s | {A.replace("weight", "wieght"): s[A] + 1}, "wieght"),
    "no B": (lambda s: without(s, B), f"{A} has no lora_B"),
    "no LoRA keys": (lambda s: {"proj_out.weight": s[A]}, "no LoRA tensors"),
    "nothing": (lambda s: {}, "no LoRA tensors"),
    "a dropped layer": (lambda s: without(s, A, B), f"target_modules.*{LAYER}.*partial"),
    "two spellings": (lambda s: s | {f"transformer.{LAYER}.lora_A.weight": s[A] + 1}, "two spellings"),
    "too narrow": (lambda s: s | {A: torch.ones(4, 31)}, rf"{LAYER} has weight \[32, 32\].*\[32, 31\]"),
    "too wide": (lambda s: s | {B: torch.ones(33, 4)}, LAYER),
    "ranks that differ": (lambda s: s | {B: torch.ones(32, 5)}, LAYER),
    "another rank": (lambda s: s | {A: torch.ones(5, 32), B: torch.ones(32, 5)}, f"{LAYER} has rank 5"),
    "rank zero": (lambda s: s | {A: torch.ones(0, 32), B: torch.ones(32, 0)}, LAYER),
    "a shard": (lambda s: s | {A: torch.ones(64)}, "shards"),
    "integers": (lambda s: s | {A: s[A].to(torch.int8)}, "int8"),
    "NaN": (lambda s: s | {A: s[A] * math.nan}, f"NaN.*{LAYER}"),
    "infinity": (lambda s: s | {B: s[B].half().index_fill(0, torch.tensor(31), -math.inf)}, f"infinite.*{LAYER}"),
    "two alphas": (lambda s: s | {f"{LAYER}.alpha": torch.tensor(2)}, f"{LAYER} has alpha 2"),
    "a bias too wide": (lambda s: s | {B.replace("weight", "bias"): torch.ones(33)}, r"bias has shape \[33"),
    "a bias on one layer": (lambda s: s | {B.replace("weight", "bias"): torch.ones(32)}, "lora_bias"),
    "a stray magnitude": (lambda s: s | {f"{LAYER}.lora_magnitude_vector": torch.ones(32)}, "lora_magnitude_vector"),
    "kohya's DoRA": (lambda s: s | {f"{LAYER}.dora_scale": torch.ones(32)}, "dora_scale"),
    "LoKr": (lambda s: {f"{LAYER}.lokr_w1": s[A]}, "LoKr"),
    "a base tensor misspelt": (lambda s: s | {"proj_out.wieght": torch.ones(16, 32)}, "nearest: proj_out.weight"),
    "a base tensor too narrow": (lambda s: s | {f"{LAYER}.base_layer.bias": torch.ones(31)}, rf"{LAYER}.bias is \[31"),
    "a base tensor with NaN": (lambda s: s | {f"{LAYER}.bias": torch.ones(32) * math.nan}, f"NaN.*{LAYER}.bias"),
    "a base tensor of integers": (lambda s: s | {f"{LAYER}.bias": torch.ones(32).long()}, "int64"),
    "a base tensor twice": (
        lambda s: s | {f"{LAYER}.bias": torch.ones(32), f"{LAYER}.base_layer.bias": torch.ones(32)},
        "two spellings",
    ),
    "a text encoder's tensor": (
        lambda s: s | {"text_encoder.text_projection.weight": torch.ones(2)},
        "text encoder's: text_encoder.text_projection.weight",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_bad_tensors(state, fault):
    spoil, message = FAULTS[fault]
    with pytest.raises(AdapterError, match=message):
        read_adapter(spoil(state), config=CONFIG, table=table()).check_finite()
    with pytest.raises(AdapterError, match=message):
        upload(save(spoil(state))).check_finite()


def test_partial_is_accepted_when_it_is_meant(state):
    assert len(upload(save(without(state, A, B)), partial=True).layers) == 7


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *[("init_lora_weights", init) for init in ("pissa", "pissa_niter_4", "olora", "corda", "loftq", "lora_ga")],
        *[("lora_alpha", alpha) for alpha in (math.nan, math.inf, "8", None)],
        *[("target_modules", targets) for targets in ("(", 3, r"(.|..|.?)*(.|..|.?)*\1\2!", "((a{999}){999}){999}")],
        *[("modules_to_save", modules) for modules in (["proj_out"], "proj_out", [1])],
        ("lora_bias", True),
        *[("bias", bias) for bias in ("all", "lora_only", "some", True)],
        ("peft_type", "LOHA"),
        ("target_parameters", ["weight"]),
        ("use_dora", True),
        ("use_rslora", "false"),
        ("r", 0),
        ("alpha_pattern", {"to_k": math.nan}),
        ("rank_pattern", {"to_k": 2}),
    ],
)
def test_bad_options_are_refused_by_name(state, option, value):
    with pytest.raises(AdapterError, match=option):
        upload(save(state), CONFIG | {option: value})


def test_a_live_model_is_refused_for_the_same_options():
    with pytest.raises(AdapterError, match="init_lora_weights"):
        read_adapter(toys.add_lora(denoiser(), init_lora_weights="pissa"))


def test_without_alpha_peft_weights_are_refused(state, tmp_path):
    (tmp_path / "adapter_model.safetensors").write_bytes(save(state))
    for read in (
        lambda: read_adapter(renamed(state, "base_model.model", "transformer")),
        lambda: read_adapter(tmp_path),
        lambda: read_upload(save(state), None, table=table()),
        lambda: read_upload(save(renamed(state, "base_model.model.", "")), None, table=table()),
    ):
        with pytest.raises(AdapterError, match="no alpha"):
            read()


def test_bad_sources(state, tmp_path):
    torch.save(state, tmp_path / "adapter_model.bin")
    for source, message in [
        (tmp_path, "pickle"),
        (tmp_path / "adapter_model.bin", "pickle"),
        ("someone/some-lora", "never downloaded"),
        ("", "empty"),
        ("a\0b", "no adapter"),
        (denoiser(), "has no LoRA adapter.*full=True"),
        (denoiser().state_dict(), "no LoRA tensors.*full=True"),
        (None, "not NoneType"),
        ({A: [1.0]}, "not a tensor"),
        ({A: state[A].to("meta")}, "meta device"),
    ]:
        with pytest.raises(AdapterError, match=message):
            read_adapter(source)
    with pytest.raises(AdapterError, match="has its own"):
        read_adapter(toys.add_lora(denoiser()), config=CONFIG)
    with pytest.raises(AdapterError, match="pickle"):
        upload((tmp_path / "adapter_model.bin").read_bytes())
    for name in "ab":
        (tmp_path / f"{name}.safetensors").write_bytes(save(state))
    with pytest.raises(AdapterError, match=r"a\.safetensors, b\.safetensors"):
        read_adapter(tmp_path)


def test_limits(state):
    with pytest.raises(TooLargeError, match="limit of 1000"):
        upload(save(state), max_bytes=1000)
    with pytest.raises(TooLargeError, match="limit of 1000"):
        read_adapter(state, config=CONFIG, max_bytes=1000)
    with pytest.raises(TooLargeError, match="header"):
        upload((33 << 20).to_bytes(8, "little") + b"{" + bytes(33 << 20))
    with pytest.raises(TooLargeError, match="config"):
        upload(save(state), CONFIG | {"revision": "x" * (8 << 20)})


def test_a_file_cut_anywhere_is_refused(state):
    whole = save(state)
    for length in [*range(12), *range(12, len(whole), 97), len(whole) - 1]:
        with pytest.raises(AdapterError, match=r"truncated|not safetensors"):
            upload(whole[:length])
    with pytest.raises(AdapterError, match="damaged"):
        upload(whole + b"\0")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
OPTIONS = [*CONFIG, "rank_pattern", "alpha_pattern", "exclude_modules", "layers_to_transform", "layers_pattern"]
OPTIONS += ["use_dora", "bias", "peft_type", "init_lora_weights", "unet.r", "modules_to_save"]


@pytest.mark.slow
@quick
@given(st.dictionaries(st.sampled_from(OPTIONS), JSON, max_size=2), JSON)
def test_any_config_is_read_or_refused(state, options, anything):
    for config in (CONFIG | options, anything):
        with contextlib.suppress(AdapterError):
            upload(save(state), config)


@pytest.mark.slow
@quick
@given(st.sampled_from([A, "__metadata__"]), st.sampled_from(["dtype", "shape", "data_offsets", None]), JSON)
def test_any_header_is_read_or_refused(state, key, field, value):
    whole = save(state, {"lora_adapter_metadata": json.dumps(CONFIG)})
    end = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:end])
    if field is None:
        header[key] = value
    else:
        header[key][field if key == A else "lora_adapter_metadata"] = value
    text = json.dumps(header).encode()
    with contextlib.suppress(AdapterError):
        read_upload(len(text).to_bytes(8, "little") + text + whole[end:], None, table=table())

"""Grouping a source's tensors into low-rank branches, from their keys and shapes alone."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import torch

from rlserve.errors import AdapterError
from rlserve.weights.keys import Key, parse_key
from rlserve.weights.value import DTYPES, listing

DEFAULT_NAME = "default"  # PEFT's name for an adapter that was given none
# ComfyUI's extraction writes a tensor for every parameter, all zeros where the two models agree.
_DIFFERENCES = (".diff", ".diff_b")
_NO_LAYER = re.compile(
    r"(?:text_encoders\.|lora_te).*(?:_embedding|relative_attention_bias|shared|embed_tokens|text_projection)(?=\.)"
)
_FOREIGN_TENSORS = {
    "dora_scale": "dora_scale is not supported: only DoRA in PEFT's format is",
    "hada_": "LoHa is not supported",
    "_norm.scale": "the norms of a FLUX Control LoRA are supported only under diffusers' names",
    "lora_mid": "lora_mid (a Tucker decomposition) is not supported",
    "lora_embedding_": "adapters on embedding layers are not supported",
    ".token_adapter.": "trainable_token_indices is not supported",
    ".diff": "full-weight differences (diff, diff_b) are supported only if they are all zeros, or on Wan",
}
_SHARDS = (
    ". They look like one rank's shards. Under FSDP, publish the model itself on every rank. Under DeepSpeed ZeRO-3, "
    "have every rank enter `with deepspeed.zero.GatheredParameters([p for n, p in model.named_parameters() "
    "if 'lora_' in n]):`, and publish the model inside it"
)


class SourceTensor(NamedTuple):
    """A tensor of the source, or those ranges of its rows that `rows` lists."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    rows: tuple[tuple[int, int], ...] | None = None


class SourceBranch(NamedTuple):
    name: str
    a: SourceTensor
    b: SourceTensor
    magnitude: SourceTensor | None
    bias: SourceTensor | None
    alpha: float | None

    @property
    def slots(self) -> tuple[SourceTensor | None, ...]:
        """In the order of `LayerSpec`'s fields."""
        return self.a, self.b, self.magnitude, self.bias


def merge_ranges(ranges: Iterable[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    """The (start, stop) ranges in the same order, with each joined to the one before it if they touch."""
    merged: list[tuple[int, int]] = []
    for start, stop in ranges:
        merged.append((merged.pop()[0] if merged and merged[-1][1] == start else start, stop))
    return tuple(merged)


def all_zero_keys(keys: Collection[str], load: Callable[[str], torch.Tensor]) -> tuple[str, ...]:
    """The keys of tensors that we couldn't apply, and that change nothing because they are all zeros."""

    def is_zero(key: str) -> bool:
        return bool((load(key) == 0).all())

    differences = [key for key in keys if key.endswith(_DIFFERENCES) and is_zero(key)]
    layers = {key: match[0] for key in keys if not key.endswith(_DIFFERENCES) and (match := _NO_LAYER.match(key))}
    empty = {layer for key, layer in layers.items() if key.endswith(".weight") and parse_key(key) and is_zero(key)}
    return (*differences, *(key for key, layer in layers.items() if layer in empty))


def find_branches(
    entries: Iterable[SourceTensor], alphas: Mapping[str, float], adapter_name: str | None, other_names: Collection[str]
) -> list[SourceBranch]:
    """Every tensor ends up in a whole branch, or the source is refused. `alphas` holds the values of `.alpha` keys.

    `other_names` are the adapters that the source names outside its keys: in its config, or by its folders.
    """
    layers: dict[str, dict[str, SourceTensor]] = {}
    for entry, key in _select_adapter(_parse(entries), adapter_name, other_names):
        other = layers.setdefault(key.layer, {}).setdefault(key.role, entry)
        if other is not entry:
            raise AdapterError(f"{other.key} and {entry.key} are two spellings of one tensor")
    if all("alpha" in found for found in layers.values()):
        # No branch lacks its alpha, so one without a branch isn't misspelt: its layer was pruned.
        layers = {name: found for name, found in layers.items() if len(found) > 1} or layers
    incomplete = [
        f"{listing(entry.key for entry in found.values())} has no lora_{role.upper()}"
        for found in layers.values()
        for role in "ab"
        if role not in found
    ]
    if incomplete:
        raise AdapterError(f"tensors are missing or misspelt: {listing(incomplete, separator='; ')}")
    branches = []
    for name, found in layers.items():
        alpha = alphas[found["alpha"].key] if "alpha" in found else None
        branches.append(SourceBranch(name, found["a"], found["b"], found.get("magnitude"), found.get("bias"), alpha))
        _check_tensors(branches[-1])
    return branches


def _parse(entries: Iterable[SourceTensor]) -> list[tuple[SourceTensor, Key]]:
    parsed = [(entry, parse_key(entry.key)) for entry in entries]
    known = [(entry, key) for entry, key in parsed if key is not None]
    unknown = [entry.key for entry, key in parsed if key is None]
    for mark, reason in _FOREIGN_TENSORS.items():
        if marked := [key for key in unknown if mark in key]:
            raise AdapterError(f"{reason} ({listing(marked, 3)})")
    if not known:
        held = f"only {listing(unknown, 3)}" if unknown else "none at all"
        hint = ". To publish all of a denoiser's weights, pass full=True" if unknown else ""
        raise AdapterError(f"found no LoRA tensors, such as <layer>.lora_A.weight: there are {held}{hint}")
    if unknown:
        raise AdapterError(f"some tensors are no part of a LoRA branch: {listing(unknown)}")
    return known


def _select_adapter(
    parsed: list[tuple[SourceTensor, Key]], wanted: str | None, other_names: Collection[str]
) -> list[tuple[SourceTensor, Key]]:
    names = sorted({key.adapter for _, key in parsed if key.adapter})
    if not names and wanted not in (None, DEFAULT_NAME, *other_names):
        there = listing([DEFAULT_NAME, *other_names]) if other_names else "one without a name: leave adapter_name out"
        raise AdapterError(f"there is no adapter {wanted!r}, only {there}", "adapter_name")
    if not names or (wanted is None and len(names) == 1):
        return parsed
    if wanted not in names:
        raise AdapterError(f"the tensors belong to the adapters {listing(names)}: choose one with adapter_name")
    return [(entry, key) for entry, key in parsed if key.adapter in (None, wanted)]


def _check_tensors(branch: SourceBranch) -> None:
    for entry in filter(None, branch.slots):
        if entry.dtype not in DTYPES:
            raise AdapterError(f"{entry.key} is {entry.dtype}; an adapter is one of {', '.join(DTYPES)}")
    a, b = branch.a.shape, branch.b.shape
    ones = (1,) * (len(a) - 2)
    if len(a) < 2 or 0 in a + b or b[1:] != (a[0], *ones):
        raise AdapterError(
            f"{branch.name}: lora_A {list(a)} and lora_B {list(b)} are not [rank, in] and [out, rank]"
            + (_SHARDS if 1 in (len(a), len(b)) else "")
        )
    expected = (1, b[0], *ones) if ones else (b[0],)
    if branch.magnitude is not None and branch.magnitude.shape != expected:
        raise AdapterError(f"{branch.magnitude.key} has shape {list(branch.magnitude.shape)}, not {list(expected)}")
    if branch.bias is not None and branch.bias.shape != b[:1]:
        raise AdapterError(f"{branch.bias.key} has shape {list(branch.bias.shape)}, not {list(b[:1])}")
    if branch.bias is not None and branch.magnitude is not None:
        raise AdapterError(f"{branch.name} has both a lora_bias and a lora_magnitude_vector, which PEFT can't combine")

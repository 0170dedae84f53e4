"""Grouping a source's tensors, by their keys and shapes alone, into low-rank branches and whole tensors."""

import functools
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import torch

from rlserve.errors import AdapterError, listing
from rlserve.lora.formats.options import Config
from rlserve.weights.keys import (
    DENOISER_PREFIXES,
    Key,
    canonical_name,
    component,
    exact_names,
    parse_key,
    refuse_text_encoders,
)
from rlserve.weights.tensor_table import TensorTable
from rlserve.weights.value import DTYPES, LayerSpec

Keys = tuple[str, ...]
DEFAULT_NAME = "default"  # PEFT's name for an adapter that was given none
COMFYUI_SUFFIX = ".set_weight"  # ends the key of a whole tensor in ComfyUI's files
# Parts of other kinds of adapter, and misspelt parts of a branch. `find_branches` explains each.
_OF_A_BRANCH = re.compile(r"lora|lokr_|hada_|dora_scale|token_adapter|(?:\.diff(?:_[bm])?|\.alpha|_norm\.scale)$")
_SAVED_COPY = re.compile(r"(.+)\.modules_to_save\.(?:([^.]+)\.)?(.+)")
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

    def tensors(self) -> dict[str, SourceTensor]:
        """The branch's tensors, by the name of their field in `LayerSpec`."""
        return {role: entry for role in ("a", "b", "magnitude", "bias") if (entry := getattr(self, role))}


def find_branches(
    entries: Iterable[SourceTensor], alphas: Mapping[str, float], adapter_name: str | None, other_names: Collection[str]
) -> list[SourceBranch]:
    """Every tensor ends up in a complete branch, or the source is refused. `alphas` holds the values of `.alpha` keys.

    `other_names` are the adapters that the source names outside its keys: in its config, or by its folders.
    """
    layers: dict[str, dict[str, SourceTensor]] = {}
    for entry, key in _select_adapter(_parse(entries), adapter_name, other_names):
        other = layers.setdefault(key.layer, {}).setdefault(key.role, entry)
        if other is not entry:
            raise AdapterError(f"{other.key} and {entry.key} are two spellings of one tensor")
    if all("alpha" in found for found in layers.values()):
        # Every branch has its alpha, so an alpha without a branch isn't misspelt: its layer was pruned.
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
    for entry in branch.tensors().values():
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


def all_zero_keys(keys: Collection[str], load: Callable[[str], torch.Tensor]) -> tuple[str, ...]:
    """The keys of tensors that we couldn't apply, and that change nothing because they are all zeros."""
    differences = [key for key in keys if key.endswith(_DIFFERENCES) and (load(key) == 0).all()]
    layers = {key: match[0] for key in keys if not key.endswith(_DIFFERENCES) and (match := _NO_LAYER.match(key))}
    empty = {layers[key] for key in layers if key.endswith(".weight") and parse_key(key) and (load(key) == 0).all()}
    return (*differences, *(key for key, layer in layers.items() if layer in empty))


# A trainer publishes the same keys at every step.
@functools.lru_cache(maxsize=8)
def split_keys(keys: Keys, config: Config, adapter_name: str | None) -> tuple[Keys, Mapping[str, str]]:
    """The keys of the branches, and by canonical name those of the tensors that replace the base model's."""
    listed = exact_names(target for _, options in config for target in options.modules_to_save)
    own = [key for key in keys if not _OF_A_BRANCH.search(key) or (listed and _plain_name(key) in listed)]
    if not own or not any(parse_key(key) or ".lokr_" in key for key in keys):
        return keys, {}  # a source without branches is no adapter, which `find_branches` will say
    adapters = {parsed.adapter for parsed in map(parse_key, keys) if parsed and parsed.adapter}
    chosen = adapter_name or (min(adapters) if len(adapters) == 1 else DEFAULT_NAME)
    found: dict[str, str] = {}
    for key in own:
        if ".modules_to_save." in key or ".original_module." in key:
            continue
        if (other := found.setdefault(_plain_name(key), key)) != key:
            raise AdapterError(f"{other:.300} and {key:.300} are two spellings of one tensor")
    # PEFT's wrapper holds the original and a copy for each adapter. With bias="all" it saves them beside the plain key.
    for key in own:
        if match := _SAVED_COPY.fullmatch(_plain_name(key)):
            module, adapter, rest = match.groups()
            if adapter in (None, chosen):
                found.setdefault(f"{module}.{rest}", key)
            elif adapter not in adapters and found.keys().isdisjoint(
                (f"{module}.{rest}", f"{module}.{adapter}.{rest}")
            ):
                raise AdapterError(f"{key:.300} is a saved module of another adapter than {chosen!r:.100}")
    for key in own:
        if ".original_module." in key:
            found.setdefault(_plain_name(key).replace(".original_module.", "."), key)
    refuse_text_encoders(found)
    taken = set(own)
    return tuple(key for key in keys if key not in taken), found


def _plain_name(key: str) -> str:
    name = canonical_name(key).replace(".base_layer.", ".")
    if name.endswith(COMFYUI_SUFFIX):  # it follows a layer's name, or the name of a tensor other than a weight
        name = name.removesuffix(COMFYUI_SUFFIX)
        return name if name.endswith(".bias") else f"{name}.weight"
    return name


def check_whole(
    shapes: Mapping[str, tuple[int, ...]], layers: Collection[LayerSpec], config: Config, table: TensorTable | None
) -> None:
    """Refuses a source that lacks tensors which its config says were trained, or that holds all of the base model."""
    if not shapes and not any(options.modules_to_save or options.bias != "none" for _, options in config):
        return
    known = table.tensors if table is not None and table.tensors else None
    adapted = {layer.name for layer in layers}
    by_component = dict(config)
    declared: set[str] = set()
    for prefix in sorted({component(name) for name in adapted}):
        if (options := by_component.get(prefix) or by_component.get(None)) is None:
            continue
        if prefix not in DENOISER_PREFIXES:
            if prefix in by_component and (options.modules_to_save or options.bias != "none"):
                raise AdapterError(f"modules_to_save and bias are supported on a denoiser, but not on {prefix[:-1]}")
            continue
        names = [name for name in known or shapes if component(name) == prefix]
        if options.modules_to_save:
            saved = set(filter(options.saves, names))
            declared |= _require("modules_to_save", saved | exact_names(options.modules_to_save), shapes, known)
        if options.bias != "none":
            biases = {name for name in names if name.rpartition(".")[2] == "bias"}
            if options.bias == "lora_only":
                biases &= {f"{name}.bias" for name in adapted}
            declared |= _require(f"bias={options.bias!r}", biases, shapes, known)
    others = shapes.keys() - declared
    weights = {f"{name}.weight" for name in adapted if component(name) in DENOISER_PREFIXES}
    if weights and weights <= others:
        values = sum(math.prod(shapes[name]) for name in others)
        prefixes = set(map(component, weights))
        own = [each.shape for name, each in (known or {}).items() if component(name) in prefixes]
        if 2 * values > sum(map(math.prod, own)):
            raise AdapterError(
                f"the base weights are here beside the adapter: {listing(sorted(others), 3)}. Pass the model, or "
                "get_peft_model_state_dict(model). If they are all trained, merge the adapter and pass full=True"
            )


def _require(option: str, expected: set[str], held: Collection[str], known: object) -> set[str]:
    """Gives `expected` if all of it is held. Where the model's tensors aren't `known`, at least one must be there."""
    missing = sorted(expected.difference(held))
    if missing or (known is None and not expected):
        raise AdapterError(
            f"the config's {option} says that base tensors were trained, but "
            + (f"these are missing: {listing(missing)}" if missing else "there are none")
            + ". Publish the model itself; or if they weren't trained, take the option out of the config"
        )
    return expected


def merge_ranges(ranges: Iterable[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    """The (start, stop) ranges in the same order, with each joined to the one before it if they touch."""
    merged: list[tuple[int, int]] = []
    for start, stop in ranges:
        merged.append((merged.pop()[0] if merged and merged[-1][1] == start else start, stop))
    return tuple(merged)

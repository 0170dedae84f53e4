"""Which tensors of an adapter's file or state dict replace the base model's, and whether any are missing."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from rlserve.errors import AdapterError
from rlserve.weights.keys import DENOISER_PREFIXES, canonical_name, component, parse_key
from rlserve.weights.table import TensorTable
from rlserve.weights.value import LayerSpec, listing

if TYPE_CHECKING:
    from rlserve.lora.formats.options import Config

COMFYUI_SUFFIX = ".set_weight"
# Parts of other kinds of adapter, and misspelt parts of a branch. The reader of branches explains each.
_OF_A_BRANCH = re.compile(r"lora|lokr_|hada_|dora_scale|token_adapter|(?:\.diff(?:_[bm])?|\.alpha|_norm\.scale)$")
_SAVED_COPY = re.compile(r"(.+)\.modules_to_save\.(?:([^.]+)\.)?(.+)")
_EXACT = re.compile(r"\^\(\?:(.+)\)\$")


class WholeKeys(NamedTuple):
    by_name: Mapping[str, str]  # the key of each canonical name
    taken: frozenset[str]  # those keys, and the ones that they make needless


def exact_entry(names: Iterable[str]) -> str:
    """An entry for `modules_to_save` that lists single tensors, for which PEFT has no option.

    It matches no module, so PEFT wraps nothing for it, but keeps it in the model's config. That way neither a model
    that has loaded the tensors nor a folder that has lost them can pass for a plain adapter. It is one entry because
    PEFT compiles each anew for every module.
    """
    return f"^(?:{'|'.join(map(re.escape, names))})$"


def exact_names(modules_to_save: Iterable[str]) -> set[str]:
    matches = filter(None, map(_EXACT.fullmatch, modules_to_save))
    return {name.replace("\\", "") for match in matches for name in match[1].split("|")}


# A trainer publishes the same keys at every step.
@functools.lru_cache(maxsize=8)
def find_whole_keys(keys: tuple[str, ...], config: Config, adapter_name: str | None) -> WholeKeys:
    """None are found in a source without branches, which is no adapter."""
    listed = exact_names(target for _, options in config for target in options.modules_to_save)
    own = [key for key in keys if not _OF_A_BRANCH.search(key) or (listed and _plain_name(key) in listed)]
    if not own or not any(parse_key(key) or ".lokr_" in key for key in keys):
        return WholeKeys({}, frozenset())
    adapters = {parsed.adapter for parsed in map(parse_key, keys) if parsed and parsed.adapter}
    chosen = adapter_name or (min(adapters) if len(adapters) == 1 else "default")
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
    return WholeKeys(found, frozenset(own))


def _plain_name(key: str) -> str:
    name = canonical_name(key).replace(".base_layer.", ".")
    if name.endswith(COMFYUI_SUFFIX):  # it follows a layer's name, or the name of a tensor other than a weight
        name = name.removesuffix(COMFYUI_SUFFIX)
        return name if name.endswith(".bias") else f"{name}.weight"
    return name


def refuse_text_encoders(names: Iterable[str]) -> None:
    if found := [canonical_name(name) for name in names if component(name) not in DENOISER_PREFIXES]:
        raise AdapterError(
            f"only a denoiser's tensors can be replaced whole, not a text encoder's: {listing(found)}. Keep them as "
            "the checkpoint has them, and train such layers through target_modules"
        )


def check_whole(
    shapes: Mapping[str, tuple[int, ...]], layers: Collection[LayerSpec], config: Config, table: TensorTable | None
) -> None:
    """Refuses a source that lacks tensors which its config says were trained, or that holds the whole base model."""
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
    """Without the model's tensors to go by, at least one must be there."""
    missing = sorted(expected.difference(held))
    if missing or (known is None and not expected):
        raise AdapterError(
            f"the config's {option} says that base tensors were trained, but "
            + (f"these are missing: {listing(missing)}" if missing else "there are none")
            + ". Publish the model itself; or if they weren't trained, take the option out of the config"
        )
    return expected

"""PEFT's LoRA config, in every form it arrives in: what it means for a layer, and what can't be served."""

from __future__ import annotations

import json
import math
import numbers
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlserve.errors import AdapterError, TooLargeError
from rlserve.lora.adapter import listing
from rlserve.lora.formats.patterns import Patterns
from rlserve.lora.keys import component

MAX_CONFIG_BYTES = 8 << 20

_REFUSED = {
    "modules_to_save": "it replaces whole modules of the base model",
    "lora_bias": "the low-rank branch has no bias",
    "trainable_token_indices": "it changes the base model's embeddings",
    "target_parameters": "it adapts parameters rather than layers",
    "layer_replication": "it changes the base model's layers",
    "alora_invocation_tokens": "it applies to some tokens only",
    "use_qalora": "it pools the branch's input",
    "use_bdlora": "its factors are block-diagonal",
    "arrow_config": "it routes between several adapters",
    "kasa_config": "it changes the base weights",
    "monteclora_config": "it samples its weights",
}
_KEEPS_BASE_WEIGHTS = {"true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora"}
_READ = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "init_lora_weights"),
}
_WITHOUT_EFFECT = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "megatron_config", "megatron_core", "qalora_group_size", "runtime_config"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "velora_config"),
    *("rank_dropout", "module_dropout", "rank_dropout_scale", "use_effective_conv2d", "init_weights"),  # LoKr's
    *("decompose_both", "decompose_factor"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
}
# What trainers call PEFT's options in configs of their own.
_SYNONYMS = {"lora_rank": "r", "rank": "r", "network_dim": "r", "alpha": "lora_alpha", "network_alpha": "lora_alpha"}
_COMPONENT_KEY = re.compile(r"(transformer|unet|text_encoder(?:_\d)?)\.(.+)")


@dataclass(frozen=True)
class LoraOptions:
    """One component's options. None means that the config doesn't say."""

    rank: int | None
    alpha: float | None
    rslora: bool
    dora: bool | None
    rank_pattern: tuple[tuple[str, int], ...]
    alpha_pattern: tuple[tuple[str, float], ...]
    targets: str | frozenset[str] | None
    excluded: str | frozenset[str] | None
    blocks: frozenset[int]
    block_lists: str | frozenset[str] | None
    lokr: bool
    notes: tuple[str, ...]

    def rank_of(self, name: str, path: str = "") -> int | None:
        """`name` is canonical; `path`, here and below, is the layer as the source's keys spell it."""
        index = self._ranks.first(name, path)
        return self.rank if index is None else self.rank_pattern[index][1]

    def alpha_of(self, name: str, path: str = "") -> float | None:
        index = self._alphas.first(name, path)
        return self.alpha if index is None else self.alpha_pattern[index][1]

    def selects(self, name: str, linear: bool, path: str = "") -> bool:
        """Whether PEFT puts a branch on this layer."""
        if self._excluded.first(name, path) is not None:
            return False
        if isinstance(self.targets, str) and self.targets.lower() == "all-linear":
            return linear
        if self._targets.first(name, path) is None:
            return False
        if isinstance(self.targets, str):
            return True
        return not self.blocks or name in (self.targets or ()) or self._block_of(name) in self.blocks

    def _block_of(self, name: str) -> int | None:
        parts = name.removeprefix(component(name)).split(".")
        for position in range(1, len(parts) - 1):
            if not parts[position].isdecimal():
                continue
            # Without layers_pattern, PEFT passes over a list at the model's top level.
            if ".".join(parts[:position]) in self._block_lists if self.block_lists else position > 1:
                return int(parts[position])
        return None

    @cached_property
    def _ranks(self) -> Patterns:
        return Patterns.of_keys("rank_pattern", (key for key, _ in self.rank_pattern))

    @cached_property
    def _alphas(self) -> Patterns:
        return Patterns.of_keys("alpha_pattern", (key for key, _ in self.alpha_pattern))

    @cached_property
    def _targets(self) -> Patterns:
        return Patterns.of_modules("target_modules", self.targets or ())

    @cached_property
    def _excluded(self) -> Patterns:
        return Patterns.of_modules("exclude_modules", self.excluded or ())

    @cached_property
    def _block_lists(self) -> Patterns:
        lists = self.block_lists or ()
        return Patterns.of_keys("layers_pattern", [lists] if isinstance(lists, str) else lists)


# Options by component prefix. Those under None hold for any component without its own.
Config = tuple[tuple[str | None, LoraOptions], ...]


def read_config(config: Any, adapter_name: str | None = None) -> Config:
    """From a LoraConfig, a dict, JSON, a model's `peft_config`, or diffusers' metadata with keys like `unet.r`."""
    if config is None:
        return ()
    fields = _fields(config)
    if "lora_params" in fields:  # DanceGRPO's lora_config.json, whose other fields describe the run
        fields = _by_component(_fields(fields["lora_params"]))
    elif names := adapters_in(fields):
        name = adapter_name or (names[0] if len(names) == 1 else None)
        if name not in fields:
            raise AdapterError(f"the config holds the adapters {listing(fields)}: choose one with adapter_name")
        fields = _fields(fields[name])
    shared: dict[str, Any] = {}
    own: dict[str, dict[str, Any]] = {}
    for key, value in fields.items():
        if match := _COMPONENT_KEY.fullmatch(key):
            own.setdefault(component(f"{match[1]}."), {})[match[2]] = value
        else:
            shared[key] = value
    found: Config = tuple((prefix, read_options(shared | values)) for prefix, values in own.items())
    return (*found, (None, read_options(shared))) if shared or not own else found


def adapters_in(config: Any) -> tuple[str, ...]:
    """The adapters' names, if this is a model's `peft_config`."""
    fields = {} if config is None else _fields(config)
    return tuple(fields) if all(map(_is_whole_config, fields.values())) else ()


def _by_component(fields: Mapping[str, Any]) -> dict[str, Any]:
    """`{"transformer": {"lora_alpha": 4}}` in diffusers' spelling, `{"transformer.lora_alpha": 4}`."""
    flat = {}
    for key, value in fields.items():
        if isinstance(value, Mapping) and _COMPONENT_KEY.fullmatch(f"{key}.r"):
            flat.update({f"{key}.{option}": own for option, own in value.items()})
        else:
            flat[key] = value
    return flat


def read_options(config: Any) -> LoraOptions:
    fields = _fields(config)
    for synonym, option in _SYNONYMS.items():
        if (value := fields.pop(synonym, None)) is None:
            continue
        if fields.get(option) not in (None, value):
            raise AdapterError(f"the config's {synonym} is {value!r:.50}, but its {option} is {fields[option]!r:.50}")
        fields[option] = value
    _refuse_unsupported(fields)
    rank, alpha, dora = fields.get("r"), fields.get("lora_alpha"), fields.get("use_dora")
    blocks = fields.get("layers_to_transform")
    if not isinstance(blocks, Collection):
        blocks = () if blocks is None else (blocks,)
    return LoraOptions(
        rank=None if rank is None else _whole("r", rank, 1),
        alpha=None if alpha is None else _number("lora_alpha", alpha),
        rslora=_flag("use_rslora", fields.get("use_rslora")),
        dora=None if dora is None else _flag("use_dora", dora),
        rank_pattern=tuple((k, _whole(f"rank_pattern[{k!r}]", v, 0)) for k, v in _pattern("rank_pattern", fields)),
        alpha_pattern=tuple((k, _number(f"alpha_pattern[{k!r}]", v)) for k, v in _pattern("alpha_pattern", fields)),
        targets=_names("target_modules", fields),
        excluded=_names("exclude_modules", fields),
        blocks=frozenset(_whole("layers_to_transform", block, 0) for block in blocks),
        block_lists=_names("layers_pattern", fields),
        lokr=_peft_type(fields) == "LOKR",
        notes=_notes(fields),
    )


def _fields(config: Any) -> dict[str, Any]:
    if isinstance(config, bytes | bytearray | str):
        if len(config) > MAX_CONFIG_BYTES:
            raise TooLargeError(f"the adapter's config is larger than the limit of {MAX_CONFIG_BYTES} bytes")
        try:
            # Given bytes, json finds the encoding and drops a byte order mark itself.
            config = json.loads(config.removeprefix("\ufeff") if isinstance(config, str) else config)
        except (ValueError, RecursionError) as error:
            raise AdapterError(f"the adapter's config is not valid JSON: {error}", "config") from None
    elif hasattr(config, "peft_type") and not isinstance(config, Mapping):
        config = vars(config)
    if not isinstance(config, Mapping):
        raise AdapterError(f"the config must be a LoraConfig or a JSON object, not {type(config).__name__}", "config")
    return {str(key): value for key, value in config.items()}


def _is_whole_config(value: Any) -> bool:
    return "lora_alpha" in value if isinstance(value, Mapping) else hasattr(value, "peft_type")


def _peft_type(fields: Mapping[str, Any]) -> str:
    kind = fields.get("peft_type") or "LORA"
    return str(getattr(kind, "value", kind)).removeprefix("PeftType.").upper()


def _refuse_unsupported(fields: Mapping[str, Any]) -> None:
    if (kind := _peft_type(fields)) not in ("LORA", "LOKR"):
        raise AdapterError(f"peft_type is {kind[:50]}, and only LORA and LOKR are supported")
    for option, reason in _REFUSED.items():
        if fields.get(option):
            raise AdapterError(f"{option} is not supported: {reason}")
    if fields.get("bias") not in (None, "none"):
        raise AdapterError(f"bias={fields['bias']!r:.50} is not supported: it trains the base model's biases")
    if str(init := fields.get("init_lora_weights")).lower() not in _KEEPS_BASE_WEIGHTS:
        raise AdapterError(
            f"init_lora_weights={init!r:.50} is not supported: such an adapter needs changed base weights. "
            "Convert it with PEFT's save_pretrained(path_initial_model_for_weight_conversion=...)"
        )


def _notes(fields: Mapping[str, Any]) -> tuple[str, ...]:
    notes = []
    unknown = sorted(key for key in fields.keys() - _READ - _WITHOUT_EFFECT if fields[key] and key[:1] != "_")
    if unknown:
        notes.append(f"ignored options that rlserve doesn't know: {listing(unknown)}")
    if fields.get("lora_dropout"):
        notes.append("lora_dropout is not applied: log-probs agree with the trainer's only in eval mode")
    return tuple(notes)


def _number(option: str, value: Any) -> float:
    if getattr(value, "shape", None) in ((), (1,)):  # load_lora_weights leaves a file's alphas as tensors
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not abs(value) < 1e30:  # type: ignore[operator]
        raise AdapterError(f"{option} must be a finite number, not {value!r:.50}")
    return float(value)


def _whole(option: str, value: Any, least: int) -> int:
    number = _number(option, value)
    if number < least or number != math.floor(number):
        raise AdapterError(f"{option} must be a whole number from {least} up, not {value!r}")
    return int(number)


def _flag(option: str, value: Any) -> bool:
    if value not in (None, True, False):
        raise AdapterError(f"{option} must be true or false, not {value!r:.50}")
    return bool(value)


def _pattern(option: str, fields: Mapping[str, Any]) -> list[tuple[str, Any]]:
    value = fields.get(option) or {}
    if not isinstance(value, Mapping):
        raise AdapterError(f"{option} must map layer names to numbers, not {value!r:.50}")
    return [(str(key), number) for key, number in value.items()]


def _names(option: str, fields: Mapping[str, Any]) -> str | frozenset[str] | None:
    value = fields.get(option) or None
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, Mapping) or not isinstance(value, Collection) or not all(isinstance(n, str) for n in value):
        raise AdapterError(f"{option} must be a regular expression or a list of names, not {value!r:.50}")
    return frozenset(value)

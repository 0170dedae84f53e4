"""PEFT's LoRA config, in every form it arrives in: what it means for a layer, and what can't be served."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PlainValidator, StrictStr, TypeAdapter, ValidationError

from rlserve.errors import AdapterError, TooLargeError, listing
from rlserve.weights.keys import WRAPPER, canonical_name, component

MAX_CONFIG_BYTES = 8 << 20
_REFUSED = {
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
_CHECKED = {"peft_type", "init_lora_weights"}  # `read_options` refuses some of their values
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
_DROPOUT_NOTE = "lora_dropout is not applied: log-probs agree with the trainer's only in eval mode"
_COMPONENT_KEY = re.compile(r"(transformer(?:_2)?|unet|text_encoder(?:_\d)?)\.(.+)")

# A regular expression that only spells a name. Configs hold hundreds, and a lookup is far cheaper than a match.
_PLAIN = re.compile(r"(\^?)((?:[\w.-]|\\[.-])+)\$?")
# In an expression: a wrapper's name with the dot after it, and a prefix at the start of an alternative.
_WRAPPER_PART = re.compile(rf"(?:{WRAPPER.pattern})(?:\\\.\??|\[\.\]|\.(?![*+?{{])|(?=\.[*+]))")
_PREFIX_PART = re.compile(r"(?<![^^|(:])(?:(?:module|base_model\\\.model|transformer|unet)\\\.(?![*+?{]))+")
_MATCH_SECONDS = 1.0
_TOTAL_SECONDS = 10.0


def read_config(config: Any, adapter_name: str | None = None) -> Config:
    """Reads a LoraConfig, a dict, JSON, a model's `peft_config`, or diffusers' metadata with keys like `unet.r`."""
    if config is None:
        return ()
    fields = _fields(config)
    if "lora_params" in fields:  # DanceGRPO's lora_config.json, whose other fields describe the run
        fields = _flatten_components(_fields(fields["lora_params"]))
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


def read_options(config: Any) -> LoraOptions:
    fields = _fields(config)
    for synonym, option in _SYNONYMS.items():
        if (value := fields.pop(synonym, None)) is None:
            continue
        if fields.get(option) not in (None, value):
            raise AdapterError(f"the config's {synonym} is {value!r:.50}, but its {option} is {fields[option]!r:.50}")
        fields[option] = value
    peft_type = fields.get("peft_type") or "LORA"
    kind = str(getattr(peft_type, "value", peft_type)).removeprefix("PeftType.").upper()
    if kind not in ("LORA", "LOKR"):
        raise AdapterError(f"peft_type is {kind[:50]}, and only LORA and LOKR are supported")
    _refuse_unsupported(fields)
    try:
        notes = (_DROPOUT_NOTE,) if fields.get("lora_dropout") else ()
        return LoraOptions.model_validate(fields | {"lokr": kind == "LOKR", "notes": notes})
    except ValidationError as error:
        problem = error.errors()[0]
    option, *inside = map(str, problem["loc"])
    expected = LoraOptions.model_fields[option].description
    layer = f" for {inside[0]!r:.300}" if inside and option in ("rank_pattern", "alpha_pattern") else ""
    raise AdapterError(f"{option} must be {expected}, not {problem['input']!r:.50}{layer}")


def adapters_in(config: Any) -> tuple[str, ...]:
    """The adapters' names, if this is a model's `peft_config`."""
    fields = {} if config is None else _fields(config)
    are_configs = ("lora_alpha" in v if isinstance(v, Mapping) else hasattr(v, "peft_type") for v in fields.values())
    return tuple(fields) if all(are_configs) else ()


def _flatten_components(fields: Mapping[str, Any]) -> dict[str, Any]:
    """`{"transformer": {"lora_alpha": 4}}` in diffusers' spelling, `{"transformer.lora_alpha": 4}`."""
    flat = {}
    for key, value in fields.items():
        if isinstance(value, Mapping) and _COMPONENT_KEY.fullmatch(f"{key}.r"):
            flat.update({f"{key}.{option}": own for option, own in value.items()})
        else:
            flat[key] = value
    return flat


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


def _refuse_unsupported(fields: Mapping[str, Any]) -> None:
    for option, reason in _REFUSED.items():
        if fields.get(option):
            raise AdapterError(f"{option} is not supported: {reason}")
    if str(init := fields.get("init_lora_weights")).lower() not in _KEEPS_BASE_WEIGHTS:
        raise AdapterError(
            f"init_lora_weights={init!r:.50} is not supported: such an adapter needs changed base weights. "
            "Convert it with PEFT's save_pretrained(path_initial_model_for_weight_conversion=...)"
        )
    known = (LoraOptions.model_fields.keys() - {"lokr"}) | _CHECKED | _WITHOUT_EFFECT
    if unknown := sorted(key for key in fields.keys() - known if _is_set(key, fields[key])):
        raise AdapterError(
            f"the config sets options that rlserve doesn't know: {listing(unknown)}. They may change what the adapter "
            "computes. If they don't, take them out of the config",
            "config",
        )


def _is_set(option: str, value: Any) -> bool:
    """PEFT saves every option, so one that has the installed PEFT's default wasn't set by anybody."""
    if option.startswith("_") or not value:
        return False
    from peft import LoraConfig  # here, since it takes seconds to import

    return bool(value != getattr(LoraConfig, option, None))


def _item(value: Any) -> Any:
    """load_lora_weights leaves a file's alphas as tensors."""
    return value.item() if getattr(value, "shape", None) in ((), (1,)) else value


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Collection) else () if value is None else (value,)


def _pairs_of(number: Any) -> PlainValidator:
    """Checks a mapping and keeps it as pairs, because the first match wins and options must be hashable."""
    mapping = TypeAdapter(dict[Annotated[str, BeforeValidator(lambda key: str(key))], number])
    return PlainValidator(lambda value: tuple(mapping.validate_python(value or {}).items()))


_Number = Annotated[float, Field(strict=True, allow_inf_nan=False, gt=-1e30, lt=1e30), BeforeValidator(_item)]
_Count = Annotated[int, Field(ge=0), BeforeValidator(TypeAdapter(_Number).validate_python)]  # 4.0, but not "4" or True
_Flag = Annotated[Literal[True, False, 0, 1] | None, BeforeValidator(_item), Field(description="true or false")]
_Names = Annotated[
    StrictStr | frozenset[StrictStr] | None,
    BeforeValidator(lambda value: value or None),
    Field(description="a regular expression or a list of names"),
]


class LoraOptions(BaseModel, frozen=True):
    """One component's options, under PEFT's names. None means that the config doesn't say."""

    r: _Count | None = Field(None, ge=1, description="a whole number from 1 up")
    lora_alpha: _Number | None = Field(None, description="a finite number")
    use_rslora: _Flag = None
    use_dora: _Flag = None
    lora_bias: _Flag = None
    rank_pattern: Annotated[tuple[tuple[str, int], ...], _pairs_of(_Count)] = Field((), description="ranks by layer")
    alpha_pattern: Annotated[tuple[tuple[str, float], ...], _pairs_of(_Number)] = Field(
        (), description="finite numbers by layer"
    )
    target_modules: _Names = None
    exclude_modules: _Names = None
    layers_to_transform: Annotated[frozenset[_Count], BeforeValidator(_as_tuple)] = Field(
        frozenset(), description="whole numbers from 0 up"
    )
    layers_pattern: _Names = None
    modules_to_save: Annotated[frozenset[StrictStr], BeforeValidator(lambda value: value or ())] = Field(
        frozenset(), description="a list of names"
    )
    bias: Annotated[
        Literal["none", "all", "lora_only"], BeforeValidator(lambda value: "none" if value is None else value)
    ] = Field("none", description="none, all or lora_only")
    lokr: bool  # from peft_type
    notes: tuple[str, ...]  # for the user

    def rank_of(self, name: str, path: str = "") -> int | None:
        """`name` is canonical; `path`, here and below, is the layer as the source's keys spell it."""
        index = self._first("rank_pattern", name, path)
        return self.r if index is None else self.rank_pattern[index][1]

    def alpha_of(self, name: str, path: str = "") -> float | None:
        index = self._first("alpha_pattern", name, path)
        return self.lora_alpha if index is None else self.alpha_pattern[index][1]

    def selects(self, name: str, linear: bool, path: str = "") -> bool:
        """Whether PEFT puts a branch on this layer."""
        if self._first("exclude_modules", name, path) is not None or self.saves(f"{name}.weight"):
            return False
        targets, blocks = self.target_modules, self.layers_to_transform
        if isinstance(targets, str) and targets.lower() == "all-linear":
            return linear
        if self._first("target_modules", name, path) is None:
            return False
        return isinstance(targets, str) or not blocks or name in (targets or ()) or self._block_of(name) in blocks

    def saves(self, tensor: str) -> bool:
        """Whether the tensor of this canonical name is inside one of `modules_to_save`."""
        return any(module in f".{tensor}" for module in self._saved)

    @cached_property
    def _saved(self) -> tuple[str, ...]:
        return tuple(f".{canonical_name(module)}." for module in self.modules_to_save)

    def _block_of(self, name: str) -> int | None:
        parts = name.removeprefix(component(name)).split(".")
        for position in range(1, len(parts) - 1):
            if not parts[position].isdecimal():
                continue
            is_named = self._first("layers_pattern", ".".join(parts[:position])) is not None
            # Without layers_pattern, PEFT skips a list at the model's top level.
            if is_named or (not self.layers_pattern and position > 1):
                return int(parts[position])
        return None

    def _first(self, option: str, name: str, path: str = "") -> int | None:
        """The position of the first of this option's patterns that matches the layer."""
        if option not in self._patterns:
            self._patterns[option] = _Patterns(option, getattr(self, option) or ())
        return self._patterns[option].first(name, path)

    @cached_property
    def _patterns(self) -> dict[str, _Patterns]:
        return {}


# Options by component prefix. Those under None hold for any component without its own.
Config = tuple[tuple[str | None, LoraOptions], ...]


class _Patterns:
    """PEFT's rules for matching layer names: an ordered list of patterns, each for an entire name or for its ending.

    The config may have come with a request, so matching has a time limit. It runs from this object's creation, so make
    a new one for each adapter that is read.
    """

    def __init__(self, option: str, value: Any) -> None:
        self._option = option
        self._exact: dict[str, int] = {}
        self._endings: dict[str, int] = {}
        self._expressions: list[tuple[int, Any]] = []
        self._spells_wrappers = False
        self._deadline = time.thread_time() + _TOTAL_SECONDS
        if option in ("target_modules", "exclude_modules"):
            self._add_modules(value)
        elif option == "layers_pattern":
            self._add_keys([value] if isinstance(value, str) else value)
        else:
            self._add_keys(key for key, _ in value)

    def first(self, name: str, path: str = "") -> int | None:
        """The position of the first pattern that matches a canonical name, or the `path` that it came from.

        That path may have wrappers, or be the layer's name in the model's original code.
        """
        spellings = (*_spellings(name), path) if path and self._spells_wrappers else _spellings(name)
        if path and (original := canonical_name(path)) != name:
            spellings += (original,)
        return min((index for spelling in spellings for index in self._matches(spelling)), default=None)

    def _add_modules(self, modules: str | Iterable[str]) -> None:
        """Takes one expression for entire names, or a list of endings."""
        if not isinstance(modules, str):
            for name in modules:
                self._add_name(name, 0, exact=False)
        elif all(plain := [_PLAIN.fullmatch(choice) for choice in modules.split("|")]):
            for match in filter(None, plain):
                self._add_name(match[2].replace("\\", ""), 0, exact=True)
        else:
            self._add_expression(modules, 0)
            if (unwrapped := _PREFIX_PART.sub("", _WRAPPER_PART.sub("", modules))) != modules:
                self._add_expression(unwrapped, 0)

    def _add_keys(self, keys: Iterable[str]) -> None:
        """Takes expressions for endings, as the keys of `rank_pattern` are."""
        for index, key in enumerate(keys):
            if match := _PLAIN.fullmatch(key):
                self._add_name(match[2].replace("\\", ""), index, exact=bool(match[1]))
            else:
                self._add_expression(rf"(.*\.)?({key})", index)
                # FSDP and checkpointing leave their names out of saved keys, so `first` may get no path to match.
                if (unwrapped := _WRAPPER_PART.sub("", key)) != key:
                    self._add_expression(unwrapped if WRAPPER.match(key) else rf"(.*\.)?({unwrapped})", index)

    def _add_name(self, name: str, index: int, exact: bool) -> None:
        (self._exact if exact else self._endings).setdefault(name, index)
        self._exact.setdefault(canonical_name(name), index)
        if WRAPPER.search(name):
            self._spells_wrappers = True
            starts_at_root = not name.startswith(canonical_name(name).partition(".")[0])
            if not exact and not starts_at_root:
                self._endings.setdefault(canonical_name(name), index)

    def _add_expression(self, expression: str, index: int) -> None:
        import regex  # unlike re, it can give up on an expression that backtracks for ever

        self._check_time()
        self._spells_wrappers |= bool(WRAPPER.search(expression) or _PREFIX_PART.search(expression))
        # It also unrolls counted repeats when it compiles, so nested ones would take all memory.
        repeats = 1
        for count in re.findall(r"\{\s*(\d{1,9})[\d\s,]*\}", expression):
            repeats *= max(int(count), 1)
        try:
            if repeats > 100_000:
                raise ValueError("it repeats too often")
            re.compile(expression)
            self._expressions.append((index, regex.compile(expression)))
        except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
            raise AdapterError(f"{self._option}: can't use the expression {expression[:200]!r}: {error}") from None

    def _check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise AdapterError(f"{self._option}: its {len(self._expressions)} expressions take too long to match")

    def _matches(self, name: str) -> Iterator[int]:
        if name in self._exact:
            yield self._exact[name]
        ending = name
        while ending:
            if ending in self._endings:
                yield self._endings[ending]
            ending = ending.partition(".")[2]
        for index, expression in self._expressions:
            self._check_time()
            try:
                if expression.fullmatch(name, timeout=_MATCH_SECONDS):
                    yield index
            except TimeoutError:
                raise AdapterError(f"{self._option}: an expression takes too long to match {name}") from None


def _spellings(name: str) -> tuple[str, ...]:
    """How a config may know a layer: a text encoder's names are relative, with or without `text_model`."""
    prefix = component(name)
    if not prefix:
        return (name,)
    path = name.removeprefix(prefix)
    return (name, path, f"text_model.{path}", f"{prefix}text_model.{path}") if "." in path else (name, path)

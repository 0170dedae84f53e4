"""The names of a pipeline's parts and tensors: their many spellings, and the canonical name that those stand for."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from rlserve.errors import AdapterError, listing

# Wan 2.2's denoiser for the low-noise steps. Its layers' names keep this prefix, as a text encoder's do.
SECOND_DENOISER = "transformer_2"
SECOND_PREFIX = f"{SECOND_DENOISER}."
DENOISER_PREFIXES = ("", SECOND_PREFIX)
# The attributes of a pipeline that can hold trained weights.
DENOISERS = ("transformer", "unet", SECOND_DENOISER)
TEXT_ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3", "text_encoder_4")
# The layers of two denoisers have the same names and shapes, so a source must say which one it is for.
TWO_DENOISERS = ("transformer", SECOND_DENOISER)
BY_DENOISER = '{"transformer": ..., "transformer_2": ...}'

# The layers that diffusers' `fuse_projections` adds, each with the separate ones that it repeats.
FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}

# What torch.compile, FSDP and activation checkpointing put anywhere into a path.
WRAPPER = re.compile("_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module")
_WRAPPERS = re.compile(rf"(?<![^.])(?:{WRAPPER.pattern})(?:\.|$)")
# What DDP, PEFT, diffusers and ComfyUI put before it.
_PREFIXES = re.compile(r"^(?:(?:module|base_model\.model|transformer|unet|(?:model\.)?diffusion_model)\.)+")
# transformers 5 dropped `text_model` from CLIPTextModel, but not from every class built on it.
_TEXT_ENCODER = re.compile(r"^(text_encoder(?:_\d+)?\.)(?:(?:module|base_model\.model|text_model)\.)*")

_KEY = re.compile(
    r"""(?P<layer>.+?)(?:
        [._](?:(?P<a>lora_A|lora_down|lora\.down|lora_linear_layer\.down)|lora_B|lora_up|lora\.up|lora_linear_layer\.up)
            (?:\.(?P<adapter>[^.]+))?\.weight
      | \.(?P<magnitude>lora_magnitude_vector)(?:\.(?!weight$)(?P<owner>[^.]+))?(?:\.weight)?
      | \.(?P<bias>lora_B)(?:\.(?P<bias_owner>[^.]+))?\.bias
      | \.(?P<alpha>alpha)
      | (?<=_lora[12])\.(?:(?P<xlabs_a>down)|up)\.weight
    )""",
    re.VERBOSE,
)
# diffusers before PEFT kept the branches on the attention processor.
_PROCESSOR = re.compile(r"\.processor\.(to_[qkv]|to_out)$")
# Some Z-Image files spell a layer `to.q` in the keys of its weights, and `to_q` in that of its alpha.
_DOTTED = re.compile(r"\.to\.([qkv])$")
_EXACT = re.compile(r"\^\(\?:(.+)\)\$")


class Key(NamedTuple):
    """`role` is "a", "b", "magnitude", "bias" or "alpha". `adapter` is PEFT's adapter name, where the key has one."""

    layer: str
    role: str
    adapter: str | None


def canonical_name(path: str) -> str:
    """A module path without wrappers and prefixes. Text encoders keep theirs: `text_encoder_2.encoder.layers.0.…`."""
    name = _PREFIXES.sub("", _WRAPPERS.sub("", path).rstrip("."))
    if name.startswith(SECOND_PREFIX):
        return SECOND_PREFIX + _PREFIXES.sub("", name.removeprefix(SECOND_PREFIX))
    return _TEXT_ENCODER.sub(r"\1", name)


def component(name: str) -> str:
    """The prefix of the module that a canonical name belongs to: "" for the denoiser, or the first of two."""
    if name.startswith(SECOND_PREFIX):
        return SECOND_PREFIX
    match = _TEXT_ENCODER.match(name)
    return match[1] if match else ""


def parse_key(key: str) -> Key | None:
    """Which tensor of which branch the key names, or None if it is no part of a LoRA branch."""
    match = _KEY.fullmatch(_WRAPPERS.sub("", key)) if len(key) <= 1000 else None
    if match is None:
        return None
    roles = (role for role in ("a", "magnitude", "bias", "alpha") if match[role])
    role = "a" if match["xlabs_a"] else next(roles, "b")
    layer = _PROCESSOR.sub(lambda old: ".to_out.0" if old[1] == "to_out" else f".{old[1]}", match["layer"])
    adapter = match["adapter"] or match["owner"] or match["bias_owner"]
    return Key(canonical_name(_DOTTED.sub(r".to_\1", layer)), role, adapter)


def is_lokr(keys: Iterable[str]) -> bool:
    return any(".lokr_" in key for key in keys)


def in_second(name: str) -> str:
    """A canonical name, moved from the first denoiser to the second."""
    return name if component(name) else SECOND_PREFIX + name


def is_by_denoiser(source: Any) -> bool:
    """Whether it is {"transformer": ..., "transformer_2": ...} or a part of that, rather than a state dict."""
    if not isinstance(source, Mapping) or not any(name in source for name in TWO_DENOISERS):
        return False
    if others := [str(key) for key in source if key not in TWO_DENOISERS]:
        raise AdapterError(f"adapters by denoiser are {BY_DENOISER}, without {listing(others)}")
    return True


def refuse_text_encoders(names: Iterable[str]) -> None:
    if found := [canonical_name(name) for name in names if component(name) not in DENOISER_PREFIXES]:
        raise AdapterError(
            f"only a denoiser's tensors can be replaced whole, not a text encoder's: {listing(found)}. Keep them as "
            "the checkpoint has them, and train such layers through target_modules"
        )


def exact_entry(names: Iterable[str]) -> str:
    """An entry for `modules_to_save` that lists single tensors, for which PEFT has no option.

    It matches no module, so PEFT wraps nothing for it, but keeps it in the model's config. That way neither a model
    that has loaded the tensors nor a folder that has lost them can pass for a plain adapter. It is one entry because
    PEFT compiles each anew for every module.
    """
    return f"^(?:{'|'.join(map(re.escape, names))})$"


def exact_names(modules_to_save: Iterable[str]) -> set[str]:
    """The tensors that an `exact_entry` among these lists."""
    matches = filter(None, map(_EXACT.fullmatch, modules_to_save))
    return {name.replace("\\", "") for match in matches for name in match[1].split("|")}

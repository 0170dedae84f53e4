"""The many spellings of a tensor's key, and the one name that they stand for."""

import re
from typing import NamedTuple

# Wan 2.2's denoiser for the low-noise steps. Its layers' names keep this prefix, as a text encoder's do.
SECOND_DENOISER = "transformer_2"
SECOND_PREFIX = f"{SECOND_DENOISER}."
DENOISER_PREFIXES = ("", SECOND_PREFIX)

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
    """What a tensor is, or None if it is no part of a LoRA branch."""
    match = _KEY.fullmatch(_WRAPPERS.sub("", key)) if len(key) <= 1000 else None
    if match is None:
        return None
    roles = (role for role in ("a", "magnitude", "bias", "alpha") if match[role])
    role = "a" if match["xlabs_a"] else next(roles, "b")
    layer = _PROCESSOR.sub(lambda old: ".to_out.0" if old[1] == "to_out" else f".{old[1]}", match["layer"])
    adapter = match["adapter"] or match["owner"] or match["bias_owner"]
    return Key(canonical_name(_DOTTED.sub(r".to_\1", layer)), role, adapter)

"""Layer names of kohya and ComfyUI files, translated into the model's.

Most only need looking up in the model's table. Those of an original architecture (SDXL's `input_blocks`, FLUX's
`double_blocks`, Z-Image's fused `qkv`) go through diffusers' converters, and the others' through our own.
diffusers' converters fold alpha into the weights and skip unknown keys, so they never get the real weights. Each gets
one dummy layer whose B holds its own row numbers, and its output tells us which rows go to which layer.
"""

import itertools
import re
from types import SimpleNamespace

import torch

from rlserve.errors import AdapterError
from rlserve.lora.formats.foreign import flux2_names, mmdit_names, wan_names
from rlserve.lora.formats.grouping import SourceBranch, merge_ranges
from rlserve.lora.table import LayerTable
from rlserve.weights.keys import DENOISER_PREFIXES, canonical_name, component, parse_key

# The components that a prefix can mean. T5 is the third encoder of SD3 and the second of FLUX.
_PREFIXES = {
    "lora_unet_": ("",),
    "lora_transformer_": ("",),
    "lycoris_": ("",),
    "lora_te_": ("text_encoder.",),
    "lora_te1_": ("text_encoder.",),
    "lora_te2_": ("text_encoder_2.",),
    "lora_te3_": ("text_encoder_3.", "text_encoder_2."),
    "text_encoders.clip_l.transformer.": ("text_encoder.",),
    "text_encoders.clip_g.transformer.": ("text_encoder_2.",),
    "text_encoders.t5xxl.transformer.": ("text_encoder_3.", "text_encoder_2."),
}
_OLD_ATTENTION = {"to_q": "q_proj", "to_k": "k_proj", "to_v": "v_proj", "to_out": "out_proj"}


def is_kohya(name: str) -> bool:
    return name.startswith(("lora_", "lycoris_")) and name.startswith(tuple(_PREFIXES))


def translate(branches: list[SourceBranch], table: LayerTable | None, notes: list[str]) -> list[SourceBranch]:
    """The branches under the model's names. One that has no such name keeps its own, for the table to refuse."""
    if table is None:
        if kohya := next((branch.name for branch in branches if is_kohya(branch.name)), None):
            raise AdapterError(f"a kohya name such as {kohya} can only be read against the model: pass table=")
        return branches
    if len(branches) > 2 * len(table.layers):
        return branches
    names = {_flat(name): name for name in table.layers} | _original_wan_names(table)
    found: dict[str, SourceBranch] = {}
    foreign = []
    for branch in branches:
        if name := branch.name if branch.name in table.layers else _look_up(branch.name, names):
            _add(found, _reshaped(branch._replace(name=name), table.layers[name]))
        else:
            foreign.append(branch)
    for branch in foreign:
        parts = _convert(branch, table, names)
        if parts and _is_z_image(table) and all(part.name in found for part in parts):
            notes.append("fused attention tensors that repeat separate ones were left out, as diffusers does")
            continue
        for part in parts or [branch]:
            _add(found, part)
    return list(found.values())


def _add(found: dict[str, SourceBranch], branch: SourceBranch) -> None:
    other = found.setdefault(branch.name, branch)
    if other is not branch:
        raise AdapterError(f"{other.a.key} and {branch.a.key} both adapt {branch.name}")


def _flat(name: str) -> str:
    return name.replace(".", "_")


def _original_wan_names(table: LayerTable) -> dict[str, str]:
    """Wan's layers were only renamed, so they can be looked up like the model's own."""
    names = {}
    for name in table.layers:
        prefix = component(name)
        is_wan = prefix in DENOISER_PREFIXES and prefix + wan_names.MARK in table.layers
        if is_wan and (original := wan_names.original(name.removeprefix(prefix))):
            names[_flat(prefix + original)] = name
    return names


def _look_up(name: str, names: dict[str, str]) -> str | None:
    prefix = next((prefix for prefix in _PREFIXES if name.startswith(prefix)), component(name))
    path = _flat(name.removeprefix(prefix)).removeprefix("text_model_")
    path = re.sub(r"(?<=self_attn_)to_(?:[qkv]|out)$", lambda old: _OLD_ATTENTION[old[0]], path)
    paths = (path, f"{path}_0") if path.endswith("_to_out") else (path,)
    candidates = (_flat(meant) + path for meant in _PREFIXES.get(prefix, (prefix,)) for path in paths)
    return next((names[candidate] for candidate in candidates if candidate in names), None)


def _reshaped(branch: SourceBranch, weight: tuple[int, ...]) -> SourceBranch:
    """Trainers disagree on whether a UNet's projections are linear layers or 1×1 convolutions."""
    kernels = {*branch.a.shape[2:], *weight[2:]}
    if kernels != {1} or branch.magnitude is not None:
        return branch
    a, b = (entry._replace(shape=entry.shape[:2] + weight[2:]) for entry in (branch.a, branch.b))
    return branch._replace(a=a, b=b)


def _is_z_image(table: LayerTable) -> bool:
    return "noise_refiner.0.attention.to_q" in table.layers


def _convert(branch: SourceBranch, table: LayerTable, names: dict[str, str]) -> list[SourceBranch]:
    """The branches that one of an original architecture stands for; none if the model has no such layer."""
    rows = branch.b.shape[0]
    if branch.magnitude is not None or rows > 1 << 20:
        return []
    # Rank 2 without an alpha: a converter neither scales that nor splits it along the rank.
    a, b = torch.ones(2, 1), torch.arange(rows, dtype=torch.float32)[:, None].repeat(1, 2)
    try:
        converted = _run_converter(branch.name, a, b, table)
    except (AssertionError, AttributeError, LookupError, NotImplementedError, RuntimeError, ValueError):
        return []
    parts, taken = [], []
    for spelling, tensor in converted.items():
        key = parse_key(spelling)
        if key is None or key.role != "b":
            continue
        name = _look_up(key.layer, names)
        numbers = tensor[:, 0].long().tolist()
        taken += numbers
        ranges = merge_ranges((number, number + 1) for number in numbers)
        entry = branch.b._replace(shape=(len(numbers), *branch.b.shape[1:]), rows=ranges)
        bias = branch.bias and branch.bias._replace(shape=(len(numbers),), rows=ranges)
        part = branch._replace(name=name or key.layer, b=entry, bias=bias)
        parts.append(_reshaped(part, table.layers[name]) if name else part)
    # The UNet's converter rewrites any name, even another model's, into one that neither side would recognise.
    in_model = any(part.name in table.layers for part in parts)
    return parts if in_model and sorted(taken) == list(range(rows)) else []


def _run_converter(name: str, a: torch.Tensor, b: torch.Tensor, table: LayerTable) -> dict[str, torch.Tensor]:
    flat_name = _flat(canonical_name(name).removeprefix("lora_unet_"))
    if "pos_embed.proj" in table.layers and "context_embedder" in table.layers:
        return mmdit_names.convert(flat_name, b, table.layers)
    if flux2_names.MARK in table.layers:
        return flux2_names.convert(flat_name, b)
    is_unet = "down_blocks.0.resnets.0.conv1" in table.layers
    is_flux = "x_embedder" in table.layers and "context_embedder" in table.layers
    if not (is_unet or is_flux or _is_z_image(table)):
        return {}
    from diffusers.loaders import lora_conversion_utils as converters

    if is_flux and ".processor." in name:
        stem = name if name.endswith(("_lora1", "_lora2")) else f"{name}_lora"  # a single block's has no number
        layer = {f"{stem}.down.weight": a, f"{stem}.up.weight": b}
        return dict(converters._convert_xlabs_flux_lora_to_diffusers(layer))
    stem = f"lora_unet_{flat_name}"
    layer = {f"{stem}.lora_down.weight": a, f"{stem}.lora_up.weight": b}
    if is_flux:
        return dict(converters._convert_kohya_flux_lora_to_diffusers(layer))
    if is_unet:
        depth = next(index for index in itertools.count() if f"down_blocks.0.resnets.{index}.conv1" not in table.layers)
        # In a block without attention the upsampler comes second, where diffusers' converter expects the attention.
        if upsampler := re.fullmatch(r"output_blocks_(\d+)_1_conv", flat_name):
            block, position = divmod(int(upsampler[1]), depth + 1)
            return {f"up_blocks.{block}.upsamplers.0.conv.lora_B.weight": b} if position == depth else {}
        layer = converters._maybe_map_sgm_blocks_to_diffusers(layer, SimpleNamespace(layers_per_block=depth))
        return dict(converters._convert_non_diffusers_lora_to_diffusers(layer)[0])
    return dict(converters._convert_non_diffusers_z_image_lora_to_diffusers(layer))

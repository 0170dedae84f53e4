"""Other trainers' conventions, rewritten in PEFT's terms: their layer names, alphas and kinds of update."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from rlserve.errors import AdapterError, TooLargeError, listing
from rlserve.lora.formats.grouping import SourceBranch, merge_ranges
from rlserve.lora.table import LayerTable
from rlserve.weights.keys import canonical_name, component, parse_key
from rlserve.weights.value import DTYPES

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

# Wan's layers, from diffusers' names to its authors', which ComfyUI, musubi-tuner and DiffSynth save. diffusers' own
# converters want every layer of every block, so they can't be asked about one name.
WAN_MARK = "condition_embedder.time_proj"  # a layer that tells Wan from other models
_WAN_IN_A_BLOCK = {
    "attn1.to_q": "self_attn.q",
    "attn1.to_k": "self_attn.k",
    "attn1.to_v": "self_attn.v",
    "attn1.to_out.0": "self_attn.o",
    "attn2.to_q": "cross_attn.q",
    "attn2.to_k": "cross_attn.k",
    "attn2.to_v": "cross_attn.v",
    "attn2.to_out.0": "cross_attn.o",
    "attn2.add_k_proj": "cross_attn.k_img",
    "attn2.add_v_proj": "cross_attn.v_img",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
}
_WAN_OUTSIDE_BLOCKS = {
    "patch_embedding": "patch_embedding",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "condition_embedder.image_embedder.ff.net.0.proj": "img_emb.proj.1",
    "condition_embedder.image_embedder.ff.net.2": "img_emb.proj.3",
    "proj_out": "head.head",
}

# SD3's layers, from Stability's names to diffusers', which has no LoRA converter for them.
_SD3_BLOCK = re.compile(r"joint_blocks_(\d+)_(.+)")
_SD3_IN_A_BLOCK = {
    "x_block_attn_qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
    "x_block_attn_proj": ("attn.to_out.0",),
    "x_block_attn2_qkv": ("attn2.to_q", "attn2.to_k", "attn2.to_v"),
    "x_block_attn2_proj": ("attn2.to_out.0",),
    "x_block_mlp_fc1": ("ff.net.0.proj",),
    "x_block_mlp_fc2": ("ff.net.2",),
    "x_block_adaLN_modulation_1": ("norm1.linear",),
    "context_block_attn_qkv": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
    "context_block_attn_proj": ("attn.to_add_out",),
    "context_block_mlp_fc1": ("ff_context.net.0.proj",),
    "context_block_mlp_fc2": ("ff_context.net.2",),
    "context_block_adaLN_modulation_1": ("norm1_context.linear",),
}
_SD3_OUTSIDE_BLOCKS = {
    "x_embedder_proj": "pos_embed.proj",
    "t_embedder_mlp_0": "time_text_embed.timestep_embedder.linear_1",
    "t_embedder_mlp_2": "time_text_embed.timestep_embedder.linear_2",
    "y_embedder_mlp_0": "time_text_embed.text_embedder.linear_1",
    "y_embedder_mlp_2": "time_text_embed.text_embedder.linear_2",
    "final_layer_linear": "proj_out",
    "final_layer_adaLN_modulation_1": "norm_out.linear",
}

# FLUX.2's layers, from Black Forest Labs' names to diffusers', whose three converters each know only some of them.
_FLUX2_MARK = "single_stream_modulation.linear"  # a layer that tells FLUX.2 from other models
# Some files have diffusers' names, but for a fused projection, or with "tran" cut off along with a prefix.
_FLUX2_BLOCK = re.compile(r"(double|single|transformer|sformer)_blocks_(\d+)_(.+)")
_IMAGE, _TEXT = ("attn.to_q", "attn.to_k", "attn.to_v"), ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")
_FLUX2_IN_A_DOUBLE_BLOCK = {
    "img_attn_qkv": _IMAGE,
    "txt_attn_qkv": _TEXT,
    "attn_to_qkv": _IMAGE,
    "attn_to_added_qkv": _TEXT,
    "img_attn_proj": ("attn.to_out.0",),
    "txt_attn_proj": ("attn.to_add_out",),
    "img_mlp_0": ("ff.linear_in",),
    "img_mlp_2": ("ff.linear_out",),
    "txt_mlp_0": ("ff_context.linear_in",),
    "txt_mlp_2": ("ff_context.linear_out",),
}
_FLUX2_IN_A_SINGLE_BLOCK = {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}
_FLUX2_OUTSIDE_BLOCKS = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_in_in_layer": "time_guidance_embed.timestep_embedder.linear_1",
    "time_in_out_layer": "time_guidance_embed.timestep_embedder.linear_2",
    "guidance_in_in_layer": "time_guidance_embed.guidance_embedder.linear_1",
    "guidance_in_out_layer": "time_guidance_embed.guidance_embedder.linear_2",
    "double_stream_modulation_img_lin": "double_stream_modulation_img.linear",
    "double_stream_modulation_txt_lin": "double_stream_modulation_txt.linear",
    "single_stream_modulation_lin": _FLUX2_MARK,
    "final_layer_linear": "proj_out",
    "final_layer_adaLN_modulation_1": "norm_out.linear",
}

_Z_IMAGE_MARK = "noise_refiner.0.attention.to_q"  # a layer that tells Z-Image from other models
_LOKR_KEY = re.compile(r"(?P<layer>.+)\.(?P<part>lokr_w[12](?:_[ab])?|lokr_t2)(?P<adapter>\.[^.]+)?")
_DIFFERENCE_KEY = re.compile(r"(?P<layer>.+)\.(?P<kind>diff|diff_b|diff_m)")
# On these layers of Wan, a difference that can't be applied is refused rather than left out.
_WAN_LINEAR = re.compile(r"(?:_attn\.[qkvo](?:_img)?|ffn\.[02]|head\.head|(?:text|time)_embedding\.[02])$")


def is_kohya(name: str) -> bool:
    return name.startswith(("lora_", "lycoris_")) and name.startswith(tuple(_PREFIXES))


def translate(branches: list[SourceBranch], table: LayerTable | None, notes: list[str]) -> list[SourceBranch]:
    """The branches under the model's names. One that has no such name keeps its own, for the table to refuse.

    Most names only need looking up in the table. Those of an original architecture, such as SDXL's `input_blocks` or
    FLUX's `double_blocks`, go through a converter.
    """
    if table is None:
        if kohya := next((branch.name for branch in branches if is_kohya(branch.name)), None):
            raise AdapterError(f"a kohya name such as {kohya} can only be read against the model: pass table=")
        return branches
    if len(branches) > 2 * len(table.layers):
        return branches
    names = {_flat(name): name for name in table.layers}
    for own in table.layers:  # Wan's layers were only renamed, so they can be looked up like the model's own
        prefix = component(own)
        if prefix + WAN_MARK in table.layers and (original := original_wan_name(own.removeprefix(prefix))):
            names[_flat(prefix + original)] = own
    found: dict[str, SourceBranch] = {}
    foreign = []
    for branch in branches:
        if name := branch.name if branch.name in table.layers else _look_up(branch.name, names):
            _add(found, _reshaped(branch._replace(name=name), table.layers[name]))
        else:
            foreign.append(branch)
    for branch in foreign:
        parts = _convert(branch, table, names)
        if parts and _Z_IMAGE_MARK in table.layers and all(part.name in found for part in parts):
            notes.append("fused attention tensors that repeat separate ones were left out, as diffusers does")
            continue
        for part in parts or [branch]:
            _add(found, part)
    return list(found.values())


def original_wan_name(path: str) -> str | None:
    """The original name of the layer at this path in diffusers' transformer."""
    if (match := re.fullmatch(r"(blocks\.\d+\.)(.+)", path)) and match[2] in _WAN_IN_A_BLOCK:
        return match[1] + _WAN_IN_A_BLOCK[match[2]]
    return _WAN_OUTSIDE_BLOCKS.get(path)


def _add(found: dict[str, SourceBranch], branch: SourceBranch) -> None:
    other = found.setdefault(branch.name, branch)
    if other is not branch:
        raise AdapterError(f"{other.a.key} and {branch.a.key} both adapt {branch.name}")


def _flat(name: str) -> str:
    return name.replace(".", "_")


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


def _convert(branch: SourceBranch, table: LayerTable, names: dict[str, str]) -> list[SourceBranch]:
    """The branches that one of an original architecture stands for; none if the model has no such layer.

    diffusers' converters fold alpha into the weights and skip unknown keys, so they never get the real weights. They
    get one dummy layer whose B holds its own row numbers, and their output shows which rows go to which layer.
    """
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
        return _split_rows(b, _sd3_layers(flat_name), table)
    if _FLUX2_MARK in table.layers:
        return _split_rows(b, _flux2_layers(flat_name), table)
    is_unet = "down_blocks.0.resnets.0.conv1" in table.layers
    is_flux = "x_embedder" in table.layers and "context_embedder" in table.layers
    if not (is_unet or is_flux or _Z_IMAGE_MARK in table.layers):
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


def _sd3_layers(flat_name: str) -> list[str]:
    if match := _SD3_BLOCK.fullmatch(flat_name):
        return [f"transformer_blocks.{match[1]}.{name}" for name in _SD3_IN_A_BLOCK[match[2]]]
    return [_SD3_OUTSIDE_BLOCKS[flat_name]]


def _flux2_layers(flat_name: str) -> list[str]:
    if (match := _FLUX2_BLOCK.fullmatch(flat_name)) is None:
        return [_FLUX2_OUTSIDE_BLOCKS[flat_name]]
    if match[1] == "single":
        return [f"single_transformer_blocks.{match[2]}.{_FLUX2_IN_A_SINGLE_BLOCK[match[3]]}"]
    return [f"transformer_blocks.{match[2]}.{name}" for name in _FLUX2_IN_A_DOUBLE_BLOCK.get(match[3], (match[3],))]


def _split_rows(b: torch.Tensor, names: list[str], table: LayerTable) -> dict[str, torch.Tensor]:
    """Divides the rows of B among these layers, and answers as diffusers' converters do."""
    # The text stream of SD3's last block ends at its attention, and is modulated as the final layer is.
    block, is_text_norm, _ = names[0].partition("norm1_context.linear")
    if names == ["norm_out.linear"] or (is_text_norm and block + "ff_context.net.2" not in table.layers):
        b = b.roll(len(b) // 2, 0)  # the original's rows are shift then scale, and diffusers' are scale then shift
    return {f"{name}.lora_B.weight": rows for name, rows in zip(names, b.chunk(len(names)), strict=True)}


def config_in_metadata(metadata: Mapping[str, Any], keys: Collection[str]) -> tuple[Any, tuple[str, ...]]:
    """The config that a file's metadata states, if any, and notes for the user. `.alpha` tensors take precedence."""
    if "lora_adapter_metadata" in metadata:
        return metadata["lora_adapter_metadata"], ()
    if any(key.endswith(".alpha") for key in keys):
        return None, ()
    if (alpha := _number(metadata.get("lora_alpha"))) is not None:
        return {"lora_alpha": alpha}, (f"alpha {alpha:g} is the lora_alpha of the file's metadata",)
    alpha = _number(metadata.get("ss_network_alpha"))
    rank = _number(metadata.get("ss_network_dim"))
    if alpha is None or alpha == rank:
        return None, ()
    if not any(".lora_down." in key for key in keys):
        # Converters from kohya's layout multiply alpha into the weights, and copy the metadata as it is.
        return None, (f"ss_network_alpha {alpha:g} is not applied again, as in diffusers and ComfyUI",)
    # kohya always saves `.alpha` tensors, so another tool has removed them, with or without applying them.
    raise AdapterError(
        f"the file has no alpha tensors, and its metadata's ss_network_alpha {alpha:g} may or may not be in the "
        f'weights already. Pass config, or put an adapter_config.json beside it: {{"lora_alpha": {alpha:g}}} applies '
        "that alpha, and a lora_alpha equal to the rank gives scale 1, as diffusers does",
        "config",
    )


def _number(text: Any) -> float | None:
    try:
        return float(text)
    except (TypeError, ValueError, OverflowError):  # kohya writes "None"
        return None


def lokr_as_lora(
    tensors: Mapping[str, torch.Tensor], alphas: Mapping[str, float], max_bytes: int
) -> tuple[dict[str, torch.Tensor], dict[str, float]]:
    """The tensors and alphas of the LoRA adapter that has this LoKr adapter's update.

    LoKr's update is the Kronecker product of two matrices. With each written as a product of two,
    `kron(B1 @ A1, B2 @ A2) = kron(B1, B2) @ kron(A1, A2)`: a branch whose rank is the product of their ranks.
    """
    layers: dict[tuple[str, str], dict[str, torch.Tensor]] = {}
    for key, tensor in tensors.items():
        match = _LOKR_KEY.fullmatch(key)
        if match is None:
            raise AdapterError(f"{key:.300} is no part of a LoKr adapter")
        if tensor.dim() != 2 or not tensor.numel() or tensor.dtype not in DTYPES.values():
            raise AdapterError(f"{key:.300} is no matrix of floats: LoKr is supported on linear layers only")
        layers.setdefault((match["layer"], match["adapter"] or ""), {})[match["part"]] = tensor
    factors = {
        name: [_factor(name[0], side, parts) for side in ("lokr_w1", "lokr_w2")] for name, parts in layers.items()
    }
    dtypes = {name: max(parts.values(), key=torch.Tensor.element_size).dtype for name, parts in layers.items()}
    nbytes = sum(
        (b1.numel() * b2.numel() + a1.numel() * a2.numel()) * dtypes[name].itemsize
        for name, ((b1, a1), (b2, a2)) in factors.items()
    )
    if nbytes > max_bytes:
        raise TooLargeError(
            f"as low-rank branches this LoKr adapter takes {nbytes} bytes, more than the limit of {max_bytes}: "
            "raise max_adapter_bytes, or merge it into the model"
        )
    branches = {}
    scaled = dict(alphas)
    for (layer, adapter), ((b1, a1), (b2, a2)) in factors.items():
        for letter, pair in (("A", (a1, a2)), ("B", (b1, b2))):
            left, right = (each.detach().to("cpu", dtypes[layer, adapter]).contiguous() for each in pair)
            branches[f"{layer}.lora_{letter}{adapter}.weight"] = torch.kron(left, right)
        if (key := f"{layer}.alpha") in alphas:
            # LyCORIS divides alpha by the rank of a side that is stored as two matrices, and else ignores it.
            ranks = [len(a) for part, a in (("lokr_w2_a", a2), ("lokr_w1_a", a1)) if part in layers[layer, adapter]]
            scaled[key] = (alphas[key] / ranks[0] if ranks else 1.0) * len(a1) * len(a2)
    return branches, scaled


def _factor(layer: str, side: str, parts: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """B and A, whose product is one side of the Kronecker product. A single matrix is paired with the identity."""
    single, b, a = (parts.get(side + ending) for ending in ("", "_a", "_b"))
    if "lokr_t2" not in parts:
        if single is not None and a is None and b is None:
            rows, columns = single.shape
            identity = torch.eye(min(rows, columns), dtype=single.dtype, device="cpu")
            return (identity, single) if rows < columns else (single, identity)
        if single is None and a is not None and b is not None and b.shape[1] == a.shape[0]:
            return b, a
    raise AdapterError(f"{layer:.300}: LoKr needs {side}, or {side}_a and _b of one rank, but has {listing(parts)}")


def has_differences(keys: Iterable[str], table: LayerTable | None) -> bool:
    """Whether this is a distilled Wan file with full-weight differences, such as lightx2v's and CausVid's."""
    return table is not None and WAN_MARK in table.layers and any(map(_DIFFERENCE_KEY.fullmatch, keys))


def differences_as_lora(
    tensors: Mapping[str, torch.Tensor], alphas: Mapping[str, float]
) -> tuple[dict[str, torch.Tensor], dict[str, float], bool, tuple[str, ...]]:
    """The tensors and alphas without differences, whether any difference became a bias, and notes for the user.

    As in diffusers, a layer's `diff_b` becomes the bias of its branch, and the output layer's `diff` a branch of full
    rank. Those of norms, modulations and the patch embedding are left out. A bias is scaled by alpha and a difference
    isn't, so the caller must divide each bias by its layer's scale.
    """
    found = {key: tensor for key, tensor in tensors.items() if not _DIFFERENCE_KEY.fullmatch(key)}
    matches = filter(None, map(_DIFFERENCE_KEY.fullmatch, tensors))
    differences = {(each["layer"], each["kind"]): tensors[each[0]] for each in matches if (tensors[each[0]] != 0).any()}
    roles = {key: parsed.role for key in found if (parsed := parse_key(key))}
    ups = {re.sub(r"\.lora_(?:B|up)\.weight$", "", key): found[key] for key, role in roles.items() if role == "b"}
    alphas = dict(alphas)
    for (layer, kind), weight in list(differences.items()):
        is_matrix = weight.dim() == 2 and weight.dtype in DTYPES.values()
        if kind == "diff" and layer.endswith("head.head") and layer not in ups and is_matrix and len(weight) <= 4096:
            found[f"{layer}.lora_A.weight"] = differences.pop((layer, kind))
            found[f"{layer}.lora_B.weight"] = ups[layer] = torch.eye(len(weight)).to(weight)
            alphas[f"{layer}.alpha"] = len(weight)
    if has_bias := any((layer, "diff_b") in differences for layer in ups):
        if own := [key for key, role in roles.items() if role == "bias"]:
            raise AdapterError(f"the adapter has both diff_b and lora_bias: {listing(own, 3)}")
        for layer, b in ups.items():  # PEFT has a bias on every layer, or on none
            found[f"{layer}.lora_B.bias"] = differences.pop((layer, "diff_b"), b.new_zeros(b.shape[:1]))
    if refused := [f"{layer}.{kind}" for layer, kind in differences if _WAN_LINEAR.search(layer)]:
        raise AdapterError(
            f"can't apply the full-weight differences {listing(refused, 3)}: a diff_b needs a low-rank branch on its "
            "layer, and a diff is supported only on head.head, in place of one"
        )
    left_out = listing((f"{layer}.{kind}" for layer, kind in differences), 3)
    return found, alphas, has_bias, (f"left out, as diffusers does: {left_out}",) if differences else ()

"""The full-weight differences in distilled Wan files, such as lightx2v's and CausVid's, read as diffusers reads them.

A layer's `diff_b` becomes the bias of its branch, and the output layer's `diff` a branch of full rank. Those of norms,
modulations and the patch embedding are left out.
"""

import re
from collections.abc import Iterable, Mapping

import torch

from rlserve.errors import AdapterError
from rlserve.lora.formats.foreign import wan_names
from rlserve.lora.table import LayerTable
from rlserve.weights.keys import parse_key
from rlserve.weights.value import DTYPES, listing

_KEY = re.compile(r"(?P<layer>.+)\.(?P<kind>diff|diff_b|diff_m)")
# Where a difference is refused, and not left out, if it can't be applied.
_LINEAR = re.compile(r"(?:_attn\.[qkvo](?:_img)?|ffn\.[02]|head\.head|(?:text|time)_embedding\.[02])$")


def has_differences(keys: Iterable[str], table: LayerTable | None) -> bool:
    return table is not None and wan_names.MARK in table.layers and any(map(_KEY.fullmatch, keys))


def as_branches(
    tensors: Mapping[str, torch.Tensor], alphas: Mapping[str, float]
) -> tuple[dict[str, torch.Tensor], dict[str, float], bool, tuple[str, ...]]:
    """The tensors and alphas without differences, whether any became a bias, and notes for the user.

    A difference isn't scaled by alpha, and a bias is. So the caller divides each bias by its layer's scale.
    """
    found = {key: tensor for key, tensor in tensors.items() if not _KEY.fullmatch(key)}
    matches = [match for key, tensor in tensors.items() if (match := _KEY.fullmatch(key)) and (tensor != 0).any()]
    differences = {(match["layer"], match["kind"]): tensors[match[0]] for match in matches}
    ups = {re.sub(r"\.lora_(?:B|up)\.weight$", "", key): b for key, b in found.items() if _role(key) == "b"}
    alphas = dict(alphas)
    for (layer, kind), weight in list(differences.items()):
        is_matrix = weight.dim() == 2 and weight.dtype in DTYPES.values()
        if kind == "diff" and layer.endswith("head.head") and layer not in ups and is_matrix and len(weight) <= 4096:
            found[f"{layer}.lora_A.weight"] = differences.pop((layer, kind))
            found[f"{layer}.lora_B.weight"] = ups[layer] = torch.eye(len(weight)).to(weight)
            alphas[f"{layer}.alpha"] = len(weight)
    if has_bias := any((layer, "diff_b") in differences for layer in ups):
        if own := [key for key in found if _role(key) == "bias"]:
            raise AdapterError(f"the adapter has both diff_b and lora_bias: {listing(own, 3)}")
        for layer, b in ups.items():  # PEFT has a bias on every layer, or on none
            found[f"{layer}.lora_B.bias"] = differences.pop((layer, "diff_b"), b.new_zeros(b.shape[:1]))
    if refused := [f"{layer}.{kind}" for layer, kind in differences if _LINEAR.search(layer)]:
        raise AdapterError(
            f"can't apply the full-weight differences {listing(refused, 3)}: a diff_b needs a low-rank branch on its "
            "layer, and a diff is supported only on head.head, in place of one"
        )
    left_out = listing((f"{layer}.{kind}" for layer, kind in differences), 3)
    return found, alphas, has_bias, (f"left out, as diffusers does: {left_out}",) if differences else ()


def _role(key: str) -> str | None:
    parsed = parse_key(key)
    return parsed.role if parsed else None

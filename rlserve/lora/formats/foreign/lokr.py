"""LoKr adapters, rewritten as low-rank branches with the same update.

LoKr's update is the Kronecker product of two matrices. With each written as a product of two,
`kron(B1 @ A1, B2 @ A2) = kron(B1, B2) @ kron(A1, A2)`: a branch whose rank is the product of their ranks.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from rlserve.errors import AdapterError, TooLargeError
from rlserve.weights.value import DTYPES, listing

PARTS = ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2")
_SIDES = ("lokr_w1", "lokr_w2")
_KEY = re.compile(rf"(?P<layer>.+)\.(?P<part>{'|'.join(PARTS)})(?P<adapter>\.[^.]+)?")


class _Factor(NamedTuple):
    """One side of the Kronecker product, as `b @ a`. None stands for the identity."""

    b: torch.Tensor | None
    a: torch.Tensor | None
    rows: int
    rank: int
    columns: int


def is_lokr(keys: Iterable[str]) -> bool:
    return any(".lokr_" in key for key in keys)


def as_lora(
    tensors: Mapping[str, torch.Tensor], alphas: Mapping[str, float], max_bytes: int
) -> tuple[dict[str, torch.Tensor], dict[str, float]]:
    """The tensors and the alphas of the equal LoRA adapter."""
    layers: dict[tuple[str, str], dict[str, torch.Tensor]] = {}
    for key, tensor in tensors.items():
        match = _KEY.fullmatch(key)
        if match is None:
            raise AdapterError(f"{key:.300} is no part of a LoKr adapter")
        if tensor.dim() != 2 or not tensor.numel() or tensor.dtype not in DTYPES.values():
            raise AdapterError(f"{key:.300} is no matrix of floats: LoKr is supported on linear layers only")
        layers.setdefault((match["layer"], match["adapter"] or ""), {})[match["part"]] = tensor
    factors = {name: [_factor(name[0], side, parts) for side in _SIDES] for name, parts in layers.items()}
    dtypes = {name: max(parts.values(), key=torch.Tensor.element_size).dtype for name, parts in layers.items()}
    nbytes = sum(
        first.rank * second.rank * (first.rows * second.rows + first.columns * second.columns) * dtypes[name].itemsize
        for name, (first, second) in factors.items()
    )
    if nbytes > max_bytes:
        raise TooLargeError(
            f"as low-rank branches this LoKr adapter takes {nbytes} bytes, more than the limit of {max_bytes}: "
            "raise max_adapter_bytes, or merge it into the model"
        )
    branches = {}
    scaled = dict(alphas)
    for (layer, adapter), (first, second) in factors.items():
        dtype = dtypes[layer, adapter]
        for letter, left, right in (("A", first.a, second.a), ("B", first.b, second.b)):
            product = torch.kron(_matrix(left, first.rank, dtype), _matrix(right, second.rank, dtype))
            branches[f"{layer}.lora_{letter}{adapter}.weight"] = product
        if (key := f"{layer}.alpha") in alphas:
            # LyCORIS divides alpha by the rank of a side that is stored as two matrices, and else ignores it.
            ranks = [side.rank for side in (second, first) if side.a is not None and side.b is not None]
            scaled[key] = (alphas[key] / ranks[0] if ranks else 1.0) * first.rank * second.rank
    return branches, scaled


def _factor(layer: str, side: str, parts: Mapping[str, torch.Tensor]) -> _Factor:
    whole, b, a = (parts.get(side + ending) for ending in ("", "_a", "_b"))
    if "lokr_t2" not in parts:
        if whole is not None and a is None and b is None:
            rows, columns = whole.shape
            if rows < columns:
                return _Factor(None, whole, rows, rows, columns)
            return _Factor(whole, None, rows, columns, columns)
        if whole is None and a is not None and b is not None and b.shape[1] == a.shape[0]:
            return _Factor(b, a, b.shape[0], a.shape[0], a.shape[1])
    raise AdapterError(f"{layer:.300}: LoKr needs {side}, or {side}_a and _b of one rank, but has {listing(parts)}")


def _matrix(tensor: torch.Tensor | None, rank: int, dtype: torch.dtype) -> torch.Tensor:
    if tensor is None:
        return torch.eye(rank, dtype=dtype, device="cpu")
    return tensor.detach().to("cpu", dtype).contiguous()

"""The up-projection, its scale and the sum in one pass over the output, on CUDA. Import it only where Triton is."""

import triton
import triton.language as tl
from torch import Tensor

_ROWS, _COLUMNS = 64, 128


@triton.jit(do_not_specialize=["rows"])
def _add_up(
    y: tl.tensor,
    down: tl.tensor,
    b: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    rank: tl.tensor,
    y_stride: tl.tensor,
    down_stride: tl.tensor,
    b_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    across = tl.cdiv(columns, COLUMNS)
    m = ((tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    n = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    place = y + m * y_stride + n
    inside = (m < rows) & (n < columns)
    base = tl.load(place, inside)
    dtype: tl.constexpr = down.dtype.element_ty
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, rank, RANKS):
        r = start + tl.arange(0, RANKS)
        left = tl.load(down + m * down_stride + r[None, :], (m < rows) & (r[None, :] < rank), 0.0)
        right = tl.load(b + n * b_stride + r[:, None], (n < columns) & (r[:, None] < rank), 0.0)
        total = tl.dot(left, right.to(dtype), total, input_precision="ieee")
    # PEFT rounds three times: the product, the scaled product, and the sum.
    delta = (total.to(dtype).to(tl.float32) * scale).to(dtype)
    tl.store(place, (base.to(tl.float32) + delta.to(tl.float32)).to(base.dtype), inside)


def add_up(y: Tensor, down: Tensor, b: Tensor, scale: float) -> None:
    """`y += linear(down, b) * scale` in `down`'s dtype, for matrices whose rows are contiguous."""
    rows, columns = y.shape
    rank = b.shape[1]
    grid = (triton.cdiv(rows, _ROWS) * triton.cdiv(columns, _COLUMNS),)
    sizes = rows, columns, rank, y.stride(0), down.stride(0), b.stride(0)
    _add_up[grid](y, down, b, scale, *sizes, _ROWS, _COLUMNS, 32, enable_fp_fusion=False)

"""The two ways to compile a block: as fast as Inductor can, or so that it keeps eager's bits.

Compiled code differs from eager where it sums in another order, or approximates a function in another way. So the
exact backend fuses only what IEEE 754 leaves one answer to, and calls torch's own kernels for everything else.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.decomposition import select_decomp_table

_MOVES = {
    *("view", "_unsafe_view", "reshape", "as_strided", "alias", "detach", "expand", "squeeze", "unsqueeze"),
    *("permute", "transpose", "t", "slice", "select", "split", "split_with_sizes", "unbind"),
    *("clone", "copy", "cat", "stack", "slice_scatter", "select_scatter", "_to_copy", "convert_element_type"),
}
_ARITHMETIC = {"add", "sub", "mul", "neg"}


def exact_backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    wanted = {
        "fallback_by_default": True,  # to torch's kernel, for each node that `_MarkFusable` leaves unmarked
        "post_grad_custom_post_pass": _MarkFusable(),
        "emulate_precision_casts": True,  # round after each operation, and never fuse a product into a sum
        "eager_numerics.disable_ftz": True,
        "pattern_matcher": False,
        # Other strides would make the libraries choose other kernels.
        "layout_optimization": False,
        "comprehensive_padding": False,
        "shape_padding": False,
    }
    # A torch that lacks an option compiles without it. The comparison with eager then decides.
    known = config.get_config_copy()
    options = {name: value for name, value in wanted.items() if name in known}
    moves = {op: rule for op, rule in select_decomp_table().items() if _name(op) in _MOVES}
    return compile_fx(graph, inputs, config_patches=options, decompositions=moves)


class _MarkFusable(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            if node.op == "call_function" and _fusable(node):
                node.meta["custom"] = {**node.meta.get("custom", {}), "compile_with_inductor": {}}

    def uuid(self) -> bytes:
        """Part of the key in Inductor's cache on disk."""
        return get_hash_for_files((__file__,))


def _fusable(node: fx.Node) -> bool:
    name, result = _name(node.target), node.meta.get("val")
    if name is None or name in _MOVES or not isinstance(result, Tensor | list | tuple):
        return True  # None is no kernel of torch's, such as the adapter's branch; a result may also be a size
    if name == "pow":
        return isinstance(node.args[1], int | float) and node.args[1] == 2
    if name not in _ARITHMETIC or node.kwargs.get("alpha", 1) != 1 or not isinstance(result, Tensor):
        return False
    # Devices differ in whether they round a single number to a half-precision tensor's dtype first.
    return result.dtype.itemsize >= 4 or all(_needs_no_rounding(arg, result.dtype) for arg in node.args)


def _needs_no_rounding(arg: Any, dtype: torch.dtype) -> bool:
    if not isinstance(arg, fx.Node):
        return isinstance(arg, int | float) and abs(arg) <= 1 / torch.finfo(torch.bfloat16).eps and arg % 1 == 0
    value = arg.meta.get("val")
    return isinstance(value, Tensor) and value.dtype == dtype


def _name(target: Any) -> str | None:
    if isinstance(target, torch._ops.OpOverload) and target.namespace in ("aten", "prims"):
        return target.overloadpacket.__name__
    return None

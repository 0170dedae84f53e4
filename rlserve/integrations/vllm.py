"""vLLM's parallel linear layers as places for an adapter. Nothing else in rlserve knows vLLM's internals.

`rlserve.lora.branch` imports this file when a model holds one of vLLM's modules.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)

from rlserve.errors import ConfigError
from rlserve.lora.branch import LogicalLayer, Placement, Site, Update
from rlserve.weights.keys import canonical_name

_QKV = {"q": 0, "k": 1, "v": 2}


class _QuantMethodWithUpdate:
    """Stands in for a layer's `quant_method`, whose `apply` is the product on this rank's shard."""

    def __init__(self, method: Any, update: Update) -> None:
        self.method = method
        self.update = update

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y: Tensor = self.method.apply(layer, x, bias)
        self.update(x, y)
        return y

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "method"), name)


class ParallelSite(Site):
    """The branch is added before the layer gathers or reduces, so it needs no communication of its own."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.splits_input = isinstance(module, RowParallelLinear) and module.tp_size > 1

    def attach(self, update: Update) -> Callable[[], None]:
        method = self.module.quant_method
        self.module.quant_method = _QuantMethodWithUpdate(method, update)
        return lambda: setattr(self.module, "quant_method", method)

    @property
    def shape(self) -> tuple[int, ...]:
        # Not the weight's own shape, which quantisation and CPU kernels change.
        layer = self.module
        return sum(layer.output_partition_sizes), layer.input_size // (layer.tp_size if self.splits_input else 1)

    @property
    def bias(self) -> Tensor | None:
        layer = self.module
        return None if layer.skip_bias_add or (self.splits_input and layer.tp_rank > 0) else layer.bias

    def global_norm(self, norm: Tensor) -> Tensor:
        if not self.splits_input:
            return norm
        return tensor_model_parallel_all_reduce(norm.float().square()).sqrt().to(norm.dtype)


class _ProjectionShard(NamedTuple):
    """One projection of a layer: its whole size, and which of its rows this rank computes into which columns."""

    size: int
    rows: slice  # of the projection alone
    packed_rows: slice  # of all the layer's projections, one after the other
    columns: slice


def find_layers(roots: Mapping[str, nn.Module]) -> dict[str, LogicalLayer]:
    """vLLM's linear layers, by their own names and by those that they have in the unpacked model."""
    layers: dict[str, LogicalLayer] = {}
    for prefix, root in roots.items():
        for path, module in root.named_modules():
            if isinstance(module, ColumnParallelLinear | RowParallelLinear | ReplicatedLinear):
                steps = path.split(".")
                owners = (root.get_submodule(".".join(steps[:depth])) for depth in range(len(steps)))
                rows = [row for owner in owners for row in getattr(owner, "stacked_params_mapping", None) or ()]
                layers.update((canonical_name(prefix + name), layer) for name, layer in _layers(path, module, rows))
    return layers


def _layers(path: str, module: LinearBase, mapping: Sequence[Sequence[Any]]) -> Iterator[tuple[str, LogicalLayer]]:
    site = ParallelSite(module)
    width = module.input_size
    if isinstance(module, RowParallelLinear):
        share = site.shape[1]
        inputs = slice(module.tp_rank * share, (module.tp_rank + 1) * share) if site.splits_input else None
        layer = LogicalLayer((module.output_size, width), (Placement(site, inputs=inputs),))
        yield path, layer
        if path.rpartition(".")[2] == "to_out":  # diffusers has a list here, with the dropout second
            yield f"{path}.0", layer
        return

    shards = _shards(module)
    placements = tuple(Placement(site, each.columns if len(shards) > 1 else None, each.packed_rows) for each in shards)
    yield path, LogicalLayer((sum(each.size for each in shards), width), placements)

    for packed, part, *shard_id in mapping:
        packed, part = packed.strip("."), part.strip(".")
        if not f".{path}".endswith(f".{packed}") or not shard_id or shard_id[0] is None:
            continue
        index = _QKV.get(shard_id[0], shard_id[0])
        if not isinstance(index, int) or not 0 <= index < len(shards):
            raise ConfigError(
                f"stacked_params_mapping puts {part} into shard {shard_id[0]!r} of {path}, which has {len(shards)}"
            )
        shard = shards[index]
        placement = Placement(site, shard.columns, shard.rows)
        yield path.removesuffix(packed) + part, LogicalLayer((shard.size, width), (placement,))


def _shards(module: LinearBase) -> list[_ProjectionShard]:
    rank, world = (0, 1) if isinstance(module, ReplicatedLinear) else (module.tp_rank, module.tp_size)
    shares = list(module.output_partition_sizes)
    if getattr(module, "padding_size", 0):
        shares.pop()
    shards = []
    offset = column = 0
    for index, share in enumerate(shares):
        # With fewer key heads than ranks, neighbouring ranks hold the same one.
        copies = module.num_kv_head_replicas if isinstance(module, QKVParallelLinear) and index in (1, 2) else 1
        size, start = share * world // copies, share * (rank // copies)
        rows, packed_rows = slice(start, start + share), slice(offset + start, offset + start + share)
        shards.append(_ProjectionShard(size, rows, packed_rows, slice(column, column + share)))
        offset += size
        column += share
    return shards

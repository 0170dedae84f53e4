"""Estimate a model's memory, and say whether an adapter fits it, without Ray or the model's weights."""

from __future__ import annotations

import argparse
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, get_args

from rlserve.config import Dtype, GiB, MiB, ServeConfig
from rlserve.errors import AdapterError, TooLargeError, listing

if TYPE_CHECKING:
    from rlserve.lora import Adapter
    from rlserve.lora.table import LayerTable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", nargs="?", help="a PEFT folder or a .safetensors file")
    parser.add_argument("--model", required=True, help="a Hugging Face id or a diffusers folder")
    parser.add_argument("--revision", help="its branch, tag or commit")
    parser.add_argument(
        "--dtype",
        choices=get_args(Dtype),
        default="bfloat16",
        help="the model's dtype in the estimate (default: bfloat16, as on a GPU)",
    )
    offload = get_args(ServeConfig.model_fields["offload"].annotation)[0]
    parser.add_argument(
        "--offload", nargs="+", action="extend", choices=get_args(offload), help="as in `rlserve serve`"
    )


def run(args: argparse.Namespace) -> int:
    from rlserve.diffusion.models import inspect_model

    _, table = inspect_model(args.model, args.revision)
    found = None if args.adapter is None else report(args.adapter, table)
    if found is not None and not found.ok:
        print("\n".join(found.lines()))
        return 1
    print("\n".join(_memory_lines(args, table, found.adapter if found else None)))
    if found is not None:
        print("", *found.lines(), sep="\n")
    return 0


@dataclass(frozen=True)
class AdapterReport:
    path: str
    adapter: Adapter | None  # None if it can't be read
    errors: list[str]
    unbound: dict[str, str] = field(default_factory=dict)  # why each of these layers doesn't bind

    @property
    def ok(self) -> bool:
        """Whether a publish would accept it."""
        return self.adapter is not None and not (self.unbound or self.adapter.uncovered or self.errors)

    def lines(self) -> list[str]:
        rows = [("adapter", self.path)]
        if adapter := self.adapter:
            layers = adapter.layers
            bound = [layer.name for layer in layers if layer.name not in self.unbound]
            dtypes = (dtype for dtype, _ in Counter(layer.a.dtype for layer in layers).most_common())
            rows += [
                ("format", adapter.format + (", DoRA" if any(layer.magnitude for layer in layers) else "")),
                ("size", f"{adapter.nbytes:,} bytes, {' and '.join(dtypes)}"),
                ("digest", adapter.digest),
                ("ranks", _counted(layer.rank for layer in layers)),
                ("scales", _counted(layer.scale for layer in layers)),
                ("layers", f"{len(bound)} of {len(layers)} bind"),
                *_rows("binds", _kinds(bound)),
                *_rows("replaces", _kinds(sorted(adapter.whole_shapes))),
                *_rows("unbound", self.unbound.values()),
                *_rows("missing", (f"{name} is in target_modules, but has no tensors" for name in adapter.uncovered)),
                *(("note", note) for note in adapter.notes),
            ]
        rows += [("error", error) for error in self.errors]
        rows.append(("result", "fits the model" if self.ok else "would be refused"))
        return [f"{label:<8} {text}" for label, text in rows]


def report(path: str | os.PathLike[str], table: LayerTable) -> AdapterReport:
    """Reads an adapter as a publish would, but collects what is wrong with it instead of raising."""
    from rlserve.lora.formats import read_path

    try:
        adapter = read_path(path, table=table)
    except (AdapterError, TooLargeError) as error:
        return AdapterReport(str(path), None, [error.message])
    errors = []
    try:
        adapter.check_finite()
    except AdapterError as error:
        errors.append(error.message)
    try:
        if adapter.whole:
            table.tensors.check(adapter.whole.shapes.items())
    except AdapterError as error:
        errors.append(error.message)
    unbound = {layer.name: table.explain(layer) for layer in adapter.layers if not table.binds(layer)}
    return AdapterReport(str(path), adapter, errors, unbound)


def _kinds(names: Iterable[str]) -> list[str]:
    kinds = Counter(".".join("*" if part.isdecimal() else part for part in name.split(".")) for name in names)
    return [f"{kind} ({count})" for kind, count in kinds.items()]


def _counted(values: Iterable[float]) -> str:
    counts = Counter(values).most_common()
    return listing((f"{value:g} ({count} layer{'s' * (count != 1)})" for value, count in counts), 8)


def _rows(label: str, texts: Iterable[str], limit: int = 20) -> list[tuple[str, str]]:
    rows = [(label, text) for text in texts]
    return rows if len(rows) <= limit else [*rows[:limit], (label, f"and {len(rows) - limit} more")]


def _memory_lines(args: argparse.Namespace, table: LayerTable, adapter: Adapter | None) -> list[str]:
    import torch

    from rlserve.diffusion.loading.memory import lora_values, weigh
    from rlserve.training.model import full_weights_bytes
    from rlserve.training.sections import LoraSettings

    dtype = args.dtype
    weights = weigh(args.model, getattr(torch, dtype), args.revision, args.offload or ())
    columns = {"replica": weights.replica(adapter.nbytes if adapter else 0)}
    if dtype == "float16":
        note = "`rlserve train` has no float16."
    elif adapter is None:
        lora = LoraSettings()
        columns["trainer"] = weights.trainer(lora_values(table, lora.rank, lora.targets))
        note = f"The trainer is one rank of `rlserve train`, with its default adapter of rank {lora.rank}."
    else:
        itemsize = min(getattr(torch, layer.a.dtype).itemsize for layer in adapter.layers)
        columns["trainer"] = weights.trainer(adapter.nbytes // itemsize)
        note = "The trainer is one rank of `rlserve train`, with an adapter of this size in float32."
    notes = [note]
    if dtype != "float16" and adapter is None and not table.tensors.refusal:
        full = full_weights_bytes(args.model, getattr(torch, dtype), args.revision, reference=True)
        reference = full.pop("reference")
        notes.append(f"With `full: true` it holds {_size(sum(full.values()))}, and {_size(reference)} more for a KL.")
    if args.offload:
        whole = _size(sum(weights.components.values()))
        notes.append(f"The replica's column is what offload leaves on the device. Allow {whole} of host memory.")
    for name, known in weights.quantised.items():
        how = "so its size is approximate" if known else "in a format of unknown size, so it is counted unquantised"
        notes.append(f"The {name} is quantised, {how}.")
    left_out = "Activations aren't counted, nor are caches and CUDA's own memory: leave room for them."
    return [*_table(f"weights in {dtype}", columns), *notes, left_out]


def _table(title: str, columns: dict[str, dict[str, int]]) -> list[str]:
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [(title, list(columns))]
    rows += [(name, [_size(each[name]) if name in each else "" for each in columns.values()]) for name in names]
    rows.append(("total", [_size(sum(each.values())) for each in columns.values()]))
    return [f"{label:<20}{''.join(cell.rjust(12) for cell in cells)}".rstrip() for label, cells in rows]


def _size(nbytes: int) -> str:
    return f"{nbytes / GiB:.1f} GiB" if nbytes >= GiB else f"{nbytes / MiB:.1f} MiB"

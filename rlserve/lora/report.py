"""What `rlserve check` says about an adapter and a model."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from rlserve.errors import AdapterError, TooLargeError
from rlserve.lora.formats import read_path
from rlserve.lora.table import LayerTable
from rlserve.weights.value import listing


@dataclass(frozen=True)
class AdapterReport:
    """`ranks`, `scales` and `dtypes` count layers. `format` and `digest` are None for a file that can't be read."""

    path: str
    format: str | None = None
    digest: str | None = None
    nbytes: int = 0
    ranks: dict[int, int] = field(default_factory=dict)
    scales: dict[float, int] = field(default_factory=dict)
    dtypes: dict[str, int] = field(default_factory=dict)
    dora: bool = False
    notes: tuple[str, ...] = ()
    bound: tuple[str, ...] = ()
    unbound: dict[str, str] = field(default_factory=dict)  # why not, with the nearest names
    uncovered: tuple[str, ...] = ()  # in target_modules, but without tensors
    whole: tuple[str, ...] = ()  # the base tensors that it replaces
    errors: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether a publish would accept it."""
        return not (self.unbound or self.uncovered or self.errors)

    def lines(self, limit: int = 20) -> list[str]:
        """For a terminal, with at most `limit` layers of each kind."""
        rows = [("adapter", self.path)]
        if self.digest is not None:
            missing = (f"{name} is in target_modules, but has no tensors" for name in self.uncovered)
            rows += [
                ("format", f"{self.format}, DoRA" if self.dora else str(self.format)),
                ("size", f"{self.nbytes:,} bytes, {' and '.join(self.dtypes)}"),
                ("digest", self.digest),
                ("ranks", _counted(self.ranks)),
                ("scales", _counted(self.scales)),
                ("layers", f"{len(self.bound)} of {len(self.bound) + len(self.unbound)} bind"),
                *_rows("binds", _kinds(self.bound), limit),
                *_rows("replaces", _kinds(self.whole), limit),
                *_rows("unbound", self.unbound.values(), limit),
                *_rows("missing", missing, limit),
            ]
        rows += [("note", note) for note in self.notes] + [("error", error) for error in self.errors]
        rows.append(("result", "fits the model" if self.ok else "would be refused"))
        return [f"{label:<8} {text}" for label, text in rows]


def report(path: str | os.PathLike[str], table: LayerTable) -> AdapterReport:
    """Read an adapter as a publish would, but collect what is wrong with it instead of raising."""
    try:
        adapter, uncovered = read_path(path, table=table)
    except (AdapterError, TooLargeError) as error:
        return AdapterReport(str(path), errors=(error.message,))
    errors: tuple[str, ...] = ()
    try:
        adapter.check_finite()
    except AdapterError as error:
        errors = (error.message,)
    whole = adapter.whole.shapes if adapter.whole else {}
    try:
        if whole:
            table.tensors.check(whole.items())
    except AdapterError as error:
        errors += (error.message,)
    layers = adapter.manifest
    return AdapterReport(
        str(path),
        adapter.format,
        adapter.digest,
        adapter.total_bytes,
        ranks=dict(Counter(layer.rank for layer in layers).most_common()),
        scales=dict(Counter(layer.scale for layer in layers).most_common()),
        dtypes=dict(Counter(layer.a.dtype for layer in layers).most_common()),
        dora=any(layer.magnitude is not None for layer in layers),
        notes=adapter.notes,
        bound=tuple(layer.name for layer in layers if table.binds(layer)),
        unbound={layer.name: table.explain(layer) for layer in layers if not table.binds(layer)},
        uncovered=uncovered,
        whole=tuple(sorted(whole)),
        errors=errors,
    )


def _kinds(names: Iterable[str]) -> list[str]:
    kinds = Counter(".".join("*" if part.isdecimal() else part for part in name.split(".")) for name in names)
    return [f"{kind} ({count})" for kind, count in kinds.items()]


def _counted(counts: Mapping[int, int] | Mapping[float, int]) -> str:
    return listing((f"{value:g} ({count} layer{'s' * (count != 1)})" for value, count in counts.items()), 8)


def _rows(label: str, texts: Iterable[str], limit: int) -> list[tuple[str, str]]:
    rows = [(label, text) for text in texts]
    return rows if len(rows) <= limit else [*rows[:limit], (label, f"and {len(rows) - limit} more")]

"""Telling the kinds of source apart, and reading each in the model's order."""

import contextlib
import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import torch
import torch.distributed as dist

from rlserve.errors import AdapterError
from rlserve.lora.formats import denoisers
from rlserve.lora.table import DENOISERS, LayerTable
from rlserve.weights import packing
from rlserve.weights.files import (
    UnreadTensor,
    WeightsFile,
    locate_weights,
    require_all_shards,
    tensors_at,
    tensors_in_upload,
)
from rlserve.weights.keys import SECOND_DENOISER, SECOND_PREFIX, canonical_name, component
from rlserve.weights.models import Shard, gather, is_sharded, model_tensors
from rlserve.weights.value import listing

# MERGED: Full weights, from wherever they are, as a stream of named tensors.
# ruff: noqa: F401


# MERGED: From the keys of a source of full weights to canonical names.
_OF_AN_ADAPTER = re.compile(r"(?:^|[._])(?:lora|lokr|hada)[._]|\.(?:base_layer|modules_to_save|original_module)\.")


class SourceKey(NamedTuple):
    key: str
    denoiser: str | None  # the one that its source is known to be for


Entry = tuple[SourceKey, Any]  # with a tensor, a shard of one, or one that is yet to be read


def as_pair(item: Any) -> tuple[str, Any]:
    if not (isinstance(item, tuple | list) and len(item) == 2):
        raise AdapterError(f"a stream of weights gives (name, tensor) pairs, not a {type(item).__name__}")
    if not isinstance(item[0], str):
        raise AdapterError(f"the names of tensors are strings, not {item[0]!r:.100}")
    return item[0], item[1]


class Naming:
    """Names the tensors of one source."""

    def __init__(self, table: LayerTable) -> None:
        self._table = table
        self._has_unnamed = False
        self._has_second = False

    def name(self, source_key: SourceKey) -> str:
        key, denoiser = source_key
        name = canonical_name(key)
        if component(name) == SECOND_PREFIX:
            self._has_second = True
            if denoiser not in (None, SECOND_DENOISER):
                raise AdapterError(f"the weights given for {denoiser} hold {name:.300}")
        elif denoiser == SECOND_DENOISER:
            name = denoisers.in_second(name)
        elif denoiser is None and denoisers.NAMES[0] not in key.split("."):
            self._has_unnamed = True
        if name not in self._table.tensors.tensors and _OF_AN_ADAPTER.search(name):
            raise AdapterError(
                f"{key:.300} belongs to an adapter, or to a model that has one, and keys can't say whether it is "
                "merged. Pass the model itself once it is merged; or publish the adapter, without full=True",
                "full",
            )
        return name

    def check_named(self) -> None:
        """Call it after the last key: those beside a `transformer_2.` key need no prefix."""
        if self._has_unnamed and not self._has_second and self._table.has_second_denoiser:
            raise AdapterError(
                "the pipeline has two denoisers, and these weights don't say which one they are for: pass them in a "
                f"dict, {denoisers.BY_NAME}, with either key or both; or begin their keys with `transformer.` or "
                f"`{SECOND_PREFIX}`; or put their files in a folder of that name"
            )


# MERGED: Gathering a stream of sharded tensors a bucket at a time, in step with the other ranks.
def gathered(entries: Iterable[Entry], timeout: float, drain: int) -> Generator[Entry, None, None]:
    """The same entries with whole tensors. `timeout` bounds each wait for the other ranks.

    A rank that stops early would leave the others waiting in a collective, ours or the stream's own. So closing this
    in a distributed job still takes part in them, for up to `drain` more entries, and keeps nothing.
    """
    stream = iter(entries)
    try:
        while batch := _next_batch(stream):
            yield from _whole(batch, timeout)
    except GeneratorExit:
        if dist.is_available() and dist.is_initialized():
            rest = itertools.islice(stream, drain)
            with contextlib.suppress(Exception):  # the caller is already raising the error that matters
                while batch := _next_batch(rest):
                    _whole(batch, timeout)
        raise


def _next_batch(stream: Iterator[Entry]) -> list[Entry]:
    """About a bucket of sharded tensors. A plain one ends the batch: the stream may reuse its memory for the next."""
    batch = []
    size = 0
    for name, tensor in stream:
        batch.append((name, tensor))
        if not is_sharded(tensor):
            break
        size += math.prod(tensor.shape) * tensor.dtype.itemsize
        if size >= packing.BUCKET_BYTES:
            break
    return batch


def _whole(batch: list[Entry], timeout: float) -> list[Entry]:
    whole = gather({index: tensor for index, (_, tensor) in enumerate(batch)}, timeout)
    return [(name, whole[index]) for index, (name, _) in enumerate(batch)]


NamedTensors = Generator[tuple[str, torch.Tensor], None, None]


def named_tensors(source: Any, table: LayerTable, timeout: float, ignore_adapters: bool = False) -> NamedTensors:
    """The denoisers' tensors by canonical name, for `pack_full`. Each is valid until the next is asked for.

    The source is a model or pipeline, a state dict, an iterable of named tensors, a path, or
    {"transformer": ..., "transformer_2": ...} of those. A lazy stream keeps its order, and the rest get the model's.
    `ignore_adapters` gives the tensors under a model's adapters, rather than refusing it.

    Every rank of a sharded model must read this, and close it if it stops early. `timeout` bounds each wait for them.
    """
    files: list[WeightsFile] = []
    parts = [_entries(part, denoiser, table, files, ignore_adapters) for denoiser, part in _by_denoiser(source)]
    entries = itertools.chain(*(_checked_in_order(part, table) if isinstance(part, list) else part for part in parts))
    naming = Naming(table)
    # A stream that is much longer than the model may have no end.
    longest = 4 * (len(table.tensors.tensors) + len(table.tensors.integers))
    with contextlib.closing(gathered(entries, timeout, longest)) as whole:
        for key, tensor in whole:
            yield naming.name(key), tensor.read() if isinstance(tensor, UnreadTensor) else tensor
    naming.check_named()
    for file in files:  # a checkpoint that was saved again meanwhile could have given shards of both
        file.check_unchanged()


def uploaded_tensors(
    files: Sequence[tuple[str, IO[bytes]]], table: LayerTable, denoiser: str | None = None
) -> NamedTensors:
    """As `named_tensors`, from seekable safetensors files with their names. Those that end in .json are passed over.

    `denoiser` says which one they are for, and so does a name such as `transformer_2/model.safetensors`.
    """
    if denoiser not in (None, *DENOISERS):
        raise AdapterError(f"denoiser is one of {', '.join(DENOISERS)}, not {denoiser!r:.100}", "denoiser")
    require_all_shards(name for name, _ in files)
    entries = [
        (SourceKey(key, denoiser or _folder_says(PurePosixPath(name).parent.name, table)), tensor)
        for name, file in files
        if not name.endswith(".json")
        for key, tensor in tensors_in_upload(name, file)
    ]
    naming = Naming(table)
    for key, tensor in _checked_in_order(entries, table):
        yield naming.name(key), tensor.read()


def weight_files(path: str | os.PathLike[str], table: LayerTable | None = None) -> list[Path]:
    """All that reading full weights from `path` opens."""
    return [file for found in locate_weights(path) for file in (found.index_file, *found.files) if file is not None]


def can_read_again(source: Any) -> bool:
    """Whether this rank alone can read the source a second time: it is no lazy stream, and nothing in it is sharded."""
    for _, part in _by_denoiser(source):
        if isinstance(part, str | os.PathLike):
            continue
        if _is_model(part):
            tensors = model_tensors(part, ignore_adapters=True).values()
        elif isinstance(part, Mapping | list | tuple):
            tensors = dict(map(as_pair, part.items() if isinstance(part, Mapping) else part)).values()
        else:
            return False
        if any(map(is_sharded, tensors)):
            return False
    return True


def _by_denoiser(source: Any) -> list[tuple[str | None, Any]]:
    if denoisers.is_by_denoiser(source):
        return [(name, source[name]) for name in denoisers.NAMES if name in source]
    return [(None, source)]


def _is_model(source: Any) -> bool:
    return isinstance(source, torch.nn.Module) or any(hasattr(source, name) for name in DENOISERS)


def _entries(
    source: Any, denoiser: str | None, table: LayerTable, files: list[WeightsFile], ignore_adapters: bool
) -> Iterable[Entry]:
    """A list, unless the source is a lazy stream. Adds to `files`."""
    if isinstance(source, str | os.PathLike):
        locations = locate_weights(source)
        if len(locations) > 1:
            locations = [each for each in locations if denoiser in (None, each.denoiser)]
        else:
            locations = [locations[0]._replace(denoiser=denoiser or _folder_says(locations[0].denoiser, table))]
        return [
            (SourceKey(key, each.denoiser), tensor) for each in locations for key, tensor in tensors_at(each, files)
        ]
    if _is_model(source):
        source = model_tensors(source, ignore_adapters)
    if not isinstance(source, Iterable) or isinstance(source, bytes | torch.Tensor):
        raise AdapterError(
            "full weights are a model, a pipeline, a state dict, a stream of (name, tensor) or a path, "
            f"not {type(source).__name__}"
        )
    pairs = map(as_pair, source.items() if isinstance(source, Mapping) else source)
    entries = ((SourceKey(key, denoiser), tensor) for key, tensor in pairs)
    return list(entries) if isinstance(source, Mapping | list | tuple) else entries


def _folder_says(folder: str | None, table: LayerTable) -> str | None:
    return folder if folder in DENOISERS and table.has_second_denoiser else None


def _checked_in_order(entries: list[Entry], table: LayerTable) -> list[Entry]:
    """Refuses what doesn't fit before anything is read or gathered. Every rank finds the same."""
    naming = Naming(table)
    named = [(naming.name(key), (key, tensor)) for key, tensor in entries]
    naming.check_named()
    named = [(name, entry) for name, entry in named if not table.tensors.passes_over(name)]
    if twice := [name for name, count in Counter(name for name, _ in named).items() if count > 1]:
        raise AdapterError(f"the weights hold {listing(twice)} twice")
    for name, (_, tensor) in named:
        if not isinstance(tensor, torch.Tensor | Shard | UnreadTensor):
            raise AdapterError(f"{name:.300} is a {type(tensor).__name__}, not a tensor")
    table.tensors.check((name, tuple(tensor.shape)) for name, (_, tensor) in named)
    by_name = dict(named)
    return [by_name[name] for name in table.tensors.tensors if name in by_name]

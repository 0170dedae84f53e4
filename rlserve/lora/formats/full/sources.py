"""Telling the kinds of source apart, and reading each in the model's order."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any

import torch

from rlserve.errors import AdapterError
from rlserve.lora.formats import denoisers
from rlserve.lora.formats.full.files import UnreadTensor, WeightsFile, tensors_at, tensors_in_upload
from rlserve.lora.formats.full.folders import locate_weights, require_all_shards
from rlserve.lora.formats.full.gathering import gathered
from rlserve.lora.formats.full.models import model_tensors
from rlserve.lora.formats.full.names import Entry, Naming, SourceKey, as_pair
from rlserve.lora.formats.live.sharded import Shard, is_sharded
from rlserve.lora.table import DENOISERS, LayerTable
from rlserve.lora.tensors import listing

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

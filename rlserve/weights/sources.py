"""Full weights as a stream of named tensors, from wherever they are: a model, a dict, a stream, a folder or uploads."""

import contextlib
import functools
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import torch

from rlserve.errors import AdapterError, listing
from rlserve.weights import keys, packing
from rlserve.weights.models import full_tensors
from rlserve.weights.sharding import OwnShards, Shard, gather_stream, is_sharded, own_shards
from rlserve.weights.tensor_file import MAX_HEADER_BYTES, ReopenedFile, TensorFile, reading, refuse_pickle
from rlserve.weights.tensor_table import TensorTable

_OF_AN_ADAPTER = re.compile(r"(?:^|[._])(?:lora|lokr|hada)[._]|\.(?:base_layer|modules_to_save|original_module)\.")
_SHARD = re.compile(r"-(\d{5})-of-(\d{5})")
_INDEX = re.compile(r"\.safetensors(\.\w+)?\.index(\.\w+)?\.json$")
_USUAL = ("diffusion_pytorch_model", "model")  # the stems of the files that diffusers and transformers save

NamedTensors = Generator[tuple[str, torch.Tensor], None, None]


class _UnreadTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]


_SourceKey = tuple[str, str | None]  # a key, and the denoiser that its source is known to be for
_Entry = tuple[_SourceKey, Any]  # with a tensor, a shard of one, or one that is yet to be read


def named_tensors(source: Any, table: TensorTable, timeout: float, ignore_adapters: bool = False) -> NamedTensors:
    """The denoisers' tensors by canonical name, for `pack_full`. Each is valid until the next is asked for.

    The source is a model or pipeline, a state dict, an iterable of named tensors, a path, or
    {"transformer": ..., "transformer_2": ...} of those. A lazy stream keeps its order, and the rest get the model's.
    `ignore_adapters` gives the tensors under a model's adapters, rather than refusing it.

    Every rank of a sharded model must read this, and close it if it stops early. `timeout` bounds each wait for them.
    """
    files: list[ReopenedFile] = []
    parts = [_entries(part, denoiser, table, files, ignore_adapters) for denoiser, part in _by_denoiser(source)]
    entries = itertools.chain(*(_checked_in_order(part, table) if isinstance(part, list) else part for part in parts))
    # A stream that is much longer than the model may have no end.
    longest = 4 * (len(table.tensors) + len(table.integers))
    with contextlib.closing(gather_stream(entries, packing.BUCKET_BYTES, timeout, longest)) as gathered:
        for name, (_, tensor) in _with_names(gathered, table):
            yield name, tensor.read() if isinstance(tensor, _UnreadTensor) else tensor
    for file in files:  # if the checkpoint was saved again meanwhile, the shards could be from both saves
        file.check_unchanged()


def sharded_tensors(source: Any, table: TensorTable) -> OwnShards | None:
    """This rank's parts of a sharded model or state dict, in the model's order. None for any other source."""
    if isinstance(source, OwnShards):
        return source
    parts = _by_denoiser(source)
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    if not all(_is_model(part) or isinstance(part, Mapping | list | tuple) for _, part in parts):
        return None
    lists = (list(_entries(part, denoiser, table, [], False)) for denoiser, part in parts)
    entries = (entry for each in lists for entry in _checked_in_order(each, table))
    return own_shards({name: tensor for name, (_, tensor) in _with_names(entries, table)})


def uploaded_tensors(
    files: Sequence[tuple[str, IO[bytes]]], table: TensorTable, denoiser: str | None = None
) -> NamedTensors:
    """As `named_tensors`, from seekable safetensors files with their names. Those that end in .json are ignored.

    `denoiser` says which one they are for, and so does a name such as `transformer_2/model.safetensors`.
    """
    _require_all_shards(name for name, _ in files)
    entries = []
    for name, file in files:
        if not name.endswith(".json"):
            own = denoiser or _folder_says(PurePosixPath(name).parent.name, table)
            entries += _unread(TensorFile(file, f"the file {name!r:.200}"), own)
    for name, (_, tensor) in _with_names(_checked_in_order(entries, table), table):
        yield name, tensor.read()


def can_read_again(source: Any) -> bool:
    """Whether this rank alone can read the source a second time: it is no lazy stream, and nothing in it is sharded."""
    for _, part in _by_denoiser(source):
        if isinstance(part, str | os.PathLike):
            continue
        if _is_model(part):
            tensors = full_tensors(part, ignore_adapters=True).values()
        elif isinstance(part, Mapping | list | tuple):
            tensors = dict(map(_as_pair, part.items() if isinstance(part, Mapping) else part)).values()
        else:
            return False
        if any(map(is_sharded, tensors)):
            return False
    return True


def _by_denoiser(source: Any) -> list[tuple[str | None, Any]]:
    if keys.is_by_denoiser(source):
        return [(name, source[name]) for name in keys.TWO_DENOISERS if name in source]
    return [(None, source)]


def _is_model(source: Any) -> bool:
    return isinstance(source, torch.nn.Module) or any(hasattr(source, name) for name in keys.DENOISERS)


def _entries(
    source: Any, denoiser: str | None, table: TensorTable, files: list[ReopenedFile], ignore_adapters: bool
) -> Iterable[_Entry]:
    """The source's entries: a list, unless it is a lazy stream. The files that it opens are added to `files`."""
    if isinstance(source, str | os.PathLike):
        locations = locate_weights(source)
        if len(locations) > 1:
            locations = [each for each in locations if denoiser in (None, each.denoiser)]
        else:
            locations = [locations[0]._replace(denoiser=denoiser or _folder_says(locations[0].denoiser, table))]
        unread = []
        for location in locations:
            opened = [ReopenedFile(path) for path in location.files]
            if lost := sorted(map(str, location.listed.difference(key for file in opened for key in file.specs))):
                raise AdapterError(f"{location.index_file} lists tensors that its shards don't hold: {listing(lost)}")
            files += opened
            unread += [entry for file in opened for entry in _unread(file, location.denoiser)]
        return unread
    if _is_model(source):
        source = full_tensors(source, ignore_adapters)
    if not isinstance(source, Iterable) or isinstance(source, bytes | torch.Tensor):
        raise AdapterError(
            "full weights are a model, a pipeline, a state dict, a stream of (name, tensor) or a path, "
            f"not {type(source).__name__}"
        )
    pairs = map(_as_pair, source.items() if isinstance(source, Mapping) else source)
    entries = (((key, denoiser), tensor) for key, tensor in pairs)
    return list(entries) if isinstance(source, Mapping | list | tuple) else entries


def _as_pair(item: Any) -> tuple[str, Any]:
    if not (isinstance(item, tuple | list) and len(item) == 2):
        raise AdapterError(f"a stream of weights gives (name, tensor) pairs, not a {type(item).__name__}")
    if not isinstance(item[0], str):
        raise AdapterError(f"the names of tensors are strings, not {item[0]!r:.100}")
    return item[0], item[1]


def _unread(file: TensorFile, denoiser: str | None) -> list[_Entry]:
    return [
        ((key, denoiser), _UnreadTensor(spec.shape, functools.partial(file.tensor, key)))
        for key, spec in file.specs.items()
    ]


def _folder_says(folder: str | None, table: TensorTable) -> str | None:
    return folder if folder in keys.DENOISERS and table.has_second_denoiser else None


def _checked_in_order(entries: list[_Entry], table: TensorTable) -> list[_Entry]:
    """The entries in the model's order. What doesn't fit is refused before anything is read, on every rank alike."""
    named = [(name, entry) for name, entry in _with_names(entries, table) if not table.ignores(name)]
    if twice := [name for name, count in Counter(name for name, _ in named).items() if count > 1]:
        raise AdapterError(f"the weights hold {listing(twice)} twice")
    for name, (_, tensor) in named:
        if not isinstance(tensor, torch.Tensor | Shard | _UnreadTensor):
            raise AdapterError(f"{name:.300} is a {type(tensor).__name__}, not a tensor")
    table.check((name, tuple(tensor.shape)) for name, (_, tensor) in named)
    by_name = dict(named)
    return [by_name[name] for name in table.tensors if name in by_name]


def _with_names(entries: Iterable[_Entry], table: TensorTable) -> Iterator[tuple[str, _Entry]]:
    """Each entry with its canonical name. Refuses keys that don't say which of two denoisers they are for."""
    has_unnamed = has_second = False
    for entry in entries:
        (key, denoiser), _ = entry
        name = keys.canonical_name(key)
        if keys.component(name) == keys.SECOND_PREFIX:
            has_second = True
            if denoiser not in (None, keys.SECOND_DENOISER):
                raise AdapterError(f"the weights given for {denoiser} hold {name:.300}")
        elif denoiser == keys.SECOND_DENOISER:
            name = keys.in_second(name)
        elif denoiser is None and "transformer" not in key.split("."):
            has_unnamed = True
        if name not in table.tensors and _OF_AN_ADAPTER.search(name):
            raise AdapterError(
                f"{key:.300} belongs to an adapter, or to a model that has one, and keys can't say whether it is "
                "merged. Pass the model itself once it is merged; or publish the adapter, without full=True",
                "full",
            )
        yield name, entry
    # This waits for the last key, since keys need no prefix if any other begins with `transformer_2.`.
    if has_unnamed and not has_second and table.has_second_denoiser:
        raise AdapterError(
            "the pipeline has two denoisers, and these weights don't say which one they are for: pass them in a "
            f"dict, {keys.BY_DENOISER}, with either key or both; or begin their keys with `transformer.` or "
            f"`{keys.SECOND_PREFIX}`; or put their files in a folder of that name"
        )


class DenoiserLocation(NamedTuple):
    denoiser: str | None  # the attribute that its folder is named after
    files: list[Path]
    index_file: Path | None = None
    listed: frozenset[str] = frozenset()  # the keys that the index promises


def locate_weights(path: str | os.PathLike[str]) -> list[DenoiserLocation]:
    """Finds each denoiser's files, given a pipeline's folder, a denoiser's, a safetensors file or an index."""
    if not os.fspath(path):
        raise AdapterError("the path of the weights is empty")
    with reading(path):
        given = Path(os.path.abspath(os.path.expanduser(path)))
        if given.is_file():
            refuse_pickle(given)
            return [_of_files([given])]
        if not given.is_dir():
            raise AdapterError(f"there is no file or folder at {given}; weights are never downloaded")
        folders = [given / name for name in keys.DENOISERS if (given / name).is_dir()]
        if folders and (given / "model_index.json").exists():
            return [_in_folder(folder) for folder in folders]
        if folders and any(_label(file.name) in _USUAL for file in _weights_in(given)):
            raise AdapterError(f"both {given} and its folder {folders[0].name} hold weights: give the path of one file")
        return [_in_folder(folder) for folder in folders or [given]]


def _in_folder(folder: Path) -> DenoiserLocation:
    if (folder / "adapter_config.json").exists():
        raise AdapterError(f"{folder} holds an adapter, which full weights would leave out: publish it without full")
    copies: dict[str, list[Path]] = {}
    for file in _weights_in(folder):
        copies.setdefault(_label(file.name), []).append(file)
    if not copies:
        for file in sorted(folder.iterdir()):
            refuse_pickle(file)
        raise AdapterError(f"{folder} holds no safetensors file, nor a folder named {' or '.join(keys.DENOISERS)}")
    label = next((name for name in _USUAL if name in copies), None)
    if label is None and len(copies) > 1:
        raise AdapterError(f"{folder} holds {listing(copies)}: give the path of one file, or of its shards' index")
    return _of_files(copies[label or next(iter(copies))])


def _of_files(files: list[Path]) -> DenoiserLocation:
    folder = files[0].parent
    denoiser = folder.name if folder.name in keys.DENOISERS else None
    # As in diffusers, an index wins over other files, which an earlier save may have left.
    if index := next((file for file in files if _INDEX.search(file.name)), None):
        shards = _read_index(index)
        files = [folder / name for name in sorted(set(shards.values()))]
        return DenoiserLocation(denoiser, files, index, frozenset(shards))
    _require_all_shards(file.name for file in files)
    return DenoiserLocation(denoiser, files)


def _read_index(index: Path) -> dict[str, str]:
    if not index.is_file():
        raise AdapterError(f"{index} is not a file")
    with index.open("rb") as file:
        try:
            shards = dict(json.loads(file.read(MAX_HEADER_BYTES))["weight_map"])
        except (ValueError, TypeError, KeyError, RecursionError):
            raise AdapterError(f"{index} is damaged: it is not JSON with a weight_map") from None
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise AdapterError(f"{index} lists {name!r:.200}, which is no safetensors file in its own folder")
    return shards


def _require_all_shards(names: Iterable[str]) -> None:
    """Refuses files of which one is missing, since its tensors could pass for frozen ones."""
    found = set(names)
    for name in sorted(found):
        if match := _SHARD.search(name):
            before, after = name[: match.start(1)], name[match.end(1) :]
            for number in range(1, int(match[2]) + 1):
                if (shard := f"{before}{number:05}{after}") not in found:
                    raise AdapterError(f"{name:.300} is one of {int(match[2])} shards, and {shard:.300} is missing")


def _weights_in(folder: Path) -> list[Path]:
    files = (file for file in folder.iterdir() if file.suffix == ".safetensors" or _INDEX.search(file.name))
    return sorted(file for file in files if not file.name.startswith("."))


def _label(name: str) -> str:
    """What the files of one copy of the weights have in common: a stem, and perhaps a variant."""
    return _INDEX.sub(r"\1\2", _SHARD.sub("", name)).removesuffix(".safetensors")

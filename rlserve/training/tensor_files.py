"""Safetensors files of tensors that may be sharded. A file holds whole tensors, so any number of ranks can read it."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from rlserve.files import file_checksum, flush
from rlserve.training.ranks import Ranks
from rlserve.training.sharding import on_host, whole_tensors

_FILE_BYTES = 5 * 10**9  # as diffusers' own files
_MAPPED_BYTES = 32 << 20


def write_tensors(tensors: Mapping[str, Tensor], folder: Path, stem: str, writers: Ranks) -> dict[Path, str]:
    """Writes `STEM.safetensors`, or numbered files with diffusers' index of them. Gives each file's checksum.

    Every writer calls this. They take a file each and write those side by side, so none holds more than one.
    """
    total = sum(tensor.nbytes for tensor in tensors.values())
    split = split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern=f"{stem}{{suffix}}.safetensors",
        max_shard_size=_FILE_BYTES if writers.count == 1 else min(_FILE_BYTES, total // (2 * writers.count)),
    )
    files = list(split.filename_to_tensors.items())
    checksums: dict[Path, str] = {}
    for start in range(0, len(files), writers.count):
        own: dict[str, dict[str, Tensor]] = {}
        for writer, (name, keys) in enumerate(files[start : start + writers.count]):
            for key, tensor in whole_tensors({key: tensors[key] for key in keys}):
                if writer == writers.index:
                    own.setdefault(name, {})[key] = on_host(tensor)
        for written in writers.on_each(partial(_write_files, own, folder)):
            checksums |= {folder / name: checksum for name, checksum in written.items()}

    def finish() -> None:
        if unseen := [path for path in checksums if not path.exists()]:
            raise OSError(f"another rank wrote {unseen[0].name} elsewhere, and all ranks must share this folder")
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))

    writers.on_first(finish)
    return checksums


def _write_files(files: Mapping[str, dict[str, Tensor]], folder: Path) -> dict[str, str]:
    folder.mkdir(parents=True, exist_ok=True)
    for name, tensors in files.items():
        save_file(tensors, folder / name, metadata={"format": "pt"})
        flush(folder / name)  # no other machine can do that for this one
    return {name: file_checksum(folder / name) for name in files}


def read_tensors(files: Iterable[Path]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor in the files, mapped into memory. Only the rows that are then used get read."""
    for path in files:
        with safe_open(path, "pt") as file:
            keys = file.keys()
        while keys:
            with safe_open(path, "pt") as file:  # what was read stays in memory until the file is closed
                mapped = 0
                while keys and mapped < _MAPPED_BYTES:
                    tensor = file.get_tensor(key := keys.pop())
                    mapped += tensor.nbytes
                    yield key, tensor

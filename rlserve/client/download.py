"""Copying a version's folder from the service. It is checked against its digest, and a failure writes nothing."""

import asyncio
import contextlib
import functools
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open

from rlserve.client.connection import Connection
from rlserve.errors import AdapterError, DeadlineError, InvalidRequestError, RLServeError, StorageError, summary
from rlserve.files import failing_as, flush, flush_tree, make_folder
from rlserve.lora.formats import add_diffusers_files, read_adapter
from rlserve.lora.table import LayerTable
from rlserve.protocol.replies import Stamp
from rlserve.weights.keys import SECOND_PREFIX
from rlserve.weights.value import Bucket, BucketSpec, Weights

FULL_MANIFEST = "buckets.json"  # only the folder of full weights has it
_MANIFEST = TypeAdapter(dict[str, BucketSpec])
_PATH = re.compile(r"(\w[\w.-]{0,199}/)?\w[\w.-]{0,199}", re.ASCII)  # relative, and no part is ".." or hidden
_STAGING = ".rlserve-download-"


async def download(
    connection: Connection, table: LayerTable, stamp: Stamp, folder: Path, left: Callable[[], float]
) -> None:
    """The caller holds the version meanwhile."""
    name, version, transport = stamp["name"], stamp["version"], connection.transport

    async def copy(path: str, size: int, target: Path) -> None:
        target.parent.mkdir(exist_ok=True)
        with target.open("xb") as file:
            while (offset := file.tell()) < size:
                read = functools.partial(transport.read_version_file, name, version, path, offset)
                try:
                    piece = await connection.call(path, read, left())
                except DeadlineError:
                    raise DeadlineError(f"the download of {name} ran out of time in {path}") from None
                if not 0 < len(piece) <= size - offset:
                    raise StorageError(f"{path} doesn't have the {size:,} bytes that the service listed for it")
                await asyncio.to_thread(file.write, piece)

    with failing_as(StorageError, f"can't write {folder}"):
        _require_free(folder)
        files = await connection.call(f"the files of {name}", lambda: transport.version_files(name, version), left())
        for path, size in files.items():
            if not (_PATH.fullmatch(path) and type(size) is int and size >= 0):
                raise RLServeError(f"the service lists a file that no version has: {path!r:.200}. Nothing was written")
        with _staged(folder) as staging:
            for path, size in files.items():
                await copy(path, size, staging / path)
            await asyncio.to_thread(_verify, staging, files, stamp, table)
            await asyncio.to_thread(flush_tree, staging)


def _require_free(folder: Path) -> None:
    if folder.is_dir() and all(each.name.startswith(_STAGING) for each in folder.iterdir()):
        return
    if folder.exists() or folder.is_symlink():
        raise InvalidRequestError(f"{folder} is there already: download to a new folder, or an empty one", "folder")


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """A hidden folder, whose contents become those of `folder` if the block ends well.

    An existing `folder` is filled and not replaced, since it may be a mount point or the working directory.
    """
    exists = folder.is_dir()
    home = folder if exists else folder.parent
    make_folder(home)
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=home) as private:
        (staging := Path(private, "version")).mkdir()  # with the user's usual permissions
        yield staging
        _require_free(folder)
        if exists:
            for each in list(staging.iterdir()):
                each.rename(folder / each.name)
        else:
            staging.rename(folder)
    flush(home)


def _verify(folder: Path, files: dict[str, int], stamp: Stamp, table: LayerTable) -> None:
    problem = "they have another digest"
    try:
        if FULL_MANIFEST in files:
            if _full_weights(folder, files).digest == stamp["digest"]:
                return
        elif (adapter := read_adapter(folder, table=table)).digest == stamp["digest"]:
            add_diffusers_files(adapter, table, folder)
            return
    except AdapterError as error:
        problem = error.message
    except (SafetensorError, KeyError, ValueError, RuntimeError, IndexError) as error:
        problem = summary(error)
    raise StorageError(
        f"the files of {stamp['name']} v{stamp['version']} arrived damaged ({problem}), and were discarded. If it "
        "happens again, the service's state folder is damaged"
    )


def _full_weights(folder: Path, files: dict[str, int]) -> Weights:
    """Reads a shard at a time. No digest covers the configs and the frozen tensors, so those need only be readable."""
    manifest = _MANIFEST.validate_json((folder / FULL_MANIFEST).read_bytes())
    specs = []
    for path in files:
        if not path.endswith(".safetensors"):
            needed = json.loads((folder / path).read_bytes()).get("weight_map", {}).values()
            if missing := {f"{Path(path).parent}/{shard}" for shard in needed} - files.keys():
                raise AdapterError(f"{min(missing)} is missing")
            continue
        with safe_open(folder / path, "pt") as shard:
            if path in manifest:
                layout = manifest[path].layout
                tensors = [shard.get_tensor(name.removeprefix(SECOND_PREFIX)) for name, _ in layout]
                specs.append(
                    Bucket.of(layout, torch.cat([each.reshape(-1).view(torch.uint8) for each in tensors])).spec
                )
    return Weights.of_full(specs)

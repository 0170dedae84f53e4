"""The state folder. docs/operations.md describes its format; a change that breaks it needs a new number."""

import asyncio
import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, get_args

import filelock
from pydantic import TypeAdapter

from rlserve import files
from rlserve.errors import ConfigError, GoneError, RLServeError, StorageError
from rlserve.lora.formats import WEIGHTS_NAME, read_adapter, write_peft
from rlserve.protocol.messages import INT64, Version
from rlserve.protocol.replies import Mode
from rlserve.serving.publisher.full_folder import FullFolders
from rlserve.serving.publisher.model_record import ModelRecord
from rlserve.serving.publisher.versions import AdapterIndex
from rlserve.serving.rpc import log
from rlserve.weights.value import Bucket, Weights, WholeTensors

FORMAT = 3
_MODEL = TypeAdapter(ModelRecord)
_ENTRY = TypeAdapter(AdapterIndex)
_INDEX = "index.json"
_REMOVED_INDEX = "removed.json"  # the index under this name says that the adapter was removed while the disk was full


class Store:
    """Weights are written first, and become part of the state when the name's index is renamed into place."""

    def __init__(
        self, root: Path, wait: float = 0, full_folders: FullFolders | None = None, temporary: bool = False
    ) -> None:
        """The weights in a `temporary` folder needn't survive a power cut, so they aren't flushed."""
        self.root = root
        self._temporary = temporary
        self._service_unsaved = False
        self._full_folders = full_folders
        self.changing = asyncio.Lock()  # whoever changes the folder holds it
        self._spare = root / "adapters" / ".spare"
        self._staged = root / "adapters" / ".full.partial"
        self._lock = filelock.FileLock(root / "lock", thread_local=False)
        try:
            files.make_folder(root)
            self._lock.acquire(timeout=wait)
        except filelock.Timeout:
            raise ConfigError(f"another rlserve is using the state folder {root}", "state_dir") from None
        except OSError as error:
            raise ConfigError(f"can't use {root} as the state folder: {error.strerror}", "state_dir") from None
        try:
            self.service: dict[str, Any] = self._open()
        except BaseException:
            self.close()
            raise

    def _open(self) -> dict[str, Any]:
        marker = self.root / "rlserve.json"
        if not marker.exists():
            # Recovery deletes what it doesn't know, so it must never be pointed at somebody's own files.
            if any(each != self._staged for each in (self.root / "adapters").glob("*")):
                raise ConfigError(f"{self.root} has an adapters folder but no rlserve.json", "state_dir")
            self.service = {"format": FORMAT}
            self.write_service()
            return self.service
        with _reading(marker):
            service = dict(json.loads(marker.read_bytes()))
        if service.get("format") not in range(1, FORMAT + 1):
            raise ConfigError(f"{self.root} has format {service.get('format')}; this rlserve reads up to {FORMAT}")
        return service | {"format": FORMAT}  # older formats only lack things; the first replica brings the model

    def close(self) -> None:
        self._lock.release()

    def destroy(self) -> None:
        files.remove(self.root)

    def folder(self, version: Version) -> Path:
        return self.root / "adapters" / version.name / f"v{version.version}"

    def recover(self) -> list[AdapterIndex]:
        """Reads every index, and deletes what an interrupted publish or sweep left."""
        entries = []
        for pattern in ("rlserve.partial", ".rlserve.json.partial", "adapters/.*.partial", "adapters/*/*.partial"):
            for path in list(self.root.glob(pattern)):
                files.remove(path)
        for folder in sorted(path for path in (self.root / "adapters").glob("*") if path.is_dir()):
            index = folder / _INDEX
            entry = self._read_entry(folder)
            if entry.last:
                entries.append(entry)
            held = {self.folder(version) for version in (*entry.kept, *entry.retired)}
            strays = set(folder.glob("v[0-9]*")) - held
            for path in strays:
                if path.name[1:].isdigit() and int(path.name[1:]) > entry.last + 1:
                    raise StorageError(f"{index} is missing or older than {path}; restore it, or move {folder} away")
            for path in strays:
                files.remove(path)
        return entries

    def _read_entry(self, folder: Path) -> AdapterIndex:
        index = next((path for path in (folder / _INDEX, folder / _REMOVED_INDEX) if path.exists()), None)
        if index is None:
            return AdapterIndex(folder.name)
        with _reading(index):
            entry = _ENTRY.validate_json(index.read_bytes())
            if {entry.name, *(each.name for each in (*entry.kept, *entry.retired))} != {folder.name}:
                raise ValueError(f"it belongs to the adapter {entry.name!r}")
        if index.name == _REMOVED_INDEX:
            entry = entry.removed()
        return replace(
            entry, retired=tuple(each for each in entry.retired if self.folder(each).exists() or not each.durable)
        )

    @property
    def full_folders(self) -> FullFolders:
        assert self._full_folders is not None
        return self._full_folders

    def stage(self, whole: WholeTensors) -> None:
        """Writes full weights ahead of their `commit`, which then only renames them. One version at a time."""
        self.unstage()
        with _writing(self._staged.parent):
            files.make_folder(self._staged.parent)
            self.full_folders.write(whole, self._staged)
            if not self._temporary:
                files.flush_tree(self._staged)

    def unstage(self) -> None:
        files.remove(self._staged)

    def commit(self, entry: AdapterIndex, weights: Weights | None = None) -> None:
        """Stores a name's entry, and `weights` as its newest version. A failure changes nothing.

        The weights are flushed before the index that names them and retires the older ones.
        """
        try:
            if weights is not None:
                self.save_service()
                self._write_weights(entry.kept[-1], weights)
            self._write_entry(entry)
        except StorageError:
            if weights is not None:
                self.delete(entry.kept[-1])
            raise
        # Only now: the number of a publish that failed, and so its folder, is used again.
        if weights and weights.whole and weights.full and entry.kept[-1].durable:
            self.full_folders.note_written(weights.whole, self.folder(entry.kept[-1]))

    def _write_weights(self, version: Version, weights: Weights) -> None:
        folder = self.folder(version)
        with _writing(folder):
            files.make_folder(folder.parent)
            if weights.whole is None or not weights.whole.full:
                with files.replacing(folder, durable=not self._temporary) as partial:
                    partial.mkdir()
                    with contextlib.suppress(OSError):  # there is none yet
                        self._spare.rename(partial / WEIGHTS_NAME)
                    write_peft(weights, partial, over_spare=(partial / WEIGHTS_NAME).is_file())
            elif version.durable:
                if not self._staged.exists():  # it looked like a repeat, until another publish came between
                    self.stage(weights.whole)
                self._staged.rename(folder)
                files.flush(folder.parent)

    def _write_entry(self, entry: AdapterIndex) -> None:
        """The commit. It is flushed before any reply, so that not even a power cut lets a number be used twice."""
        folder = self.root / "adapters" / entry.name
        try:
            self._replace(folder / _INDEX, _ENTRY.dump_python(entry))
        except StorageError:
            if entry.kept:
                raise
            # Removing is how a user makes room, so it must need none: a rename doesn't.
            with _writing(folder / _INDEX):
                (folder / _INDEX).replace(folder / _REMOVED_INDEX)
                files.flush(folder)
        else:
            files.remove(folder / _REMOVED_INDEX)

    def read_mode(self) -> Mode:
        stored = [mode for mode in get_args(Mode) if (self.root / f"mode.{mode}").exists()]
        mode: Mode = stored[0] if stored else self.service.get("mode", "awake")
        return mode

    def write_mode(self, mode: Mode) -> None:
        """The mode is the name of an empty file, so that changing it needs no room on the disk."""
        current = self.root / f"mode.{self.read_mode()}"
        with _writing(current):
            current.touch()
            current.replace(self.root / f"mode.{mode}")

    def read_model(self) -> ModelRecord | None:
        with _reading(self.root / "rlserve.json"):
            return _MODEL.validate_python(self.service["model"]) if "model" in self.service else None

    def write_model(self, record: ModelRecord) -> None:
        self.write_service(model=asdict(record))

    def write_service(self, **changes: Any) -> None:
        """On a full disk the changes wait in memory, since the service must start for a user to remove anything."""
        self.service |= changes
        self._service_unsaved = True
        try:
            self.save_service()
        except StorageError as error:
            log.warning(f"{error.message.partition('. Nothing')[0]}. No version can be published until there is room")

    def save_service(self) -> None:
        """Writes changes that are waiting. No version may be stored before the record of its model is."""
        if self._service_unsaved:
            self._replace(self.root / "rlserve.json", self.service)
            self._service_unsaved = False

    def make_spare(self, nbytes: int) -> None:
        """A file for the next weights. Finding its blocks and its pages in the cache takes longer than the write."""
        chunk = bytearray(1 << 20)
        with contextlib.suppress(OSError), files.replacing(self._spare) as partial, partial.open("w+b", 0) as file:
            file.truncate(nbytes)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, nbytes)
            while file.readinto(chunk):
                pass

    def read(self, version: Version) -> Weights:
        """Full weights come without their buffers, which `read_buckets` gives."""
        with self._checking(version) as folder:
            if version.full:
                weights = Weights(whole=self.full_folders.describe(folder))
            else:
                weights = read_adapter(folder, max_bytes=INT64)
            if weights.digest != version.digest:
                raise StorageError(f"its digest is {weights.digest}, not {version.digest}")
            return weights

    def read_buckets(self, version: Version) -> Iterator[Bucket]:
        whole = self.read(version).whole
        assert whole is not None
        with self._checking(version) as folder:
            yield from self.full_folders.buckets(folder) if version.full else whole.buckets()

    @contextlib.contextmanager
    def _checking(self, version: Version) -> Iterator[Path]:
        label = f"version {version.version} of {version.name}"
        if not version.durable:
            raise GoneError(f"{label} is gone: it had durable=False, and the publisher has restarted since", "version")
        try:
            yield self.folder(version)
        except RLServeError as error:
            raise StorageError(f"{label} is damaged in {self.folder(version)}: {error.message}") from None

    def delete(self, *versions: Version) -> None:
        for version in versions:
            files.remove(self.folder(version))

    def _replace(self, path: Path, content: dict[str, Any]) -> None:
        data = json.dumps(content, indent=1).encode()
        with _writing(path):
            try:
                files.write_file(path, data, durable=True)
            except OSError:
                files.remove(self._spare)  # on a full disk, this gives back the room of a whole adapter
                files.write_file(path, data, durable=True)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"can't write {path}: {error.strerror or error}. Nothing has changed") from None


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError, ValueError) as error:
        raise StorageError(f"{path} is damaged ({str(error).splitlines()[0]}); restore it from a copy") from None

"""The state folder: the service's record, each name's index, and a folder with each version's weights.

A version's folder has one of two formats: a PEFT folder for an adapter, or a diffusers folder for full weights.
docs/reference/formats.md describes them all. A change that breaks any of it needs a new `FORMAT`.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

import filelock
from pydantic import TypeAdapter

from rlserve import files
from rlserve.diffusion.loading.identity import ModelIdentity
from rlserve.errors import ConfigError, GoneError, RLServeError, StorageError
from rlserve.lora.formats import read_adapter, write_peft
from rlserve.protocol.messages import INT64, Version
from rlserve.protocol.replies import Mode
from rlserve.serving.publisher.full_folders import DELTAS, DiffusersFolders, FolderFile
from rlserve.serving.publisher.versions import AdapterIndex
from rlserve.serving.rpc import log
from rlserve.weights.value import Bucket, Weights

FORMAT = 4
_ENTRY = TypeAdapter(AdapterIndex)
_INDEX = "index.json"
_REMOVED_INDEX = "removed.json"  # an index is renamed to this if its adapter is removed while the disk is full


class Store:
    """Weights are written first, and become part of the state when the name's index is renamed into place."""

    def __init__(
        self, root: Path, wait: float = 0, diffusers: DiffusersFolders | None = None, temporary: bool = False
    ) -> None:
        """The weights in a `temporary` folder needn't survive a power cut, so they aren't flushed."""
        self.root = root
        self.model: ModelRecord | None = None  # `recover` reads it
        self.changing = asyncio.Lock()  # whoever changes the folder holds it
        self.list_files = functools.lru_cache(8)(self._list_files)  # a download asks again for each piece
        self._diffusers = diffusers
        self._temporary = temporary
        self._service_unsaved = False
        self._staged = root / "adapters" / ".full.partial"
        self._staged_digest: str | None = None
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
        return service | {"format": FORMAT}  # an older format only lacks fields

    def close(self) -> None:
        self._lock.release()

    def end_service(self) -> None:
        """Removes a temporary folder. In any other, it records that the next publisher belongs to a new start."""
        if self._temporary:
            files.remove(self.root)
        else:
            self.write_service(session=None)

    def recover(self) -> list[AdapterIndex]:
        """Reads the model's record and every index, and deletes what an interrupted publish or sweep left."""
        with _reading(self.root / "rlserve.json"):
            if "model" in self.service:
                self.model = TypeAdapter(ModelRecord).validate_python(self.service["model"])
        entries = []
        for pattern in ("rlserve.partial", ".rlserve.json.partial", "adapters/.*.partial", "adapters/*/*.partial"):
            for path in list(self.root.glob(pattern)):
                files.remove(path)
        files.remove(self.root / "adapters" / ".spare")  # earlier formats kept an empty file here
        for folder in sorted(path for path in (self.root / "adapters").glob("*") if path.is_dir()):
            index = folder / _INDEX
            entry = self._read_entry(folder)
            if entry.last:
                entries.append(entry)
            held = {self.folder(version) for version in entry.held}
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
            if {entry.name, *(each.name for each in entry.held)} != {folder.name}:
                raise ValueError(f"it belongs to the adapter {entry.name!r}")
        if index.name == _REMOVED_INDEX:
            entry = entry.removed()
        return replace(
            entry, retired=tuple(each for each in entry.retired if self.folder(each).exists() or not each.durable)
        )

    # Versions.

    def folder(self, version: Version) -> Path:
        return self.root / "adapters" / version.name / f"v{version.version}"

    @property
    def _full(self) -> DiffusersFolders:
        assert self._diffusers is not None
        return self._diffusers

    def stage(self, weights: Weights) -> None:
        """Writes one version of full weights ahead of its `commit`, which then only renames it."""
        self.unstage()
        with _writing(self._staged.parent):
            files.make_folder(self._staged.parent)
            self._full.write(weights, self._staged)
            if not self._temporary:
                files.flush_tree(self._staged)
        self._staged_digest = weights.digest

    def unstage(self) -> None:
        self._staged_digest = None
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
        # Not before the commit: the number of a publish that failed, and so its folder, is used again.
        if weights is not None and weights.full and entry.kept[-1].durable:
            self._full.note_committed(weights, self.folder(entry.kept[-1]))

    def _write_weights(self, version: Version, weights: Weights) -> None:
        folder = self.folder(version)
        with _writing(folder):
            files.make_folder(folder.parent)
            if not version.durable:
                return
            if version.digest == self._staged_digest:
                self._staged.rename(folder)
                files.flush(folder.parent)
            else:
                with files.replacing(folder, durable=not self._temporary) as partial:
                    (self._full.write if weights.full else write_peft)(weights, partial)

    def _write_entry(self, entry: AdapterIndex) -> None:
        """The commit. It is flushed before any reply, so that not even a power cut lets a number be used twice."""
        folder = self.root / "adapters" / entry.name
        try:
            self._replace(folder / _INDEX, _ENTRY.dump_python(entry))
        except StorageError:
            if entry.kept:
                raise
            # A user makes room by removing an adapter, so a removal must work on a full disk. A rename does.
            with _writing(folder / _INDEX):
                (folder / _INDEX).replace(folder / _REMOVED_INDEX)
                files.flush(folder)
        else:
            files.remove(folder / _REMOVED_INDEX)

    def read(self, version: Version) -> Weights:
        """Checks the digest. The whole tensors may come without their buffers, which `read_buckets` gives."""
        with self._checking(version) as folder:
            weights = self._full.read(folder) if version.full else read_adapter(folder, max_bytes=INT64)
            if weights.digest != version.digest:
                raise StorageError(f"its digest is {weights.digest}, not {version.digest}")
            return weights

    def read_buckets(self, version: Version, weights: Weights) -> Iterator[Bucket]:
        """`weights` are what `read` gave."""
        with self._checking(version) as folder:
            if weights.whole:
                yield from self._full.buckets(folder) if version.full else weights.whole.buckets()

    @contextlib.contextmanager
    def _checking(self, version: Version) -> Iterator[Path]:
        label = f"version {version.version} of {version.name}"
        if not version.durable:
            raise GoneError(f"{label} is gone: it had durable=False, and the publisher has restarted since", "version")
        try:
            yield self.folder(version)
        except RLServeError as error:
            raise StorageError(f"{label} is damaged in {self.folder(version)}: {error.message}") from None

    def _list_files(self, folder: Path) -> dict[str, StoredFile | FolderFile]:
        """What a download of the version gets. A shard that is stored as deltas is built when it is read."""
        paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
        stored = {name: StoredFile(path, path.stat().st_size) for name, path in paths.items()}
        if not (folder / DELTAS).is_dir():
            return {**stored}
        plain = {name: file for name, file in stored.items() if not name.startswith(f"{DELTAS}/")}
        return {**self._full.built_shards(folder), **plain}

    def delete(self, *versions: Version) -> None:
        for version in versions:
            files.remove(self.folder(version))

    # The service's own records.

    def read_mode(self) -> Mode:
        stored = [mode for mode in get_args(Mode) if (self.root / f"mode.{mode}").exists()]
        return stored[0] if stored else self.service.get("mode", "awake")

    def write_mode(self, mode: Mode) -> None:
        """The mode is the name of an empty file, so that changing it needs no room on the disk."""
        current = self.root / f"mode.{self.read_mode()}"
        with _writing(current):
            current.touch()
            current.replace(self.root / f"mode.{mode}")

    def record_model(self, identity: ModelIdentity, may_change: bool) -> None:
        """Raises if a worker with this model must not serve."""
        record = accept_model(self.model, ModelRecord(identity, self.service["deployment"]), may_change)
        if record != self.model:
            self.write_service(model=asdict(record))
            self.model = record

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

    def _replace(self, path: Path, content: dict[str, Any]) -> None:
        with _writing(path):
            files.write_file(path, json.dumps(content, indent=1).encode(), durable=True)


@dataclass(frozen=True)
class ModelRecord:
    """The model that the service and its state folder belong to. A replica with another one is refused."""

    identity: ModelIdentity
    deployment: str  # the start of the application in which it was recorded


def accept_model(recorded: ModelRecord | None, offered: ModelRecord, may_change: bool) -> ModelRecord:
    """The record once a starting replica has offered its model. Raises if that replica must not serve."""
    if recorded is None:
        return offered
    before = recorded.identity
    now = offered.identity
    if recorded.deployment == offered.deployment:
        if (before.weights, before.configs) != (now.weights, now.configs):
            raise ConfigError(
                f"this replica has {now}, and the service runs {before}. "
                "Give every node the same files, or start the service again",
                "model",
            )
        return recorded
    if before.weights != now.weights and not may_change:
        raise ConfigError(
            f"the state folder holds adapters for {before}, and this is {now}. Serve that model (see the settings "
            "revision and variant), choose another state_dir, or set allow_other_model to use them with this one",
            "state_dir",
        )
    return offered


class StoredFile(NamedTuple):
    """A file of a version's folder on the disk."""

    path: Path
    nbytes: int

    def read(self, offset: int, size: int) -> bytes:
        with files.failing_as(StorageError, f"can't read {self.path}"), self.path.open("rb") as file:
            file.seek(offset)
            return file.read(size)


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

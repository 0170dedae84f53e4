"""The state folder: the service's record, each name's index, and a folder with each version's weights.

A version's folder has one of two formats: a PEFT folder for an adapter, or a diffusers folder for full weights.
docs/operations.md describes them all. A change that breaks any of it needs a new `FORMAT`.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

import filelock
import numpy as np
import torch
import xxhash
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from rlserve import files
from rlserve.config import ServeConfig
from rlserve.diffusion.loading.identity import ModelIdentity
from rlserve.diffusion.loading.model_files import ModelFiles
from rlserve.errors import AdapterError, ConfigError, GoneError, RLServeError, StorageError
from rlserve.lora.formats import WEIGHTS_NAME, read_adapter, write_peft
from rlserve.protocol.messages import INT64, DenoiserFiles, ModelInfo, Version
from rlserve.protocol.replies import Mode
from rlserve.serving.publisher.versions import AdapterIndex
from rlserve.serving.rpc import log
from rlserve.weights.keys import SECOND_PREFIX, component
from rlserve.weights.packing import bucket_layouts
from rlserve.weights.tensor_file import file_header
from rlserve.weights.value import Bucket, BucketSpec, Layout, Weights, WholeTensors, layout_bytes

FORMAT = 3
_ENTRY = TypeAdapter(AdapterIndex)
_INDEX = "index.json"
_REMOVED_INDEX = "removed.json"  # an index is renamed to this if its adapter is removed while the disk is full
_MANIFEST_NAME = "buckets.json"
_MANIFEST = TypeAdapter(dict[str, BucketSpec])  # by the path of the bucket's shard
_STEM = "diffusion_pytorch_model"
_INTEGERS = f"{_STEM}-integers.safetensors"  # few models have any


class Store:
    """Weights are written first, and become part of the state when the name's index is renamed into place."""

    def __init__(
        self, root: Path, wait: float = 0, diffusers: DiffusersFolders | None = None, temporary: bool = False
    ) -> None:
        """The weights in a `temporary` folder needn't survive a power cut, so they aren't flushed."""
        self.root = root
        self.model: ModelRecord | None = None  # `recover` reads it
        self.changing = asyncio.Lock()  # whoever changes the folder holds it
        self.peft = PeftFolders(root / "adapters" / ".spare")
        self.list_files = functools.lru_cache(8)(_list_files)  # a download asks again for each piece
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

    def _format(self, of: Version | Weights) -> PeftFolders | DiffusersFolders:
        folders = self._diffusers if of.full else self.peft
        assert folders is not None
        return folders

    def stage(self, weights: Weights) -> None:
        """Writes weights ahead of their `commit`, which then only renames them. It takes one version at a time."""
        self.unstage()
        with _writing(self._staged.parent):
            files.make_folder(self._staged.parent)
            self._format(weights).write(weights, self._staged)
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
        if weights is not None and entry.kept[-1].durable:
            self._format(weights).note_committed(weights, self.folder(entry.kept[-1]))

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
                    self._format(version).write(weights, partial)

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
            weights = self._format(version).read(folder)
            if weights.digest != version.digest:
                raise StorageError(f"its digest is {weights.digest}, not {version.digest}")
            return weights

    def read_buckets(self, version: Version, weights: Weights) -> Iterator[Bucket]:
        """`weights` are what `read` gave."""
        with self._checking(version) as folder:
            yield from self._format(version).buckets(folder, weights)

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

    # The service's own records.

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
        data = json.dumps(content, indent=1).encode()
        with _writing(path):
            try:
                files.write_file(path, data, durable=True)
            except OSError:
                files.remove(self.peft.spare)  # on a full disk, this gives back the room of one adapter
                files.write_file(path, data, durable=True)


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


class PeftFolders:
    """An adapter as PEFT saves it.

    Finding a new file's blocks and its pages in the cache takes longer than writing it. So the weights go into a spare
    file that was made ahead, with the size of the last adapter.
    """

    def __init__(self, spare: Path) -> None:
        self.spare_wanted = 0  # the bytes of the spare file to make next
        self.spare = spare

    def write(self, weights: Weights, folder: Path) -> None:
        folder.mkdir()
        with contextlib.suppress(OSError):  # there is no spare file yet
            self.spare.rename(folder / WEIGHTS_NAME)
        write_peft(weights, folder, over_spare=(folder / WEIGHTS_NAME).is_file())

    def note_committed(self, weights: Weights, folder: Path) -> None:
        self.spare_wanted = weights.nbytes

    def read(self, folder: Path) -> Weights:
        return read_adapter(folder, max_bytes=INT64)

    def buckets(self, folder: Path, weights: Weights) -> Iterator[Bucket]:
        return weights.whole.buckets() if weights.whole else iter(())

    def make_spare(self, nbytes: int) -> None:
        self.spare_wanted = 0
        chunk = bytearray(1 << 20)
        with contextlib.suppress(OSError), files.replacing(self.spare) as partial, partial.open("w+b", 0) as file:
            file.truncate(nbytes)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, nbytes)
            while file.readinto(chunk):
                pass


class DiffusersFolders:
    """Full weights as diffusers saves them: a subfolder for each denoiser, with a shard for each bucket."""

    def __init__(self, config: ServeConfig, model_info: ModelInfo) -> None:
        self._config = config
        self._table = model_info.table.tensors
        self._denoisers = model_info.denoisers
        # The shards that this process has written or checked. No other is linked to, so a new publish mends damage.
        self._sound: dict[str, Path] = {}
        self._frozen_shard = functools.lru_cache(1)(self._read_frozen_shard)  # a download reads one in pieces
        self.checkpoint_at_start: str | None = None  # its signature; frozen tensors are read only while it matches

    def write(self, weights: Weights, folder: Path) -> None:
        """A shard that an earlier version has is a hard link to it, where the file system has those."""
        assert weights.whole is not None
        for path, file in self.files(weights.whole).items():
            target = folder / path
            target.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(KeyError, OSError):
                os.link(self._sound[file.key], target)
                continue
            with target.open("wb") as opened:
                opened.write(file.head)
                opened.write(file.body().data)

    def note_committed(self, weights: Weights, folder: Path) -> None:
        assert weights.whole is not None
        self._sound = {key: path for key, path in self._sound.copy().items() if path.exists()}
        self._sound |= {file.key: folder / path for path, file in self.files(weights.whole).items() if file.key}

    def read(self, folder: Path) -> Weights:
        """Reads only the list of buckets."""
        return Weights.of_full(_manifest(folder).values())

    def buckets(self, folder: Path, weights: Weights) -> Iterator[Bucket]:
        """Reads one at a time, and checks its digest."""
        for path, spec in _manifest(folder).items():
            self._sound.pop(spec.digest, None)
            head = _header(spec.layout)
            try:
                with (folder / path).open("rb") as file:
                    same_head = file.read(len(head)) == head
                    bucket = Bucket.of(spec.layout, torch.from_numpy(np.fromfile(file, np.uint8)))
            except OSError as error:
                raise StorageError(f"can't read {path}: {error.strerror}") from None
            if not same_head or bucket.spec.digest != spec.digest:
                raise StorageError(f"{path} has changed since it was written")
            self._sound[spec.digest] = folder / path
            yield bucket

    def files(self, whole: WholeTensors) -> dict[str, FolderFile]:
        """What the folder holds, by path. Frozen tensors come from the checkpoint, when their file is read."""
        found: dict[str, FolderFile] = {}
        manifest = {}
        frozen = bucket_layouts(
            (name, each.dtype, each.shape) for name, each in self._table.tensors.items() if name not in whole.shapes
        )
        if frozen and self._config.lora_backend == "distill":
            raise AdapterError(
                "with lora_backend distill, frozen tensors differ from the checkpoint's, so they can't be stored: "
                "publish them too",
                "frozen",
            )
        # A frozen shard's digest is that of its layout, since the checkpoint doesn't change.
        shards = [*whole.specs, *(BucketSpec(xxhash.xxh3_128_hexdigest(repr(each).encode()), each) for each in frozen)]
        for denoiser in self._denoisers:
            prefix = component(f"{denoiser.name}.")
            own = [shard for shard in shards if component(shard.layout[0][0]) == prefix]
            weight_map: dict[str, str] = {}
            for number, shard in enumerate(own, start=1):
                file = f"{_STEM}-{number:05}-of-{len(own):05}.safetensors"
                weight_map |= {name.removeprefix(prefix): file for name, _ in shard.layout}
                body: Callable[[], np.ndarray] = functools.partial(self._frozen_shard, denoiser, shard.layout)
                if shard in whole.specs:
                    manifest[f"{denoiser.name}/{file}"] = shard
                    body = whole.buffers[shard.digest].numpy
                found[f"{denoiser.name}/{file}"] = FolderFile(_header(shard.layout), shard.digest, shard.nbytes, body)
            if integers := [name for name in self._table.integers if component(name) == prefix]:
                found[f"{denoiser.name}/{_INTEGERS}"] = FolderFile(save(self._from_checkpoint(denoiser, integers)))
                weight_map |= {name.removeprefix(prefix): _INTEGERS for name in integers}
            size = sum(shard.nbytes for shard in own)
            index = json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=1).encode()
            found[f"{denoiser.name}/{_STEM}.safetensors.index.json"] = FolderFile(index)
            found[f"{denoiser.name}/config.json"] = FolderFile(denoiser.config)
        found[_MANIFEST_NAME] = FolderFile(_MANIFEST.dump_json(manifest))
        return found

    def checkpoint_signature(self) -> str | None:
        """It changes when the weights in the model's folder are replaced. A Hub model has none: its commit is fixed."""
        model = Path(self._config.model)
        if not model.is_dir():
            return None
        paths = sorted(path for each in self._denoisers for path in (model / each.subfolder).glob("*.safetensors"))
        return xxhash.xxh3_128_hexdigest(
            repr([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]).encode()
        )

    def _read_frozen_shard(self, denoiser: DenoiserFiles, layout: Layout) -> np.ndarray:
        buffer = torch.empty(layout_bytes(layout), dtype=torch.uint8)
        tensors = self._from_checkpoint(denoiser, [name for name, _ in layout])
        for name, spec in layout:
            spec.view(buffer).copy_(tensors[name.removeprefix(SECOND_PREFIX)])
        return buffer.numpy()

    def _from_checkpoint(self, denoiser: DenoiserFiles, names: list[str]) -> dict[str, torch.Tensor]:
        config = self._config
        if self.checkpoint_signature() != self.checkpoint_at_start:
            raise StorageError(
                f"{config.model} has changed since the service started, so it can't give the frozen tensors: "
                "publish those too, or restart the service"
            )
        wanted = {name.removeprefix(SECOND_PREFIX) for name in names}
        tensors: dict[str, torch.Tensor] = {}
        try:
            for path in ModelFiles(config.model, config.revision, config.variant).weights(denoiser.subfolder)[1]:
                with safe_open(path, "pt") as file:
                    tensors |= {key: file.get_tensor(key) for key in wanted.intersection(file.keys())}
        except SafetensorError as error:
            raise StorageError(f"can't read the frozen tensors from {config.model}: {error}") from None
        if missing := wanted - tensors.keys():
            raise StorageError(
                f"{min(missing)} is frozen, but the files of {config.model} have it under another name: publish it too"
            )
        return tensors


class FolderFile(NamedTuple):
    """A file of a diffusers folder, made from memory: its `head`, followed by the tensors if it is a shard."""

    head: bytes
    key: str = ""  # equal for shards with equal contents
    body_bytes: int = 0
    body: Callable[[], np.ndarray] = lambda: np.empty(0, np.uint8)

    @property
    def nbytes(self) -> int:
        return len(self.head) + self.body_bytes

    def read(self, offset: int, size: int) -> bytes:
        start, stop = (max(0, each - len(self.head)) for each in (offset, offset + size))
        return self.head[offset : offset + size] + self.body()[start:stop].tobytes()


class StoredFile(NamedTuple):
    """A file of a version's folder on the disk."""

    path: Path
    nbytes: int

    def read(self, offset: int, size: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise StorageError(f"can't read {self.path}: {error.strerror}") from None


def _list_files(folder: Path) -> dict[str, StoredFile]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): StoredFile(path, path.stat().st_size) for path in paths}


def _header(layout: Layout) -> bytes:
    return file_header(((name.removeprefix(SECOND_PREFIX), spec) for name, spec in layout), {"format": "pt"})


def _manifest(folder: Path) -> dict[str, BucketSpec]:
    try:
        return _MANIFEST.validate_json((folder / _MANIFEST_NAME).read_bytes())
    except (OSError, ValueError) as error:
        raise StorageError(f"can't read {_MANIFEST_NAME} ({str(error).splitlines()[0]})") from None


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

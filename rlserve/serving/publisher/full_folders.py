"""The folder of a version of full weights. docs/reference/formats.md describes it."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from rlserve.config import ServeConfig
from rlserve.diffusion.loading.model_files import ModelFiles
from rlserve.errors import AdapterError, StorageError
from rlserve.files import failing_as
from rlserve.protocol.messages import DenoiserFiles, ModelInfo
from rlserve.weights.keys import SECOND_PREFIX, component
from rlserve.weights.packing import bucket_layouts
from rlserve.weights.tensor_file import file_header
from rlserve.weights.value import Bucket, BucketSpec, Layout, Weights, WholeTensors, layout_bytes

DELTAS = "deltas"  # the subfolder with the chains of the shards that aren't stored whole
_MANIFEST_NAME = "buckets.json"
_MANIFEST = TypeAdapter(dict[str, BucketSpec])  # by the path of the bucket's shard
_STEM = "diffusion_pytorch_model"
_INTEGERS = f"{_STEM}-integers.safetensors"  # few models have any


class DiffusersFolders:
    """Full weights as diffusers saves them: a subfolder for each denoiser, with a shard for each bucket.

    A bucket that is a delta has no shard, so that diffusers can't load older values in its place. It has its chain in
    `DELTAS`: the shard that it starts from as DIGEST.whole, and each delta as BASE-DIGEST.delta.
    """

    def __init__(self, config: ServeConfig, model_info: ModelInfo) -> None:
        self._config = config
        self._table = model_info.table.tensors
        self._denoisers = model_info.denoisers
        # The files that this process has written or checked. No other is linked to, so a new publish mends damage.
        self._sound: dict[str, Path] = {}
        self._frozen_shard = functools.lru_cache(1)(self._read_frozen_shard)  # a download reads one in pieces
        self._built_shard = functools.lru_cache(1)(_read_bucket)
        self._last_built: dict[str, np.ndarray] = {}
        self.checkpoint_at_start: str | None = None  # its signature; frozen tensors are read only while it matches

    def write(self, weights: Weights, folder: Path) -> None:
        """A shard or delta that an earlier version has is a hard link to it, where the file system has those."""
        for path, file in self._stored_files(weights).items():
            target = folder / path
            target.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(KeyError, OSError):
                os.link(self._sound[file.key], target)
                continue
            with target.open("wb") as opened:
                opened.write(file.head)
                opened.write(file.body().data)

    def note_committed(self, weights: Weights, folder: Path) -> None:
        self._sound = {key: path for key, path in self._sound.copy().items() if path.exists()}
        self._sound |= {file.key: folder / path for path, file in self._stored_files(weights).items() if file.key}

    def read(self, folder: Path) -> Weights:
        """Reads only the list of buckets."""
        return Weights.of_full(_manifest(folder).values())

    def buckets(self, folder: Path) -> Iterator[Bucket]:
        """Reads one at a time, and checks its digest."""
        for shard, (spec, paths) in _stored_buckets(folder).items():
            try:
                bucket = _read_bucket(shard, spec, paths)
            except StorageError:
                self._sound = {}  # the damaged file may be any of a chain's, which other versions share
                raise
            if len(paths) == 1:
                self._sound[spec.digest] = paths[0]
            yield bucket

    def built_shards(self, folder: Path) -> dict[str, FolderFile]:
        """Each bucket's shard, as it would be if it were stored whole."""

        def built(shard: str, spec: BucketSpec, paths: tuple[Path, ...]) -> FolderFile:
            head = _header(spec.layout)
            return FolderFile(head, "", spec.nbytes, lambda: self._built_shard(shard, spec, paths).data.numpy())

        return {shard: built(shard, *stored) for shard, stored in _stored_buckets(folder).items()}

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
                    body = functools.partial(self._buffer, whole.held[shard.digest])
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

    def _stored_files(self, weights: Weights) -> dict[str, FolderFile]:
        assert weights.whole is not None
        chained = {each.spec.digest: each.chain for each in weights.whole.buckets() if each.base}
        found = {path: file for path, file in self.files(weights.whole).items() if file.key not in chained}
        for bucket in (bucket for chain in chained.values() for bucket in chain):
            key = f"{bucket.base.spec.digest}-{bucket.spec.digest}" if bucket.base else bucket.spec.digest
            head, suffix = (b"", "delta") if bucket.base else (_header(bucket.spec.layout), "whole")
            found[f"{DELTAS}/{key}.{suffix}"] = FolderFile(head, key, bucket.data.nbytes, bucket.data.numpy)
        return found

    def _buffer(self, bucket: Bucket) -> np.ndarray:
        """Keeps the last bucket that it has built from deltas, since a download reads one in pieces."""
        if bucket.base is None:
            return bucket.data.numpy()
        if (built := self._last_built.get(bucket.spec.digest)) is None:
            self._last_built = {bucket.spec.digest: (built := bucket.buffer.numpy())}
        return built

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


def _stored_buckets(folder: Path) -> dict[str, tuple[BucketSpec, tuple[Path, ...]]]:
    """By the name of its shard, each bucket with its files: that shard, or else its chain in order."""
    by_result = {path.stem.rpartition("-")[2]: path for path in folder.glob(f"{DELTAS}/*")}

    def chain(digest: str, otherwise: Path) -> tuple[Path, ...]:
        path = by_result.pop(digest, otherwise)
        return (*chain(path.stem.partition("-")[0], otherwise), path) if path.suffix == ".delta" else (path,)

    return {shard: (spec, chain(spec.digest, folder / shard)) for shard, spec in _manifest(folder).items()}


def _read_bucket(shard: str, spec: BucketSpec, paths: tuple[Path, ...]) -> Bucket:
    """Reads a shard, or builds it from its chain, and checks its digest."""
    head, chain = _header(spec.layout), paths[1:]
    with failing_as(StorageError, f"can't read {shard}"):
        with paths[0].open("rb") as file:
            same_head = file.read(len(head)) == head
            bucket = Bucket(spec, torch.from_numpy(np.fromfile(file, np.uint8)))
        for each in chain:
            bucket = Bucket(spec, torch.from_numpy(np.fromfile(each, np.uint8)), bucket)
        with contextlib.suppress(AdapterError, IndexError, ValueError):  # a damaged delta may not fit at all
            if same_head and (bucket := Bucket.of(spec.layout, bucket.buffer)).spec == spec:
                return bucket
    raise StorageError(f"{shard}{', or a delta of it,' if chain else ''} has changed since it was written")


def _header(layout: Layout) -> bytes:
    return file_header(((name.removeprefix(SECOND_PREFIX), spec) for name, spec in layout), {"format": "pt"})


def _manifest(folder: Path) -> dict[str, BucketSpec]:
    try:
        return _MANIFEST.validate_json((folder / _MANIFEST_NAME).read_bytes())
    except (OSError, ValueError) as error:
        raise StorageError(f"can't read {_MANIFEST_NAME} ({str(error).splitlines()[0]})") from None

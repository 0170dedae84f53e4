"""Full weights as a folder that diffusers opens: a subfolder for each denoiser, and a shard for each bucket."""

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
from rlserve.protocol.messages import DenoiserFiles, ModelInfo
from rlserve.weights.keys import SECOND_PREFIX, component
from rlserve.weights.packing import bucket_layouts
from rlserve.weights.tensor_file import file_header
from rlserve.weights.value import Bucket, BucketSpec, Layout, WholeTensors, layout_bytes

MANIFEST = "buckets.json"
_MANIFEST = TypeAdapter(dict[str, BucketSpec])  # by the path of its shard
_STEM = "diffusion_pytorch_model"
_INTEGERS = f"{_STEM}-integers.safetensors"  # few models have any


class FolderFile(NamedTuple):
    """A file is its `head`, followed by the tensors of a shard."""

    head: bytes
    nbytes: int
    key: str | None = None  # equal for shards with equal contents
    body: Callable[[], np.ndarray] = lambda: np.empty(0, np.uint8)

    def read(self, offset: int, size: int) -> bytes:
        start, stop = (max(0, each - len(self.head)) for each in (offset, offset + size))
        return self.head[offset : offset + size] + self.body()[start:stop].tobytes()


class FullFolders:
    def __init__(self, config: ServeConfig, model_info: ModelInfo) -> None:
        self._config = config
        self._table = model_info.table.tensors
        self._denoisers = model_info.denoisers
        # Only shards that this process has written or checked are linked to, so that a new publish mends damage.
        self._sound: dict[str, Path] = {}
        self._frozen_shard = functools.lru_cache(1)(self._read_frozen_shard)  # a download reads one in pieces
        self.checkpoint_at_start: str | None = None  # `checkpoint_signature` when the service started

    def files(self, whole: WholeTensors) -> dict[str, FolderFile]:
        """What the folder holds, by path. Frozen tensors come from the checkpoint, when their file is read."""
        files: dict[str, FolderFile] = {}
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
        shards: list[BucketSpec | Layout] = [*whole.specs, *frozen]
        for denoiser in self._denoisers:
            prefix = component(f"{denoiser.name}.")
            own = [shard for shard in shards if component(_layout(shard)[0][0]) == prefix]
            weight_map: dict[str, str] = {}
            for number, shard in enumerate(own, start=1):
                file = f"{_STEM}-{number:05}-of-{len(own):05}.safetensors"
                weight_map |= {name.removeprefix(prefix): file for name, _ in _layout(shard)}
                if isinstance(shard, BucketSpec):
                    manifest[f"{denoiser.name}/{file}"] = shard
                    key, body = shard.digest, whole.buffers[shard.digest].numpy
                    files[f"{denoiser.name}/{file}"] = _shard(shard.layout, key, body)
                else:
                    key = xxhash.xxh3_128_hexdigest(repr(shard).encode())
                    files[f"{denoiser.name}/{file}"] = _shard(
                        shard, key, functools.partial(self._frozen_shard, denoiser, shard)
                    )
            if integers := [name for name in self._table.integers if component(name) == prefix]:
                files[f"{denoiser.name}/{_INTEGERS}"] = _small(save(self._from_checkpoint(denoiser, integers)))
                weight_map |= {name.removeprefix(prefix): _INTEGERS for name in integers}
            size = sum(layout_bytes(_layout(shard)) for shard in own)
            index = json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=1).encode()
            files[f"{denoiser.name}/{_STEM}.safetensors.index.json"] = _small(index)
            files[f"{denoiser.name}/config.json"] = _small(denoiser.config)
        files[MANIFEST] = _small(_MANIFEST.dump_json(manifest))
        return files

    def write(self, whole: WholeTensors, folder: Path) -> None:
        """A shard that an earlier version has is a hard link to it, where the file system has those."""
        for path, file in self.files(whole).items():
            target = folder / path
            target.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(KeyError, OSError):
                os.link(self._sound[file.key or ""], target)
                continue
            with target.open("wb") as opened:
                opened.write(file.head)
                opened.write(file.body().data)

    def note_written(self, whole: WholeTensors, folder: Path) -> None:
        """`folder` has been committed."""
        self._sound = {key: path for key, path in self._sound.copy().items() if path.exists()}
        self._sound |= {file.key: folder / path for path, file in self.files(whole).items() if file.key}

    def describe(self, folder: Path) -> WholeTensors:
        """Without reading a shard."""
        return WholeTensors(tuple(_manifest(folder).values()), full=True)

    def buckets(self, folder: Path) -> Iterator[Bucket]:
        """Reads one at a time, and checks its digest."""
        for path, spec in _manifest(folder).items():
            self._sound.pop(spec.digest, None)
            head = _header(spec.layout)
            try:
                with (folder / path).open("rb") as file:
                    whole_head = file.read(len(head)) == head
                    bucket = Bucket.of(spec.layout, torch.from_numpy(np.fromfile(file, np.uint8)))
            except OSError as error:
                raise StorageError(f"can't read {path}: {error.strerror}") from None
            if not whole_head or bucket.spec.digest != spec.digest:
                raise StorageError(f"{path} has changed since it was written")
            self._sound[spec.digest] = folder / path
            yield bucket

    def checkpoint_signature(self) -> str | None:
        """It changes when a folder's weights are replaced. A Hub model's commit never is."""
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


def _layout(shard: BucketSpec | Layout) -> Layout:
    return shard.layout if isinstance(shard, BucketSpec) else shard


def _small(content: bytes) -> FolderFile:
    return FolderFile(content, len(content))


def _shard(layout: Layout, key: str, body: Callable[[], np.ndarray]) -> FolderFile:
    head = _header(layout)
    return FolderFile(head, len(head) + layout_bytes(layout), key, body)


def _header(layout: Layout) -> bytes:
    return file_header(((name.removeprefix(SECOND_PREFIX), spec) for name, spec in layout), {"format": "pt"})


def _manifest(folder: Path) -> dict[str, BucketSpec]:
    try:
        return _MANIFEST.validate_json((folder / MANIFEST).read_bytes())
    except (OSError, ValueError) as error:
        raise StorageError(f"can't read {MANIFEST} ({str(error).splitlines()[0]})") from None

"""Reading an adapter from wherever it is. Each reader describes its source, plans the buffer, then copies once."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import torch

from rlserve.errors import AdapterError, TooLargeError
from rlserve.lora.adapter import Adapter, listing
from rlserve.lora.live import find_adapter
from rlserve.lora.options import MAX_CONFIG_BYTES, read_config
from rlserve.lora.packing import host_buffer, pack
from rlserve.lora.peft_folder import CONFIG_NAME, WEIGHTS_NAME, peft_files, write_peft
from rlserve.lora.plan import Contents, Plan, plan_adapter
from rlserve.lora.sharded import gather
from rlserve.lora.table import DENOISERS, TEXT_ENCODERS
from rlserve.lora.tensor_file import TensorFile

if TYPE_CHECKING:
    from rlserve.lora.table import LayerTable

__all__ = ["MAX_BYTES", "adapter_files", "peft_files", "read_adapter", "read_path", "read_upload", "write_peft"]

MAX_BYTES = 8 << 30
_DIFFUSERS_NAME = "pytorch_lora_weights.safetensors"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if type(dtype) is torch.dtype
}


def read_adapter(
    source: Any,
    *,
    config: Any = None,
    table: LayerTable | None = None,
    partial: bool = False,
    adapter_name: str | None = None,
    max_bytes: int = MAX_BYTES,
    timeout: float = 300.0,
) -> Adapter:
    """An adapter from a path, a model or pipeline, or a state dict with its `config`. The tensors are copied.

    With a `table`, every layer must bind, and unless `partial` the tensors must cover the config's target_modules.
    Every rank of a sharded model must call this; `timeout` bounds the wait for the others. The digest and
    `check_finite` are left to the caller, who can do them off the trainer's thread.
    """
    if config is not None and not isinstance(source, str | os.PathLike | Mapping):
        raise AdapterError(f"config is for a state dict or a file; a {type(source).__name__} has its own", "config")
    if isinstance(source, str | os.PathLike):
        adapter, uncovered = read_path(source, config, table, adapter_name, max_bytes)
    elif isinstance(source, Mapping):
        contents = Contents("state dict", (), read_config(config, adapter_name), adapter_name=adapter_name)
        adapter, uncovered = _read_tensors(gather(source, timeout), contents, table, max_bytes)
    elif isinstance(source, Adapter):
        _check_size(source.nbytes, max_bytes)
        adapter, uncovered = source, ()
    elif isinstance(source, torch.nn.Module) or any(hasattr(source, name) for name in DENOISERS + TEXT_ENCODERS):
        live = find_adapter(source, adapter_name)
        contents = Contents("model", (), live.config, scales=live.scales)
        adapter, uncovered = _read_tensors(gather(live.tensors, timeout), contents, table, max_bytes)
    else:
        raise AdapterError(f"an adapter is a path, a model, a pipeline or a state dict, not {type(source).__name__}")
    return _checked(adapter, uncovered, table, partial)


def read_upload(
    weights: bytes | IO[bytes],
    config: bytes | None,
    *,
    table: LayerTable | None,
    partial: bool = False,
    max_bytes: int = MAX_BYTES,
) -> Adapter:
    """An adapter from the contents of a safetensors file (bytes, or a seekable file) and of its config."""
    file = io.BytesIO(weights) if isinstance(weights, bytes | bytearray | memoryview) else weights
    tensors = TensorFile(file, "the weights file", max_bytes)
    return _checked(*_read_file(tensors, "upload", config, table, None, max_bytes), table, partial)


def read_path(
    path: str | os.PathLike[str],
    config: Any = None,
    table: LayerTable | None = None,
    adapter_name: str | None = None,
    max_bytes: int = MAX_BYTES,
) -> tuple[Adapter, tuple[str, ...]]:
    """A file's adapter whether or not it binds, and the layers that its config targets in vain."""
    weights, beside = adapter_files(path)
    try:
        with weights.open("rb") as file:
            before = os.fstat(file.fileno())
            if config is None and beside is not None:
                with beside.open("rb") as config_file:
                    config = config_file.read(MAX_CONFIG_BYTES + 1)
            tensors = TensorFile(file, str(weights), max_bytes)
            found = _read_file(tensors, "file", config, table, adapter_name, max_bytes)
            after = os.fstat(file.fileno())
    except OSError as error:
        raise AdapterError(f"can't read {error.filename or weights}: {error.strerror}") from None
    if (before.st_mtime_ns, before.st_size) != (after.st_mtime_ns, after.st_size):
        raise AdapterError(f"{weights} changed while it was being read")
    return found


def adapter_files(path: str | os.PathLike[str]) -> tuple[Path, Path | None]:
    """The weights file, and the config file if it has one: all that reading `path` opens."""
    if not os.fspath(path):
        raise AdapterError("the adapter's path is empty")
    try:
        given = Path(os.path.expanduser(path))
        folder = given if given.is_dir() else given.parent
        if folder != given and not given.is_file():
            raise AdapterError(f"there is no adapter file or folder at {given}; adapters are never downloaded")
        if folder != given and given.suffix.lower() in _PICKLES:
            raise AdapterError(f"{given} is a pickle, which is never loaded: save it as safetensors")
        config = folder / CONFIG_NAME
        weights = _weights_in(folder) if given in (folder, config) else given
        owned = config.is_file() and (weights.name == WEIGHTS_NAME or _files(folder, ".safetensors") == [weights])
    except AdapterError:
        raise
    except (OSError, ValueError) as error:
        raise AdapterError(f"can't read {os.fspath(path)!r:.300}: {getattr(error, 'strerror', error)}") from None
    return weights, config if owned else None


def _files(folder: Path, *suffixes: str) -> list[Path]:
    found = (file for file in folder.iterdir() if file.suffix.lower() in suffixes and not file.name.startswith("."))
    return sorted(file for file in found if file.is_file())


def _weights_in(folder: Path) -> Path:
    for name in (WEIGHTS_NAME, _DIFFUSERS_NAME):
        if (folder / name).is_file():
            return folder / name
    found = _files(folder, ".safetensors")
    if len(found) == 1:
        return found[0]
    if found:
        raise AdapterError(f"{folder} holds {listing(file.name for file in found)}: give the path of one")
    if pickles := _files(folder, *_PICKLES):
        raise AdapterError(f"{pickles[0]} is a pickle, which is never loaded: save it as safetensors")
    raise AdapterError(f"{folder} holds no {WEIGHTS_NAME}, nor any other safetensors file")


def _read_file(
    file: TensorFile, origin: str, config: Any, table: LayerTable | None, adapter_name: str | None, max_bytes: int
) -> tuple[Adapter, tuple[str, ...]]:
    if config is None:
        config = file.metadata.get("lora_adapter_metadata")
    entries = tuple((key, stored.dtype, stored.shape) for key, stored in file.tensors.items())
    alphas = tuple((key, file.number(key)) for key in file.tensors if key.endswith(".alpha"))
    plan = plan_adapter(Contents(origin, entries, read_config(config, adapter_name), alphas, (), adapter_name), table)
    _check_size(plan.nbytes, max_bytes)
    # A trainer uploads one size at every step; a file is read once, and its memory shouldn't be kept.
    buffer = host_buffer(plan.nbytes) if origin == "upload" else torch.from_numpy(np.empty(plan.nbytes, np.uint8))
    file.read(plan, buffer)
    return _planned(buffer, plan)


def _read_tensors(
    tensors: Mapping[str, Any], contents: Contents, table: LayerTable | None, max_bytes: int
) -> tuple[Adapter, tuple[str, ...]]:
    entries: list[tuple[str, str, tuple[int, ...]]] = []
    alphas = []
    for key, tensor in tensors.items():
        if not isinstance(key, str):
            raise AdapterError(f"a state dict's keys are strings, not {key!r:.100}")
        if key.endswith(".alpha"):
            try:
                alphas.append((key, float(tensor)))
            except (TypeError, ValueError, RuntimeError):
                raise AdapterError(f"{key} must be one number") from None
            entries.append((key, "float64", ()))
        elif not isinstance(tensor, torch.Tensor):
            raise AdapterError(f"{key} is a {type(tensor).__name__}, not a tensor")
        elif tensor.is_meta or tensor.layout != torch.strided:
            raise AdapterError(f"{key} is {'on the meta device' if tensor.is_meta else 'sparse'}: it can't be copied")
        else:
            entries.append((key, _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)))
    plan = plan_adapter(contents._replace(entries=tuple(entries), alphas=tuple(alphas)), table)
    _check_size(plan.nbytes, max_bytes)
    return _planned(pack(tensors, plan), plan)


def _planned(buffer: torch.Tensor, plan: Plan) -> tuple[Adapter, tuple[str, ...]]:
    return Adapter(buffer, plan.manifest, notes=plan.notes, format=plan.format), plan.uncovered


def _check_size(nbytes: int, max_bytes: int) -> None:
    if nbytes > max_bytes:
        raise TooLargeError(f"the adapter has {nbytes} bytes, more than the limit of {max_bytes}")


def _checked(adapter: Adapter, uncovered: tuple[str, ...], table: LayerTable | None, partial: bool) -> Adapter:
    if table is not None:
        table.check(adapter)
    if uncovered and not partial:
        raise AdapterError(
            f"the config's target_modules select {len(uncovered)} layers that have no tensors: {listing(uncovered)}. "
            "If the adapter is meant to be partial, pass partial=True"
        )
    return adapter

"""Reading an adapter from wherever it is. Each reader describes its source, plans the buffer, then copies once."""

import io
import math
import os
from collections.abc import Callable, Mapping
from typing import IO, Any

import numpy as np
import torch

from rlserve.errors import AdapterError, TooLargeError
from rlserve.lora.formats import denoisers
from rlserve.lora.formats.buffers import copy_to_buffer, host_buffer
from rlserve.lora.formats.foreign.lokr import as_lora, is_lokr
from rlserve.lora.formats.foreign.stated_alpha import config_in_metadata
from rlserve.lora.formats.foreign.wan_differences import as_branches, has_differences
from rlserve.lora.formats.grouping import DEFAULT_NAME, all_zero_keys
from rlserve.lora.formats.live import find_adapter, trained_tensors
from rlserve.lora.formats.locations import AdapterLocation, locate, stat_signature
from rlserve.lora.formats.manifest import BufferPlan, SourceInfo, plan_adapter
from rlserve.lora.formats.options import MAX_CONFIG_BYTES, adapters_in, read_config
from rlserve.lora.formats.peft_folder import CONFIG_NAME
from rlserve.lora.formats.tensor_file import TensorFile
from rlserve.lora.formats.whole_keys import WholeKeys, check_whole, find_whole_keys
from rlserve.lora.table import DENOISERS, TEXT_ENCODERS, LayerTable, adaptable_layers
from rlserve.weights import packing
from rlserve.weights.models import RANKS_TIMEOUT, gather
from rlserve.weights.value import Adapter, WholeTensors, listing, require_dense

Tensors = Mapping[str, torch.Tensor]
MAX_BYTES = 8 << 30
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
    timeout: float = RANKS_TIMEOUT,
) -> Adapter:
    """An adapter from a path, a model or pipeline, or a state dict with its `config`. The tensors are copied.

    For a pipeline with two denoisers, it may also be {"transformer": ..., "transformer_2": ...} of any of those.
    With a `table`, every layer must bind, and unless `partial` the tensors must cover the config's target_modules.
    `adapter_name` chooses among PEFT's adapters, in a model, a folder, the keys or the config, and must be there.
    Every rank of a sharded model must call this; `timeout` bounds the wait for the others. The digest and
    `check_finite` are left to the caller, who can do them off the trainer's thread.
    """
    if denoisers.is_by_denoiser(source) and all(isinstance(part, torch.nn.Module) for part in source.values()):
        source = torch.nn.ModuleDict(source)
    if config is not None and not isinstance(source, str | os.PathLike | Mapping):
        raise AdapterError(f"config is for a state dict or a file; a {type(source).__name__} has its own", "config")
    if isinstance(source, str | os.PathLike):
        adapter, uncovered = read_path(source, config, table, adapter_name, max_bytes)
    elif denoisers.is_by_denoiser(source):
        configs = config if denoisers.is_by_denoiser(config) else dict.fromkeys(source, config)
        same: dict[str, Any] = {"partial": partial, "adapter_name": adapter_name, "max_bytes": max_bytes}
        parts = {
            name: read_adapter(
                part,
                config=configs.get(name),
                table=table and table.for_denoiser(name),
                timeout=timeout,
                **same,
            )
            for name, part in source.items()
        }
        adapter, uncovered = _combined(parts, max_bytes), ()
    elif isinstance(source, Mapping):
        info = _source_info("state dict", config, adapter_name)
        adapter, uncovered = _read_tensors(gather(source, timeout), info, table, max_bytes)
    elif isinstance(source, Adapter):
        if adapter_name not in (None, DEFAULT_NAME):
            raise AdapterError(f"an Adapter is one adapter, and has no {adapter_name!r} to choose", "adapter_name")
        if source.unnamed and table is not None and table.has_second_denoiser:
            raise denoisers.unnamed_error("Adapter")
        _check_size(source.total_bytes, max_bytes)
        adapter, uncovered = source, ()
    elif isinstance(source, torch.nn.Module) or any(hasattr(source, name) for name in DENOISERS + TEXT_ENCODERS):
        adapter, uncovered = _read_model(source, adapter_name, table, max_bytes, timeout)
    else:
        raise AdapterError(f"an adapter is a path, a model, a pipeline or a state dict, not {type(source).__name__}")
    return _checked(adapter, uncovered, table, partial)


def read_branches(model: Any, adapter_name: str | None = None, timeout: float = RANKS_TIMEOUT) -> Adapter:
    """A model's adapter without any whole tensors, whatever is trained beside it."""
    live = find_adapter(model, adapter_name)
    info = SourceInfo("model", live.config, scales=live.scales)
    return _read_tensors(gather(live.tensors, timeout), info, None, MAX_BYTES)[0]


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
    return _checked(*_read_file(tensors, None, config, table, None, max_bytes), table, partial)


def read_path(
    path: str | os.PathLike[str],
    config: Any = None,
    table: LayerTable | None = None,
    adapter_name: str | None = None,
    max_bytes: int = MAX_BYTES,
) -> tuple[Adapter, tuple[str, ...]]:
    """A file's adapter whether or not it binds, and the layers that its config targets but that have no tensors."""
    location = locate(path, adapter_name)
    weights = location.weights
    try:
        with weights.open("rb") as file:
            before = os.fstat(file.fileno())
            tensors = TensorFile(file, str(weights), max_bytes)
            # diffusers' own metadata is complete, which a trainer's lora_config.json is not.
            complete = "lora_adapter_metadata" in tensors.metadata
            if config is None and location.config and (location.config.name == CONFIG_NAME or not complete):
                with location.config.open("rb") as config_file:
                    config = config_file.read(MAX_CONFIG_BYTES + 1)
            found = _read_file(tensors, location, config, table, adapter_name, max_bytes)
            after = os.fstat(file.fileno())
    except OSError as error:
        raise AdapterError(f"can't read {error.filename or weights}: {error.strerror}") from None
    if stat_signature(before) != stat_signature(after):
        raise AdapterError(f"{weights} changed while it was being read")
    return found


def _source_info(
    origin: str, config: Any, adapter_name: str | None, location: AdapterLocation | None = None
) -> SourceInfo:
    names = adapters_in(config) if adapter_name is not None else ()
    if location is not None:
        names += location.names
        if location.weights.absolute().parent.name == adapter_name:
            names += (adapter_name,)
    return SourceInfo(origin, read_config(config, adapter_name), adapter_name=adapter_name, other_names=names)


def _combined(parts: Mapping[str, Adapter], max_bytes: int) -> Adapter:
    tensors, scales = denoisers.combine(parts)
    info = SourceInfo("model", (), scales=tuple(scales.items()))
    both, _ = _read_tensors(tensors, info, None, max_bytes, denoisers.combine_whole(parts))
    notes = dict.fromkeys(note for part in parts.values() for note in part.notes)
    formats = dict.fromkeys(part.format for part in parts.values())
    return Adapter(both.buffer, both.manifest, notes=notes, format=" and ".join(formats), whole=both.whole)


def _read_model(
    model: Any, adapter_name: str | None, table: LayerTable | None, max_bytes: int, timeout: float
) -> tuple[Adapter, tuple[str, ...]]:
    live = find_adapter(model, adapter_name)
    tensors = gather(live.tensors, timeout)
    trained: Mapping[str, Any] = {}
    if live.may_train_base:
        trained = trained_tensors(model, live.name, timeout)
        _check_size(_bytes_of(trained), max_bytes)
        trained = gather(trained, timeout)
    denoiser = None if isinstance(model, torch.nn.Module) else denoisers.FIRST  # a pipeline knows which is which
    info = SourceInfo("model", live.config, scales=live.scales, denoiser=denoiser)
    adapter, uncovered = _read_tensors(tensors, info, table, max_bytes, trained)
    if uncovered:
        # load_lora_weights adapts only a file's layers, though the target_modules that it derives may select more.
        present = adaptable_layers(model)
        uncovered = tuple(name for name in uncovered if name not in present)
    return adapter, uncovered


def _read_file(
    file: TensorFile,
    location: AdapterLocation | None,
    config: Any,
    table: LayerTable | None,
    adapter_name: str | None,
    max_bytes: int,
) -> tuple[Adapter, tuple[str, ...]]:
    """Without a location, the file is an upload."""
    notes: tuple[str, ...] = ()
    if config is None:
        config, notes = config_in_metadata(file.metadata, file.tensors)
    has_alphas = any(key.endswith(".alpha") for key in file.tensors)
    if config is None and not has_alphas and location and location.ambiguous_config:
        raise AdapterError(
            f"{location.weights} holds no alpha, and {location.ambiguous_config.name} may be its config or another "
            "file's: move the two into a folder of their own, or pass config",
            "config",
        )
    denoiser = file.metadata.get(denoisers.METADATA_KEY)
    if denoiser not in (None, denoisers.FIRST, denoisers.SECOND):
        raise AdapterError(f"the file's {denoisers.METADATA_KEY} must be first or second, not {denoiser!r:.50}")
    info = _source_info("file" if location else "upload", config, adapter_name, location)
    info = info._replace(notes=notes, denoiser=denoiser)
    if is_lokr(file.tensors) or has_differences(file.tensors, table):
        return _read_tensors({key: file.tensor(key) for key in file.tensors}, info, table, max_bytes)
    whole = find_whole_keys(tuple(file.tensors), info.config, adapter_name)
    branches = {key: stored for key, stored in file.tensors.items() if key not in whole.taken}
    entries = tuple((key, stored.dtype, stored.shape) for key, stored in branches.items())
    alphas = tuple((key, _alpha(key, file.tensor(key))) for key in branches if key.endswith(".alpha"))
    zeros = all_zero_keys(branches, file.tensor)
    plan = plan_adapter(info._replace(entries=entries, alphas=alphas, zeros=zeros), table)
    packed = _pack(_load_whole(whole, file.tensor, info), plan, info, table, max_bytes)
    # A trainer uploads one size at every step; a file is read once, and its memory shouldn't be kept.
    buffer = torch.from_numpy(np.empty(plan.nbytes, np.uint8)) if location else host_buffer(plan.nbytes)
    file.read(plan, buffer)
    return plan.adapter(buffer, packed), plan.uncovered


def _read_tensors(
    source: Mapping[str, Any],
    info: SourceInfo,
    table: LayerTable | None,
    max_bytes: int,
    trained: Tensors | None = None,
) -> tuple[Adapter, tuple[str, ...]]:
    """`trained` are the whole tensors, if they aren't to be found among the source's."""
    if trained is None:
        if bad := [key for key in source if not isinstance(key, str)]:
            raise AdapterError(f"a state dict's keys are strings, not {bad[0]!r:.100}")
        whole = find_whole_keys(tuple(source), info.config, info.adapter_name)
        trained = _load_whole(whole, source.__getitem__, info)
        source = {key: value for key, value in source.items() if key not in whole.taken}
    tensors, alphas = {}, {}
    for key, value in source.items():
        if key.endswith(".alpha"):
            alphas[key] = _alpha(key, value)
        elif not isinstance(value, torch.Tensor):
            raise AdapterError(f"{key} is a {type(value).__name__}, not a tensor")
        else:
            require_dense(key, value)
            tensors[key] = value
    if lokr := is_lokr(tensors):
        tensors, alphas = as_lora(tensors, alphas, max_bytes)
    unscaled_biases = False
    if info.origin != "model" and has_differences(tensors, table):
        tensors, alphas, unscaled_biases, notes = as_branches(tensors, alphas)
        info = info._replace(notes=info.notes + notes)
    entries = [(key, _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)) for key, tensor in tensors.items()]
    entries += [(key, "float64", ()) for key in alphas]
    zeros = () if info.origin == "model" else all_zero_keys(tensors, tensors.__getitem__)
    info = info._replace(entries=tuple(entries), alphas=tuple(alphas.items()), zeros=zeros, lokr=lokr)
    plan = plan_adapter(info, table)
    packed = _pack(trained, plan, info, table, max_bytes)
    buffer = copy_to_buffer(tensors, plan)
    for layer in plan.manifest if unscaled_biases else ():
        if layer.bias is not None:
            layer.bias.view(buffer).div_(layer.scale)
    return plan.adapter(buffer, packed), plan.uncovered


def _load_whole(keys: WholeKeys, load: Callable[[str], Any], info: SourceInfo) -> Tensors:
    tensors = {}
    for name, key in keys.by_name.items():
        if not isinstance(tensor := load(key), torch.Tensor):
            raise AdapterError(f"{key:.300} is a {type(tensor).__name__}, not a tensor")
        # A saved module's counters and masks, which nobody trains.
        if tensor.dtype not in (torch.int64, torch.bool) or name.endswith((".weight", ".bias")):
            tensors[denoisers.in_second(name) if info.denoiser == denoisers.SECOND else name] = tensor
    return tensors


def _pack(
    trained: Tensors, plan: BufferPlan, info: SourceInfo, table: LayerTable | None, max_bytes: int
) -> WholeTensors | None:
    """Checks the size of the whole adapter too."""
    if info.origin != "model":
        shapes = {name: tuple(tensor.shape) for name, tensor in trained.items()}
        check_whole(shapes, plan.manifest, info.config, None if table is None else table.tensors)
    _check_size(plan.nbytes + _bytes_of(trained), max_bytes)
    return packing.pack_trained(trained) if trained else None


def _bytes_of(tensors: Mapping[str, Any]) -> int:
    return sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors.values())


def _alpha(key: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise AdapterError(f"{key:.300} must be one number") from None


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

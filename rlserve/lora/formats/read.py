"""Reading an adapter from wherever it is. Each reader describes its source, gets a plan for it, and copies once."""

import itertools
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import IO, Any

import numpy as np
import torch

from rlserve import devices
from rlserve.errors import AdapterError, TooLargeError, listing
from rlserve.lora.adapter import DENOISER_KEY, FIRST, SECOND, Adapter, denoisers_of, unnamed_error
from rlserve.lora.formats import foreign
from rlserve.lora.formats.grouping import DEFAULT_NAME, Keys, all_zero_keys, check_whole, merge_ranges, split_keys
from rlserve.lora.formats.locations import AdapterLocation, locate
from rlserve.lora.formats.options import MAX_CONFIG_BYTES, adapters_in, read_config, read_options
from rlserve.lora.formats.peft_folder import CONFIG_NAME
from rlserve.lora.formats.planning import BufferPlan, SourceInfo, plan_adapter
from rlserve.lora.table import LayerTable, adaptable_layers
from rlserve.weights.keys import DENOISERS, SECOND_DENOISER, TEXT_ENCODERS, in_second, is_by_denoiser, is_lokr
from rlserve.weights.models import LiveAdapter
from rlserve.weights.packing import pack_trained
from rlserve.weights.sharding import RANKS_TIMEOUT, gather
from rlserve.weights.tensor_file import TensorFile, open_unchanged
from rlserve.weights.value import Branches, dtype_name, host_buffer, require_dense

Tensors = Mapping[str, Any]
_MAX_BYTES = 8 << 30


def read_adapter(
    source: Any,
    *,
    config: Any = None,
    table: LayerTable | None = None,
    partial: bool = False,
    adapter_name: str | None = None,
    max_bytes: int = _MAX_BYTES,
    timeout: float = RANKS_TIMEOUT,
) -> Adapter:
    """An adapter from a path, a model or pipeline, or a state dict with its `config`. The tensors are copied.

    For a pipeline with two denoisers, it may also be {"transformer": ..., "transformer_2": ...} of any of those.
    With a `table`, every layer must bind, and unless `partial` the tensors must cover the config's target_modules.
    `adapter_name` chooses among PEFT's adapters, in a model, a folder, the keys or the config, and must be there.
    Every rank of a sharded model must call this; `timeout` bounds the wait for the others. The digest and
    `check_finite` are left to the caller, who can do them off the trainer's thread.
    """
    if is_by_denoiser(source) and all(isinstance(part, torch.nn.Module) for part in source.values()):
        source = torch.nn.ModuleDict(source)
    if config is not None and not isinstance(source, str | os.PathLike | Mapping):
        raise AdapterError(f"config is for a state dict or a file; a {type(source).__name__} has its own", "config")
    if isinstance(source, str | os.PathLike):
        adapter = _read_path(source, config, table, adapter_name, max_bytes)
    elif is_by_denoiser(source):
        configs = config if is_by_denoiser(config) else dict.fromkeys(source, config)
        same: Any = {"partial": partial, "adapter_name": adapter_name, "max_bytes": max_bytes, "timeout": timeout}
        parts = {
            name: read_adapter(part, config=configs.get(name), table=table and table.for_denoiser(name), **same)
            for name, part in source.items()
        }
        adapter = _combine(parts, max_bytes)
    elif isinstance(source, Mapping):
        info = _source_info("state dict", config, adapter_name)
        adapter = _read_state_dict(gather(source, timeout), info, table, max_bytes)
    elif isinstance(source, Adapter):
        if adapter_name not in (None, DEFAULT_NAME):
            raise AdapterError(f"an Adapter is one adapter, and has no {adapter_name!r} to choose", "adapter_name")
        if source.unnamed and table is not None and table.has_second_denoiser:
            raise unnamed_error("Adapter")
        _check_size(source.nbytes, max_bytes)
        adapter, partial = source, True  # whoever read it has accepted what it covers
    elif isinstance(source, torch.nn.Module) or any(hasattr(source, name) for name in DENOISERS + TEXT_ENCODERS):
        adapter = read_model(source, adapter_name, table, max_bytes, timeout)
    else:
        raise AdapterError(f"an adapter is a path, a model, a pipeline or a state dict, not {type(source).__name__}")
    return _checked(adapter, table, partial)


def read_upload(
    weights: IO[bytes],
    config: bytes | None,
    *,
    table: LayerTable | None,
    partial: bool = False,
    max_bytes: int = _MAX_BYTES,
) -> Adapter:
    """An adapter from a seekable safetensors file, and the contents of its config."""
    file = TensorFile(weights, "the weights file", max_bytes)
    return _checked(_read_file(file, None, config, table, None, max_bytes), table, partial)


def _read_path(
    path: str | os.PathLike[str], config: Any, table: LayerTable | None, adapter_name: str | None, max_bytes: int
) -> Adapter:
    location = locate(path, adapter_name)
    with open_unchanged(location.weights) as opened:
        file = TensorFile(opened, str(location.weights), max_bytes)
        # diffusers' own metadata is complete, which a trainer's lora_config.json is not.
        complete = "lora_adapter_metadata" in file.metadata
        if config is None and location.config and (location.config.name == CONFIG_NAME or not complete):
            with location.config.open("rb") as config_file:
                config = config_file.read(MAX_CONFIG_BYTES + 1)
        return _read_file(file, location, config, table, adapter_name, max_bytes)


def read_model(
    model: Any,
    adapter_name: str | None,
    table: LayerTable | None = None,
    max_bytes: int = _MAX_BYTES,
    timeout: float = RANKS_TIMEOUT,
    only_branches: bool = False,
) -> Adapter:
    """A live model's adapter, whether or not it binds. `only_branches` ignores whatever is trained beside it."""
    live = LiveAdapter(model, adapter_name)
    config = tuple((prefix, read_options(each)) for prefix, each in live.configs.items())
    tensors, scales = live.branches(timeout)
    if lokr := is_lokr(tensors):
        tensors, _ = foreign.lokr_as_lora(tensors, {}, max_bytes)
    if whole := {} if only_branches else live.trained_tensors(timeout):
        _check_size(_bytes_of(whole), max_bytes)
        whole = gather(whole, timeout)
    denoiser = FIRST if live.is_named else None
    info = SourceInfo("model", config, scales=tuple(scales.items()), denoiser=denoiser, lokr=lokr)
    adapter = _assemble(tensors, whole, info, table, max_bytes)
    if adapter.uncovered:
        # load_lora_weights adapts only a file's layers, though the target_modules that it derives may select more.
        present = adaptable_layers(model)
        adapter = replace(adapter, uncovered=tuple(name for name in adapter.uncovered if name not in present))
    return adapter


def _read_state_dict(source: Tensors, info: SourceInfo, table: LayerTable | None, max_bytes: int) -> Adapter:
    if bad := [key for key in source if not isinstance(key, str)]:
        raise AdapterError(f"a state dict's keys are strings, not {bad[0]!r:.100}")
    keys, alphas, whole = _sort_keys(tuple(source), source.__getitem__, info)
    tensors = {key: source[key] for key in keys if key not in alphas}
    for key, tensor in tensors.items():
        require_dense(key, tensor)
    if lokr := is_lokr(tensors):
        tensors, alphas = foreign.lokr_as_lora(tensors, alphas, max_bytes)
    unscaled_biases = False
    if foreign.has_differences(tensors, table):
        tensors, alphas, unscaled_biases, notes = foreign.differences_as_lora(tensors, alphas)
        info = info._replace(notes=info.notes + notes)
    info = info._replace(alphas=tuple(alphas.items()), lokr=lokr, zeros=all_zero_keys(tensors, tensors.__getitem__))
    adapter = _assemble(tensors, whole, info, table, max_bytes)
    for layer in adapter.layers if unscaled_biases else ():
        if layer.bias is not None:
            adapter.branches.tensor(layer.bias).div_(layer.scale)
    return adapter


def _read_file(
    file: TensorFile,
    location: AdapterLocation | None,
    config: Any,
    table: LayerTable | None,
    adapter_name: str | None,
    max_bytes: int,
) -> Adapter:
    """Without a location, the file is an upload."""
    notes: tuple[str, ...] = ()
    if config is None:
        config, notes = foreign.config_in_metadata(file.metadata, file.specs)
    has_alphas = any(key.endswith(".alpha") for key in file.specs)
    if config is None and not has_alphas and location and location.ambiguous_config:
        raise AdapterError(
            f"{location.weights} holds no alpha, and {location.ambiguous_config.name} may be its config or another "
            "file's: move the two into a folder of their own, or pass config",
            "config",
        )
    denoiser = file.metadata.get(DENOISER_KEY)
    if denoiser not in (None, FIRST, SECOND):
        raise AdapterError(f"the file's {DENOISER_KEY} must be first or second, not {denoiser!r:.50}")
    info = _source_info("file" if location else "upload", config, adapter_name, location.names if location else ())
    info = info._replace(notes=notes, denoiser=denoiser)
    if is_lokr(file.specs) or foreign.has_differences(file.specs, table):  # their tensors must be rewritten
        return _read_state_dict({key: file.tensor(key) for key in file.specs}, info, table, max_bytes)

    keys, alphas, whole = _sort_keys(tuple(file.specs), file.tensor, info)
    entries = tuple((key, file.specs[key].dtype, file.specs[key].shape) for key in keys)
    info = info._replace(entries=entries, alphas=tuple(alphas.items()), zeros=all_zero_keys(keys, file.tensor))
    return _assemble(file, whole, info, table, max_bytes)


def _combine(parts: Mapping[str, Adapter], max_bytes: int) -> Adapter:
    """One adapter from those that are each for the denoiser of that name."""
    tensors: dict[str, torch.Tensor] = {}
    scales, whole = {}, {}
    for denoiser, part in parts.items():
        held = denoisers_of(part.layers)
        if SECOND_DENOISER in held and held != [denoiser]:
            raise AdapterError(f"the adapter given for {denoiser} says that it is for {' and '.join(held)}")
        rename = in_second if denoiser == SECOND_DENOISER else str
        for layer in part.layers:
            if (name := rename(layer.name)) in scales:
                raise AdapterError(f"the adapters of both denoisers adapt {name}")
            scales[name] = layer.scale
            tensors |= {f"{name}.{end}": part.branches.tensor(spec) for end, spec in layer.named().items()}
        for own, tensor in part.whole_tensors():
            if (name := rename(own)) in whole:
                raise AdapterError(f"the adapters of both denoisers replace {name}")
            whole[name] = tensor
    both = _assemble(tensors, whole, SourceInfo("model", (), scales=tuple(scales.items())), None, max_bytes)
    notes = dict.fromkeys(note for part in parts.values() for note in part.notes)
    formats = dict.fromkeys(part.format for part in parts.values())
    return replace(both, format=" and ".join(formats), notes=tuple(notes))


def _source_info(origin: str, config: Any, adapter_name: str | None, folders: tuple[str, ...] = ()) -> SourceInfo:
    names = adapters_in(config) + folders if adapter_name is not None else ()
    return SourceInfo(origin, read_config(config, adapter_name), adapter_name=adapter_name, other_names=names)


def _sort_keys(keys: Keys, load: Callable[[str], Any], info: SourceInfo) -> tuple[Keys, dict[str, float], Tensors]:
    """The keys that belong to branches, the values of the alphas among them, and the whole tensors by name."""
    rest, whole_keys = split_keys(keys, info.config, info.adapter_name)
    whole = {}
    for name, key in whole_keys.items():
        require_dense(key, tensor := load(key))
        # A saved module's counters and masks are left out, since nobody trains them.
        if tensor.dtype not in (torch.int64, torch.bool) or name.endswith((".weight", ".bias")):
            whole[in_second(name) if info.denoiser == SECOND else name] = tensor
    return rest, {key: _alpha(key, load(key)) for key in rest if key.endswith(".alpha")}, whole


def _alpha(key: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise AdapterError(f"{key:.300} must be one number") from None


def _assemble(
    source: Tensors | TensorFile, whole: Tensors, info: SourceInfo, table: LayerTable | None, max_bytes: int
) -> Adapter:
    """Checks keys and shapes, and only then copies the values. For a file, the caller fills in `info.entries`."""
    if not isinstance(source, TensorFile):
        entries = [(key, dtype_name(tensor.dtype), tuple(tensor.shape)) for key, tensor in source.items()]
        info = info._replace(entries=(*entries, *((key, "float64", ()) for key, _ in info.alphas)))
    plan = plan_adapter(info, table)
    if info.origin != "model":
        shapes = {name: tuple(tensor.shape) for name, tensor in whole.items()}
        check_whole(shapes, plan.layers, info.config, None if table is None else table.tensors)
    _check_size(plan.nbytes + _bytes_of(whole), max_bytes)
    packed = pack_trained(whole) if whole else None
    if isinstance(source, TensorFile):
        buffer = _read_into_buffer(source, plan, info.origin == "upload")
    else:
        buffer = _copy_into_buffer(source, plan)
    return Adapter(Branches(plan.layers, buffer), packed, plan.format, plan.notes, plan.uncovered, plan.unnamed)


@torch.no_grad()
def _copy_into_buffer(tensors: Tensors, plan: BufferPlan) -> torch.Tensor:
    """The trainer waits for this copy at every publish."""
    pieces = []
    for entry in plan.entries:
        tensor = tensors[entry.key]
        if entry.rows is None:
            pieces.append(tensor.flatten())
        else:
            pieces += [tensor[start:stop].flatten() for start, stop in entry.rows]
    places = {piece.device for piece in pieces}
    device = places.pop() if len(places) == 1 else None
    if device is None or device.type == "cpu":
        return _concatenate(pieces if device else [piece.cpu() for piece in pieces], host_buffer(plan.nbytes))
    # One transfer rather than hundreds. It is synchronous, so the trainer may go on to overwrite its tensors.
    staged = _concatenate(pieces, torch.empty(plan.nbytes, dtype=torch.uint8, device=device))
    if devices.has_streams(device):
        return torch.empty(plan.nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).copy_(staged)
    return host_buffer(plan.nbytes).copy_(staged)


def _concatenate(pieces: list[torch.Tensor], buffer: torch.Tensor) -> torch.Tensor:
    offset = 0
    for dtype, group in itertools.groupby(pieces, lambda piece: piece.dtype):
        run = list(group)
        size = sum(map(torch.Tensor.numel, run)) * dtype.itemsize
        torch.cat(run, out=buffer[offset : offset + size].view(dtype))
        offset += size
    return buffer


def _read_into_buffer(file: TensorFile, plan: BufferPlan, is_upload: bool) -> torch.Tensor:
    """Adjacent tensors are read together, so a file that rlserve wrote takes one read."""
    spans: list[tuple[int, int]] = []
    for entry in plan.entries:
        spec = file.specs[entry.key]
        row = spec.nbytes // spec.shape[0]
        for first, last in entry.rows or ((0, spec.shape[0]),):
            spans.append((spec.offset + first * row, spec.offset + last * row))
    # A trainer uploads the same size at every step. A file is read once, so its memory isn't kept for reuse.
    buffer = host_buffer(plan.nbytes) if is_upload else torch.from_numpy(np.empty(plan.nbytes, np.uint8))
    unfilled = buffer.numpy().data
    for start, stop in merge_ranges(spans):
        file.read_into(unfilled[: stop - start], start)
        unfilled = unfilled[stop - start :]
    return buffer


def _bytes_of(tensors: Tensors) -> int:
    return sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors.values())


def _check_size(nbytes: int, max_bytes: int) -> None:
    if nbytes > max_bytes:
        raise TooLargeError(f"the adapter has {nbytes} bytes, more than the limit of {max_bytes}")


def _checked(adapter: Adapter, table: LayerTable | None, partial: bool) -> Adapter:
    if table is not None:
        table.check(adapter)
    if (uncovered := adapter.uncovered) and not partial:
        raise AdapterError(
            f"the config's target_modules select {len(uncovered)} layers that have no tensors: {listing(uncovered)}. "
            "If the adapter is meant to be partial, pass partial=True",
            "partial",
        )
    return adapter

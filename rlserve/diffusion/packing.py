"""A batch outside its process: as safetensors on disk and over HTTP, and as raw buffers in the object store."""

import json
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from rlserve.diffusion.batch import NAMED_PER_SAMPLE, PER_SAMPLE, AdapterStamp, Batch
from rlserve.diffusion.samplers import Schedule
from rlserve.diffusion.settings import Settings
from rlserve.errors import InvalidRequestError
from rlserve.files import replacing
from rlserve.weights.value import borrow

# Format 2 adds metadata, means, rewards and extras; format 3 adds trees, sigmas, videos and input images;
# format 4 adds stacks and full weights.
# A batch is written in the oldest format that holds it, which older clients can read.
FORMAT = 4
METADATA_KEY = "rlserve.batch"
_TENSORS = ("states", *PER_SAMPLE)
_OPTIONAL = ("images", "positions", "means", "videos", "leaves", "state_index")
_PLAIN = ("prompts", "negative_prompts", "group_ids", "name", "version", "digest", "step")
# Older files lack these, and older readers pass over them.
_ADDED = ("input_digests", "timings", "metadata", "base_checksum", "truncated", "rounded_checksums", "kernels")


def _flatten(batch: Batch) -> tuple[dict[str, Any], dict[str, Tensor]]:
    tensors = {name: value for name in _TENSORS if (value := getattr(batch, name)) is not None}
    tensors |= {f"{name}.{key}": value for name in NAMED_PER_SAMPLE for key, value in getattr(batch, name).items()}
    needs_2 = any(batch.metadata) or batch.means is not None or batch.rewards or batch.extras
    # Format 1's reader refuses a setting that it doesn't know. So later ones, all keyword-only, are written if in use.
    later = {each.name: each.default for each in fields(Settings) if each.kw_only}
    settings = {name: value for name, value in asdict(batch.settings).items() if (name, value) not in later.items()}
    needs_3 = any(batch.input_digests) or settings.keys() & later.keys()
    needs_4 = len(batch.adapters) > 1 or any(each.full for each in batch.adapters)
    keys: dict[int, str] = {}
    for each in batch.conditioning:
        for tensor in each.values():
            tensors[keys.setdefault(id(tensor), f"conditioning.{len(keys)}")] = tensor
    header = {
        "format": 4 if needs_4 else 3 if needs_3 else 2 if needs_2 else 1,
        "adapters": [each._asdict() for each in batch.adapters],
        "settings": settings,
        "schedule": asdict(batch.schedule),
        "conditioning": [{name: keys[id(tensor)] for name, tensor in each.items()} for each in batch.conditioning],
        **{name: getattr(batch, name) for name in (*_PLAIN, *_ADDED)},
    }
    return header, {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def _rebuild(header: dict[str, Any], tensors: dict[str, Tensor]) -> Batch:
    per_sample: dict[str, Any] = {name: tensors.get(name) if name in _OPTIONAL else tensors[name] for name in _TENSORS}
    for name in NAMED_PER_SAMPLE:
        named = {key: tensor for key, tensor in tensors.items() if key.startswith(f"{name}.")}
        per_sample[name] = {key.removeprefix(f"{name}."): tensor for key, tensor in named.items()}
    return Batch(
        adapters=tuple(AdapterStamp(**each) for each in header.get("adapters", ())),
        settings=Settings(**_known(Settings, header["settings"])),
        schedule=Schedule(**_known(Schedule, header["schedule"])),
        conditioning=[{name: tensors[key] for name, key in each.items()} for each in header["conditioning"]],
        **per_sample,
        **{name: header[name] for name in _PLAIN},
        **{name: header[name] for name in _ADDED if name in header},
    )


def _known(kind: Any, values: dict[str, Any]) -> dict[str, Any]:
    return {field.name: values[field.name] for field in fields(kind) if field.name in values}


def _for_safetensors(batch: Batch) -> tuple[dict[str, Tensor], dict[str, str]]:
    # safetensors refuses tensors that overlap, as views of one embedding may, or an extra that is also a reward.
    batch = batch.with_extras(**{name: tensor.clone() for name, tensor in batch.extras.items()})
    header, tensors = _flatten(batch.map_conditioning(torch.clone))
    return tensors, {METADATA_KEY: json.dumps(header)}


def to_bytes(batch: Batch) -> bytes:
    return safetensors.torch.save(*_for_safetensors(batch))


def from_bytes(data: bytes, source: str = "the reply") -> Batch:
    try:
        tensors = safetensors.torch.load(data)
        header = json.loads(json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"][METADATA_KEY])
        if header["format"] in range(1, FORMAT + 1):
            return _rebuild(header, tensors)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InvalidRequestError(f"{source} isn't a whole rlserve batch ({error!r})") from None
    raise InvalidRequestError(f"{source} is a batch of format {header['format']}; this rlserve reads up to {FORMAT}")


def save(batch: Batch, path: Path) -> None:
    tensors, metadata = _for_safetensors(batch)
    try:
        with replacing(path) as partial:
            safetensors.torch.save_file(tensors, partial, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        raise InvalidRequestError(f"can't write {path}: {error}") from None


def load(path: Path) -> Batch:
    try:
        return from_bytes(path.read_bytes(), str(path))  # read, not mapped: the file may be overwritten later
    except OSError as error:
        raise InvalidRequestError(f"can't read {path}: {error.strerror}") from None


class Packed(NamedTuple):
    """Ray reads NumPy arrays without a copy, where it would pickle tensors. NumPy has no bf16, so they are bytes."""

    header: dict[str, Any]
    buffers: dict[str, tuple[torch.dtype, tuple[int, ...], np.ndarray]]


def pack(batch: Batch) -> Packed:
    header, tensors = _flatten(batch)
    return Packed(header, {name: (t.dtype, tuple(t.shape), _raw(t)) for name, t in tensors.items()})


def _raw(tensor: Tensor) -> np.ndarray:
    return tensor.reshape(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)


def unpack(pieces: Sequence[Packed]) -> Batch:
    """The pieces as one batch, copied once into memory of its own."""
    views = []
    for header, buffers in pieces:
        tensors = {
            name: borrow(raw).view(dtype).reshape(shape) if raw.size else torch.empty(shape, dtype=dtype)
            for name, (dtype, shape, raw) in buffers.items()
        }
        views.append(_rebuild(header, tensors))
    return Batch.concat(views).map_conditioning(torch.clone)

"""Copying tensors into one flat buffer, which is all the time that a publish costs the trainer."""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from typing import TYPE_CHECKING

import numpy as np
import torch

if TYPE_CHECKING:
    from collections.abc import Mapping

    from rlserve.lora.formats.plan import Plan

# Faulting in fresh pages costs more than the copy, so the memory of the last adapters to be dropped is used again.
_spare: deque[np.ndarray] = deque(maxlen=2)
_MAX_SPARE_BYTES = 512 << 20
_ALIGNMENT = 64  # as torch aligns; a replica would copy every tensor of an unaligned buffer again


@torch.no_grad()
def pack(tensors: Mapping[str, torch.Tensor], plan: Plan) -> torch.Tensor:
    pieces = []
    for entry in plan.entries:
        tensor = tensors[entry.key]
        if entry.rows is None:
            pieces.append(tensor.flatten())
        else:
            pieces += [tensor[start:stop].flatten() for start, stop in entry.rows]
    devices = {piece.device for piece in pieces}
    device = devices.pop() if len(devices) == 1 else None
    if device is None or device.type == "cpu":
        return _concatenate(pieces if device else [piece.cpu() for piece in pieces], host_buffer(plan.nbytes))
    # One transfer rather than hundreds. It is synchronous, so the trainer may go on to overwrite its tensors.
    staged = _concatenate(pieces, torch.empty(plan.nbytes, dtype=torch.uint8, device=device))
    if device.type == "cuda":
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


def host_buffer(nbytes: int) -> torch.Tensor:
    """Uninitialised memory for an adapter of a size that will come again."""
    memory = _take_spare(nbytes + _ALIGNMENT)
    start = -memory.ctypes.data % _ALIGNMENT
    # The tensor's storage keeps this view alive, so the view dies only after every tensor and array made from it.
    view = memory[start : start + nbytes]
    if nbytes <= _MAX_SPARE_BYTES:
        weakref.finalize(view, _spare.append, memory).atexit = False
    return torch.from_numpy(view)


def _take_spare(nbytes: int) -> np.ndarray:
    for _ in range(len(_spare)):
        try:
            memory = _spare.popleft()
        except IndexError:  # another thread took it
            break
        if memory.nbytes == nbytes:
            return memory
        _spare.append(memory)
    return np.empty(nbytes, np.uint8)

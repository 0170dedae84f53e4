"""Copying tensors into one flat buffer. The trainer waits for this copy at every publish."""

import itertools
import weakref
from collections import deque
from collections.abc import Mapping

import numpy as np
import torch

from rlserve.lora.formats.manifest import BufferPlan

# Page faults on new memory cost more than the copy itself, so the buffers of recently freed adapters are reused.
_free_buffers: deque[np.ndarray] = deque(maxlen=2)
_MAX_REUSED_BYTES = 512 << 20
_ALIGNMENT = 64  # as torch aligns; a replica would copy every tensor of an unaligned buffer again


@torch.no_grad()
def copy_to_buffer(tensors: Mapping[str, torch.Tensor], plan: BufferPlan) -> torch.Tensor:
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
    memory = _reuse_or_allocate(nbytes + _ALIGNMENT)
    start = -memory.ctypes.data % _ALIGNMENT
    # The tensor's storage keeps this view alive, so the view dies only after every tensor and array made from it.
    view = memory[start : start + nbytes]
    if nbytes <= _MAX_REUSED_BYTES:
        weakref.finalize(view, _free_buffers.append, memory).atexit = False
    return torch.from_numpy(view)


def _reuse_or_allocate(nbytes: int) -> np.ndarray:
    for _ in range(len(_free_buffers)):
        try:
            memory = _free_buffers.popleft()
        except IndexError:  # another thread took it
            break
        if memory.nbytes == nbytes:
            return memory
        _free_buffers.append(memory)
    return np.empty(nbytes, np.uint8)

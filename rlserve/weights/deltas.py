"""The difference between two versions of a tensor: finding it, applying it, and proving the result.

A delta is a list of runs. A run covers a stretch of one flattened tensor, and holds either all of its values or those
that changed. Values are compared and copied as integers, so the result has the sender's very bits.

On the CPU this uses NumPy, which works on one thread and lets go of the GIL. torch's threads spin between operations,
and would take the cores that other runs need.
"""

import functools
import math
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from rlserve import devices
from rlserve.errors import AdapterError

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size; NumPy has no bfloat16
_LONGEST_GAP = 2**15 - 1  # a run repeats an unchanged value at least this often, so that every gap fits in 16 bits
_COLUMNS = 4093  # of a fingerprint. It is a prime, so that a matrix's own columns fall into all of them
_HEAD = struct.Struct("<6Q")  # tensor, start, length, fingerprint, and the bytes of the gaps and of the values


class Run(NamedTuple):
    tensor: int  # the `tensor_key` of its name
    start: int
    length: int
    fingerprint: int  # of the stretch once the run has been applied
    gaps: np.ndarray  # from each value's position to the next one's. It is empty if the run has all values
    values: np.ndarray  # as bytes

    @property
    def nbytes(self) -> int:
        return self.gaps.nbytes + self.values.nbytes


def tensor_key(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode())


def bits(tensor: Tensor) -> Tensor:
    """A contiguous tensor's values as one row of integers, in the same memory."""
    return tensor.view(-1).view(_INTEGERS[tensor.itemsize])


def whole_run(key: int, start: int, values: Tensor) -> Run:
    """`values` are on the host, and aren't copied."""
    return Run(key, start, len(values), fingerprint(values), np.empty(0, np.int16), values.numpy().view(np.uint8))


def compare(key: int, start: int, new: Tensor, kept: Tensor) -> tuple[Run, int]:
    """Gives the run that turns `kept` into `new`, with the number of values that differ, and updates `kept`.

    Both are `bits`. `kept` is on the host, and the comparison runs on the device of `new`.
    """
    most = new.nbytes // 2 // (2 + new.itemsize)  # beyond half of the bytes, a delta isn't worth its work
    if devices.is_accelerator(new.device):
        differs = new != kept.to(new.device)
        if (count := int(differs.count_nonzero())) > most:
            return whole_run(key, start, kept.copy_(new)), count
        differs[::_LONGEST_GAP].fill_(True)
        found = differs.nonzero().view(-1)
        positions, values = found.cpu().numpy(), new[found].cpu().numpy()
    else:
        mask = new.numpy() != kept.numpy()
        if (count := int(np.count_nonzero(mask))) > most:
            np.copyto(kept.numpy(), new.numpy())
            return whole_run(key, start, kept), count
        mask[::_LONGEST_GAP] = True
        positions = _true_positions(mask)
        values = new.numpy().take(positions)
    kept.numpy()[positions] = values
    return Run(key, start, len(new), fingerprint(new), _gaps(positions), values.view(np.uint8)), count


def apply(runs: Iterable[Run], tensor: Tensor) -> None:
    """Changes a contiguous tensor in place, on any device."""
    flat = bits(tensor)
    for run in runs:
        stretch = flat[run.start : run.start + run.length]
        values = run.values.view(f"i{flat.itemsize}")
        if not devices.is_accelerator(flat.device):
            stretch.numpy()[run.gaps.cumsum(dtype=np.int64) if len(run.gaps) else slice(None)] = values
        elif len(run.gaps):
            gaps, changed = (torch.from_numpy(each).to(flat.device) for each in (run.gaps, values))
            stretch.scatter_(0, gaps.cumsum(0), changed)
        else:
            stretch.copy_(torch.from_numpy(values))


def apply_and_prove(deltas: Sequence[Sequence[Run]], tensor: Tensor) -> bool:
    """Applies one delta after another. Gives whether all of the tensor then is what the last one's sender had."""
    flat, end = bits(tensor), 0
    try:
        for runs in deltas[:-1]:
            apply(runs, tensor)
        for run in deltas[-1]:
            apply([run], tensor)  # one at a time, so that the proof reads what is still in the CPU's cache
            if run.start != end or fingerprint(flat[end : (end := end + run.length)]) != run.fingerprint:
                return False
    except (IndexError, ValueError):  # a damaged run may point outside its tensor, or not fit it
        return False
    return end == len(flat)


def joined(runs: Sequence[Run], result: Tensor) -> Run:
    """One run in place of all of a tensor's, which have made `result`. A GPU is slow at many small ones."""
    flat = bits(result)
    if not any(len(run.gaps) for run in runs):
        return whole_run(runs[0].tensor, 0, flat)
    positions = [run.start + (run.gaps.cumsum() if len(run.gaps) else np.arange(run.length)) for run in runs]
    values = np.concatenate([run.values for run in runs])
    return Run(runs[0].tensor, 0, len(flat), fingerprint(flat), _gaps(np.concatenate(positions)), values)


def _true_positions(mask: np.ndarray) -> np.ndarray:
    """`np.flatnonzero`, which at a few per cent is a third faster if it first skips the bytes without any bit."""
    packed = np.packbits(mask, bitorder="little")
    [used] = (packed != 0).nonzero()
    [within] = np.unpackbits(packed.take(used), bitorder="little").view(bool).nonzero()
    return used.take(within >> 3) << 3 | within & 7


def _gaps(positions: np.ndarray) -> np.ndarray:
    gaps = positions.astype(np.int16)  # this wraps around, which leaves the differences right
    gaps[1:] -= gaps[:-1].copy()
    return gaps


def fingerprint(values: Tensor) -> int:
    """A checksum that a GPU computes without sending the values to the host, as a hash would need.

    It lays the values out in rows, and hashes the columns' sums. So two errors escape it only if they cancel exactly,
    in one column.
    """
    words = values.view(torch.int16)
    end = len(words) // _COLUMNS * _COLUMNS
    if devices.is_accelerator(words.device):
        sums = words[:end].view(-1, _COLUMNS).sum(0, dtype=torch.int16)
        return xxhash.xxh3_64_intdigest(torch.cat([sums, words[end:]]).cpu().numpy().data)
    array = words.numpy()
    summed = np.concatenate([array[:end].reshape(-1, _COLUMNS).sum(0, dtype=np.int16), array[end:]])
    return xxhash.xxh3_64_intdigest(summed.data)


def are_finite(values: np.ndarray, dtype: torch.dtype) -> bool:
    """Read as integers, the floats of one sign rise from zero through the finite ones to infinity, and then to NaN."""
    positive, negative = _infinities(dtype)
    signed, unsigned = values.view(positive.dtype), values.view(f"u{dtype.itemsize}")
    # As unsigned integers, the negative floats are above all positive ones.
    return bool(signed.max(initial=0) < positive and unsigned.max(initial=0) < negative.view(unsigned.dtype))


@functools.cache
def _infinities(dtype: torch.dtype) -> np.ndarray:
    return bits(torch.tensor([math.inf, -math.inf], dtype=dtype, device="cpu")).numpy()


def write_runs(runs: Iterable[Run]) -> np.ndarray:
    """The bytes that are sent and stored: each run's head, gaps and values, each padded to a multiple of 8 bytes."""
    pieces = [np.empty(0, np.uint8)]
    for run in runs:
        pieces.append(np.frombuffer(_HEAD.pack(*run[:4], run.gaps.nbytes, run.values.nbytes), np.uint8))
        for array in (run.gaps.view(np.uint8), run.values):
            pieces += [array, np.zeros(-len(array) % 8, np.uint8)]
    return np.concatenate(pieces)


def read_runs(*deltas: np.ndarray) -> dict[int, list[Run]]:
    """Each tensor's runs in order, by its key. They are views of the bytes."""
    found: dict[int, list[Run]] = {}
    for data in deltas:
        offset = 0
        while offset + _HEAD.size <= len(data):
            key, start, length, proof, gap_bytes, value_bytes = _HEAD.unpack_from(data.data, offset)
            first = offset + _HEAD.size
            second = first + gap_bytes + -gap_bytes % 8
            if gap_bytes % 2 or (offset := second + value_bytes + -value_bytes % 8) > len(data):
                break
            gaps, values = data[first : first + gap_bytes].view(np.int16), data[second : second + value_bytes]
            found.setdefault(key, []).append(Run(key, start, length, proof, gaps, values))
        if offset != len(data):
            raise AdapterError("a delta is damaged: it ends inside a run")
    return {key: sorted(runs, key=lambda run: run.start) for key, runs in found.items()}

"""Gathering a stream of sharded tensors a bucket at a time, in step with the other ranks."""

import contextlib
import itertools
import math
from collections.abc import Generator, Iterable, Iterator

import torch.distributed as dist

from rlserve.lora.formats.full.names import Entry
from rlserve.lora.formats.live.sharded import gather, is_sharded
from rlserve.lora.whole import packing


def gathered(entries: Iterable[Entry], timeout: float, drain: int) -> Generator[Entry, None, None]:
    """The same entries with whole tensors. `timeout` bounds each wait for the other ranks.

    A rank that stops early would leave the others waiting in a collective, ours or the stream's own. So closing this
    in a distributed job still takes part in them, for up to `drain` more entries, and keeps nothing.
    """
    stream = iter(entries)
    try:
        while batch := _next_batch(stream):
            yield from _whole(batch, timeout)
    except GeneratorExit:
        if dist.is_available() and dist.is_initialized():
            rest = itertools.islice(stream, drain)
            with contextlib.suppress(Exception):  # the caller is already raising the error that matters
                while batch := _next_batch(rest):
                    _whole(batch, timeout)
        raise


def _next_batch(stream: Iterator[Entry]) -> list[Entry]:
    """About a bucket of sharded tensors. A plain one ends the batch: the stream may reuse its memory for the next."""
    batch = []
    size = 0
    for name, tensor in stream:
        batch.append((name, tensor))
        if not is_sharded(tensor):
            break
        size += math.prod(tensor.shape) * tensor.dtype.itemsize
        if size >= packing.BUCKET_BYTES:
            break
    return batch


def _whole(batch: list[Entry], timeout: float) -> list[Entry]:
    whole = gather({index: tensor for index, (_, tensor) in enumerate(batch)}, timeout)
    return [(name, whole[index]) for index, (name, _) in enumerate(batch)]

"""MixGRPO's schedules for `window=`: only a few consecutive steps are stochastic, recorded and trained on.

Both are plain functions of their arguments, so every rank, and a resumed job, gets the same window.
"""

import random

from rlserve.errors import InvalidRequestError


def sliding_window(iteration: int, *, size: int, within: range, every: int = 25, stride: int = 1) -> range:
    """Starts at the noisy end, moves by `stride` steps after `every` iterations, and starts over at the other end."""
    if iteration < 0 or every < 1 or stride < 1:
        raise InvalidRequestError(
            f"iteration must be at least 0, and every and stride at least 1, not {iteration}, {every} and {stride}"
        )
    starts = _starts(size, within)[::stride]
    first = starts[iteration // every % len(starts)]
    return range(first, first + size)


def random_window(seed: int, *, size: int, within: range) -> range:
    """Any window that fits, with equal chances. Give one to a whole group, so that its samples stay comparable."""
    first = random.Random(seed).choice(_starts(size, within))
    return range(first, first + size)


def _starts(size: int, within: range) -> range:
    if not isinstance(within, range) or within.step != 1 or within.start < 0:
        raise InvalidRequestError(f"within must be consecutive steps, such as range(0, 9), not {within}", "within")
    if not 1 <= size <= len(within):
        raise InvalidRequestError(f"a window of {size} steps doesn't fit in {within}", "size")
    return range(within.start, within.stop - size + 1)

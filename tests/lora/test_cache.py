"""What stays in host memory."""

from __future__ import annotations

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rlserve.errors import BusyError, CacheFullError
from rlserve.lora.runtime import WeightsCache
from rlserve.weights.value import Branches, Weights


def adapter(digest: str) -> Weights:
    return Weights(Branches((), torch.zeros(8, dtype=torch.uint8))).with_digest(digest)


def filled(size: int, digests: str, **options) -> WeightsCache:
    cache = WeightsCache(size, **options)
    for digest in digests:
        cache.put(adapter(digest))
    return cache


def test_the_least_recently_used_goes():
    dropped = []
    cache = filled(2, "abac", on_drop=dropped.append)
    assert (cache.digests(), dropped, [each.branch_bytes for each in cache.values()]) == (["a", "c"], ["b"], [8, 8])
    assert cache.acquire("b") is None
    assert cache.acquire("a").digest == "a"
    cache.release("a")
    cache.put(adapter("d"))
    assert cache.digests() == ["a", "d"]


def test_pins_and_users_hold_their_places():
    cache = WeightsCache(2)
    cache.set_pinned(["a"])
    cache.put(adapter("a"))
    cache.put(adapter("b"), acquire=True)
    with pytest.raises(BusyError):
        cache.put(adapter("c"))
    cache.release("b")
    cache.put(adapter("c"))
    cache.set_pinned("ac")
    with pytest.raises(CacheFullError, match="max_cpu_loras"):
        cache.put(adapter("d"))
    assert cache.digests() == ["a", "c"]


def test_discard_waits_for_the_last_user_and_a_put_cancels_it():
    cache = filled(2, "ab")
    for digest in "aab":
        cache.acquire(digest)
    for digest in "abz":
        cache.discard(digest)
    cache.put(adapter("b"))
    cache.release("a")
    assert "a" in cache
    cache.release("a")
    cache.release("b")
    assert cache.digests() == ["b"]


def test_threads_never_lose_what_they_hold():
    cache = WeightsCache(4)

    def work(seed: int) -> None:
        draw = random.Random(seed)
        for _ in range(1000):
            digest = draw.choice("abcdefgh")
            cache.put(adapter(digest), acquire=True)
            cache.discard(draw.choice("abcdefgh"))
            assert digest in cache
            assert len(cache.digests()) <= 4
            cache.release(digest)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))

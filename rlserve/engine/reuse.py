"""What the engine never computes twice: a prompt's embeddings, and the steps that samples have in common."""

import contextlib
import weakref
from collections.abc import Hashable

from cachetools import LRUCache

from rlserve.diffusion.families.base import Conditioning
from rlserve.engine.jobs import root_key
from rlserve.engine.latents import SharedLatent
from rlserve.engine.rows import RolloutRow

_LATENT_BYTES = 64 << 20
_ENTRY_BYTES = 4096  # what an entry costs beside its tensors, so that tiny ones can't pile up


def prompt_cache(max_bytes: int) -> LRUCache[Hashable, Conditioning]:
    return LRUCache(
        max_bytes, lambda each: _ENTRY_BYTES + sum(tensor.untyped_storage().nbytes() for tensor in each.values())
    )


class Prefilled(Conditioning):
    """A dict that can be referred to weakly, so that it lives as long as rows use it."""


class SharedLatents:
    """Samples that start from the same noise share their latent up to and including their first stochastic step."""

    def __init__(self) -> None:
        self._live: weakref.WeakValueDictionary[Hashable, SharedLatent] = weakref.WeakValueDictionary()
        # Keeps a group's latent for those of its samples that arrive later, as requests of their own.
        self.cache: LRUCache[Hashable, SharedLatent] = LRUCache(
            _LATENT_BYTES, lambda latent: _ENTRY_BYTES + 2 * latent.value.nbytes
        )

    def join(self, row: RolloutRow) -> None:
        job, sample = row.job, row.sample
        key = job.settings, job.stack_key, sample.group.inputs.key, sample.start, sample.group.window[:1]
        row.latent = job.meetings.take(root_key(sample), lambda: self._live.setdefault(key, row.latent))
        if job.settings.same_noise or sample.start != sample.seed:
            with contextlib.suppress(ValueError):  # larger than the whole cache
                self.cache[key] = row.latent

"""What the engine never computes twice: a prompt's embeddings, and the steps that samples have in common."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Hashable
from typing import Any

from cachetools import LRUCache

from rlserve.diffusion.engine.jobs import Job
from rlserve.diffusion.engine.rows import Path, RolloutRow
from rlserve.diffusion.families.base import Conditioning
from rlserve.diffusion.plan import Group, fingerprint
from rlserve.diffusion.settings import Prompt
from rlserve.errors import SampleError
from rlserve.lora import DiffusionLoRAManager

_PATH_BYTES = 64 << 20
_ENTRY_BYTES = 4096  # what an entry costs beside its tensors, so that tiny ones can't pile up


class Prompts:
    def __init__(self, family: Any, manager: DiffusionLoRAManager, max_bytes: int, counts: Counter[str]) -> None:
        self._family, self._manager, self._counts = family, manager, counts
        self.cache: LRUCache[Hashable, Conditioning] = LRUCache(
            max_bytes, lambda each: _ENTRY_BYTES + sum(tensor.untyped_storage().nbytes() for tensor in each.values())
        )

    def condition(self, job: Job, group: Group) -> Conditioning:
        def encode(prompt: Prompt) -> Conditioning:
            length = job.settings.max_sequence_length
            key = fingerprint(prompt, length, job.lora_key if job.adapts_text else None)
            if (encoded := self.cache.get(key)) is not None:
                self._counts["prompt_cache_hits"] += 1
                return encoded
            self._counts["prompt_cache_misses"] += 1
            self._manager.activate([job.lora])
            encoded = self._family.encode(prompt, length)
            if broken := [name for name, tensor in encoded.items() if not tensor.isfinite().all()]:
                raise SampleError(
                    f"the text encoder gave NaN or infinite {broken[0]}; if it overflows in float16, serve the model "
                    "with dtype bfloat16 or float32"
                )
            with contextlib.suppress(ValueError):  # larger than the whole cache
                self.cache[key] = encoded
            return encoded

        return self._family.condition(group.prompt, group.negative, job.settings, encode)


class Paths:
    """Samples that start from one latent share a path up to and including their first stochastic step."""

    def __init__(self) -> None:
        self._live: weakref.WeakValueDictionary[Hashable, Path] = weakref.WeakValueDictionary()
        # Keeps a group's path for those of its samples that arrive later, as requests of their own.
        self.cache: LRUCache[Hashable, Path] = LRUCache(_PATH_BYTES, lambda path: _ENTRY_BYTES + 2 * path.latent.nbytes)

    @staticmethod
    def key(row: RolloutRow) -> Hashable:
        group = row.sample.group
        prompts = fingerprint(group.prompt, group.negative)
        return row.job.settings, row.job.lora_key, prompts, row.sample.noise_seed, group.window[:1]

    def join(self, row: RolloutRow) -> None:
        key = self.key(row)
        row.path = self._live.setdefault(key, row.path)
        if row.job.settings.same_noise or row.sample.noise_seed != row.sample.seed:
            with contextlib.suppress(ValueError):
                self.cache[key] = row.path

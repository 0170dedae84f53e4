"""What the engine never computes twice: a prompt's embeddings, and the steps that samples have in common."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Hashable

from cachetools import LRUCache

from rlserve.diffusion.engine.jobs import Job
from rlserve.diffusion.engine.rows import RolloutRow, SharedLatent
from rlserve.diffusion.families.base import Conditioning, Family
from rlserve.diffusion.settings import Inputs, Prompt
from rlserve.errors import SampleError
from rlserve.lora import DiffusionLoRAManager

_LATENT_BYTES = 64 << 20
_ENTRY_BYTES = 4096  # what an entry costs beside its tensors, so that tiny ones can't pile up


class PromptCache:
    def __init__(self, family: Family, manager: DiffusionLoRAManager, max_bytes: int, counts: Counter[str]) -> None:
        self._family = family
        self._manager = manager
        self._counts = counts
        self.cache: LRUCache[Hashable, Conditioning] = LRUCache(
            max_bytes, lambda each: _ENTRY_BYTES + sum(tensor.untyped_storage().nbytes() for tensor in each.values())
        )

    def condition(self, job: Job, inputs: Inputs) -> Conditioning:
        def encode(prompt: Prompt) -> Conditioning:
            length = job.settings.max_sequence_length
            key = Inputs(prompt).key, length, job.stack_key if job.adapts_text else None
            if (encoded := self.cache.get(key)) is not None:
                self._counts["prompt_cache_hits"] += 1
                return encoded
            self._counts["prompt_cache_misses"] += 1
            self._manager.activate_stacks([job.stack])
            encoded = self._family.encode(prompt, length)
            if broken := [name for name, tensor in encoded.items() if not tensor.isfinite().all()]:
                raise SampleError(
                    f"the text encoder gave NaN or infinite {broken[0]}; if it overflows in float16, serve the model "
                    "with dtype bfloat16 or float32"
                )
            with contextlib.suppress(ValueError):  # larger than the whole cache
                self.cache[key] = encoded
            return encoded

        return self._family.condition(inputs.prompt, inputs.negative_prompt, job.settings, encode)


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
        key = job.settings, job.stack_key, sample.group.inputs.key, sample.noise_seed, sample.group.window[:1]
        row.latent = self._live.setdefault(key, row.latent)
        if job.settings.same_noise or sample.noise_seed != sample.seed:
            with contextlib.suppress(ValueError):  # larger than the whole cache
                self.cache[key] = row.latent

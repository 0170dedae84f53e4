"""Which calls of a denoiser are replayed from a CUDA graph: when one is captured, trusted, and dropped."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache

from rlserve.devices import is_device_error, is_out_of_memory
from rlserve.engine.compiled.capture import Arguments, CapturedCall, Recorder, Run, UncapturableError
from rlserve.engine.compiled.fallbacks import Fallbacks
from rlserve.engine.compiled.values import is_finite, same_bits
from rlserve.errors import summary
from rlserve.lora import DiffusionLoRAManager

_KEPT = 32


@dataclass
class _Graph:
    call: CapturedCall
    digests: tuple[str, ...]  # of the adapters that it was captured with
    proven: set[bool] = field(default_factory=set)  # False: with those adapters. True: after a swap


class Graphs:
    """A shape's first call runs directly and its second is captured. The third compares the two, on new inputs.

    So does the first call after a swap, which shows that the graph reads the new adapter.
    """

    def __init__(
        self,
        recorder: Recorder,
        manager: DiffusionLoRAManager,
        may_capture: Callable[[], bool],
        fallbacks: Fallbacks,
        counts: Counter[str],
    ) -> None:
        self._recorder = recorder
        self._manager = manager
        self._may_capture = may_capture
        self._fallbacks = fallbacks
        self._counts = counts
        self._graphs: LRUCache[tuple[Hashable, tuple[weakref.ref[Any], ...]], _Graph] = LRUCache(_KEPT)
        self._seen: LRUCache[Hashable, bool] = LRUCache(4096)  # whether it may be captured
        self._differed = False
        self._capture_failed = False
        manager.fix_addresses()

    def call(self, shape: Hashable, digests: tuple[str, ...], run: Run, eager: Run, arguments: Arguments) -> Any:
        """What `run(arguments)` gives. `shape` stands for all that decides which kernels that launches."""
        if self._differed:
            return self._instead(run, arguments)
        key = shape, tuple(map(weakref.ref, self._manager.slots))
        if (graph := self._graphs.get(key)) is None:
            if self._capture_failed or not self._seen.get(shape, True):
                return self._instead(run, arguments)
            result = run(arguments)
            if shape not in self._seen:
                self._seen[shape] = True
            elif self._may_capture() and (call := self._capture(shape, run, eager, arguments)):
                self._graphs[key] = _Graph(call, digests)
            return result
        swapped = digests != graph.digests
        if swapped in graph.proven:
            self._counts["graph_replays"] += 1
            return graph.call(arguments)
        result = run(arguments)
        if is_finite(result):  # NaN equals NaN whatever went wrong
            if same_bits(result, graph.call(arguments)):
                graph.proven.add(swapped)
            else:
                self._fallbacks.add("no CUDA graphs are used, since a replay differed from the pass that it stands for")
                self._differed = True
                self.clear()
        return result

    def clear(self) -> None:
        """Frees the graphs' memory. It must precede any move of the weights, whose addresses they hold."""
        self._graphs.clear()

    def _instead(self, run: Run, arguments: Arguments) -> Any:
        self._counts["graph_fallbacks"] += 1
        return run(arguments)

    def _capture(self, shape: Hashable, run: Run, eager: Run, arguments: Arguments) -> CapturedCall | None:
        for key in [key for key in self._graphs if any(slot() is None for slot in key[1])]:
            del self._graphs[key]
        try:
            return CapturedCall(self._recorder, self._manager.device, run, eager, arguments)
        except Exception as error:  # the same call has just worked, so it is the capture that failed
            if is_device_error(error) and "captur" not in str(error):
                raise
            reason = "memory ran out" if is_out_of_memory(error) else summary(error)
            if not (is_out_of_memory(error) or isinstance(error, UncapturableError)):
                self._capture_failed = True  # other shapes would fail alike, and torch doesn't fully recover
                self._fallbacks.add(f"no more CUDA graphs are captured, since a capture failed with {reason}")
                return None
        self._fallbacks.add(f"some passes run without a CUDA graph, since {reason}")
        self._seen[shape] = False
        return None

"""How a forward pass runs: eagerly, compiled to keep eager's bits, or compiled for speed alone."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import torch
from cachetools import LRUCache

from rlserve import devices
from rlserve.config import ServeConfig
from rlserve.devices import is_device_error, is_out_of_memory
from rlserve.engine.compiled.capture import Arguments, CudaRecorder, Recorder
from rlserve.engine.compiled.fallbacks import Fallbacks
from rlserve.engine.compiled.graphs import Graphs
from rlserve.engine.compiled.toolchain import check_compiler
from rlserve.engine.compiled.values import is_finite, same_bits, shape_of
from rlserve.errors import summary
from rlserve.lora import DiffusionLoRAManager
from rlserve.lora.runtime import Stack
from rlserve.weights.value import Weights

EXACT, FAST = "exact", "fast"
# Up to this many latent values in a pass, a GPU finishes kernels about as fast as the host launches them. It is one
# sample of 1024×1024 or four of 512×512, for SD3 and FLUX.1.
_GRAPH_VALUES = 1 << 18


class Passes:
    """Stands between a family's `predict` and its denoiser. Any other call of the denoiser is eager."""

    def __init__(
        self, manager: DiffusionLoRAManager, config: ServeConfig, counts: Counter[str], may_capture: Callable[[], bool]
    ) -> None:
        self.fallbacks = Fallbacks()
        self.excused_until = -math.inf  # on the monotonic clock: the time before it doesn't count as a stall
        self._manager = manager
        self._config = config
        self._counts = counts
        self._proven: LRUCache[Hashable, bool] = LRUCache(1 << 14)
        self._abandoned: set[tuple[str, str]] = set()  # denoisers and variants
        self._layouts: LRUCache[str, Hashable] = LRUCache(256)
        self._graphs: Graphs | None = None
        if recorder := _recorder(config, manager.device):
            self._graphs = Graphs(recorder, manager, may_capture, self.fallbacks, counts)
        if manager.blocks is not None:
            from rlserve.engine.compiled.inductor import exact_backend  # it takes seconds to import

            check_compiler(manager.device.type)
            manager.blocks.add_variant(EXACT, {"backend": exact_backend})
            manager.blocks.add_variant(FAST, {})
            manager.blocks.variant = None
            manager.blocks.batch_varies = not config.deterministic
            manager.peft_products = True

    def model(self, name: str, denoiser: Any, stack: Stack, exact: bool, latent_values: int) -> Callable[..., Any]:
        """The denoiser for one pass, all of whose rows have the adapters `stack`. Those are active already."""
        compiled = self._manager.blocks is not None
        graphs = self._graphs if latent_values <= _GRAPH_VALUES else None
        if not compiled and graphs is None:
            return denoiser
        variant = EXACT if exact else FAST
        adapters = tuple((self._layout(weights), scale) for weights, scale in stack)
        eager = partial(_call, denoiser)

        def call(*args: Any, **kwargs: Any) -> Any:
            arguments = args, kwargs
            shape = name, variant, adapters, shape_of(arguments)
            usable = compiled and (name, variant) not in self._abandoned
            run = partial(self._compiled, denoiser, variant) if usable else eager
            if compiled and not usable:
                self._counts["compile_fallbacks"] += 1
            try:
                if usable and not self._proven.get(shape):
                    return self._first(shape, denoiser, arguments)
                if graphs is None:
                    return run(arguments)
                digests = tuple(weights.digest for weights, _ in stack)
                return graphs.call((shape, usable), digests, run, eager, arguments)
            except Exception as error:
                if not usable or is_out_of_memory(error) or is_device_error(error):
                    raise
                reason = summary(error)
            result = eager(arguments)  # raises if the fault is the request's
            self._abandon(name, variant, f"compiling failed with {reason}")
            return result

        return call

    def free_graphs(self) -> None:
        if self._graphs is not None:
            self._graphs.clear()

    def _first(self, shape: tuple[str, str, Hashable, Hashable], denoiser: Any, arguments: Arguments) -> Any:
        """A shape's first pass, which may compile. An exact one gives eager's result, whatever the comparison shows."""
        name, variant, *_ = shape
        with self._excused():
            result = self._compiled(denoiser, variant, arguments)
        if variant == FAST:
            self._proven[shape] = True
            return result
        expected = _call(denoiser, arguments)
        if is_finite(expected):  # NaN equals NaN whatever went wrong
            self._counts["compile_proofs"] += 1
            if same_bits(result, expected):
                self._proven[shape] = True
            else:
                # Other shapes run much the same code, so that those which agreed may have done so by luck.
                self._abandon(name, variant, "the compiled blocks gave other bits than eager ones")
        return expected

    def _compiled(self, denoiser: Any, variant: str, arguments: Arguments) -> Any:
        manager = self._manager
        assert manager.blocks is not None
        manager.peft_products = variant == EXACT
        try:
            # Past its limit, torch would otherwise run new shapes eagerly and let nobody know.
            with manager.blocks.using(variant), torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
                return _call(denoiser, arguments)
        finally:
            manager.peft_products = True

    def _abandon(self, name: str, variant: str, reason: str) -> None:
        self._abandoned.add((name, variant))
        self._counts["compile_fallbacks"] += 1
        self.free_graphs()
        steps = "all" if self._config.deterministic else "recorded" if variant == EXACT else "unrecorded"
        self.fallbacks.add(f"the {name} runs {steps} steps eagerly, since {reason}")

    @contextlib.contextmanager
    def _excused(self) -> Iterator[None]:
        self.excused_until = time.monotonic() + self._config.startup_timeout
        try:
            yield
        finally:
            self.excused_until = time.monotonic()

    def _layout(self, weights: Weights) -> Hashable:
        """The layers' shapes and scales, and which of them add nothing. A new LoRA's B is zero, and hides any fault."""
        if weights.digest not in self._layouts:
            zero = tuple(_is_zero(a) or _is_zero(b) for _, (a, b, *_) in weights.branch_tensors())
            self._layouts[weights.digest] = hash((weights.layers, zero))
        return self._layouts[weights.digest]


def _call(denoiser: Any, arguments: Arguments) -> Any:
    return denoiser(*arguments[0], **arguments[1])


def _is_zero(matrix: torch.Tensor) -> bool:
    return not (matrix[0].any() or matrix.any())  # the first row nearly always settles it


def _recorder(config: ServeConfig, device: torch.device) -> Recorder | None:
    """Only `compile` and `deterministic` give each pass one stack of adapters. A denoiser that moves has no address."""
    wanted = config.cuda_graphs and (config.compile or config.deterministic)
    moves = {"idle_denoiser", "blocks"} & set(config.offload)
    return CudaRecorder(device) if wanted and not moves and devices.is_cuda(device) else None

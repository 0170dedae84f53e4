"""Forward passes that are faster than eager ones: compiled by `inductor`, replayed from `graphs`, or both.

A pass that must match eager execution bit for bit uses a faster way only after the two have been compared.
"""

import contextlib
import importlib.util
import os
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from cachetools import LRUCache

from rlserve import devices
from rlserve.config import ServeConfig
from rlserve.devices import is_device_error, is_out_of_memory
from rlserve.engine.compiled.graphs import Arguments, CudaRecorder, Graphs, is_finite, same_bits, shape_of
from rlserve.errors import ConfigError, summary
from rlserve.lora.runtime import LoRARuntime, Stack
from rlserve.weights.value import Weights

EXACT, FAST = "exact", "fast"  # the variants of compiled blocks: one keeps eager's bits, and the other needn't
# Up to this many latent values in a pass, a GPU finishes kernels about as fast as the host launches them. It is one
# sample of 1024×1024 or four of 512×512, for SD3 and FLUX.1.
_GRAPH_VALUES = 1 << 18


@dataclass(eq=False)
class Passes:
    """Wraps the denoiser that a family's `predict` calls. Any other call of the denoiser is eager.

    All rows of a pass must have the same adapters, which only the settings `compile` and `deterministic` ensure.
    """

    manager: LoRARuntime
    config: ServeConfig
    counts: Counter[str]
    on_progress: Callable[[float], None]  # gets the seconds that the next work may take without counting as a stall
    on_fallback: Callable[[str], None]

    def __post_init__(self) -> None:
        manager = self.manager
        recorder = _recorder(self.config, manager.device)
        self._graphs = Graphs(recorder, manager, self.counts, self.on_fallback) if recorder else None
        self._proven: LRUCache[Hashable, bool] = LRUCache(1 << 14)
        self._abandoned: set[tuple[str, str]] = set()  # each is a denoiser's name and a variant
        self._layouts: LRUCache[str, Hashable] = LRUCache(256)
        if manager.blocks is not None:
            from rlserve.engine.compiled.inductor import exact_backend  # it takes seconds to import

            check_compiler(manager.device.type)
            manager.blocks.add_variant(EXACT, {"backend": exact_backend})
            manager.blocks.add_variant(FAST, {})
            manager.blocks.variant = None
            manager.blocks.batch_varies = not self.config.deterministic
            manager.peft_products = True

    def model(
        self, name: str, denoiser: Any, stack: Stack, exact: bool, latent_values: int, may_capture: Callable[[], bool]
    ) -> Any:
        """The denoiser for one pass, all of whose rows have the adapters `stack`. Those are active already."""
        compiled = self.manager.blocks is not None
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
                self.counts["compile_fallbacks"] += 1
            try:
                if usable and not self._proven.get(shape):
                    return self._first(shape, denoiser, arguments)
                if graphs is None:
                    return run(arguments)
                digests = tuple(weights.digest for weights, _ in stack)
                return graphs.call((shape, usable), digests, run, eager, arguments, may_capture)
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
        """A shape's first pass, which may compile. An exact one is compared with an eager one, which it returns."""
        name, variant, *_ = shape
        self.on_progress(self.config.startup_timeout)
        try:
            result = self._compiled(denoiser, variant, arguments)
        finally:
            self.on_progress(0.0)
        if variant == FAST:
            self._proven[shape] = True
            return result
        expected = _call(denoiser, arguments)
        if is_finite(expected):  # two results that are NaN would match, and prove nothing
            self.counts["compile_proofs"] += 1
            if same_bits(result, expected):
                self._proven[shape] = True
            else:
                # Other shapes run much the same code, so that those which agreed may have done so by luck.
                self._abandon(name, variant, "the compiled blocks gave other bits than eager ones")
        return expected

    def _compiled(self, denoiser: Any, variant: str, arguments: Arguments) -> Any:
        manager = self.manager
        assert manager.blocks is not None
        manager.blocks.variant = variant
        manager.peft_products = variant == EXACT
        try:
            # Past its limit, torch would otherwise run new shapes eagerly and let nobody know.
            with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
                return _call(denoiser, arguments)
        finally:
            manager.blocks.variant = None
            manager.peft_products = True

    def _abandon(self, name: str, variant: str, reason: str) -> None:
        self._abandoned.add((name, variant))
        self.counts["compile_fallbacks"] += 1
        self.free_graphs()
        steps = "all" if self.config.deterministic else "recorded" if variant == EXACT else "unrecorded"
        self.on_fallback(f"the {name} runs {steps} steps eagerly, since {reason}")

    def _layout(self, weights: Weights) -> Hashable:
        """The layers' shapes and scales, and which of them add nothing.

        A new LoRA's B is zero and hides any fault, so a comparison with it proves nothing for a trained one.
        """
        if weights.digest not in self._layouts:
            zero = tuple(_is_zero(a) or _is_zero(b) for _, (a, b, *_) in weights.branch_tensors())
            self._layouts[weights.digest] = hash((weights.layers, zero))
        return self._layouts[weights.digest]


def check_compiler(device_type: str) -> None:
    """Looks for a compiler where torch and Triton will. Their own error would come only at the first request."""
    if device_type != "cpu":
        if importlib.util.find_spec("triton") is None:
            raise ConfigError(
                "compile needs Triton on a GPU: install torch's CUDA build, or turn compile off", "compile"
            )
        language, variable, usual = "C", "CC", ["gcc", "clang"]
    else:
        language, variable, usual = "C++", "CXX", ["clang++" if sys.platform == "darwin" else "g++"]
    names = [os.environ[variable]] if variable in os.environ else usual
    if not any(map(shutil.which, names)):
        raise ConfigError(
            f"compile needs a {language} compiler on each replica's machine, and found no {' or '.join(names)}: "
            f"install one (on Debian and Ubuntu, build-essential), name it in ${variable}, or turn compile off",
            "compile",
        )


def keep_cache_in(state_dir: Path | None) -> None:
    """Has this process keep compiled code in the state folder, if its machine has that and the user chose no place.

    torch's own place is a temporary folder, which a container loses when it restarts.
    """
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    if state_dir is not None and cache_dir() == os.path.abspath(default_cache_dir()):
        with contextlib.suppress(OSError):
            (state_dir / "compiled").mkdir(exist_ok=True)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(state_dir / "compiled")


def _call(denoiser: Any, arguments: Arguments) -> Any:
    return denoiser(*arguments[0], **arguments[1])


def _is_zero(matrix: torch.Tensor) -> bool:
    return not (matrix[0].any() or matrix.any())  # the first row nearly always settles it


def _recorder(config: ServeConfig, device: torch.device) -> CudaRecorder | None:
    """None unless graphs are wanted and can work. They need weights that never move."""
    moves = {"idle_denoiser", "blocks"} & set(config.offload)
    return CudaRecorder(device) if config.cuda_graphs and not moves and devices.is_cuda(device) else None

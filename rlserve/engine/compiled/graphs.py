"""CUDA graphs: a call of the denoiser that the host launches at once, instead of kernel by kernel.

`Graphs` decides when a call is captured, trusted and dropped, and `CapturedCall` is one of them. A call's arguments and
results are tensors inside any nesting of lists, dicts and objects, which the functions at the end compare.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rlserve import devices
from rlserve.devices import is_device_error, is_out_of_memory
from rlserve.errors import summary
from rlserve.lora.runtime import LoRARuntime

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Run = Callable[[Arguments], Any]
_aten = torch.ops.aten
_KEPT = 32  # graphs
_PLAIN = (bool, int, float, str, torch.dtype, torch.device, type(None))


@dataclass
class _Graph:
    call: CapturedCall
    digests: tuple[str, ...]  # of the adapters that it was captured with
    proven: set[bool] = field(default_factory=set)  # has False once checked with those, and True once with others


@dataclass(eq=False)
class Graphs:
    """A shape's first call runs directly and its second is captured. The third compares the two, on new inputs.

    So does the first call after a swap, which shows that the graph reads the new adapter.
    """

    recorder: CudaRecorder
    manager: LoRARuntime
    counts: Counter[str]
    on_fallback: Callable[[str], None]

    def __post_init__(self) -> None:
        self._graphs: LRUCache[tuple[Hashable, tuple[weakref.ref[Any], ...]], _Graph] = LRUCache(_KEPT)
        self._seen: LRUCache[Hashable, bool] = LRUCache(4096)  # for each shape, whether it can be captured
        self._given_up = False  # once set, nothing more is captured
        self.manager.fix_addresses()

    def call(
        self,
        shape: Hashable,
        digests: tuple[str, ...],
        run: Run,
        eager: Run,
        arguments: Arguments,
        may_capture: Callable[[], bool],
    ) -> Any:
        """What `run(arguments)` gives. `shape` stands for all that decides which kernels that launches."""
        key = shape, tuple(map(weakref.ref, self.manager.slots))
        if (graph := self._graphs.get(key)) is None:
            if self._given_up or not self._seen.get(shape, True):
                self.counts["graph_fallbacks"] += 1
                return run(arguments)
            result = run(arguments)
            if shape not in self._seen:
                self._seen[shape] = True
            elif may_capture() and (call := self._capture(shape, run, eager, arguments)):
                self._graphs[key] = _Graph(call, digests)
            return result
        swapped = digests != graph.digests
        if swapped in graph.proven:
            self.counts["graph_replays"] += 1
            return graph.call(arguments)
        result = run(arguments)
        if is_finite(result):  # two results that are NaN would match, and prove nothing
            if same_bits(result, graph.call(arguments)):
                graph.proven.add(swapped)
            else:
                self.on_fallback("no CUDA graphs are used, since a replay differed from the pass that it stands for")
                self._given_up = True
                self.clear()
        return result

    def clear(self) -> None:
        """Frees the graphs' memory. It must precede any move of the weights, whose addresses they hold."""
        self._graphs.clear()

    def _capture(self, shape: Hashable, run: Run, eager: Run, arguments: Arguments) -> CapturedCall | None:
        for key in [key for key in self._graphs if any(slot() is None for slot in key[1])]:
            del self._graphs[key]
        try:
            return CapturedCall(self.recorder, self.manager.device, run, eager, arguments)
        except Exception as error:  # the same call has just worked, so it is the capture that failed
            if is_device_error(error) and "captur" not in str(error):
                raise
            reason = "memory ran out" if is_out_of_memory(error) else summary(error)
            if not (is_out_of_memory(error) or isinstance(error, UncapturableError)):
                self._given_up = True  # other shapes would fail alike, and torch doesn't fully recover
                self.on_fallback(f"no more CUDA graphs are captured, since a capture failed with {reason}")
                return None
        self.on_fallback(f"some passes run without a CUDA graph, since {reason}")
        self._seen[shape] = False
        return None


class UncapturableError(Exception):
    """The call does something that a replay wouldn't repeat."""


class CudaRecorder:
    """Its graphs share their working memory, so one's result must be copied before another runs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._failed: torch.cuda.CUDAGraph | None = None

    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """A function that repeats the work's kernels on the same memory, and the result, which each repeat refills."""
        self._stream = self._stream or torch.cuda.Stream(self._device)
        torch.cuda.synchronize(self._device)
        try:
            # This context also restores the stream after a failed capture, which `torch.cuda.graph` doesn't.
            with torch.cuda.stream(self._stream):
                with _refusing_waits():
                    work()  # the libraries set themselves up for each stream, which they can't during a capture
                torch.cuda.synchronize(self._device)
                return self._capture(work)
        finally:
            torch.cuda.synchronize(self._device)

    def _capture(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        graph = torch.cuda.CUDAGraph()
        sibling = next(iter(self._graphs), None)  # a pool lasts only as long as a graph that uses it
        pool = torch.cuda.graph_pool_handle() if sibling is None else sibling.pool()
        # From torch 2.12 on, destroying a graph frees its stream's cuBLAS workspace, though other graphs still use it.
        # Without one to start from, each capture allocates its own in the pool, which lasts as long as they all do.
        devices.free_cublas_workspaces()
        try:
            # By default, a capture fails when any other thread allocates, as one that loads an adapter does.
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                result = work()
        except BaseException:
            # After an invalid capture torch leaves the pool open, and `empty_cache` would never free anything again.
            with contextlib.suppress(RuntimeError):  # torch has closed it
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
                torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
                self._failed = graph  # torch's allocator of pinned memory still points to it
            raise
        finally:
            devices.free_cublas_workspaces()
        self._graphs.add(graph)
        return graph.replay, result


@contextlib.contextmanager
def _refusing_waits() -> Iterator[None]:
    """Finds the waits inside a library's own operations, such as bitsandbytes' 8-bit product, which `_Watcher` can't.

    The mode holds for the whole process. A replica's other threads wait for the device only while they decode.
    """
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing CUDA operation" in str(error):
            raise UncapturableError("the denoiser makes the host wait inside a library's operation") from None
        raise
    finally:
        torch.cuda.set_sync_debug_mode(mode)


class CapturedCall:
    """`run` on arguments of one shape. `eager` is the same model without compiled code, which can be watched."""

    def __init__(
        self, recorder: CudaRecorder, device: torch.device, run: Run, eager: Run, arguments: Arguments
    ) -> None:
        _check_leaves(arguments, device, "is given")
        inputs = tree_map_only(Tensor, torch.clone, arguments)
        with _Watcher(device) as watcher:
            _check_leaves(eager(inputs), device, "returns")
        # A model may drop a tensor from a cache of its own, as of rotary embeddings, while the graph still reads it.
        self._read = list(watcher.storages)
        self._inputs = list(tensors_in(inputs))
        self._replay, self._result = recorder.record(lambda: run(inputs))

    def __call__(self, arguments: Arguments) -> Any:
        for fixed, given in zip(self._inputs, tensors_in(arguments), strict=True):
            fixed.copy_(given)
        self._replay()
        return tree_map_only(Tensor, torch.clone, self._result)


def _check_leaves(value: Any, device: torch.device, verb: str) -> None:
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor) and leaf.device.type != device.type:
            raise UncapturableError(f"the denoiser {verb} a tensor on the {leaf.device.type}")
        if not isinstance(leaf, (Tensor, *_PLAIN)):
            raise UncapturableError(f"the denoiser {verb} a {type(leaf).__name__}")


class _Watcher(TorchDispatchMode):
    """Finds what would fail a capture beforehand, since torch doesn't clean up fully after one that has failed."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device.type
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # later, those that outlive the call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = list(tensors_in((args, kwargs)))
        self.storages.update(tensor.untyped_storage() for tensor in inputs)
        if self._involves_host(func, inputs, list(tensors_in(result))):
            raise UncapturableError(f"the denoiser waits for the host, or makes it wait, in {func}")
        return result

    def _involves_host(self, func: Any, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
        elsewhere = [tensor for tensor in inputs + outputs if tensor.device.type != self._device]
        if len(elsewhere) == len(inputs + outputs):
            return False
        if func in (_aten._to_copy.default, _aten.copy_.default):
            return bool(elsewhere)
        if any(tensor.ndim for tensor in elsewhere):  # a single number is only a kernel's argument
            return True
        if func is _aten.lift_fresh.default:  # `torch.tensor`, whose copy to the device shows no other trace
            return self._device != "cpu"
        if func is _aten.index.Tensor:
            return any(index.dtype == torch.bool for index in inputs[1:])
        return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


def shape_of(value: Any) -> tuple[Any, ...]:
    """All of a value but what its tensors hold. Equal for arguments that make a model run the same kernels."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, _PLAIN):
        return type(value), value
    return type(value), tuple((name, shape_of(part)) for name, part in _parts(value))


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif not isinstance(value, _PLAIN):
        for _, part in _parts(value):
            yield from tensors_in(part)


def same_bits(first: Any, second: Any) -> bool:
    """Stricter than `torch.equal`, which takes -0 for 0 and compares across dtypes. It waits for the device."""
    ours, theirs = list(tensors_in(first)), list(tensors_in(second))
    return len(ours) == len(theirs) and all(
        (one.shape, one.dtype) == (other.shape, other.dtype) and torch.equal(_bytes(one), _bytes(other))
        for one, other in zip(ours, theirs, strict=True)
    )


def is_finite(value: Any) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors_in(value))


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _parts(value: Any) -> Iterator[tuple[Hashable, Any]]:
    if isinstance(value, list | tuple):
        return enumerate(value)
    return iter((value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).items())

"""One call of a denoiser as a CUDA graph, which the host launches at once instead of kernel by kernel."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rlserve import devices
from rlserve.engine.compiled.values import PLAIN, tensors_in

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Run = Callable[[Arguments], Any]
_aten = torch.ops.aten


class UncapturableError(Exception):
    """The call does something that a replay wouldn't repeat."""


class Recorder(Protocol):
    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """A function that repeats the work's kernels on the same memory, and the result, which each repeat refills."""


class CudaRecorder:
    """Its graphs share their working memory, so one's result must be copied before another runs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._failed: torch.cuda.CUDAGraph | None = None

    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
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

    def __init__(self, recorder: Recorder, device: torch.device, run: Run, eager: Run, arguments: Arguments) -> None:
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
        if not isinstance(leaf, (Tensor, *PLAIN)):
            raise UncapturableError(f"the denoiser {verb} a {type(leaf).__name__}")


class _Watcher(TorchDispatchMode):
    """Finds what would fail a capture beforehand, since torch doesn't clean up fully after one that has failed."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device.type
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # afterwards, those that outlive it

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

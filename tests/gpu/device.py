"""The simulated GPU's streams, memory and graphs.

Every kernel really runs at once, on the CPU. What is simulated is the order that CUDA guarantees: a stream counts its
kernels, and knows how many of each other stream's it has waited for. Work that nobody has waited for counts as still
running, so a missing wait is found on every run, whatever the timing.
"""

import contextlib
import sys
import threading
import time
import warnings
import weakref
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from torch._C import DisableTorchFunction, _DisableTorchDispatch
from torch.utils._pytree import tree_leaves, tree_map_only

TOTAL_BYTES = 80 << 30
WORKSPACE_BYTES = 1 << 10
_INSIDE = (str(Path(torch.__file__).parent), __file__, contextlib.__file__)
_INSIDE += tuple(str(Path(__file__).with_name(name)) for name in ("modes.py", "simulator.py"))


class Memory:
    """What one test has allocated."""

    def __init__(self):
        self.used = self.peak = 0
        self.limit = TOTAL_BYTES


class Device:
    def __init__(self):
        self.streams = weakref.WeakSet()
        self.finished = {}  # how many of each stream's kernels the host has waited for
        self.reset()

    def reset(self):
        self.memory = Memory()
        self.faults = Counter()  # by kind and place
        self.workspaces = {}  # cuBLAS's, by thread and stream
        self.open_pools = {}  # of the captures that have begun and not ended
        self.pools = {}  # those of them that were ended by hand, and not yet released
        self.captures = 0
        self.sync_debug_mode = 0
        self.on_wait = lambda: None

    def fault(self, kind):
        self.faults[kind, caller()] += 1

    def take_faults(self):
        """The kinds of fault so far, for a test that causes them on purpose. They then don't fail it."""
        faults, self.faults = self.faults, Counter()
        return {kind for kind, _ in faults}


device = Device()


def callers():
    """The frames of this thread, innermost first, without those of torch, the simulator and any dispatch mode."""
    frame = sys._getframe()
    while frame := frame.f_back:
        code = frame.f_code
        if not code.co_filename.startswith(_INSIDE) and code.co_name not in ("__torch_dispatch__", "<listcomp>"):
            yield frame


def caller():
    frame = next(callers(), None)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "torch"


def _advance(clock, to):
    for stream, count in to.copy().items():
        if count > clock.get(stream, 0):
            clock[stream] = count


def wait_on_host(clock, debugged=True):
    """`debugged` says whether torch's sync debug mode sees this kind of wait."""
    if debugged and device.sync_debug_mode == 2:
        raise RuntimeError("called a synchronizing CUDA operation")
    if thread.graph is not None:
        thread.graph.invalid = True
        raise torch.AcceleratorError("CUDA error: operation not permitted when stream is capturing")
    if debugged and device.sync_debug_mode == 1:
        frame = next(callers())
        message = "called a synchronizing CUDA operation"
        warnings.warn_explicit(message, UserWarning, frame.f_code.co_filename, frame.f_lineno)
    device.on_wait()
    _advance(device.finished, clock)


def synchronize(_device=None):
    for stream in list(device.streams):
        wait_on_host(stream.clock, debugged=False)


class Event:
    def __init__(self, enable_timing=False):
        self.clock, self._time = {}, None

    def record(self, stream=None):
        self.clock, self._time = (stream or thread.stream).clock.copy(), time.perf_counter()

    def query(self):
        return all(device.finished.get(stream, 0) >= count for stream, count in self.clock.items())

    def synchronize(self):
        wait_on_host(self.clock, debugged=False)

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end._time - self._time)


class Stream:
    def __init__(self, _device=None):
        self.clock = {self: 0}  # for each stream, how many of its kernels come before this one's next
        device.streams.add(self)

    def launch(self):
        self.clock[self] += 1

    def is_after(self, stream, count):
        return count <= self.clock.get(stream, 0) or count <= device.finished.get(stream, 0)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        _advance(self.clock, event.clock)

    def wait_stream(self, stream):
        _advance(self.clock, stream.clock)

    def synchronize(self):
        wait_on_host(self.clock)


class _Thread(threading.local):
    stream = Stream()  # the default one, which all threads share
    graph = None  # that it is capturing
    owner = None  # whoever its allocations count against: anything with a set of `blocks` and a list of `threads`

    @contextlib.contextmanager
    def using(self, **values):
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)


thread = _Thread()


class Block:
    """One allocation. A storage is on the device if it has one, which lives as long as it does."""

    def __init__(self, nbytes):
        self.nbytes = 0
        self.recorded = set()  # the streams named to `record_stream`
        self._memory, self._home = device.memory, thread.stream
        self._written, self._used = {}, {}  # the last kernel of each stream that did so
        if self._memory.used + nbytes > self._memory.limit:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes")
        self.nbytes = nbytes
        self._memory.used += nbytes
        self._memory.peak = max(self._memory.peak, self._memory.used)
        if thread.owner is not None:
            self.place = caller()
            thread.owner.blocks.add(self)

    def use(self, stream, write):
        """By the stream's latest kernel."""
        for other, count in (self._used if write else self._written).copy().items():
            if other is not stream and not stream.is_after(other, count):
                device.fault("a race between streams")
        self._used[stream] = stream.clock[stream]
        if write:
            self._written = {stream: stream.clock[stream]}

    def __del__(self):
        # torch hands the memory straight to the next allocation on the stream that it came from.
        self._memory.used -= self.nbytes
        for stream, count in self._used.items():
            if stream not in self.recorded and not self._home.is_after(stream, count):
                device.fault("memory freed while another stream uses it")


def storage_of(tensor):
    with DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def block_of(tensor):
    """None for a tensor that isn't on the device."""
    return getattr(storage_of(tensor), "block", None)


def use_workspace():
    """As torch does for a matrix product: cuBLAS gets a workspace for each thread and stream, which then stays."""
    key = threading.get_ident(), thread.stream
    if (workspace := device.workspaces.get(key)) is None:
        workspace = device.workspaces[key] = Block(WORKSPACE_BYTES)
        if thread.graph is not None:
            thread.graph.own.append(workspace)
    if thread.graph is not None:
        thread.graph.workspaces.add(weakref.ref(workspace))


class _Address:
    """What a graph knows of a tensor. It doesn't keep the memory alive."""

    def __init__(self, tensor):
        self.storage = weakref.ref(storage_of(tensor))
        self._dtype, self._view = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        return torch.empty(0, dtype=self._dtype).set_(self.storage(), *self._view)


class _Kernel(NamedTuple):
    operation: object
    arguments: tuple
    results: list  # None for one that is an argument too


class CUDAGraph:
    """A replay repeats the kernels on the same memory. No Python code runs again, and host values stay as they were."""

    def __init__(self):
        self.own = []  # what was allocated during the capture, which the pool keeps
        self.workspaces = set()
        self.invalid = False
        self._kernels = []
        self._storages = {}  # each with whether the graph writes to it
        self._pool = self._stream = None

    def add(self, operation, arguments, results, read, written, new):
        def address(tensor):
            return _Address(tensor) if block_of(tensor) else tensor.clone()

        with _DisableTorchDispatch():
            fresh = [_Address(each) if storage_of(each) in new else None for each in results]
            self._kernels.append(_Kernel(operation, tree_map_only(torch.Tensor, address, arguments), fresh))
        self.own += new
        for storage in (*read, *new):
            key = weakref.ref(storage)
            self._storages[key] = self._storages.get(key) or storage in written or storage in new

    @contextlib.contextmanager
    def capturing(self, pool=None, stream=None, capture_error_mode="global"):
        """`torch.cuda.graph`. Like it, this leaves the pool open if the capture has become invalid."""
        synchronize()
        device.captures += 1
        pool = pool or object()
        device.open_pools[pool] = self.own
        with thread.using(stream=stream or Stream(), graph=self):
            try:
                yield
            finally:
                _advance(device.finished, thread.stream.clock)  # a capture leaves no work on its stream
                if self.invalid:
                    self.own = []
                    raise torch.AcceleratorError("CUDA error: operation failed due to a previous error during capture")
                del device.open_pools[pool]
                self._pool, self._stream = pool, thread.stream

    def pool(self):
        return self._pool

    def replay(self):
        storages = [(each(), write) for each, write in self._storages.items()]
        if any(storage is None for storage, _ in storages) or any(each() is None for each in self.workspaces):
            device.fault("a replay on freed memory")
            return
        thread.stream.launch()
        for storage, write in storages:
            storage.block.use(thread.stream, write)
        with DisableTorchFunction(), _DisableTorchDispatch(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operation, arguments, addresses in self._kernels:
                args, kwargs = tree_map_only(_Address, _Address.tensor, arguments)
                results = [each for each in tree_leaves(operation(*args, **kwargs)) if isinstance(each, torch.Tensor)]
                for address, result in zip(addresses, results, strict=True):
                    if address is not None:
                        address.tensor().copy_(result)

    def __del__(self):
        """From torch 2.12 on, this frees the workspaces of the capture's stream, whoever else uses them."""
        for key in [key for key in device.workspaces.copy() if key[1] is self._stream]:
            device.workspaces.pop(key, None)


def end_allocating_to_pool(_index, pool):
    if pool not in device.open_pools:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    device.pools[pool] = device.open_pools.pop(pool)


def release_pool(_index, pool):
    del device.pools[pool]

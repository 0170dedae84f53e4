"""Puts the simulated GPU in the place of `torch.cuda`, and holds each engine on it to two rules of rlserve's own."""

import contextlib
import sys
import threading
import types
import weakref

import pytest
import torch
import torch._dynamo  # it subclasses and keeps parts of `torch.cuda`, which must be the real ones
from accelerate import PartialState
from torch import Tensor
from torch._C import DisableTorchFunction, TensorBase, _DisableTorchDispatch

from rlserve import devices
from rlserve.engine import load_engine
from rlserve.lora.runtime import LoRARuntime
from tests import local
from tests.gpu import device as parts
from tests.gpu.device import Block, block_of, callers, device, thread
from tests.gpu.modes import CUDA, Calls, Kernels

_UNIPC = "diffusers.schedulers.scheduling_unipc_multistep"
_QWEN = "diffusers.models.transformers.transformer_qwenimage"
# The functions in which the engine's step may make the host wait, by module and name.
MAY_WAIT = {
    ("rlserve.engine.executor", "start"): "once for each prompt",
    ("rlserve.engine.executor", "load_weights"): "once for each change of full weights",
    ("rlserve.engine.compiled.graphs", "is_finite"): "the proof of a graph",
    ("rlserve.engine.compiled.graphs", "same_bits"): "the proof of a graph",
    ("rlserve.engine.compiled.graphs", "record"): "a capture",
    ("rlserve.engine.parallel.link", "send"): "under `parallel`, a pass's inputs go through host memory",
    ("rlserve.diffusion.loading.offload", "_swap"): "`offload: idle_denoiser` moves weights",
    ("diffusers.hooks.group_offloading", "onload_"): "`offload: blocks` moves weights",
    ("diffusers.hooks.group_offloading", "offload_"): "`offload: blocks` moves weights",
    ("rlserve.diffusion.families.qwen_image_21", "_forward"): "Qwen-Image 2.1's denoiser waits in every pass",
}
# And the libraries' functions that wait themselves. What they call may not, since that includes the adapters' hooks.
LIBRARY_WAITS = {
    ("diffusers.utils.torch_utils", "randn_tensor"): "a stochastic scheduler's noise, for a plain image",
    (_UNIPC, "multistep_uni_p_bh_update"): "UniPC's coefficients, for a plain video",
    (_UNIPC, "multistep_uni_c_bh_update"): "UniPC's coefficients, for a plain video",
    (_QWEN, "forward"): "with `zero_cond_t`, an index that it builds on the host",
    (_QWEN, "_get_device_freqs"): "rotary tables, once after a wake",
    (_QWEN, "compute_text_seq_len_from_mask"): "a length, where plain images of unequal prompts share a pass",
    ("diffusers.models.transformers.transformer_z_image", "__call__"): "rotary tables, once after a wake",
}
_STEP = "rlserve.engine.loop", "_step"


@contextlib.contextmanager
def simulated():
    """Inside, this thread and those that it starts have a GPU. Gives the device, whose `faults` the caller checks."""
    device.reset()
    device.on_wait = _refuse_waits_in_the_loop
    replicas = []

    def load(config, place, *rest):
        if torch.device(place).type != "cuda":
            return load_engine(config, place, *rest)
        replicas.append(_Replica(config, place, *rest))
        return replicas[-1].engine

    with pytest.MonkeyPatch.context() as patch:
        _patch_cuda(patch)
        _patch_tensors(patch)
        _patch_autocast(patch)
        _patch_threads(patch)
        patch.setattr(devices, "collective_backend", lambda _: "gloo")  # its tensors really lie in host memory
        patch.setattr(local, "load_engine", load)
        patch.setattr(LoRARuntime, "compile", lambda *_, **__: pytest.skip("the simulated GPU can't run compiled code"))
        patch.setattr(PartialState, "_shared_state", {})  # accelerate chooses a device once for each process
        patch.setattr(PartialState, "default_device", CUDA)
        try:
            with Calls(), Kernels():
                yield device
        finally:
            for replica in replicas:
                replica.wait_if_closed()
            device.on_wait, device.sync_debug_mode = lambda: None, 0
            parts.synchronize()
            device.workspaces.clear()


def _refuse_waits_in_the_loop():
    functions = [(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in callers()]
    if _STEP in functions and MAY_WAIT.keys().isdisjoint(functions) and functions[0] not in LIBRARY_WAITS:
        device.fault("a host sync in the denoising loop")


class _Replica:
    """Owns what an engine allocates, on its own threads or on a caller's. None of that may outlast `sleep`."""

    def __init__(self, *arguments):
        self.blocks, self.threads = weakref.WeakSet(), []
        self.engine = self._owning(load_engine)(*arguments)
        self._sleep = self.engine.sleep
        self.engine.sleep = self.sleep
        self.engine.wake = self._owning(self.engine.wake)

    def _owning(self, method):
        return thread.using(owner=self)(method)

    def sleep(self):
        self._sleep()
        if held := [block for block in self.blocks if block.nbytes]:
            places = sorted({block.place for block in held})
            device.faults["memory held during sleep", f"{sum(each.nbytes for each in held)} bytes from {places}"] += 1

    def wait_if_closed(self):
        for each in self.threads if self.engine.failure else ():
            each.join(60)


def _patch_cuda(patch):
    def is_available():
        """Libraries remember the answer, and would go on to use a GPU in other tests."""
        return sys._getframe(1).f_globals["__name__"].partition(".")[0] in ("rlserve", "tests")

    def set_sync_debug_mode(mode):
        device.sync_debug_mode = mode if isinstance(mode, int) else ["default", "warn", "error"].index(mode)

    def properties(_device=None):
        return types.SimpleNamespace(name="Simulated GPU", total_memory=device.memory.limit, major=9, minor=0)

    replacements = {
        "is_available": is_available,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_properties": properties,
        "Stream": parts.Stream,
        "Event": parts.Event,
        "stream": lambda stream: thread.using(stream=stream or thread.stream),
        "current_stream": lambda device=None: thread.stream,
        "synchronize": parts.synchronize,
        "_sleep": lambda cycles: thread.stream.launch(),
        "get_sync_debug_mode": lambda: device.sync_debug_mode,
        "set_sync_debug_mode": set_sync_debug_mode,
        "CUDAGraph": parts.CUDAGraph,
        "graph": parts.CUDAGraph.capturing,
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: thread.graph is not None,
        "memory_allocated": lambda _device=None: device.memory.used,
        "memory_reserved": lambda _device=None: device.memory.used,  # nothing is cached
        "max_memory_allocated": lambda _device=None: device.memory.peak,
        "reset_peak_memory_stats": lambda: setattr(device.memory, "peak", device.memory.used),
    }
    for name, replacement in replacements.items():
        patch.setattr(torch.cuda, name, replacement)
    for name, replacement in {
        "_cuda_clearCublasWorkspaces": lambda: device.workspaces.clear(),
        "_cuda_endAllocateToPool": parts.end_allocating_to_pool,
        "_cuda_releasePool": parts.release_pool,
    }.items():
        patch.setattr(torch._C, name, replacement, raising=False)  # a build for the CPU has none of them


def _patch_tensors(patch):
    """On the class, since torch switches `Calls` off inside a dispatch mode, such as the one before a capture."""

    def device_of(tensor):
        if block_of(tensor):
            return CUDA
        with DisableTorchFunction():
            return TensorBase.device.__get__(tensor)

    patch.setattr(Tensor, "device", property(device_of))
    patch.setattr(Tensor, "is_cuda", property(lambda tensor: bool(block_of(tensor))))
    patch.setattr(Tensor, "is_cpu", property(lambda tensor: device_of(tensor).type == "cpu"))
    patch.setattr(Tensor, "record_stream", lambda tensor, stream: block_of(tensor).recorded.add(stream))
    resize = torch.UntypedStorage.resize_

    def resize_storage(storage, nbytes):
        if hasattr(storage, "block"):
            storage.block = Block(nbytes)
        with _DisableTorchDispatch():
            return resize(storage, nbytes)

    patch.setattr(torch.UntypedStorage, "resize_", resize_storage)
    backward = torch.autograd._engine_run_backward

    def run_backward(*args, **kwargs):
        with Calls():  # gradient checkpointing runs the model again in there
            return backward(*args, **kwargs)

    patch.setattr(torch.autograd, "_engine_run_backward", run_backward)


def _patch_autocast(patch):
    """The CPU's autocast stands in for CUDA's."""

    def on_host(kind):
        return "cpu" if kind == "cuda" else kind

    start, is_enabled, get_dtype = torch.autocast.__init__, torch.is_autocast_enabled, torch.get_autocast_dtype
    patch.setattr(
        torch.autocast, "__init__", lambda self, device_type, *a, **k: start(self, on_host(device_type), *a, **k)
    )
    patch.setattr(torch, "is_autocast_enabled", lambda device_type="cuda": is_enabled(on_host(device_type)))
    patch.setattr(torch, "get_autocast_dtype", lambda device_type: get_dtype(on_host(device_type)))


def _patch_threads(patch):
    """A mode belongs to one thread. A new thread also takes over the owner of the one that starts it."""
    start = threading.Thread.start

    def start_on_device(self):
        run, owner = self.run, thread.owner

        def run_on_device():
            del self.run
            with Calls(), Kernels(), thread.using(owner=owner):
                run()

        self.run = run_on_device
        if owner is not None and self.name.startswith("rlserve"):
            owner.threads.append(self)
        start(self)

    patch.setattr(threading.Thread, "start", start_on_device)

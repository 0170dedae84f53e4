"""All that depends on the kind of device. Only CUDA graphs and the Triton kernel are written for CUDA alone.

torch has a module for each kind, such as `torch.cuda` or `torch.xpu`, and these functions go through it. So they work
on any accelerator that torch knows. "Other accelerators" in docs/reference/service.md says what else one needs.
"""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from rlserve.errors import ConfigError

T = TypeVar("T")
Stream = Any  # each kind of device has a class of its own, as it has for events
Event = Any
HOST = torch.device("cpu")
# How cuBLAS, cuDNN, Triton and CUDA itself report a lack of memory. They allocate outside torch's allocator.
_NO_MEMORY = re.compile(r"_ALLOC(ATION)?_FAILED|(CUDA error|CUDA driver error|\[CUDA\]): out of memory")


def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def is_cuda(device: torch.device) -> bool:
    """Whether CUDA graphs and Triton can run on it. torch calls an AMD GPU under ROCm "cuda" too."""
    return device.type == "cuda"


def default_dtype(on_accelerator: bool) -> str:
    return "bfloat16" if on_accelerator else "float32"


def has_gpu() -> bool:
    """Whether this process has a GPU that rlserve chooses by itself."""
    return torch.cuda.is_available()


def gpu_count() -> int:
    """How many such GPUs this process sees."""
    return torch.cuda.device_count() if has_gpu() else 0


@functools.cache
def report_unused_accelerator() -> None:
    """Call it where rlserve chooses the CPU by itself, so that a machine with another accelerator hears of it."""
    found = torch.accelerator.current_accelerator()
    if found is not None and not is_cuda(found) and torch.accelerator.is_available():
        logging.getLogger("rlserve").warning(
            "running on the CPU, though this machine has a device of type %s: rlserve only chooses CUDA devices",
            found.type,
        )


def claim_gpu(gpu: str | None, way_to_cpu: str) -> str:
    """Leaves this process with only that GPU, or with none, and gives its device. Call it before CUDA starts."""
    # Ray doesn't set this under RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES, nor for a replica that asks for no GPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu or ""
    if gpu is None:
        return "cpu"
    try:
        torch.cuda.init()  # `is_available` would hide the reason, such as a driver that is too old
    except (AssertionError, RuntimeError) as error:  # the first is from a build of torch without CUDA
        reason = " ".join(str(error).split()).rstrip(".")
        raise ConfigError(
            f"this replica holds GPU {gpu}, but CUDA doesn't work in torch {torch.__version__}: {reason}. "
            f"Install a driver and a torch that suit each other, or {way_to_cpu} to run on the CPU"
        ) from None
    if (count := torch.cuda.device_count()) > 1:
        raise ConfigError(
            f"this replica holds GPU {gpu}, but sees {count} and would use the first: "
            "something started CUDA in Ray's worker before rlserve did, such as a worker_process_setup_hook"
        )
    return "cuda"


def select(device: torch.device) -> None:
    """Makes a plain "cuda" mean this device on the calling thread. On a new thread it means the first."""
    if device.index and _has(device, "set_device"):
        _module(device).set_device(device)


def model_name(device: torch.device) -> str:
    """Such as "NVIDIA H100", or else the device's type."""
    return _module(device).get_device_properties(device).name if _has(device, "get_device_properties") else device.type


def total_bytes(device: torch.device) -> int | None:
    """The device's memory, or None if it has none of its own."""
    return _module(device).get_device_properties(device).total_memory if _has(device, "get_device_properties") else None


def reserved_bytes(device: torch.device) -> int | None:
    return _module(device).memory_reserved(device) if _has(device, "memory_reserved") else None


def empty_cache(device: torch.device) -> None:
    """Gives the memory that torch has cached back to the device, for other processes and libraries."""
    if _has(device, "empty_cache"):
        _module(device).empty_cache()


def release_memory(device: torch.device) -> None:
    """Frees all that no tensor uses, before a sleep. No thread may be running a model."""
    if is_cuda(device):
        free_cublas_workspaces()
    empty_cache(device)


def free_cublas_workspaces() -> None:
    """torch keeps one for each thread and stream. No other thread may be running the model meanwhile."""
    torch._C._cuda_clearCublasWorkspaces()


def has_streams(device: torch.device) -> bool:
    """Whether work runs on streams, behind the host. Such a device also has events and pinned host memory."""
    return _has(device, "Stream")


def new_stream(device: torch.device) -> Stream:
    return _module(device).Stream(device)


def current_stream(device: torch.device) -> Stream:
    return _module(device).current_stream(device)


def wait_for_stream(device: torch.device) -> None:
    """Returns when the work that this thread has issued is done."""
    if has_streams(device):
        current_stream(device).synchronize()


def on_stream(device: torch.device, stream: Stream) -> contextlib.AbstractContextManager[Any]:
    return _module(device).stream(stream)


def record_event(device: torch.device, timed: bool = False) -> Event:
    """Marks the end of the work that this thread has issued so far."""
    return current_stream(device).record_event(_module(device).Event(enable_timing=timed))


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies a tensor to the device, without making the host wait for it."""
    return tensor.pin_memory().to(device, non_blocking=True) if has_streams(device) else tensor.to(device)


def collective_backend(device: torch.device) -> str:
    """What carries tensors between such devices, such as "nccl"."""
    return torch.distributed.get_default_backend_for_device(device)


def avoid_cudnn_attention() -> None:
    """Turns cuDNN's attention off in this process. torch picks it on an H200, where it gave NaN gradients in bf16.

    A context manager won't do: gradient checkpointing repeats the forward pass during the backward one, outside any
    context of ours, and must meet the same kernel there.
    """
    cuda = torch.backends.cuda
    if cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.math_sdp_enabled():
        cuda.enable_cudnn_sdp(False)  # unless the caller has forbidden every other kernel


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))
    )


def is_device_error(error: BaseException) -> bool:
    """Whether the device has failed, from which a process doesn't recover. It does recover from a lack of memory."""
    return (isinstance(error, torch.AcceleratorError) or "CUDA error" in str(error)) and not is_out_of_memory(error)


def with_library_memory(device: torch.device, work: Callable[[], T]) -> T:
    """Runs `work`. Any lack of memory is raised as torch's own `OutOfMemoryError`.

    torch empties its cache and tries again when it runs short itself. This does the same for the CUDA libraries.
    """
    for _ in range(2):
        try:
            return work()
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or not is_out_of_memory(error):
                raise
            message = str(error)
        empty_cache(device)  # out here, where the error no longer holds the failed attempt's tensors
    raise torch.OutOfMemoryError(message)


def drop_tracebacks(error: BaseException) -> None:
    """Drops the tracebacks of an error and its causes, whose frames hold the activations of the pass that failed."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        if (each := pending.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            each.__traceback__ = None
            pending += [each.__cause__, each.__context__]


def _module(device: torch.device) -> Any:
    return torch.get_device_module(device.type)


def _has(device: torch.device, function: str) -> bool:
    return is_accelerator(device) and hasattr(_module(device), function)

"""What an error says about the device, and how it is kept from holding the device's memory."""

import re
from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")

# How cuBLAS, cuDNN, Triton and CUDA itself report it. They allocate outside torch's allocator.
_NO_MEMORY = re.compile(r"_ALLOC(ATION)?_FAILED|(CUDA error|CUDA driver error|\[CUDA\]): out of memory")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))
    )


def is_device_error(error: BaseException) -> bool:
    """Whether CUDA has failed, from which a process doesn't recover. It does from a lack of memory."""
    return (isinstance(error, torch.AcceleratorError) or "CUDA error" in str(error)) and not is_out_of_memory(error)


def with_library_memory(work: Callable[[], Result]) -> Result:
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
        torch.cuda.empty_cache()  # out here, where the error no longer holds the failed attempt's tensors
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

"""What decides the kernels that a denoiser runs on. A replica and its trainer agree only if theirs round alike."""

import functools
import importlib.metadata
from collections.abc import Hashable, Mapping

import torch

from rlserve import devices

_LIBRARIES = (
    "torch",
    "diffusers",
    "triton",
    "nvidia-cutlass-dsl",  # torch 2.13 takes RMSNorm from it, if it and the next one are installed
    "apache-tvm-ffi",
    "bitsandbytes",
    "torchao",
)


def avoid_cudnn_attention() -> None:
    """Turns cuDNN's attention off in this process. torch picks it on an H200, where it gave NaN gradients in bf16.

    A context manager won't do: gradient checkpointing repeats the forward pass during the backward one, outside any
    context of ours, and must meet the same kernel there.
    """
    cuda = torch.backends.cuda
    if cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.math_sdp_enabled():
        cuda.enable_cudnn_sdp(False)  # unless the caller has forbidden every other kernel


def conditioning_shapes(conditioning: Mapping[str, torch.Tensor], prefix: str = "") -> Hashable:
    """Equal for samples that can share a forward pass without padding, judging by the keys that start with `prefix`.

    Padding is masked, but attention then sums in another order, or takes another kernel. In bf16 a sample's log-prob
    would depend on the longest prompt beside it, by more than a usual clip range.
    """
    return tuple((key, value.shape) for key, value in sorted(conditioning.items()) if key.startswith(prefix))


def describe_kernels(device: torch.device) -> dict[str, str]:
    """The device's model and the libraries' versions, as `Batch.kernels` holds them."""
    return {"device": devices.model_name(device)} | {name: _version(name) for name in _LIBRARIES}


@functools.cache
def _version(library: str) -> str:
    if library == "torch":
        return str(torch.__version__)  # which also names its CUDA build
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"

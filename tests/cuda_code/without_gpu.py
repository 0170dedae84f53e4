"""Generating, compiling and running CUDA code on a machine that has torch's CUDA build and Triton, but no GPU.

Inductor is given fake CUDA tensors and a description of an H100, and is stopped once it has written its module.
That module's kernels go through Triton's real compiler to PTX, and through its interpreter on CPU tensors.
This leans on private parts of both libraries, so expect to adjust it for a new torch.
"""

import contextlib
import importlib
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import codecache, config, scheduler
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.functional import scaled_dot_product_attention
from triton.runtime import interpreter

H100 = SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    gcnArchName="",
)
_KERNEL_SOURCE = re.compile(r"async_compile\.triton\('(\w+)', '''(.*?)''', device_str", re.DOTALL)
# What turns Inductor's module for CUDA into one for CPU tensors.
_FOR_THE_CPU = {
    r"empty_strided_cuda\(": "empty_strided_cpu(",
    r"device\(type='cuda', index=0\)": "device('cpu')",
    r"torch\.cuda\._DeviceGuard\(0\)": "nullcontext()",
    r"torch\.cuda\.set_device\(0\)": "pass",
    r"(?m)^from torch\._C import _cuda_getCurrentRawStream.*": "",
    r"(?m)^(async_compile = |async_compile\.wait|del async_compile).*": "",
}
_BLOCK = 512  # the most values along one axis in an interpreted program


@torch.library.custom_op("rlserve_tests::attention", mutates_args=())
def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """torch asks the GPU which attention kernel to use. This one has the layout that those kernels give."""
    return scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).contiguous().transpose(1, 2)


@_attention.register_fake
def _(query, key, value, mask):
    batch, heads, tokens, _ = query.shape
    return query.new_empty(batch, tokens, heads, value.shape[-1]).transpose(1, 2)


def _opaque_attention(query, key, value, attn_mask=None, **_):
    return _attention(query, key, value, attn_mask)


def place_graph(graph, device):
    """Makes one of Dynamo's graphs create its tensors on `device`, with the attention above."""

    def moved(argument):
        return torch.device(device) if isinstance(argument, torch.device) else argument

    for node in graph.graph.nodes:
        if node.target is scaled_dot_product_attention:
            node.target = _opaque_attention
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), moved)
    graph.recompile()
    return graph


@contextlib.contextmanager
def _described_h100():
    """Answers the questions that Inductor would put to the driver."""
    with pytest.MonkeyPatch.context() as patch:
        for owner in torch.cuda, CudaInterface, CudaInterface.Worker:
            patch.setattr(owner, "get_device_properties", lambda *_: H100)
            patch.setattr(owner, "current_device", lambda *_: 0)
        for name in "_lazy_init", "_exchange_device", "_maybe_exchange_device":
            patch.setattr(torch.cuda, name, lambda *_: 0)
        patch.setattr(torch.utils._triton, "triton_hash_with_backend", lambda: "no driver")
        patch.setattr(scheduler, "has_triton", lambda: True)
        patch.setattr(triton_helpers, "set_driver_to_gpu", lambda: None)
        compile_fx = importlib.import_module("torch._inductor.compile_fx")
        patch.setattr(compile_fx, "_check_triton_bf16_support", lambda _: None)
        uncached = {"fx_graph_cache": False, "compile_threads": 1, "use_static_cuda_launcher": False}
        with config.patch(uncached), torch._functorch.config.patch(enable_autograd_cache=False):
            yield patch


class _Generated(BaseException):
    """Carries the module's source out of Inductor, which would wrap any Exception."""


def generate_module(backend, graph, inputs):
    """The source that `backend` writes for this graph on an H100."""

    def stop(lowering):
        raise _Generated(lowering.codegen()[0].value)

    def on_cuda(value):
        if not isinstance(value, Tensor):
            return value
        device = "cuda:0" if value.ndim else "cpu"  # Dynamo passes a Python float as a CPU scalar
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)

    fake_mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    with _described_h100() as patch, torch.no_grad():
        patch.setattr(GraphLowering, "compile_to_module", stop)
        with fake_mode:
            fakes = [on_cuda(each) for each in inputs]
        with torch._guards.tracing(torch._guards.TracingContext(fake_mode)), pytest.raises(_Generated) as generated:
            backend(place_graph(graph, "cuda:0"), fakes)
    return generated.value.args[0]


def _kernels(module):
    with _described_h100():
        sources = _KERNEL_SOURCE.findall(module)
        return {name: getattr(codecache.PyCodeCache.load(source), name) for name, source in sources}


def compile_to_ptx(module):
    """Each of the module's kernels, compiled for sm_90 with the options that Inductor gave it."""
    with _described_h100():
        return [each._precompile_config(each.configs[0]).kernel.asm["ptx"] for each in _kernels(module).values()]


@contextlib.contextmanager
def mended_interpreter():
    """Mends Triton's interpreter, which keeps bf16 as integers: its casts truncate, and its `dot` multiplies the bits.

    It also lets an interpreted kernel call Triton's own functions, which were loaded for compiling.
    """
    convert, dot = interpreter._convert_float, interpreter.InterpreterBuilder.create_dot

    def rounding_convert(values, source, target, mode):
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.from_numpy(np.array(values)).bfloat16().view(torch.int16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return np.asarray(values).astype(np.uint32) << 16
        return convert(values, source, target, mode)

    def widening_dot(builder, left, right, *others):
        return dot(builder, builder.cast_impl(left, tl.float32), builder.cast_impl(right, tl.float32), *others)

    def interpreted_call(function, *arguments, **options):
        patches = interpreter._patch_lang(function.fn)
        try:
            return interpreter.InterpretedFunction(function.fn).rewrite()(*arguments, **options)
        finally:
            patches.restore()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "__call__", interpreted_call)
        patch.setattr(interpreter, "_convert_float", rounding_convert)
        patch.setattr(interpreter.InterpreterBuilder, "create_dot", widening_dot)
        yield


class _InterpretedKernel:
    """Stands for an autotuned kernel, whose last arguments are the lengths of its axes."""

    def __init__(self, kernel):
        self._function = interpreter.InterpretedFunction(kernel.fn.fn)
        self._blocks = [name for name in ("ZBLOCK", "YBLOCK", "XBLOCK") if name in kernel.fn.arg_names]

    def run(self, *arguments, stream):
        lengths = dict(zip(self._blocks, arguments[-len(self._blocks) :], strict=True))
        sizes = {block: min(_BLOCK, triton.next_power_of_2(length)) for block, length in lengths.items()}
        grid = tuple(triton.cdiv(lengths[block], sizes[block]) for block in reversed(self._blocks))
        self._function[grid](*arguments, **sizes)


def interpret(module, inputs):
    """The module's outputs for CPU tensors. What isn't one of its kernels runs on torch's own CPU kernels."""
    kernels = _kernels(module)
    for pattern, replacement in _FOR_THE_CPU.items():
        module = re.sub(pattern, replacement, module)
    names = {
        "__name__": "generated",
        "nullcontext": contextlib.nullcontext,
        "get_raw_stream": lambda _: 0,
        "async_compile": SimpleNamespace(triton=lambda name, *_, **__: _InterpretedKernel(kernels[name])),
    }
    exec(module, names)
    with mended_interpreter(), torch.no_grad():
        return list(names["call"](list(inputs)))

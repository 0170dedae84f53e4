"""The CUDA code that must round as a trainer does. scripts/check-cuda-code runs this; pytest doesn't collect it."""

import contextlib
import re

import pytest
import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import mangle_type

from rlserve.engine.compiled import inductor
from rlserve.engine.compiled.graphs import same_bits
from rlserve.lora import kernel
from tests import toys
from tests.cuda_code import without_gpu
from tests.diffusion import zoo
from tests.loading import load_denoisers
from tests.local import Local

pytestmark = pytest.mark.timeout(900)
# One for each class of transformer.
KINDS = ["sd3", "flux", "qwen", "zimage", "klein", "qwen21", "wan-a14b"]


def fused_products(ptx):
    """The instructions that add to a product without rounding it first, which eager code never does."""
    return re.findall(r"\b(?:fma|mad)\.[\w.]*f(?:16|32|64)\w*", ptx)


@contextlib.contextmanager
def blocks_of(kind, folder):
    """Each graph that a replica gives the exact backend, with an adapter in bf16, and a copy of its first inputs."""
    inputs = {}

    def recording_backend(graph, _):
        def run(*arguments):
            inputs.setdefault(graph, [each.clone() if is_dense(each) else each for each in arguments])
            return graph(*arguments)

        return run

    def is_dense(value):
        return isinstance(value, torch.Tensor) and value.is_contiguous()  # cloning any other would change its strides

    denoisers = load_denoisers(str(toys.save(kind, folder)), torch.bfloat16)
    model = zoo.adapt_denoisers(denoisers if len(denoisers) > 1 else denoisers["transformer"])
    torch._dynamo.reset()
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(inductor, "exact_backend", recording_backend)
            local = stack.enter_context(Local(folder, dtype="bfloat16", compile=True, deterministic=True))
        local.rollout("a cat", lora=model, seed=0, images=False, **zoo.options(kind))
        assert inputs and not local.engine.fallbacks
        yield inputs  # while the replica lives, since the graphs call its adapter


def examine(graph, inputs):
    """Whether the block's CUDA code gives eager's bits, and the PTX of its kernels."""
    with torch.no_grad():
        expected = tree_leaves(without_gpu.place_graph(graph, "cpu")(*inputs))
    assert all(each.isfinite().all() for each in expected)
    module = without_gpu.generate_module(inductor.exact_backend, graph, inputs)
    outputs = without_gpu.interpret(module, inputs)[-len(expected) :]
    return same_bits(outputs, expected), without_gpu.compile_to_ptx(module)


@pytest.mark.parametrize("kind", KINDS)
def test_the_exact_blocks_give_eagers_bits_and_fuse_no_product_into_a_sum(kind, tmp_path):
    with blocks_of(kind, tmp_path) as blocks:
        for graph, inputs in blocks.items():
            exact, kernels = examine(graph, inputs)
            assert kernels, "no Triton kernel was found in Inductor's module"
            assert exact
            assert not fused_products("".join(kernels))


def test_both_checks_fail_without_emulate_precision_casts(tmp_path, monkeypatch):
    compile_fx = inductor.compile_fx

    def without_the_option(*arguments, config_patches, **options):
        return compile_fx(*arguments, config_patches=config_patches | {"emulate_precision_casts": False}, **options)

    monkeypatch.setattr(inductor, "compile_fx", without_the_option)
    with blocks_of("sd3", tmp_path) as blocks:
        exact, kernels = examine(*next(iter(blocks.items())))
    assert not exact
    assert fused_products("".join(kernels))


# The layer's dtype and the adapter's.
DTYPES = [
    (torch.bfloat16, torch.bfloat16),
    (torch.float16, torch.float16),
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.float32),
]


@pytest.mark.parametrize(("dtype", "lora_dtype"), DTYPES, ids=str)
@torch.no_grad()
def test_the_adapters_kernel_rounds_as_peft_does(dtype, lora_dtype, monkeypatch):
    """The sizes fill none of its tiles. Whole numbers make the product's sum the same in any order."""
    torch.manual_seed(0)
    layers = torch.nn.ModuleDict({"to_q": torch.nn.Linear(8, 150, dtype=dtype)})
    layer = toys.add_lora(layers, rank=48, alpha=48 * 1.7, targets=["to_q"]).to_q
    down, up = layer.lora_A.default.to(lora_dtype), layer.lora_B.default.to(lora_dtype)
    down.weight.copy_(torch.randint_like(down.weight, -4, 5))
    up.weight.copy_(torch.randint_like(up.weight, -60, 61) / 1024)
    x = torch.randint(-4, 5, (70, 8), dtype=dtype)

    y = layer.base_layer(x)
    monkeypatch.setattr(kernel, "_add_up", InterpretedFunction(kernel._add_up.fn))
    with without_gpu.mended_interpreter():
        kernel.add_up(y, down(x.to(lora_dtype)), up.weight.data, layer.scaling["default"])
    assert same_bits(y, layer(x))


class Compiling:
    """Stands for the kernel, and compiles it for the arguments and options of a launch."""

    def __init__(self, function, **overrides):
        self.function, self.overrides, self.ptx = function, overrides, ""

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **options):
        given = list(zip(self.function.params, arguments, strict=True))
        signature = {each.name: "constexpr" if each.is_constexpr else mangle_type(value) for each, value in given}
        constants = {each.name: value for each, value in given if each.is_constexpr}
        source = ASTSource(self.function, signature, constants)
        self.ptx = triton.compile(source, GPUTarget("cuda", 90, 32), options | self.overrides).asm["ptx"]


@pytest.mark.parametrize(("dtype", "lora_dtype"), DTYPES, ids=str)
def test_the_adapters_kernel_compiles_without_fusing_its_scale_into_the_sum(dtype, lora_dtype):
    def count_fused(**overrides):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kernel, "_add_up", compiling := Compiling(kernel._add_up, **overrides))
            factor = torch.zeros(32, 32, dtype=lora_dtype)
            kernel.add_up(torch.zeros(32, 32, dtype=dtype), factor, factor, 1.7)
        assert ".target sm_90" in compiling.ptx
        return len(fused_products(compiling.ptx))

    if lora_dtype == torch.float32:  # its matrix product is made of such instructions, as cuBLAS's is
        assert count_fused() < count_fused(enable_fp_fusion=True)
    else:
        assert count_fused() == 0

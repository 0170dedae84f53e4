"""Spreading a denoiser over a job's ranks with torch's FSDP2, and reading and writing the tensors that result.

Each rank keeps some rows of every weight. A block's rows are gathered for its forward and its backward pass, and its
gradients are averaged in float32 and spread in the same way.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rlserve.errors import ConfigError, RLServeError
from rlserve.training.ranks import Ranks
from rlserve.weights.sharding import RANKS_TIMEOUT, gather_stream

_GATHER_BYTES = 8 << 20  # small tensors are gathered together, up to this size


def shard(model: nn.Module, denoiser: Any, ranks: Ranks, read: Callable[[str], Tensor | None], full: bool) -> None:
    """Loads and shards `model`, which is `denoiser` or PEFT's wrapper of it, one block at a time.

    `read` gives a parameter's values by its name, or None if it has them already. Every weight computes in the dtype
    that it has now. `full` weights are kept in float32, and FSDP's mixed precision rounds them as it gathers them.
    """
    mesh = init_device_mesh(ranks.device.type, (ranks.count,))
    names = {parameter: name for name, parameter in model.named_parameters()}
    lists = (each for each in denoiser.children() if isinstance(each, nn.ModuleList))
    blocks = {model, *(block for each in lists for block in each)}
    blocks |= {each for each in model.modules() if type(each).__name__ in (denoiser._no_split_modules or ())}

    def make_unit(unit: nn.Module, dtype: torch.dtype) -> None:
        layers = ((layer, layer.named_parameters(recurse=False)) for layer in unit.modules())
        own = [(layer, key) for layer, parameters in layers for key, each in parameters if not is_sharded(each)]
        for layer, key in own:
            parameter = layer.get_parameter(key)
            if (values := read(names.pop(parameter))) is not None:
                parameter.data = values.to(ranks.device, parameter.dtype).to(torch.float32 if full else parameter.dtype)
        # Inputs keep their dtypes, as they do in a replica: rounding a timestep would change the log-probs.
        policy = MixedPrecisionPolicy(dtype if full else None, torch.float32, cast_forward_inputs=False)
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        if full:
            unit.register_forward_pre_hook(lambda *_: _ForThisCall.replace(own))

    def visit(module: nn.Module, outer: torch.dtype) -> None:
        """FSDP gathers a unit's trained weights in one dtype, so a layer of another becomes a unit of its own."""
        dtype = _unit_dtype(module, outer)
        is_unit = type(module).forward is not nn.Module.forward and (module in blocks or dtype != outer)
        for child in module.children():
            visit(child, dtype if is_unit else outer)
        if is_unit:
            make_unit(module, dtype)

    visit(model, torch.float32)
    model.register_forward_pre_hook(lambda *_: _check_same_call(ranks), prepend=True)
    # The warning is about changing an output in place, which no family does.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")


class _ForThisCall(torch.autograd.Function):
    """A gathered weight whose gradient reaches FSDP as soon as one call's backward pass has computed it.

    A loss may call the model several times, as guidance does. Autograd would then hold every block's whole gradient
    until it had gone through all the calls, and that is as large as the model.
    """

    @classmethod
    def replace(cls, parameters: list[tuple[Any, str]]) -> None:
        """Takes layers with their parameters' names. FSDP puts the shards back after the call."""
        for layer, key in parameters if torch.is_grad_enabled() else ():
            layer._parameters[key] = cls.apply(layer._parameters[key])

    @staticmethod
    def forward(context: Any, weight: Tensor) -> Tensor:
        context.weight = weight
        return weight.view_as(weight)

    @staticmethod
    def backward(context: Any, gradient: Any) -> None:
        weight = context.weight
        weight.grad = gradient.contiguous() if weight.grad is None else weight.grad + gradient


def _unit_dtype(module: nn.Module, outer: torch.dtype) -> torch.dtype:
    """The dtype of the module's own trained weights, else that of all those below it, else that of its surroundings."""
    own, below = ({each.dtype for each in module.parameters(deep) if each.requires_grad} for deep in (False, True))
    if len(own) > 1:
        raise ConfigError(f"shard: a {type(module).__name__} trains weights of two dtypes: set dtype: float32", "shard")
    return next(iter(own or below)) if own or len(below) == 1 else outer


def _check_same_call(ranks: Ranks) -> None:
    """Ranks that called the model unequally often would gather each other's wrong blocks, perhaps without an error."""
    if any(each != "forward" for each in ranks.exchange("forward")):
        raise RLServeError(
            "the ranks' samples need different numbers of calls to the denoiser, which a sharded one can't give: "
            "set update.micro_batch_size: 1, or shard: false"
        )


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def own_rows(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, in the same memory. That is all of one that isn't sharded."""
    detached = tensor.detach()
    return detached.to_local() if isinstance(detached, DTensor) else detached


def fill(target: Tensor, whole: Tensor) -> None:
    """Copies this rank's rows of `whole` into `target`."""
    if whole.shape != target.shape:
        raise ValueError(f"a tensor of shape {list(whole.shape)} can't fill one of {list(target.shape)}")
    if isinstance(target, DTensor):
        mesh = target.device_mesh
        whole = whole[math.ceil(len(whole) / mesh.size()) * mesh.get_local_rank() :][: len(own_rows(target))]
    own_rows(target).copy_(whole)


def whole_tensors(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Gathers the tensors a few at a time. Every rank must read all of them, if any is sharded."""
    return gather_stream(tensors.items(), _GATHER_BYTES, RANKS_TIMEOUT, drain=0)


def on_host(tensor: Tensor) -> Tensor:
    """A copy in host memory, which safetensors can write."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)

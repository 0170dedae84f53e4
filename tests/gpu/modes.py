"""torch's operations on the simulated GPU. To torch's C++ code, all of its tensors are on the CPU.

`Calls` sees what Python code asks for, and takes "cuda" out of it. `Kernels` sees each operation that results, holds
it to CUDA's rules, and places what it makes.
"""

import functools
import threading
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, _DisableTorchDispatch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.device import Block, block_of, device, storage_of, thread, use_workspace

aten = torch.ops.aten
CUDA, HOST = torch.device("cuda", 0), torch.device("cpu")
_COPIES = {aten.copy_, aten._to_copy, aten._foreach_copy_}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.linear, aten.matmul}
_JOINS = {aten.cat, aten.stack}  # elsewhere, a single number may stay on the host
_UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Call(threading.local):
    """The Python call that this thread is in."""

    args = ()
    to_device = None  # True or False if it names a device


_call = _Call()


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _within(func, args, kwargs, to_device, context):
    before = _call.args, _call.to_device
    _call.args, _call.to_device = context, to_device
    try:
        return func(*args, **kwargs)
    finally:
        _call.args, _call.to_device = before


class Calls(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if method := _METHODS.get(func):
            return method(*args, **kwargs)
        if func in _KEEP_ON_HOST:
            return _within(func, args, kwargs, None, ())
        if "device" not in kwargs and "pin_memory" not in kwargs:
            return _within(func, args, kwargs, None, (*args, *kwargs.values()))
        pin, asked = kwargs.pop("pin_memory", False), kwargs.get("device")
        kind = None if asked is None else "cuda" if isinstance(asked, int) else torch.device(asked).type
        if kind == "cuda":
            kwargs["device"] = HOST
        result = _within(func, args, kwargs, kind and kind == "cuda", args)
        if kind in ("cuda", "cpu") and isinstance(result, Tensor):
            result = to(result, kind)  # `torch.as_tensor` hands back the tensor that it was given
        return pin_memory(result) if pin else result


def _copy(tensor, to_device, **options):
    with DisableTorchFunction():
        return _within(aten._to_copy.default, (tensor,), options, to_device, ())


class _Transfer(torch.autograd.Function):
    """The gradient has to travel back."""

    @staticmethod
    def forward(context, tensor, to_device, options):
        context.back = not to_device, tensor.dtype
        return _copy(tensor, to_device, **options)

    @staticmethod
    def backward(context, gradient):
        return _copy(gradient, context.back[0], dtype=context.back[1]), None, None


def to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    if isinstance(kwargs.get("device"), int) or (args and isinstance(args[0], int)):
        return to(tensor, CUDA)
    target, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    dtype, layout = dtype or tensor.dtype, layout or torch.preserve_format
    if tensor.is_meta or (target is not None and target.type == "meta"):
        return tensor.to(HOST if target and target.type == "cuda" else target, dtype, copy=copy, memory_format=layout)
    if target is None or (target.type == "cuda") == bool(block_of(tensor)):
        return _within(tensor.to, (dtype,), {"copy": copy, "memory_format": layout}, None, ())
    options = {"dtype": dtype, "non_blocking": non_blocking, "memory_format": layout}
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Transfer.apply(tensor, target.type == "cuda", options)
    return _copy(tensor, target.type == "cuda", **options)


def pin_memory(tensor):
    if block_of(tensor):
        raise RuntimeError("cannot pin 'torch.cuda.FloatTensor' only dense CPU tensors can be pinned")
    if not is_pinned(tensor):
        tensor = tensor.clone()
        storage_of(tensor).pinned = True
    return tensor


def is_pinned(tensor):
    return hasattr(storage_of(tensor), "pinned")


def _on_host(method, copies):
    """For a method that reads a tensor's memory without any operation."""

    def read(tensor, *args, **kwargs):
        if block_of(tensor):
            if not (copies or kwargs.get("force")):
                raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
            tensor = _copy(tensor.detach(), False)
        _use_on_host(storage_of(tensor), write=False)
        with DisableTorchFunction(), _DisableTorchDispatch():
            return method(tensor, *args, **kwargs)

    return read


def _deepcopy(tensor, memo):
    if not block_of(tensor):
        return Tensor.__deepcopy__(tensor, memo)
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


_METHODS = {
    Tensor.to: to,
    Tensor.cpu: lambda tensor: to(tensor, HOST),
    Tensor.cuda: lambda tensor, device=None, non_blocking=False: to(tensor, CUDA, non_blocking=non_blocking),
    Tensor.type_as: to,
    Tensor.pin_memory: pin_memory,
    Tensor.is_pinned: is_pinned,
    Tensor.get_device: lambda tensor: 0 if block_of(tensor) else -1,
    Tensor.numpy: _on_host(Tensor.numpy, copies=False),
    Tensor.__array__: _on_host(Tensor.__array__, copies=False),
    Tensor.tolist: _on_host(Tensor.tolist, copies=True),
    Tensor.__repr__: _on_host(Tensor.__repr__, copies=True),
    Tensor.__deepcopy__: _deepcopy,
    torch._C._nn._parse_to: torch._C._nn._parse_to,
    torch.device: torch.device,
}
# The tensors that these make from a list or a number are on the host, wherever their other arguments are.
_KEEP_ON_HOST = {Tensor.__getitem__, Tensor.__setitem__}


def _use_on_host(storage, write, stream=None):
    """A copy that doesn't block is still filling or reading this memory until the host has waited for it.

    Another such copy, on `stream`, need only come after it.
    """

    def is_running(name):
        if (event := getattr(storage, name, None)) is None or event.query():
            return False
        return stream is None or not all(stream.is_after(*each) for each in event.clock.items())

    if is_running("filled"):
        device.fault("a copy read too early")
    if write and is_running("sent"):
        device.fault("a copy's source overwritten too early")


class _Facts(NamedTuple):
    written: tuple[tuple[int, str], ...]  # the positions and names of the arguments that it writes to
    launches: bool
    waits: bool
    custom: bool


@functools.cache
def _facts(func):
    arguments = enumerate(func._schema.arguments)
    only_metadata = (func.is_view and func is not aten.lift_fresh.default) or torch.Tag.inplace_view in func.tags
    return _Facts(
        written=tuple((i, each.name) for i, each in arguments if each.alias_info and each.alias_info.is_write),
        launches=not only_metadata,
        waits=bool(_READS_VALUES & set(func.tags)) or func in (aten.lift_fresh.default, aten.is_nonzero.default),
        custom=func.namespace not in ("aten", "prims"),
    )


class Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with DisableTorchFunction():
            return self._run(func, args, kwargs or {})

    def _run(self, func, args, kwargs):
        facts, packet = _facts(func), func.overloadpacket
        if not facts.launches:
            return _view(func, args, kwargs)
        inputs = _tensors((*args, *kwargs.values()))
        on_host = [each for each in inputs if not block_of(each)]
        on_device = [storage_of(each) for each in inputs if block_of(each)]
        outputs = _tensors([args[i] if i < len(args) else kwargs.get(name) for i, name in facts.written])
        written = [storage_of(each) for each in outputs]
        if facts.custom and on_device:  # a library's own operation, which may do anything inside
            with torch._C._EnableTorchFunction(), Calls(), self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)

        to_device = _makes_on_device(func, inputs, bool(on_device), kwargs)
        non_blocking = packet in _COPIES and (kwargs.get("non_blocking") or args[2:] == (True,))
        queued_on = thread.stream if non_blocking and (on_device or to_device) else None
        for tensor in on_host:
            _use_on_host(storage_of(tensor), storage_of(tensor) in written, queued_on)
        if not on_device and not to_device:
            return func(*args, **kwargs)
        if packet not in _COPIES:
            _check_devices(func, args, kwargs, on_host if on_device else [], written)
        if packet in _PRODUCTS:
            use_workspace()

        if packet in _COPIES:
            waits = not non_blocking and (not to_device or any(each.ndim or not on_device for each in on_host))
        elif packet in _INDEXING:
            waits = any(index.dtype == torch.bool or not block_of(index) for index in _tensors(args[1]))
        else:
            waits = facts.waits

        result = func(*args, **{name: value for name, value in kwargs.items() if name != "non_blocking"})
        results = _tensors([result])
        given = [] if func is aten.lift_fresh.default else [storage_of(each) for each in inputs]
        new = [storage_of(each) for each in results if not each.is_meta and storage_of(each) not in given]
        stream = thread.stream
        stream.launch()
        for storage in on_device:
            storage.block.use(stream, storage in written)
        for storage in new if to_device else ():
            storage.block = Block(storage.nbytes())
            if packet not in _UNINITIALISED:
                storage.block.use(stream, write=True)
        if non_blocking:
            _note_transfer(stream.record_event(), on_host, written, [] if to_device else new)
        if waits:
            stream.synchronize()
        if thread.graph is not None:
            thread.graph.add(func, (args, kwargs), results, on_device, written, new if to_device else [])
        return result


def _view(func, args, kwargs):
    result = func(*args, **kwargs)
    # Under inference mode, operations such as `reshape` arrive whole, and may make a copy.
    if isinstance(result, Tensor) and not block_of(result) and (source := block_of(args[0])) and not result.is_meta:
        storage = storage_of(result)
        storage.block = Block(storage.nbytes())
        thread.stream.launch()
        source.use(thread.stream, write=False)
        storage.block.use(thread.stream, write=True)
    return result


def _makes_on_device(func, inputs, any_on_device, kwargs):
    if "device" in kwargs and kwargs["device"] is not None and kwargs["device"].type == "meta":
        return False
    if not inputs or func is aten.lift_fresh.default:
        # Without a device, it is torch's own code that makes a tensor beside the call's arguments.
        return any(map(block_of, _tensors(_call.args))) if _call.to_device is None else _call.to_device
    if func is aten.copy_.default or func.overloadpacket in _INDEXING:
        return bool(block_of(inputs[0]))
    if _call.to_device is not None and ("device" in kwargs or func is aten._to_copy.default):
        return _call.to_device
    return any_on_device


def _check_devices(func, args, kwargs, on_host, written):
    if func.overloadpacket in _INDEXING and block_of(args[0]):
        on_host = [each for each in on_host if not any(each is index for index in args[1])]
    strays = [each for each in on_host if each.ndim or func.overloadpacket in _JOINS or storage_of(each) in written]
    if strays or kwargs.get("generator") is not None:
        device.fault("mixed devices")  # the caller may well swallow the error
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got cuda:0 and cpu")


def _note_transfer(event, on_host, written, new_on_host):
    for storage in new_on_host:
        storage.pinned = True
    for storage in (*map(storage_of, on_host), *new_on_host):
        if hasattr(storage, "pinned"):  # CUDA has finished with any other host memory when the call returns
            setattr(storage, "filled" if storage in written or storage in new_on_host else "sent", event)

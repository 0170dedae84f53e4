"""A recorder that stands in for CUDA's graphs on a CPU, and a request to record."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.diffusion.zoo import options

CASE = options("sd3", steps=5, window=[0, 1, 2, 3, 4], images=False, means=True, seed=0)
CPU = torch.device("cpu")


class Tape(TorchDispatchMode):
    """As in a CUDA graph, no Python code of the model runs again, and every tensor stays where it was."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.operations.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.operations:
                for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                    old.copy_(new)


class TapeRecorder:
    def __init__(self):
        self.captures = 0

    def record(self, work):
        self.captures += 1
        with Tape() as tape:
            result = work()
        return tape.replay, result

"""Makes one rank of a replica fail in the middle of a forward pass."""

import multiprocessing
import os
import time
import weakref

import torch
from torch import nn

KINDS = ("memory", "error", "hang", "death")


class Faults:
    """Made before the ranks start. Each calls `install`, and the test then arms it from the first rank."""

    def __init__(self):
        self._armed = multiprocessing.get_context("spawn").Array("i", [-1, 0, 0, 0])

    def __getstate__(self):
        return {"_armed": self._armed}

    def arm(self, rank, kind, times=1):
        """The fault strikes in the second feed-forward layer of a pass, after the ranks have exchanged tensors."""
        self._armed[:] = [rank, KINDS.index(kind), times, 0]

    @property
    def left(self):
        return self._armed[2]

    def install(self, rank):
        self.activations = weakref.WeakValueDictionary()  # of this rank's passes that failed

        def strike(module, inputs):
            target, kind, times, seen = self._armed[:]
            if target != rank or not times or type(module).__name__ != "FeedForward":
                return
            self._armed[2:] = [times - seen, 1 - seen]
            if seen:
                self.activations[id(inputs[0])] = inputs[0]
                _STRIKES[kind]()

        return nn.modules.module.register_module_forward_pre_hook(strike)


def _out_of_memory():
    raise torch.OutOfMemoryError("out of memory")


def _error():
    raise ArithmeticError("a seeded fault")


_STRIKES = (_out_of_memory, _error, lambda: time.sleep(600), lambda: os._exit(1))

"""A replica of several ranks without Ray: the first is this process, and the others are processes over gloo."""

import contextlib
import multiprocessing
import time

import torch.distributed as dist

from rlserve.config import ServeConfig
from rlserve.engine import Meeting, follow
from rlserve.errors import UnavailableError
from tests import local
from tests.gpu.simulator import simulated
from tests.local import Local


def _follow_in_turn(rank, pipe, prepare):
    if prepare is not None:
        prepare(rank)
    while True:
        config, device, asleep, address = pipe.recv()
        try:
            with simulated() if device == "cuda" else contextlib.nullcontext() as gpu:
                follow(config, device, asleep, address, rank)
            pipe.send(str(gpu.faults) if gpu and gpu.faults else None)
        except UnavailableError as error:
            pipe.send(str(error))


class Ranks:
    """Processes that are the further ranks of one replica after another. Each first calls `prepare(rank)`."""

    def __init__(self, size, prepare=None):
        context = multiprocessing.get_context("spawn")
        self.processes, self._pipes = [], []
        self.engine = self.config = None
        for rank in range(1, size):
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=_follow_in_turn, args=(rank, theirs, prepare), daemon=True))
            self.processes[-1].start()
            self._pipes.append(ours)

    def start(self, config, device="cpu", asleep=False, followers_config=None):
        """On the device "cuda", each further rank has a simulated GPU."""
        self.stop()
        self._meeting = Meeting()
        for pipe in self._pipes[: config.parallel.ranks - 1]:
            pipe.send((followers_config or config, device, asleep, self._meeting.address))
        self.config = config
        self.engine = local.load_engine(config, device, asleep, self._meeting.address)

    def stop(self):
        """Closes the replica, if there is one. Gives None for each rank that returned, or else its error."""
        if self.config is None:
            return []
        if self.engine is not None:
            self.engine.close()
        used = list(zip(self._pipes, self.processes, strict=True))[: self.config.parallel.ranks - 1]
        self.engine = self.config = None
        endings = [self._ending(pipe) if process.is_alive() else "dead" for pipe, process in used]
        deadline = time.monotonic() + 60
        while dist.is_initialized():  # the engine's thread ends the group
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return endings

    def close(self):
        try:
            self.stop()
        finally:
            for process in self.processes:
                process.kill()
                process.join()

    @staticmethod
    def _ending(pipe):
        assert pipe.poll(60), "a rank is still following"
        return pipe.recv()


class Spread(Local):
    """`Local` on those ranks. A process is a rank of one replica at a time, so using this one closes any other."""

    def __init__(self, ranks, model, **settings):
        self.ranks, self.config = ranks, ServeConfig(model=str(model), **settings)

    @property
    def engine(self):
        if self.ranks.config != self.config:
            self.ranks.start(self.config)
        return self.ranks.engine

    @property
    def family(self):
        return self.engine.executor.family

    @property
    def manager(self):
        return self.engine.executor.manager

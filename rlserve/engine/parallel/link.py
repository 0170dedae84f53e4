"""The connections between a replica's ranks. Every wait on them has a deadline, except an idle rank's for a command.

Commands and votes go over gloo, between the hosts, so a rank that waits for one uses neither a core nor its GPU.
Tensors on the devices go through torch's default process group. Ranks vote before each such collective, with its
memory already allocated. So a rank whose work has failed can say so, and never leaves the others waiting inside one.
"""

import contextlib
import io
import ipaddress
import os
import pickle
import socket
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlserve import devices
from rlserve.errors import UnavailableError, summary

DONE = sys.maxsize  # the vote of a rank whose work on this command has ended, well or badly
_TRIAL_VALUES = 1 << 18
_IDLE = timedelta(days=3650)  # gloo has no wait without a deadline


class Meeting:
    """The torch store at which a replica's or a job's ranks find each other. It listens on `host` while it is kept."""

    def __init__(self, host: str = "127.0.0.1") -> None:
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.port: int = listener.getsockname()[1]
        self.address = f"{host}:{self.port}"
        self._store = dist.TCPStore(host, self.port, is_master=True, master_listen_fd=listener.detach())


class Link:
    """One rank's end. After any failure every call raises `UnavailableError`, since the ranks may be out of step."""

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self.failure: str | None = None
        self.on_failure: Callable[[str], None] = lambda reason: None
        self.timeout = 0.0  # seconds, for each wait
        self._hosts: Any = None
        self._has_default_group = False

    def connect(self, meeting: str, startup_timeout: float, stall_timeout: float) -> None:
        """Waits for all ranks. `timeout` is then `startup_timeout`, until the caller lowers it."""
        host, _, port = meeting.rpartition(":")
        if ipaddress.ip_address(socket.getaddrinfo(host, port)[0][4][0]).is_loopback:
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # or they listen where other hosts reach them
                os.environ.setdefault(variable, "lo" if sys.platform == "linux" else "lo0")
        backends = "cpu:gloo"  # diffusers looks for "cpu" in it, to exchange sizes without waiting for the device
        if devices.is_accelerator(self.device):
            backends += f",{self.device.type}:{devices.collective_backend(self.device)}"
        self.timeout = startup_timeout
        with self.guard("while they met"):
            store = dist.TCPStore(host, int(port), timeout=self._deadline)
            self._hosts = dist.ProcessGroupGloo(dist.PrefixStore("hosts", store), self.rank, self.size, self._deadline)
            deadline = timedelta(seconds=stall_timeout)
            dist.init_process_group(backends, store=store, rank=self.rank, world_size=self.size, timeout=deadline)
            self._has_default_group = True

    def try_devices(self, all_to_all: bool) -> None:
        """NCCL connects and allocates at its first use. A fault in that should fail the start, and not a request."""
        with self.guard("in the first exchange between their devices"):
            values = torch.zeros(self.size, _TRIAL_VALUES, device=self.device)
            for source in range(self.size):
                dist.broadcast(values, source)
            if all_to_all:
                dist.all_to_all_single(torch.empty_like(values), values)
            devices.wait_for_stream(self.device)

    def send(self, rank: int, message: Any) -> None:
        """Tensors arrive in host memory."""
        with self.guard(f"in sending to rank {rank}"):
            _HostPickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(message)
            data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
            for part in (torch.tensor([len(data)]), data):
                self._hosts.send([part], rank, 0).wait(self._deadline)

    def receive(self, rank: int, idle: bool = False) -> Any:
        """An `idle` rank waits for as long as the sender lives."""
        with self.guard(f"in waiting for rank {rank}"):
            length = torch.zeros(1, dtype=torch.int64)
            self._hosts.recv([length], rank, 0).wait(_IDLE if idle else self._deadline)
            data = bytearray(int(length))
            self._hosts.recv([torch.frombuffer(data, dtype=torch.uint8)], rank, 0).wait(self._deadline)
            return pickle.loads(data)

    def vote(self, value: int) -> list[int]:
        """Every rank's value."""
        with self.guard("in waiting for each other"):
            votes = torch.zeros(self.size, dtype=torch.int64)
            votes[self.rank] = value
            self._hosts.allreduce(votes, dist.ReduceOp.SUM, self._deadline).wait()
            return votes.tolist()

    def broadcast(self, tensor: Tensor, source: int) -> None:
        with self.guard(f"in copying a tensor from rank {source}"):
            dist.broadcast(tensor, source)

    @contextlib.contextmanager
    def guard(self, when: str) -> Iterator[None]:
        """For whatever must succeed on all ranks or leaves them out of step."""
        if self.failure:
            raise UnavailableError(self.failure)
        try:
            yield
        except Exception as error:
            self.failure = self.failure or f"the replica's ranks lost each other {when}: {summary(error)}"
            self.on_failure(self.failure)
            raise UnavailableError(self.failure) from None

    def close(self) -> None:
        """Ends the connections, so that ranks which wait for this one fail at once."""
        self.failure = self.failure or "the replica's ranks have stopped"
        self._hosts = None
        if self._has_default_group:
            self._has_default_group = False
            dist.destroy_process_group()

    @property
    def _deadline(self) -> timedelta:
        return timedelta(seconds=self.timeout)


class _HostPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and devices.is_accelerator(value.device):
            return value.cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented

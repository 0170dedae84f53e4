"""What each process does in the tests that shard a model over two real ranks."""

import os
import sys

import torch
import torch.distributed as dist


def step(model, inputs, weights=None):
    model(inputs).sum().backward()
    optimizer = torch.optim.SGD(weights or [each for each in model.parameters() if each.requires_grad], lr=0.01)
    optimizer.step()
    return optimizer


def join_ranks(rank, store, kind):
    """Returns this rank's device."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if kind == "cuda" else torch.device("cpu")
    if kind == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if kind == "cuda" else "gloo", f"file://{store}", rank=rank, world_size=2)
    return device

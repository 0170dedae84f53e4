"""What a rank of a `RankPool` does to publish a toy denoiser that FSDP2 has sharded. It keeps its client and model."""

import contextlib
import functools
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import rlserve
from rlserve.client import publishing
from rlserve.client.client import Client
from rlserve.client.connection import Connection
from rlserve.client.over_http import HttpTransport
from rlserve.training.sharding import fill
from rlserve.weights import mirror, packing, sharding
from tests import toys

_clients = {}


@functools.cache
def _model():
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    model, mesh = toys.pipeline("sd3").transformer, init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.transformer_blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def publish(url, info, name, weights, options, bucket_bytes, how=None):
    """Gives the version and its digest. `info` is for a service that has no ingress to ask."""
    packing.BUCKET_BYTES, source = bucket_bytes, _model()
    for key, tensor in source.state_dict().items():
        fill(tensor, weights[key])
    if url not in _clients:
        _clients[url] = Client(Connection(HttpTransport(url, None), info, None)) if info else rlserve.connect(url)
    if how == "divided":  # as under verl, where every rank is given whole tensors
        source = sharding.divided((pair for pair in weights.items()), dist.group.WORLD, torch.device("cpu"))
    update = mirror.Mirror._update

    def dying(self, key, *rest, **more):
        return os._exit(9) if key == list(weights)[-1] else update(self, key, *rest, **more)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(sharding, "_exchange", side_effect=AssertionError("it gathered")))
        if how == "dies":  # a rank that isn't the dead one's neighbour waits until its deadline
            stack.enter_context(mock.patch.object(publishing, "_LEAST_WAIT", 2))
        if how == "dies" and dist.get_rank() == 1:
            stack.enter_context(mock.patch.object(mirror.Mirror, "_update", dying))
        policy = _clients[url].publish(name, source, **options)
    policy = policy if options.get("wait", True) else policy.result()
    return policy.version, policy.digest

"""Reading a trainer's model on two real ranks: every rank gets the digest of the unsharded model."""

from __future__ import annotations

import copy
import functools
import os

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from torch.utils._python_dispatch import TorchDispatchMode

from rlserve.errors import AdapterError, DeadlineError
from rlserve.lora.formats import read_adapter
from tests.ranks import join_ranks, step


class Traffic(TorchDispatchMode):
    """The size in bytes of each collective."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "c10d" in str(op):
            self.sizes.append((args[0][0] if isinstance(args[0], list) else args[0]).nbytes)
        return op(*args, **kwargs or {})


def build(device):
    # Ranks 1 and 3 don't divide by two, so shards are uneven and some are empty.
    torch.manual_seed(0)
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(63, 63), nn.Tanh()) for _ in range(2)), nn.Linear(63, 5))
    config = LoraConfig(r=3, lora_alpha=7, target_modules="all-linear", rank_pattern={"^2": 1}, init_lora_weights=False)
    return get_peft_model(blocks, config).to(device)


def wrappers(device):
    mesh = init_device_mesh(device.type, (2,))

    def fsdp(model, wraps=lambda module: type(module) is nn.Sequential, **keywords):
        policy = functools.partial(lambda_auto_wrap_policy, lambda_fn=wraps)
        return FullyShardedDataParallel(model, device_id=device, auto_wrap_policy=policy, **keywords)

    def fsdp2(model, mesh=mesh, **keywords):
        blocks = model.base_model.model
        blocks[0] = checkpoint_wrapper(blocks[0])
        fully_shard(blocks[0], mesh=mesh, **keywords)
        return fully_shard(model, mesh=mesh, **keywords)

    hybrid = init_device_mesh(device.type, (1, 2), mesh_dim_names=("replicas", "shards"))
    return {
        "DDP": nn.parallel.DistributedDataParallel,
        "FSDP": functools.partial(fsdp, use_orig_params=True),
        "FSDP around each factor": functools.partial(
            fsdp, wraps=lambda module: type(module) is nn.Linear and module.weight.requires_grad
        ),
        "FSDP without sharding": functools.partial(
            fsdp, use_orig_params=True, sharding_strategy=ShardingStrategy.NO_SHARD
        ),
        "FSDP2": fsdp2,
        "FSDP2 on a 2-D mesh": functools.partial(fsdp2, mesh=hybrid),
        "FSDP2 in bf16": functools.partial(fsdp2, mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
    }


def rank_main(rank, store, kind):
    device = join_ranks(rank, store, kind)
    plain = build(device)
    inputs = torch.randn(4, 63, device=device)
    before = read_adapter(plain)
    step(trained := copy.deepcopy(plain), inputs)
    after = read_adapter(trained)
    for name, wrap in wrappers(device).items():
        model = wrap(copy.deepcopy(plain))
        assert read_adapter(model).digest == before.digest, name
        with torch.no_grad():
            model(inputs)
        with Traffic() as traffic:
            assert read_adapter(model).digest == before.digest, name
        assert len(traffic.sizes) == (name not in ("DDP", "FSDP without sharding")), name
        assert sum(traffic.sizes) < 1.1 * before.nbytes, name
        step(model, inputs)
        if name != "FSDP2 in bf16":
            found = read_adapter(model).branches.buffer.view(torch.float32)
            torch.testing.assert_close(found, after.branches.buffer.view(torch.float32), msg=name)
    state = {key: tensor for key, tensor in model.state_dict().items() if "lora_" in key}
    assert read_adapter(state, config=plain.peft_config).digest == read_adapter(model).digest
    for name in ("DDP", "FSDP", "FSDP2"):
        unfrozen = wrappers(device)[name](copy.deepcopy(plain).requires_grad_(True))
        assert read_adapter(unfrozen).digest == before.digest, name
        with torch.no_grad():
            unfrozen(inputs)
        assert read_adapter(unfrozen).digest == before.digest, name
        step(unfrozen, inputs)
        with pytest.raises(AdapterError, match=r"most of the base weights.*full=True"):
            read_adapter(unfrozen)
    if kind == "cpu":
        spare = dist.new_group()
        if rank == 0:
            with pytest.raises(DeadlineError, match="every rank"):
                read_adapter(model, timeout=0.2)
        dist.barrier(spare)
    os._exit(0)  # the abandoned collective would hold up an orderly end


@pytest.mark.parametrize(
    "kind", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.cuda)]
)
def test_every_rank_reads_the_whole_adapter(kind, tmp_path):
    if kind == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    # The fork server imports this module once for both ranks.
    torch.multiprocessing.set_forkserver_preload([__name__])
    torch.multiprocessing.start_processes(rank_main, (tmp_path / "store", kind), 2, start_method="forkserver")


def test_compiled_and_checkpointed_models():
    model = build("cpu")
    expected = read_adapter(model).digest
    blocks = model.base_model.model
    blocks[0], blocks[2] = torch.compile(blocks[0], backend="eager"), checkpoint_wrapper(blocks[2])
    assert read_adapter(torch.compile(model, backend="eager")).digest == expected

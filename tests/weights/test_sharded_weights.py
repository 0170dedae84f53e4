"""Whole tensors from a trainer on two real ranks: every rank gets those of the unsharded model."""

import contextlib
import copy
import functools
import os
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlserve.errors import AdapterError, DeadlineError
from rlserve.lora.formats import read_adapter
from rlserve.lora.table import LayerTable
from rlserve.weights import packing
from rlserve.weights.sources import can_read_again, named_tensors
from tests.ranks import join_ranks, step

BUCKET = 32 << 10


class Meter(TorchDispatchMode):
    """Counts the collectives, and the most bytes that operations had allocated at any one time."""

    def __init__(self):
        super().__init__()
        self.collectives = 0
        self.peak = 0
        self._live = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.collectives += "c10d" in str(op)
        if type(result) is torch.Tensor and not op.is_view and not any(result is each for each in tree_leaves(args)):
            self._live[result.untyped_storage()] = result.nbytes
            if sum(self._live.values()) > self.peak:
                time.sleep(0.05)  # on a busy machine, gloo's thread may not have let go of an earlier buffer yet
            self.peak = max(self.peak, sum(self._live.values()))
        return result


def build(device):
    # Odd sizes make uneven shards, and the last layer's are empty on one rank.
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(63, 63), nn.LayerNorm(63)) for _ in range(24)]
    model = nn.Sequential(nn.Sequential(*blocks[:12]), nn.Sequential(*blocks[12:]), nn.Linear(63, 1))
    blocks[3].register_buffer("saved", torch.randn(5))
    blocks[3].register_buffer("steps", torch.tensor(3))
    blocks[3].register_buffer("unsaved", torch.randn(5), persistent=False)
    blocks[1][1].weight = blocks[0][1].weight
    return model.to(device)


def wrappers(device):
    def is_half(module):  # much larger than a bucket, so that gathering a whole unit would show
        return type(module) is nn.Sequential and len(module) == 12

    def fsdp(model, **keywords):
        policy = functools.partial(lambda_auto_wrap_policy, lambda_fn=is_half)
        return FullyShardedDataParallel(model, device_id=device, auto_wrap_policy=policy, **keywords)

    def fsdp2(model, **keywords):
        for module in [*filter(is_half, model.modules()), model]:
            fully_shard(module, mesh=init_device_mesh(device.type, (2,)), **keywords)
        return model

    return {
        "DDP": nn.parallel.DistributedDataParallel,
        "FSDP": fsdp,
        "FSDP with original parameters": functools.partial(fsdp, use_orig_params=True),
        "FSDP in bf16": functools.partial(fsdp, mixed_precision=MixedPrecision(torch.bfloat16)),
        "FSDP2": fsdp2,
        "FSDP2 in bf16": functools.partial(fsdp2, mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
    }


def assert_gives(source, table, plain, label, tolerance=0):
    found = dict(named_tensors(source, table.tensors, 30))
    found.pop("0.3.steps", None)
    expected = {name: plain.state_dict()[name] for name in table.tensors.tensors}
    assert list(found) == list(expected), label
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0, msg=label)


def check_full_weights(plain, inputs, table):
    step(trained := copy.deepcopy(plain), inputs)
    size = sum(tensor.nbytes for tensor in plain.state_dict().values())
    for name, wrap in wrappers(inputs.device).items():
        model = wrap(copy.deepcopy(plain))
        assert_gives(model, table, plain, name)
        assert can_read_again(model) == (name == "DDP"), name
        with torch.no_grad():
            model(inputs)
        assert_gives(model, table, plain, name)
        with Meter() as meter:
            for _ in named_tensors(model, table.tensors, 30):
                pass
        if name != "DDP":
            assert BUCKET <= meter.peak <= 3 * BUCKET < size / 4, (name, meter.peak)
            assert 2 <= meter.collectives <= size // BUCKET + 2, (name, meter.collectives)
        if "bf16" not in name:
            step(model, inputs)
            assert_gives(model, table, trained, name, 1e-5)
    for source in model.state_dict(), iter(model.state_dict().items()):
        assert_gives(source, table, plain, "DTensors")
    mesh = init_device_mesh(inputs.device.type, (2,))
    by_columns = {key: distribute_tensor(t, mesh, [Shard(1)]) for key, t in plain.state_dict().items() if t.dim() == 2}
    assert_gives(plain.state_dict() | by_columns, table, plain, "tensor parallel")


def check_merged_adapters(plain, inputs, table):
    adapted = get_peft_model(copy.deepcopy(plain), LoraConfig(r=3, target_modules=["0.0.0"], init_lora_weights=False))
    merged = copy.deepcopy(adapted).merge_and_unload()
    model = wrappers(inputs.device)["FSDP with original parameters"](adapted)
    with pytest.raises(AdapterError, match="isn't merged"):
        next(named_tensors(model, table.tensors, 30))
    with FullyShardedDataParallel.summon_full_params(model):
        adapted.merge_adapter()
        assert_gives(model, table, merged, "merged into gathered copies")
    assert_gives(model, table, merged, "merged and written back")


def check_trained_tensors(plain, inputs, table):
    config = LoraConfig(r=3, target_modules=["0.0.0"], modules_to_save=["1.11"], bias="all", init_lora_weights=False)
    adapted = get_peft_model(copy.deepcopy(plain), config)
    adapted.base_model.model[0][5][0].weight.requires_grad_(True)
    expected = read_adapter(copy.deepcopy(adapted), table=table)
    assert {"1.11.0.weight", "0.5.0.weight", "2.bias"} <= expected.whole.shapes.keys()
    for name in "DDP", "FSDP with original parameters", "FSDP2":
        wrap = wrappers(inputs.device)[name]
        model = wrap(copy.deepcopy(adapted))
        with torch.no_grad():
            model(inputs)
        assert read_adapter(model).digest == expected.digest, name
        # Never frozen, and only one rank has a shard of the weight that is trained.
        model = wrap(get_peft_model(copy.deepcopy(plain), LoraConfig(r=3, target_modules=["0.0.0"])).requires_grad_())
        assert read_adapter(model).whole is None, name
        step(model, inputs, [each for key, each in model.named_parameters() if key.endswith("model.2.bias")])
        assert set(read_adapter(model).whole.shapes) == {"2.bias"}, name


def check_failing_ranks(plain, inputs, table):
    model = wrappers(inputs.device)["FSDP2"](copy.deepcopy(plain))
    for source in (
        model,
        ((key, t.full_tensor() if hasattr(t, "full_tensor") else t) for key, t in model.state_dict().items()),
    ):
        if dist.get_rank() == 1:  # as if its first send had raised
            with contextlib.closing(named_tensors(source, table.tensors, 30)) as pairs:
                next(pairs)
        else:
            assert_gives(source, table, plain, "beside a rank that failed")
        assert_gives(model, table, plain, "after a rank failed")
    if inputs.device.type == "cpu":
        spare = dist.new_group()
        if dist.get_rank() == 0:
            with pytest.raises(DeadlineError, match="every rank"):
                next(named_tensors(model, table.tensors, 0.2))
        dist.barrier(spare)


def rank_main(rank, store, kind):
    packing.BUCKET_BYTES = BUCKET
    device = join_ranks(rank, store, kind)
    plain = build(device)
    inputs = torch.randn(4, 63, device=device)
    for check in check_full_weights, check_merged_adapters, check_trained_tensors, check_failing_ranks:
        check(plain, inputs, LayerTable.of(plain))
    os._exit(0)  # the abandoned collective would hold up an orderly end


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_every_rank_reads_the_whole_tensors(kind, tmp_path):
    if kind == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    torch.multiprocessing.set_forkserver_preload([__name__])
    torch.multiprocessing.start_processes(rank_main, (tmp_path / "store", kind), 2, start_method="forkserver")

"""One rank of test_parallel.py: `python -m tests.vllm.rank RANK WORLD STORE`."""

from __future__ import annotations

import copy
import sys
from datetime import timedelta

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.functional import scaled_dot_product_attention, silu
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.layers import linear as parallel
from vllm.platforms import current_platform

from rlserve.errors import AdapterError
from rlserve.lora import DiffusionLoRAManager, LoRARequest
from rlserve.lora.formats import read_adapter

WIDTH, HEAD, HEADS, HIDDEN = 24, 8, 4, 16
ADDED = ["add_q_proj", "add_k_proj", "add_v_proj"]
CASES = [
    {"target_modules": "all-linear"},
    {"target_modules": ["to_v", "add_k_proj", "w3"]},
    {"target_modules": "all-linear", "rank_pattern": {"to_k": 2}, "alpha_pattern": {"w1": 1}},
    {"target_modules": "all-linear", "use_dora": True},
]


def attend(q, k, v):
    q, k, v = (one.unflatten(-1, (-1, HEAD)).transpose(1, 2) for one in (q, k, v))
    return scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2)


class Plain(nn.Module):
    def __init__(self, kv_heads):
        super().__init__()
        for names in (["to_q", "to_k", "to_v"], ADDED):
            for name, heads in zip(names, (HEADS, kv_heads, kv_heads), strict=True):
                self.add_module(name, nn.Linear(WIDTH, heads * HEAD))
        self.to_out = nn.Sequential(nn.Linear(HEADS * HEAD, WIDTH))
        self.w1, self.w3, self.w2 = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.gathered, self.scattered, self.replicated, self.ordinary = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        own = attend(self.to_q(x), self.to_k(x), self.to_v(x))
        x = self.to_out(own + attend(self.add_q_proj(x), self.add_k_proj(x), self.add_v_proj(x)))
        x = x + self.w2(silu(self.w1(x)) * self.w3(x))
        return self.ordinary(self.replicated(self.scattered(self.gathered(x))))


class Packed(nn.Module):
    """`Plain` as vLLM-Omni would build it. vLLM's own loaders shard the weights."""

    def __init__(self, plain, kv_heads):
        super().__init__()
        self.to_qkv, self.add_kv_proj = (parallel.QKVParallelLinear(WIDTH, HEAD, HEADS, kv_heads) for _ in range(2))
        self.to_out = parallel.RowParallelLinear(HEADS * HEAD, WIDTH)
        self.w13 = parallel.MergedColumnParallelLinear(WIDTH, [HIDDEN, HIDDEN])
        self.w2 = parallel.RowParallelLinear(HIDDEN, WIDTH, skip_bias_add=True)
        self.gathered = parallel.ColumnParallelLinear(WIDTH, WIDTH, gather_output=True, return_bias=False)
        self.scattered = parallel.RowParallelLinear(WIDTH, WIDTH, input_is_parallel=False, return_bias=False)
        self.replicated = parallel.ReplicatedLinear(WIDTH, WIDTH, return_bias=False)
        self.ordinary = copy.deepcopy(plain.ordinary)
        self.stacked_params_mapping = [
            *((".to_qkv.", f".to_{shard}.", shard) for shard in "qkv"),
            *((".add_kv_proj", f".add_{shard}_proj", shard) for shard in "qkv"),
            (".w13", ".w3", 1),
            (".w13", ".w1", 0),
        ]
        for key, value in plain.state_dict().items():
            name, shard = f".{key}".replace("to_out.0", "to_out"), []
            for packed, part, shard_id in self.stacked_params_mapping:
                if not shard and part in name:
                    name, shard = name.replace(part, packed), [shard_id]
            parameter = self.get_parameter(name[1:])
            if hasattr(parameter, "weight_loader"):
                parameter.weight_loader(parameter, value, *shard)
        for module in self.children():
            module.cpu_linear = nn.functional.linear  # the CUDA wheel has none of vLLM's CPU kernels

    def forward(self, x):
        own, added = (layer(x)[0].split(layer.output_partition_sizes, -1) for layer in (self.to_qkv, self.add_kv_proj))
        x = self.to_out(attend(*own) + attend(*added))[0]
        gate, up = self.w13(x)[0].chunk(2, -1)
        x = x + sum(self.w2(silu(gate) * up))
        return self.ordinary(self.replicated(self.scattered(self.gathered(x))))


def trained(plain, **options):
    config = LoraConfig(r=4, lora_alpha=7, init_lora_weights=False, **options)
    reference = get_peft_model(copy.deepcopy(plain), config).eval()
    for name, parameter in reference.named_parameters():
        if "magnitude" in name:
            parameter.mul_(0.7 + 0.6 * torch.rand(parameter.shape))
    return read_adapter(reference), reference


def same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


def check(kv_heads):
    x, block = torch.randn(2, 5, WIDTH), Plain(kv_heads)
    plain, packed = nn.Sequential(block), nn.Sequential(Packed(block, kv_heads))
    same(packed(x), plain(x))
    for exact in (False, True):
        manager = DiffusionLoRAManager(nn.ModuleDict({"transformer": packed}), exact=exact)
        for options in CASES:
            adapter, reference = trained(plain, **options)
            assert not torch.allclose(reference(x), plain(x), atol=1e-3)
            manager.set_active_adapter(LoRARequest("policy", 1, adapter=adapter))
            same(packed(x), reference(x))
        with pytest.raises(AdapterError, match="to_k"):
            manager.add_adapter(LoRARequest("wide", 2, adapter=trained(nn.Sequential(Plain(4)), **CASES[0])[0]))
        manager.remove_adapter(1)
        same(packed(x), plain(x))

    # An adapter trained on the packed layer itself.
    whole = nn.Linear(WIDTH, 2 * HIDDEN)
    whole.load_state_dict(
        {key: torch.cat([one, block.w3.state_dict()[key]]) for key, one in block.w1.state_dict().items()}
    )
    adapter, reference = trained(nn.Sequential(nn.ModuleDict({"w13": whole})), target_modules=["w13"])
    layer = packed[0].w13
    manager.activate([(adapter, 1.0)])
    expected = reference.base_model.model[0].w13(x).unflatten(-1, (2, layer.tp_size, -1))[..., layer.tp_rank, :]
    same(layer(x)[0], expected.flatten(2))
    manager.activate([None])

    adapter, reference = trained(plain, **CASES[-1])
    manager.fuse(adapter)
    same(packed(x), reference(x))


def main(rank, world, store):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    # This sets up vLLM's CPU engine, which needs Triton. The layers don't.
    type(current_platform).check_and_update_config = lambda *_: None
    with set_current_vllm_config(VllmConfig()), torch.no_grad():
        init_distributed_environment(world, rank, f"file://{store}", rank, "gloo", timedelta(seconds=120))
        initialize_model_parallel(world, backend="gloo")
        for kv_heads in (2, 1):  # one key head is held by both ranks
            check(kv_heads)
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])

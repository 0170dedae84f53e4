"""Loading a model with two denoisers and layers kept in float32, and telling such models apart."""

import pytest
import torch

from rlserve.diffusion.loading.identity import base_checksum
from rlserve.diffusion.loading.memory import weigh
from rlserve.diffusion.models import check_packages, inspect_model
from rlserve.errors import ConfigError
from tests import toys
from tests.diffusion.zoo import loaded_bytes
from tests.loading import load_denoiser, load_denoisers


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return str(toys.save("wan-a14b", tmp_path_factory.mktemp("wan")))


def test_the_checksum_covers_both_in_order_with_their_float32_layers(wan):
    both = load_denoisers(wan, torch.bfloat16)
    first, second = both["transformer"], both["transformer_2"]
    checksum = base_checksum(both, "bfloat16")
    assert base_checksum(load_denoisers(wan, torch.float32), "bfloat16") == checksum
    assert base_checksum(torch.nn.ModuleDict(both), "bfloat16") == checksum
    assert base_checksum({"transformer": second, "transformer_2": first}, "bfloat16") != checksum
    alone = load_denoiser(wan, torch.bfloat16, name="transformer_2")
    assert base_checksum(alone, "bfloat16") == base_checksum({"transformer_2": second}, "bfloat16")
    assert base_checksum(both | {"transformer_2": toys.add_lora(second)}, "bfloat16") == checksum
    assert base_checksum(both | {"transformer_2": alone.to(torch.bfloat16)}, "bfloat16") != checksum


def test_the_estimate_counts_both_and_the_float32_vae(wan):
    weights = weigh(wan, torch.bfloat16)
    assert weights.components == loaded_bytes(wan, torch.bfloat16)
    assert weights.denoisers == ["transformer", "transformer_2"]


def test_a_familys_missing_package_stops_only_a_replica(wan, monkeypatch):
    monkeypatch.setattr("rlserve.diffusion.loading.checkpoint.find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=r"WanPipeline\) needs ftfy.*pip install 'rlserve\[video\]'"):
        check_packages(wan)
    assert inspect_model(wan)[0].prompt_bytes >= 512 * 32 * 4

"""A rank's side of a full-weight sync, against the real client and publisher without Ray."""

import asyncio
import sys
from types import SimpleNamespace

import diffusers
import pytest
import torch

from rlserve.errors import UnavailableError
from rlserve.integrations.verl import sync
from rlserve.integrations.verl.server import Server
from tests import toys
from tests.local import Local
from tests.serving.in_process import in_process
from tests.verl.jobs import job, trained


def exported(model):
    """As verl-omni's FSDP engine gives a model."""
    state = model.state_dict()
    return ((f"transformer.{name}", each.to(torch.bfloat16, non_blocking=True)) for name, each in state.items())


def run_sync(weights):
    asyncio.run(sync.publish(weights, True, None, 1))


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    monkeypatch.setattr(sync, "get_torch_device", lambda: torch.cpu)


def test_wans_first_denoiser_keeps_its_float32_layers_and_the_second_is_frozen(tmp_path, monkeypatch):
    folder, model = toys.save("wan-a14b", tmp_path / "model"), trained(0, "wan-a14b")
    server = Server(job(attach="toy"))
    with (
        Local(folder, dtype="bfloat16") as local,
        in_process(tmp_path, monkeypatch, local.engine, model=str(folder), dtype="bfloat16") as service,
    ):
        monkeypatch.setattr("rlserve.integrations.verl.server.server_name", lambda: "toy")
        monkeypatch.setattr(sync, "ask_server", lambda method, *args: getattr(server, method)(*args))
        monkeypatch.setattr(sync, "_connect", lambda *_: service.connect())
        run_sync(exported(model))
    model.save_pretrained(tmp_path / "trained")
    [stored] = (tmp_path / "state").rglob("v1")
    ours, expected = (
        diffusers.WanTransformer3DModel.from_pretrained(each, torch_dtype=torch.bfloat16).state_dict()
        for each in (stored / "transformer", tmp_path / "trained")
    )
    assert {each.dtype for each in expected.values()} == {torch.float32, torch.bfloat16}
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def test_the_stream_is_drained_even_if_nothing_could_be_sent(monkeypatch):
    async def dead(*_):
        raise UnavailableError("died")

    monkeypatch.setattr(sync, "ask_server", dead)
    weights = exported(trained(0))
    with pytest.raises(UnavailableError):
        run_sync(weights)
    assert next(weights, None) is None


def test_only_the_exports_own_cast_is_left_out():
    third = torch.tensor(1 / 3)

    def weights():
        yield "exported", third.to(torch.bfloat16, non_blocking=True)
        yield "computed", third.to(torch.bfloat16)

    seen = [(each.dtype, third.to(torch.bfloat16, non_blocking=True).dtype) for _, each in sync._unrounded(weights())]
    assert seen == [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.bfloat16)]


@pytest.mark.parametrize("merges", [False, True])
def test_lora_merge_stays_on_where_the_engine_can_merge(merges, monkeypatch):
    engine = SimpleNamespace(**{"_merged_lora_per_tensor_param": None} if merges else {})
    monkeypatch.setitem(sys.modules, sync._ENGINE_MODULE, SimpleNamespace(DiffusersFSDPEngine=engine))
    sync.skip_unsupported_merge(config := {"lora": {"merge": True}})
    assert config["lora"]["merge"] is merges

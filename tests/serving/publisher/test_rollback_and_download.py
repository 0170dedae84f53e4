"""A version that the service still has is published again, or copied to a folder that PEFT or diffusers opens."""

import diffusers
import pytest
import torch
from peft import PeftModel
from PIL import Image
from safetensors.torch import save

from rlserve.cli import main
from rlserve.client.connection import wait_for
from rlserve.errors import GoneError, InvalidRequestError, RLServeError, StorageError, UnavailableError
from rlserve.serving.publisher import actor
from tests import toys
from tests.diffusion.weights import tune
from tests.local import Local
from tests.service import QUICK, Reference, difference
from tests.serving.in_process import in_process


def opens_as(folder, state, subfolder="transformer"):
    loaded = diffusers.AutoModel.from_pretrained(str(folder), subfolder=subfolder).state_dict()
    return loaded.keys() == state.keys() and all(torch.equal(loaded[name], state[name]) for name in state)


def test_a_rollback_is_a_new_version_with_the_old_weights(either, tuned, references):
    old = either.publish("a", tuned[0].model, full=True, step=1, keep=2)
    either.publish("a", tuned[1].model, full=True, step=2)
    back = either.publish("a", old, step=1)
    assert (back.version, back.digest, back.step) == (3, old.digest, 1) and tuned[0].is_served(either, "a")
    assert either.publish("a", old, step=1) == back
    with pytest.raises(GoneError):
        either.publish("a", old, step=4)
    with pytest.raises(InvalidRequestError, match="leave out partial"):
        either.publish("a", back, partial=True)
    copy = either.publish("copy", either.publish("lora", references[0].model))
    assert difference(copy.generate("a", seed=1, **QUICK)[0], references[0].image("a", 1)) <= 1


def test_a_rollback_that_pushed_its_source_out_survives_the_loss_of_its_reply(served, references, monkeypatch):
    client = served.connect()
    old = client.publish("a", references[0].model, keep=2)
    client.publish("a", references[1].model)
    republish = client._transport.republish

    async def lost(*arguments):
        monkeypatch.setattr(client._transport, "republish", republish)
        await republish(*arguments)
        raise UnavailableError("lost the reply")

    monkeypatch.setattr(client._transport, "republish", lost)
    assert client.publish("a", old).version == 3


@pytest.mark.slow
def test_a_rollback_as_a_form(served, call, references):
    first, _ = (served.publish("a", each.model, keep=3) for each in references[:2])
    for form, status in [({"source": "a@9"}, 409), ({"source": "a@x"}, 400), ({"source": "a@1", "digest": "0"}, 410)]:
        assert call("POST", "/v1/adapters/a/republish", data=form).status_code == status
    record = call("POST", "/v1/adapters/a/republish", data={"source": "a@1", "if_version": 2}).json()
    assert (record["version"], record["digest"]) == (3, first.digest)


@pytest.mark.slow
def test_downloads_open_in_diffusers_and_peft(either, tuned, references, tmp_path):
    old = either.publish("a", tuned[0].model, full=True, keep=2)
    part = {"proj_out.weight": tuned[1].state["proj_out.weight"]}
    either.publish("a", part, full=True, frozen=True, durable=False)
    assert either.download("a", tmp_path / "new" / "old", version=1) == old
    assert opens_as(tmp_path / "new" / "old", tuned[0].state)
    base = Reference()
    either.download("a", tmp_path / "newest")
    assert opens_as(tmp_path / "newest", base.pipeline.transformer.state_dict() | part)
    either.publish("lora", references[0].model)
    (tmp_path / "empty").mkdir()
    either.download("lora", tmp_path / "empty")
    PeftModel.from_pretrained(base.pipeline.transformer, tmp_path / "empty")
    assert difference(base.image("a", 1), references[0].image("a", 1)) <= 1
    (loaded := Reference()).pipeline.load_lora_weights(tmp_path / "empty")
    assert difference(loaded.image("a", 1), references[0].image("a", 1)) <= 1
    assert not list(tmp_path.rglob(".*")) and either.status()["leases"] == 0


def test_a_download_keeps_its_version_while_it_is_replaced(served, tuned, tmp_path, monkeypatch):
    client = served.connect()
    client.publish("a", tuned[0].model, full=True)
    read = client._transport.read_version_file

    async def replaced(*arguments):
        monkeypatch.setattr(client._transport, "read_version_file", read)
        await client.publish_async("a", tuned[1].model, full=True)
        await served.publisher._writer.sweep()
        return await read(*arguments)

    monkeypatch.setattr(actor, "_PIECE_BYTES", 20_000)
    monkeypatch.setattr(client._transport, "read_version_file", replaced)
    assert client.download("a", tmp_path / "out").version == 1 and opens_as(tmp_path / "out", tuned[0].state)


@pytest.mark.parametrize("full", [False, True])
def test_a_wrong_download_writes_nothing(served, tuned, references, tmp_path, monkeypatch, full):
    client = served.connect()
    client.publish("a", (tuned if full else references)[0].model, full=full)
    read, listing = client._transport.read_version_file, client._transport.version_files

    async def flipped(name, version, path, offset):
        piece = await read(name, version, path, offset)
        return piece[:-4] + bytes([piece[-4] ^ 1]) + piece[-3:] if path.endswith(".safetensors") else piece

    async def without_a_file(*arguments):
        files = await listing(*arguments)
        del files[next(path for path in files if path.endswith(".safetensors"))]
        return files

    async def escaping(*arguments):
        return await listing(*arguments) | {"../../outside": 0}

    for method, wrong, error, message in [
        ("read_version_file", flipped, StorageError, "damaged"),
        ("version_files", without_a_file, StorageError, "damaged"),
        ("version_files", escaping, RLServeError, "a file that no version has"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(error, match=message):
            patch.setattr(client._transport, method, wrong)
            client.download("a", tmp_path / "out")
        assert not list(tmp_path.iterdir())


def test_a_download_leaves_a_users_files_alone(served, references, tmp_path):
    served.publish("a", references[0].model)
    (mine := tmp_path / "adapter_config.json").write_text("mine")
    for folder, error in [(tmp_path, InvalidRequestError), (mine, InvalidRequestError), (mine / "x", StorageError)]:
        with pytest.raises(error):
            served.connect().download("a", folder)
    assert list(tmp_path.iterdir()) == [mine] and mine.read_text() == "mine"


@pytest.mark.slow
def test_the_commands_publish_roll_back_compare_and_export_full_weights(served, tuned, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tuned[0].model.save_pretrained("one")
    tuned[1].model.save_pretrained("two")
    assert main(["publish", "a", "one", "--full", "--keep", "3"]) == 0
    assert main(["publish", "a", "two", "--full", "--no-durable", "--frozen", "proj_out"]) == 0
    assert not served.connect().status()["adapters"][0]["durable"]
    assert main(["publish", "a", "a@1"]) == 0
    assert "a is at version 3" in capsys.readouterr().out
    flags = "--seed 1 --steps 3 --max-sequence-length 16 --out images"
    assert main(f"generate a --lora a@2 --lora a {flags}".split()) == 0
    for column, expected in [
        ("a@2", tuned[1].expected),
        ("a@3", tuned[0].expected),
        ("base", Reference().image("a", 1)),
    ]:
        assert difference(Image.open(f"images/{column}/00000-0.png"), expected) <= 1
    assert main(["export", "a@2", "out"]) == 0 and opens_as(tmp_path / "out", tuned[1].state)
    assert main(["export", "a", "out.safetensors"]) == 1
    assert "diffusers folder" in capsys.readouterr().err
    assert main(["export", "one", "out.safetensors"]) == 1
    assert "--model" in capsys.readouterr().err


@pytest.mark.slow
def test_an_adapter_exported_from_the_service_loads_in_diffusers(served, references, tmp_path):
    served.publish("a", references[0].model)
    assert main(["export", "a", str(tmp_path / "a.safetensors"), "--url", "http://127.0.0.1"]) == 0
    base = Reference()
    base.pipeline.load_lora_weights(tmp_path / "a.safetensors")
    assert difference(base.image("a", 1), references[0].image("a", 1)) <= 1


@pytest.mark.slow
def test_two_denoisers_go_up_as_files_and_come_back_as_subfolders(tmp_path, monkeypatch):
    folder = toys.save("wan-a14b", tmp_path / "model")
    pipeline = toys.pipeline("wan-a14b")
    states = {name: tune(getattr(pipeline, name), 1).state_dict() for name in ("transformer", "transformer_2")}
    with Local(folder) as local, in_process(tmp_path, monkeypatch, local.engine, model=str(folder)) as service:
        client = service.connect(http=True)
        files = [("weights", (f"{name}/shard.safetensors", save(state))) for name, state in states.items()]
        record = wait_for(client._transport._http.post("/v1/adapters/a", files=files, data={"full": "true"})).json()
        assert client.publish("b", pipeline, full=True).digest == record["digest"]
        client.download("b", tmp_path / "out")
    assert all(opens_as(tmp_path / "out", state, name) for name, state in states.items())

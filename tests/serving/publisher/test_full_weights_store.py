"""What the publisher keeps of full weights, on the disk and in the object store, and what survives what."""

import asyncio
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from diffusers import SD3Transformer2DModel

from rlserve import errors, files
from rlserve.client.connection import submit, wait_for
from rlserve.diffusion.request import ImageRequest
from rlserve.lora.formats import read_adapter, write_peft
from rlserve.protocol.messages import Lora
from rlserve.serving import gateway, rpc
from rlserve.serving.publisher import resident
from rlserve.waiting import retry
from rlserve.weights import packing
from tests import toys
from tests.local import Local
from tests.service import QUICK, Reference, difference, eventually
from tests.serving.in_process import in_process
from tests.serving.publisher.full_disk import full_disk
from tests.serving.publisher.power_cut import watched_disk


@pytest.fixture
def toy(sd3, engine, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "BUCKET_BYTES", 64 << 10)
    with in_process(tmp_path, monkeypatch, engine, model=str(sd3), lease_seconds=1) as service:
        yield service


@pytest.fixture(scope="module")
def trained():
    """Three pipelines, whose denoisers differ in every tensor."""
    references = [Reference() for _ in range(3)]
    for seed, reference in enumerate(references):
        generator = torch.Generator().manual_seed(seed)
        for tensor in reference.pipeline.transformer.state_dict().values():
            tensor += 0.05 * torch.randn(tensor.shape, generator=generator)
        reference.weights = reference.pipeline.transformer.state_dict()
        reference.nbytes = sum(tensor.nbytes for tensor in reference.weights.values())
    return references


def serves(client, lora, reference):
    return difference(client.generate("a", lora=lora, seed=1, **QUICK)[0], reference.image("a", 1)) <= 1


def folder_of(client, name):
    return Path(next(each["path"] for each in client.status()["adapters"] if each["name"] == name))


def leftovers(toy):
    return sorted(path.name for path in (toy.config.state_dir / "adapters").glob("**/*") if "partial" in path.name)


def test_diffusers_opens_a_stored_version_with_its_frozen_tensors(toy, trained):
    client = toy.connect()
    given = {key: value for key, value in trained[0].weights.items() if not key.startswith("transformer_blocks.0.")}
    client.publish("policy", given, full=True, frozen=["transformer_blocks.0"])
    opened, report = SD3Transformer2DModel.from_pretrained(
        folder_of(client, "policy"), subfolder="transformer", output_loading_info=True
    )
    assert not any(report.values())
    torch.testing.assert_close(
        opened.state_dict(), toys.pipeline("sd3").transformer.state_dict() | given, rtol=0, atol=0
    )


def test_two_denoisers_have_a_subfolder_each(tmp_path, monkeypatch):
    pipeline = toys.pipeline(kind := "wan-a14b")
    with torch.no_grad():
        pipeline.transformer_2.proj_out.weight += 1
    model = toys.save(kind, tmp_path / "model")
    with Local(model) as local, in_process(tmp_path, monkeypatch, local.engine, model=str(model)) as toy:
        client = toy.connect()
        client.publish("policy", {"transformer_2": pipeline.transformer_2}, full=True, frozen=["transformer"])
        for name in ("transformer", "transformer_2"):
            expected = getattr(pipeline, name)
            opened = type(expected).from_pretrained(folder_of(client, "policy"), subfolder=name)
            torch.testing.assert_close(opened.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_bucket_that_did_not_change_is_neither_sent_nor_written_again(toy, trained, monkeypatch):
    client = toy.connect()
    client.publish("policy", trained[0].weights, full=True, keep=2)
    before = {path.stat().st_ino for path in folder_of(client, "policy").glob("*/*.safetensors")}
    sent, put = [], rpc.put
    monkeypatch.setattr(rpc, "put", lambda value: sent.append(getattr(value, "nbytes", 0)) or put(value))
    changed = trained[0].weights | {"proj_out.bias": trained[1].weights["proj_out.bias"]}
    client.publish("policy", changed, full=True, deltas=False)
    after = {path.stat().st_ino for path in folder_of(client, "policy").glob("*/*.safetensors")}
    assert len(after) > 3
    assert len(after - before) == 1
    [nbytes] = filter(None, sent)
    assert client.status()["bucket_bytes"] == trained[0].nbytes + nbytes


@pytest.mark.slow
def test_after_a_restart_a_durable_version_is_served_and_another_is_gone(toy, trained):
    client = toy.connect()
    client.publish("kept", trained[0].weights, full=True)
    client.publish("quick", trained[0].weights, full=True, keep=2)
    client.publish("quick", trained[1].weights, full=True, durable=False, step=2)
    assert serves(client, "quick", trained[1])
    assert not (toy.config.state_dir / "adapters/quick/v2").exists()

    wait_for(toy.restart_publisher())
    assert serves(client, "kept", trained[0])
    with pytest.raises(errors.GoneError, match=r"version 2 of quick is gone.*durable=False"):
        client.generate("a", lora="quick", **QUICK)
    assert serves(client, {"name": "quick", "version": 1}, trained[0])
    assert client.publish("quick", trained[1].weights, full=True, durable=False, step=2).version == 3
    assert serves(client, "quick", trained[1])


def test_a_start_up_adapter_keeps_its_whole_tensors_through_a_restart(sd3, engine, tmp_path, monkeypatch):
    style = Reference(1, modules_to_save=["proj_out"])
    with torch.no_grad():
        style.model.get_parameter("base_model.model.proj_out.modules_to_save.default.weight").neg_()
    write_peft(read_adapter(style.model), tmp_path / "style")
    with in_process(tmp_path, monkeypatch, engine, model=str(sd3), lora_path=tmp_path / "style") as toy:
        assert toy.connect().status()["bucket_bytes"] > 0
        wait_for(toy.restart_publisher())
        assert serves(toy.connect(), "default", style)


def test_full_weights_survive_a_power_cut_just_after_the_reply(sd3, engine, trained, tmp_path, monkeypatch):
    (root := tmp_path / "disk").mkdir()
    with watched_disk(root) as disk, in_process(root, monkeypatch, engine, model=str(sd3)) as toy:
        files.flush(root)
        for each in trained[:2]:
            toy.publish("policy", each.weights, full=True)
        moment = disk.moments[-1]
    with in_process(disk.restore(moment, tmp_path / "left"), monkeypatch, engine, model=str(sd3)) as toy:
        assert serves(toy.connect(), "policy", trained[1])


def test_the_same_weights_can_be_made_durable_afterwards(toy, trained):
    client = toy.connect()
    quick = client.publish("policy", trained[0].weights, full=True, durable=False)
    assert client.publish("policy", quick).digest == quick.digest
    wait_for(toy.restart_publisher())
    assert serves(client, "policy", trained[0])


def test_an_altered_shard_is_reported_and_a_new_publish_mends_it(toy, trained):
    client = toy.connect()
    client.publish("policy", trained[0].weights, full=True)
    shard = min(folder_of(client, "policy").glob("*/*.safetensors"))
    with shard.open("r+b") as file:
        file.seek(-3, os.SEEK_END)
        file.write(b"bad")
    wait_for(toy.restart_publisher())
    with pytest.raises(errors.StorageError, match=f"damaged.*{shard.name}"):
        client.generate("a", lora="policy", **QUICK)
    client.publish("policy", trained[0].weights, full=True)
    wait_for(toy.restart_publisher())
    assert serves(client, "policy", trained[0])


def test_a_full_disk_leaves_the_old_version_and_nothing_else(toy, trained):
    client = toy.connect()
    client.publish("policy", trained[0].weights, full=True)
    with full_disk(room=20_000), pytest.raises(errors.StorageError, match="Nothing has changed"):
        client.publish("policy", trained[1].weights, full=True)
    eventually(lambda: client.status()["bucket_bytes"] == trained[0].nbytes, 10)
    assert leftovers(toy) == []
    assert serves(client, "policy", trained[0])
    assert client.publish("policy", trained[1].weights, full=True).version == 2


@pytest.mark.slow
def test_the_upload_of_a_trainer_that_died_expires(toy, trained):
    async def half_an_upload():
        await toy.publisher.begin_upload("upload", 0)
        bucket = next(packing.pack_full(trained[0].weights.items(), toy.model_info.table.tensors))
        spec, buffer = bucket.spec, bucket.buffer
        assert await toy.publisher.claim_bucket("upload", spec.digest, spec.nbytes) is True
        await toy.publisher.add_bucket("upload", spec, [buffer.numpy()])

    wait_for(half_an_upload())
    client = toy.connect()
    assert client.status()["bucket_bytes"] > 0
    eventually(lambda: client.status()["bucket_bytes"] == 0, 10)
    assert isinstance(wait_for(toy.publisher.renew_upload("upload")), errors.GoneError)


def test_a_model_too_large_for_the_object_store_is_refused_before_any_of_it_is_sent(toy, trained, monkeypatch):
    monkeypatch.setattr(rpc, "put", lambda value: pytest.fail("a bucket was sent"))
    toy.store_bytes = trained[0].nbytes
    with pytest.raises(errors.TooLargeError, match=r"object store has room for.*--object-store-memory"):
        toy.connect().publish("policy", trained[0].weights, full=True)


@pytest.mark.slow
def test_versions_that_do_not_all_fit_take_turns_from_the_disk(toy, trained):
    toy.store_bytes = 2 * trained[0].nbytes  # of which buckets get less than two versions' worth
    client = toy.connect()
    policies = [client.publish("policy", each.weights, full=True, keep=3) for each in trained]
    for policy, reference in zip(policies, trained, strict=True):
        assert serves(client, policy, reference)
        assert client.status()["bucket_bytes"] < toy.store_bytes


@pytest.fixture
def crowded(toy, trained, monkeypatch):
    """Three versions in a store for two. Gives a function that asks for one; the worker only fetches its weights."""

    async def fetch(plan, version):
        if version is not None:
            await retry(lambda: toy.fetch(version), 60, "the weights")  # as a worker does, with the share's place
        await asyncio.sleep(0.002)

    def ask(name, n):
        stack = (Lora(name=name),) if name else ()
        return submit(toy.gateway.sample(ImageRequest(prompts="a", n=n), stack, os.urandom(16).hex(), 30))

    monkeypatch.setattr(gateway, "_LINGER", 0)
    toy.store_bytes = 92 / 29 * trained[0].nbytes
    for name, each in zip("abc", trained, strict=True):
        toy.publish(name, each.weights, full=True)
    toy.engine, toy.work = None, fetch
    toy.reads, read = [], toy.publisher._store.read_buckets
    monkeypatch.setattr(
        toy.publisher._store, "read_buckets", lambda each, weights: toy.reads.append(each.name) or read(each, weights)
    )
    return ask


@pytest.mark.slow
def test_versions_that_are_asked_for_at_once_take_turns_and_hold_up_nothing_else(toy, crowded):
    asked = {name: crowded(name, 256) for name in ("a", "b", "c", None)}
    for name, future in asked.items():
        assert {version and version.name for version in future.result().pieces} == {name}
    assert len(toy.reads) <= 2


@pytest.mark.slow
def test_busy_versions_do_not_keep_a_third_out(toy, crowded):
    async def keep_asking(name):
        while not (third and third[0].done()):
            await asyncio.wrap_future(crowded(name, 8))

    third = []
    busy = [submit(keep_asking(name)) for name in "bcbc"]
    eventually(lambda: toy.gateway.admission.totals["answered"] >= 32)
    third.append(crowded("a", 1))
    assert third[0].result().pieces[0].name == "a"
    for each in busy:
        each.result()


def test_running_requests_end_when_a_restarted_publisher_finds_too_many_of_them(toy, crowded, monkeypatch):
    monkeypatch.setattr(
        toy.publisher._resident, "must_wait", lambda version: False
    )  # all three were dispatched before the restart
    for future in [crowded(name, 32) for name in "abc"]:
        future.result()


def test_a_version_for_which_no_room_can_come_is_refused(toy, trained, crowded, monkeypatch):
    monkeypatch.setattr("rlserve.serving.publisher.resident._ROOM_WAIT", 0.1)
    for name, each in zip("de", trained[1:], strict=True):
        toy.publish(name, each.weights, full=True, durable=False)
    with pytest.raises(errors.TooLargeError, match="only in memory"):
        crowded("a", 1).result()
    assert crowded("d", 1).result().pieces[0].name == "d"


@pytest.mark.slow
def test_a_version_that_is_only_in_memory_is_never_pushed_out(toy, trained, monkeypatch):
    monkeypatch.setattr(resident, "_ROOM_WAIT", 0.3)
    toy.store_bytes = 2 * trained[0].nbytes
    client = toy.connect()
    client.publish("policy", trained[0].weights, full=True, durable=False)
    with pytest.raises(errors.TooLargeError, match="beside policy v1"):
        client.publish("policy", trained[1].weights, full=True, durable=False)
    eventually(lambda: client.status()["bucket_bytes"] == trained[0].nbytes, 10)
    assert serves(client, "policy", trained[0])


@pytest.mark.slow
def test_a_held_version_stays_and_then_all_of_it_is_freed(toy, trained):
    client = toy.connect()
    with client.publish("policy", trained[0].weights, full=True).hold() as held:
        first = folder_of(client, "policy")
        client.publish("policy", trained[1].weights, full=True)
        time.sleep(0.3)  # a sweep
        assert serves(client, held, trained[0])
    eventually(lambda: client.status()["bucket_bytes"] == trained[1].nbytes and not first.exists(), 10)
    with pytest.raises(errors.GoneError):
        held.generate("a", **QUICK)


def test_the_history_of_a_name_marks_unchanged_versions_and_survives_a_restart(toy, trained):
    client = toy.connect()
    for step, index in enumerate([0, 0, 1]):
        client.publish("policy", trained[index].weights, full=True, step=step)
    wait_for(toy.restart_publisher())
    [record] = client.status()["adapters"]
    assert [(each["version"], each["step"], each["unchanged"]) for each in record["history"]] == [
        (1, 0, False),
        (2, 1, True),
        (3, 2, False),
    ]


def opened(client, name):
    return SD3Transformer2DModel.from_pretrained(folder_of(client, name), subfolder="transformer").state_dict()


def test_no_version_is_linked_to_the_folder_of_a_publish_that_failed(toy, trained, monkeypatch):
    def fail(entry):
        raise errors.StorageError("no room for the index")

    client = toy.connect()
    with monkeypatch.context() as patch, pytest.raises(errors.StorageError):
        patch.setattr(toy.publisher._store, "_write_entry", fail)
        client.publish("policy", trained[0].weights, full=True)
    client.publish("policy", trained[1].weights, full=True, keep=2)
    client.publish("policy", trained[0].weights, full=True)
    torch.testing.assert_close(opened(client, "policy"), trained[0].weights, rtol=0, atol=0)


def test_frozen_tensors_never_come_from_a_checkpoint_that_was_replaced(sd3, engine, trained, tmp_path, monkeypatch):
    model = shutil.copytree(sd3, tmp_path / "model")
    with in_process(tmp_path, monkeypatch, engine, model=str(model)) as toy:
        trained[1].pipeline.transformer.save_pretrained(model / "transformer")
        wait_for(toy.restart_publisher())
        with pytest.raises(errors.StorageError, match="has changed since the service started"):
            toy.connect().publish(
                "policy", {"proj_out.bias": trained[0].weights["proj_out.bias"]}, full=True, frozen=True
            )


def test_a_publish_waits_for_the_room_of_a_version_that_is_being_freed(toy, trained):
    toy.store_bytes = 2.55 * trained[0].nbytes
    client = toy.connect()
    assert [client.publish("policy", each.weights, full=True, durable=False).version for each in trained] == [1, 2, 3]


def test_ranks_that_publish_or_roll_back_together_write_one_version(toy, trained, monkeypatch):
    ranks = [toy.connect() for _ in range(3)]
    written, stage = [], toy.publisher._store.stage
    monkeypatch.setattr(toy.publisher._store, "stage", lambda each: written.append(each.digest) or stage(each))
    [first] = {rank.publish("policy", trained[0].weights, full=True, step=1, keep=2) for rank in ranks}
    with pytest.raises(errors.ConflictError):
        ranks[0].publish("policy", trained[1].weights, full=True, if_version=7)
    assert len(written) == 1
    ranks[0].publish("policy", trained[1].weights, full=True, step=2)
    [back] = {rank.publish("policy", first, step=3) for rank in ranks}
    assert (back.version, back.digest) == (3, first.digest)

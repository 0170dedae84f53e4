"""What a power cut leaves of the state folder, and a start on a full disk. Without Ray."""

import contextlib

import pytest

from rlserve import errors, files
from rlserve.client.connection import wait_for
from rlserve.diffusion.models import identify_model
from rlserve.lora.formats import read_adapter, write_peft
from rlserve.serving.publisher import actor
from rlserve.serving.publisher.store import Store
from tests.serving.in_process import adapter, in_process
from tests.serving.publisher.full_disk import full_disk
from tests.serving.publisher.power_cut import watched_disk


@pytest.mark.parametrize("new_folder", [False, True])
def test_a_power_cut_at_any_moment_keeps_what_was_acknowledged(tmp_path, monkeypatch, new_folder):
    (root := tmp_path / "disk").mkdir()
    with watched_disk(root) as disk, in_process(root / "new", monkeypatch) as service:
        if not new_folder:
            files.flush(root, root / "new")
        client, replied_at = service.connect(), []
        for step in (1, 2):
            client.publish("policy", adapter(step), step=step)
            replied_at.append(len(disk.moments))
        moments = list(disk.moments)
    for count in range(replied_at[0], len(moments) + 1):
        store = Store(disk.restore(moments[count - 1], tmp_path / str(count)) / "new/state")
        [entry] = store.recover()
        store.close()
        assert entry.kept[-1].step >= sum(count >= each for each in replied_at)
        assert store.read(entry.kept[-1]).digest == adapter(entry.kept[-1].step).digest


def test_a_download_survives_a_power_cut(tmp_path, monkeypatch):
    (root := tmp_path / "disk").mkdir()
    with in_process(tmp_path, monkeypatch) as service:
        (client := service.connect()).publish("policy", adapter(1))
        with watched_disk(root) as disk:
            client.download("policy", root / "new/policy")
    assert read_adapter(disk.restore(disk.moments[-1], tmp_path / "left") / "new/policy").digest == adapter(1).digest


def test_a_durable_folder_survives_with_its_subfolders(tmp_path):
    (root := tmp_path / "disk").mkdir()
    with watched_disk(root) as disk, files.replacing(root / "checkpoint", durable=True) as partial:
        write_peft(adapter(1), partial / "ema")
    left = disk.restore(disk.moments[-1], tmp_path / "left")
    assert read_adapter(left / "checkpoint/ema").digest == adapter(1).digest


def start_again(service, monkeypatch):
    monkeypatch.setattr(actor, "session", lambda: "another cluster")
    service.session = "another deployment"
    wait_for(service.restart_publisher())


def test_a_start_on_a_full_disk_serves_what_is_stored_and_can_make_room(tmp_path, monkeypatch, sd3):
    write_peft(adapter(3), tmp_path / "style")
    identity = identify_model(str(sd3), None, None)
    with in_process(tmp_path, monkeypatch, lora_path=tmp_path / "style") as service:
        assert wait_for(service.publisher.offer_model(identity)) is None
        client = service.connect()
        stored = [client.publish(name, adapter(1)) for name in ("policy", "old")]
        client.sleep()
        with full_disk():
            start_again(service, monkeypatch)
            assert wait_for(service.publisher.offer_model(identity)) is None
            assert client.status()["mode"] == "awake"
            assert client.policy("policy") == stored[0]
            assert client.policy("default").digest == adapter(3).digest
            with pytest.raises(errors.StorageError, match="Nothing has changed"):
                client.publish("policy", adapter(2))
            client.remove("old")
        assert client.publish("policy", adapter(2)).version == 2
        # With room, the start has been recorded, so a restart of the publisher alone wakes nothing.
        client.sleep()
        wait_for(service.restart_publisher())
        assert client.status()["mode"] == "asleep"


def test_a_first_start_on_a_full_disk_publishes_once_there_is_room(tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        with full_disk():
            service = stack.enter_context(in_process(tmp_path, monkeypatch))
        policy = service.connect().publish("policy", adapter(1))
        start_again(service, monkeypatch)
        assert service.connect().policy("policy") == policy


def test_a_changed_start_up_adapter_that_cant_be_stored_stops_the_start(tmp_path, monkeypatch):
    write_peft(adapter(1), tmp_path / "style")
    with in_process(tmp_path, monkeypatch, lora_path=tmp_path / "style") as service:
        write_peft(adapter(2), tmp_path / "style")
        with full_disk(), pytest.raises(errors.StorageError, match="Start without lora_path"):
            start_again(service, monkeypatch)

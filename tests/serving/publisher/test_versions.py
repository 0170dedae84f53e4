"""The version rules and the state folder together, against a plain model of what was acknowledged."""

import contextlib
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from rlserve.errors import ConfigError, ConflictError, GoneError, InvalidRequestError, NotFoundError, StorageError
from rlserve.lora.formats import read_adapter
from rlserve.protocol.messages import Version, check_name
from rlserve.serving.publisher import store as store_module
from rlserve.serving.publisher.store import Store
from rlserve.serving.publisher.versions import Versions
from tests.serving.publisher.full_disk import full_disk

TTL = 10
NAMES = st.sampled_from(["a", "b"])
ADAPTERS = [
    read_adapter(
        {"x.lora_A.weight": torch.full((2, 4), float(i)), "x.lora_B.weight": torch.ones(4, 2)},
        config={"r": 2, "lora_alpha": 4, "target_modules": ["x"]},
    )
    for i in range(3)
]


def publish(versions, store, name, adapter, step=None, keep=None, if_version=None):
    before = versions.entries.get(name)
    entry = versions.publishing(Version(name, adapter.digest, 1, adapter.nbytes, step), keep, if_version)
    store.commit(entry, adapter if before is None or entry.last > before.last else None)
    versions.commit(entry)
    return entry.kept[-1]


class Crash(BaseException):
    pass


@contextlib.contextmanager
def dying_after(writes):
    """Lets that many writes through. After the crash nothing reaches the disk, not even a clean-up."""
    left = [writes]

    def counted(real):
        def call(*args, **kwargs):
            left[0] -= 1
            if left[0] < 0:
                raise Crash
            return real(*args, **kwargs)

        return call

    targets = [(Path, "mkdir"), (Path, "rename"), (Path, "replace"), (Path, "open"), (shutil, "rmtree")]
    with contextlib.ExitStack() as stack:
        for owner, attribute in [*targets, (Path, "unlink"), (store_module, "write_peft"), (os, "fsync")]:
            stack.enter_context(mock.patch.object(owner, attribute, counted(getattr(owner, attribute))))
        yield


class Service(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root, self.now = Path(tempfile.mkdtemp()), 0
        self.newest = {}  # name: (number, digest, step), or None once removed
        self.numbers = {}  # (name, number): digest, for every version there has ever been
        self.leases = {}
        self.no_fsync = mock.patch.object(os, "fsync", lambda _: None)
        self.no_fsync.start()
        self.store = None
        self.restart()

    def teardown(self):
        self.no_fsync.stop()
        self.store.close()
        shutil.rmtree(self.root)

    def acknowledge(self, version):
        known = self.newest.get(version.name)
        if known is None or known[0] != version.version:
            assert all(number < version.version for name, number in self.numbers if name == version.name)
        assert self.numbers.setdefault((version.name, version.version), version.digest) == version.digest
        self.newest[version.name] = (version.version, version.digest, version.step)

    @rule()
    def restart(self):
        if self.store:
            self.store.close()
        self.store = Store(self.root)
        self.versions = Versions(self.store.recover(), TTL, lambda: self.now)
        self.versions.grant_grace()

    @rule(name=NAMES, adapter=st.sampled_from(ADAPTERS), step=st.integers(0, 1), keep=st.none() | st.integers(1, 3))
    def publish(self, name, adapter, step, keep):
        before = self.newest.get(name)
        version = publish(self.versions, self.store, name, adapter, step, keep)
        assert (version.digest, version.step) == (adapter.digest, step)
        if before and before[1:] == (adapter.digest, step):
            assert version.version == before[0]
        else:
            assert version.unchanged == (before is not None and before[1] == adapter.digest)
            assert (name, version.version) not in self.numbers
        self.acknowledge(version)

    @rule(name=NAMES, adapter=st.sampled_from(ADAPTERS))
    def lose_a_race(self, name, adapter):
        with pytest.raises(ConflictError):
            publish(self.versions, self.store, name, adapter, if_version=(self.newest.get(name) or [0])[0] + 1)

    @rule(name=NAMES, adapter=st.sampled_from(ADAPTERS), writes=st.integers(0, 24))
    def crash_while_publishing(self, name, adapter, writes):
        with dying_after(writes), contextlib.suppress(Crash):
            publish(self.versions, self.store, name, adapter, step=7)
        self.restart()
        with contextlib.suppress(NotFoundError):
            if (found := self.versions.resolve(name)).step == 7 and found.digest == adapter.digest:
                self.acknowledge(found)  # it happened wholly; otherwise the invariants say not at all

    @rule(name=NAMES, writes=st.integers(0, 10))
    def remove(self, name, writes):
        if self.newest.get(name):
            with dying_after(writes), contextlib.suppress(Crash):
                self.store.commit(self.versions.removing(name))
            self.restart()
            if not self.versions.entries[name].kept:
                self.newest[name] = None

    @rule(name=NAMES, key=st.sampled_from("xyz"), hold=st.booleans())
    def lease(self, name, key, hold):
        if self.newest.get(name):
            self.leases[key] = (version := self.versions.resolve(name), hold)
            self.versions.lease(key, version, hold=hold)

    @precondition(lambda self: self.leases)
    @rule()
    def release(self):
        self.versions.release(self.leases.popitem()[0])

    @rule(seconds=st.sampled_from([0, 6]))
    def pass_time_renew_and_sweep(self, seconds):
        self.now += seconds
        for key, (version, hold) in self.leases.items():
            self.versions.lease(key, self.versions.find(version.name, version.version), hold=hold)
        for version in self.versions.sweep():
            self.store.delete(version)

    @rule()
    def everybody_leaves(self):
        self.leases, self.now = {}, self.now + TTL
        self.pass_time_renew_and_sweep(0)
        kept = {self.store.folder(each) for entry in self.versions.entries.values() for each in entry.kept}
        assert set(self.root.glob("adapters/*/v*")) == kept
        for name, number in self.numbers:
            if number not in [each.version for each in self.versions.entries[name].kept]:
                with pytest.raises(GoneError):
                    self.versions.resolve(name, number)

    @invariant()
    def what_was_acknowledged_is_served(self):
        for name in "ab":
            if (expected := self.newest.get(name)) is None:
                with pytest.raises(NotFoundError):
                    self.versions.resolve(name)
            else:
                found = self.versions.resolve(name)
                assert (found.version, self.store.read(found).digest, found.step) == expected

    @invariant()
    def what_is_leased_can_be_read(self):
        for version, hold in self.leases.values():
            assert self.store.read(self.versions.find(version.name, version.version)).digest == version.digest
            if hold:
                assert self.versions.resolve(version.name, version.version) == version


TestRules = Service.TestCase
TestRules.settings = settings(max_examples=40, stateful_step_count=30)


@pytest.fixture
def state(tmp_path):
    store = Store(tmp_path)
    yield Versions([], TTL), store
    store.close()


def test_a_conditional_publish_can_be_retried_and_keep_holds_more(state):
    for _ in range(2):
        assert publish(*state, "a", ADAPTERS[0], if_version=0, keep=2).version == 1
    for adapter in ADAPTERS[1:]:
        publish(*state, "a", adapter)
    versions = state[0]
    assert versions.resolve("a", 2).digest == ADAPTERS[1].digest
    for arguments, error in [((1,), GoneError), ((4,), ConflictError), ((None, 4), ConflictError)]:
        with pytest.raises(error):
            versions.resolve("a", *arguments)


@pytest.mark.parametrize("name", ["", "..", ".a", "a/b", "a\\b", "a b", "a\n", 'a"', "é", "a" * 129, None])
def test_names_cant_leave_the_folder_or_break_a_line(name):
    with pytest.raises(InvalidRequestError, match="can't name an adapter"):
        check_name(name)


@pytest.mark.parametrize("damage", [lambda data: data[:-4], lambda data: data[:-1] + b"\x01", lambda data: b""])
def test_a_torn_or_altered_file_is_found(state, damage):
    version = publish(*state, "a", ADAPTERS[1])
    path = state[1].folder(version) / "adapter_model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StorageError, match="version 1 of a is damaged"):
        state[1].read(version)


def test_damage_is_remembered_only_while_its_version_is_stored(state):
    versions = state[0]
    first = publish(*state, "a", ADAPTERS[0])
    assert versions.mark_damaged(first, StorageError("torn"))
    assert publish(*state, "a", ADAPTERS[0]).version == 2
    assert versions.sweep() == [first]
    assert not versions.mark_damaged(first, StorageError("deleted while it was read"))
    assert versions.damage(first) is None


@pytest.mark.parametrize("room", [100, 450])  # for neither file; for the weights and their config, but not the index
def test_a_full_disk_keeps_the_old_version(state, room):
    versions, store = state
    old = publish(*state, "a", ADAPTERS[0])
    with full_disk(room), pytest.raises(StorageError, match="v2" if room == 100 else "index.json"):
        publish(*state, "a", ADAPTERS[1], keep=2)
    assert not list(store.root.rglob("*.partial"))
    assert versions.resolve("a") == old == store.recover()[0].kept[-1]
    assert [path.name for path in store.root.glob("adapters/a/v*")] == ["v1"]


def test_a_removal_needs_no_room_and_its_numbers_stay_used(state):
    versions, store = state
    publish(*state, "a", ADAPTERS[0])
    with full_disk():
        store.commit(versions.removing("a"))
    restarted = Versions(store.recover(), TTL)
    with pytest.raises(NotFoundError):
        restarted.resolve("a")
    assert [each.version for each in restarted.sweep()] == [1]
    assert publish(restarted, store, "a", ADAPTERS[1]).version == 2
    assert [entry.kept[-1].version for entry in store.recover()] == [2]
    assert not (store.root / "adapters/a/removed.json").exists()


def test_recovery_deletes_what_interrupted_writes_left(state, tmp_path):
    publish(*state, "a", ADAPTERS[0])
    before = set(tmp_path.rglob("*"))
    for folder in ("v7.partial", ".v2.partial"):
        (tmp_path / "adapters/a" / folder).mkdir()
        (tmp_path / "adapters/a" / folder / "adapter_model.safetensors").touch()
    for file in ("a/index.partial", "a/.index.json.partial", ".spare", ".spare.partial", "..spare.partial"):
        (tmp_path / "adapters" / file).touch()
    for file in ("rlserve.partial", ".rlserve.json.partial", "notes.partial"):
        (tmp_path / file).touch()
    state[1].recover()
    assert set(tmp_path.rglob("*")) == before | {tmp_path / "notes.partial"}


def test_a_folder_in_use_foreign_or_newer_is_refused_and_left_alone(state, tmp_path):
    with pytest.raises(ConfigError, match="another rlserve"):
        Store(tmp_path)
    (theirs := tmp_path / "other/adapters/mine/v1").mkdir(parents=True)
    with pytest.raises(ConfigError, match=r"no rlserve\.json"):
        Store(tmp_path / "other")
    (tmp_path / "other/rlserve.json").write_text('{"format": 99}')
    with pytest.raises(ConfigError, match="format 99"):
        Store(tmp_path / "other")
    assert theirs.exists()


def test_a_damaged_or_missing_index_is_reported_and_no_weights_are_deleted(state, tmp_path):
    for adapter in ADAPTERS:
        version = publish(*state, "a", adapter)
    (index := tmp_path / "adapters/a/index.json").write_text("{")
    with pytest.raises(StorageError, match=r"index\.json is damaged"):
        state[1].recover()
    index.unlink()
    with pytest.raises(StorageError, match="missing or older"):
        state[1].recover()
    assert state[1].read(version).digest == ADAPTERS[2].digest


def test_format_1_opens(state, tmp_path):
    """Spelled out, so that no change to the writer can hide a change to the reader, or to the digest."""
    version = publish(*state, "a", ADAPTERS[1])
    (tmp_path / "adapters/a/index.json").write_text(
        '{"name": "a", "last": 1, "keep": 2, "pinned": true, "retired": [], "kept": [{"name": "a", "version": 1,'
        '"digest": "947ba2e69a2648e0897123000e75b71f", "layers": 1, "nbytes": 64, "step": 5, "int_id": null,'
        '"source": null, "replaced": 0, "unchanged": false, "published_at": 0.0}]}'
    )
    [entry] = state[1].recover()
    assert (entry.kept, entry.keep, entry.pinned) == ((replace(version, step=5),), 2, True)
    assert state[1].read(entry.kept[0]).digest == ADAPTERS[1].digest

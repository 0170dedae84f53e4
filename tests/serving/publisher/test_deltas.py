"""Full weights as deltas, through the real client, publisher and a worker's fetching. They are compared bit for bit."""

import asyncio
import copy
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from diffusers import SD3Transformer2DModel

from rlserve import errors
from rlserve.cli import status as status_command
from rlserve.client.connection import wait_for
from rlserve.serving import metrics
from rlserve.weights.value import Changes
from tests.diffusion.weights import copy_of, full, holds, nudge
from tests.service import QUICK, Reference, difference, eventually
from tests.serving.publisher.conftest import holds_only
from tests.serving.publisher.replica import Replica
from tests.tiers import some_in_ci


@pytest.fixture
def model(tuned):
    return copy.deepcopy(tuned[0].model)


def record(client, name="a"):
    return next(each for each in client.status()["adapters"] if each["name"] == name)


def share_sent(client, name="a"):
    return (found := record(client, name))["sent_bytes"] / found["nbytes"]


def disk_bytes(served):
    files = [path.stat() for path in (served.config.state_dir / "adapters").rglob("*") if path.is_file()]
    return sum({each.st_ino: each.st_size for each in files}.values())


def test_a_publish_sends_and_stores_what_changed_and_has_the_digest_of_a_whole_one(either, served, model, tmp_path):
    either.publish("a", model, full=True, keep=2)
    before, on_disk = copy_of(model), disk_bytes(served)
    assert (share_sent(either), record(either)["changed"]) == (1, None)
    policy = either.publish("a", nudge(model, 1), full=True)
    assert policy.digest == full(model).digest
    changed = sum((before[key] != each).sum() for key, each in model.state_dict().items())
    assert record(either)["changed"] == pytest.approx(changed / sum(each.numel() for each in before.values()))
    assert share_sent(either) < 0.06 and disk_bytes(served) < 1.15 * on_disk

    reference = Reference()
    reference.pipeline.transformer.load_state_dict(model.state_dict())
    assert difference(policy.generate("a", seed=1, **QUICK)[0], reference.image("a", 1)) <= 1
    status = either.status()
    assert f"{record(either)['changed']:.1%} changed" in status_command.render(status | {"notices": []})
    points = {each.name: each for each in metrics.SERIES}
    assert points["adapter_changed_share"].read(status) == {("a",): record(either)["changed"]}
    assert points["published_sent_bytes_total"].read(status)[()] < 1.06 * record(either)["nbytes"]


@pytest.mark.parametrize("durable", [True, False])
def test_a_download_of_deltas_is_a_diffusers_folder_and_the_stored_one_is_not(served, model, tmp_path, durable):
    client, options = served.connect(), {"full": True, "durable": durable, "frozen": ["proj_out"]}
    base = Reference().pipeline.transformer.state_dict()
    for seed in range(3):
        given = {key: each for key, each in nudge(model, seed).state_dict().items() if not key.startswith("proj_out")}
        client.publish("a", given, **options)
    assert share_sent(client) < 0.06 and record(client)["path"] == ""
    client.download("a", tmp_path / "out")
    assert holds(SD3Transformer2DModel.from_pretrained(tmp_path / "out", subfolder="transformer"), base | given)
    if durable:
        with pytest.raises(OSError):
            SD3Transformer2DModel.from_pretrained(served.config.state_dir / "adapters/a/v3", subfolder="transformer")


def test_without_deltas_the_client_keeps_nothing_and_the_folder_opens(served, model):
    client = served.connect()
    for seed in range(2):
        client.publish("a", nudge(model, seed), full=True, deltas=False)
    assert share_sent(client) > 0.5 and client._publishes.get()._last_mirror == [None]
    opened = SD3Transformer2DModel.from_pretrained(Path(record(client)["path"]), subfolder="transformer")
    assert holds(opened, model.state_dict())


@pytest.mark.parametrize("event", ["removal", "restart", "another client", "a wrong mirror", "a damaged delta"])
def test_an_unusable_delta_makes_even_a_stream_go_whole(either, served, tuned, model, event, monkeypatch, caplog):
    either.publish("a", model, full=True)
    if event == "removal":
        either.remove("a")
    elif event == "restart":
        wait_for(served.restart_publisher())
    elif event == "another client":
        served.publish("a", tuned[1].model, full=True)
        holds_only(either, record(either)["nbytes"])
    elif event == "a wrong mirror":  # it has the new value already, and so wouldn't send it
        model.proj_out.bias.data[1] = either._publishes.get()._last_mirror[0]._tensors["proj_out.bias"][1][1] = 5
    else:
        add = either._transport.add_bucket

        def damaging(upload, sent):
            if isinstance(sent, Changes):
                sent.runs[24 if len(sent.runs) % 16 else 42] ^= 1  # a fingerprint, or a length
            return add(upload, sent)

        monkeypatch.setattr(either._transport, "add_bucket", damaging)
    policy = either.publish("a", iter(nudge(model, 1).state_dict().items()), full=True, wait=False).result()
    assert policy.digest == full(model).digest and "sending the weights whole" in caplog.text
    assert Replica(served, tuned[1].model).serves(policy, model.state_dict())


@pytest.mark.parametrize("fault", ["altered", "cut", "missing", "no chain"])
def test_a_delta_that_is_damaged_on_the_disk_is_never_served(served, model, fault):
    client = served.connect()
    for seed in range(3):
        client.publish("a", nudge(model, seed), full=True)
    folder = served.config.state_dir / "adapters/a/v3/deltas"
    path = max(folder.glob("*.delta"), key=lambda each: each.stat().st_size)
    if fault == "no chain":
        shutil.rmtree(folder)
    elif fault == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-20] + (b"x" * 20 if fault == "altered" else b""))
    wait_for(served.restart_publisher())
    with pytest.raises(errors.StorageError, match="damaged"):
        client.generate("a", lora="a", **QUICK)
    policy = client.publish("a", model, full=True)
    wait_for(served.restart_publisher())
    assert Replica(served, Reference().pipeline.transformer).serves(policy, model.state_dict())


def test_ranks_that_each_have_the_whole_model_share_one_build(served, model, monkeypatch):
    ranks, builder, builds = [served.connect() for _ in range(3)], served.publisher._builder, []
    build = builder._build
    monkeypatch.setattr(builder, "_build", lambda *given: builds.append(1) or build(*given))

    async def together():
        return await asyncio.gather(*(rank.publish_async("a", model, full=True) for rank in ranks))

    asyncio.run(together())
    before = copy_of(model)
    nudge(model, 1)
    [policy] = set(asyncio.run(together()))
    late = served.connect()
    late.publish("b", before, full=True)
    assert late.publish("a", model, full=True) == policy
    assert policy.version == 2 and len(builds) == len(full(model).whole.specs)


def test_only_the_first_rank_keeps_a_mirror_of_an_unsharded_model(served, model, monkeypatch):
    rank = SimpleNamespace(is_available=lambda: True, is_initialized=lambda: True, get_rank=lambda: 1)
    monkeypatch.setattr("rlserve.client.publishing.dist", rank)
    client = served.connect()
    for deltas in (None, True):
        client.publish("a", model, full=True, deltas=deltas)
        assert (client._publishes.get()._last_mirror != [None]) == bool(deltas)


def test_a_build_that_finds_the_store_full_is_not_retried_until_the_deadline(served, model, monkeypatch):
    async def full_store(*_):
        raise errors.ObjectStoreFullError("no room")

    client = served.connect()
    client.publish("a", model, full=True)
    monkeypatch.setattr(served.publisher._builder, "_build", full_store)
    assert client.publish("a", nudge(model, 1), full=True, timeout=20).digest == full(model).digest


@pytest.mark.slow
@pytest.mark.parametrize("seed", some_in_ci(range(12), 0))
def test_every_served_version_is_the_trainers_whatever_has_happened(served, model, seed):
    choice, base = random.Random(seed), Reference().pipeline.transformer
    clients, replicas = [served.connect(), served.connect(http=True)], [Replica(served, base)]
    states, kept, weights = {}, {"a": [], "b": []}, 0  # by digest; by name, each policy and whether it is durable
    for step in range(60):
        name, client = choice.choice("aaab"), choice.choices(clients, [5, 1] if seed % 2 else [1, 5])[0]
        [act] = choice.choices(["publish", "rollback", "remove", "restart", "replica"], [20, 3, 1, 1, 2])
        if act == "publish":
            nudge(model, weights := weights + 1, choice.choice([0, 0.002, 0.02, 0.02, 0.02, 0.15, 0.3, 1]))
            durable, source = choice.random() < 0.7, choice.choice([model, iter(model.state_dict().items())])
            policy = client.publish(name, source, full=True, step=step, keep=3, durable=durable)
            assert policy.digest == full(model).digest
            states[policy.digest] = copy_of(model)
            kept[name] = [*kept[name], (policy, durable)][-3:]
        elif act == "rollback" and (usable := [each for each, _ in kept[name] if each]):
            kept[name] = [*kept[name], (client.publish(name, choice.choice(usable), step=step), True)][-3:]
        elif act == "remove" and kept[name]:
            client.remove(name)
            kept[name] = []
        elif act == "restart":
            wait_for(served.restart_publisher())
            kept = {key: [(each if durable else None, durable) for each, durable in kept[key]] for key in kept}
        elif act == "replica":
            replicas = [*replicas[-2:], Replica(served, base)]
        for replica in replicas:  # one that is left out falls behind
            if choice.random() < 0.7 and (usable := [each for each, _ in kept[name] if each]):
                policy = choice.choice([*usable, usable[-1], usable[-1]])
                assert replica.serves(policy, states[policy.digest]), (step, act)


@pytest.mark.slow
@pytest.mark.parametrize(("publishes", "copies"), [(40, 3), pytest.param(1000, 1000, marks=pytest.mark.not_in_ci)])
def test_chains_memory_and_disk_stay_bounded(served, model, publishes, copies):
    """With three copies' room, which the docs ask for, a step that changes every value must still fit."""
    client, replica = served.connect(), Replica(served, model)
    nbytes = sum(each.nbytes for each in model.state_dict().values())
    served.store_bytes, pool = copies * nbytes, served.publisher._resident.pool
    for seed in range(publishes):
        policy = client.publish("a", nudge(model, seed), full=True, frozen=True, durable=copies > 3)
        wait_for(served.publisher._writer.sweep())
        assert replica.serves(policy, model.state_dict())
        assert max(len(pool._chain(digest)) for digest in list(pool._buckets)) <= 49
        assert pool.nbytes <= 2.2 * nbytes and sum(each.nbytes for each in pool.built.values()) <= nbytes
        assert disk_bytes(served) <= 2.3 * nbytes
    assert client.status()["publishes"]["sent_bytes"] < (1 + 0.06 * publishes) * nbytes
    client.publish("a", nudge(model, 1, share=1), full=True, durable=False, deltas=False)
    client.remove("a")
    eventually(lambda: pool.nbytes == 0 and not pool.built, 10)

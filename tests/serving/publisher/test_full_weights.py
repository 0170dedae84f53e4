"""A client publishes full weights, over Ray and HTTP. Expected images come from diffusers."""

import asyncio
import threading
import time
import weakref

import pytest
import torch

from rlserve.client import publishing
from rlserve.errors import AdapterError, DeadlineError, GoneError, InvalidRequestError, TooLargeError, UnavailableError
from tests import toys
from tests.diffusion.weights import tune, with_whole
from tests.service import QUICK, Reference, difference, eventually
from tests.serving.publisher.conftest import holds_only


def nbytes(model):
    return sum(tensor.nbytes for tensor in model.state_dict().values())


def sent_buckets(client, monkeypatch):
    sent, add = [], client._transport.add_bucket
    monkeypatch.setattr(
        client._transport, "add_bucket", lambda key, bucket: sent.append(bucket.spec) or add(key, bucket)
    )
    return sent


def halfway(state, act):
    for place, pair in enumerate(state.items()):
        if place == len(state) // 2:
            act()
        yield pair


async def async_stream(state):
    for pair in state.items():
        await asyncio.sleep(0)
        yield pair


def test_every_source_and_way_to_call_gives_one_version_with_the_images_of_diffusers(either, tuned, tmp_path):
    model = tuned[0].model
    model.save_pretrained(tmp_path)
    policies = [
        either.publish("a", model, full=True),
        either.publish("a", iter(model.state_dict().items()), full=True, wait=False).result(),
        asyncio.run(either.publish_async("a", model.state_dict(), full=True)),
        asyncio.run(either.publish_async("a", async_stream(model.state_dict()), full=True)),
        asyncio.run(either.publish_async("a", tmp_path, full=True)),
    ]
    assert {(each.version, each.digest, each.full) for each in policies} == {(1, policies[0].digest, True)}
    assert tuned[0].is_served(either, "a")
    holds_only(either, nbytes(model))


def test_only_a_changed_bucket_is_sent_again(either, tuned, monkeypatch):
    sent, state = sent_buckets(either, monkeypatch), tuned[0].state
    either.publish("a", state, full=True, deltas=False)
    assert len(sent) > 5
    sent.clear()
    state["proj_out.bias"] += 1
    assert either.publish("a", state, full=True, durable=False, deltas=False).version == 2
    assert len(sent) == 1 and "proj_out.bias" in dict(sent[0].layout)
    assert not either.status()["adapters"][0]["durable"]


def test_frozen_tensors_keep_the_checkpoints_values(either, tuned):
    part = {name: tensor for name, tensor in tuned[0].state.items() if not name.startswith("transformer_blocks.0")}
    reference = Reference()
    reference.pipeline.transformer.load_state_dict(part, strict=False)
    policy = either.publish("a", part, full=True, frozen=["transformer_blocks.0"])
    assert difference(policy.generate("a", seed=1, **QUICK)[0], reference.image("a", 1)) <= 1
    assert either.publish("a", part, full=True, frozen=True) == policy
    with pytest.raises(AdapterError, match="missing"):
        either.publish("a", part, full=True, frozen=["transformer_blocks.1"])


def test_bad_weights_change_nothing_and_leave_nothing(either, served, tuned):
    def breaks():
        raise OSError("the trainer's own error")

    either.publish("a", tuned[0].model, full=True)
    state = tuned[1].state
    for source, error, message in [
        (halfway(state, breaks), OSError, "own error"),
        (iter(list(state.items())[: len(state) // 2]), AdapterError, "tensors are missing"),
        (toys.pipeline("sd3", attention_head_dim=4).transformer, AdapterError, "don't fit the model"),
        (state | {"proj_out.bias": state["proj_out.bias"] * torch.nan}, AdapterError, "NaN.*proj_out.bias"),
    ]:
        with pytest.raises(error, match=message):
            either.publish("a", source, full=True)
        assert not served.publisher._resident.pool.uploads
    holds_only(either, nbytes(tuned[0].model))
    assert either.policy("a").version == 1 and tuned[0].is_served(either, "a")


def test_weights_too_large_for_the_store_are_refused_at_their_first_bucket(either, served, tuned):
    served.store_bytes = nbytes(tuned[0].model)
    with pytest.raises(TooLargeError, match="object store"):
        either.publish("a", halfway(tuned[0].state, lambda: pytest.fail("it read on")), full=True)
    holds_only(either, 0)


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"full": True, "config": {"r": 4}}, "config"),
        ({"full": True, "partial": True}, "partial"),
        ({"full": True, "adapter_name": "default"}, "adapter_name"),
        ({"full": True, "frozen": ["absent"]}, "frozen"),
        ({"full": True, "frozen": 3}, "frozen"),
        ({"frozen": True}, "frozen"),
        ({"full": "no"}, "full"),
        ({"full": True, "deltas": "no"}, "deltas"),
    ],
)
def test_options_that_dont_go_together_are_refused(served, tuned, options, param):
    with pytest.raises(InvalidRequestError) as caught:
        served.connect().publish("a", tuned[0].model, **options)
    assert caught.value.param == param


def test_a_model_without_an_adapter_needs_full(served, tuned):
    with pytest.raises(AdapterError, match="full=True"):
        served.connect().publish("a", tuned[0].model)


def test_few_buckets_are_in_memory_however_slowly_they_leave(served, tuned, monkeypatch):
    alive, counts, pack = weakref.WeakSet(), [], publishing.pack_full

    def counted(*arguments):
        for bucket in pack(*arguments):
            alive.add(bucket.buffer)
            counts.append(len(alive))
            yield bucket

    monkeypatch.setattr(publishing, "pack_full", counted)
    served.handle.delay = 0.01
    served.connect().publish("a", tuned[0].model, full=True, deltas=False)
    assert len(counts) > 8 and 3 <= max(counts) <= 4


@pytest.mark.parametrize("settings", [{"lease_seconds": 1}])
@pytest.mark.slow
def test_a_stream_may_pause_for_longer_than_a_lease_but_not_past_its_deadline(served, tuned):
    client = served.connect(http=True)
    assert client.publish("a", halfway(tuned[0].state, lambda: time.sleep(1.4)), full=True).version == 1
    with pytest.raises(DeadlineError):
        client.publish("a", halfway(tuned[1].state, lambda: time.sleep(0.3)), full=True, timeout=0.2)
    holds_only(client, nbytes(tuned[0].model))


def test_an_async_stream_that_hangs_ends_at_the_deadline(served, tuned):
    async def hangs():
        for pair in list(tuned[0].state.items())[:-1]:
            yield pair
        await asyncio.Event().wait()

    client = served.connect()
    with pytest.raises(DeadlineError):
        asyncio.run(client.publish_async("a", hangs(), full=True, timeout=0.3))
    holds_only(client, 0)
    eventually(lambda: not any("rlserve-publish" in each.name for each in threading.enumerate()), 10)


@pytest.mark.slow
def test_a_slow_publish_isnt_overtaken_by_a_later_one(served, tuned, references):
    async def both(client):
        full = client.publish_async("a", tuned[0].model, full=True)
        return await asyncio.gather(full, client.publish_async("a", references[0].model))

    assert [(each.version, each.full) for each in asyncio.run(both(served.connect()))] == [(1, True), (2, False)]


async def restart(served):
    """Other buckets are on their way, and must wait until the new publisher is ready."""
    served.handle.running.clear()
    await asyncio.sleep(0.01)
    await served.restart_publisher()
    served.handle.running.set()


def restart_at_third_bucket(client, served, monkeypatch):
    add, calls = client._transport.add_bucket, []

    async def restarting(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            await restart(served)
        await add(*arguments)

    monkeypatch.setattr(client._transport, "add_bucket", restarting)
    return calls


def test_without_a_mirror_a_model_is_sent_again_and_a_stream_must_be(either, served, tuned, monkeypatch):
    calls = restart_at_third_bucket(either, served, monkeypatch)
    assert either.publish("a", tuned[0].model, full=True, deltas=False).version == 1
    calls.clear()
    with pytest.raises(GoneError, match="publish again"):
        either.publish("a", iter(tuned[1].state.items()), full=True, deltas=False)
    assert tuned[0].is_served(either, "a")


def test_an_async_publish_reads_on_its_callers_thread_and_sends_a_model_again(served, tuned, monkeypatch):
    client, threads, read = served.connect(), [], publishing.named_tensors

    def watched(*arguments):
        for pair in read(*arguments):
            threads.append(threading.current_thread())
            yield pair

    monkeypatch.setattr(publishing, "named_tensors", watched)
    restart_at_third_bucket(client, served, monkeypatch)
    assert asyncio.run(client.publish_async("a", tuned[0].model, full=True)).version == 1
    assert set(threads) == {threading.current_thread()} and len(threads) == len(tuned[0].state)


def test_a_cancelled_publish_leaves_nothing_and_holds_up_no_other(served, tuned):
    async def cancelled_halfway(client):
        stream = halfway(tuned[0].state, lambda: task.cancel())
        task = asyncio.create_task(client.publish_async("a", stream, full=True))
        await asyncio.wait([task])
        return task.cancelled()

    client = served.connect()
    assert asyncio.run(cancelled_halfway(client))
    holds_only(client, 0)
    assert client.publish("a", tuned[1].model, full=True, timeout=10).version == 1


def test_a_stream_whose_publish_worked_survives_the_loss_of_the_reply(either, served, tuned):
    publish = either._transport.publish

    async def lost(*arguments):
        either._transport.publish = publish
        await publish(*arguments)
        await restart(served)
        raise UnavailableError("lost the reply")

    either._transport.publish = lost
    assert either.publish("a", iter(tuned[0].state.items()), full=True).version == 1
    either._transport.publish = lost
    with pytest.raises(GoneError, match="Publish again") as caught:  # without a mirror, it can't be sent again
        either.publish("a", iter(tuned[1].state.items()), full=True, deltas=False)
    assert caught.value.outcome_unknown


def test_an_adapters_whole_tensors_arrive_even_through_a_restart(either, served, tuned, monkeypatch):
    reference = Reference(1)
    trained = {name: tensor for name, tensor in tuned[0].state.items() if ".ff" in name}
    adapter = with_whole(reference.model, trained)
    assert not reference.pipeline.transformer.load_state_dict(trained, strict=False).unexpected_keys
    calls = restart_at_third_bucket(either, served, monkeypatch)
    policy = either.publish("a", adapter)
    assert policy.digest == adapter.digest and len(calls) > len(adapter.whole.specs)
    assert either.status()["adapters"][0]["sent_bytes"] == adapter.nbytes
    assert difference(policy.generate("a", seed=1, **QUICK)[0], reference.image("a", 1)) <= 1


def test_through_ray_serve_and_back(client, tuned, name, tmp_path):
    policy = client.publish(name, tuned[0].model, full=True)
    assert tuned[0].is_served(client, policy)
    client.download(name, tmp_path / "full")
    assert client.publish(name, tmp_path / "full", full=True) == policy

    trained = Reference(1, modules_to_save=["proj_out"])
    tune(trained.model, 3, only="base_model.model.proj_out.modules_to_save")
    policy = client.publish(name, trained.model)
    assert difference(policy.generate("a", seed=1, **QUICK)[0], trained.image("a", 1)) <= 1
    assert client.download(name, tmp_path / "adapter") == policy
    client.remove(name)
